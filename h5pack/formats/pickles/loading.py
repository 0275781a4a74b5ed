"""Unpicklers for plain pickles, joblib's variant and torch's two file formats."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from importlib import import_module
from typing import IO, Any, ClassVar

from h5pack.errors import DataError
from h5pack.files.seeking import read_array
from h5pack.formats.pickles.allowed import MOVED, find_allowed, missing_package
from h5pack.formats.pickles.standins import BY_NAME, JoblibArray
from h5pack.formats.pickles.tensors import Storage, is_element

TORCH_MAGIC = 0x1950A86A20F9469CFC6C
JOBLIB_MODULE = "joblib.numpy_pickle"

# Python 2's strings are bytes, and stay so: those that are UTF-8 become text later, without mojibake.
_ENCODING = "bytes"
# Stand-ins that are right where the real thing is wrong or absent, and so serve trusted files too.
_ALWAYS = {key for key in BY_NAME if key[0].startswith(("pytz", "pandas._libs.tslibs"))}


class JoblibFound(Exception):
    """The object must be loaded again from its start, with ``joblib=True``."""


def _find(module: str, name: str, trust: bool, find_any: Callable[[str, str], Any]) -> Any:
    """Resolve a name in a pickle: by the allow-list or, in a trusted file, by importing it."""
    if module.endswith("\r"):
        raise DataError(
            "this pickle's line endings were changed to CRLF, which damages it; copy it as binary"
        )
    if not trust and (module, name) == ("torch.storage", "_load_from_bytes"):
        return _storage_from_bytes
    try:
        if not trust or (module, name) in MOVED or (module, name) in _ALWAYS:
            return find_allowed(module, name)
        if module.startswith(("numpy.core.", "numpy._core.", "scipy.sparse.")) and (module, name) in BY_NAME:
            return _find_across_versions(module, name)
        return find_any(module, name)
    except ImportError as error:
        raise missing_package(error) from error
    except AttributeError as error:
        raise DataError(f"this pickle uses {module}.{name}, which does not exist here") from error


def _find_across_versions(module: str, name: str) -> Any:
    """The real thing, by a path that the installed library has not deprecated."""
    if module.startswith("scipy"):
        return getattr(import_module("scipy.sparse"), name)
    numpy = import_module("numpy")
    core = "numpy.core" if numpy.__version__.startswith("1.") else "numpy._core"
    return getattr(numpy, name, None) or getattr(import_module(f"{core}.{module.rpartition('.')[2]}"), name)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, trust: bool) -> None:
        super().__init__(file, encoding=_ENCODING)
        self._trust = trust

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (JOBLIB_MODULE, "NumpyArrayWrapper"):
            raise JoblibFound
        return _find(module, name, self._trust, super().find_class)


class _JoblibUnpickler(pickle._Unpickler):
    """The slower unpickler, which alone can stop at an array's wrapper and read the bytes behind it."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]

    def __init__(self, file: Any, trust: bool) -> None:
        super().__init__(file, encoding=_ENCODING)
        self._file, self._trust = file, trust

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (JOBLIB_MODULE, "NumpyArrayWrapper"):
            return JoblibArray
        return _find(module, name, self._trust, super().find_class)

    def _build(self) -> None:
        pickle._Unpickler.dispatch[pickle.BUILD[0]](self)  # type: ignore[arg-type]
        wrapper = self.stack[-1]
        if not isinstance(wrapper, JoblibArray):
            return
        if wrapper.dtype.hasobject:
            self.stack[-1] = _Unpickler(self._file, self._trust).load()
            return
        if wrapper.numpy_array_alignment_bytes is not None:
            self._file.read(self._file.read(1)[0])
        self.stack[-1] = read_array(self._file, wrapper.shape, wrapper.dtype, fortran=wrapper.order == "F")

    dispatch[pickle.BUILD[0]] = _build


def load_object(file: Any, *, trust: bool, joblib: bool = False) -> Any:
    """The next object, leaving the file just after it."""
    return (_JoblibUnpickler if joblib else _Unpickler)(file, trust).load()


class _TorchUnpickler(_Unpickler):
    def __init__(self, file: Any, on_storage: Callable[[str, Storage], None] | None = None) -> None:
        super().__init__(file, trust=False)
        self.storages: dict[Any, Storage] = {}
        self._on_storage = on_storage

    def persistent_load(self, pid: Any) -> Storage:
        _, element, key, _, count, *view = pid
        if not is_element(element) or any(view):
            raise ValueError("it refers to an unknown kind of storage")
        if key not in self.storages:
            self.storages[key] = Storage(element, count)
            if self._on_storage:
                self._on_storage(key, self.storages[key])
        return self.storages[key]


def load_legacy_torch(file: Any) -> Any:
    """The format of ``torch.save`` up to torch 1.5, and of the storage inside every pickled tensor."""
    magic, _, _ = (load_object(file, trust=False) for _ in range(3))
    if magic != TORCH_MAGIC:
        raise ValueError("it lacks torch's magic number")
    unpickler = _TorchUnpickler(file)
    result = unpickler.load()
    keys = load_object(file, trust=False)
    if set(keys) != unpickler.storages.keys():
        raise ValueError("its tensors and storages do not match")
    for key in keys:
        storage = unpickler.storages[key]
        if int.from_bytes(file.read(8), "little") != len(storage.array):
            raise ValueError("a storage has the wrong length")
        storage.fill(file)
    return result


def _storage_from_bytes(data: bytes) -> Any:
    """Stands in for ``torch.storage._load_from_bytes``, which is an unrestricted ``torch.load``."""
    return load_legacy_torch(io.BytesIO(data))


def load_torch_archive(file: IO[bytes]) -> Any:
    import zipfile

    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        folder = names[0].rpartition("/")[0]
        big_endian = f"{folder}/byteorder" in names and archive.read(f"{folder}/byteorder") == b"big"

        def fill(key: str, storage: Storage) -> None:
            with archive.open(f"{folder}/data/{key}") as member:
                storage.fill(member, big_endian=big_endian)

        with archive.open(f"{folder}/data.pkl") as member:
            result = _TorchUnpickler(member, fill).load()
            member.read()  # zipfile checks the CRC on reaching the end
            return result


def load_with_torch(file: IO[bytes]) -> Any:
    """A trusted torch file, which may hold anything."""
    try:
        return import_module("torch").load(file, map_location="cpu", weights_only=False)
    except ImportError as error:
        raise missing_package(error) from error
