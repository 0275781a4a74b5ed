"""Shorthands for the tests of pickles, arrays and typed tables."""

import os
import pickle
from pathlib import Path

import plain
import pytest

import h5pack
from h5pack.errors import DataError
from h5pack.files.source import Source
from h5pack.formats.options import ReadOptions
from h5pack.formats.registry import detect_format, read_jobs
from h5pack.system import spell


def dump(value, path="in.pkl", protocol=4):
    Path(path).write_bytes(pickle.dumps(value, protocol))
    return path


def pack(sources, **flags):
    """Convert to ``out.h5``, and read that with h5py alone."""
    h5pack.convert(sources if isinstance(sources, list) else [sources], "out.h5", overwrite=True, **flags)
    return plain.read("out.h5")


def refusal(sources, **flags):
    """The message of a conversion that must fail, name a source and leave no file."""
    sources = sources if isinstance(sources, list) else [sources]
    with pytest.raises(DataError) as caught:
        h5pack.convert(sources, "refused.h5", **flags)
    assert not os.path.exists("refused.h5")
    assert any(spell(str(source)) in str(caught.value) for source in sources)
    return str(caught.value)


def same(rows, /, **expected):
    """The same fields, types and bits, in any order."""
    assert dict(plain.exact(rows)) == dict(plain.exact(expected))


def columns(field="data"):
    with h5pack.open("out.h5") as store:
        return list(store[field].columns)


def tables(path, **options):
    """Each table that a file's reader gives."""
    source, options = Source.local(str(path)), ReadOptions(**options)
    with source.open() as stream:
        for job in read_jobs(source, stream, detect_format(source, stream, options), options, None):
            yield job.run()
            del job
