"""The user's side of the test jobs. It is copied into each spec's folder."""

import tensorflow as tf
import tensorflow_transform as tft


def every_shape(inputs):
    centred = inputs["x"] - tft.mean(inputs["x"])
    maybe, words = inputs["maybe"], tf.strings.split(inputs["text"])
    pairs = tf.SparseTensor(
        tf.pad(maybe.indices, [[0, 0], [0, 1]], constant_values=1),
        maybe.values,
        [maybe.dense_shape[0], 1, 2],
    )
    return {
        "id": inputs["id"],
        "centred": centred,
        "by_spread": centred / tft.max(tf.abs(centred)),
        "number": tf.strings.to_number(inputs["digits"]),
        "flag": inputs["flag"],
        "seconds": inputs["at"] // 10**9,
        "image": inputs["image"],
        "maybe": maybe,
        "tags": inputs["tags"],
        "boxes": inputs["boxes"],
        "words": words,
        "letters": tf.strings.bytes_split(words),
        "pairs": pairs,
    }


def declaring(**feature_spec):
    def copy(inputs):
        return inputs.copy()

    copy.feature_spec = feature_spec
    return copy


Dense, Sparse = tf.io.FixedLenFeature, tf.io.VarLenFeature
declared = declaring(id=Dense([], tf.int64), age=Sparse(tf.float32), city=Dense([1], tf.string))
unknown_column = declaring(digit=Sparse(tf.string))
float_as_integer = declaring(x=Dense([], tf.int64))
wrong_shape = declaring(image=Dense([3], tf.int64))
list_as_dense = declaring(boxes=Dense([2], tf.float32))


def parse(inputs):
    return {"id": inputs["id"], "number": tf.strings.to_number(inputs["digits"])}


def parse_and_analyze(inputs):
    return {"number": inputs["x"] - tft.mean(tf.strings.to_number(inputs["digits"]))}


def centre_maybe(inputs):
    return {"centred": inputs["maybe"] - tft.mean(inputs["maybe"])}


def drop_rows(inputs):
    return {"id": inputs["id"][1:]}


def misspell(inputs):
    return {"id": inputs["digit"]}


def mix_types(inputs):
    return {"sum": inputs["id"] + inputs["x"]}


def return_nothing(inputs):
    inputs["x"] + 1


def lose_shape(inputs):
    return {"words": tf.strings.split(inputs["text"]).to_tensor()}


def return_bool(inputs):
    return {"positive": inputs["x"] > 0}
