"""A store written by the first release is still read, checked and added to."""

import runpy
import shutil
from pathlib import Path

import plain
import pytest
from plain import exact

import h5pack

DATA = Path(__file__).parent.parent / "data"
ROWS = runpy.run_path(DATA / "make_format1.py")["ROWS"]


@pytest.mark.parametrize("codec", plain.CODECS)
def test_the_kept_store(codec):
    shutil.copy(DATA / "format1.h5", "s.h5")
    assert exact(plain.read("s.h5", codec)) == exact(ROWS)
    with h5pack.open("s.h5", group=codec) as store:
        rows = store[:]
        names = [*store["label"].categories, ""]
    rows |= {"label": [names[code] for code in rows["label"]], "note": rows["note"].tolist()}
    assert exact(rows) == exact(ROWS)
    with h5pack.Writer("s.h5", group=codec, append=True) as writer:
        writer.extend(ROWS)
    assert exact(plain.cut(plain.read("s.h5", codec), 4, 8)) == exact(ROWS)


def test_the_kept_store_verifies(cli):
    cli("verify", DATA / "format1.h5")
