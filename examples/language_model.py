"""Train a small language model on two corpora, of which the smaller makes up 30% of each batch.

Each corpus is converted once, as documents. They are packed into rows and mixed as they are read. Run it as
`python examples/language_model.py`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import h5pack

VOCABULARY, LENGTH, BATCH, EPOCHS = 64, 32, 20, 3
# In each corpus: the documents, the first of its 32 tokens, and the step from one token to the next.
CORPORA = {"web": (900, 0, 1), "code": (100, 32, 3)}


def make_corpus(folder, name):
    """Write tokenized documents as JSON Lines, convert them, and give them as arrays too."""
    count, first, step = CORPORA[name]
    random = np.random.default_rng(first)
    documents = [
        first + (random.integers(32) + step * np.arange(random.integers(5, 90))) % 32 for _ in range(count)
    ]
    lines = (json.dumps({"tokens": document.tolist()}) for document in documents)
    Path(folder, f"{name}.jsonl").write_text("\n".join(lines))
    line = f"h5pack convert {name}.jsonl -o {name}.h5 --dtype tokens=uint16 --quiet"
    subprocess.run([sys.executable, "-m", *line.split()], cwd=folder, check=True)
    return documents


def pack_with_numpy(documents):
    tokens = np.concatenate(documents)
    return np.pad(tokens, (0, -len(tokens) % LENGTH)).reshape(-1, LENGTH)


def train(mixed, expected):
    """The last loss of a model that predicts each token from the one before."""
    torch.set_num_threads(1)  # the model is too small to gain from more
    logits = torch.zeros(VOCABULARY, VOCABULARY, requires_grad=True)
    loader = h5pack.torch.loader(mixed, BATCH, shuffle=True, drop_last=True, with_index=True)
    for _ in range(EPOCHS):
        for batch, rows in loader:
            tokens = batch["tokens"].long()
            assert np.array_equal(tokens, expected[rows]) and (tokens[:, 0] >= 32).sum() == 0.3 * BATCH
            follows = batch["tokens.position"][:, 1:] > 0  # neither a document's first token, nor padding
            loss = torch.nn.functional.cross_entropy(logits[tokens[:, :-1][follows]], tokens[:, 1:][follows])
            with torch.no_grad():
                logits -= 50 * torch.autograd.grad(loss, logits)[0]
    return loss.item()


def main():
    with tempfile.TemporaryDirectory() as folder:
        expected = np.concatenate([pack_with_numpy(make_corpus(folder, name)) for name in CORPORA])
        packed = [h5pack.open(Path(folder, f"{name}.h5")).pack("tokens", LENGTH, pad=0) for name in CORPORA]
        with h5pack.mix(packed, shares=[0.7, 0.3]) as mixed:
            loss = train(mixed, expected)
    print(f"{len(expected):,} packed rows: the loss fell from {np.log(VOCABULARY):.2f} to {loss:.2f}")
    assert loss < 0.1


if __name__ == "__main__":
    main()
