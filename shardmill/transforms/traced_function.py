"""What the guards against leaks know of a `preprocessing_fn`, whose work no program holds."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from shardmill.core.columns import Column
from shardmill.core.errors import SpecError
from shardmill.core.rows import TRAIN, Rows
from shardmill.transforms.expressions.canonical import hash_rows
from shardmill.transforms.expressions.graph import Graph, Node
from shardmill.transforms.lineage import ColumnOrigin
from shardmill.transforms.program import Program
from shardmill.transforms.review import MIN_ROWS_PER_KEY, few_rows_text, label_nodes
from shardmill.transforms.row_samples import GROUP, RowSample, RowSamples


class KeyedStatistic(BaseModel):
    """An analyzer of the function that gives values for each key."""

    columns: list[str]  # All that it is fitted on.
    keys: list[str]  # Those that its first tensor is computed from.
    outputs: list[str]  # Those that use it.


class TracedFunction(BaseModel):
    """The columns behind a function's outputs. It is stored with the fit."""

    reads: dict[str, list[str]]  # By output, once the statistics are fitted.
    copies: dict[str, str]  # The outputs that are a column, perhaps in another dtype or shape.
    statistics: list[KeyedStatistic]

    def as_program(self, program: Program) -> Program:
        """A stand-in that reads the same columns for the same outputs. It cannot be run."""
        graph, features = Graph(), {}
        for output, columns in self.reads.items():
            inputs = tuple(graph.add(Node("input", (), {"name": name}, name)) for name in columns)
            if output in self.copies:
                features[output] = inputs[columns.index(self.copies[output])]
            else:
                features[output] = graph.add(Node("traced", inputs, {"name": output}, output))
        return Program(graph, program.inputs, features, program.labels)

    def label_statistics(
        self, program: Program, origins: Mapping[str, ColumnOrigin]
    ) -> list["TracedLabelStatistic"]:
        """The statistics of a label per key that reach an output which is no label."""
        stand_in = self.as_program(program)
        nodes = (stand_in.graph[position] for position in label_nodes(stand_in, origins))
        labels = {node.options["name"] for node in nodes if node.op == "input"}
        held = frozenset().union(*(origins[name].values for name in labels if name in origins))
        # A column that only analyzers read is no node of the stand-in.
        labels |= {name for name, origin in origins.items() if origin.values & held}
        found = {}
        for statistic in (s for s in self.statistics if labels.intersection(s.columns)):
            keys = sorted({*statistic.keys} - labels or {*statistic.columns} - labels)
            for output in statistic.outputs if keys else ():
                if output not in program.labels:
                    is_scaler = not labels.isdisjoint(self.reads[output])
                    found[output, *keys] = TracedLabelStatistic(output, keys, is_scaler)
        return list(found.values())


@dataclass(frozen=True)
class TracedLabelStatistic:
    """A statistic of a label per key, in an output that is no label."""

    output: str
    keys: list[str]  # The columns that the key is computed from. They stand in for it.
    is_scaler: bool  # Whether the output also reads what it scales.

    def sample(self, rows: Rows, samples: RowSamples) -> None:
        """Add a batch's train rows to the sample of keys. A list has a key for each item."""
        train = rows.select(self.keys).keep(rows.in_split(TRAIN))
        keys = list(train.columns.values())
        if len(keys) == 1 and keys[0].offsets is not None:
            keys = [Column(keys[0].dtype, keys[0].values)]
        if len(keys[0]):
            groups = np.ones(len(keys[0]), GROUP)
            groups["hash"] = hash_rows(keys, 0)
            samples[self._name] = samples.get(self._name, RowSample()) + RowSample(groups)

    def check(self, samples: RowSamples, train_rows: int, share: float) -> None:
        """Refuse few rows for each key. After `explode`, only a `share` of the rows count."""
        if not (sample := samples.get(self._name)):
            return
        rows = share * max(sample.groups["rows"].mean(), train_rows / sample.distinct)
        if rows < MIN_ROWS_PER_KEY:
            advice = (
                "Use a coarser key, or none, or write the job as `features`, with target_encode. "
                f"The keys were counted by {', '.join(self.keys)}, so if the function makes a "
                "coarser key of that, make it in a `columns` step"
            )
            subject = f"the output {self.output} uses"
            raise SpecError(f"{few_rows_text(subject, rows)} {advice}", ("preprocessing_fn",))

    @property
    def _name(self) -> str:
        return f"keys of {self.keys}"
