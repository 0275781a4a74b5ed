"""Checking that all sources have the same constants."""

from __future__ import annotations

from dataclasses import replace

from h5pack.axes import new_constants
from h5pack.errors import DataError
from h5pack.ingest.plan import Plan
from h5pack.ingest.rows import Result


class Constants:
    """Keeps the constants of the store that is added to, and of the results so far."""

    def __init__(self, plan: Plan) -> None:
        store = plan.update.onto or plan.model
        self._known = {**(store.constants if store else {}), **plan.constants}

    def check(self, result: Result) -> Result:
        """The result with its constants as they were first seen. Others of their names are an error."""
        if not result.constants:
            return result
        try:
            self._known |= new_constants(self._known, result.constants)
        except DataError as error:
            raise result.rows.locate(error) from None
        return replace(result, constants={name: self._known[name] for name in result.constants})
