"""What a step gives after it has sent rows into the exchange."""

from dataclasses import dataclass
from typing import Any

from shardmill.io.exchange.spills import Spill


@dataclass(frozen=True)
class Sent:
    """Spills, with the facts that were taken from their rows. The two never travel apart."""

    spills: list[Spill]
    facts: Any  # Of a type that adds up.

    def __add__(self, other: "Sent") -> "Sent":
        return Sent(self.spills + other.spills, self.facts + other.facts)
