import csv

import numpy as np
import pytest

from examples.training import autoencoder, clustering, sentiment


def test_the_autoencoder_loss_falls(tmp_path):
    losses = autoencoder.main(["--epochs", "4", "--folder", str(tmp_path)])
    assert losses[-1] < 0.6 * losses[0]


def test_the_text_model_learns_and_scores_the_same_packed_as_bucketed(tmp_path):
    rng = np.random.default_rng(0)
    filler = ["the", "film", "plot", "was", "and", "actors", "a", "scene"]
    with open(tmp_path / "reviews.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerows([("text", "label"), ("...", 0)])
        for label in rng.integers(0, 2, 500):
            words = rng.choice([*filler, *[["dull", "great"][label]] * 3], rng.integers(10, 70))
            writer.writerow([" ".join(words), label])
    options = ["--csv", str(tmp_path / "reviews.csv"), "--steps", "15", "--folder", str(tmp_path)]
    scores = sentiment.main(options)
    assert scores["packed"] == pytest.approx(scores["bucketed"])
    assert scores["packed"] > 0.85


def test_clustering_beats_chance(tmp_path):
    information, accuracy = clustering.main(
        ["--digits", "--steps", "60", "--folder", str(tmp_path)]
    )
    assert np.mean(information[-10:]) > np.mean(information[:10]) + 0.05
    assert accuracy > 0.25
    assert (tmp_path / "out" / "views.png").read_bytes().startswith(b"\x89PNG")
