"""load_npy(): training straight from .npy files, with an optional fit or scaler."""

import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeGuard, Unpack

import tensorflow as tf

from shardmill.core import locations
from shardmill.core.errors import SpecError
from shardmill.io.storage import files as file_access
from shardmill.serving import Transform, load_transform
from shardmill.training.arguments import require_columns
from shardmill.training.epochs.roles import ColumnNames, Roles, listed
from shardmill.training.tfdata.array_reader import ArrayColumn, ArrayFile, ArrayReader
from shardmill.training.tfdata.elements import TensorColumns
from shardmill.training.tfdata.feed import Feed, FeedOptions

NpyGlobs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class Scaler(Protocol):
    """A `MinMaxScaler` or `StandardScaler`, for type checkers that do not have scikit-learn."""

    def inverse_transform(self, values: Any, /) -> Any: ...


def load_npy(
    files: NpyGlobs | Mapping[str, NpyGlobs],
    *,
    transform: str | os.PathLike[str] | Transform | Scaler | None = None,
    columns: ColumnNames | None = None,
    label: ColumnNames | None = None,
    weight: str | None = None,
    autoencode: bool = False,
    **options: Unpack[FeedOptions],
) -> tf.data.Dataset:
    """Stream .npy files of any size, with their rows as the column `x`.

    Args:
        files: A glob or a list of them, or those by column for aligned arrays.
        transform: A dataset's path or its `load_transform`, to compute its features and labels; or
            a fitted scikit-learn `MinMaxScaler` or `StandardScaler`, to scale `x` into float32.
        columns, label, weight, autoencode: As in `load`.
        options: `batch_size`, `shuffle` (off by default), `seed`, `epochs`, `drop_remainder`,
            `where`, `cache`, `prefetch`, `worker` and `even`, as in `load`.

    >>> np.save("rows.npy", np.arange(6).reshape(3, 2))
    >>> [batch["x"].numpy().tolist() for batch in shardmill.load_npy("rows.npy", batch_size=2)]
    [[[0, 1], [2, 3]], [[4, 5]]]
    """
    feed = Feed(**options)
    named = files if isinstance(files, Mapping) else {"x": files}
    if not named:
        raise SpecError("load_npy was given no files")
    if isinstance(transform, str | os.PathLike):
        transform = load_transform(transform)
    found = {name: _find(globs) for name, globs in named.items()}
    _check_pairing(found)
    arrays = {name: ArrayColumn(_open(matches)) for name, matches in found.items()}
    unserved, labels = [], []
    if isinstance(transform, Transform):
        unserved = [name for name in arrays if name not in transform.outputs]
        named_columns = [*listed(columns), *listed(label), *listed(weight)]
        labels = _computed_labels(transform, arrays, named_columns)
        unserved += labels
    roles = Roles(columns, label, weight, autoencode, unserved)
    return feed.dataset(ArrayReader(arrays, _as_function(transform, arrays, labels)), roles)


def _find(globs: NpyGlobs) -> list[file_access.File]:
    """The files that match, in the order of the globs."""
    found: list[file_access.File] = []
    for pattern in [globs] if isinstance(globs, str | os.PathLike) else globs:
        if not (matches := file_access.glob(os.path.expanduser(pattern))):
            raise SpecError(f"no file matches {os.fspath(pattern)}")
        found += matches
    if not found:
        raise SpecError("load_npy was given no files")
    return list(dict.fromkeys(found))


def _check_pairing(found: dict[str, list[file_access.File]]) -> None:
    """Refuse lists of files that sorting would pair differently than their own order does."""
    paths = {name: [file.path for file in matches] for name, matches in found.items()}
    (first_name, first), *others = paths.items()
    for name, other in others:
        if len(other) != len(first):
            continue  # `ArrayReader` says so.
        for pair, in_order in zip(
            sorted(zip(first, other, strict=True)), sorted(other), strict=True
        ):
            if pair[1] != in_order:
                raise SpecError(
                    f"{first_name!r} and {name!r} list {pair[0]} beside {pair[1]}, but files are "
                    f"paired in sorted order, which gives it {in_order}; if that is right, sort "
                    "the lists, and otherwise rename the files"
                )


