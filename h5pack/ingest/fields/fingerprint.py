"""What a transform's result depends on: its files, the values that it holds, and the libraries it uses."""

from __future__ import annotations

import copyreg
import dis
import hashlib
import importlib
import importlib.util
import io
import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from isal import isal_zlib

from h5pack.sending import is_own

# Code that calls these may use any global, and not only those that it names.
_BY_NAME = {"globals", "eval", "exec"}
_IMPORTERS = ("__import__", "import_module")
_PLAIN = {type(None), type(...), bool, int, float, complex, str, bytes}
_STATELESS = (type(threading.Lock()), type(threading.RLock()), io.TextIOBase)
# Their state differs in every run, and is no part of a transform that calls `random.choice`, say.
_SHARED_GENERATORS = {id(each.__self__) for each in (random.seed, np.random.normal)}  # type: ignore[union-attr]


class Fingerprint:
    """Follows a callable through the user's code and the objects that it holds, as far as the libraries."""

    def __init__(self, function: Any, module: ModuleType | None) -> None:
        #: The names of the libraries' modules that it uses.
        self.libraries: set[str] = set()
        #: Whether it looks up the user's modules or globals by name, so that a copy would not be complete.
        self.uses_names = False
        # The package that it comes from is the user's, even if that has been installed.
        name = module.__name__ if module else str(getattr(function, "func", function).__module__)
        self._package = name.partition(".")[0]
        self._files: dict[str, int] = {}
        self._seen: dict[int, tuple[Any, str]] = {}
        self._add_files(vars(module) if module else {})
        #: A checksum of its loaded code and its values. It is random if some value cannot be examined.
        self.settings_crc32 = isal_zlib.crc32(self._digest(function).encode())
        #: A checksum of the files of the user's modules.
        self.code_crc32 = isal_zlib.crc32(repr(sorted(self._files.values())).encode())
        self._seen.clear()

    def _is_own(self, name: str) -> bool:
        package = name.partition(".")[0]
        return is_own(package) or (package == self._package and package not in sys.stdlib_module_names)

    def _add_files(self, variables: dict[str, Any]) -> None:
        """Add the file of the module with these globals, and those of the user's modules that it imports."""
        file = variables.get("__file__")
        if file and file not in self._files and self._is_own(variables["__name__"]):
            self._files[file] = isal_zlib.crc32(Path(file).read_bytes()) if os.path.isfile(file) else 0
            for value in list(variables.values()):
                if type(value) is ModuleType:
                    self._add_files(vars(value))

    def _digest(self, value: Any) -> str:
        """Text that is the same in every process for equal values."""
        if type(value) in _PLAIN:
            return ascii(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "a cycle"
            try:
                text = ",".join(map(self._digest, self._parts(value)))
            except Exception:  # it keeps its state in native code, so it may have changed
                text = os.urandom(16).hex()
            self._seen[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind in (list, tuple, dict):
            return [kind, *value, *(value.values() if kind is dict else ())]
        if isinstance(value, set | frozenset):
            return [kind, *sorted(map(self._digest, value))]
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if isinstance(value, ModuleType | type):
            return self._namespace_parts(value)
        if isinstance(value, staticmethod | classmethod | property | cached_property):
            return [kind, *(getattr(value, name, None) for name in ("__func__", "fget", "func"))]
        if isinstance(value, _STATELESS) or id(value) in _SHARED_GENERATORS:
            return [kind]
        if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return [value.dtype, value.shape, isal_zlib.crc32(np.ravel(value).view(np.uint8))]
        if (torch := sys.modules.get("torch")) and torch.is_tensor(value):  # its pickle holds an address
            return [value.dtype, value.shape, value.detach().cpu().ravel().view(torch.uint8).numpy()]
        if hasattr(value, "__wrapped__"):  # such as functools.cache, which is pickled as its name
            self.uses_names = self.uses_names or self._is_own(value.__module__)
            return [kind, vars(value)]
        reduce = copyreg.dispatch_table.get(kind)
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # the name of a global
            return [kind, reduced, sys.modules.get(getattr(value, "__module__", ""))]
        return [kind, *(list(part) if isinstance(part, Iterator) else part for part in reduced)]

    def _namespace_parts(self, value: ModuleType | type) -> list[Any]:
        """What to hash of a module or class: its contents if it is the user's, and else its name."""
        home = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
        if home is not None and not self._is_own(home.__name__):
            self.libraries.add(home.__name__)
            return [home.__name__, value.__name__]
        self._add_files(vars(home) if home else {})
        contents = {
            name: each
            for name, each in vars(value).items()
            if isinstance(each, FunctionType) or not (name.endswith("__") or name == "_abc_impl")
        }
        return [getattr(value, "__bases__", None), contents]

    def _function_parts(self, function: FunctionType) -> list[Any]:
        variables, code = function.__globals__, function.__code__
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                cells.append(cell.cell_contents)
        if not self._is_own(name := variables.get("__name__", "__main__")):
            self.libraries.add(name)
            return [name, function.__qualname__, cells]  # a decorator holds the user's function
        self._add_files(variables)
        codes = list(_nested(code))
        names = {name for each in codes for name in each.co_names}
        texts = [text for each in codes for text in each.co_consts if isinstance(text, str)]
        imports = [name for each in codes for name in _imports(each, variables.get("__package__"))]
        if "random" in names:  # as in np.random
            self.libraries.add("random")
        if names & {*_BY_NAME, *_IMPORTERS}:
            self.uses_names = True
        if names & _BY_NAME:
            names = {name for name in variables if not name.endswith("__")}
        used = {name: variables[name] for name in sorted(names & variables.keys())}
        environment = [os.environ.get(text) for text in texts if text.isidentifier()]
        defaults = function.__defaults__, function.__kwdefaults__
        return [code, cells, defaults, vars(function), used, environment, *map(self._import, imports)]

    def _import(self, name: str) -> ModuleType | None:
        """A module that a function imports when it is called, if it is one of the user's."""
        if not self._is_own(name):
            self.libraries.add(name)
            return None
        self.uses_names = True
        with suppress(ImportError):
            return importlib.import_module(name)
        return None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _nested(each)


def _imports(code: CodeType, package: str | None) -> Iterator[str]:
    """The names that its import statements and calls give, any of which may be a module."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    for first, second, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":  # after its level and its members
            name = importlib.util.resolve_name("." * first.argval + step.argval, package)
            yield from (name, *(f"{name}.{member}" for member in second.argval or ()))
        elif second.argval in _IMPORTERS and step.opname == "LOAD_CONST":
            yield step.argval
