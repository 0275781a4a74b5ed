"""Opening a netCDF-4 file: which variables lie along the rows, by the names of their dimensions."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from h5pack.axes import Axes, Constant, is_time, row_dimension
from h5pack.errors import DataError, StoreError, quote, quote_some
from h5pack.storage.read.nodes import Node


class Placed(NamedTuple):
    """Where a variable's rows lie, and the names of its other axes."""

    axis: int
    dimensions: list[str]


def place_variables(
    found: Mapping[str, Node], axis: int | None, *, named: bool
) -> tuple[dict[str, Placed], dict[str, str]]:
    """The variables that lie along the rows, and the path of each constant. ``named`` ones must all do so."""
    variables = {name: node for name, node in found.items() if node.is_dataset and not _is_bare(node)}
    scales = {name: node.dimensions() for name, node in variables.items()}
    every = {scale.name: scale for own in scales.values() for scale in own}
    bounds = {scale.text_attr("bounds") for scale in every.values()}
    axes = {
        name: Axes([each.name for each in scales[name]], prod(node.shape), node.name in {*every, *bounds})
        for name, node in variables.items()
    }
    times = [name for name, scale in every.items() if is_time(name, {"units": scale.text_attr("units")})]
    unlimited = [name for name, scale in every.items() if scale.is_unlimited]
    try:
        along = row_dimension(axes.values(), axis, times, unlimited)
    except DataError as error:
        raise StoreError(f"{next(iter(found.values())).file.path}: {error}") from None
    placed = {
        name: Placed(each.dimensions.index(along), [other for other in each.dimensions if other != along])
        for name, each in axes.items()
        if along is not None and along in each.dimensions
    }
    others = {name: node.path for name, node in variables.items() if name not in placed}
    if named and others:
        raise StoreError(
            f"{variables[next(iter(others))].file.path}: {quote_some(others)} must be left out of fields=, "
            f"as the rows lie along {quote(along)}"
        )
    coordinates = {name: scale.path for name, scale in every.items() if name != along and not _is_bare(scale)}
    return placed, others | coordinates


def _is_bare(node: Node) -> bool:
    """Whether a dataset only stands for a dimension that has no coordinate."""
    return (node.text_attr("NAME") or "").startswith("This is a netCDF dimension but not")


def read_constant(node: Node) -> Constant:
    """All of a variable."""
    values = node.read()
    decode, attrs = node.interpret(node.name, values.dtype)
    if decode:
        values = decode(values.reshape(-1)).reshape(values.shape)
    elif values.dtype.kind in "SO":
        words = (
            each.decode(errors="surrogateescape") if isinstance(each, bytes) else each for each in values.flat
        )
        values = np.fromiter(words, object).reshape(values.shape)
    names = [each.name for each in node.dimensions()]
    return Constant(values, {"dimensions": names, **attrs} if names else attrs)
