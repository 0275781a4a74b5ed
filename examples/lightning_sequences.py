"""Classify token sequences of very different lengths, under Lightning with its default settings.

`bucket` gives each batch sequences of similar length, so that little of it is padding. The same loaders
work with `devices=2, strategy="ddp"`. Run it as `python examples/lightning_sequences.py`.
"""

import tempfile
from pathlib import Path

import lightning
import numpy as np
import torch

import h5pack

SEQUENCES, WORDS, TOPICS, PAD = 3000, 200, 4, 0


def make_store(path):
    """Each topic has its own favourite words."""
    random = np.random.default_rng(0)
    frequencies = random.dirichlet(np.full(WORDS - 1, 0.3), TOPICS)
    with h5pack.Writer(path, ragged=["tokens"]) as writer:
        for topic in random.integers(TOPICS, size=SEQUENCES):
            tokens = 1 + random.choice(WORDS - 1, 3 + int(random.lognormal(3, 0.8)), p=frequencies[topic])
            writer.append({"tokens": tokens, "topic": topic})


class MeanOfWords(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.scores = torch.nn.Embedding(WORDS, TOPICS, padding_idx=PAD)

    def forward(self, batch):
        return self.scores(batch["tokens"]).sum(1) / batch["tokens.length"][:, None]

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch), batch["topic"])

    def validation_step(self, batch):
        right = self(batch).argmax(1) == batch["topic"]
        self.log("accuracy", right.float().mean(), batch_size=len(right), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def main():
    with tempfile.TemporaryDirectory() as folder:
        make_store(Path(folder, "topics.h5"))
        with h5pack.open(Path(folder, "topics.h5")) as store:
            train, valid = store.split(0.9, 0.1, stratify="topic")
            for bucket in (None, "tokens"):
                cells = sum(batch["tokens"].size for batch in train.batches(32, pad=PAD, bucket=bucket))
                print(f"bucket={bucket!r}: {1 - train['tokens'].lengths().sum() / cells:.0%} is padding")
            lightning.seed_everything(0)
            trainer = lightning.Trainer(
                max_epochs=2,
                accelerator="cpu",
                default_root_dir=folder,
                logger=False,
                enable_progress_bar=False,
            )
            trainer.fit(
                MeanOfWords(),
                h5pack.torch.loader(train, 32, shuffle=True, pad=PAD, bucket="tokens"),
                h5pack.torch.loader(valid, 32, pad=PAD, bucket="tokens"),
            )
    accuracy = trainer.callback_metrics["accuracy"].item()
    print(f"accuracy {accuracy:.3f}")
    assert accuracy > 0.9


if __name__ == "__main__":
    main()
