"""Keep a table of orders up to date for five weeks, train on it, and hand the result on.

The daily exports gain a column and lose another, some are corrected, and labels arrive a week late. The same
line runs every night, and the result is checked against pandas. Run it as `python examples/nightly_table.py`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import h5pack

DAYS, ORDERS, CUT = 35, 40, "2025-03-22"
FIRST_DAY = pd.Timestamp("2025-03-01")


def export_day(day, corrected=False):
    """`coupon` comes in the third week, and `legacy` goes in the fourth."""
    random = np.random.default_rng([day, corrected])
    table = pd.DataFrame(
        {
            "order_id": 20250000000 + day * 1000 + np.arange(ORDERS),
            "ts": FIRST_DAY
            + pd.to_timedelta(day * 1440 + np.sort(random.integers(1440, size=ORDERS)), "min"),
            "shop": random.choice(["north", "south", "web"], ORDERS),
            "amount": random.gamma(2, 20, ORDERS).round(2),
            "legacy": random.random(ORDERS).round(2),
            "coupon": random.random(ORDERS).round(2),
        }
    )
    return table.drop(columns=["coupon"] * (day < 14) + ["legacy"] * (day >= 21))


def run_nights(folder, path):
    """Returns the days' tables and the labels, as they are on the last night."""
    days = {}
    for night in range(DAYS):
        for day in [night] + [night - 3] * (night % 10 == 9):
            days[day] = export_day(day, corrected=day != night)
            days[day].to_csv(folder / f"days/{day:02}.csv", index=False)
        known = pd.concat([days[day] for day in range(max(1, night - 6))])
        labels = known.assign(returned=(known["amount"] > 50).astype(int))[["order_id", "returned"]]
        labels.sample(frac=1, random_state=night).to_csv(folder / "labels.csv", index=False)
        h5pack.convert(
            folder / "days",
            path,
            sync=True,
            pad_columns=True,
            field={"order_id": "order_id"},
            dtype={"shop": "category"},
            labels=folder / "labels.csv",
            on="order_id",
            unmatched="missing",
        )
    return days, labels


def train_and_predict(store):
    """Fit a logistic model to the labelled rows before the cut, and predict all rows from the cut on."""
    past, future = store.split(at=CUT, key="ts")
    past = past.select(~np.isnan(past["returned"][:]))
    stats, weights = past["amount"].stats(), np.zeros(2)

    def predict(amounts):
        features = np.column_stack([(amounts - stats.mean) / stats.std, np.ones(len(amounts))])
        return features, 1 / (1 + np.exp(-features @ weights))

    for epoch in range(20):
        for batch in past.batches(64, shuffle=True, epoch=epoch):
            features, chances = predict(batch["data"][:, 0])
            weights -= features.T @ (chances - batch["returned"]) / len(chances)
    return predict(future["amount"][:])[1], future.stored_rows


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        path = folder / "orders.h5"
        (folder / "days").mkdir()
        days, labels = run_nights(folder, path)
        with h5pack.open(path) as store:
            chances, rows = train_and_predict(store)
        h5pack.attach(path, {"chance": chances}, rows=rows)
        subprocess.run(
            [sys.executable, "-m", "h5pack", "export", path, "-o", folder / "out.parquet"], check=True
        )
        found = pd.read_parquet(folder / "out.parquet")

    expected = pd.concat(days.values(), ignore_index=True).merge(labels, "left", "order_id")
    expected.loc[expected["ts"] >= CUT, "chance"] = chances
    found = found[expected.columns].astype({"shop": str})
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, check_exact=True)
    scored = found.dropna(subset=["returned", "chance"])
    accuracy = ((scored["chance"] > 0.5) == scored["returned"]).mean()
    print(
        f"{len(found):,} orders equal to pandas; {accuracy:.0%} of {len(scored)} later ones predicted rightly"
    )
    assert accuracy > 0.9


if __name__ == "__main__":
    main()
