"""Checking, at each update, the arrays that a stream computes from its inputs."""

from dataclasses import replace
from typing import Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.data.varying import require_valid
from factorgraph.errors import DataError
from factorgraph.expressions import Varying
from factorgraph.schedules.recurrence.snapshot import Snapshot
from factorgraph.schedules.recurrence.stepper import Stepper
from factorgraph.schedules.streaming.fast_path import FastPath
from factorgraph.variables import TIME, Ref


def require_valid_step(stepper: Stepper[Any], t: int, changed: Problem | None = None) -> None:
    """Raise if the inputs that a stepper holds make an array of step t one that is refused.

    `changed` has the numbers of that step, if they are not the stream's own.
    """
    problem, recent = stepper.problem, stepper.data(stepper.buffer, t)
    values, length = {}, 1
    for name, variable in problem.template.variables.items():
        if variable.kind == "input" and name in recent.rows:
            axis, length = len(problem.batch) + variable.over.index(TIME), len(recent.rows[name])
            values[name] = np.moveaxis(recent.rows[name], 0, axis)
        elif variable.kind == "input" and (name, None) in recent.fixed:
            values[name] = recent.fixed[name, None]
    axes, numbers = problem.axes.replaced(TIME, length), (changed or problem).numbers
    latest = replace(problem, values=values, axes=axes, numbers=numbers)
    for factor in problem.template.varying:
        timed = TIME in factor.entries or any(TIME in x.values.dims for x in factor.coefficients)
        if not timed and all(ref.step is None for ref in factor.refs):
            require_valid(latest, factor, newest=True)


class CheckedPath(FastPath):
    """A fast path that checks a step only when some input leaves the range that has passed.

    Only arrays that are whole ports need it. Any other fault shows as a result that is not finite.
    """

    def __init__(self, stepper: Stepper[Any]) -> None:
        super().__init__(stepper)
        ports = (port for f in stepper.problem.template.varying for port in f.ports.values())
        operands = (x for port in ports if isinstance(port, Varying) for x in port.operands)
        refs = [ref for ref in operands if isinstance(ref, Ref) and TIME in ref.free]
        self._read = [*dict.fromkeys((ref.variable.name, ref.delay) for ref in refs)]
        # The ranges of two steps say nothing of their difference.
        self._separate = len(dict(self._read)) == len(self._read)
        self._ranges: list[tuple[float, float]] = []

    def run(self, last: Any, data: Any, again: bool = False) -> Snapshot[Any] | None:
        """As for any fast path."""
        if (found := super().run(last, data, again)) is None:
            return None
        t, now = found.newest, []
        for name, lag in self._read:
            now += self._places[(t - lag) % self._depth][0][name].ravel().tolist()
        for (low, high), value in zip(self._ranges, now, strict=False):
            if not low <= value <= high:
                break
        else:
            if len(self._ranges) == len(now):
                return found
        try:
            require_valid_step(self.stepper, t)
        except DataError:
            return self.decline(last)
        if self._separate:
            pairs = zip(self._ranges or zip(now, now, strict=True), now, strict=True)
            self._ranges = [(min(low, x), max(high, x)) for (low, high), x in pairs]
        return found
