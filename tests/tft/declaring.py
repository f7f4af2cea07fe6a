"""The user's side of the jobs in feature_specs.py."""

import tensorflow as tf
import tensorflow_transform as tft
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2

Dense, Ragged = tf.io.FixedLenFeature, tf.io.RaggedFeature
WITHOUT_DEFAULTS = {
    "id": Dense([], tf.int64),
    "optional": Ragged(tf.float32, "years", row_splits_dtype=tf.int64),
    "lines": Ragged(tf.string, "words", [Ragged.RowLengths("lengths")], tf.int64),
    "grid": tf.io.SparseFeature(["down", "across"], "weights", tf.float32, [3, 4]),
}
WITH_DEFAULTS = {
    "town": Dense([1], tf.string, ["größe"]),
    "corner": Dense([2], tf.float32, [-1.0, -2.0]),
}


def from_features(inputs):
    grid = tf.sparse.to_dense(tft.scale_to_0_1(inputs["grid"]))  # It fails on unsorted indices.
    return dict(inputs) | {
        "optional": tft.scale_to_0_1(inputs["optional"]).to_tensor(0.0, shape=[None, 1]),
        "lines": tft.compute_and_apply_vocabulary(inputs["lines"]),
        "grid": tf.ensure_shape(grid, [None, 3, 4]),
    }


def from_file(inputs):
    town = tft.compute_and_apply_vocabulary(inputs["town"], vocab_filename="towns")
    depth = tft.experimental.get_vocabulary_size_by_name("towns")
    one_hot = tf.sparse.from_dense(tf.one_hot(town[:, 0], tf.cast(depth, tf.int32)))
    tft.experimental.annotate_sparse_output_shape(one_hot, depth)
    return {
        "id": inputs["id"],
        "years": tft.scale_to_0_1(inputs["years"]),
        "town": one_hot,
        "row": tf.ensure_shape(tf.sparse.to_dense(tf.sparse.reorder(inputs["row"])), [None, 4]),
    }


def from_sequences(inputs):
    return {"id": inputs["id"], "path": tft.scale_to_0_1(inputs["path"])}


def from_text(inputs):
    return dict(inputs)


from_features.feature_spec = WITHOUT_DEFAULTS | WITH_DEFAULTS
from_file.feature_spec = "schema.pbtxt"
from_text.feature_spec = {
    "id": Dense([], tf.int64),
    "doors": Dense([], tf.string, "?"),
    "year": Dense([], tf.string),
}
from_sequences.feature_spec = text_format.Parse(
    """
    feature { name: "id" type: INT presence { min_fraction: 1 } shape {} }
    feature {
      name: "##SEQUENCE##" type: STRUCT struct_domain { feature { name: "moves" type: INT } }
    }
    tensor_representation_group { key: "" value {
      tensor_representation { key: "id" value { dense_tensor { column_name: "id" } } }
      tensor_representation {
        key: "path" value { ragged_tensor { feature_path { step: ["##SEQUENCE##", "moves"] } } }
      }
    } }
    """,
    schema_pb2.Schema(),
)