def _open(found: list[file_access.File]) -> list[ArrayFile]:
    unique = sorted(found, key=lambda file: file.path)
    with ThreadPoolExecutor(1 if locations.is_local(unique[0].path) else 32) as pool:
        return list(pool.map(ArrayFile.open, unique))


def _computed_labels(
    transform: Transform, arrays: dict[str, ArrayColumn], named: list[str]
) -> list[str]:
    """The dataset's labels that are asked for, or in whose place a raw array would be given."""
    program = transform._served.fitted.program

    def is_raw(name: str) -> bool:
        node = program.graph[program.features[name]]
        if node.op == "cast" and name in arrays and arrays[name].dtype == tf.bool:
            node = program.graph[node.inputs[0]]  # A job writes booleans as integers.
        return node.op == "input" and node.options["name"] == name

    unread = [name for name in arrays if name not in transform.inputs]
    labels = [
        name for name in program.labels if (not is_raw(name) if name in unread else name in named)
    ]
    needed = program.columns(program.features[name] for name in program.labels)
    if labels and (absent := [name for name in needed if name not in arrays]):
        raise SpecError(
            f"the dataset computes its label {labels[0]!r}, and its labels need the array "
            f"{absent[0]!r}; add its files, or give the raw values another name"
        )
    return labels


def _as_function(
    transform: object, arrays: dict[str, ArrayColumn], labels: list[str]
) -> Callable[[TensorColumns], TensorColumns]:
    if transform is None:
        return lambda batch: batch
    if is_scaler(transform):
        require_columns(["x"], arrays)
        return lambda batch: {**batch, "x": scale(transform, batch["x"])}
    if not isinstance(transform, Transform):
        raise SpecError(
            "transform must be a dataset's path, the result of load_transform, or a scikit-learn "
            f"MinMaxScaler or StandardScaler, not a {type(transform).__name__}"
        )
    require_columns(transform.inputs, arrays)
    for name, kind in transform.inputs.items():
        if kind.shape != arrays[name].shape:
            raise SpecError(
                f"the transform was fitted on {name!r} of shape {kind.shape}, but "
                f"{arrays[name].arrays[0].path} has rows of shape {arrays[name].shape}"
            )

    def apply(batch: TensorColumns) -> TensorColumns:
        unread = {name: values for name, values in batch.items() if name not in transform.inputs}
        computed = transform.apply_tensors(batch, labels=bool(labels))
        return unread | {name: computed[name] for name in [*transform.outputs, *labels]}

    return apply


def is_scaler(candidate: object) -> TypeGuard[Scaler]:
    # Whoever holds a scaler has imported this module, and nobody else needs scikit-learn.
    module = sys.modules.get("sklearn.preprocessing")
    return module is not None and isinstance(candidate, module.MinMaxScaler | module.StandardScaler)


def scale(scaler: Any, batch: tf.Tensor) -> tf.Tensor:
    """The scaler's `transform`, computed in float64 and given as float32.

    The scaler may have been fitted on flattened rows, or on their last axis.
    """
    kind, shape = type(scaler).__name__, batch.shape[1:].as_list()
    if not hasattr(scaler, "n_features_in_"):
        raise SpecError(f"the {kind} is not fitted; call its fit or partial_fit first")
    if scaler.n_features_in_ not in (math.prod(shape), *shape[-1:]):
        raise SpecError(
            f"the {kind} was fitted on {scaler.n_features_in_} features, but the rows have shape "
            f"{tuple(shape)}"
        )
    values = tf.reshape(tf.cast(batch, tf.float64), [-1, scaler.n_features_in_])
    if hasattr(scaler, "min_"):
        values = values * scaler.scale_ + scaler.min_
        if scaler.clip:
            values = tf.clip_by_value(values, *map(float, scaler.feature_range))
    else:
        values = values - scaler.mean_ if scaler.with_mean else values
        values = values / scaler.scale_ if scaler.with_std else values
    return tf.reshape(tf.cast(values, tf.float32), [-1, *shape])
