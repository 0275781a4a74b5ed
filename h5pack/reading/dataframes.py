"""Rows as a pandas DataFrame."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from h5pack.reading.indexing import Choice, fetch
from h5pack.reading.view import View
from h5pack.schema import unique_names


def to_dataframe(view: View, choice: Choice) -> Any:
    """A column for each single value of a row, indexed by row number. Larger values are array cells."""
    import pandas as pd

    choice = choice._replace(shape=(prod(choice.shape),))
    rows = choice.shape[0]
    pieces, names = [], []
    for name, field in view.fields.items():
        values, label = fetch(view, name, choice), field.original or name
        shape = view.frame(name) + (() if field.varies else field.shape)
        if field.kind == "category" and not shape:
            values, labels = pd.Categorical.from_codes(values, list(view.files.categories[name])), [label]
        elif field.coded and not shape:
            by_code = np.array([*view.files.categories[name], None], object)
            values, labels = np.fromiter((by_code[codes] for codes in values), object, rows), [label]
        elif field.dtype.names and not shape and not any(field.dtype[key].shape for key in field.dtype.names):
            labels = list(field.dtype.names)
        elif field.kind == "ragged" or len(shape) > 1 or view.frame(name) or field.dtype.kind == "V":
            values, labels = np.fromiter(values, object, rows), [label]
        elif shape:
            named = field.columns is not None and len(field.columns) == shape[0]
            labels = list(field.columns or ()) if named else [f"{label}_{n}" for n in range(shape[0])]
        else:
            labels = [label]
        try:
            pieces.append(pd.DataFrame(values, copy=False))
        except UnicodeEncodeError:  # pandas' own type of text takes only UTF-8
            pieces.append(pd.DataFrame(values, dtype=object))
        names += labels
    frame = pd.concat(pieces, axis=1) if pieces else pd.DataFrame()
    frame.columns = unique_names(names)
    if choice.lengths is None:
        frame.index = pd.Index(choice.starts)
    else:
        frame.index = pd.RangeIndex(int(choice.starts[0]), int(choice.starts[0]) + rows)
    return frame
