"""Transforms for `--format bytes`, which give each file's content as ``fields["data"]``."""

import io
import wave

import numpy as np
from PIL import Image


def image(fields, path):
    """Any picture that Pillow reads, as 32 x 32 x 3 bytes."""
    picture = Image.open(io.BytesIO(fields["data"])).convert("RGB")
    return {"data": np.asarray(picture.resize((32, 32)))}


def sound(fields, path):
    """The samples of a 16-bit mono WAV file."""
    with wave.open(io.BytesIO(fields["data"])) as file:
        if (file.getsampwidth(), file.getnchannels()) != (2, 1):
            raise ValueError("only 16-bit mono sound is expected")
        return {"data": np.frombuffer(file.readframes(file.getnframes()), "<i2")}
