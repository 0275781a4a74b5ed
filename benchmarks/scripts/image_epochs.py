"""Time epochs of cropped JPEGs: image_epochs.py READER SOURCE SCRATCH EPOCHS WORKERS...

It prints the median seconds for each number of workers, after an epoch that is not timed, or null if the
reader cannot be used.
"""

import io
import json
import os
import random
import statistics
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

BATCH, SHORTER, CROP = 64, 256, 224
OPTIONS = {"shuffle": True, "resize": {"image": SHORTER}, "crop": {"image": (CROP, CROP)}}


def prepare(file, draft=False):
    """What torchvision's Resize, RandomCrop and PILToTensor do, less the turning of axes."""
    image = Image.open(file)
    width, height = (side * SHORTER // min(image.size) for side in image.size)
    left, top = random.randint(0, width - CROP), random.randint(0, height - CROP)
    if not draft:
        return np.array(
            image.resize((width, height), Image.BILINEAR).crop((left, top, left + CROP, top + CROP))
        )
    image.draft("RGB", (width, height))
    x, y = image.width / width, image.height / height
    box = left * x, top * y, min((left + CROP) * x, image.width), min((top + CROP) * y, image.height)
    return np.array(image.resize((CROP, CROP), Image.BILINEAR, box))


def labelled(folder):
    return [(str(path), int(path.parent.name.removeprefix("class"))) for path in Path(folder).rglob("*.jpg")]


def read_h5pack(source, scratch, workers):
    import h5pack

    return h5pack.torch.loader(h5pack.open(source), BATCH, **OPTIONS).__iter__


def read_pillow(source, scratch, workers, draft=False):
    from torch.utils.data import DataLoader

    class Photos(list):
        def __getitem__(self, row):
            path, label = super().__getitem__(row)
            return {"image": prepare(path, draft), "y": label}

    photos = Photos(labelled(source))
    return DataLoader(photos, BATCH, shuffle=True, num_workers=workers, persistent_workers=True).__iter__


def read_litdata(source, scratch, workers):
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    import litdata
    from litdata.streaming.cache import Cache

    (folder := Path(scratch, f"litdata-{workers}")).mkdir()
    cache = Cache(str(folder), chunk_bytes="8MB")
    for number, (path, label) in enumerate(labelled(source)):
        cache[number] = {"image": Path(path).read_bytes(), "y": label}
    cache.done()
    cache.merge()
    rows = litdata.StreamingDataset(
        str(folder), shuffle=True, transform=lambda row: {**row, "image": prepare(io.BytesIO(row["image"]))}
    )
    return litdata.StreamingDataLoader(
        rows, batch_size=BATCH, num_workers=workers, persistent_workers=True
    ).__iter__


def read_spdl(source, scratch, workers):
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    rows = labelled(source)
    scale = f"scale={SHORTER}:{SHORTER}:force_original_aspect_ratio=increase:flags=bilinear"
    filters = f"{scale},crop={CROP}:{CROP},format=pix_fmts=rgb24"

    def load(batch):
        paths, labels = zip(*batch, strict=True)
        images = spdl.io.load_image_batch(paths, width=None, height=None, filter_desc=filters)
        return {"image": spdl.io.to_numpy(images), "y": np.array(labels)}

    def epoch():
        builder = PipelineBuilder().add_source(random.sample(rows, len(rows))).aggregate(BATCH)
        pipeline = builder.pipe(load, concurrency=workers).add_sink(4).build(num_threads=workers)
        with pipeline.auto_stop():
            yield from pipeline.get_iterator()

    try:
        load(rows[:1])
    except RuntimeError:  # it needs FFmpeg's libraries
        return None
    return epoch


def main():
    reader, source, scratch, epochs, *settings = sys.argv[1:]
    readers = {"pillow_draft": partial(read_pillow, draft=True)}
    if reader in ("litdata", "spdl") and not find_spec(reader):
        return None
    medians = []
    for workers in settings:
        epoch, seconds = (
            (readers.get(reader) or globals()[f"read_{reader}"])(source, scratch, int(workers)),
            [],
        )
        if epoch is None:
            return None
        for _ in range(1 + int(epochs)):
            began = time.perf_counter()
            for batch in epoch():
                assert tuple(batch["image"].shape) == (len(batch["y"]), CROP, CROP, 3)
            seconds.append(time.perf_counter() - began)
        medians.append(statistics.median(seconds[1:] or seconds))
    return medians


if __name__ == "__main__":
    print(json.dumps(main()))
