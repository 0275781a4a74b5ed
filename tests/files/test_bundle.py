"""Many small files read into one array."""

import os
import zipfile
import zlib
from itertools import pairwise
from pathlib import Path

import pytest

from h5pack.files.bundle import read_bundle
from h5pack.files.finding import Search, find_sources
from h5pack.files.source import ChangedError

FILES = [b"%d,1\n" % i * i for i in range(300)]


@pytest.fixture
def listing():
    os.mkdir("d")
    with zipfile.ZipFile("a.zip", "w") as archive:
        for number, data in enumerate(FILES):
            Path(f"d/{number}.csv").write_bytes(data)
            archive.writestr(f"{number}.csv", data)
    return find_sources(["d", "a.zip"], Search([".csv"], lambda head, suffix: False))


@pytest.mark.parametrize("form", [lambda listing: listing, list], ids=["listing", "list"])
class TestReadBundle:
    @pytest.mark.parametrize("cut", [slice(0, 300), slice(7, 7), slice(250, 350), slice(299, 0, -3)])
    def test_it_holds_each_file_and_its_checksum(self, listing, form, cut):
        data, offsets, crc32s = read_bundle(form(listing[cut]))
        assert [data[start:end].tobytes() for start, end in pairwise(offsets)] == (FILES * 2)[cut]
        assert crc32s.tolist() == list(map(zlib.crc32, (FILES * 2)[cut]))

    def test_a_vanished_file_gives_none(self, listing, form):
        os.remove("d/5.csv")
        assert read_bundle(form(listing[:10])) is None

    def test_a_changed_file_is_named(self, listing, form):
        os.utime("d/5.csv", (1e9, 1e9))
        with pytest.raises(ChangedError, match=r"^d/5\.csv: "):
            read_bundle(form(listing[:10]))
