"""Reading a store with h5py alone, as docs/format.md says, and making rows of every kind to put in one."""

import json

import h5py
import hdf5plugin  # noqa: F401
import numpy as np

CODECS = ["none", "gzip", "blosc"]
KINDS = {"dtype": {"label": "category"}, "ragged": ["path"]}

_UNITS = {"days": "D", "seconds": "s", "milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}


def make_rows(count, seed=0):
    """A field of each kind, for a `Writer` with the options in `KINDS`."""
    random = np.random.default_rng(seed)
    when = np.datetime64("2020-01-01", "ms") + random.integers(0, 10**10, count)
    when[3::17] = "NaT"
    return {
        "note": ["é€\0"[: n % 4] + str(n) * (n % 3) for n in random.integers(0, 1000, count).tolist()],
        "x": random.normal(size=(count, 3, 4)).astype(np.float32),
        "when": when,
        "label": [["cat", "dog", "", "owl"][n] for n in random.integers(0, 4, count)],
        "path": [random.integers(-9, 9, (n, 2), np.int16) for n in random.integers(0, 6, count)],
    }


def cut(rows, start, stop):
    return {name: values[start:stop] for name, values in rows.items()}


def manifest(path, group="/"):
    with h5py.File(path) as file:
        return json.loads(file[group]["_h5pack/manifest"][:].tobytes())


def split(group):
    values, offsets = group["values"][:], group["offsets"][:]
    return [values[offsets[n] : offsets[n + 1]] for n in range(len(offsets) - 1)]


def strings(group):
    return [row.tobytes().decode() for row in split(group)]


def read(path, group="/"):
    """Every field, with categories by name."""
    rows = {}
    with h5py.File(path) as file:
        store = file[group]
        for field in manifest(path, group)["fields"]:
            name, kind = field["name"], field["kind"]
            if kind in ("text", "ragged"):
                rows[name] = strings(store[name]) if kind == "text" else split(store[name])
            elif kind == "category":
                names = [*strings(store[f"_h5pack/categories/{name}"]), ""]
                rows[name] = [names[code] for code in store[name][:]]
            elif kind == "datetime":
                unit, _, epoch = store[name].attrs["units"].partition(" since ")
                rows[name] = store[name][:].view(f"{'M' if epoch else 'm'}8[{_UNITS[unit]}]")
            else:
                rows[name] = store[name][:]
    return rows


def provenance(path, group="/"):
    """The paths of the sources, and the segments."""
    with h5py.File(path) as file:
        records = file[group]["_h5pack"]
        return strings(records["sources/paths"]), records["segments"][:].tolist()


def exact(rows):
    """Rows in a form that ``==`` compares bit for bit."""

    def spell(value):
        if isinstance(value, np.ndarray):
            return value.dtype.str, value.shape, value.tobytes()
        return [spell(each) for each in value] if isinstance(value, list) else value

    return [(name, spell(values)) for name, values in rows.items()]
