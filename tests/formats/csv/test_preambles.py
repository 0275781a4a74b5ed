"""The regular table is found under any preamble, and bad rows are never taken for one."""

import warnings

import pytest
from texts import columns_of, convert, refusal, write

import h5pack

PREAMBLES = {
    "prose": "Gauge readings\ntaken at the weir, each month; since 1900\nby the keeper\n",
    "percent": "% Gauge readings\n%\n% since 1900.\n",
    "hashes": "".join(f"#Setting {n}=\t{['5', 'On', '', 'slow'][n % 4]}\n" for n in range(24)),
    "colons": 'Disk: 5" wide\nDate: 2024-01-31\nPoints: 30\n>>>Begin<<<\n',
    "uneven": "RUN\n"
    + "".join(f"P{n}\tVALUE\t{n}.5" + "\tV" * (n % 3) + "\n" for n in range(60))
    + "CURVE\n",
    "many": "".join(f"KEY{n}\t{n if n % 2 else 'on'}\n" for n in range(300)) + "XYDATA\n",
    "scope": "Model,DPO\nFirmware,1.2\n\nPoints,30,\nUnits,V,V\nScale,2,2\nLabel,,\n",
    "sections": "[Setup]\ngain=5\nrate=1,5\n\n[Data]\n",
}


def quietly(*contents):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        h5pack.convert(write(*contents), "out.h5", overwrite=True)
    return columns_of("out.h5")


@pytest.mark.parametrize("preamble", PREAMBLES.values(), ids=PREAMBLES)
@pytest.mark.parametrize(("delimiter", "mark"), [("\t", "."), (",", "."), (";", ","), ("   ", ",")])
@pytest.mark.parametrize("top", [[], ["time depth"], ["time depth salt", "[s] [m] [g/kg]"]], ids=len)
def test_the_table_under_a_preamble(preamble, delimiter, mark, top):
    names = top[0].split() if top else ["c0", "c1"]
    expected = {name: [n + 0.25 * p + 0.25 for n in range(30)] for p, name in enumerate(names)}
    rows = [" ".join(map(str, row)).replace(".", mark) for row in zip(*expected.values(), strict=True)]
    assert quietly(preamble + "\n".join(top + rows).replace(" ", delimiter)) == expected


def test_shards_have_their_own_settings():
    shards = [f"Mode,fast\nGain,{n}\nLamp,on\nwave,light\n" + f"400,{n}\n" * 9 for n in range(2)]
    assert convert(*shards, warns="--skip-rows 3") == {"wave": [400] * 18, "light": [0] * 9 + [1] * 9}
    assert convert(*shards, skip_rows=3)["light"] == [0] * 9 + [1] * 9


@pytest.mark.parametrize(
    "top",
    ["a,b,c\n1,2\n", "a,b,c\noops\n", "a,b,c\nx,2,3\n", "a,b,c\nx,2\ny,z,w\n", "1,2\n", "a,b,c\n1,2,3,4\n"],
)
def test_bad_first_rows_are_no_preamble(top):
    assert "line" in refusal(top + "4,5,6\n" * 200)


def test_the_line_of_sizes_in_a_matrix_market_file_is_no_row():
    assert "Matrix Market" in refusal("%%MatrixMarket matrix coordinate real general\n2 2 1\n1 2 0.5\n")


def test_rows_with_words_where_later_ones_have_numbers_are_kept():
    got = convert("id,n\n" + "A1,5\n" * 20 + "7,6\n" * 20)
    assert got == {"id": ["A1"] * 20 + ["7"] * 20, "n": [5] * 20 + [6] * 20}


@pytest.mark.parametrize("header", [None, True])
@pytest.mark.parametrize("first", [["A1,0"], ["A1,0", "B2,"], ["A1,", "B2,NA"], ["A1,0", "B2,1", "C3,2"]])
@pytest.mark.parametrize("count", [3, 30])
def test_a_first_line_as_wide_as_the_table_is_its_header(header, first, count):
    rows = first + [f"00{n},{n}" for n in range(count)]
    got = convert("\n".join(["id,y", *rows]), header=header, dtype={"id": "text"})
    assert set(got) == {"id", "y"} and got["id"] == [row.split(",")[0] for row in rows]


def test_the_header_flag_keeps_a_first_line_that_looks_like_a_setting():
    content = "Mode,fast\nGain,1\nLamp,on\nwave,light\n" + "400,1\n" * 9
    assert list(convert(content, header=True, dtype={"Mode": "text", "fast": "text"})) == ["Mode", "fast"]


def test_names_and_first_cells_that_start_like_comments():
    assert convert("% done\n1\n2\n3\n") == {"% done": [1, 2, 3]}
    assert convert("#\tn\n1\t5\n2\t6\n") == {"#": [1, 2], "n": [5, 6]}
    assert convert("% done,n\n" + "#7,NA\n" * 2 + "#8,1\n" * 9)["% done"] == ["#7"] * 2 + ["#8"] * 9
    assert convert("#7,,x\n" + "#8,1,x\n" * 9, warns="taken for data")["c0"] == ["#7"] + ["#8"] * 9


def test_a_table_above_the_table_is_refused():
    table = "\nt,u,v\n" + "0.5,1.5,2.5\n" * 12
    content = "site,a,b,c\nnorth,4,5,6\nsouth,6,7,8\n" + table
    assert "two tables" in refusal(content) and "--skip-rows 4" in refusal(content)
    assert list(convert(content, skip_rows=4)) == ["t", "u", "v"]
    assert list(convert("site,m\nnorth,4\nsouth,6\n" + table, warns="lines 1 to 3")) == ["t", "u", "v"]
