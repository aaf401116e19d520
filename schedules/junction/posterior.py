"""The posterior that a junction tree returns."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.errors import DataError, GraphError
from factorgraph.factor import Factor
from factorgraph.layout.flat import Question
from factorgraph.results.beliefs import Axis, Belief, DiscreteBelief, GaussianBelief
from factorgraph.results.posterior import PerProblem, Posterior, companions, infinite_evidence
from factorgraph.schedules.chain.schedules import Filter
from factorgraph.schedules.junction.plan import TreePlan
from factorgraph.schedules.junction.results import FlatBeliefs
from factorgraph.variables import TIME, Ref, Variable

if TYPE_CHECKING:
    import xarray as xr

    from factorgraph.schedules.junction.binding import Marginals


class UnrolledPosterior(Posterior):
    """Exact beliefs from a graph that was written out, and so has lost the order of its steps."""

    @functools.cached_property
    def log_evidence_by_step(self) -> "xr.DataArray":
        """The log probability of each step's data given the earlier ones. It takes a filter run."""
        problem = self.problem
        if TIME not in problem.template.dims:
            raise GraphError("No variable is over time, so there are no steps. Read log_evidence.")
        self.require_unedited("The evidence by step")
        return Filter("all").infer(problem).log_evidence_by_step


class TreePosterior(UnrolledPosterior):
    """Every marginal from one run. A joint belief takes another run, on first access."""

    def __init__(
        self,
        problem: Problem,
        binding: "Marginals",
        plan: TreePlan,
        total: np.ndarray | None,
        found: FlatBeliefs,
    ) -> None:
        super().__init__(problem, exact=True)
        self._plan, self._total, self._found = plan, total, found
        self._joints = functools.partial(binding.joints, problem)
        self._draw = functools.partial(binding.samples, problem)
        self._lead = problem.batch_shape
        self._probs = found.probs if self._lead else found.probs[0]
        self._tables = plan.layout.tables
        if plan.forest:
            hidden = ~plan.pattern.known_cells & ~plan.layout.discrete.repeat(plan.layout.size)
            if not (np.isfinite(found.mean[:, hidden]).all() and np.isfinite(found.cov).all()):
                raise DataError("The beliefs about the real variables overflow. Rescale them.")

    @property
    def log_evidence(self) -> PerProblem:
        """The log probability of the data: a float, or a DataArray over a batch."""
        if self._total is None:
            raise infinite_evidence(self.flat_names)
        return self._over_batch(self._total.reshape(self._lead), "log_evidence")

    @functools.cached_property
    def flat_names(self) -> list[str]:
        """The variables whose beliefs are flat along some direction."""
        if self._found.free is None or self._plan.forest is None:
            return []
        layout, places = self._plan.layout, np.flatnonzero(self._found.free.any(0))
        sites = np.searchsorted(self._plan.forest.block_starts, places, "right") - 1
        return [layout.variables[owner].name for owner in np.unique(layout.owner[sites])]

    def sample(self, n: int | None = None, seed: Any = None) -> "dict[str, xr.DataArray]":
        """Draw every unknown variable jointly, given all the data; see `factorgraph.sample`."""
        self.require_unedited("Sampling")
        return self._draw(n, seed)

    def within(self, asked: Mapping[Factor, Sequence[Ref]]) -> dict[Factor, Belief]:
        """As for any posterior, but in one run, and for members that index arrays pick too."""
        if not (questions := Question.within(self._plan.layout, asked)):
            return {}
        self.require_unedited("A joint belief")
        return dict(zip(questions, self._joints([*questions.values()]), strict=True))

    def __getitem__(self, key: Any) -> Belief:
        # Reading every marginal of a network must not cost more than finding them did.
        if key not in self._tables or self._lead:
            return super().__getitem__(key)
        if key not in self._beliefs:
            cells, axes = self._tables[key]
            self._beliefs[key] = DiscreteBelief((), self.problem.axes, axes, self._probs[cells])
        return self._beliefs[key]

    def _belief(self, refs: Sequence[Ref]) -> Belief:
        variable, *others = refs
        if others or not isinstance(variable, Variable):
            self.require_unedited("A joint belief")
            return self._joints([Question(self._plan.layout, refs)])[0]
        problem, layout, (probs, mean, cov, free) = self.problem, self._plan.layout, self._found
        name, shape = variable.name, (*layout.shape(variable), variable.size)
        dims, axis = (*problem.batch, *variable.over), Axis(name, variable.labels)
        if variable.kind == "discrete":
            values = probs[:, layout.cells_of(name)].reshape(self._lead + shape)
            return DiscreteBelief(dims, problem.axes, [axis], values)
        if variable.kind == "input" and name not in problem.values:
            raise DataError(f"The input {name!r} has no data, and no distribution.")
        if self._plan.forest is None or problem.complete(name):
            return self._certain(variable)
        sites, starts = layout.of(name), self._plan.forest.block_starts
        lead = self._lead if len(cov) > 1 else (1,) * len(self._lead)
        blocks, square = slice(starts[sites.start], starts[sites.stop]), (*lead, *shape, -1)
        cov = cov[:, blocks].reshape(square)
        free = None if free is None else free[:, blocks].reshape(square)
        mean = mean[:, layout.cells_of(name)].reshape(self._lead + shape)
        belief = GaussianBelief(dims, problem.axes, axis, mean, cov, free=free)
        belief.companions = companions(self.flat_names)
        return belief
