"""Ready-made reasons to stop a run. Those that judge one message are checked in compiled code."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.program import Send
from factorgraph.engine.tree import Array, Tree
from factorgraph.errors import ScheduleError
from factorgraph.families import Family, family_of
from factorgraph.stepping.cursor import by_edge
from factorgraph.stepping.fast_forward import Watch

if TYPE_CHECKING:
    from factorgraph.schedules.debugging.steps import Step

#: The edge that holds each slice's log evidence.
EVIDENCE = "log evidence"


@dataclass(frozen=True)
class Condition:
    """True of a step whose `score` is above `level`. A subclass writes the score like a rule."""

    level: float

    def __post_init__(self) -> None:
        if not isinstance(self.level, int | float | np.number) or not self.level >= 0:
            raise ScheduleError(f"{self} needs a number that is not negative.")

    @staticmethod
    def score(send: Send, inputs: Tree, result: Tree) -> Array:
        """Return a number for one message, from the arrays that its rule took and gave."""
        raise NotImplementedError

    def __call__(self, step: "Step") -> bool:
        """Tell whether a step meets the condition."""
        sent = step.sent
        return Watch(self.score, self.level).met(sent.site.send, sent.inputs, sent.result)


@dataclass(frozen=True)
class Improper(Condition):
    """A message cannot be normalised: it is flat along some direction, or zero everywhere."""

    level: float = 0.0

    @staticmethod
    def score(send: Send, inputs: Tree, result: Tree) -> Array:
        """Return one for an improper message."""
        flags = (family.improper(message) for family, message in _written(send, result))
        return _largest(np.where(flag, 1.0, 0.0) for flag in flags)


@dataclass(frozen=True)
class Surprising(Condition):
    """Under every mode, a reading lies more than `level` standard deviations from its prediction.

    Where a slice has no real readings, its data must be as improbable as such a reading would be:
    its log evidence is below ``-level**2 / 2``.
    """

    level: float = 4.0

    @staticmethod
    def score(send: Send, inputs: Tree, result: Tree) -> Array:
        """Return the distance, in standard deviations."""
        return _largest(family.surprise(x, send, inputs) for family, x in _written(send, result))


@dataclass(frozen=True)
class Improbable(Surprising):
    """The form of `Surprising` for a graph without real variables."""

    @staticmethod
    def score(send: Send, inputs: Tree, result: Tree) -> Array:
        """Return the distance at which a Gaussian reading would lose as many nats."""
        found = (x for to, x in by_edge(send.output, result) if to.edge.name == EVIDENCE)
        lost = (np.sqrt(np.maximum(-2 * np.min(each), 0.0)) for each in found)
        return _largest([Surprising.score(send, inputs, result), *lost])


def surprise_for(problem: Problem) -> type[Surprising]:
    """Return the form of `Surprising` that suits a problem's data."""
    variables = problem.template.variables
    real = any(variables[name].kind == "real" for name in problem.observed)
    return Surprising if real else Improbable


@dataclass(frozen=True)
class CostlyCollapse(Condition):
    """A collapse loses more than `level` nats, by merging components or by dropping them."""

    level: float = 0.1

    @staticmethod
    def score(send: Send, inputs: Tree, result: Tree) -> Array:
        """Return the nats lost."""
        return _largest(family.loss(message) for family, message in _written(send, result))


@dataclass(frozen=True)
class RisingFreeEnergy:
    """The free energy is above that of the sweep before, by more than `level` of its size."""

    level: float = 1e-9
    #: The edge to stop at, and the part of its message to follow.
    edge = "free energy"

    def __call__(self, step: "Step") -> bool:
        """Tell whether a step meets the condition."""
        # The first sweep runs under the start, so its value compares with no other.
        settled = step.edge == self.edge and list(step.position.values())[-1] > 1
        earlier = step.previous() if settled else None
        if earlier is None:
            return False
        before, now = (np.asarray(each["free_energy"]) for each in (earlier, step.message))
        return bool((now - before > self.level * abs(before)).any())


def _written(send: Send, result: Tree) -> list[tuple[Family, Tree]]:
    return [(family_of(access.edge), message) for access, message in by_edge(send.output, result)]


def _largest(scores: Iterable[Array]) -> Array:
    return functools.reduce(np.maximum, scores, 0.0)
