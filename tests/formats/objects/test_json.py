"""JSON Lines, and JSON arrays of records."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from objects import columns, pack, refusal, same

import h5pack
from h5pack.formats import jsonl

RECORDS = [{"n": n, "word": f"é\u2028{n}", "at": f"2020-01-0{n}"} for n in range(1, 8)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture(params=[23, 1 << 20], ids=["small blocks", "one block"])
def write(request, monkeypatch):
    monkeypatch.setattr(jsonl, "BLOCK_BYTES", request.param)

    def write(content, path="in.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.rstrip("\n"),
        LINES.replace("\n", "\r\n"),
        LINES.replace("\n", "\r"),
        LINES.replace("\n", " \n\n"),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2, ensure_ascii=False),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    ],
    ids=["plain", "no newline", "crlf", "cr", "blanks", "bom", "utf-16", "array", "indented", "jq"],
)
def test_every_spelling_gives_the_same_store(write, content):
    rows = pack(write(content))
    assert np.array_equal(rows.pop("at"), np.arange("2020-01-01", "2020-01-08", dtype="M8[D]"))
    same(rows, data=np.arange(1, 8)[:, None], word=[record["word"] for record in RECORDS])


def test_large_integers_are_exact(write):
    rows = [
        {"x": 0.5, "id": 1, "huge": 1, "gappy": None},
        {"x": 1.5, "id": 2**60 + 1, "huge": 10**30, "gappy": 2**60 + 1},
    ]
    for order in (1, -1):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", h5pack.H5packWarning)
            stored = pack(write(rows[::order]))
        stored = {name: values[::order] for name, values in stored.items()}
        same(
            stored,
            data=np.array([[0.5], [1.5]]),
            id=np.array([1, 2**60 + 1]),
            huge=["1", str(10**30)],
            gappy=["", str(2**60 + 1)],
        )


def test_late_keys_and_types_give_the_store_that_early_ones_would(write):
    rows = [{"a": 1, "s": None, "v": []}] * 3 + [{"a": 0.5, "s": "x", "b": 2, "v": [1]}, {"a": 1}]
    empty = np.array([], int)
    same(
        pack(write(rows)),
        data=np.array([[1, np.nan]] * 3 + [[0.5, 2], [1, np.nan]]),
        s=["", "", "", "x", ""],
        v=[empty, empty, empty, np.array([1]), empty],
    )
    assert columns() == ["a", "b"]


def test_numbers_beside_words_are_text(write):
    with pytest.warns(h5pack.H5packWarning, match="'a'"):
        same(pack(write([{"a": 1234567890}] * 3 + [{"a": "many"}])), a=["1234567890"] * 3 + ["many"])


def test_missing_words_beside_numbers_are_gaps(write):
    rows = [{"a": 1, "s": "US"}, {"a": "NA", "s": "NA"}, {"a": "-", "s": "FR"}]
    same(pack(write(rows), na=["-"]), data=np.array([[1], [np.nan], [np.nan]]), s=["US", "NA", "FR"])


def test_quoted_numbers_stay_text_unless_asked(write):
    path = write([{"zip": "007"}, {"zip": "12"}])
    same(pack(path), zip=["007", "12"])
    same(pack(write([{"n": "7"}, {"n": "12"}]), dtype={"n": "int16"}), n=np.array([7, 12], np.int16))


def test_dates_are_read_as_in_csv(write):
    days = np.array(["2024-01-31", "NaT", "2024-02-01"], "M8[D]")
    assert np.array_equal(
        pack(write([{"d": d} for d in ("31/01/2024", "NA", "01/02/2024")]))["d"], days, True
    )
    unsure = write([{"d": "01/02/2024"}])
    with pytest.warns(h5pack.H5packWarning, match="--date-format"):
        same(pack(unsure), d=["01/02/2024"])
    assert pack(unsure, date_format="%d/%m/%Y")["d"] == days[2]
    with pytest.warns(h5pack.H5packWarning, match="'d'"):
        same(pack(write([{"d": "2024-01-31"}] * 3 + [{"d": "soon"}])), d=["2024-01-31"] * 3 + ["soon"])


def test_lines_of_arrays_are_rows(write):
    same(pack(write([[1, 2], [3, 4]])), data=np.array([[1, 2], [3, 4]]))


@pytest.mark.parametrize(
    "bad", ['{"n": 1', '{"n": 1} {"n": 2}', "7", "[" * 5000, '{"a": ' * 40 + "1" + "}" * 40]
)
def test_a_bad_line_is_named_or_skipped(write, bad):
    path = write('{"n": 1}\n' * 5 + f'\n{bad}\n{{"n": 2}}\n')
    message = refusal(path)
    assert "line 7" in message and "--on-error" in message
    with pytest.warns(h5pack.H5packWarning):
        same(pack(path, on_error="skip-row"), data=np.array([[1]] * 5 + [[2]]))


def test_a_cut_array_is_refused_with_its_line(write):
    assert "line 36" in refusal(write(json.dumps(RECORDS, indent=2)[:-2], "in.json"))


def test_another_encoding_must_be_named(write):
    path = write('{"s": "é"}\n'.encode("cp1252"))
    assert "--encoding" in refusal(path)
    same(pack(path, encoding="cp1252"), s=["é"])


def test_keys_that_hold_data_are_refused():
    Path("in.jsonl").write_text("".join(f'{{"k{n}": 1}}\n' for n in range(20_000)))
    assert "share almost none" in refusal("in.jsonl")


def test_an_endless_line_is_refused(write, monkeypatch):
    monkeypatch.setattr(jsonl, "BLOCK_BYTES", 100)
    monkeypatch.setattr(jsonl, "MAX_RECORD_BYTES", 1000)
    assert "limit" in refusal(write('{"a": "' + "x" * 5000))


def test_skipping_is_not_advised_for_the_only_line():
    Path("a.json").write_text('{"a": 1,}')
    assert "not valid JSON" in refusal("a.json") and "skip-row" not in refusal("a.json")
