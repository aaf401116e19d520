"""Variational message passing: coordinate descent on the free energy."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem, partly_missing
from factorgraph.engine.program import Edge
from factorgraph.engine.tree import Tree
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import ScheduleError, warn_unconverged
from factorgraph.messages.conjugate import Conjugate
from factorgraph.messages.conjugate_weights import EstimatedWeights
from factorgraph.options import fixed_seed, generator, require_count
from factorgraph.schedules.base import Binding, Schedule
from factorgraph.schedules.variational import deletion, starts
from factorgraph.schedules.variational.binding import SweepTask
from factorgraph.schedules.variational.expected_factors import SWEEP, is_leaf
from factorgraph.schedules.variational.parameters import parameters_of, responses
from factorgraph.schedules.variational.posterior import VariationalPosterior
from factorgraph.variables import Ref, Variable

if TYPE_CHECKING:
    import xarray as xr

#: The most sweeps that may be asked for.
MOST_ITERATIONS = 10_000_000
#: Sweeps drain a spare component only slowly, so deletions begin at this many times `tol`.
SLOW = 1000
#: A run that has not converged after this many sweeps goes on by quasi-Newton steps.
PLAIN_SWEEPS = 30


@dataclass(frozen=True)
class Variational(Schedule):
    """Beliefs about random parameters and hidden variables, by variational message passing.

    Each random parameter is held independent of everything else. The hidden variables stay joint,
    so a chain stays a chain. Where that would take a growing mixture, as in a switching linear
    system, the discrete and the real ones each get a chain of their own.

    Parameters
    ----------
    iterations
        The most sweeps. Each updates every parameter and then every hidden variable.
    tol
        Stop once a sweep moves the free energy by less than this many nats a data point. Zero
        takes all the sweeps, with no extrapolation and no `ConvergenceWarning`.
    seed
        For the start, which is k-means on the data that each selector's factors read.
    start
        In place of that, by selector: responsibilities (over..., states) or state numbers.
    apart
        Discrete variables to hold independent of all others: mean field between variables.
    delete
        Once the sweeps from a seeded start slow down, try deleting each component in turn, and go
        on from any deletion that lowers the free energy.
    """

    iterations: int = 1000
    tol: float = 1e-8
    seed: Any = 0
    start: Mapping[str | Ref, Any] = field(default_factory=dict, repr=False, hash=False)
    apart: Sequence[str | Ref] = ()
    delete: bool = True

    bayesian = True

    def __post_init__(self) -> None:
        require_count(self.iterations, "iterations", most=MOST_ITERATIONS)
        if not isinstance(self.tol, int | float) or not self.tol >= 0:
            raise ScheduleError(f"tol must be a non-negative number of nats, not {self.tol!r}.")
        if not isinstance(self.start, Mapping):
            raise ScheduleError("start maps selectors to responsibilities, as in {'z': weights}.")
        generator(self.seed)
        apart = [self.apart] if isinstance(self.apart, str | Ref) else self.apart
        object.__setattr__(self, "apart", tuple(apart))

    def bind(self, problem: Problem) -> Binding:
        """Return the sweeps."""
        return VariationalBinding(self, problem)

    def sample(self, problem: Problem, n: int | None, seed: Any) -> "dict[str, xr.DataArray]":
        """Draw the parameters from their priors, or if there are readings from their posteriors."""
        from factorgraph.schedules.variational.sampling import samples

        if any(problem.template.variables[name].kind != "input" for name in problem.values):
            return self.infer(problem).sample(n, seed)
        parameters = parameters_of(problem)
        return samples(problem, parameters, {k: x.example for k, x in parameters.items()}, n, seed)

    def seeded(self) -> "Variational":
        """Return the schedule with a seed that gives the same start each time."""
        seed = fixed_seed(self.seed)
        return self if seed is self.seed else replace(self, seed=seed)


class VariationalBinding(Binding):
    """A schedule's options, with the program that the graph keeps for all schedules like it."""

    def __init__(self, schedule: Variational, problem: Problem) -> None:
        if SWEEP in problem.axes.sizes:
            raise ScheduleError(
                f"Variational counts its passes along {SWEEP!r}. Rename the dimension of that name."
            )
        self.schedule = schedule
        self.start = {_discrete(problem, k).name: v for k, v in schedule.start.items()}
        hidden = [n for n in [*starts.selectors(problem), *self.start] if not problem.complete(n)]
        apart = tuple(_discrete(problem, key).name for key in schedule.apart)
        task = SweepTask(apart, started=tuple(dict.fromkeys(hidden)))
        self.sweeps = task.bind(replace(problem, partial=_partial(problem)))
        self.runner = self.sweeps.runner
        self.exact = self._is_exact(problem)

    def load(self, problem: Problem) -> Workspace:
        """Return a workspace that holds the data, the priors and the start."""
        sweeps, schedule = self.sweeps, self.schedule
        priors = self._priors(problem)
        variables = problem.template.variables
        parameters = {name: each.parameter for name, each in sweeps.learners.items()}
        seeded = [variables[name] for name in sweeps.starts if name not in self.start]
        logs, first = starts.drawn(problem, seeded, parameters, priors, fixed_seed(schedule.seed))
        logs |= {
            name: starts.given(problem, variables[name], x)
            for name, x in self.start.items()
            if name in sweeps.starts
        }
        if self._deletable(problem, priors):
            count, tol = schedule.iterations, SLOW * schedule.tol
        else:
            count, tol = self._plain(schedule.iterations), schedule.tol
        # An exact posterior takes one update, and a second about its mean to regain lost digits.
        count = 2 if self.exact else count
        return sweeps.load(problem, first, count + 1, tol, self._inputs(problem, priors, logs))

    def result(self, problem: Problem, workspace: Workspace) -> VariationalPosterior:
        """Return the posterior, after any deletions and extrapolation."""
        post = VariationalPosterior(problem, self.sweeps, workspace, self.exact)
        priors, schedule = self._priors(problem), self.schedule
        if (names := self._deletable(problem, priors)) and post.settled.any():
            resume = functools.partial(self._resume, problem, priors)
            left = self._plain(max(schedule.iterations - post.sweeps.min(), 1))
            earlier, post = post, resume(deletion.thinned(post, names, resume), left, {})
            post.follow(earlier)
        if schedule.tol and not post.converged:
            post = self._accelerated(post, priors)
        if schedule.tol and not post.converged:
            cure = f"Raise iterations= from {schedule.iterations}, or loosen tol=."
            warn_unconverged("Variational message passing", cure)
        return post

    def _plain(self, count: int) -> int:
        """Return how many of some sweeps to take before any extrapolation."""
        return min(count, PLAIN_SWEEPS) if self.schedule.tol else count

    def _accelerated(
        self, post: VariationalPosterior, priors: Mapping[str, Conjugate]
    ) -> VariationalPosterior:
        """Spend what sweeps are left on quasi-Newton steps, and then on plain ones to finish."""
        from factorgraph.schedules.variational.acceleration import accelerate

        problem, sweeps = post.problem, self.sweeps
        if (left := self.schedule.iterations - post.sweeps[~post.settled].min()) < 1:
            return post
        marginals = sweeps.copied(post.marginals)
        given = self._inputs(problem, priors, {}) | marginals
        workspace = sweeps.load(problem, post.parameters, 1, self.schedule.tol, given)
        energies = accelerate(sweeps, problem, workspace, ~post.settled, left - 1)
        beliefs = {name: workspace[each.kept] for name, each in sweeps.learners.items()}
        later = self._resume(problem, priors, beliefs, left - energies.shape[-1], {}, marginals)
        later.keep_settled(post)
        later.follow(post, energies)
        return later

    def _inputs(
        self, problem: Problem, priors: Mapping[str, Conjugate], logs: Mapping[str, np.ndarray]
    ) -> dict[Edge, Tree]:
        """Return the priors, and the log weights that selectors have in the first sweep."""
        sweeps = self.sweeps
        given: dict[Edge, Tree] = {sweeps.learners[name].prior: priors[name] for name in priors}
        for name, edge in sweeps.starts.items():
            shape = (*problem.axes.shape(edge.dims), *edge.like.shape)
            given[edge] = np.broadcast_to(logs.get(name, 0.0), shape)
        return given

    def _priors(self, problem: Problem) -> dict[str, Conjugate]:
        return {name: each.parameter.prior(problem) for name, each in self.sweeps.learners.items()}

    def _deletable(self, problem: Problem, priors: Mapping[str, Conjugate]) -> list[str]:
        """Return the selectors whose states to try deleting."""
        if not self.schedule.delete or len(self.sweeps.blocks.passes) > 1:
            return []
        seeded = [name for name in self.sweeps.starts if name not in self.start]
        return [name for name in seeded if deletion.deletable(problem, name, priors)]

    def _resume(
        self,
        problem: Problem,
        priors: Mapping[str, Conjugate],
        beliefs: Mapping[str, Conjugate],
        count: int,
        logs: Mapping[str, np.ndarray],
        marginals: Mapping[Edge, Tree] | None = None,
    ) -> VariationalPosterior:
        sweeps, given = self.sweeps, {**self._inputs(problem, priors, logs), **(marginals or {})}
        workspace = sweeps.load(problem, beliefs, count + 1, self.schedule.tol, given)
        self.runner.run(workspace, problem.compiled)
        return VariationalPosterior(problem, sweeps, workspace)

    def _is_exact(self, problem: Problem) -> bool:
        """Tell whether the parameters' readers see only data, so that one update is exact."""
        parameters = [each.parameter for each in self.sweeps.learners.values()]
        read = [r.variable for each in parameters for f in each.readers for r in f.refs]
        return (
            all(v.kind == "random" or problem.complete(v.name) for v in read)
            and not any(isinstance(each.example, EstimatedWeights) for each in parameters)
            and [block.exact for block in self.sweeps.blocks.passes] == [True]
        )


def _partial(problem: Problem) -> frozenset[str]:
    """Return the leaves whose partial readings are conjugate, as they are under Gamma noise.

    The gaps in any other are hidden variables, which the sweeps fill in.
    """
    template, gappy = problem.template, (n for n in problem.values if not problem.complete(n))
    names = [n for n in gappy if is_leaf(template, n) and partly_missing(problem.values[n])]
    for parameter in parameters_of(problem).values() if names else ():
        if parameter.correlated:
            names = [n for n in names if all(n not in responses(f) for f in parameter.readers)]
    return frozenset(names)


def _discrete(problem: Problem, key: str | Ref) -> Variable:
    variable = problem.template.variable(key)
    if variable.kind != "discrete":
        raise ScheduleError(
            f"start and apart take discrete variables; {variable.name!r} is not one."
        )
    return variable
