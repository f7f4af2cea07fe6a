"""The statistics that a run takes from an earlier fit, and the changes that `refit` allows.

Edits that would move an id are refused here.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from shardmill.core.errors import SpecError
from shardmill.transforms.analyzers.vocabulary import ADDED
from shardmill.transforms.expressions.graph import Graph, Node, Tables
from shardmill.transforms.expressions.provenance import CHOOSING, MOVING
from shardmill.transforms.expressions.table import Table
from shardmill.transforms.program import Program

_MAKING = ("vocabulary", "token_id", "hash_bucket", "bucket", "pick")
_KEEPING = (*MOVING, *CHOOSING, "indicator", "arithmetic")

RefitMode = Literal["new", "all"] | None


def continued_vocabularies(program: Program, earlier: Program, tables: Tables) -> dict[int, int]:
    """For each vocabulary whose `top_k` or `min_count` was edited, its position in `earlier`.

    A vocabulary counts as edited if its output keeps its name, or if the earlier one is gone.
    """
    graph, old = program.graph, earlier.graph
    pairs = [
        (_vocabularies(graph, [now]), _vocabularies(old, [before]))
        for _, now, before in _namesakes(program, earlier)
    ]
    gone = [at for at in _vocabularies(old, list(tables)) if graph.find(old.digests[at]) is None]
    pairs.append((_vocabularies(graph, program.analyzers), gone))
    continued: dict[int, int] = {}
    for positions, candidates in pairs:
        for position in (at for at in positions if old.find(graph.digests[at]) is None):
            for before in candidates:
                is_alike = _counted(graph, position) == _counted(old, before)
                if is_alike and _has_room(graph[position], tables[before].values["id"]):
                    continued.setdefault(position, before)
    return continued


def check_ids_stay(program: Program, earlier: Program, origins: dict[int, int]) -> None:
    """Refuse an output that keeps its name, and would give other ids than the earlier fit does.

    `origins` has the position in `earlier` of each statistic that the program takes from there.
    """
    graph, old = program.graph, earlier.graph
    for name, now, before in _namesakes(program, earlier):
        if not any(graph[at].op in _MAKING for at in graph.reach([now])):
            continue
        (makers, shifts), (old_makers, old_shifts) = (
            _id_sources(graph, now),
            _id_sources(old, before),
        )
        for maker in old_makers:
            if shifts != old_shifts or not any(
                _agrees(graph, position, old, maker, origins) for position in makers
            ):
                raise SpecError(
                    f"{name} would no longer give the ids that it has in the earlier fit, as "
                    f"{old[before].text}. An edit may change `min_count`, and `top_k` as long as "
                    "the known tokens fit, or add to the end of a lookup. For new ids, give "
                    "the feature another name and set `refit: new`, or leave out `fitted`",
                    ("features" if name in program.features else "artifacts", name),
                )


def _namesakes(program: Program, earlier: Program) -> list[tuple[str, int, int]]:
    """The features and artifacts that both programs have, with their positions in each."""
    kinds = (program.features, earlier.features), (program.artifacts, earlier.artifacts)
    return [(name, now[name], old[name]) for now, old in kinds for name in now if name in old]


def _vocabularies(graph: Graph, targets: list[int]) -> list[int]:
    return [at for at in graph.analyzers(targets) if graph[at].op == "vocabulary"]


def _counted(graph: Graph, vocabulary: int) -> Any:
    """The identity of a vocabulary, apart from its `top_k` and `min_count`."""
    node = graph[vocabulary]
    return [graph.digests[at] for at in node.inputs], node.sees, node.options.get("reserve")


def _has_room(vocabulary: Node, ids: Any) -> bool:
    top_k, reserve = vocabulary.options["top_k"], vocabulary.options.get("reserve", 0)
    return top_k is None or ids.max(initial=0) < reserve + top_k


def _id_sources(graph: Graph, output: int) -> tuple[list[int], list[Any]]:
    """The nodes that make an output's ids, and the arithmetic that is then done on them."""
    kept, makers = {output}, []
    for position in reversed(graph.reach([output])):
        node = graph[position]
        if position not in kept:
            continue
        if node.op in _MAKING and _gives_integers(node):
            makers.append(position)
        elif node.op in _KEEPING and node.options.get("symbol") not in ("/", "**"):
            kept.update(node.inputs[1:] if node.op == "where" else node.inputs)
    shifts = [
        (node.options["symbol"], [graph[at].options.get("value") for at in node.inputs])
        for node in (graph[position] for position in sorted(kept))
        if node.op == "arithmetic" and set(makers).intersection(graph.reach(node.inputs))
    ]
    return makers, shifts


def _gives_integers(node: Node) -> bool:
    return node.op != "pick" or all(type(value) is int for value in node.options["values"])


