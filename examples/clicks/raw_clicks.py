"""Made-up click logs in the shape of Criteo's, in which a click does depend on the row."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

DAYS = 4
CATEGORIES = np.geomspace(3, 5_000_000, 26).astype(int)  # How many values each column can have.


def draw(rows: int, seed: int, gaps: float = 0.1) -> pa.Table:
    random = np.random.default_rng(seed)
    columns, odds = {}, np.full(rows, -1.5)
    for place in range(13):
        counts = random.geometric(0.5 ** (1 + place % 6), rows) - 2  # Logs have negative counts.
        columns[f"i{place}"] = pa.array(counts, mask=random.random(rows) < gaps)
        odds += 0.3 * np.cos(place) * np.log(counts + 2)
    for place, size in enumerate(CATEGORIES):
        values = random.zipf(1.3, rows) % size
        hashes = np.char.mod("%08x", (values + 1) * (2 * place + 40_503) ** 2 % 2**32)
        columns[f"c{place}"] = pa.array(hashes, mask=random.random(rows) < gaps)
        odds += 0.35 * np.sin(values * (place + 1.0) + place)  # What the embeddings must learn.
    clicked = random.random(rows) < 1 / (1 + np.exp(-odds))
    return pa.table({"label": clicked.astype(np.int64), **columns})


def write_raw(folder: Path, rows: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    options = pyarrow.csv.WriteOptions(delimiter="\t", quoting_style="none")
    for day in range(DAYS):
        pyarrow.csv.write_csv(draw(rows // DAYS, seed=day), folder / f"day-{day}.tsv", options)
