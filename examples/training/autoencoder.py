"""Train an autoencoder straight from .npy shards, with no ETL first.

    python examples/training/autoencoder.py [--files 'my-shards/*.npy']

Without --files, scikit-learn's copy of the UCI handwritten digits is written as four shards.
"""

import argparse
import glob
import math
from pathlib import Path

import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.preprocessing import MinMaxScaler

import shardmill


def write_digits(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for index, shard in enumerate(np.array_split(load_digits().images, 4)):
        np.save(folder / f"digits-{index}.npy", shard)
    return f"{glob.escape(str(folder))}/digits-*.npy"


def fit_scaler(files):
    scaler = MinMaxScaler()
    for batch in shardmill.load_npy(files, batch_size=4096, columns="x").as_numpy_iterator():
        scaler.partial_fit(batch.reshape(len(batch), -1))
    return scaler


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", help="a glob of .npy shards")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent)
    args = parser.parse_args(argv)
    keras.utils.set_random_seed(0)

    files = args.files or write_digits(args.folder / "raw" / "digits")
    pairs = shardmill.load_npy(
        files,
        transform=fit_scaler(files),
        batch_size=64,
        columns="x",
        autoencode=True,
        shuffle=True,
        cache=not args.files,  # Your own shards may not fit in memory.
    )

    shape = tuple(pairs.element_spec[0].shape[1:])
    model = keras.Sequential(
        [
            keras.Input(shape),
            keras.layers.Flatten(),
            keras.layers.Dense(64, "relu"),
            keras.layers.Dense(12),
            keras.layers.Dense(64, "relu"),
            keras.layers.Dense(math.prod(shape), "sigmoid"),
            keras.layers.Reshape(shape),
        ]
    )
    model.compile(keras.optimizers.Adam(3e-3), "mse")
    losses = model.fit(pairs, epochs=args.epochs, shuffle=False, verbose=2).history["loss"]
    print(f"The loss went from {losses[0]:.4f} to {losses[-1]:.4f}.")
    return losses


if __name__ == "__main__":
    main()
