"""How format2-media.h5 was made: `python make_format2_media.py`, with h5pack 2.0.

Do not make it again. It stands for the stores that people have, which every later release must read.
"""

import io

import numpy as np
import soundfile
from PIL import Image

import h5pack

TYPES = {"image": "image", "audio": "audio", "vector": "bfloat16"}
ROWS = {
    "image": [np.arange(60, dtype="u1").reshape(4, 5, 3), np.full((3, 2, 3), 9, "u1")],
    "audio": [np.arange(-n, n, dtype="f4")[:, None] / 64 for n in (5, 20)],
    "vector": [np.float32([1.5, -(2.0**100), 0]), np.float32([2.0**-100, 255, -0.375])],
}


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def wav(samples):
    soundfile.write(file := io.BytesIO(), samples, 8000, "FLOAT", format="WAV")
    return file.getvalue()


def given():
    """The rows as a Writer gets them. The second picture's file is grey."""
    coloured, grey = ROWS["image"]
    return {
        "image": [png(coloured), png(grey[..., 0])],
        "audio": list(map(wav, ROWS["audio"])),
        "vector": np.array(ROWS["vector"]),
    }


if __name__ == "__main__":
    with h5pack.Writer("format2-media.h5", dtype=TYPES, compression="gzip") as writer:
        writer.extend(given())
