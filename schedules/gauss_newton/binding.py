"""The search as a program, and the posterior that it ends with."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.engine.program import Edge, Program, Repeat, Send
from factorgraph.engine.tracing.trace import RECORDER, TraceError
from factorgraph.engine.tree import Spec
from factorgraph.engine.user_code.pinning import Session
from factorgraph.engine.wiring import Derived, wire
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import DataError, FactorGraphError, warn_unconverged
from factorgraph.families import scalar
from factorgraph.layout.flat import Flat
from factorgraph.layout.flat.sites import batch_place
from factorgraph.messages.rows import Rows
from factorgraph.schedules.base import Binding
from factorgraph.schedules.gauss_newton import families, search, start
from factorgraph.schedules.gauss_newton.plan import TangentPlan
from factorgraph.schedules.gauss_newton.search import CONVERGED, SEARCHING, STALLED, SearchState
from factorgraph.schedules.gauss_newton.tangents import Tangents
from factorgraph.schedules.junction.binding import Marginals, pattern_key
from factorgraph.schedules.junction.evidence import Centred, Evidence, recast
from factorgraph.schedules.junction.posterior import TreePosterior
from factorgraph.schedules.junction.sends import InterpretedRunner

ITERATION = "iteration"
#: The evidence of the members that are still searching, at their trial points, and their places.
Searching = tuple[Evidence, np.ndarray]


def in_numpy(rule: Callable[..., Any], *args: Any) -> Any:
    """Call a rule that has loops and compiled parts of its own, and so is never traced."""
    if RECORDER.get() is not None:
        raise TraceError("it runs a junction tree")
    return rule(*args)


def repeated(body: list[Send], state: Edge, done: Callable[[Any], Any]) -> InterpretedRunner:
    """Return the runner that repeats some sends until every member of the batch is `done`."""
    finished = Edge("finished", Spec((), bool), view=scalar("finished", bool))
    check = Send("check", lambda x: done(x).all(), [state], finished, bookkeeping=True)
    return InterpretedRunner(Program([Repeat(ITERATION, [*body, check], until=finished)]))


def with_outputs(problem: Problem) -> Problem:
    """Return a problem in which outputs without data have gaps instead, which a factor skips."""
    outputs = [problem.template.variables[name] for name in problem.template.outputs]
    blank = {
        v.name: np.full((*(problem.axes.sizes[dim] for dim in v.over), v.size), np.nan)
        for v in outputs
        if v.name not in problem.values
    }
    return problem.with_values(blank, ()) if blank else problem


class ModeSearch(Binding):
    """Gauss-Newton iterations, and then Laplace's approximation where they end.

    Attributes
    ----------
    guess
        By name, as for `GaussNewton`; or an array (batch, cells), with NaN where it says nothing.
    """

    guess: Mapping[str, Any] | np.ndarray

    def __init__(self, laplace: Marginals, problem: Problem, iterations: int, tol: float) -> None:
        plan = laplace.plan
        assert isinstance(plan, TangentPlan)
        self.laplace, self.plan, self.iterations, self.tol = laplace, plan, iterations, tol
        self._form = replace(problem, values={}, given={}, numbers={})
        template, evidence = problem.template, Evidence.of(plan.layout, problem)
        # Any other coefficient has the graph's own numbers in every call.
        self._coefficients = [
            which
            for factor in template.factors
            for which in factor.coefficients
            if which.parameters or which.values.dims or which in problem.numbers
        ]
        numbers = [problem.number(which) for which in self._coefficients]
        self._given = Edge("given", tree.spec_of((evidence.states, evidence.readings, numbers)))
        like = tree.spec_of(SearchState.at(evidence.readings))
        self.estimate = Edge("estimate", like, view=families.EstimateFamily(plan, problem))
        state = [Derived(self._unpacked, self._given, self.estimate), self.estimate]
        lines, body = [], []
        for source in plan.tangents:
            view = families.TangentFamily(source, problem)
            lines.append(Edge(f"{source.group} -> {view.receivers}", view=view))
            rule = functools.partial(in_numpy, self._linearise, source)
            body.append(wire("linearise", rule, state, lines[-1], source=source.group.origin(0)))
        rule = functools.partial(in_numpy, self._advance)
        body.append(wire("eliminate, or shorten the step", rule, [*state, lines], self.estimate))
        self.runner = repeated(body, self.estimate, lambda x: x.status != SEARCHING)

    @classmethod
    def of(cls, problem: Problem, guess: Any, iterations: int, tol: float) -> "ModeSearch":
        """Return the search for a problem's pattern of evidence, which the graph keeps."""
        problem = with_outputs(problem)
        key = TangentPlan, pattern_key(problem)
        laplace = problem.template.bound(key, lambda: Marginals.of(TangentPlan, problem))
        found = copy.copy(
            problem.template.bound(
                (key, problem.batch_shape, problem.compiled, iterations, tol),
                lambda: cls(laplace, problem, iterations, tol),
            )
        )
        found.guess = guess
        return found

    def load(self, problem: Problem) -> Workspace:
        """Return a workspace that holds a problem's data and numbers, and the point to start at."""
        evidence, estimate = self._start(problem)
        numbers = [problem.number(which) for which in self._coefficients]
        given = {self._given: (evidence.states, evidence.readings, numbers)}
        return self.runner.workspace(
            {ITERATION: self.iterations}, given | {self.estimate: estimate}
        )

    def result(self, problem: Problem, workspace: Workspace) -> "LaplacePosterior":
        """Return the beliefs about the last accepted point, and warn unless that is a mode."""
        return self._ended(problem, tree.apply(np.copy, workspace[self.estimate]))

    def solve(self, problem: Problem, compiled: bool | None = None) -> "LaplacePosterior":
        """As `result`, for a search that nobody steps through."""
        return self._ended(problem, self.found(problem))

    def found(self, problem: Problem) -> SearchState:
        """Return the state in which the search ends. Its messages go on no edges."""
        whole, state = self._start(problem)
        with Session(), np.errstate(all="ignore"):
            for _ in range(self.iterations):
                active = _searching(whole, state)
                lines = [self._linearise(source, active, state) for source in self.plan.tangents]
                state = self._advance(active, state, lines)
                if SEARCHING not in state.status:
                    break
        return state

    def warn(self, problem: Problem, estimate: SearchState) -> None:
        """Warn if a search has not converged, unless its length was fixed."""
        if self.tol and len(failed := np.flatnonzero(estimate.status != CONVERGED)):
            i = failed[0]
            why = f"A further step would be {estimate.length[i]:.2g} standard deviations long"
            if estimate.violations[i, 0] > 0:
                why = "Some relations without noise do not hold, and may contradict each other"
            cure = "Give a better guess=, or allow more iterations."
            if estimate.status[i] == STALLED:
                cure = "No part of it helps: a function may have a kink or a jump there."
            warn_unconverged(f"GaussNewton{batch_place(problem, i)}", f"{why}. {cure}")

    def posterior(
        self, problem: Problem, point: np.ndarray, status: Any, iterations: Any, length: Any
    ) -> "LaplacePosterior":
        """Return Laplace's approximation at a point, with how each member's search ended."""
        problem = with_outputs(problem)
        centred = recast(Centred, problem, point=point)
        found: LaplacePosterior = self.laplace.solve(centred, problem.compiled, LaplacePosterior)
        found.problem, found.point = recast(Problem, problem), point
        found.limits = self.iterations, self.tol
        found.exact = all(each.group.linear for each in self.plan.tangents)
        found.converged = bool((status == CONVERGED).all())
        found.iterations, found.residual = int(iterations.max()), float(length.max())
        return found

    def _start(self, problem: Problem) -> tuple[Evidence, SearchState]:
        problem, layout, guess = with_outputs(problem), self.plan.layout, self.guess
        evidence = Evidence.of(layout, problem)
        values = guess if isinstance(guess, np.ndarray) else start.guessed(layout, problem, guess)
        values = np.where(np.isnan(evidence.readings), values, evidence.readings)
        if not isinstance(guess, np.ndarray):
            values = start.smoothed(layout, problem, values)
        with np.errstate(all="ignore"):
            return evidence, SearchState.at(start.completed(self.plan, evidence, values))

    def _ended(self, problem: Problem, estimate: SearchState) -> "LaplacePosterior":
        self.warn(problem, estimate)
        return self.posterior(
            problem, estimate.point, estimate.status, estimate.iterations, estimate.length
        )

    def _unpacked(self, given: Any, estimate: SearchState) -> Searching:
        states, readings, arrays = given
        pairs = zip(self._coefficients, arrays, strict=True)
        numbers = {which: x for which, x in pairs if not np.array_equal(x, which.values.array)}
        whole = Evidence(replace(self._form, numbers=numbers), states, readings)
        return _searching(whole, estimate)

    def _linearise(
        self, source: Tangents, active: Searching, estimate: SearchState
    ) -> families.Tangent:
        (evidence, members), faults = active, list[FactorGraphError]()
        rows: Rows = source.about(evidence, estimate.near[members], faults=faults)
        first = not estimate.iterations.any()
        if first and not np.isfinite(rows.log_scale + rows.values[..., -1]).all():
            cause = str(faults[0] if faults else f"{source.group} is not finite")
            cause = cause.partition(", so the")[0]
            raise DataError(f"{cause}, where the search starts. Give GaussNewton a better guess=.")
        return families.Tangent(rows, members)

    def _advance(
        self, active: Searching, old: SearchState, lines: Sequence[families.Tangent]
    ) -> SearchState:
        if not lines:
            return old._replace(status=np.full_like(old.status, CONVERGED), length=0.0 * old.share)
        (evidence, members), tangents = active, [x.rows for x in lines]
        if len(members) == len(old.status):
            return search.advanced(self.plan, self.tol, evidence, old, tangents)
        new, own = tree.apply(np.copy, old), SearchState(*(x[members] for x in old))
        found = search.advanced(self.plan, self.tol, evidence, own, tangents)
        for into, values in zip(new, found, strict=True):
            into[members] = values
        return new


