"""Running some turns of one loop at compiled speed, from the middle of a program."""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.program import Edge, Index, Loop, Program, Repeat, Scan, Send, Step
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.engine.user_code.auditing import guarded
from factorgraph.engine.workspace import Workspace

_LEVEL, _REACHED = Edge("level", Spec()), Edge("reached", Spec((), int))
_MET, _ENDED, _STOP = Edge("met", Spec()), Edge("ended", Spec((), bool)), Edge("stop")
#: The compiled loops of each program, by loop, kind of condition and form of the messages in hand.
_KEPT: "weakref.WeakKeyDictionary[Program, dict[Any, FastForward]]" = weakref.WeakKeyDictionary()


class Watch(NamedTuple):
    """What to look out for: a message whose ``score(send, inputs, result)`` is above `level`.

    The score is written like a rule. The `ignored` sends are not scored.
    """

    score: Callable[[Send, Tree, Tree], Array]
    level: float
    ignored: Collection[Send] = ()

    def met(self, send: Send, inputs: Tree, result: Tree) -> bool:
        """Tell whether one message is what is looked for."""
        with np.errstate(all="ignore"):
            return send not in self.ignored and bool(self.score(send, inputs, result) > self.level)


class Landing(NamedTuple):
    """The last index that was run; whether the loop ended there, or the condition was met."""

    index: int  # type: ignore[assignment]
    ended: bool
    met: bool


class FastForward:
    """One loop of a program as a program of its own, inside single turns of the loops around it."""

    def __init__(
        self, loops: Sequence[Loop], held: Mapping[Edge, Tree], watch: Watch | None
    ) -> None:
        *around, loop = loops
        body, until = list(loop.body), loop.until if isinstance(loop, Repeat) else None
        self.loop = dataclasses.replace(loop)
        if watch is not None or until is not None:
            body = _watched(body, watch) if watch else body
            if until is not None:
                body.append(Send("end", _same, [until], _ENDED))
            body.append(Send("count", _same, [Index(loop.dim)], _REACHED))
            body.append(Send("stop", lambda met, end: (met > 0) | end, [_MET, _ENDED], _STOP))
            self.loop = Repeat(loop.dim, body, reverse=loop.reverse, until=_STOP)
        self.held = {edge: Edge(edge.name, tree.spec_of(message)) for edge, message in held.items()}
        steps: list[Step] = [Send("hold", _same, [kept], e) for e, kept in self.held.items()]
        steps.append(self.loop)
        self.around: list[Loop] = []
        for outer in reversed(around):
            self.around.insert(0, Scan(outer.dim, steps))
            steps = [self.around[0]]
        self.runner = Runner(Program(steps))
        self._originals = dict(
            zip(Program(self.loop.body).loops, Program(loop.body).loops, strict=True)
        )

    @classmethod
    def of(
        cls, program: Program, loops: Sequence[Loop], held: Mapping[Edge, Tree], watch: Watch | None
    ) -> "FastForward":
        """Return the one for the innermost of some nested loops, keeping it with the program."""
        inside = Program(loops[-1].body)
        needed = {e: held[e] for e in inside.edges if e.local and e not in inside.written}
        form = repr([tree.spec_of(message) for message in needed.values()])
        key = (loops[-1], watch and watch.score, form)
        kept = _KEPT.setdefault(program, {})
        if key not in kept:
            kept[key] = cls(loops, needed, watch)
        return kept[key]

    def run(
        self,
        workspace: Workspace,
        held: Mapping[Edge, Tree],
        outer: Sequence[int],
        span: range,
        level: float,
        compiled: bool | None,
    ) -> Landing:
        """Run the indices in `span`, at the index `outer` of each loop around."""
        own = copy.copy(workspace)
        extra: dict[Edge, list[Any]] = {
            _LEVEL: [np.array(float(level))],
            _MET: [np.zeros(())],
            _ENDED: [np.zeros((), bool)],
            _REACHED: [np.array(span[0 if self.loop.reverse else -1])],
        }
        for edge, kept in self.held.items():
            pairs = zip(tree.leaves(held[edge]), tree.leaves(kept.like), strict=True)
            extra[kept] = [np.array(leaf, spec.dtype, order="C") for leaf, spec in pairs]
        own.arrays = {**workspace.arrays, **extra}
        own.spans = {loop: workspace.span(original) for loop, original in self._originals.items()}
        own.spans |= {loop: range(i, i + 1) for loop, i in zip(self.around, outer, strict=True)}
        own.spans[self.loop] = span
        self.runner.hurry()
        self.runner.run(own, compiled)
        return Landing(int(extra[_REACHED][0]), bool(extra[_ENDED][0]), bool(extra[_MET][0]))


def _same(message: Tree) -> Tree:
    return message


def _watched(steps: Sequence[Step], watch: Watch) -> list[Step]:
    """Return steps in which each send also counts whether it meets a condition."""
    name = watch.score.__qualname__.split(".")[-2:][0]

    def counting(send: Send) -> Send:
        score = guarded(functools.partial(watch.score, send), f"score of {name}")

        def rule(level: Any, *inputs: Tree) -> Tree:
            result = send.rule(*inputs)
            return result, np.where(score(inputs, result) > level, 1.0, 0.0)

        return Send(send.label, rule, [_LEVEL, *send.inputs], (send.output, met), add=send.add)

    found: list[Step] = []
    for step in steps:
        if isinstance(step, Loop):
            found.append(dataclasses.replace(step, body=_watched(step.body, watch)))
        elif step in watch.ignored:
            found.append(step)
        else:
            met = Edge("met here")
            found += [counting(step), Send("watch", _same, [met], _MET, add=True)]
    return found
