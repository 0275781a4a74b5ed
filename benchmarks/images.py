"""Converting a folder of JPEGs, and training from it."""

from __future__ import annotations

import io
import json
import statistics
from pathlib import Path

import numpy as np

from benchmarks.data import cached
from benchmarks.harness import Bench, Contender, converter, script
from h5pack.scheduler import usable_cores

# Width, height and how many of every 50: mostly as large as ImageNet's, and a few from cameras.
_SIZES = [
    (500, 375, 24),
    (375, 500, 8),
    (500, 333, 9),
    (640, 480, 4),
    (300, 260, 2),
    (1024, 768, 2),
    (1600, 1200, 1),
]
_CLASSES = "--path-field", r"y=class(\d+)/"
_PEERS = {
    "pillow": ("Pillow in DataLoader workers", 1.5),
    "pillow_draft": ("the same with `draft`, and resizing only the crop", None),
    "litdata": ("LitData and Pillow", None),
    "spdl": ("SPDL, with centred crops", None),
}


def _photos(bench: Bench, count: int) -> Path:
    """Smooth patches with grain, which take about as many bytes a pixel as photos do."""
    from PIL import Image

    def fill(folder: Path) -> None:
        random, files = np.random.default_rng(0), []
        for width, height in (size[:2] for size in _SIZES for _ in range(size[2])):
            patches = Image.fromarray(random.integers(256, size=(height // 8, width // 8, 3), dtype=np.uint8))
            pixels = np.asarray(patches.resize((width, height))) + random.integers(
                -12, 12, (height, width, 1)
            )
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
                file := io.BytesIO(), "JPEG", quality=90
            )
            files.append(file.getvalue())
        for number in range(count):
            (own := folder / f"class{number % 10}").mkdir(exist_ok=True)
            (own / f"{number}.jpg").write_bytes(files[random.integers(len(files))])

    return cached(bench.inputs / f"photos-{count}", fill)


def image_batches(bench: Bench) -> None:
    """Shuffled JPEGs, resized to 256 and cropped to 224, against Pillow, LitData and SPDL."""
    folder, store = _photos(bench, bench.size(1280, 128)), bench.outputs / "photos.h5"
    converter(folder, store, *_CLASSES).run()
    cores = usable_cores()

    def time(*arguments: object) -> list[float] | None:
        return json.loads(Contender([script("image_epochs", *arguments)]).run().stdout)

    # Imports take longer than epochs, so a process times several, and each peer's best setting counts.
    ours, peers = [], {}
    for name in _PEERS:
        ours += time("h5pack", store, bench.outputs, bench.rounds, 0) or []
        peers[name] = time(name, folder, bench.outputs, max(bench.rounds // 2, 1), cores, cores + cores // 2)
    for name, (against, target) in _PEERS.items():
        if (seconds := peers[name]) is None:
            bench.notes.append(f"{name} is not installed, or lacks FFmpeg, so it was left out.")
        else:
            bench.speed(
                "An epoch of JPEGs, cropped to 224", statistics.median(ours), min(seconds), against, target
            )


def image_folder(bench: Bench) -> None:
    """Converting JPEGs, against decoding each once on all cores, and memory as they grow tenfold."""
    count = bench.size(6000, 200)
    many, few, store = _photos(bench, count), _photos(bench, count // 10), bench.outputs / "photos.h5"
    ours, peer = bench.race(converter(many, store, *_CLASSES), Contender([script("decode_each", many)]))
    bench.speed(f"{count:,} JPEGs in folders", ours.seconds, peer.seconds, "decoding each once", 1)

    def peaks(folder: Path) -> list[int]:
        paths = (f"{path.relative_to(folder)}\n" for path in folder.rglob("*.jpg"))
        (table := bench.outputs / "paths.csv").write_text("photo\n" + "".join(paths))
        contenders = (
            converter(table, store, "--dtype", "photo=image", "--root", folder),
            converter(folder, store, *_CLASSES),
        )
        found = [each.run().peak_bytes for each in contenders]
        return [*found, int(Contender([script("image_memory", store)]).run().stdout)]

    works = (
        "Converting a column of their paths",
        "Converting their folders",
        "An epoch of them, less the page cache",
    )
    for work, large, small in zip(works, peaks(many), peaks(few), strict=True):
        bench.cost(f"{work}, peak memory", large, small, "for a tenth of the rows", "bytes", at_most=1.5)
