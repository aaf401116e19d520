"""A run made again with every message scored inside the program, so that the scores compile too."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.program import Edge, Index, Loop, Program, Repeat, Send
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.engine.workspace import Layout, Workspace
from factorgraph.schedules.custom.edited import rewrite
from factorgraph.stepping.cursor import Cursor, Patch
from factorgraph.stepping.sites import Site

Score = Callable[[Send, Tree, Tree], Array]
#: The scored programs of each program, by what is scored and the form in which that is kept.
_KEPT: "weakref.WeakKeyDictionary[Program, dict[Any, _Scored]]" = weakref.WeakKeyDictionary()


class SendScores(NamedTuple):
    """One score of one send, in the last iteration that reached each position.

    `values` has an axis for each of `loops`, those around the send that are not iterations, over
    their spans. `turns` adds an axis for the index of each of the others. `history` is the largest
    value in each turn of the outermost iteration; negative where that never came.
    """

    site: Site
    name: str
    loops: list[Loop]
    values: np.ndarray
    turns: np.ndarray
    history: np.ndarray


def scored(
    cursor: Cursor, wanted: Mapping[Site, Mapping[str, Score]]
) -> tuple[list[SendScores], Workspace]:
    """Run a cursor's program from its start, with its edits. Return its scores and workspace."""
    spans, sizes = cursor.sites.spans, cursor.workspace.sizes
    # A loop of one turn needs no axis, and one that a stream has aimed past its sizes needs a ring.
    rings = {x: len(s) if s.stop > sizes[x.dim] else 0 for x, s in spans.items() if len(s) > 1}
    chosen = tuple((site.number, *scores.items()) for site, scores in wanted.items())
    kept, key = _KEPT.setdefault(cursor.program, {}), (chosen, *rings.items())
    if key not in kept:
        kept[key] = _Scored(cursor, wanted, rings)
    program = kept[key]
    other = Cursor(_Loading(program, cursor), cursor.problem, cursor.compiled)
    other.edits = [
        edit._replace(
            patches={at: program.patch(cursor.sites[at], x) for at, x in edit.patches.items()}
        )
        for edit in cursor.edits
    ]
    other.finish()
    found, workspace = [], other.workspace
    for site, scores in wanted.items():
        loops = [loop for loop in site.loops if not isinstance(loop, Repeat)]
        values, turns, history = program.edges[site.number]
        cells = [np.array(spans[x]) % (rings[x] or sizes[x.dim]) for x in loops if x in rings]
        shape = (*(len(spans[loop]) for loop in loops), -1)
        numbers = workspace[values][np.ix_(*cells)].reshape(shape)
        when = workspace[turns][np.ix_(*cells)].reshape(shape) if turns else numbers[..., :0]
        for k, name in enumerate(scores):
            past = workspace[history][:, k] if history else np.zeros(0)
            found.append(SendScores(site, name, loops, numbers[..., k], when.astype(int), past))
    return found, workspace


class _Scored:
    """A program with the same steps in the same places, some of which also write their scores."""

    def __init__(
        self, cursor: Cursor, wanted: Mapping[Site, Mapping[str, Score]], rings: Mapping[Loop, int]
    ) -> None:
        self.edges: dict[int, tuple[Edge, Edge | None, Edge | None]] = {}
        self._scores = {site.number: [*scores.values()] for site, scores in wanted.items()}
        sites = iter(cursor.sites.all)
        steps = rewrite(cursor.program.steps, lambda _: self._send(next(sites), rings))
        self.runner: Runner = type(cursor.binding.runner)(Program(steps))

    def patch(self, site: Site, patch: Patch) -> Patch:
        """Return a replacement's patch for the send that is scored."""
        if site.number not in self.edges:
            return patch
        return lambda _, cursor: self._rule(site, patch(site.send.rule, cursor))

    def _send(self, site: Site, rings: Mapping[Loop, int]) -> Send | None:
        if site.number not in self._scores:
            return None
        rounds = [loop.dim for loop in site.loops if isinstance(loop, Repeat)]
        loops = [loop for loop in site.loops if loop in rings and not isinstance(loop, Repeat)]
        dims, ring = tuple(x.dim for x in loops), {x.dim: rings[x] for x in loops if rings[x]}
        like = Spec((len(self._scores[site.number]),))
        values, turns, history = Edge("scores", like, dims, ring=ring, fill=0.0), None, None
        if rounds:
            turns = Edge("turns", Spec((len(rounds),), int), dims, ring=ring, fill=0)
            history = Edge("largest scores", like, (rounds[0],), fill=-1.0)
        self.edges[site.number] = values, turns, history
        send = site.send
        inputs = [[*map(Index, rounds), history] if rounds else [], *send.inputs]
        output = (send.output, [values, turns, history] if rounds else [values])
        rule = self._rule(site, send.rule)
        return dataclasses.replace(send, rule=rule, inputs=inputs, output=output)

    def _rule(self, site: Site, rule: Callable[..., Tree]) -> Callable[..., Tree]:
        return functools.partial(_scoring, site.send, rule, self._scores[site.number])


class _Loading:
    """As much of a binding as a `Cursor` needs to run a scored program."""

    def __init__(self, scored: _Scored, cursor: Cursor) -> None:
        self.runner, self.program, self._cursor = scored.runner, scored.runner.program, cursor
        self._own = Layout(filter(None, (x for edges in scored.edges.values() for x in edges)))

    def load(self, problem: Problem) -> Workspace:
        workspace = self._cursor.loaded()
        workspace.arrays |= Workspace(self._own, workspace.sizes).arrays
        pairs = zip(self.program.loops, self._cursor.program.loops, strict=True)
        workspace.spans = {
            new: workspace.spans[old] for new, old in pairs if old in workspace.spans
        }
        return workspace


def _scoring(
    send: Send, rule: Callable[..., Tree], scores: list[Score], extra: list[Array], *inputs: Tree
) -> Tree:
    result = rule(*inputs)
    values = np.stack([np.reshape(score(send, inputs, result), ()) + 0.0 for score in scores])
    values = np.where(np.isnan(values), 0.0, values)
    if not extra:
        return result, [values]
    return result, [values, np.stack(extra[:-1]), np.maximum(extra[-1], values)]
