"""Functions that use their labels, and the jobs that run them."""

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorflow_transform as tft

import shardmill
from shardmill.tft import get_basic_stats_per_key
from tests.tft.plain_tft import failure_of


def _mean_of(key, y):
    stats = get_basic_stats_per_key(key, y)
    return tf.gather(stats["mean"], tf.argmax(key[:, None] == stats["keys"][None], axis=1))


def mean_by_user(inputs):
    return {"x": _mean_of(inputs["user"], inputs["y"]), "high": tf.cast(inputs["y"] > 0, tf.int64)}


def mean_by_shop(inputs):
    return {
        "x": _mean_of(inputs["shop"], inputs["y"]),
        "user": tft.compute_and_apply_vocabulary(inputs["user"]),
        "y": tft.scale_to_z_score_per_key(inputs["y"], inputs["user"], key_vocabulary_filename="y"),
        "at": inputs["at"],
        "sent": inputs["sent"] // 10**9,
    }


def scaled_history(inputs):
    x = tft.scale_to_z_score_per_key(inputs["past.y"], inputs["user"], key_vocabulary_filename="x")
    return {"x": x, "target": inputs["y"] * 2}


def joined_label(inputs):
    return {"x": inputs["same.y"] + 1, "high": tf.cast(inputs["y"] > 0, tf.int64)}


def joined_other(inputs):
    return {"x": inputs["same.amount"] + 1, "high": tf.cast(inputs["y"] > 0, tf.int64)}


def run_labels(folder):
    n, random = np.arange(600), np.random.default_rng(0)
    rows = pd.DataFrame(
        {"n": n, "user": [f"u{user}" for user in n % 200], "shop": list("ab") * 300}
    )
    at = pd.to_datetime(n, unit="D")
    rows = rows.assign(y=random.normal(size=600), amount=n * 2.0, at=at, sent=at)
    rows.to_parquet(folder / "rows.parquet")

    def run(function, labels, out=None, **keys):
        spec = {
            "source": {"files": str(folder / "rows.parquet")},
            "preprocessing_fn": f"tests.tft.labels:{function}",
            "output": {"path": folder / (out or function)},
        }
        return shardmill.run(spec | {"labels": labels} | keys, workers=1)

    past = {"past": {"by": "user", "before": "n", "fill": {"y": 0}}}
    same = {"same": {"by": "n"}}
    forecast = {"where": {"val": "n >= 500"}}
    other = {"same": {"by": "user", "before": "n", "fill": {"y": 0}}}
    run("joined_label", "high", "of the past", join=other)
    return {
        "rows": rows,
        "by user": failure_of(lambda: run("mean_by_user", "high")),
        "by shop": run("mean_by_shop", "y"),
        "means": shardmill.read(folder / "mean_by_shop", "train")["x"].to_pylist(),
        "history": failure_of(lambda: run("scaled_history", "target", join=past)),
        "forecast": run("scaled_history", "target", join=past, split=forecast).rows.written,
        "joined label": failure_of(lambda: run("joined_label", "high", join=same)),
        "reused": failure_of(
            lambda: run("joined_label", "high", join=same, fitted=str(folder / "of the past"))
        ),
        "joined other": run("joined_other", "high", join=same).rows.written,
    }
