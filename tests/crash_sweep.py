"""Kill conversions at their write steps, and check what is left: `python crash_sweep.py SCENARIO KILLS`.

With `commit` in place of a number, it kills a change in place at every step of its commit.
It works in the current folder. Each run is a fork of this process, except on Windows.
The last line of output counts the kills by phase and by system call.
"""

import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401
import numpy as np

import h5pack
from h5pack import system
from h5pack.formats import table
from h5pack.reports.verify import verify
from h5pack.storage.journal import Journal, write_all
from h5pack.storage.write import safefile, tail

CALLS = {"write_at": system, "resize": system, "replace": system, "fsync": os, "unlink": os}
PROCESSES = multiprocessing.get_context("fork" if os.name == "posix" else "spawn")
KILL = signal.SIGKILL if os.name == "posix" else 9  # on Windows, the exit code
OUT = "out/s.h5"
FIRST, ALL = ["in/0.csv"], ["in/0.csv", "in/1.csv", "in/2.csv", "in/3.csv"]

#: What is converted beforehand, if anything, and the options of the run that is killed.
SCENARIOS = {
    "create": (None, {}),
    "shuffle": (None, {"shuffle": True, "seed": 1, "memory": "12M"}),
    "overwrite": ({}, {"overwrite": True, "compression": "blosc"}),
    "append": ({}, {"append": True}),
    "append-gzip": ({"compression": "gzip"}, {"append": True}),
    "new-group": ({"to_group": "other"}, {"to_group": "g"}),
    "replace-group": ({"to_group": "g"}, {"to_group": "g", "overwrite": True}),
    "sync-append": ({}, {"sync": True}),
    "sync-copy": ({"sources": ["in/2.csv", "gone.csv"]}, {"sync": True}),
    "sync-group": ({"sources": ["in/2.csv", "gone.csv"], "to_group": "g"}, {"to_group": "g", "sync": True}),
    "attach": ({"sources": ALL}, {"fields": {"emb": "emb.npy"}}),
    "attach-over": (
        {"sources": ALL, "compression": "gzip"},
        {"fields": {"kind": "emb.npy"}, "overwrite": True},
    ),
}
#: The same, with all new bytes written by direct I/O as those of a large store are.
SCENARIOS |= {
    f"{name}-direct": SCENARIOS[name]
    for name in ("create", "shuffle", "append", "replace-group", "attach-over")
}


def make_sources():
    os.mkdir("in")
    numbers = np.random.default_rng(0)
    for path, rows in zip(ALL, (700, 30, 1900, 300), strict=True):
        values = numbers.integers(0, 10**6, (rows, 6)).tolist()
        lines = [f"{','.join(map(str, row))},kind{row[0] % 9},note {row[1]}\n" for row in values]
        Path(path).write_text("a,b,c,d,e,f,kind,note\n" + "".join(lines))
    shutil.copy("in/1.csv", "gone.csv")
    np.save("emb.npy", numbers.random((2930, 40)))


def convert(sources, **options):
    options = {"memory": "1M", "workers": 2, **options}
    if "fields" in options:
        options.pop("resume", None)  # an attach starts afresh
        h5pack.attach(OUT, **options)
    else:
        h5pack.convert(sources, OUT, dtype={"kind": "category"}, **options)


def shrink():
    """Have checkpoints fall inside a file and, if the scenario says so, direct writes begin at once."""
    warnings.simplefilter("ignore", h5pack.H5packWarning)
    table.BLOCK_BYTES = 40_000  # before the readers import it
    from h5pack.ingest import commit

    commit.CHECKPOINT_SECONDS = 0
    if sys.argv[1].endswith("-direct"):
        safefile.CACHED_BYTES, tail.WINDOW_BYTES = 0, 16384


def run_apart(action, stop=None):
    """The write steps that the action took. With ``stop`` = (step, torn), None if it was killed there."""
    process = PROCESSES.Process(target=run_watched, args=(action, stop), daemon=True)
    process.start()
    process.join(60)
    code = process.exitcode
    assert code == 0 or (stop and code in (KILL, -KILL)), f"the run ended with {code}"
    return None if code else json.loads(Path("steps.json").read_text())


def run_watched(action, stop):
    shrink()
    steps = []
    for name, module in CALLS.items():
        setattr(module, name, watched(name, steps, stop))
    safefile.write_chunks = plain_write_chunks
    action()
    Path("steps.json").write_text(json.dumps(steps))


def plain_write_chunks(descriptor, address, data, checksums):
    """The bytes that the kernel would write, through `system.write_at`, where a kill can tear them."""
    if checksums is not None:
        data = np.hstack([data, checksums.view(np.uint8).reshape(-1, 4)])
    write_all(descriptor, data.reshape(-1).data, address)


