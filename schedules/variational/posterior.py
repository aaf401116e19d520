"""The result of variational message passing."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import DataError, GraphError, inner_iterations, warn_unconverged
from factorgraph.messages.conjugate import Conjugate
from factorgraph.results.beliefs import Axis, labelled
from factorgraph.results.forecast import forecast
from factorgraph.results.posterior import PerProblem, Posterior
from factorgraph.schedules.variational.binding import Sweeps
from factorgraph.schedules.variational.expected_factors import SWEEP
from factorgraph.variables import Ref, is_random

if TYPE_CHECKING:
    import xarray as xr

#: The most sweeps, and their tolerance, with which `predict` brings several blocks to agree.
PREDICTION_SWEEPS, PREDICTION_TOL = 200, 1e-8


class VariationalPosterior(Posterior):
    """Beliefs about the random parameters, and about the other variables under those.

    The latter are found on first access, by one more pass. `log_evidence` is the lower bound.

    Attributes
    ----------
    parameters
        The plain message about each parameter.
    history, final
        The free energy by (batch, sweep), the start's included, and at the end.
    settled
        Whether each member of the batch has converged.
    marginals
        What the blocks last told each other, by the name of its edge.
    """

    def __init__(
        self, problem: Problem, sweeps: Sweeps, workspace: Workspace, exact: bool = False
    ) -> None:
        self.history, self.final = sweeps.checked(problem, workspace)
        single = not sweeps.task.learn and len(sweeps.blocks.passes) == 1
        self.settled: np.ndarray = workspace[sweeps.settled]
        super().__init__(problem, exact, exact or single or bool(self.settled.all()))
        self._task = sweeps.task
        self._random = {name: each.parameter for name, each in sweeps.learners.items()}
        self._partial = frozenset[str]().union(*(each.partial for each in self._random.values()))
        self.parameters: dict[str, Conjugate] = {
            name: workspace[learner.kept] for name, learner in sweeps.learners.items()
        }
        self.marginals = {edge.name: workspace[edge] for edge in sweeps.blocks.marginals.values()}

    @property
    def log_evidence(self) -> PerProblem:
        """Minus the last free energy: a lower bound on the log evidence, and that where `exact`."""
        return self._over_batch(-self.final, "log_evidence")

    @property
    def free_energy(self) -> "xr.DataArray":
        """The free energy after each sweep, (batch, sweep); NaN once a batch member has stopped."""
        first = int(self._task.learn)
        sweeps = Axis(SWEEP, range(first, self.history.shape[-1]))
        problem = self.problem
        return labelled(
            self.history[..., first:], problem.batch, problem.axes, [sweeps], "free_energy"
        )

    @property
    def sweeps(self) -> np.ndarray:
        """How many sweeps each member of the batch has taken."""
        return np.asarray((~np.isnan(self.history)).sum(-1) - 1)

    def follow(self, earlier: "VariationalPosterior", *between: np.ndarray) -> None:
        """Put the history of the runs that this one went on from before its own."""
        every = np.concatenate([earlier.history, *between, self.history[..., 1:]], -1)
        packed = np.take_along_axis(every, np.argsort(np.isnan(every), -1, stable=True), -1)
        self.history = packed[..., : (~np.isnan(every)).sum(-1).max()]

    def keep_settled(self, earlier: "VariationalPosterior") -> None:
        """Take back the results of the members that an earlier run had finished."""
        self.history = np.where(earlier.settled[..., None], np.nan, self.history)
        for name in ("parameters", "marginals", "final", "settled"):
            setattr(
                self, name, tree.where(earlier.settled, getattr(earlier, name), getattr(self, name))
            )
        self.converged = bool(self.settled.all())

    def predict(self, data: Any = None, *, sizes: Mapping[str, int] | None = None) -> Posterior:
        """Return the posterior for new data, under the parameters' Student-t predictives.

        Its `log_evidence` is the log predictive density, with each reading taken on its own. A real
        variable with gaps gets the Gaussian that has the Student-t's moments.
        """
        old = self.problem
        plates = {dim: n for each in self._random.values() for dim, n in each.plates.items()}
        sizes, order = plates | dict(sizes or {}), old.axes.orders([*plates, *old.batch])
        problem = Problem.read(old.template, data, sizes, old.parameters, order, old.compiled)
        for dim in old.batch:
            if problem.batch != old.batch or problem.axes.sizes[dim] != old.axes.sizes[dim]:
                raise DataError(
                    f"The parameters were learned for each {dim!r}, so give new data with the "
                    f"batch dimensions {old.batch}, of the same lengths."
                )
        return self._predicted(problem)

    def forecast(
        self, steps: int, data: Any = None, parameters: Mapping[str, Any] | None = None
    ) -> Posterior:
        """Return the beliefs about the next steps, as `predict` finds them; `data` cover those."""
        with inner_iterations():
            past = self._predicted(self.problem)
        return forecast(past, self._predicted, steps, data, parameters)

    def sample(self, n: int | None = None, seed: Any = None) -> "dict[str, xr.DataArray]":
        """Draw the parameters, and all that the data leave unknown given each draw of those."""
        from factorgraph.schedules.variational.sampling import samples

        self.require_unedited("Sampling")
        return samples(self.problem, self._random, self.parameters, n, seed)

    def _predicted(self, problem: Problem) -> Posterior:
        task = replace(self._task, learn=False, started=(), evidence="predictive")
        sweeps = task.bind(replace(problem, partial=self._partial))
        count = PREDICTION_SWEEPS if len(sweeps.blocks.passes) > 1 else 1
        workspace = sweeps.load(problem, self.parameters, count, PREDICTION_TOL, {})
        sweeps.runner.run(workspace, problem.compiled)
        found = VariationalPosterior(problem, sweeps, workspace)
        if not found.converged:
            cure = (
                f"Its hidden variables still disagree after {count} sweeps. Predict less at once."
            )
            warn_unconverged("The prediction", cure)
        return found

    def _belief(self, refs: Sequence[Ref]) -> Any:
        problem = self.problem
        if any(map(is_random, refs)):
            if len(refs) > 1 or refs[0] is not refs[0].variable:
                raise GraphError(
                    f"There is no joint belief about {list(refs)}. Read a random parameter whole "
                    "and on its own, as post[name]."
                )
            name = refs[0].variable.name
            return self._random[name].belief(self.parameters[name], problem.batch, problem.axes)
        task = replace(self._task, learn=False, started=())
        sweeps = task.bind(replace(problem, partial=self._partial), refs)
        workspace = sweeps.load(problem, self.parameters, 1, 0.0, sweeps.copied(self.marginals))
        sweeps.runner.run(workspace, problem.compiled)
        assert sweeps.blocks.answer is not None
        return sweeps.blocks.answer.belief(problem, workspace)
