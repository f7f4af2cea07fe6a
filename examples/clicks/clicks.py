"""Train a click model on raw logs, and serve it from raw values.

    python examples/clicks/clicks.py [--rows 400000]

clicks.yaml holds all the preparation. The script writes raw/ and out/ beside itself.
"""

import argparse
import shutil
from pathlib import Path

import keras
import tensorflow as tf
from raw_clicks import DAYS, draw, write_raw

import shardmill

SPEC = Path(__file__).with_name("clicks.yaml")


def make_model(transform):
    """An embedding table for each category, just large enough for its ids."""
    inputs = {
        name: keras.Input(kind.shape, dtype=kind.dtype, name=name)
        for name, kind in transform.outputs.items()
    }
    embedded = [
        keras.layers.Embedding(size, 4)(inputs["ids"][:, place])
        for place, size in enumerate(transform.cardinalities["ids"])
    ]
    joined = keras.layers.Concatenate()([inputs["counts"], *embedded])
    hidden = keras.layers.Dense(32, activation="relu")(joined)
    return keras.Model(inputs, keras.layers.Dense(1, activation="sigmoid")(hidden))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=400_000)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=SPEC.parent)
    args = parser.parse_args(argv)
    keras.utils.set_random_seed(0)

    write_raw(args.folder / "raw", args.rows)
    if args.folder.resolve() != SPEC.parent.resolve():
        shutil.copy(SPEC, args.folder)
    shardmill.run(args.folder / SPEC.name, overwrite=True)
    dataset, served = args.folder / "out" / "clicks", args.folder / "out" / "model"
    transform = shardmill.load_transform(dataset)
    print("Rows of the embedding tables:", transform.cardinalities["ids"])

    train, val, test = (
        shardmill.load(dataset, split, batch_size=512, label="label")
        for split in ("train", "val", "test")
    )
    model = make_model(transform)
    model.compile(keras.optimizers.Adam(3e-3), "binary_crossentropy", metrics=["auc"])
    model.fit(train, validation_data=val, epochs=args.epochs, shuffle=False, verbose=2)
    auc = model.evaluate(test, verbose=0, return_dict=True)["auc"]
    print(f"Test AUC: {auc:.3f}")

    raw = transform.keras_inputs(dense=True)
    keras.Model(raw, model(transform.keras_layer()(raw))).export(served, verbose=False)
    new = draw(3, seed=DAYS, gaps=0).to_pydict()
    request = {name: tf.constant(new[name], raw[name].dtype) for name in raw}
    server = tf.saved_model.load(served)
    print("Served chances of a click:", server.serve(request).numpy().ravel())
    return auc


if __name__ == "__main__":
    main()
