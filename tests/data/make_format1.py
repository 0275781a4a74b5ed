"""How format1.h5 was made: `python make_format1.py`, with h5pack 1.0.

Do not make it again. It stands for the stores that people have, which every later release must read.
"""

import numpy as np

import h5pack

CODECS = ["none", "gzip", "blosc"]
ROWS = {
    "x": np.arange(24, dtype=np.float32).reshape(4, 2, 3),
    "when": np.array(["2020-02-29T12:00:00", "NaT", "1969-12-31T23:59:59", "2100-01-01"], "M8[s]"),
    "label": ["owl", "", "cat", "owl"],
    "note": ["plain", "", "größer 😀", "a\0b"],
    "path": [np.arange(2 * n, dtype=np.int16).reshape(n, 2) for n in (2, 0, 3, 1)],
    "zero": np.zeros(4, bool),
}

if __name__ == "__main__":
    for codec in CODECS:
        options = {"compression": codec, "chunk_rows": 1, "dtype": {"label": "category"}}
        with h5pack.Writer("format1.h5", group=codec, **options) as writer:
            writer.extend({name: values[:3] for name, values in ROWS.items()}, source="first")
            writer.extend({name: values[3:] for name, values in ROWS.items()}, source="second")
