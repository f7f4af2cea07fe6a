"""Input pipelines as they are written by hand, with parallel maps and prefetching."""

import math
from pathlib import Path

import tensorflow as tf

AUTOTUNE = tf.data.AUTOTUNE


def parsed(dataset, features, batch_size, *, shuffle=False):
    """`TFRecordDataset.batch().map(parse_example)` over the train split."""
    records = tf.data.TFRecordDataset(sorted(map(str, Path(dataset, "train").glob("*.tfrecord"))))
    if shuffle:
        records = records.shuffle(10_000)
    batches = records.batch(batch_size)
    return batches.map(lambda b: tf.io.parse_example(b, features), AUTOTUNE).prefetch(AUTOTUNE)


def export_z_scores(table, folder):
    """A SavedModel with one signature, which scales each column of the table."""
    columns = {name: table[name].to_numpy() for name in table.column_names}

    def scale(**inputs):
        return {
            name: (x - columns[name].mean()) / columns[name].std() for name, x in inputs.items()
        }

    specs = {name: tf.TensorSpec([None], tf.float64) for name in columns}
    signature = tf.function(scale, autograph=False).get_concrete_function(**specs)
    tf.saved_model.save(tf.Module(), folder, signature)


def views_by_image(records, batch_size):
    """What `paired_views` does by default, one image at a time with `tf.image`."""

    def pair(record):
        image = tf.image.convert_image_dtype(record["image"], tf.float32)
        x = tf.cond(_coin(), lambda: image[4:24, 4:24], lambda: _random_crop(image, 20))
        views = tf.stack([_view(image) for _ in range(5)])
        return {"x": tf.image.resize(x, (24, 24)), "gx": views, "label": record["label"]}

    return records.map(pair, AUTOTUNE).batch(batch_size).prefetch(AUTOTUNE)


def _coin():
    return tf.random.uniform(()) < 0.5


def _random_crop(image, side):
    cropped = tf.image.random_crop(image, [side, side, image.shape[-1]])
    return tf.ensure_shape(cropped, [None, None, image.shape[-1]])


def _rotate(image):
    angle = tf.random.uniform((), -25, 25) * math.pi / 180
    cos, sin, centre = tf.cos(angle), tf.sin(angle), 13.5
    transform = [cos, -sin, centre * (1 - cos + sin), sin, cos, centre * (1 - cos - sin), 0.0, 0.0]
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=image[None],
        transforms=[transform],
        output_shape=[28, 28],
        fill_value=0.0,
        interpolation="BILINEAR",
        fill_mode="NEAREST",
    )[0]


def _view(image):
    rotated = tf.cond(_coin(), lambda: _rotate(image), lambda: image)
    side = 16 + 4 * tf.random.uniform((), 0, 3, tf.int32)
    view = tf.image.resize(_random_crop(rotated, side), (24, 24))
    view = tf.image.random_contrast(tf.image.random_brightness(view, 0.4), 0.6, 1.4)
    view = tf.clip_by_value(view, 0.0, 1.0)
    if image.shape[-1] == 3:
        view = tf.image.random_hue(tf.image.random_saturation(view, 0.6, 1.4), 0.125)
    return view
