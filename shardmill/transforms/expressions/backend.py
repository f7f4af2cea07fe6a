"""The array functions that operations are written in. Each operation has one definition, which
runs on NumPy in a job and on TensorFlow when serving."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from shardmill.core.columns import Column
from shardmill.transforms.expressions.table import Table

# NumPy arrays (`Texts` for bytes) or tensors. Both have Python's operators, slicing and `.shape`.
Array = Any


class Backend(ABC):
    """Made for one batch. Integers are int64 unless a method says otherwise."""

    def __init__(self, rows: Array) -> None:
        self.rows = rows
        self.expression = ""  # The one being evaluated, for messages.

    @abstractmethod
    def constant(self, values: Any) -> Array:
        """A NumPy array or `Texts`, as this backend's array."""

    @abstractmethod
    def cast(self, values: Array, dtype: str) -> Array: ...

    @abstractmethod
    def math(self, name: str, *values: Array) -> Array:
        """NumPy's abs, floor, floor_divide, isnan, log1p, maximum, minimum, mod, power or sqrt."""

    def rescale(self, values: Array, centre: Array, factor: Array) -> Array:
        """A new float64 array. Broadcasts."""
        return (values - centre) * factor

    @abstractmethod
    def where(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        """Broadcasts. Both choices are arrays of one dtype, which may be bytes."""

    @abstractmethod
    def length(self, values: Array) -> Array:
        """The size of the first axis."""

    @abstractmethod
    def reshape(self, values: Array, shape: Sequence[Array]) -> Array: ...

    @abstractmethod
    def broadcast(self, values: Array, shape: Sequence[Array]) -> Array: ...

    @abstractmethod
    def take(self, values: Array, positions: Array) -> Array:
        """`values[positions]`, for positions of any shape."""

    @abstractmethod
    def concatenate(self, first: Array, second: Array) -> Array: ...

    @abstractmethod
    def nonzero(self, flags: Array) -> Array:
        """Where a vector is true."""

    @abstractmethod
    def offsets(self, lengths: Array) -> Array:
        """Zero, then the running totals."""

    @abstractmethod
    def item_rows(self, offsets: Array) -> Array:
        """The row of each item of a list column."""

    @abstractmethod
    def any(self, flags: Array) -> Array:
        """Reduce all axes but the first."""

    @abstractmethod
    def find(self, table: Table, keys: list[Column]) -> Array:
        """The row of `table`, or -1, for each element of `keys`, which have one shape."""

    @abstractmethod
    def same_text(self, left: Array, right: Array) -> Array:
        """Broadcasts."""

    @abstractmethod
    def compare_text(self, left: Array, right: Array) -> Array:
        """-1, 0 or 1, by byte order. Broadcasts."""

    @abstractmethod
    def text_length(self, texts: Array) -> Array:
        """In bytes."""

    @abstractmethod
    def to_text(self, integers: Array) -> Array:
        """In decimal."""

    @abstractmethod
    def join(self, texts: list[Array], separator: bytes) -> Array:
        """Element by element, for arrays of one shape."""

    @abstractmethod
    def tokens(self, texts: Array) -> tuple[Array, Array]:
        """A vector of strings cut at ASCII white space: the tokens and their offsets."""

    @abstractmethod
    def hash_bucket(self, texts: Array, buckets: int) -> Array:
        """Fingerprint64 modulo `buckets`."""

    @abstractmethod
    def fail_if(self, rows: Array, cause: str) -> None:
        """Stop if any of the flags, one a row, is set."""

    def note_unseen(self, rows: Array) -> None:  # noqa: B027
        """Record which rows met a key that the fit did not."""
