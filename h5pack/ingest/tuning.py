"""The tuning of a store that is new, modelled on another, or being added to."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from h5pack.errors import UsageError
from h5pack.storage.chunking import Tuning


def choose_tuning(model: Tuning | None, *, fixed: bool = False, **asked: Any) -> Tuning:
    """The model's tuning, or the default, with what was asked for. A ``fixed`` model allows no change."""
    tuning = replace(model or Tuning(), **{name: value for name, value in asked.items() if value is not None})
    if fixed and model is not None:
        for name, value in vars(model).items():
            if getattr(tuning, name) != value:
                flag = "--no-checksum" if name == "checksum" else f"--{name.replace('_', '-')}"
                raise UsageError(
                    f"the store has {name}={value}, which an append cannot change; leave {flag} out"
                )
    return tuning
