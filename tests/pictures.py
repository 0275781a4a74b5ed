"""Small images and sounds, as people save them."""

import io
from pathlib import Path

import numpy as np
import pytest

Image = pytest.importorskip("PIL.Image")
soundfile = pytest.importorskip("soundfile")


def pixels(height=12, width=16, channels=3, seed=0, dtype=np.uint8):
    return np.random.default_rng(seed).integers(
        np.iinfo(dtype).max, size=(height, width, channels), dtype=dtype
    )


def as_image(array):
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def encode(image, format="PNG", **options):
    (as_image(image) if isinstance(image, np.ndarray) else image).save(
        file := io.BytesIO(), format, **options
    )
    return file.getvalue()


def put(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)
    return data


def by_pillow(data, mode=None):
    image = Image.open(io.BytesIO(data))
    return np.atleast_3d(np.asarray(image.convert(mode) if mode else image))


def palette(indices):
    image = as_image(indices)
    image.putpalette(pixels(1, 256).tobytes())
    return image


def tone(frames=4000, channels=1):
    return (np.sin(np.arange(frames)[:, None] / (9 + np.arange(channels))) / 2).astype(np.float32)


def sound(samples, format="WAV", rate=16000):
    soundfile.write(file := io.BytesIO(), samples, rate, format=format)
    return file.getvalue()


def photos(count=12, folder="photos"):
    """Class folders of PNGs in several sizes. Gives their pixels, in the order of the rows."""
    arrays = [pixels(20 + n % 5, 30 - n % 7, seed=n) for n in range(count)]
    for n, array in enumerate(arrays):
        put(f"{folder}/{'cat' if n < count // 2 else 'dog'}/{n}.png", encode(array))
    return arrays


def same(found, expected):
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)
