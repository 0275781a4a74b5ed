"""Write a few small CSV shards to try h5pack on: python make_shards.py [FOLDER]"""

import sys
from pathlib import Path

import numpy as np

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "shards")
folder.mkdir(parents=True, exist_ok=True)
random = np.random.default_rng(0)
for number in range(4):
    lines = ["day,site,wind,rain,heat,label"]
    for row in range(400 + 50 * number):
        day = np.datetime64("2024-01-01") + row
        wind, rain, heat = random.gamma(2.0, 3.0, 3).round(2)
        lines.append(f"{day},site-{number},{wind},{rain},{heat},{int(wind + rain > 12)}")
    (folder / f"part-{number}.csv").write_text("\n".join(lines) + "\n")
print(f"wrote 4 shards to {folder}")