def _searching(whole: Evidence, estimate: SearchState) -> Searching:
    members = np.flatnonzero(estimate.status == SEARCHING)
    return whole._replace(point=estimate.trial).take(members), members


class LaplacePosterior(TreePosterior):
    """Gaussian beliefs about the mode, `point`. `log_evidence` is Laplace's approximation.

    `iterations` counts the points that were tried, and `residual` is the length of the last step
    in standard deviations. In a batch they are the largest.
    """

    point: np.ndarray
    #: The `iterations` and `tol` of the search.
    limits: tuple[int, float]

    def _extended(self, longer: Problem) -> "LaplacePosterior":
        self.require_unedited("A forecast")
        old, new = self._plan.layout, Flat.of(longer).sites
        guess = np.full((len(self.point), new.cells), np.nan)
        for v in old.variables:
            past = self.point[:, old.cells_of(v.name)].reshape(-1, *old.shape(v), v.size)
            more = [(0, b - a) for a, b in zip(old.shape(v), new.shape(v), strict=True)]
            whole = np.pad(past, [(0, 0), *more, (0, 0)], constant_values=np.nan)
            guess[:, new.cells_of(v.name)] = whole.reshape(len(guess), -1)
        found: LaplacePosterior = ModeSearch.of(longer, guess, *self.limits).solve(longer)
        return found
