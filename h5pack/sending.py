"""Pickling a function for another process, with the state that the calling program has given it."""

from __future__ import annotations

import dis
import io
import pickle
import site
import sys
import sysconfig
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

# Code that calls these may use any global, and only those that it names are sent.
_BY_NAME = {"globals", "eval", "exec", "__import__"}


def pickle_with_code(value: object) -> bytes | None:
    """The value with all of the user's own code that it uses, and that code's globals as they are now.

    None if it cannot be pickled, or if another process would have to import the user's modules afresh.
    """
    own, file = _own_modules(), io.BytesIO()
    added = own.keys() - cloudpickle.list_registry_pickle_by_value()
    for name in added:
        cloudpickle.register_pickle_by_value(own[name])
    try:
        _Pickler(file, {*own, "__main__"}).dump(value)
    except Exception:  # whatever an object raises that holds a lock, a file or a connection
        return None
    finally:
        for name in added:
            cloudpickle.unregister_pickle_by_value(own[name])
    return file.getvalue()


def _own_modules() -> dict[str, ModuleType]:
    """The loaded modules that are neither Python's, nor installed, nor h5pack's."""
    installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    files = {
        name: str(vars(module).get("__file__"))
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and module.__name__ == name and name.partition(".")[0] != "h5pack"
    }
    return {
        name: sys.modules[name]
        for name, file in files.items()
        if file.endswith(".py") and not file.startswith(installed) and "site-packages" not in file
    }


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, own_modules: set[str]) -> None:
        super().__init__(file)
        self._own_modules = own_modules

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            for step in dis.get_instructions(value):
                imports_own = step.opname == "IMPORT_NAME" and step.argval in self._own_modules
                if imports_own or (step.opname == "LOAD_GLOBAL" and step.argval in _BY_NAME):
                    raise pickle.PicklingError(f"{value.co_name} uses {step.argval}")
        # A wrapper such as functools.cache is pickled as its name.
        is_wrapper = not isinstance(value, type | FunctionType | ModuleType) and hasattr(value, "__wrapped__")
        if is_wrapper and value.__module__ in self._own_modules:
            raise pickle.PicklingError(f"{value!r} would be imported afresh")
        return super().reducer_override(value)
