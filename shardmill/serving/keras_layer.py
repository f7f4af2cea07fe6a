"""A fit as a Keras 3 layer. Its config holds the whole fit, so a saved model needs no dataset."""

import base64
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardmill.core.errors import SpecError, from_extra
from shardmill.dataset.fitted import Fitted
from shardmill.serving.arrays import by_name
from shardmill.serving.names import keras_names
from shardmill.serving.served import Served
from shardmill.serving.tensors import Tensors, TensorTransform
from shardmill.transforms.own.function import OwnFunction

with from_extra("tensorflow"):
    import keras
    import tensorflow as tf

    from shardmill.serving.rounded_inputs import unless_rounded

# The keys that saved models have for the fields of `Served`.
_STORED_NAMES = {
    "complete": "complete",
    "packed_inputs": "raw_encoded_inputs",
    "packed_features": "raw_encoded_features",
}


@keras.saving.register_keras_serializable("shardmill")
class TransformLayer(keras.layers.Layer):
    """A layer from a dict of raw tensors to a dict of features.

    `Transform.keras_layer` makes the layer. Import this class before loading a model with it.

    >>> layer = shardmill.load_transform("out/rides").keras_layer()
    >>> isinstance(layer, shardmill.serving.TransformLayer)
    True
    """

    def __init__(self, transform: TensorTransform, *, name: str | None = None) -> None:
        # Keras would round float64 inputs to the model's dtype, which the job did not.
        super().__init__(name=name, trainable=False, autocast=False)
        self._convert_input_args = False
        self._allow_non_tensor_positional_args = True
        self.supports_jit = False  # XLA has no strings and no assertions.
        self._transform = transform
        self.built = True

    def __call__(self, inputs: Any, **keywords: Any) -> Any:
        # A saved model records this call, and loads a dict with these two keys as a Keras object.
        if isinstance(inputs, Mapping) and {"class_name", "config"} <= inputs.keys():
            inputs = dict(inputs)
            keywords["set_apart"] = {"config": inputs.pop("config")}
        return super().__call__(inputs, **keywords)

    def call(self, inputs: Any, set_apart: Tensors | None = None) -> Tensors:
        return unless_rounded(self._transform, inputs | set_apart if set_apart else inputs)

    def compute_output_spec(
        self, inputs: Any, set_apart: Tensors | None = None
    ) -> dict[str, keras.KerasTensor]:
        given = by_name(inputs | set_apart if set_apart else inputs, self._transform.inputs)
        specs = [_to_spec(given[name]) for name in self._transform.inputs]
        outputs = self._transform.function(specs).structured_outputs
        return {
            name: keras.KerasTensor(**_describe(output))
            for name, output in zip(self._transform.served.features(), outputs, strict=True)
        }

    def get_config(self) -> dict[str, Any]:
        served = self._transform.served
        with tempfile.TemporaryDirectory() as folder:
            served.fitted.save(folder)
            stored = [
                [path.name, base64.b64encode(path.read_bytes()).decode()]
                for path in sorted(Path(folder).iterdir())
            ]
        names = {key: sorted(getattr(served, field)) for key, field in _STORED_NAMES.items()}
        return {"name": self.name, "fitted": stored} | names

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TransformLayer":
        with tempfile.TemporaryDirectory() as folder:
            for file, content in config["fitted"]:
                Path(folder, Path(file).name).write_bytes(base64.b64decode(content))
            fitted = Fitted.load(folder)
        names: dict[str, Any] = {
            field: frozenset(config[key]) for key, field in _STORED_NAMES.items()
        }
        served = Served(fitted, **names)
        graph = fitted.program.graph
        calls = graph.own_calls(served.features().values())
        graph.functions = {call.name: _custom_object(call.name) for call in calls}
        return cls(TensorTransform(served), name=config["name"])


def keras_inputs(transform: TensorTransform, *, dense: bool) -> dict[str, keras.KerasTensor]:
    inputs, names = {}, keras_names(transform.inputs)
    for column, spec in transform.specs(dense=dense).items():
        form = _describe(spec)
        inputs[column] = keras.Input(batch_shape=form.pop("shape"), name=names[column], **form)
    return inputs


def _custom_object(name: str) -> OwnFunction:
    function = keras.saving.get_registered_object(name)
    if not isinstance(function, OwnFunction):
        raise SpecError(
            f"{name} is an own function, and a saved model holds no code; import it, and pass "
            f"custom_objects={{{name!r}: {name}}} to load_model"
        )
    return function


def _describe(tensor: Any) -> dict[str, Any]:
    ragged = isinstance(tensor, tf.RaggedTensor | tf.RaggedTensorSpec)
    return {"shape": (None, *tensor.shape[1:]), "dtype": tensor.dtype.name, "ragged": ragged}


def _to_spec(tensor: keras.KerasTensor) -> tf.TypeSpec:
    if tensor.ragged or tensor.sparse:
        return tf.RaggedTensorSpec([None, None, *tensor.shape[2:]], tensor.dtype, 1)
    return tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype)
