"""Packing several examples into each row of a fixed length.

    examples            [7, 0, 9]  [4, 5]  [1, 2, 3, 6]       pack({"tokens": 6})

    tokens              [7, 0, 9, 4, 5, 0]  [1, 2, 3, 6, 0, 0]
    tokens_segment_ids  [1, 1, 1, 2, 2, 0]  [1, 1, 1, 1, 0, 0]
    tokens_positions    [0, 1, 2, 0, 1, 0]  [0, 1, 2, 3, 0, 0]

Only the segment id tells padding from data, so 0 is a token like any other.
"""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from shardmill.core.errors import SpecError
from shardmill.training.elements import Columns, Step, column, length, whole, without_autograph
from shardmill.training.steps.sequences import checked

_GROUP = 512  # Examples that are packed together. Only the last rows of each group stay loose.


def pack(lengths: Mapping[str, int], *, truncate: bool = False) -> Step:
    """Pack records into rows that hold `lengths[name]` items of each named feature.

    An example goes whole into the first row that has room for all its features, and has the same
    segment id in each. A scalar, such as a label, counts as a sequence of one item. Features that
    are not named are left out. A longer sequence is an error, unless `truncate` is set.
    """
    if not lengths:
        raise SpecError("name the features to pack, as in pack({'tokens': 512})")

    def as_sequences(record: Any) -> Columns:
        values = {name: column(record, name) for name in lengths}
        values = {name: v[None] if v.shape.rank == 0 else v for name, v in values.items()}
        return {name: v[: lengths[name]] for name, v in values.items()} if truncate else values

    def with_sizes(record: Columns) -> tuple[Columns, tf.Tensor]:
        return record, tf.cast(tf.stack([length(record, name) for name in lengths]), tf.int32)

    def pack_group(padded: Columns, sizes: tf.Tensor) -> Columns:
        rows, segments, offsets = _first_fit(sizes, tf.constant(list(lengths.values()), tf.int32))
        packed = {}
        for index, (name, width) in enumerate(lengths.items()):
            items = tf.cast(tf.where(tf.sequence_mask(sizes[:, index])), tf.int32)
            example, position = items[:, 0], items[:, 1]
            places = tf.stack(
                [tf.gather(rows, example), tf.gather(offsets[:, index], example) + position], 1
            )
            for suffix, values in (
                ("", tf.gather_nd(padded[name], items)),
                ("_segment_ids", tf.gather(segments, example)),
                ("_positions", position),
            ):
                packed[name + suffix] = _spread(values, places, tf.reduce_max(rows) + 1, width)
        return packed

    @without_autograph
    def step(records: tf.data.Dataset) -> tf.data.Dataset:
        examples = checked(records.map(whole(as_sequences)), lengths).map(with_sizes)
        examples = examples.filter(lambda _, sizes: tf.reduce_any(sizes > 0))
        return examples.padded_batch(_GROUP).map(pack_group, tf.data.AUTOTUNE).unbatch()

    return step


def _first_fit(sizes: tf.Tensor, widths: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Each example's row, its segment id, and its offset in each feature."""
    count = tf.shape(sizes)[0]

    def place(example: tf.Tensor, free: tf.Tensor, rows: tf.TensorArray) -> tuple[Any, ...]:
        size = sizes[example]
        row = tf.where(tf.reduce_all(free >= size, axis=1))[0]
        return example + 1, tf.tensor_scatter_nd_sub(free, [row], [size]), rows.write(example, row)

    initial = (0, tf.tile([widths], [count, 1]), tf.TensorArray(tf.int64, count))
    placed = tf.while_loop(lambda example, *_: example < count, place, initial)[2]
    rows = tf.cast(tf.reshape(placed.stack(), [-1]), tf.int32)
    order = tf.range(count)
    ahead = tf.cast((rows[:, None] == rows) & (order < order[:, None]), tf.int32)
    return rows, tf.reduce_sum(ahead, axis=1) + 1, tf.matmul(ahead, sizes)


def _spread(values: tf.Tensor, places: tf.Tensor, rows: tf.Tensor, width: int) -> tf.Tensor:
    """A [rows, width] tensor with the values at their places, and zeros elsewhere."""
    # By way of indices, because gather takes every dtype and scatter does not.
    sources = tf.scatter_nd(places, tf.range(tf.shape(values)[0]) + 1, [rows, width])
    padding = tf.zeros(tf.concat([[1], tf.shape(values)[1:]], 0), values.dtype)
    spread = tf.gather(tf.concat([padding, values], 0), sources)
    return tf.ensure_shape(spread, [None, width, *values.shape[1:]])
