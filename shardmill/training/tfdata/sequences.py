"""Batching records of different lengths. Each function takes records, and pads them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from shardmill.core.errors import SpecError
from shardmill.training.arguments import require_count
from shardmill.training.tfdata.elements import Transformation, length, whole, without_autograph
from shardmill.training.tfdata.tensorflow_private import GuardedDataset

_LOOKAHEAD = 1024  # Records that batch_by_budget takes in at once. Batches may be larger.


def padded_batches(
    batch_size: int,
    *,
    lengths: Mapping[str, int] | None = None,
    drop_remainder: bool = False,
    padding: int | None = None,
) -> Transformation:
    """Batches padded to their longest record, or to the static `lengths` of the named sequences.

    A sequence longer than its static length is an error; `drop_by_length` removes those.
    `padding` pads integers. It is 0 by default, which is refused for ids among which 0 is real.

    >>> import tensorflow as tf
    >>> from shardmill import training
    >>> tokens = tf.ragged.constant([[7, 0, 9], [4, 5], [1, 2, 3, 6]])
    >>> records = tf.data.Dataset.range(3).map(lambda row: {"tokens": tokens[row]})
    >>> changed = records.apply(training.padded_batches(2))
    >>> [element["tokens"].numpy().tolist() for element in changed]
    [[[7, 0, 9], [4, 5, 0]], [[1, 2, 3, 6]]]
    """
    require_count("batch_size", batch_size)
    limits = lengths or {}

    @without_autograph
    def apply(records: tf.data.Dataset) -> tf.data.Dataset:
        values = _padding_values(records, padding)
        return _pad(checked(records, limits), batch_size, limits, values, drop_remainder)

    return apply


def checked(records: tf.data.Dataset, limits: Mapping[str, int]) -> tf.data.Dataset:
    """The records, failing at one with a sequence over its limit."""

    def check(record: Any) -> Any:
        if any(isinstance(part, tf.RaggedTensor) for part in tf.nest.flatten(record)):
            raise SpecError("the dataset holds ragged batches; this function takes records")
        for name, limit in limits.items():
            items = length(record, name)
            advice = f"{name} is longer than {limit}; drop_by_length removes such records"
            tf.debugging.Assert(items <= limit, [advice, items])
        return record

    for name, limit in limits.items():
        require_count(f"the length of {name!r}", limit)
    return records.map(whole(check))


def _padding_values(records: tf.data.Dataset, padding: int | None) -> Any:
    """What pads each part of a record, where None stands for zeros and empty strings."""
    if padding is None:
        for name in records.lists_with_id_zero() if isinstance(records, GuardedDataset) else []:
            raise SpecError(
                f"the padding 0 is also an id of {name!r}, so a model could not tell them apart; "
                "give its vocabulary reserve=1, or pass another value as `padding`, such as -1"
            )
        return None

    def value(spec: Any) -> tf.Tensor:
        fits = spec.dtype.is_integer and spec.dtype.min <= padding <= spec.dtype.max
        return tf.constant(padding, spec.dtype) if fits else tf.zeros((), spec.dtype)

    return tf.nest.map_structure(value, records.element_spec)


def _pad(
    records: tf.data.Dataset,
    size: Any,
    lengths: Mapping[str, Any],
    values: Any,
    drop_remainder: bool,
) -> tf.data.Dataset:
    shapes = tf.nest.map_structure(lambda spec: spec.shape, records.element_spec)
    features = shapes[0] if isinstance(shapes, tuple) else shapes
    for name, items in lengths.items():
        rest = [-1 if extent is None else extent for extent in features[name][1:]]
        features[name] = tf.convert_to_tensor([items, *rest], tf.int64)
    return records.padded_batch(size, shapes, values, drop_remainder)


def bucket_by_length(
    features: str | Sequence[str],
    max_lengths: Sequence[int],
    batch_sizes: Sequence[int],
    *,
    training: bool = True,
    pad_to_max: bool = False,
    drop_remainder: bool = False,
    padding: int | None = None,
) -> Transformation:
    """Padded batches of records with similar lengths.

    Bucket i holds the records whose longest named sequence has at most `max_lengths[i]` items,
    and one more bucket holds the rest. `batch_sizes` has a size for each bucket. In training, 0
    drops that bucket and all longer ones; in evaluation it means 1. With `pad_to_max`, the named
    sequences are padded to their bucket's limit, so that a compiled model sees few shapes.
    `padding` is as in `padded_batches`.

    >>> import tensorflow as tf
    >>> from shardmill import training
    >>> tokens = tf.ragged.constant([[7, 0, 9], [4, 5], [1, 2, 3, 6]])
    >>> records = tf.data.Dataset.range(3).map(lambda row: {"tokens": tokens[row]})
    >>> changed = records.apply(training.bucket_by_length("tokens", [3], [2, 1]))
    >>> [element["tokens"].numpy().tolist() for element in changed]
    [[[7, 0, 9], [4, 5, 0]], [[1, 2, 3, 6]]]
    """
    names = [features] if isinstance(features, str) else list(features)
    if len(batch_sizes) != len(max_lengths) + 1:
        raise SpecError(
            f"{len(max_lengths)} max_lengths need {len(max_lengths) + 1} batch_sizes, the last "
            f"for all longer records; got {len(batch_sizes)}"
        )
    if list(max_lengths) != sorted(set(max_lengths)):
        raise SpecError(f"max_lengths must rise: {list(max_lengths)}")
    for size in batch_sizes:
        require_count("a batch size", size, least=0)
    kept = list(batch_sizes).index(0) if training and 0 in batch_sizes else len(batch_sizes)
    sizes = tf.constant([max(size, 1) for size in batch_sizes], tf.int64)
    limits = tf.constant(max_lengths, tf.int64)
    padded_lengths = tf.constant([*max_lengths, -1], tf.int64)  # -1 pads to the longest.

    @whole
    def bucket(record: Any) -> tf.Tensor:
        return tf.math.count_nonzero(limits < tf.reduce_max([length(record, n) for n in names]))

    @without_autograph
    def apply(records: tf.data.Dataset) -> tf.data.Dataset:
        def batch(index: tf.Tensor, members: tf.data.Dataset) -> tf.data.Dataset:
            lengths = dict.fromkeys(names if pad_to_max else [], padded_lengths[index])
            return _pad(members, sizes[index], lengths, values, drop_remainder)

        values, records = _padding_values(records, padding), checked(records, {})
        if kept < len(batch_sizes):
            records = records.filter(lambda *record: bucket(*record) < kept)
        return records.group_by_window(bucket, batch, window_size_func=lambda index: sizes[index])

    return apply


def batch_by_budget(
    budget: Mapping[str, float],
    *,
    costs: Callable[[Any], Mapping[str, Any]] | None = None,
    count_padding: bool = False,
    padding: int | None = None,
) -> Transformation:
    """Padded batches of consecutive records, each as large as every limit in `budget` allows.

    A record's cost is the length of the sequence with that name, unless `costs(record)` returns
    a cost under the name. With `count_padding`, each record costs as much as the dearest in its
    batch. A record that is over budget by itself is a batch by itself. `padding` is as in
    `padded_batches`.

    >>> import tensorflow as tf
    >>> from shardmill import training
    >>> tokens = tf.ragged.constant([[7, 0, 9], [4, 5], [1, 2, 3, 6]])
    >>> records = tf.data.Dataset.range(3).map(lambda row: {"tokens": tokens[row]})
    >>> changed = records.apply(training.batch_by_budget({"tokens": 5}))
    >>> [element["tokens"].numpy().tolist() for element in changed]
    [[[7, 0, 9], [4, 5, 0]], [[1, 2, 3, 6]]]
    """
    if not budget or not all(limit > 0 for limit in budget.values()):
        raise SpecError(f"a budget needs one or more limits above 0, not {dict(budget)}")
    limits = tf.constant([float(limit) for limit in budget.values()], tf.float64)

    # Records wait for their batch as serialized tensors, which stack whatever their shapes.
    def hold(record: Any) -> tuple[tf.Tensor, tf.Tensor]:
        given = costs(record) if costs else {}
        prices = [given[name] if name in given else length(record, name) for name in budget]
        parts = [tf.io.serialize_tensor(part) for part in tf.nest.flatten(record)]
        return tf.stack(parts), tf.stack([tf.cast(price, tf.float64) for price in prices])

    def take_in(waiting: tuple[tf.Tensor, ...], arrived: tuple[tf.Tensor, ...]) -> tuple[Any, Any]:
        held, prices = (tf.concat(pair, 0) for pair in zip(waiting, arrived, strict=True))
        bounds = _batch_bounds(prices, limits, count_padding)
        # The last batch may still grow, unless this is the empty arrival that marks the end.
        bounds = tf.cond(tf.size(arrived[0]) == 0, lambda: bounds, lambda: bounds[:-1])
        return (held[bounds[-1] :], prices[bounds[-1] :]), (held, bounds)

    @without_autograph
    def apply(records: tf.data.Dataset) -> tf.data.Dataset:
        values, records = _padding_values(records, padding), checked(records, {})
        specs = tf.nest.flatten(records.element_spec)

        def restore(parts: tf.Tensor) -> Any:
            tensors = [
                tf.ensure_shape(tf.io.parse_tensor(parts[index], spec.dtype), spec.shape)
                for index, spec in enumerate(specs)
            ]
            return tf.nest.pack_sequence_as(records.element_spec, tensors)

        def emit(held: tf.Tensor, bounds: tf.Tensor) -> tf.data.Dataset:
            def batch(start: tf.Tensor, end: tf.Tensor) -> tf.data.Dataset:
                members = tf.data.Dataset.from_tensor_slices(held[start:end]).map(restore)
                return members.padded_batch(tf.cast(end - start, tf.int64), padding_values=values)

            return tf.data.Dataset.from_tensor_slices((bounds[:-1], bounds[1:])).flat_map(batch)

        nothing = (tf.zeros([0, len(specs)], tf.string), tf.zeros([0, len(budget)], tf.float64))
        arrivals = records.map(whole(hold)).batch(_LOOKAHEAD)
        arrivals = arrivals.concatenate(tf.data.Dataset.from_tensors(nothing))
        return arrivals.scan(nothing, take_in).flat_map(emit)

    return apply


def _batch_bounds(prices: tf.Tensor, limits: tf.Tensor, count_padding: bool) -> tf.Tensor:
    """Where each greedy batch starts, and then the number of records."""
    count = tf.shape(prices)[0]

    def consider(index: Any, start: Any, total: Any, dearest: Any, starts: Any) -> tuple[Any, ...]:
        price = prices[index]
        total, dearest = total + price, tf.maximum(dearest, price)
        cost = dearest * tf.cast(index - start + 1, tf.float64) if count_padding else total
        opens = (index == 0) | tf.reduce_any(cost > limits)
        return (
            index + 1,
            tf.where(opens, index, start),
            tf.where(opens, price, total),
            tf.where(opens, price, dearest),
            starts.write(index, opens),
        )

    zeros = tf.zeros_like(limits)
    initial = (0, 0, zeros, zeros, tf.TensorArray(tf.bool, count, element_shape=()))
    opens = tf.while_loop(lambda index, *_: index < count, consider, initial)[-1].stack()
    return tf.concat([tf.cast(tf.where(opens)[:, 0], tf.int32), [count]], 0)
