"""Serialized Examples, made by protobuf."""

from tensorflow.core.example.example_pb2 import Example, SequenceExample
from tensorflow.core.example.feature_pb2 import Feature

_KINDS = {bytes: "bytes_list", float: "float_list", int: "int64_list"}


def feature(values):
    values = values if isinstance(values, list) else [values]
    return Feature(**{_KINDS[type(values[0]) if values else int]: {"value": values}})


def example(**features):
    encoded = {name: feature(values) for name, values in features.items()}
    return Example(features={"feature": encoded}).SerializeToString(deterministic=True)


def sequence_example(context, **lists):
    return SequenceExample(
        context={"feature": {name: feature(values) for name, values in context.items()}},
        feature_lists={
            "feature_list": {
                name: {"feature": list(map(feature, steps))} for name, steps in lists.items()
            }
        },
    ).SerializeToString(deterministic=True)
