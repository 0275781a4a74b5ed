"""Timing whole processes in turn, and reporting the results."""

from __future__ import annotations

import json
import mmap
import os
import platform
import statistics
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from h5pack.scheduler import usable_cores
from h5pack.units import MIB, format_size

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "build" / "bench"
HEADER = "| Work | h5pack | Against | Ratio | Target | Result |\n|---|---|---|---|---|---|"

_SCRIPTS = Path(__file__).parent / "scripts"
_TIMED_OUT = 124


def h5pack(*arguments) -> list[str]:
    return [sys.executable, "-m", "h5pack", *map(str, arguments)]


def script(name: str, *arguments) -> list[str]:
    return [sys.executable, str(_SCRIPTS / f"{name}.py"), *map(str, arguments)]


@dataclass
class Run:
    seconds: float
    peak_bytes: int
    stdout: str


@dataclass
class Contender:
    """Commands that run side by side, and the files that they make."""

    commands: list[list[str]]
    outputs: list[Path] = field(default_factory=list)
    #: The share of the data that it is given. Below 1, the command prints how long it worked after its
    #: imports, and only that part of the time is scaled up.
    fraction: float = 1.0
    #: What it writes besides ``outputs``, which are removed before each run.
    touch_bytes: int = 0

    def run(self, limit_seconds: float = 1800) -> Run:
        nbytes = self.touch_bytes + sum(path.stat().st_size for path in self.outputs if path.exists())
        for path in self.outputs:
            path.unlink(missing_ok=True)
        _claim_memory(2 * nbytes + 256 * MIB)
        command = script("launch", json.dumps(self.commands), limit_seconds)
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if done.returncode == _TIMED_OUT:
            raise TimeoutError(f"stopped after {limit_seconds:.0f} s")
        if done.returncode:
            raise RuntimeError(f"{' '.join(self.commands[0])[:300]} failed:\n{done.stderr[-2000:]}")
        stdout, _, last = done.stdout.rstrip().rpartition("\n")
        seconds, peak_bytes = json.loads(last)
        if self.fraction < 1:
            seconds += float(stdout.split()[-1]) * (1 / self.fraction - 1)
        return Run(seconds, peak_bytes, stdout)


def _claim_memory(nbytes: int) -> None:
    """A virtual machine may hand free pages back to its host, and then takes seconds to get a few GB back."""
    mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)).close()


def converter(source, out: Path, *flags) -> Contender:
    return Contender([h5pack("convert", source, "-o", out, "--quiet", *flags)], [out])


@dataclass
class Row:
    work: str
    ours: float
    other: float
    #: What ``other`` is a figure of.
    against: str
    unit: str
    #: How many times faster h5pack is or, with ``at_most``, how many times the other's cost it has.
    ratio: float
    at_least: float | None = None
    at_most: float | None = None
    #: The label under which the chart shows the row, if it does.
    chart: str | None = None

    @property
    def missed(self) -> bool:
        return self.ratio < (self.at_least or 0) or (self.at_most is not None and self.ratio > self.at_most)

    def markdown(self) -> str:
        show = {"bytes": format_size, "count": "{:,.0f}".format}.get(self.unit, "{:.3g} s".format)
        bounds = [f"{sign} {n:g}" for sign, n in (("≥", self.at_least), ("≤", self.at_most)) if n is not None]
        result = "" if not bounds else "**missed**" if self.missed else "met"
        other = f"{show(self.other)}, {self.against}"
        cells = self.work, show(self.ours), other, f"{self.ratio:.2f}", ", ".join(bounds), result
        return f"| {' | '.join(cells)} |"


@dataclass
class Bench:
    """What a benchmark is given: its folders and sizes, and where its results go."""

    inputs: Path
    outputs: Path
    disk: Path
    rounds: int
    quick: bool
    scale: float = 1
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def race(self, *contenders: Contender, rounds: int | None = None) -> list[Run]:
        """Run each in turn, round after round, and give each one's median time and highest peak."""
        results = [[contender.run() for contender in contenders] for _ in range(rounds or self.rounds)]
        return [
            Run(statistics.median(r.seconds for r in runs), max(r.peak_bytes for r in runs), runs[-1].stdout)
            for runs in zip(*results, strict=True)
        ]

    def speed(self, work: str, ours: float, other: float, against: str, at_least=None, chart=None) -> None:
        self._add(Row(work, ours, other, against, "seconds", other / ours, at_least=at_least, chart=chart))

    def cost(self, work: str, ours: float, other: float, against: str, unit: str, **bounds: float) -> None:
        self._add(Row(work, ours, other, against, unit, ours / other, **bounds))

    def _add(self, row: Row) -> None:
        self.rows.append(row)
        print(row.markdown(), flush=True)

    def save(self, name: str) -> None:
        folder = results_folder(self.quick)
        folder.mkdir(parents=True, exist_ok=True)
        record = {"machine": describe_machine(), "rounds": self.rounds, "notes": self.notes}
        (folder / f"{name}.json").write_text(
            json.dumps({**record, "rows": [*map(asdict, self.rows)]}, indent=1)
        )


def results_folder(quick: bool) -> Path:
    return RESULTS / "quick" if quick else RESULTS


def describe_machine() -> str:
    details = Path("/proc/cpuinfo").read_text().splitlines() if os.path.exists("/proc/cpuinfo") else []
    names = [line.partition(":")[2].strip() for line in details if line.startswith("model name")]
    memory = format_size(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    processor = names[0] if names else platform.machine()
    return f"{usable_cores()} cores of {processor}, {memory} of memory, Python {platform.python_version()}"
