"""Convert and read with an installed h5pack: ``python smoke.py [native|plain]``.

The argument says whether the C++ kernels must be there, which is the default, or must be absent.
"""

import pickle
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

import h5pack
from h5pack.native import BUILT

ROWS, SHARDS = 3000, 3
COMMAND = Path(sysconfig.get_path("scripts"), "h5pack")


def write_shards(folder, x, y, site):
    """The same rows in each kind of shard. Gives the folder and the flags for each kind."""
    for kind in "csv", "pkl", "npz":
        (folder / kind).mkdir()
    for number, rows in enumerate(np.split(np.arange(ROWS), SHARDS)):
        lines = [f'{x[row, 0]},{x[row, 1]},{y[row]},"{site[row]}"\n' for row in rows]
        (folder / f"csv/{number}.csv").write_text("".join(["a,b,y,site\n", *lines]), encoding="utf-8")
        shard = {"x": x[rows], "y": y[rows], "site": site[rows]}
        (folder / f"pkl/{number}.pkl").write_bytes(pickle.dumps(shard))
        np.savez(folder / f"npz/{number}.npz", **shard)
    return {
        folder / "csv": ["--field", "x=a,b", "--field", "y=y", "--field", "site=site"],
        folder / "pkl": ["--compression", "blosc"],
        folder / "npz": ["--compression", "gzip"],
    }


def run(*arguments):
    subprocess.run([COMMAND, *arguments], check=True, stdout=subprocess.PIPE)


def main(kernels="native"):
    assert Path(h5pack.__file__).is_relative_to(sys.prefix), f"{h5pack.__file__} is not an installed copy"
    assert kernels == ("native" if BUILT else "plain"), f"the kernels are not {kernels}"
    x, y = np.random.default_rng(0).normal(size=(ROWS, 2)), np.arange(ROWS)
    site = np.array([f"Zürich, {row % 7}" for row in y])
    with tempfile.TemporaryDirectory() as folder:
        for shards, flags in write_shards(Path(folder), x, y, site).items():
            path = shards.with_suffix(".h5")
            run("convert", shards, "-o", path, "--quiet", *flags)
            run("verify", path)
            with h5pack.open(path) as store:
                seen = []
                for batch in store.batches(256, shuffle=True, epoch=0):
                    assert np.array_equal(batch["x"], x[batch["y"]]), path
                    assert list(batch["site"]) == list(site[batch["y"]]), path
                    seen.extend(batch["y"])
            assert sorted(seen) == list(y), path
        run("info", path)
        run("info", path, "--html", "-")
        run("cat", path, "--rows", "0:3")


if __name__ == "__main__":
    main(*sys.argv[1:])
