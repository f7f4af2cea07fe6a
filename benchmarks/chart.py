"""Draws the README's chart from the figures that `benchmarks.etl` saved."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.etl_report import Figures
from benchmarks.measure import ROOT, WORK

CONTENDERS = {
    "shardmill": "shardmill",
    "in_memory": "In-memory script",
    "tft": "TensorFlow Transform",
}
TITLES = {
    "dense": "Dense: .npy rows of 64 floats, min-max scaled",
    "keyed": "Keyed: TFRecords, per-key z-scores and a vocabulary",
}
OURS, THEIRS, INK = "#0b6bcb", "#b4bcc6", "#24292f"
STYLE = {"font.size": 10, "text.color": INK, "ytick.color": INK, "svg.hashsalt": "shardmill"}


def draw(workloads: Figures, image: Path) -> None:
    results = {name: sizes[0] for name, sizes in workloads.items()}
    rows = next(iter(results.values()))["rows"]
    with matplotlib.rc_context(STYLE):
        chart = Figure(figsize=(8, 0.6 + 1.6 * len(results)), layout="constrained")
        chart.get_layout_engine().set(w_pad=0.15, h_pad=0.12)
        chart.suptitle(f"Time for {rows:,} rows: whole process, one worker", weight="bold")
        panels = chart.subplots(len(results), squeeze=False)[:, 0]
        for panel, (name, result) in zip(panels, results.items(), strict=True):
            _draw_bars(panel, result)
            panel.set_title(TITLES[name], loc="left", fontsize=10)
        image.parent.mkdir(parents=True, exist_ok=True)
        chart.savefig(image, dpi=150, metadata={"Date": None})


def _draw_bars(panel: Axes, result: Figures) -> None:
    ours, *theirs = seconds = [result[contender]["seconds"] for contender in CONTENDERS]
    bars = panel.barh(list(CONTENDERS.values()), seconds, 0.7, color=[OURS, THEIRS, THEIRS])
    labels = [f"{taken:.0f} s, {taken / ours:.1f}x as long" for taken in theirs]
    first, *_ = panel.bar_label(bars, [f"{ours:.1f} s", *labels], padding=5)
    first.set(color=OURS, weight="bold")
    panel.set(xlim=(0, max(seconds) * 1.35), xticks=[], frame_on=False)
    panel.tick_params(length=0)
    panel.invert_yaxis()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("figures", nargs="*", type=Path, default=[WORK / "etl.json"])
    parser.add_argument("--image", type=Path, default=ROOT / "docs" / "images" / "speed.svg")
    options = parser.parse_args()
    runs = [json.loads(path.read_text())["workloads"] for path in options.figures]
    draw({name: sizes for run in runs for name, sizes in run.items()}, options.image)
