"""Cluster Fashion-MNIST without labels, by maximising what two views of an image share.

    python examples/training/clustering.py [--digits]

The method is invariant information clustering (Ji, Henriques and Vedaldi, 2019). Labels serve
only to score the clusters.
"""

import argparse
import shutil
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from pictures import digits, fashion_mnist
from scipy.optimize import linear_sum_assignment

import shardmill
from shardmill import training

CLUSTERS = 10
VIEWS = 3


def prepare(images, labels, folder):
    raw, dataset = folder / "raw" / "images", folder / "out" / "images"
    raw.mkdir(parents=True, exist_ok=True)
    arrays = {"image": str(raw / "image.npy"), "label": str(raw / "label.npy")}
    np.save(arrays["image"], images)
    np.save(arrays["label"], labels)
    shutil.rmtree(dataset, ignore_errors=True)
    split = {"fractions": {"train": 0.9, "val": 0.1}}
    shardmill.run({"source": {"arrays": arrays}, "split": split, "output": {"path": str(dataset)}})
    return dataset


def build_model():
    layers = [keras.Input((24, 24, 1))]
    for filters in (16, 32, 64):
        layers += [
            keras.layers.Conv2D(filters, 3, strides=2, padding="same"),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.ReLU(),
        ]
    layers += [keras.layers.Flatten(), keras.layers.Dense(CLUSTERS, "softmax")]
    return keras.Sequential(layers)


def mutual_information(first, second):
    joint = tf.matmul(first, second, transpose_a=True)
    joint += tf.transpose(joint) + 1e-6
    joint /= tf.reduce_sum(joint)
    marginal = tf.reduce_sum(joint, axis=0)
    return tf.reduce_sum(joint * tf.math.log(joint / (marginal[:, None] * marginal)))


def accuracy(model, batches):
    """The share of images in their class's cluster, under the best one-to-one matching."""
    counts = np.zeros((CLUSTERS, CLUSTERS))
    for batch in training.as_numpy(batches):
        np.add.at(counts, (np.argmax(model(batch["x"]), axis=1), batch["label"]), 1)
    return counts[linear_sum_assignment(counts, maximize=True)].sum() / counts.sum()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--digits", action="store_true", help="use data that needs no download")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent)
    args = parser.parse_args(argv)

    data = digits() if args.digits else fashion_mnist(args.folder / "raw" / "fashion-mnist")
    dataset = prepare(*data, args.folder)
    keras.utils.set_random_seed(0)  # After the job, which may draw from Python's generator too.
    train = shardmill.load(dataset, "train", batch_size=128, epochs=None, drop_remainder=True)
    train = train.apply(training.paired_views(sample_repeats=VIEWS))
    val = shardmill.load(dataset, "val", batch_size=512)
    val = val.apply(training.paired_views(training=False))
    training.save_view_pairs(train, picture := args.folder / "out" / "views.png")
    print(f"Saved some images beside their views as {picture}")

    model, optimizer = build_model(), keras.optimizers.Adam(1e-3)

    @tf.function
    def train_step(batch):
        with tf.GradientTape() as tape:
            # gx[r * B + i] pairs with x[i], so x passes through the model once and is tiled after.
            of_x = tf.tile(model(batch["x"], training=True), [VIEWS, 1])
            loss = -mutual_information(of_x, model(batch["gx"], training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return -loss

    information = []
    for step, batch in enumerate(train.take(args.steps)):
        information.append(float(train_step(batch)))
        if step % 100 == 0:
            print(f"Step {step}: mutual information {information[-1]:.3f}")
    score = accuracy(model, val)
    print(f"Mutual information {information[-1]:.3f}; cluster accuracy {score:.1%}")
    return information, score


if __name__ == "__main__":
    main()
