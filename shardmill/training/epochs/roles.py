"""Which columns are features, label and weight."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from shardmill.core.errors import SpecError
from shardmill.training.arguments import require_columns

ColumnNames = str | Sequence[str]  # One name stands for a bare tensor, and a list for a dict.


@dataclass(frozen=True)
class Roles:
    """The columns that a model takes as features, label and weight."""

    columns: ColumnNames | None
    label: ColumnNames | None
    weight: str | None
    autoencode: bool
    unserved: Sequence[str] = ()  # Labels and weights, which a served model never gets.

    def __post_init__(self) -> None:
        if self.autoencode and self.label is not None:
            raise SpecError("autoencode makes the features the label, so leave out `label`")
        if self.weight is not None and self.label is None and not self.autoencode:
            raise SpecError("a weight needs a `label`, or autoencode=True")

    def used(self, known: Iterable[str]) -> list[str]:
        known = list(known)
        names = [*listed(self._features(known)), *listed(self.label), *listed(self.weight)]
        require_columns(names, known)
        return list(dict.fromkeys(names))

    def assign(self, batch: dict[str, Any]) -> Any:
        """The batch as `features`, `(features, label)` or `(features, label, weight)`."""
        return self.assigner(batch)(batch)

    def assigner(self, known: Iterable[str]) -> Callable[[dict[str, Any]], Any]:
        """A function that does what `assign` does, for many batches of the `known` columns."""
        known = list(known)
        self.used(known)
        features = self._features(known)
        roles = [features, features if self.autoencode else self.label, self.weight]
        return partial(_pick, [names for names in roles if names is not None])

    def _features(self, known: Iterable[str]) -> ColumnNames:
        taken = [*listed(self.label), *listed(self.weight)]
        if self.label is not None or self.autoencode:
            taken += self.unserved
        rest = [name for name in known if name not in taken]
        features = rest if self.columns is None else self.columns
        if not len(features):
            raise SpecError("no column is left to be a feature; name the features with `columns`")
        return features


def _pick(roles: list[ColumnNames], batch: dict[str, Any]) -> Any:
    parts = tuple(
        batch[names] if isinstance(names, str) else {name: batch[name] for name in names}
        for names in roles
    )
    return parts if len(parts) > 1 else parts[0]


def listed(names: ColumnNames | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)
