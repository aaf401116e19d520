"""How surprising each reading is given all the others, where no message predicts it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from factorgraph.engine.program import Repeat
from factorgraph.errors import FactorGraphError, inner_iterations
from factorgraph.families import Link
from factorgraph.results.beliefs import pointwise
from factorgraph.schedules.base import Schedule
from factorgraph.schedules.debugging import editing
from factorgraph.schedules.debugging.influence import readings, without
from factorgraph.schedules.debugging.steps import Step
from factorgraph.stepping.cursor import Cursor

#: Each reading costs a run, so up to this many are judged. Its step is sought among so many.
MOST_READINGS, MOST_SEARCHED = 100, 5000


class JudgedReading(NamedTuple):
    """A variable's data at a place, and how many standard deviations they lie from the others'."""

    name: str
    place: dict[str, int]
    score: float


def judged(cursor: Cursor, schedule: Schedule) -> list[JudgedReading] | None:
    """Return each reading that the others predict; None if that would take too long."""
    problem, variables = cursor.problem, cursor.problem.template.variables
    every = [*readings(problem)]
    # With one real fewer, an iterative schedule has another program to compile.
    iterates = any(isinstance(loop, Repeat) for loop in cursor.program.loops)
    slow = schedule.bayesian or any(variables[each.name].kind == "real" for each in every)
    few = 0 < sum(len(each.places) for each in every) <= MOST_READINGS
    if not few or not schedule.smooths or (iterates and slow):
        return None
    found = []
    for name, dims, places in every:
        for at in places.tolist():
            place, seen = dict(zip(dims, at, strict=True)), problem.values[name][tuple(at)]
            try:
                other = without(problem, name, place)
                binding = schedule.bind(other)
                with inner_iterations():
                    if cursor.edits:
                        post = binding.result(other, editing.again(cursor)(binding, other))
                    else:
                        post = binding.solve(other)
                belief = pointwise(post[name], place)
                found.append(JudgedReading(name, place, _distance(belief.to_dataset(), seen)))
            except FactorGraphError:  # the others leave it flat, say
                continue
    return found or None


def steps(cursor: Cursor, wanted: Sequence[JudgedReading]) -> list[Step]:
    """Return, for each reading, the first step of a factor of it, or else of a neighbour's."""
    if not wanted:
        return []
    twin, template = cursor.restarted(), cursor.problem.template
    sent = itertools.islice(iter(twin.send, None), MOST_SEARCHED)
    shown = [step for each in sent if not (step := Step(each, twin)).bookkeeping]

    def first(reading: JudgedReading) -> Step:
        own = [f for f in template.factors if any(r.variable.name == reading.name for r in f.refs)]
        factors = {factor.as_added for factor in own}
        near = {ref.variable.name for factor in own for ref in factor.refs}

        def closeness(step: Step) -> int:
            return max((rank(link, step.place) for link in step.links), default=0)

        def rank(link: Link, position: Mapping[str, int]) -> int:
            direct = link.factor in factors
            at = {**position, **(link.factor_at if direct else link.at)}
            there = all(at.get(dim, i) == i for dim, i in reading.place.items())
            return there * (2 if direct else link.variable in near)

        return max(shown, key=closeness)

    return [first(reading) for reading in wanted] if shown else []


def _distance(belief: Mapping, seen: np.ndarray) -> float:
    """Return standard deviations; for a state, those of a reading that loses as many nats."""
    with np.errstate(all="ignore"):
        if "probs" in belief:
            return float(np.sqrt(max(-2 * np.log(belief["probs"].values[..., seen].min()), 0.0)))
        spread = np.sqrt(np.diagonal(belief["cov"].values, 0, -2, -1))
        misses = abs(seen - belief["mean"].values) / spread
    return float(np.nan_to_num(np.where(spread > 0, misses, 0.0)).max())
