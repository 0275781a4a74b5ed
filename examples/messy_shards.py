"""Write the walk-through's weather logs, each saved by another hand: python messy_shards.py"""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd

random = np.random.default_rng(0)
folder = Path("logs")
folder.mkdir(exist_ok=True)


def log(site: str) -> pd.DataFrame:
    wind, rain, heat = random.gamma(2.0, 3.0, (3, 1000)).round(2)
    days = pd.date_range("2022-01-01", periods=1000)
    return pd.DataFrame(
        {"day": days, "site": site, "wind": wind, "rain": rain, "heat": heat, "storm": 1 * (wind + rain > 14)}
    )


log("north").to_csv(folder / "1.csv", index=False)
(folder / "2.csv.gz").write_bytes(gzip.compress(log("south").iloc[:, ::-1].to_csv(index=False).encode()))
semicolons = log("west").to_csv(index=False, sep=";", decimal=",")
(folder / "3.csv").write_text(f"Exported from the west station\n\n{semicolons}", encoding="utf-16")
(folder / "4.csv").write_text(log("east").to_csv(index=False) + "2024-09-27,east,3.1\n")
print(f"wrote 4 logs to {folder}")
