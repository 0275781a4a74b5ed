"""Tell upright stripes from level ones, in class folders of JPEGs of many sizes.

Run it as `python examples/classify_images.py`. It needs the extras `media` and `torch`.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import h5pack

SIZES = {"resize": {"image": 32}, "crop": {"image": (28, 28)}}


def make_photos():
    random = np.random.default_rng(0)
    for number in range(240):
        kind, shape = ["level", "upright"][number % 2], random.integers(40, 64, 2)
        stripes = np.sin(np.indices(shape)[number % 2] / random.uniform(1, 2) + random.uniform(0, 6))
        pixels = 128 + 80 * stripes[..., None] + random.normal(0, 10, (*shape, 3))
        Path("photos", kind).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(f"photos/{kind}/{number}.jpg")


def flip(row, rng):
    if rng.random() < 0.5:
        row["image"] = row["image"][:, ::-1]
    return row


def check_against_pillow(store):
    batch = next(store.batches(8, **SIZES))
    for found, path in zip(batch["image"], store.locate(slice(8)).source, strict=True):
        with Image.open(path) as image:
            width, height = (side * 32 // min(image.size) for side in image.size)
            left, top = (width - 28) // 2, (height - 28) // 2
            expected = image.resize((width, height), Image.BILINEAR).crop((left, top, left + 28, top + 28))
        assert abs(found - np.asarray(expected, int)).max() <= 1


def train_and_score(train, valid):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 5), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(8, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    def predict(batch):
        return model(batch["image"].permute(0, 3, 1, 2) / 128 - 1)

    loader = h5pack.torch.loader(train, 32, shuffle=True, augment=flip, **SIZES)
    for _ in range(4):
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(predict(batch), batch["y"]).backward()
            optimizer.step()
    right = [predict(batch).argmax(1) == batch["y"] for batch in h5pack.torch.loader(valid, 64, **SIZES)]
    return torch.cat(right).float().mean().item()


def main():
    make_photos()
    line = "h5pack convert photos/ -o photos.h5 --path-field y=photos/([^/]+)/"
    subprocess.run([sys.executable, "-m", *line.split()], check=True)
    with h5pack.open("photos.h5") as store:
        check_against_pillow(store)
        score = train_and_score(*store.split(0.8, 0.2, stratify="y"))
    print(f"{score:.0%} of the pictures that it has not seen are classed rightly")
    assert score > 0.9


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
        os.chdir("..")
