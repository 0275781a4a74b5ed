"""What the tests of delimited text share."""

import warnings
from pathlib import Path

import numpy as np
import plain
import pytest

import h5pack
from h5pack.files.source import Source
from h5pack.formats.csv.reader import read_text
from h5pack.formats.options import ReadOptions
from h5pack.native import extension
from h5pack.schema import Text

OPTIONS = ReadOptions()
needs_extension = pytest.mark.skipif(extension() is None, reason="the C++ parser is not in use")


def write(*contents):
    paths = [f"{number}.csv" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return paths


def listed(values):
    """Values as lists, with None for missing and times as ISO text."""
    if isinstance(values, Text | list):
        return values if isinstance(values, list) else values.tolist()
    if values.dtype.kind == "M":
        return [None if np.isnat(value) else str(value) for value in values]
    return [None if value != value else value for value in values.tolist()]


def jobs_of(path, rules, bookmark=None, options=OPTIONS):
    source = Source.local(path)
    with source.open() as stream:
        return list(read_text(source, stream, options, rules, bookmark))


def joined(tables):
    names = tables[0].names
    return {name: [v for each in tables for v in listed(each.column(p))] for p, name in enumerate(names)}


def columns_of(path):
    """Every column of a store by name, whether it is a field or part of ``data``."""
    fields, columns = plain.read(path), {}
    with h5pack.open(path) as store:
        for name, values in fields.items():
            if isinstance(values, np.ndarray) and values.ndim == 2:
                columns |= zip(store[name].columns, map(listed, values.T), strict=True)
            else:
                columns[name] = listed(values)
    return columns


def convert(*contents, warns=None, **flags):
    """The columns that these files give. There must be a warning with ``warns`` in it, or else none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        h5pack.convert(write(*contents), "out.h5", overwrite=True, **flags)
    said = "\n".join(str(warning.message) for warning in caught)
    assert warns in said if warns else not said, said
    return columns_of("out.h5")


def refusal(*contents, **flags):
    with pytest.raises(h5pack.DataError) as caught, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        h5pack.convert(write(*contents), "refused.h5", **flags)
    assert not Path("refused.h5").exists()
    return str(caught.value)
