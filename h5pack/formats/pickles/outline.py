"""The outline of a simple pickle: its dicts and tuples, and where in the file each of their values lies.

Array bytes are passed over unread, and nothing is imported or called. Only a short pickle of Python's own
containers and scalars, and of NumPy's numbers, has an outline.
"""

from __future__ import annotations

import io
import pickletools
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from h5pack.formats.objects.alike import Doubt, Place
from h5pack.formats.objects.records import MANY_KEYS
from h5pack.schema import DType

# Enough for some dozens of arrays. Each opcode takes about a microsecond here.
_MAX_OPCODES = 2000
_MAX_STRING_BYTES = 1 << 10

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_NUMBERS = {"BININT1": "u1", "BININT2": "<u2", "BININT": "<i4", "BINFLOAT": ">f8"}
# For opcodes that bytes follow, the width of the count that comes first.
_TEXTS = {"SHORT_BINUNICODE": 1, "BINUNICODE": 4}
_BYTES = {
    "SHORT_BINSTRING": 1,
    "BINSTRING": 4,
    "SHORT_BINBYTES": 1,
    "BINBYTES": 4,
    "BINBYTES8": 8,
    "BYTEARRAY8": 8,
}
_NUMPY_NAMES = {
    **{("numpy", name): name for name in ("dtype", "ndarray")},
    **{
        (f"numpy.{core}.{module}", name): name
        for core in ("core", "_core")
        for module, name in (
            ("multiarray", "_reconstruct"),
            ("multiarray", "scalar"),
            ("numeric", "_frombuffer"),
        )
    },
}


@dataclass(eq=False)
class _Atom:
    """A scalar or a run of bytes. The value of a long run is None."""

    value: Any
    place: Place
    #: The pickle uses it twice, so other bytes in its place would change more than one value.
    shared: bool = False


class _Name(NamedTuple):
    name: str


@dataclass(eq=False)
class _Call:
    function: str
    arguments: Any
    state: Any = None


def read_outline(file: Any) -> Any:
    """The next object with a `Place` for each array, and for each scalar that has bytes of its own.

    It raises `Doubt` if the object has no outline, and otherwise leaves the file just after it.
    """
    try:
        node = _Machine(file).run()
        if type(node) is tuple and 1 < len(node) <= MANY_KEYS:
            return tuple(map(_outline, node))
        return _outline(node)
    except (LookupError, ValueError, TypeError, AttributeError, OverflowError, OSError, RecursionError):
        raise Doubt from None


class _Machine:
    """Pickle's stack machine, for the few opcodes that are needed. Calls are recorded, and never made."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def run(self) -> Any:
        if self._file.read(2) not in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
            raise Doubt
        for _ in range(_MAX_OPCODES):
            opcode = _OPCODES[self._file.read(1)[0]]
            if opcode.name == "STOP":
                return self._stack.pop()
            if opcode.name in _BYTES or opcode.name in _TEXTS:
                self._stack.append(self._read_string(opcode.name))
            else:
                self._step(opcode.name, opcode.arg.reader(self._file) if opcode.arg else None)
        raise Doubt

    def _read_string(self, opcode: str) -> _Atom:
        size = int.from_bytes(self._file.read(_TEXTS.get(opcode) or _BYTES[opcode]), "little")
        offset, value = self._file.tell(), None
        if size <= _MAX_STRING_BYTES:
            value = self._file.read(size)
        else:
            self._file.seek(size, io.SEEK_CUR)
        text = value.decode() if opcode in _TEXTS else None  # type: ignore[union-attr]
        return _Atom(value if text is None else text, Place(offset, (size,), np.dtype("u1"), scalar=text))

    def _step(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        match opcode:
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(_share(self._memo[argument]))
            case "BININT1" | "BININT2" | "BININT" | "BINFLOAT":
                stack.append(self._just_read(argument, _NUMBERS[opcode]))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(self._just_read(opcode == "NEWTRUE", "u1"))
            case "NONE" | "LONG1":
                stack.append(argument)
            case "MARK":
                self._outer_stacks.append(stack)
                self._stack = []
            case "EMPTY_TUPLE" | "EMPTY_LIST" | "EMPTY_DICT":
                stack.append({"EMPTY_TUPLE": (), "EMPTY_LIST": [], "EMPTY_DICT": {}}[opcode])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                items = self._pop_to_mark() if opcode == "TUPLE" else self._pop(int(opcode[-1]))
                self._stack.append(tuple(items))
            case "APPEND" | "APPENDS":
                items = self._pop_to_mark() if opcode == "APPENDS" else self._pop(1)
                self._stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop_to_mark() if opcode == "SETITEMS" else self._pop(2)
                self._stack[-1].update(zip(map(_plain, items[::2]), items[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                module, name = argument.split(" ") if argument else map(_plain, self._pop(2))
                stack.append(_Name(_NUMPY_NAMES[module, name]))
            case "REDUCE":
                function, arguments = self._pop(2)
                stack.append(_Call(function.name, arguments))
            case "BUILD" if isinstance(stack[-2], _Call) and stack[-2].state is None:
                state = stack.pop()
                stack[-1].state = state
            case "FRAME":
                pass
            case _:
                raise Doubt

    def _just_read(self, scalar: Any, spelling: str) -> _Atom:
        dtype = np.dtype(spelling)
        return _Atom(scalar, Place(self._file.tell() - dtype.itemsize, (), dtype, scalar=scalar))

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._outer_stacks.pop()
        return items


def _share(node: Any) -> Any:
    """A node from the memo. One that holds values of its own may not be used again."""
    if isinstance(node, _Atom):
        node.shared = True
    elif not (
        isinstance(node, _Name) or (isinstance(node, _Call) and node.function == "dtype" and node.state)
    ):
        raise Doubt
    return node


def _plain(node: Any) -> Any:
    """The value of a node that holds no array."""
    if isinstance(node, _Atom) and node.value is not None:
        return node.value
    if type(node) in (tuple, list):
        return type(node)(map(_plain, node))
    if node is None or type(node) is int:
        return node
    raise Doubt


def _outline(node: Any) -> Any:
    match node:
        case dict():
            return {key: _outline(value) for key, value in node.items()}
        case _Atom(shared=False) if node.place.scalar is not None:
            return node.place
        case _Call("_reconstruct", (_Name("ndarray"), _, _), (_, shape, dtype, fortran, data)):
            return _locate(data, dtype, _plain(shape), fortran=bool(_plain(fortran)))
        case _Call("_frombuffer", (data, dtype, shape, _Atom("C" | "F" as order)), None):
            return _locate(data, dtype, _plain(shape), fortran=order == "F")
        case _Call("scalar", (dtype, data), None):
            return _locate(data, dtype, (), fortran=False)
    return _plain(node)


def _locate(data: _Atom, dtype: _Call, shape: Any, *, fortran: bool) -> Place:
    place = Place(data.place.offset, tuple(shape), _number_type(dtype), fortran)
    is_bytes = data.place.scalar is None and not data.shared
    if not is_bytes or place.nbytes != data.place.nbytes or not all(type(n) is int and n >= 0 for n in shape):
        raise Doubt
    return place


def _number_type(call: _Call) -> DType:
    (code, *_), (version, order, *fields) = _plain(call.arguments), _plain(call.state)
    spelling: str = order + code if isinstance(code, str) else (order + code).decode()  # Python 2 wrote bytes
    is_plain = call.function == "dtype" and version == 3 and fields == [None, None, None, -1, -1, 0]
    if not is_plain or not re.fullmatch(r"[<>|][biufc]\d+", spelling):
        raise Doubt
    return np.dtype(spelling)
