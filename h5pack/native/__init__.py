"""The C++ kernels, each beside its plain twin. Without a compiler, the twins do all the work."""

from __future__ import annotations

import os
from importlib import import_module
from types import ModuleType
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

try:
    BUILT: ModuleType | None = import_module("h5pack.native._kernels")
except ImportError:
    BUILT = None


def extension() -> ModuleType | None:
    """The compiled kernels, or None if they were not built or ``H5PACK_PARSER=python`` turns them off."""
    return None if os.environ.get("H5PACK_PARSER") == "python" else BUILT
