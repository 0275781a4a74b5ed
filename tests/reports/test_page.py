"""`info --html` and the page of a store in a notebook."""

import base64
import re
import shlex
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import pandas as pd
import pytest
from servers import serve, stay_on_this_machine

import h5pack
from h5pack.reading.page import profile, render, sampling
from h5pack.reading.summaries import Summary
from h5pack.reports.page import make_page, write_page
from h5pack.schema import Field


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attrs, self.texts = set(), [], []
        self.feed(re.sub("<style>.*?</style>", "", html, flags=re.S))
        self.text = " ".join(" ".join(self.texts).split())
        sources = (value.partition(",")[2] for name, value in self.attrs if name == "src")
        self.images = [imagecodecs.imread(base64.b64decode(each), codec=["png", "jpeg8"]) for each in sources]

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attrs += attrs

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(autouse=True)
def _without_deadlines(monkeypatch):
    monkeypatch.setattr("h5pack.reports.page.FILE", render.FILE._replace(seconds=1e4))
    monkeypatch.setattr(render, "NOTEBOOK", render.NOTEBOOK._replace(seconds=1e4))


def write(fields, **options):
    with h5pack.Writer("s.h5", overwrite=True, **options) as writer:
        writer.extend(fields)


def page(stats=False, group=None):
    made = make_page("s.h5", group, stats=stats)
    assert not re.search(r'd="[^"]*(nan|inf)', made.html)
    return Parsed(made.html)


def findings(stats=False):
    return {found.title: found for found in make_page("s.h5", None, stats=stats).findings}


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def classes(rows, number=3):
    return np.random.default_rng(1).integers(number, size=rows)


def test_the_remedies_remove_the_findings(cli):
    y = np.sort(classes(300))
    table = pd.DataFrame(
        {"a": normal(300), "user id": classes(300, 90), "one, two": 7, "twice": 2 * y, "label": y}
    )
    table.to_csv("t.csv", index=False)
    h5pack.convert("t.csv", "s.h5")
    inside = findings()["A label may be inside “data”"]
    assert "Rows are sorted by “label”" in findings()
    cli("convert", "t.csv", "-o", "s.h5", "--overwrite", *shlex.split(inside.code))
    found = findings()
    assert [(title, each.code.partition("(")[0]) for title, each in found.items()] == [
        ("The label leaks into “data”", "--drop twice"),
        ("An id may be inside “data”", "--drop 'user id'"),
        ("Rows are sorted by “y”", "store.batches"),
        ("“data” has 1 constant column", "--drop 'one, two'"),
    ]
    flags = " ".join(each.code for each in [inside, *found.values()] if each.code.startswith("--"))
    cli("convert", "t.csv", "-o", "s.h5", "--overwrite", "--shuffle", *shlex.split(flags))
    assert not findings() and "No constant column" in page().text


def test_the_remedies_in_python_work():
    x, y = normal(200, 12), normal(200, 13)[:, 0]
    x[:, 1], x[:, 2], x[:, 4:11] = y, np.random.default_rng(0).permutation(200), 0.1
    write({"x": x, "y": y})
    with h5pack.open("s.h5") as store:
        names = {"np": np, "store": store, "batch": store[:]}
        leak, ids, constant = findings().values()
        exec(constant.code, names)
    assert np.array_equal(eval(leak.code, names), np.delete(x, 1, 1))
    assert np.array_equal(eval(ids.code, names), np.delete(x, 2, 1))
    assert np.array_equal(names["x"], x[:, [0, 1, 2, 3, 11]])
    write({"x": np.column_stack([normal(200, 4), classes(200)])})
    names["batch"] = {"x": x}
    exec(findings()["A label may be inside “x”"].code, names)
    assert np.array_equal(names["y"], x[:, -1]) and names["x"].shape == (200, 11)


