"""`Transform`, the public form of a fit, and `load_transform`, which opens one."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar, overload

import pyarrow as pa
from numpy.typing import NDArray

from shardmill.core.errors import SpecError, did_you_mean
from shardmill.core.schema import Schema
from shardmill.serving.arrays import write_batch
from shardmill.serving.inverse import invert
from shardmill.serving.requests import Requests
from shardmill.serving.served import Served
from shardmill.serving.statistics import statistics
from shardmill.serving.tables import Ties
from shardmill.transforms.cardinalities import cardinalities
from shardmill.transforms.own.function import load_functions

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

    from shardmill.serving.keras_layer import TransformLayer
    from shardmill.serving.tensors import TensorTransform

_Frame = TypeVar("_Frame")  # An Arrow table or batch, or a pandas or Polars frame.


def load_transform(
    path: str | os.PathLike[str],
    *,
    functions: str | os.PathLike[str] | None = None,
    tables: Mapping[str, Any] | None = None,
    sample: Any = None,
) -> "Transform":
    """The fit of a dataset, or of a copy of its folder of fitted state.

    A fit holds no code. If its features call own functions, `functions` names their `.py` file or
    their module. `tables` gives joins their tables, by the join's name and in any form that `apply`
    takes. Each is indexed once, and requests then carry that join's keys in place of its columns.
    `sample` is a batch or a file, on which own functions are compared with their TensorFlow twins.
    By default, rows are taken from the dataset's raw files.

    >>> sorted(shardmill.load_transform("out/rides").outputs)
    ['city', 'km']
    """
    served = Served.open(os.fspath(path))
    if functions is not None:
        program, functions = served.fitted.program, os.fspath(functions)
        program.graph.functions = load_functions(functions, os.getcwd())
        for call in program.graph.own_calls(served.features().values()):
            call.find(program.graph.functions)
    return Transform(served, Requests(served, tables or {}, functions), sample)


class Transform:
    """A job's features as a function of its raw inputs, made by `load_transform`.

    Only `apply_tensors`, `keras_inputs`, `keras_layer` and `export` import TensorFlow.

    >>> transform = shardmill.load_transform("out/rides")
    >>> sorted(transform.apply({"km": [3.0, 9.0], "city": ["Oslo", "Rome"]}))
    ['city', 'km']
    """

    def __init__(
        self, served: Served, requests: Requests | None = None, sample: Any = None
    ) -> None:
        self._served, self._requests = served, requests or Requests(served, {}, None)
        self._sample = sample

    def __reduce__(self) -> tuple[Any, ...]:
        return Transform, (self._served, self._requests, self._sample)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {kind}" for name, kind in schema.items())
            for schema in (self.inputs, self.outputs)
        )
        return f"<Transform ({inputs}) -> ({outputs})>"

    @property
    def inputs(self) -> Schema:
        """The raw columns that the features need, labels aside.

        A join whose table was loaded needs its keys and time in place of its columns.

        >>> transform = shardmill.load_transform("out/rides")
        >>> str(transform.inputs["city"])
        'bytes'
        """
        return dict(self._requests.route(self._served.features().values()).inputs)

    @property
    def outputs(self) -> Schema:
        """The type of each feature that is no label.

        >>> transform = shardmill.load_transform("out/rides")
        >>> str(transform.outputs["city"])
        'int64'
        """
        return self._served.types(self._served.features())

    @property
    def signature_names(self) -> dict[str, str]:
        """The name of each of `inputs` in the exported signature `serving_default`.

        >>> transform = shardmill.load_transform("out/rides")
        >>> transform.signature_names["km"]
        'km'
        """
        return {column: names[0] for column, names in self._served.signature.items()}

    @cached_property
    def statistics(self) -> dict[str, pa.Table]:
        """Each statistic, by the expression that uses it, and each artifact by its name.

        >>> transform = shardmill.load_transform("out/rides")
        >>> transform.statistics["z_score(km)"].column_names[-3:]
        ['mean', 'var', 'std']
        """
        return statistics(self._served.fitted)

    @property
    def cardinalities(self) -> dict[str, Any]:
        """For each feature or label that holds ids, the size that its embedding table needs.

        A `stack` has a list, with a size for each of its positions.

        >>> transform = shardmill.load_transform("out/rides")
        >>> list(transform.cardinalities)
        ['city']
        """
        return cardinalities(self._served.fitted.program, self._served.fitted.tables)

    @overload
    def apply(
        self,
        data: Mapping[str, Any] | NDArray[Any] | Sequence[Any],
        *,
        labels: bool = False,
        features: Iterable[str] | None = None,
        tables: Mapping[str, Any] | None = None,
        ties: Ties = None,
    ) -> dict[str, NDArray[Any]]: ...

    @overload
    def apply(
        self,
        data: _Frame,
        *,
        labels: bool = False,
        features: Iterable[str] | None = None,
        tables: Mapping[str, Any] | None = None,
        ties: Ties = None,
    ) -> _Frame: ...

    def apply(
        self,
        data: Any,
        *,
        labels: bool = False,
        features: Iterable[str] | None = None,
        tables: Mapping[str, Any] | None = None,
        ties: Ties = None,
    ) -> Any:
        """The features of a batch of rows.

        An Arrow table or batch, or a pandas or Polars frame, gives the same kind. A dict of arrays
        or lists gives a dict of NumPy arrays. So do a list with a dict for each row, and a bare
        array, which is the column `x`. There, missing numbers are masked, and missing text and
        lists are None.

        Args:
            labels: Whether to compute the labels too.
            features: The features or labels to compute, if not all. Only their inputs are needed.
            tables: Tables for joins, as for `load_transform`, but for this call alone.
            ties: "earlier" says that a table's rows at a request's very time came before it.

        >>> transform = shardmill.load_transform("out/rides")
        >>> transform.apply({"km": [3.0, 9.0], "city": ["Oslo", "Rome"]})["km"].shape
        (2,)
        >>> list(transform.apply([{"city": "Oslo"}], features=["city"]))
        ['city']
        """
        wanted = self._served.features(labels) if features is None else self._pick(features, labels)
        results, _ = self._requests.evaluate(data, wanted.values(), tables or {}, ties)
        return write_batch(dict(zip(wanted, results, strict=True)), data)

    def _pick(self, features: Iterable[str], labels: bool) -> dict[str, int]:
        program = self._served.fitted.program
        names = [features] if isinstance(features, str) else list(features)
        for name in (name for name in names if name not in program.features):
            raise SpecError(f"no feature {name!r}; {did_you_mean(name, program.features)}")
        return {name: program.features[name] for name in names + (program.labels if labels else [])}

    def invert(self, feature: str, values: Any, *, keys: Any = None) -> Any:
        """Values of a feature or label, such as predictions, back in real units or as tokens.

        `keys` is a batch, as for `apply`, with the columns that `per=` needs.

        >>> transform = shardmill.load_transform("out/rides")
        >>> features = transform.apply({"km": [3.0, 9.0], "city": ["Oslo", "Rome"]})
        >>> transform.invert("km", features["km"]).round(3).tolist()
        [3.0, 9.0]
        """
        return invert(self._requests, feature, values, {} if keys is None else keys)

    def apply_tensors(
        self, tensors: Any, *, labels: bool = False
    ) -> "dict[str, tf.Tensor | tf.RaggedTensor]":
        """The features as TensorFlow ops. A list, or a value that can be missing, is ragged.

        >>> transform = shardmill.load_transform("out/rides")
        >>> transform.apply_tensors({"km": [3.0, 9.0], "city": ["Oslo", "Rome"]})["km"].shape
        TensorShape([2])
        """
        checked = self._checked_with_labels if labels else self._checked
        return checked(tensors, labels=labels)

    def keras_inputs(self, *, dense: bool = False) -> "dict[str, keras.KerasTensor]":
        """A `keras.Input` for each of `inputs`. If `dense`, only lists are ragged.

        >>> transform = shardmill.load_transform("out/rides")
        >>> transform.keras_inputs()["city"].dtype
        'string'
        """
        from shardmill.serving.keras_layer import keras_inputs

        return keras_inputs(self._tensors, dense=dense)

    def keras_layer(self, *, name: str | None = None) -> "TransformLayer":
        """A Keras 3 layer from a dict of raw tensors to a dict of features.

        >>> transform = shardmill.load_transform("out/rides")
        >>> sorted(transform.keras_layer()(transform.keras_inputs()))
        ['city', 'km']
        """
        from shardmill.serving.keras_layer import TransformLayer

        return TransformLayer(self._checked, name=name)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write a SavedModel that needs only TensorFlow, and that `tft.TFTransformOutput` reads.

        >>> import tensorflow as tf
        >>> shardmill.load_transform("out/rides").export("served")
        >>> sorted(tf.saved_model.load("served").signatures)
        ['examples', 'serving_default']
        """
        from shardmill.serving.saved_model import export

        export(self._checked, os.fspath(folder))

    @cached_property
    def _checked(self) -> "TensorTransform":
        return self._with_twins_checked(labels=False)

    @cached_property
    def _checked_with_labels(self) -> "TensorTransform":
        return self._with_twins_checked(labels=True)

    def _with_twins_checked(self, *, labels: bool) -> "TensorTransform":
        tensors = self._tensors  # Which says so if TensorFlow is not installed.
        from shardmill.serving.twin_checks import check_twins

        check_twins(self._served, self._served.features(labels).values(), self._sample)
        return tensors

    @cached_property
    def _tensors(self) -> "TensorTransform":
        from shardmill.serving.tensors import TensorTransform

        if self._requests.tables:
            raise SpecError(
                "the TensorFlow forms take no tables; load the transform without `tables`, and "
                "give them the joined columns"
            )
        return TensorTransform(self._served)
