"""Pickling a function for another process, with the state that the calling program has given it."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
from importlib.util import find_spec
from types import ModuleType

_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def is_own(package: str) -> bool:
    """Whether a top-level module is the user's: not Python's, h5pack's or installed. It is not imported."""
    found = vars(sys.modules[package]) if sys.modules.get(package) else {}
    if not found and package.isidentifier() and (spec := find_spec(package)):
        found = {"__file__": spec.origin, "__path__": spec.submodule_search_locations}
    place = str(found.get("__file__") or next(iter(found.get("__path__") or ()), ""))
    is_source = place.endswith(".py") or os.path.isdir(place)
    is_installed = package == "h5pack" or place.startswith(_INSTALLED) or "site-packages" in place
    return package == "__main__" or (is_source and not is_installed)


def pickle_with_code(value: object) -> bytes | None:
    """The value with the user's code that it uses, and that code's globals. None if it cannot be pickled."""
    import cloudpickle

    registered = cloudpickle.list_registry_pickle_by_value()
    own = [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and module.__name__ == name and name not in registered
        if str(vars(module).get("__file__")).endswith(".py") and is_own(name.partition(".")[0])
    ]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception:  # whatever an object raises that holds a lock, a file or a connection
        return None
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