def is_direct(descriptor):
    if not hasattr(os, "O_DIRECT"):
        return False
    import fcntl

    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


def watched(name, steps, stop):
    real = getattr(CALLS[name], name)

    def call(*arguments, **keywords):
        if stop and len(steps) >= stop[0]:
            if name == "write_at" and stop[1]:
                descriptor, data, offset = arguments
                unit = 4096 if is_direct(descriptor) else 1
                real(descriptor, data[: int(len(data) * stop[1]) // unit * unit], offset)
            os.kill(os.getpid(), KILL)
        steps.append(name)
        return real(*arguments, **keywords)

    return call


def restore(folder):
    shutil.rmtree("out")
    shutil.copytree(folder, "out", copy_function=shutil.copy)


def contents():
    """Every dataset as plain h5py reads it, but for the manifests, which tell how the runs went."""
    found = {}

    def take(name, node):
        if isinstance(node, h5py.Dataset) and not name.endswith(("manifest", "sources/facts")):
            found[name] = node.shape, node[:].tobytes()

    if os.path.exists(OUT):
        with h5py.File(OUT) as file:
            file.visititems(take)
    return found


def differences(one, other):
    return [name for name in one | other if one.get(name) != other.get(name)]


def commit_is_pending():
    journal = Path(f"{OUT}.journal")
    return journal.exists() and not Journal.from_bytes(journal.read_bytes()).floor


def is_refused():
    try:
        h5py.File(OUT).close()
    except OSError:
        return True
    return False


def recover():
    assert verify(OUT, None, 1, int).ok


class Sweep:
    def __init__(self, scenario):
        before, self.options = SCENARIOS[scenario]
        self.run = partial(convert, ALL, **self.options)
        self.resume = partial(self.run, resume=True)
        self.random = random.Random(scenario)
        self.kills = Counter()
        self.refusals = 0
        os.mkdir("out")
        if "to_group" in self.options:
            with h5py.File(OUT, "w") as file:
                file.create_dataset("theirs", data=np.arange(5000), chunks=(100,))
        if before is not None:
            convert(**{"sources": FIRST, **before})
        shutil.copytree("out", "before")
        self.old = contents()
        self.run()
        self.new = contents()
        restore("before")
        self.steps = run_apart(self.run)

    def kill(self, phase, action, steps):
        """Most steps write data, so the others, and the commit at the end, get equal shares of the kills."""
        pools = [
            range(len(steps)),
            [n for n, name in enumerate(steps) if name != "write_at"],
            range(len(steps))[-30:],
        ]
        stop = self.random.choice(self.random.choice(pools)), self.random.choice([0, self.random.random()])
        print(phase, steps[stop[0]], stop, flush=True)
        if run_apart(action, stop) is None:
            self.kills[f"{phase} {steps[stop[0]]}"] += 1
        self.check_plain_readers()

    def check_plain_readers(self):
        """They get the old rows or all rows or, only while a commit is pending, cannot open the file."""
        if commit_is_pending() and is_refused():
            self.refusals += 1
        else:
            assert contents() in (self.old, self.new), "plain h5py sees neither the old rows nor all rows"

    def kill_each_step_of_the_commit(self):
        """From the saving of the last journal on, with each write torn."""
        first = max(n for n, name in enumerate(self.steps) if name == "replace")
        for step, name in list(enumerate(self.steps))[first:]:
            restore("before")
            assert run_apart(self.run, (step, self.random.random())) is None
            self.kills[f"commit {name}"] += 1
            self.check_plain_readers()
            recover()
            assert contents() == (self.old if step == first else self.new)
        assert self.refusals

    def is_finished(self):
        if commit_is_pending():
            self.kill("recovery", recover, ["write_at", "fsync"] + ["write_at"] * 3 + ["resize", "fsync"])
            recover()
            assert differences(contents(), self.new) == []
        elif os.path.exists(OUT):
            recover()
        return contents() == self.new

    def round(self):
        restore("before")
        self.kill("run", self.run, self.steps)
        if not self.is_finished():
            self.kill("resume", self.resume, self.steps[: self.random.randrange(10, len(self.steps) + 1)])
        repeatable = self.options.keys() & {"append", "overwrite", "sync"} and "fields" not in self.options
        if not self.is_finished() or repeatable:
            run_apart(self.random.choice([self.resume] * 4 + [self.run]))
            assert os.listdir("out") == ["s.h5"], os.listdir("out")
        recover()
        assert differences(contents(), self.new) == []


if __name__ == "__main__":
    shrink()
    make_sources()
    sweep = Sweep(sys.argv[1])
    if sys.argv[2] == "commit":
        sweep.kill_each_step_of_the_commit()
    else:
        while sweep.kills.total() < int(sys.argv[2]):
            sweep.round()
    print(json.dumps(sweep.kills))
