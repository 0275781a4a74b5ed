"""Write the small inputs of docs/recipes.md and docs/images.md into the current folder."""

import pickle
import wave
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

random = np.random.default_rng(0)
for folder in ("pickles", "csv", "shards", "masks", "photos/owl", "photos/wren", "calls/owl", "calls/wren"):
    Path(folder).mkdir(parents=True, exist_ok=True)

for n, bird in enumerate(["owl", "wren"] * 2):
    Path(f"pickles/{n}.pkl").write_bytes(pickle.dumps(random.random(251_328)))
    Path(f"shards/{n}.csv").write_text(f"wind,rain,label\n{n}.5,0.25,1\n3.5,0.75,0\n")
    for file in range(48):
        np.savetxt(f"csv/exp{n}_{file}.csv", random.random((32, 3)), delimiter=",")
    Image.fromarray(random.integers(0, 256, (40 + n, 60, 3), np.uint8)).save(f"photos/{bird}/{n}.jpg")
    Image.fromarray(random.random((40 + n, 60)) < 0.5).save(f"masks/{n}.png")
    with wave.open(f"calls/{bird}/{n}.wav", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(random.integers(-9000, 9000, 4000 + 500 * n, np.int16).tobytes())

Path("labels.csv").write_text("exp,y\n0,1\n1,0\n2,0\n3,1\n")
Path("prep.py").write_text(
    "def scale(fields, path):\n    return {'data': fields['data'] / abs(fields['data']).max()}\n"
)
with h5py.File("big.h5", "w") as big, h5py.File("sig.h5", "w") as signals:
    for n in range(5):
        big[f"grp{n}/x"], big[f"grp{n}/y"] = random.random((50 + n, 8)), np.full(50 + n, n)
        signals[f"site/day{n}/run/data"] = random.random((3, 4000))
print("wrote the inputs of the recipes")
