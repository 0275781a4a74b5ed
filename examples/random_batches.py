"""Train on batches mixed from all groups of an existing HDF5 file, with no conversion.

Each of the file's 125 uneven groups holds one class, so batches taken from one group at a time would
teach a model little. Run it as `python examples/random_batches.py`.
"""

import tempfile
from pathlib import Path

import h5py
import numpy as np

import h5pack

CLASSES, FEATURES, EPOCHS = 5, 64, 3


def make_file(path):
    """Stands in for a file that another program wrote."""
    random = np.random.default_rng(0)
    centres = random.normal(0, 0.6, (CLASSES, FEATURES))
    with h5py.File(path, "w") as file:
        for number in range(125):
            rows, label = random.integers(20, 300), number % CLASSES
            file[f"grp{number}/x"] = 50 + 10 * random.normal(centres[label], 1, (rows, FEATURES)).astype("f4")
            file[f"grp{number}/y"] = np.full(rows, label)


def train_and_score(store):
    """Softmax regression, scored on groups that it has not seen."""
    train, valid = store.split(0.8, 0.2, by="source", seed=0)
    stats = train["x"].stats()
    weights = np.zeros((FEATURES, CLASSES))
    for epoch in range(EPOCHS):
        for batch in train.batches(32, shuffle=True, epoch=epoch):
            x = (batch["x"] - stats.mean) / stats.std
            scores = x @ weights
            errors = np.exp(scores - scores.max(axis=1, keepdims=True))
            errors /= errors.sum(axis=1, keepdims=True)
            errors[np.arange(len(x)), batch["y"]] -= 1
            weights -= 0.05 * x.T @ errors / len(x)

        correct = 0
        for batch in valid.batches(1024):
            scores = (batch["x"] - stats.mean) / stats.std @ weights
            correct += (scores.argmax(axis=1) == batch["y"]).sum()
        print(f"epoch {epoch}: accuracy {correct / len(valid):.3f}")
    return correct / len(valid)


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "big.h5")
        make_file(path)
        with h5pack.open(path, group="grp*") as store:
            print(store)
            _, rows = next(store.batches(32, shuffle=True, epoch=0, with_index=True))
            groups = len(set(store.locate(rows).source))
            print(f"a batch of 32 rows comes from {groups} groups")
            assert groups > 20
            assert train_and_score(store) > 0.95


if __name__ == "__main__":
    main()
