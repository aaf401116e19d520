"""Forecasts: inference on a series that runs on past the end of the data."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from factorgraph import memory
from factorgraph.data import clocks
from factorgraph.data.problem import Problem, missing, read_series
from factorgraph.data.series import MISSING, Series
from factorgraph.data.steps import following, on_coming_steps
from factorgraph.errors import DataError, FactorGraphError, ScheduleError
from factorgraph.indexes.axes import Axes
from factorgraph.results.beliefs import Belief
from factorgraph.results.posterior import PerProblem, Posterior
from factorgraph.template import Template
from factorgraph.variables import GAP, TIME, Ref, Variable

#: Gives the problem that has only some rows of the past, and then the steps to come.
Window = Callable[[np.ndarray], Problem]


def forecast(
    past: Posterior,
    solve: Callable[[Problem], Posterior],
    steps: Any,
    data: Any = None,
    parameters: Mapping[str, Any] | None = None,
    resume: Callable[[Window], Posterior | None] | None = None,
) -> "Forecast":
    """Return the beliefs about the steps after a posterior's, found by ``solve(longer problem)``.

    `data` cover those steps. `parameters` that vary with time cover the whole series as well.
    ``resume(window)`` may find the same beliefs from where the posterior's own run ended.
    """
    problem, template = past.problem, past.problem.template
    steps, future = asked(template, steps, data)
    counted = isinstance(steps, int | np.integer) and steps >= 1
    if TIME not in template.dims or not (counted or (steps is None and GAP in future)):
        raise DataError(f"A forecast needs a graph over time and a positive count, not {steps!r}.")
    if late := [ref for refs in template.refs.values() for ref in refs if (ref.step or 0) < 0]:
        raise DataError(
            f"{late[0]} would move in a forecast. Count it from the start, with .at(time=k)."
        )
    length, before = problem.axes.sizes[TIME], problem.axes.coords.get(TIME)
    # The data are copied a few times, and each step has a label and a belief about each variable.
    nbytes = 4 * sum(each.array.nbytes for each in problem.given.values()) // length
    nbytes += 16 * (1 + sum(TIME in each.over for each in template.variables.values()))
    if counted:
        memory.require(nbytes * int(steps), f"A forecast of {steps:,} steps", "Ask for fewer.")
    if template.clocked:
        future, times, steps = clocks.coming(template, future, before, length, steps)
    else:
        future, times = on_coming_steps(template, future, before, length, steps)
    coming, ahead = _Coming(problem, future, steps, times), None
    # Other parameters, or data that are not over time, would change the beliefs about the past.
    if resume and not parameters and all(TIME in template.variables[name].over for name in future):
        with contextlib.suppress(FactorGraphError):  # a fault shows again in the whole series
            ahead = resume(coming.window)
    if ahead is None:
        return Forecast(past, steps, solve(coming.whole(parameters)))
    return Forecast(past, steps, ahead, functools.partial(_solved, solve, coming))


def asked(template: Template, steps: Any, data: Any) -> tuple[Any, dict[str, Series]]:
    """Return a forecast's count and its data. Times in place of the count go among the data."""
    future = read_series(template, data)
    if template.clocked and np.ndim(steps) == 1:
        return None, future | {GAP: clocks.stamps(steps)}
    return steps, future


class _Coming(NamedTuple):
    """A problem, the data for its next steps, and the times of both if they have any."""

    past: Problem
    future: Mapping[str, Series]
    steps: int
    times: Any

    def whole(self, parameters: Mapping[str, Any] | None = None) -> Problem:
        """Return the problem of the whole series and the steps to come."""
        past, times = self.past, self.times
        length, before = past.axes.sizes[TIME], past.axes.coords.get(TIME)
        longer = self._after(past.given, past.axes, {**past.parameters, **(parameters or {})})
        if before is not None and (own := longer.axes.coords.get(TIME)) is not None:
            dated = {"A parameter": own[length:]}
            placed = following(past.template, before, length, self.steps, dated)[0]
            times = placed if times is None else times
        return replace(longer, axes=longer.axes.replaced(TIME, length + self.steps, times))

    def window(self, rows: np.ndarray) -> Problem:
        """Return the problem of some past rows and the steps to come, labelled as those are.

        A variable that has no more readings is left without data, so nothing is conditioned on it.
        """
        past, template, given = self.past, self.past.template, {}
        if template.timed_arrays:
            raise ScheduleError("The graph's arrays cover the whole series.")
        for name, each in past.given.items():
            supplied = name in self.future or template.variables[name].kind == "input"
            if TIME not in each.dims or supplied or name in template.skippable:
                given[name] = each.rows(rows)
        # Arrays with no axis of a plate, and no check against inputs, need not be read again.
        same = not (template.labelled or template.varying)
        short = self._after(
            given, past.axes.replaced(TIME, len(rows)), {} if same else past.parameters
        )
        numbers = past.numbers if same else short.numbers
        # The batch and the plates' labels remain, though the data that showed them may be gone.
        axes = past.axes.replaced(TIME, 0)
        axes.sizes |= short.axes.sizes
        axes.coords |= short.axes.coords
        batch = tuple(dict.fromkeys((*past.batch, *short.batch)))
        end, size = past.axes.sizes[TIME] + self.steps, len(rows) + self.steps
        labels = (range(end) if self.times is None else self.times)[-size:]
        axes = axes.replaced(TIME, size, labels)
        return short.replaced(axes=axes, batch=batch, numbers=numbers, parameters=past.parameters)

    def _after(
        self, given: Mapping[str, Series], axes: Axes, parameters: Mapping[str, Any]
    ) -> Problem:
        past, template = self.past, self.past.template
        ahead = past.axes.replaced(TIME, self.steps, owner="the forecast")
        data = {**given, **self.future}
        for name in data:
            if TIME in template.variables[name].over:
                parts = [(given.get(name), axes), (self.future.get(name), ahead)]
                data[name] = _joined(template.variables[name], parts)
                if template.clocked and name in template.held:
                    data[name] = clocks.held_on(data[name], axes.sizes[TIME] - 1)
        sizes = {**past.sizes, TIME: axes.sizes[TIME] + self.steps}
        order = past.axes.orders(past.axes.coords)
        return Problem.read(template, data, sizes, parameters, order, past.compiled)


