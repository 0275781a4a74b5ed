"""Forecast next week's sales of many shops, from one table in which their rows are mixed.

Each shop is a series, its last days are held out, and a window is four weeks of input and one of target.
Run it as `python examples/forecast_series.py`.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

import h5pack

SHOPS, DAYS, PAST, AHEAD, EPOCHS = 60, 300, 28, 7, 3


def make_table(path):
    """Each shop has its own weekly pattern. The rows are in no order."""
    random = np.random.default_rng(0)
    weeks = random.normal(0, 1, (SHOPS, 7))
    with open(path, "w") as file:
        file.write("shop,date,sales\n")
        for row in random.permutation(SHOPS * DAYS):
            shop, day = divmod(row, DAYS)
            sales = 100 + 20 * (weeks[shop, day % 7] + random.normal(0, 0.3))
            file.write(f"shop{shop},{np.datetime64('2024-01-01') + day},{sales:.2f}\n")


def train_and_score(store):
    """The mean error of a linear model on the held-out days, and that of repeating the last week."""
    past, future = store.series("shop", sort="date").split(0.8, 0.2, by="time")
    stats = past["x"].stats()

    def scale(batch):
        return [(batch[name].flatten(1) - stats.mean.item()) / stats.std.item() for name in ("x", "y")]

    def make_loader(days, **options):
        windows = days.windows(PAST + AHEAD, stride=1, take={"x": slice(PAST), "y": slice(PAST, None)})
        return h5pack.torch.loader(windows, 128, dtype=torch.float32, transform=scale, **options)

    torch.manual_seed(0)
    model = torch.nn.Linear(PAST, AHEAD)
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    loader = make_loader(past, shuffle=True)
    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    x, y = map(torch.cat, zip(*make_loader(future), strict=True))
    return [(guess - y).abs().mean().item() * stats.std.item() for guess in (model(x), x[:, -AHEAD:])]


def main():
    with tempfile.TemporaryDirectory() as folder:
        table, path = Path(folder, "sales.csv"), Path(folder, "sales.h5")
        make_table(table)
        h5pack.convert(table, path, field={"x": "sales", "y": "sales"}, dtype={"shop": "category"})
        with h5pack.open(path) as store:
            print(store)
            error, naive = train_and_score(store)
    print(f"mean error {error:.1f}, against {naive:.1f} for repeating the last week")
    assert error < 0.9 * naive


if __name__ == "__main__":
    main()
