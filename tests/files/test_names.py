"""Endings, natural order and globs."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from h5pack.files import names
from h5pack.files.names import TAG, format_suffix, glob_matcher, natural_key, natural_order, stem


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("d.e/A.CSV.gz", ("A", ".csv")),
        ("a.b.pkl.z", ("a.b", ".pkl")),
        ("d.e/a", ("a", "")),
        ("a.gz", ("a", "")),
        (".csv", (".csv", "")),
    ],
)
def test_endings(path, expected):
    assert (stem(path), format_suffix(path)) == expected


def plain_key(name):
    tokens = re.findall(r"[0-9]+|.", name.replace("/", "\1"), re.DOTALL)
    return [
        ("0", int(t)) if t[0] in "0123456789" else (t.lower() if t.isascii() else t, 0) for t in tokens
    ], name


def cased_key(name):
    return [int(part) if n % 2 else part for n, part in enumerate(re.split("([0-9]+)", name))], name


@given(st.lists(st.text("aAb._-/0019éÉ", min_size=1, max_size=9), max_size=40), st.sampled_from([1, 3, 1000]))
def test_natural_order_matches_a_plain_sort(texts, run):
    expected = sorted(texts, key=plain_key)
    assert sorted(texts, key=natural_key) == expected
    assert sorted(texts, key=lambda text: natural_key(text, fold_case=False)) == sorted(texts, key=cased_key)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(names, "_RUN", run)
        assert list(natural_order(texts)) == expected
        tagged = natural_order(f"{text}{TAG}{i}" for i, text in enumerate(texts))
        assert [texts[int(line.partition(TAG)[2])] for line in tagged] == expected


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        ("*.csv", ["a.csv", ".a.csv", "a\n.csv"], ["d/a.csv", "a.CSV", "a.csv\n"]),
        ("**/a", ["a", "d/e/a"], ["ba", "a/b"]),
        ("d/**", ["d/a", "d/e/a"], ["e/a"]),
        ("x[0]", ["x0", "x[0]"], ["x1"]),
        ("[!a]?", ["bc"], ["ab", "b/"]),
        ("a\\*", ["a\\b"], ["a*"]),
        ("!{a,b}|(*", ["!{a,b}|(c"], ["a", "c"]),
        ("[z-a]", ["[z-a]"], ["m"]),
        ("[", ["["], ["a"]),
    ],
)
def test_globs(pattern, matching, others):
    assert list(filter(glob_matcher(pattern), matching + others)) == matching


def test_a_column_may_hold_a_slash():
    assert glob_matcher("speed*", levels=False)("speed km/h")
