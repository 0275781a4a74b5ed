"""How text is read holds for every later run on a store: append, like, resume, part and verify."""

from pathlib import Path

import pytest
from texts import columns_of, write

import h5pack
from h5pack.formats import table
from h5pack.ingest import commit
from h5pack.ingest.compare import compare_sources

ROWS = 40

# The flags, the lines above the rows, how a row is written, and its text. No flag could be done without.
CASES = {
    "names": ({"names": "n,s"}, "", "{},a\n", "a"),
    "names over a header": ({"names": "n,s"}, "x,y\n", "{},a\n", "a"),
    "quote": ({"quote": "~"}, "n,s\n", "{},~a,b~\n", "a,b"),
    "no quote": ({"quote": "none"}, "n,s\n", '{},"a"\n', '"a"'),
    "header rows": ({"header_rows": 2}, "n,s\n0,0\n", "{},a\n", "a"),
    "long delimiter": ({"delimiter": "<>"}, "n<>s\n", "{}<>a,b\n", "a,b"),
}


@pytest.fixture(params=CASES)
def case(request):
    """Three shards, the flags that they need, and the columns that they hold."""
    flags, top, row, text = CASES[request.param]
    shards = [top + "".join(map(row.format, range(n * ROWS, (n + 1) * ROWS))) for n in range(3)]
    return write(*shards), flags, {"n": list(range(3 * ROWS)), "s": [text] * 3 * ROWS}


def test_append_and_like_need_no_flag_again(case):
    paths, flags, expected = case
    h5pack.convert(paths[0], "out.h5", **flags)
    h5pack.convert(paths, "like.h5", like="out.h5")
    h5pack.convert(paths[1], "out.h5", append=True)
    h5pack.convert(paths, "out.h5", append=True, **flags)
    for store in ("out.h5", "like.h5"):
        assert columns_of(store) == expected
        assert compare_sources(store, None) == []


def test_parts_merge_into_the_whole(case):
    paths, flags, expected = case
    for part in range(2):
        h5pack.convert(paths, f"part{part}.h5", part=f"{part}/2", **flags)
    h5pack.merge(["part0.h5", "part1.h5"], "out.h5")
    assert columns_of("out.h5") == expected
    assert compare_sources("out.h5", None) == []


def test_resume_after_a_bad_row_is_mended(case, monkeypatch):
    paths, flags, expected = case
    monkeypatch.setattr(commit, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("h5pack.ingest.storing.WORTH_KEEPING_SECONDS", 0)
    monkeypatch.setattr(table, "BLOCK_BYTES", 128)
    last = Path(paths[-1])
    good = last.read_text()
    last.write_text(good + "short\n")
    with pytest.raises(h5pack.DataError, match="expected 2 cells"):
        h5pack.convert(paths, "out.h5", **flags)
    last.write_text(good)
    summary = h5pack.convert(paths, "out.h5", resume=True, **flags)
    assert any(note.startswith("resuming after") for note in summary["notes"])
    assert columns_of("out.h5") == expected
