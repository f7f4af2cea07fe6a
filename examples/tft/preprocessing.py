"""An ordinary TensorFlow Transform function, which also uses shardmill's per-key scaler."""

import tensorflow as tf
import tensorflow_transform as tft

from shardmill.tft import scale_by_min_max_per_key


def preprocessing_fn(inputs):
    delay = inputs["dep_delay"]  # Sparse: at most one value a flight.
    carrier = delay.with_values(tf.gather(inputs["carrier"], delay.indices[:, 0]))
    return {
        "delay": fill_in(scale_by_min_max_per_key(carrier, delay), 0.5),
        "air_time": tft.scale_to_z_score(inputs["air_time"]),
        "distance": tft.bucketize(inputs["distance"], num_buckets=4),
        "origin_id": tft.compute_and_apply_vocabulary(inputs["origin"], vocab_filename="origins"),
        "flight": inputs["flight"],
        "late": tf.cast(inputs["arr_delay"] > 15, tf.int64),
    }


preprocessing_fn.feature_spec = {
    "dep_delay": tf.io.VarLenFeature(tf.float32),  # It may be missing.
    "arr_delay": tf.io.FixedLenFeature([], tf.float32),
    "air_time": tf.io.FixedLenFeature([], tf.float32),
    "distance": tf.io.FixedLenFeature([], tf.int64),
    "flight": tf.io.FixedLenFeature([], tf.int64),
    "carrier": tf.io.FixedLenFeature([], tf.string),
    "origin": tf.io.FixedLenFeature([], tf.string),
}


def fill_in(optional, default):
    """One value for each row, from a sparse column that has at most one."""
    column = tf.SparseTensor(optional.indices, optional.values, [optional.dense_shape[0], 1])
    return tf.sparse.to_dense(column, default)[:, 0]
