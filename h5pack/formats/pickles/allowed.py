"""The names that a pickle may use, as exact pairs of module and name.

`loading` adds the two that need an unpickler of their own: joblib's arrays and torch's pickled storages.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

from h5pack.errors import DataError
from h5pack.formats.pickles import standins, tensors

_MASKED_DTYPES = " ".join(f"{sign}Int{bits}Dtype" for sign in ("", "U") for bits in (8, 16, 32, 64))

# Names that stand for themselves. Each builds a value from data, and none looks up or runs code.
_REAL = {
    "builtins": "bool bytearray bytes complex dict float frozenset int list object range set slice str tuple",
    "collections": "OrderedDict defaultdict Counter",
    "copyreg": "_reconstructor",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "dateutil.tz.tz": "tzoffset tzutc",
    "zoneinfo": "ZoneInfo",
    "numpy": "dtype record",
    "numpy.ma": "MaskedArray",
    "numpy.ma.core": "MaskedArray MaskedConstant",
    "numpy._core._internal": "_convert_to_stringdtype_kwargs",
    "pandas._libs.arrays": "__pyx_unpickle_NDArrayBacked",
    "pandas._libs.internals": "_unpickle_block",
    "pandas._libs.interval": "__pyx_unpickle_IntervalMixin",
    "pandas._libs.sparse": "BlockIndex IntIndex",
    "pandas._libs.tslibs.offsets": "BusinessDay BusinessHour BusinessMonthBegin BusinessMonthEnd Day Hour "
    "Micro Milli Minute MonthBegin MonthEnd Nano QuarterBegin QuarterEnd Second SemiMonthBegin SemiMonthEnd "
    "Week YearBegin YearEnd",
    "pandas._libs.tslibs.timedeltas": "_timedelta_unpickle",
    "pandas._libs.tslibs.timestamps": "_unpickle_timestamp",
    "pandas.core.indexes.base": "_new_Index",
    "pandas.core.indexes.datetimes": "_new_DatetimeIndex",
    "pandas.core.indexes.interval": "_new_IntervalIndex",
    "pandas.core.indexes.timedeltas": "_new_TimedeltaIndex",
    "pandas.core.internals.managers": "BlockManager SingleBlockManager",
    "pyarrow.lib": "binary decimal128 dictionary duration field large_list list_ "
    "py_buffer time32 time64 timestamp type_for_alias",
}

# Public classes by where they live now, and then by the inner modules that older pickles name.
_PUBLIC = {
    "pandas": {
        "pandas._libs.interval": "Interval",
        "pandas._libs.missing": "NA",
        "pandas._libs.tslibs.nattype": "NaT",
        "pandas._libs.tslibs.period": "Period",
        "pandas._libs.tslibs.timedeltas": "Timedelta",
        "pandas.core.arrays.arrow.dtype": "ArrowDtype",
        "pandas.core.arrays.boolean": "BooleanDtype",
        "pandas.core.arrays.categorical": "Categorical",
        "pandas.core.arrays.floating": "Float32Dtype Float64Dtype",
        "pandas.core.arrays.integer": _MASKED_DTYPES,
        "pandas.core.arrays.sparse.dtype": "SparseDtype",
        "pandas.core.arrays.string_": "StringDtype",
        "pandas.core.dtypes.dtypes": "ArrowDtype CategoricalDtype DatetimeTZDtype IntervalDtype PeriodDtype "
        "SparseDtype",
        "pandas.core.frame": "DataFrame",
        "pandas.core.indexes.base": "Index",
        "pandas.core.indexes.category": "CategoricalIndex",
        "pandas.core.indexes.datetimes": "DatetimeIndex",
        "pandas.core.indexes.interval": "IntervalIndex",
        "pandas.core.indexes.multi": "MultiIndex",
        "pandas.core.indexes.period": "PeriodIndex",
        "pandas.core.indexes.range": "RangeIndex",
        "pandas.core.indexes.timedeltas": "TimedeltaIndex",
        "pandas.core.series": "Series",
    },
    "pandas.arrays": {
        "pandas.core.arrays.arrow.array": "ArrowExtensionArray",
        "pandas.core.arrays.boolean": "BooleanArray",
        "pandas.core.arrays.datetimes": "DatetimeArray",
        "pandas.core.arrays.floating": "FloatingArray",
        "pandas.core.arrays.integer": "IntegerArray",
        "pandas.core.arrays.interval": "IntervalArray",
        "pandas.core.arrays.period": "PeriodArray",
        "pandas.core.arrays.sparse.array": "SparseArray",
        "pandas.core.arrays.string_": "StringArray",
        "pandas.core.arrays.string_arrow": "ArrowStringArray",
        "pandas.core.arrays.timedeltas": "TimedeltaArray",
    },
    "scipy.sparse": {
        f"scipy.sparse.{module}": f"{format}_matrix {format}_array"
        for format in ("bsr", "dia", "dok", "lil")
        for module in (format, f"_{format}")
    },
}

#: Names that their library has since moved or dropped.
MOVED = {
    **{
        (module, name): (home, name)
        for home, modules in _PUBLIC.items()
        for old, names in modules.items()
        for module in (old, home)
        for name in names.split()
    },
    **{
        ("pandas.core.indexes.numeric", f"{kind}64Index"): ("pandas", "Index")
        for kind in ("Int", "UInt", "Float")
    },
    **{
        ("scipy.sparse._arrays", f"{format}_array"): ("scipy.sparse", f"{format}_array")
        for format in ("bsr", "dia", "dok", "lil")
    },
    ("pandas.core.internals.blocks", "new_block"): ("pandas._libs.internals", "_unpickle_block"),
}

_IMPORTED = {(module, name): (module, name) for module, names in _REAL.items() for name in names.split()}
_IMPORTED |= MOVED
_STAND_INS = standins.BY_NAME | tensors.BY_NAME

_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_PYTHON_2_BUILTINS = {"xrange": "range", "long": "int", "unicode": "str"}
_PACKAGES = {"dateutil": "python-dateutil", "sklearn": "scikit-learn"}


def find_allowed(module: str, name: str) -> Any:
    """What a name stands for. One that is not on the list is refused, and nothing is imported for it."""
    module = _PYTHON_2_MODULES.get(module, module)
    key = module, _PYTHON_2_BUILTINS.get(name, name) if module == "builtins" else name
    if key in _STAND_INS:
        return _STAND_INS[key]
    if key not in _IMPORTED:
        raise standins.refusal(f"{module}.{name}")
    home, name = _IMPORTED[key]
    return getattr(import_module(home), name)


def missing_package(error: ImportError) -> DataError:
    module = (error.name or "").partition(".")[0]
    if not module or not isinstance(error, ModuleNotFoundError) or module != error.name:
        return DataError(f"this pickle was made with other library versions than those here ({error})")
    package = _PACKAGES.get(module, module)
    return DataError(f"loading this pickle needs the package {package!r}; install it beside h5pack")
