"""The result of loopy sum-product, and the checks that a run has one."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.errors import ImproperError, ScheduleError, impossible
from factorgraph.factor import Factor
from factorgraph.layout.flat import Question
from factorgraph.layout.flat.linear import true_evidence
from factorgraph.layout.flat.sites import batch_place
from factorgraph.options import generator
from factorgraph.results.beliefs import Belief, GaussianBelief
from factorgraph.results.draws import labelled_draws, with_draws
from factorgraph.results.posterior import PerProblem, Posterior
from factorgraph.schedules.junction import binding as junction
from factorgraph.schedules.loopy.factor_groups import has_singular_noise
from factorgraph.schedules.loopy.results import joints
from factorgraph.schedules.loopy.results.sampling import Draws
from factorgraph.schedules.loopy.results.state import NetworkState
from factorgraph.variables import TIME, Ref

if TYPE_CHECKING:
    import xarray as xr

LOOPS = " (as far as loopy propagation can tell)"


class Termination(NamedTuple):
    """How a run ended. For each problem: its iterations, and the last one's change and skips."""

    state: NetworkState
    iterations: np.ndarray
    change: np.ndarray
    skipped: np.ndarray
    restricted: np.ndarray


class LoopyPosterior(Posterior):
    """Beliefs from loopy or expectation propagation. `log_evidence` is minus the Bethe free energy.

    Attributes
    ----------
    iterations
        How many were made; in a batch, by the problem that took most.
    residual
        The largest change that the last iteration proposed for any message, before damping.
    skipped
        How many factors could not send in the last iteration.
    restricted
        Whether negative precisions kept a factor from sending, so that part of each was left out.
    """

    def __init__(self, run: Termination, exact: bool, converged: bool) -> None:
        super().__init__(run.state.data.problem, exact, converged)
        self._state = run.state
        self.iterations = int(run.iterations.max())
        self.residual = float(run.change.max())
        self.skipped = int(run.skipped.sum())
        self.restricted = bool(run.restricted.any())

    @functools.cached_property
    def log_evidence(self) -> PerProblem:
        """Minus the Bethe free energy: a float, or a DataArray over a batch."""
        if self.exact and has_singular_noise(self.problem):
            # Messages pool the exact readings that repeat each other, and only one should count.
            return junction.bind(self.problem).solve(self.problem).log_evidence
        for cluster in np.flatnonzero(self._state.improper[0] & (self._state.degree > 0))[:1]:
            raise ImproperError(
                f"There is no evidence: nothing pins down {self._state.layout.name(cluster)}"
                f"{'' if self._state.network.exact else LOOPS}. Give it a prior or more data."
            )
        total = self._state.log_evidence.reshape(self.problem.batch_shape)
        return self._over_batch(true_evidence(self.problem, total), "log_evidence")

    def sample(self, n: int | None = None, seed: Any = None) -> "dict[str, xr.DataArray]":
        """Draw from the Gaussian beliefs, in a graph without time or unknown states."""
        problem, state = self.problem, self._state
        hidden, sites = problem.unknown, state.layout.sites
        if TIME in problem.sizes or any(variable.kind == "discrete" for variable in hidden):
            return super().sample(n, seed)
        for cluster in np.flatnonzero(state.improper[0])[:1]:
            raise ImproperError(f"Nothing pins down {state.layout.name(cluster)}. Give it a prior.")
        many = with_draws(problem, n)
        lead, rng = many.batch_shape, generator(seed)
        with np.errstate(all="ignore"):
            cells = Draws(state, n or 1, rng).values
        values = {
            v.name: cells[..., sites.cells_of(v.name)].reshape(*lead, *sites.shape(v), v.size)
            for v in hidden
        }
        return labelled_draws(many, values, n, rng)

    def within(self, asked: Mapping[Factor, Sequence[Ref]]) -> dict[Factor, Belief]:
        """As for any posterior, and for members that index arrays pick too."""
        questions = Question.within(self._state.layout.sites, asked)
        return {factor: self._answer(question) for factor, question in questions.items()}

    def _belief(self, refs: Sequence[Ref]) -> Belief:
        for ref in refs:
            if ref.variable.kind == "input" and ref.variable.name not in self.problem.values:
                raise ImproperError(f"The input {ref} has no distribution. Give it in the data.")
        return self._answer(Question(self._state.layout.sites, refs))

    def _answer(self, question: Question) -> Belief:
        with np.errstate(all="ignore"):
            belief = question.belief(self.problem, **joints.belief(self._state, question.sites))
        if isinstance(belief, GaussianBelief) and not self._state.network.exact:
            belief.companions = LOOPS
        return belief


def check(state: NetworkState, converged: bool) -> None:
    """Raise if the evidence is impossible, or if the beliefs are not distributions."""
    layout, problem = state.layout, state.data.problem
    for factor_group, logs in zip(state.network.settled, state.log_constants, strict=True):
        for member, factor in np.argwhere(logs == -np.inf)[:1]:
            _impossible(problem, member, f"{factor_group.group.origin(factor)} rules it out")
    for port, clusters in layout.families:
        if port.states:
            places = layout.start[clusters] + np.arange(port.states)[:, None]
            for member, i in np.argwhere(state.beliefs[:, places].max(1) == -np.inf)[:1]:
                _impossible(problem, member, f"no state of {layout.name(clusters[i])} is left")
    matched = [b.clusters.ravel() for b in state.network.changing if not b.rule.exact]
    if matched:
        flat, negative = state.improper
        for cluster in np.flatnonzero(negative)[:1]:
            raise ScheduleError(
                f"Expectation propagation ended with a negative variance for "
                f"{layout.name(cluster)}. Use order='sequential', or more damping."
            )
        for cluster in np.intersect1d(np.flatnonzero(flat), np.concatenate(matched))[:1]:
            raise ScheduleError(
                f"Matching moments needs proper beliefs, and that of {layout.name(cluster)} is "
                "still flat. Give it, or what it depends on, a prior, or allow more iterations."
            )
    if converged and (matched or layout.forms == 2):
        cause = "a factor gives it no weight, or relations without noise contradict each other"
        for member in np.flatnonzero(state.log_evidence == -np.inf)[:1]:
            _impossible(problem, member, cause)


def _impossible(problem: Problem, member: int, cause: str) -> NoReturn:
    where, seen = batch_place(problem, member), []
    for name, values in list(problem.values.items())[:12]:
        variable = problem.template.variables[name]
        single = variable.kind == "discrete" and not values.ndim and values >= 0
        seen.append(f"{name} = {variable.labels[int(values)]!r}" if single else name)
    subject = f"The evidence{where} ({', '.join(seen)})" if seen else "Every state of the graph"
    raise impossible(subject, cause)
