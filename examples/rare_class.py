"""Detect a rare condition from heartbeats, and score the model on patients that it has not seen.

One beat in fifty is abnormal, so a model trained on plain batches learns to say "normal". Beats of one
patient are alike, so a split by row would flatter it. Run it as `python examples/rare_class.py`.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

import h5pack

PATIENTS, BEATS, FEATURES, EPOCHS = 100, 200, 16, 3


def make_store(path):
    """Stands in for `h5pack convert`."""
    random = np.random.default_rng(0)
    with h5pack.Writer(path, dtype={"beat": "category"}) as writer:
        for patient in range(PATIENTS):
            abnormal = random.random(BEATS) < (0.1 if patient % 5 == 0 else 0)
            x = random.normal(random.normal(0, 0.3, FEATURES), 1, (BEATS, FEATURES)) + 0.7 * abnormal[:, None]
            beats = {
                "x": x.astype(np.float32),
                "beat": np.where(abnormal, "abnormal", "normal").tolist(),
                "noise": random.random(BEATS),
                "patient": np.full(BEATS, patient),
            }
            writer.extend(beats)


def train_and_score(train, valid, **sampling):
    """The share of abnormal beats that a linear model finds, and of normal ones that it flags."""
    torch.manual_seed(0)
    model = torch.nn.Linear(FEATURES, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = h5pack.torch.loader(train, 256, shuffle=True, **sampling)
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["x"]), batch["beat"]).backward()
            optimizer.step()
    with torch.no_grad():
        guesses = torch.cat([model(batch["x"]).argmax(1) for batch in h5pack.torch.loader(valid, 1024)])
    flagged = guesses.numpy() == valid["beat"].categories.index("abnormal")
    abnormal = valid["beat"] == "abnormal"
    return flagged[abnormal].mean(), flagged[~abnormal].mean()


def main():
    with tempfile.TemporaryDirectory() as folder:
        make_store(Path(folder, "beats.h5"))
        with h5pack.open(Path(folder, "beats.h5")) as store:
            clean = store.select(store["noise"] < 0.9)
            train, valid = clean.split(0.8, 0.2, groups="patient", stratify="beat")
            assert not set(train["patient"][:]) & set(valid["patient"][:])
            plain, balanced = train_and_score(train, valid), train_and_score(train, valid, balance="beat")
    for name, (found, alarms) in {"plain": plain, "balanced": balanced}.items():
        print(f"{name} batches: finds {found:.0%} of abnormal beats, and flags {alarms:.0%} of normal ones")
    assert balanced[0] > max(0.75, plain[0]) and balanced[1] < 0.25


if __name__ == "__main__":
    main()
