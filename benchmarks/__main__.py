"""Run benchmarks, print Markdown rows as they come, and save them under build/bench/."""

from __future__ import annotations

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks import (
    arrays,
    chart,
    climate,
    disk,
    handing_on,
    images,
    remote,
    safety,
    scale,
    text,
    tokens,
    updating,
    views,
    volumes,
    writing,
)
from benchmarks.harness import HEADER, ROOT, Bench, describe_machine, results_folder


def read(bench: Bench) -> None:
    """Random batches from a store, against h5py and other formats. It prints a table of its own."""
    print(flush=True)
    command = [sys.executable, "-m", "benchmarks.read", "--folder", str(bench.disk)]
    subprocess.run(command + ["--quick"] * bench.quick, cwd=ROOT, check=True)


BENCHMARKS = {
    function.__name__.replace("_", "-"): function
    for function in (
        *(text.shards, text.one_file, text.gzipped, text.savetxt, text.small_files, text.wide, text.mixed),
        *(arrays.pickles, arrays.small_pickles, arrays.large_pickles, arrays.frames),
        *(arrays.memory, arrays.startup),
        *(text.onto_disk, safety.checkpoints, safety.append),
        *(writing.cold_sources, writing.writer, writing.disk_threads),
        *(scale.workers, scale.many_workers, scale.shuffle, scale.remote, scale.planning),
        *(
            updating.sync_idle,
            updating.sync,
            updating.sync_renamed,
            updating.join,
            updating.attach,
            updating.attach_fields,
        ),
        *(views.views, views.padding, views.view_setup),
        *(tokens.mixing, tokens.packing),
        volumes.patches,
        disk.disk,
        climate.months,
        *(images.image_batches, images.image_folder),
        handing_on.export,
        remote.streaming,
        read,
    )
}


def parse_arguments() -> argparse.Namespace:
    lines = [f"  {name:12} {function.__doc__}" for name, function in BENCHMARKS.items()]
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["names:", *lines, f"  {'chart':12} Draw docs/speed.svg from the saved results."]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    in_memory = "/dev/shm" if os.path.isdir("/dev/shm") else tempfile.gettempdir()
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all, and then the chart")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that everything runs")
    parser.add_argument("--scale", type=float, default=1, help="share of the size of those that use the disk")
    parser.add_argument("--rounds", type=int, help="default: 5, or 1 with --quick")
    parser.add_argument("--work", type=Path, default=in_memory, help="a RAM-backed folder with 10 GB free")
    parser.add_argument("--disk", type=Path, default=ROOT / "build", help="a folder on a real disk")
    parser.add_argument("--keep", action="store_true", help="keep the generated inputs for the next run")
    options = parser.parse_args()
    if unknown := set(options.names) - {*BENCHMARKS, "chart"}:
        parser.error(f"there is no benchmark called {', '.join(sorted(unknown))}")
    return options


def run(name: str, inputs: Path, options: argparse.Namespace) -> Bench:
    options.disk.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="h5pack-bench-", dir=options.work) as outputs,
        tempfile.TemporaryDirectory(prefix="h5pack-bench-", dir=options.disk) as on_disk,
    ):
        rounds = options.rounds or (1 if options.quick else 5)
        bench = Bench(
            inputs, Path(outputs).resolve(), Path(on_disk).resolve(), rounds, options.quick, options.scale
        )
        BENCHMARKS[name](bench)
    if bench.rows:
        bench.save(name)
    return bench


def main() -> None:
    """The exit code is 1 if a benchmark fails or gives wrong values. A missed target is only reported."""
    options = parse_arguments()
    names = options.names or [*BENCHMARKS, "chart"]
    inputs = options.work.resolve() / ("h5pack-bench-inputs" + "-quick" * options.quick)
    notes, failed = [], []
    # pip compiles what it installs, the peers included. A checkout may otherwise be compiled at every start.
    compileall.compile_dir(ROOT / "h5pack", quiet=1)
    if names != ["chart"]:
        print(f"{describe_machine()}\n\n{HEADER}", flush=True)
    try:
        for name in filter(BENCHMARKS.__contains__, names):
            began = time.monotonic()
            try:
                notes += run(name, inputs, options).notes
            except Exception:
                traceback.print_exc()
                failed.append(name)
            if not options.keep:  # all of them together would not fit in memory
                shutil.rmtree(inputs, ignore_errors=True)
            print(f"({name} took {time.monotonic() - began:.0f} s)", file=sys.stderr, flush=True)
    finally:
        if not options.keep and names != ["chart"]:
            shutil.rmtree(inputs, ignore_errors=True)
    print("".join(f"\n- {note}" for note in dict.fromkeys(notes)))
    if "chart" in names:
        folder = results_folder(options.quick)
        target = (folder if options.quick else ROOT / "docs") / "speed.svg"
        chart.draw((folder / f"{name}.json" for name in BENCHMARKS if name != "read"), target)
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