ORDINARY = {
    "points": pd.DataFrame({"x": normal(300), "y": normal(300) ** 2}),
    "years": pd.DataFrame({"year": np.arange(1700, 2000), "paid": classes(300, 50), "valid": classes(300)}),
    "a rare class": pd.DataFrame({"a": np.arange(300) == 0, "b": normal(300), "label": np.arange(300) == 0})
    * 1,
    "an event": pd.DataFrame(
        {"t": pd.date_range("2020", periods=300), "a": normal(300), "label": (np.arange(300) // 100 == 1) * 1}
    ),
    "places": pd.DataFrame(
        {"site": np.array(list("abc"))[classes(300)], "lat": classes(300) / 7, "a": normal(300)}
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_tables_give_no_findings(name):
    ORDINARY[name].to_csv("t.csv", index=False)
    h5pack.convert("t.csv", "s.h5", field={"y": "label"} if "label" in ORDINARY[name] else {})
    assert not findings()


def test_names_that_no_row_has_are_not_counted_as_values():
    pd.DataFrame({"shop": ["north", "web"] * 20}).to_csv("t.csv", index=False)
    h5pack.convert("t.csv", "s.h5", header=True, categories={"shop": ["north", "south", "web"]})
    assert "2 values in all 40 rows" in make_page("s.h5", None, stats=False).html


def test_a_sample_is_called_one_and_stats_reads_the_rest(monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_ROWS", 1000)
    x, y = normal(50_000, 3), np.sort(classes(50_000))
    x[:, 1], x[:, 2] = 1, y
    x[12_345, 1:], y[[3, 23_456, 23_460, 34_567]] = 9, [1, 0, 2, 0]
    write({"x": x, "y": y})
    found = findings()
    assert list(found) == [
        "The label leaks into “x”",
        "Rows are sorted by “y”",
        "“x” may have 1 constant column",
    ]
    assert all("1,000 sampled rows" in each.text for each in found.values())
    assert make_page("s.h5", None, stats=False).html == make_page("s.h5", None, stats=False).html
    assert "seeded sample" in page().text
    assert not findings(stats=True) and "sample" not in page(stats=True).text
    assert f"{(y == 2).sum():,} ·" in page(stats=True).text


def test_a_sample_of_sparse_rows_has_no_constant_columns(monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_ROWS", 50)
    write({"x": np.eye(400)})
    assert not findings()


def test_stats_finds_faults_in_rows_so_wide_that_the_sample_has_few(monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_ROWS", 4)
    x, y = normal(100, 50), classes(100, 2)
    x[:, 7], x[:, 8] = 0.5, 3.5 * y
    write({"x": x, "y": y})
    assert not findings()
    assert [list(found.columns) for found in findings(stats=True).values()] == [[8], [7]]


def test_a_quarter_of_a_million_columns_give_a_small_page():
    x, y = np.random.default_rng(0).random((24, 250_000), "f4"), normal(24).astype("f4")
    x[:, 123_456], x[:, 249_999] = y, 2
    write({"x": x, "y": y})
    made = make_page("s.h5", None, stats=False)
    text = Parsed(made.html).text
    assert [list(found.columns) for found in made.findings] == [[123_456], [249_999]]
    assert "500 of 250,000 columns" in text and "x[249999] only 2" in text and len(made.html) < 600_000


def test_no_findings_without_a_label_promise_little():
    for name, warned in (("y", False), ("species", True)):
        write({"x": normal(50, 2), name: classes(50)})
        assert ("can go unseen" in page().text) == warned


@pytest.mark.parametrize("stats", [False, True])
def test_figures_and_bars_are_those_of_numpy(stats):
    x, y = np.exp(normal(999)), classes(999)
    x[::7] = np.nan
    write({"x": x, "y": y})
    found, known = page(stats), x[~np.isnan(x)]
    figures = f"{known.min():.4g} {known.max():.4g} mean {known.mean():.4g} std {known.std():.3g}"
    assert f"14.3% missing {figures}" in found.text and "x 143 · 14.3%" in found.text
    assert all(f"{n} {rows} · {rows / 999:.1%}" in found.text for n, rows in enumerate(np.bincount(y)))
    counts = np.histogram(known, 32)[0]
    places, heights = np.array(re.findall(r"M(\S+) 100v-([\d.]+)", dict(found.attrs)["d"]), float).T
    assert np.array_equal(places * 32 // 100, np.flatnonzero(counts))
    assert np.allclose(heights, np.maximum(100 * counts[counts > 0] / counts.max(), 2.5), atol=0.051)


def test_the_page_asks_for_nothing_outside_it():
    write({"x": normal(30, 3), "picture": normal(30, 9, 9), "y": classes(30)})
    html = make_page("s.h5", None, stats=False).html
    found = Parsed(html)
    assert len(found.images) == 24 and not {"script", "link", "a", "iframe"} & found.tags
    assert all(value.startswith("data:") for name, value in found.attrs if name in ("src", "href"))
    assert "default-src 'none'" in html and not re.search(r"://|url\(|@import", html)


def test_samples_are_spread_and_bounded():
    write({"x": np.arange(1_000_000)})
    with h5pack.open("s.h5") as store:

        def rows(nbytes, seconds):
            budget = sampling.Budget(nbytes, time.monotonic() + seconds)
            return [rows for rows, _ in sampling.draw(store._view, "", 100, budget, len)]

        pieces = rows(1_000_000, 1e4)
        assert len(np.unique(np.concatenate(pieces))) == 10_000
        for cut in range(3, len(pieces) + 1):
            quarters = np.bincount(np.concatenate(pieces[:cut]) // 250_000, minlength=4)
            assert quarters.min() >= quarters.sum() / 9
        assert len(np.concatenate(rows(1_000_000, -1))) < 50


def test_huge_rows_are_sampled_in_parts(monkeypatch):
    monkeypatch.setattr(profile, "_HUGE_VALUES", 4000)
    monkeypatch.setattr(profile, "_BOX_VALUES", 500)
    tokens = [np.arange(n) for n in (3, 9000, 0)]
    write({"flat": normal(3, 9000), "tokens": tokens, "cube": normal(3, 20, 20, 20)})
    assert page().text.count("parts of 3 sampled rows") == 3
    assert "parts of" not in page(stats=True).text


AWKWARD = {
    "nan": (np.full((30, 2), np.nan), "100% missing"),
    "inf": (np.array([np.inf, -np.inf, 1e308, -1e308, 0.5] * 6), "Infinite values in “v”"),
    "some inf": (np.array([np.inf, 1.5, 2] * 10), "1.5 2 and infinities"),
    "only inf": (np.full((30, 60), np.inf), "only inf"),
    "big": (2**63 - 1 - np.arange(30), "9,223,372,036,854,775,778 9,223,372,036,854,775,807"),
    "extremes": (np.array([[-(2**63), 2**63 - 1], [2**63 - 1, 0]] * 15), "-9,223,372,036,854,775,808"),
    "unsigned": (np.arange(30, dtype="u8") + np.uint64(2**64 - 30), "18,446,744,073,709,551,615"),
    "close": (1 + np.arange(30) * 2.0**-40, "1 1.000000000026375"),
    "half": (np.linspace(-6e4, 6e4, 30).astype("f2"), "-60,000 60,000"),
    "dates": (
        np.array(["2020-01-01", "NaT", "2021-06-01T12:30"] * 10, "M8[ns]"),
        "2020-01-01 2021-06-01 12:30",
    ),
    "no dates": (np.full(30, "NaT", "M8[D]"), "no values"),
    "spans": (np.arange(30).astype("m8[s]"), "0 seconds 29 seconds"),
    "complex": (normal(30) * 1j, "complex128"),
    "bool": (np.arange(30) < 3, "True 3 · 10%"),
    "text": (["a", "", "bb"] * 10, "bb 10 · 50%"),
    "long text": (["a" * 999, "", "bb"] * 10, "v: bytes all 30 rows 0 999"),
    "ragged": ([normal(n, 2) for n in range(30)], "v: length all 30 rows 0 29"),
    "ragged planes": ([normal(n % 11, 9 + n) for n in range(30)], "Pictures of v"),
    "wide": (normal(30, 20_000), "500 of 20,000 columns"),
    "small": (normal(30, 2, 3), "v[…, 2]"),
    "flat picture": (np.ones((30, 9, 9)), "only 1"),
}


@pytest.mark.parametrize("stats", [False, True])
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_values(name, stats):
    values, expected = AWKWARD[name]
    write({"v": values})
    assert expected in page(stats).text


def test_whole_numbers_get_bins_of_equal_widths():
    values = 2**60 + np.arange(100).repeat(2)
    summary = Summary(Field.of("v", values), lambda: [values[:7], values[7:]], [])
    assert summary.histograms(np.array([0]), 32, snap=True)[0].tolist() == [8] * 25


def test_other_kinds_of_store():
    pd.DataFrame({"u": normal(30), "v": 0.5, "tags": [["a", "b"], [], ["a"]] * 10}).to_parquet("t.parquet")
    h5pack.convert("t.parquet", "s.h5", dtype={"data": "bfloat16", "tags": "category"})
    assert "a 20 · 66.7%" in page().text and "only 0.5" in page().text
    with h5py.File("s.h5", "w") as file:
        file["x"] = np.empty((0, 3))
    assert "There are no rows" in page().text
    with h5py.File("s.h5", "w") as file:
        file["g/r"] = np.array([(1.5, b"ab"), (2.5, b"c")], [("u", ">f4"), ("s", "S2")])
        file["g/words"] = [["a", "b"], ["c", "dd"]]
        file["g/none"] = np.empty((2, 0))
        file["g/opaque"] = np.zeros(2, "V3")
    for stats in (False, True):
        text = page(stats, "g").text
        assert (
            "1.5 2.5" in text
            and "words_1: bytes all 2 rows 1 2" in text
            and "which no field can hold" in text
        )


@pytest.mark.filterwarnings("ignore:skipped")
def test_sources_and_skipped_rows():
    for n in range(20):
        Path(f"{n}.csv").write_text("a,b\n" + "1,2\n" * (n + 1) + "1,2,3\n" * (n == 5))
    for shuffle in (False, True):
        h5pack.convert("*.csv", "s.h5", on_error="skip-row", shuffle=shuffle, overwrite=True)
        text = page().text
        assert "From 1 row in 0.csv to 20 in 19.csv" in text and "Skipped 1 row and 0 files" in text
        assert "5.csv, line 8" in text


def test_slices_go_through_the_mask(monkeypatch):
    mask = np.zeros((2, 10, 12, 14), bool)
    mask[:, 1, 2, 3] = True
    write({"scan": np.zeros((2, 1, 10, 12, 14), "f4"), "mask": mask})
    found = page()
    assert "Slices of scan 2 of 2 rows, with mask in colour" in found.text
    assert [np.argwhere(each.any(2)).tolist() for each in found.images] == [[[2, 3]], [[1, 3]], [[1, 2]]] * 2
    monkeypatch.setattr("h5pack.reading.page.pictures._WHOLE_VALUES", 1000)
    assert [np.argwhere(each.any(2)).tolist() for each in page().images] == [[[2, 3]]] * 2


def test_pictures_with_and_without_pillow(monkeypatch):
    pytest.importorskip("PIL")
    pixels = np.random.default_rng(0).integers(256, size=(3, 9, 11, 3), dtype="u1")
    Path("cat").mkdir()
    for n, each in enumerate(pixels):
        Path(f"cat/{n}.png").write_bytes(imagecodecs.png_encode(each))
    write({"x": pixels.transpose(0, 3, 1, 2)})
    assert np.array_equal(page().images, pixels)
    h5pack.convert("cat", "s.h5", path_field={"y": "(cat)"}, overwrite=True)
    assert np.array_equal(page().images, pixels) and "cat row 2" in page().text and "image G" in page().text
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    for stats in (False, True):
        assert np.array_equal(page(stats).images, pixels) and "not measured" in page(stats).text


def test_sound():
    pytest.importorskip("soundfile").write("a.wav", np.linspace(-0.5, 0.5, 800), 8000)
    h5pack.convert("a.wav", "s.h5")
    assert "-0.5 0.5" in page().text and "audio: frames" in page().text


def test_users_text_stays_text():
    bad = "\"'><script>{{7*7}}\u202e"
    quoted = bad.replace('"', '""')
    Path("a&b.csv").write_text(f'"{quoted}",n,k\n' + f'1,2,"{quoted}"\n' * 30, encoding="utf-8")
    h5pack.convert("a&b.csv", "s.h5", categorize=True)
    with h5pack.open("s.h5") as store:
        for found in (page(), Parsed(store._repr_html_())):
            assert found.text.count(bad[:-1] + "\\u202e") >= 3 and "\u202e" not in found.text
            assert "script" not in found.tags and not {"href", "src"} & dict(found.attrs).keys()


def test_names_of_fields_and_files_and_skipped_rows_stay_text():
    bad = "<img src=x onerror=alert(1)>"
    Path("&lt;.csv").write_text(f"{bad},n\n" + "1,2\n" * 30 + f"{bad},3\n")
    with pytest.warns(h5pack.H5packWarning):
        h5pack.convert("&lt;.csv", "s.h5", field={bad[:8]: bad}, dtype={bad[:8]: "int8"}, on_error="skip-row")
    found = page()
    assert "img" not in found.tags and bad[:8] in found.texts and "&lt;.csv" in found.texts
    assert bad in found.text.partition("Skipped")[2]


def test_the_page_of_a_url_holds_no_signature(monkeypatch):
    stay_on_this_machine(monkeypatch)
    pytest.importorskip("aiohttp")
    write({"x": normal(30, 2), "y": classes(30)})
    with serve() as server:
        html = make_page(f"{server.url}/s.h5?X-Amz-Signature=secret", None, stats=False).html
    assert "all 30 rows" in html and f"{server.url}/s.h5" in html and "secret" not in html


def test_views_in_a_notebook():
    fields = {
        "x": normal(60, 3),
        "k": ["a", "b"] * 30,
        "t": ["u", "vv"] * 30,
        "r": [np.arange(n) for n in range(60)],
    }
    write({**fields, "p": normal(60, 8, 8)}, dtype={"k": "category"})
    with h5pack.open("s.h5") as store:
        views = store.select([5, 3]), store.windows(2, stride=4), h5pack.mix([store, store]), store["k"]
        for view in (*views, store.pack("r", 10), store.patches((4, 4), fields="p")):
            html = view._repr_html_()
            assert f"Figures are from all {len(view)} rows" in html and "<html" not in html
        assert "no rows" in store.select(slice(0))._repr_html_()
    assert store._repr_html_() is None


def test_the_page_takes_the_place_of_nothing_but_a_page(cli):
    write({"é": normal(5)})
    assert (
        cli("info", "s.h5", "--html", "p.html").stdout == "p.html: 0 findings. Figures are from all 5 rows.\n"
    )
    before = Path("p.html").read_bytes()
    assert cli("info", "s.h5", "--html", "-").stdout == before.decode()
    assert "do not go together" in cli("info", "s.h5", "--html", "-", "--json", code=2).stderr
    Path("mine.html").write_text("<p>mine")
    Path("store.html").write_bytes(Path("s.h5").read_bytes())
    Path("link.html").hardlink_to("s.h5")
    files = {path: path.read_bytes() for path in Path().iterdir()}
    for store, output, problem in [
        ("s.h5", "s.h5", "ends in .html"),
        ("s.h5", "mine.html", "no page that h5pack wrote"),
        ("store.html", "store.html", "both the input and the output"),
        ("s.h5", "link.html", "both the input and the output"),
        ("s.h5", "none/p.html", "folder does not exist"),
        ("absent.h5", "p.html", "absent.h5"),
    ]:
        with pytest.raises(h5pack.H5packError, match=problem):
            write_page(store, None, output, stats=False)
    assert files == {path: path.read_bytes() for path in Path().iterdir()}
    write({"é": normal(6)})
    write_page("s.h5", None, "p.html", stats=False)
    assert "all 6 rows" in Path("p.html").read_text(encoding="utf-8")


def test_jinja_is_imported_only_for_a_page():
    write({"x": normal(5)})
    code = "import sys, h5pack.reports.stats; repr(h5pack.open('s.h5')); sys.exit('jinja2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
