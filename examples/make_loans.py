"""Write CSV shards of loans with four common faults, to try `h5pack info --html` on.

Run it as `python examples/make_loans.py [FOLDER]`.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

ROWS = 24_000
random = np.random.default_rng(0)
income, debt = random.lognormal(10.7, 0.35, ROWS).round(-2), random.beta(2, 5, ROWS).round(3)
score = random.normal(690, 55, ROWS).clip(300, 850).round()
late = random.random(ROWS) < 1 / (1 + np.exp((score - 620) / 40 - 2 * debt))
days = random.triangular(0, 600, 730, ROWS).astype(int)
loans = pd.DataFrame(
    {
        "loan_id": 100_000 + random.permutation(ROWS),
        "amount": random.gamma(4, 3000, ROWS).round(-2),
        "income": np.where(random.random(ROWS) < 0.08, np.nan, income),
        "debt_ratio": debt,
        "score": score,
        "age": (21 + 55 * random.beta(2, 3.5, ROWS)).round(),
        "rate": (np.where(score > 680, 4.5, 9) + random.normal(0, 0.9, ROWS)).round(2),
        "months": random.choice([12, 24, 36, 48, 60], ROWS, p=[0.1, 0.2, 0.4, 0.1, 0.2]),
        "years_in_job": np.where(random.random(ROWS) < 0.21, np.nan, random.poisson(5, ROWS)),
        "accounts": random.poisson(2.2, ROWS),
        "version": 3,
        "reminders_sent": 3 * late,
        "opened": np.datetime64("2023-01-01") + days,
        "purpose": random.choice(["car", "home", "study", "other"], ROWS, p=[0.42, 0.3, 0.1, 0.18]),
        "status": np.where(late, "late", "repaid"),
    }
).sort_values("status", kind="stable")

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "loans")
folder.mkdir(parents=True, exist_ok=True)
for number, rows in enumerate(np.split(np.arange(ROWS), [7000, 13_500, 20_000])):
    loans.iloc[rows].to_csv(folder / f"part-{number}.csv", index=False)
print(f"wrote 4 shards to {folder}")