def _solved(solve: Callable[[Problem], Posterior], coming: _Coming) -> Posterior:
    return solve(coming.whole())


def reads_ahead(longer: Problem, length: int) -> bool:
    """Tell whether a forecast after `length` steps has readings past its first, so must smooth."""
    variables = longer.template.variables
    return any(
        not missing(np.moveaxis(each.array, each.dims.index(TIME), 0)[length + 1 :]).all()
        for name, each in longer.given.items()
        if TIME in each.dims and variables[name].kind != "input"
    )


class Forecast(Posterior):
    """The last `steps` of a posterior `ahead`, which runs on beyond the `past` one.

    If that holds only the end of the series, ``whole()`` gives the one that holds all of it.
    """

    def __init__(
        self,
        past: Posterior,
        steps: int,
        ahead: Posterior,
        whole: Callable[[], Posterior] | None = None,
    ) -> None:
        super().__init__(ahead.problem, ahead.exact and (not whole or past.exact), ahead.converged)
        self._past, self._ahead, self._solve, self._tail = past, ahead, whole, slice(-steps, None)

    @property
    def log_evidence(self) -> PerProblem:
        """The log probability of whatever data were given for the forecast's steps."""
        if self._solve is not None:
            with contextlib.suppress(FactorGraphError):
                return self._ahead.log_evidence
        return self._whole.log_evidence - self._past.log_evidence

    def joint(self, *variables: str | Ref) -> Belief:
        """Return the joint belief about several variables; see `Posterior.joint`."""
        if self._solve is not None:
            with contextlib.suppress(FactorGraphError):
                return self._cut(self._ahead.joint(*variables))
        return self._cut(self._whole.joint(*variables))

    def sample(self, n: int | None = None, seed: Any = None) -> dict[str, Any]:
        """Draw whole futures; see `factorgraph.sample`."""
        draws = None
        if self._solve is not None and self._past.exact:
            with contextlib.suppress(FactorGraphError):
                draws = self._ahead.sample(n, seed)
        draws = draws or self._whole.sample(n, seed)
        return {
            name: each.isel({TIME: self._tail}, missing_dims="ignore")
            for name, each in draws.items()
        }

    def _belief(self, refs: Sequence[Ref]) -> Belief:
        return self.joint(*refs)

    @functools.cached_property
    def _whole(self) -> Posterior:
        return self._ahead if self._solve is None else self._solve()

    def _certain(self, variable: Variable) -> Belief:
        return self._cut(super()._certain(variable))

    def _cut(self, belief: Belief) -> Belief:
        return belief.part(TIME, self._tail) if TIME in belief.dims else belief


def _joined(variable: Variable, parts: Sequence[tuple[Series | None, Axes]]) -> Series:
    """Return stretches of a variable's data end to end, with gaps for one that has none."""
    given = [each for each, _ in parts if each is not None]
    batch = dict.fromkeys(dim for each in given for dim in each.dims if dim not in variable.over)
    dims, own = (*batch, *variable.over), (variable.size,) * (variable.kind != "discrete")
    blocks = []
    for each, axes in parts:
        if each is None:
            blocks.append(np.array(np.nan if own else MISSING))
            continue
        array = axes.admit(each.array, each.dims, each.coords, repr(variable.name))
        lacking = [dim for dim in dims if dim not in each.dims]
        places = [dims.index(dim) for dim in (*lacking, *each.dims)]
        blocks.append(np.moveaxis(array[(None,) * len(lacking)], range(len(dims)), places))
    last = parts[-1][1]
    shapes = [[*(axes.sizes.get(d) or last.sizes[d] for d in dims), *own] for _, axes in parts]
    array = np.concatenate([*map(np.broadcast_to, blocks, shapes)], dims.index(TIME))
    return Series(array, dims, {d: last.coords[d] for d in dims if d != TIME and d in last.coords})
