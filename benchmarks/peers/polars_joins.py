"""The joins in Polars: read the columns that are used, join, shuffle, and write Parquet.

python -m benchmarks.peers.polars_joins lookup|as_of|rolling RAW OUT
"""

import sys
from pathlib import Path

import polars as pl


def joined(case: str, raw: Path) -> pl.LazyFrame:
    """The files are in time order, and Polars is told so, which spares it every sort."""
    events = pl.scan_parquet(raw / "events-*.parquet").set_sorted("time")
    if case == "lookup":
        items = pl.scan_parquet(raw / "items.parquet")
        return events.join(items, on="item", how="left").rename({"weight": "value"})
    if case == "as_of":
        prices = pl.scan_parquet(raw / "prices.parquet").set_sorted("time")
        rows = events.join_asof(prices, on="time", by="shop", check_sortedness=False)
        return rows.rename({"price": "value"})
    # It is quicker than `rolling`, which would also need joining back to the events.
    mean = pl.col("amount").rolling_mean_by("time", "7d", closed="left")
    return events.with_columns(value=mean.over("user"))


if __name__ == "__main__":
    case, raw, out = sys.argv[1], *map(Path, sys.argv[2:])
    rows = joined(case, raw).select("event", "amount", "value").collect()
    out.mkdir(parents=True)
    shuffled = rows.sample(fraction=1, shuffle=True, seed=0)
    shuffled.write_parquet(out / "train.parquet", compression="uncompressed", statistics=False)