def _agrees(graph: Graph, position: int, old: Graph, before: int, origins: dict[int, int]) -> bool:
    """Whether a node gives each known value the id that an earlier node did."""
    node, earlier = graph[position], old[before]
    if graph.digests[position] == old.digests[before] or origins.get(position) == before:
        return True
    if node.op != earlier.op:
        return False
    if earlier.options.get("oov_buckets") not in (None, 0, node.options.get("oov_buckets")):
        return False  # The tokens in those buckets would be hashed to others.
    if node.op in ("token_id", "bucket"):
        table, old_table = node.inputs[1], earlier.inputs[1]
        return origins.get(table) == old_table or graph.digests[table] == old.digests[old_table]
    return node.op == "pick" and _entries(old, earlier) <= _entries(graph, node)


def _entries(graph: Graph, pick: Node) -> set[tuple[Any, int]]:
    return set(zip(graph[pick.inputs[1]].options["keys"], pick.options["values"][1:], strict=True))


class Change(NamedTuple):
    """The counts of a statistic's tokens or keys, by fate. A statistic without keys counts as 1."""

    kept: int = 0
    added: int = 0
    fitted_again: int = 0


class Refit:
    """An earlier fit's tables, by the positions that their analyzers have in a new program."""

    def __init__(self, program: Program, earlier: Program, tables: Tables, mode: RefitMode) -> None:
        self._program, self._mode = program.without_checks, mode
        graph = self._program.graph
        self._stored = [at for at in self._program.analyzers if graph[at].analyzer.is_stored]
        found = {position: earlier.graph.find(graph.digests[position]) for position in self._stored}
        same = {at: own for at, own in found.items() if own is not None and own in tables}
        origins = continued_vocabularies(self._program, earlier, tables) | same
        if mode or len(same) < len(found):  # Before `refit` is advised, which must then work.
            check_ids_stay(self._program, earlier, origins)
        self.known = {at: tables[own] for at, own in origins.items()}
        for position in self._stored:
            if position not in same and not mode:
                raise SpecError(
                    f"the earlier fit has no statistic for {graph[position].text}; "
                    "add `refit: new` to fit it beside the others",
                    ("fitted",),
                )
        self._check_buckets_stay(earlier.graph, origins)
        # The tables that stay as they are, and so need no phase.
        self.kept = {at: table for at, table in self.known.items() if self._is_kept(table)}
        # The analyzers that are fitted from nothing, and so need rows.
        self.afresh = [at for at in self._stored if at not in self.known or mode == "all"]

    def merge(self, fitted: Tables) -> dict[int, Table]:
        """The tables of a phase, each joined with its earlier one."""
        merged = dict(fitted)
        for position in fitted.keys() & self.known.keys():
            analyzer = self._program.graph[position].analyzer
            join = analyzer.renew if self._mode == "all" else analyzer.extend
            merged[position] = join(self.known[position], fitted[position])
        return merged

    def changes(self, tables: Tables) -> dict[str, Change]:
        """The change to each statistic, by its expression. There are none without `refit`."""
        changes: dict[str, Change] = {}
        for text, position in self._named() if self._mode else ():
            table, known = tables[position], self.known.get(position)
            old = 0 if known is None else int((table.find_in(known) >= 0).sum())
            if self._mode != "all" or self._program.graph[position].op == "vocabulary":
                changes[text] = Change(kept=old, added=len(table) - old)
            else:
                changes[text] = Change(added=len(table) - old, fitted_again=old)
        return changes

    def _named(self) -> Iterator[tuple[str, int]]:
        """Each statistic, without the table that stands in for its unseen keys."""
        graph, stored, seen = self._program.graph, set(self._stored), set[int]()
        for node in graph.nodes:
            position = next((at for at in node.inputs if at in stored), None)
            if position is not None and position not in seen:
                seen.add(position)
                sees = graph[position].sees
                in_filter = sees and sees.filters is not None
                yield (f"{node.text} in a filter" if in_filter else node.text), position

    def _is_kept(self, table: Table) -> bool:
        return not self._mode or (self._mode == "new" and not table.keys)

    def _check_buckets_stay(self, earlier: Graph, origins: dict[int, int]) -> None:
        """Refuse another number of OOV buckets once tokens were added, whose ids follow them."""
        graph = self._program.graph
        for node in graph.nodes:
            table = self.known.get(node.inputs[1]) if node.op == "token_id" else None
            if table is None or ADDED not in table.values:
                continue
            own = origins[node.inputs[1]]
            users = (old for old in earlier.nodes if old.op == "token_id" and old.inputs[1] == own)
            counts = {user.options["oov_buckets"] for user in users}
            if node.options["oov_buckets"] not in counts:
                raise SpecError(
                    f"{node.text} would move the ids that `refit` added after the OOV buckets; "
                    f"keep oov_buckets={min(counts)}",
                    ("fitted",),
                )


def check_widths_stay(program: Program) -> None:
    """Refuse a `one_hot` that is as wide as a vocabulary which may grow."""
    graph = program.graph
    for position in graph.reach(program.features.values(), through_analyzers=True):
        node = graph[position]
        if node.op == "indicator" and node.inputs[1:]:
            raise SpecError(
                f"{node.text} would grow wider with its vocabulary; give it a depth with room to "
                "spare. For a dataset that exists, do so in a new one that names it as `fitted`",
                ("refit",),
            )
