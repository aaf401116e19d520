"""The Gauss-Newton method as a schedule."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import ScheduleError
from factorgraph.options import require_count, require_size
from factorgraph.results.explanation import Explanation
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.base import Binding, Schedule
from factorgraph.schedules.gauss_newton.binding import ModeSearch
from factorgraph.variables import Ref, Variable

if TYPE_CHECKING:
    import xarray as xr

    from factorgraph.schedules.recurrence.base import Recurrence


@dataclass(frozen=True, eq=False, repr=False)
class GaussNewton(Schedule):
    """The mode of a graph of Gaussian, nonlinear and robust factors, with Laplace covariances.

    Each iteration linearises every factor, and solves the whole graph on a junction tree. A step
    that does not help is shortened, and later ones are damped. Over time this is the iterated
    smoother, and in a stream with a lag it is moving-horizon estimation.

    Parameters
    ----------
    guess
        Where to start, for any real variables, by name and laid out as data are. One vector serves
        all of a variable's members. Whatever is left out or NaN comes from a smoother, or follows
        from the factors, outward from the priors.
    iterations
        The most points to try.
    tol
        The search ends at a step shorter than this many standard deviations. With zero it runs
        until only round-off is left or `iterations` are spent, and does not warn.
    """

    guess: Mapping[str, Any] | None = None
    iterations: int = 500
    tol: float = 1e-6

    smooths = True

    def __post_init__(self) -> None:
        require_count(self.iterations, "iterations", most=10**6)
        require_size(self.tol, "tol")
        if not isinstance(self.guess, Mapping | None):
            raise ScheduleError(
                "guess= maps variable names to values, as in {'pose': start}, and cannot be a "
                f"{type(self.guess).__name__}."
            )
        guess = {
            key.name if isinstance(key, Variable) else key: _private(value)
            for key, value in (self.guess or {}).items()
            if value is not None
        }
        object.__setattr__(self, "guess", guess or None)

    def bind(self, problem: Problem) -> Binding[Posterior]:
        """Return the search, and the passes that find every belief at its end."""
        return ModeSearch.of(problem, self.guess or {}, int(self.iterations), self.tol)

    def bind_joint(self, problem: Problem, refs: Sequence[Ref]) -> Binding[Posterior]:
        """Return the same search: its posterior plans a tree for each joint belief."""
        return self.bind(problem)

    def bind_best(self, problem: Problem) -> Binding[Explanation]:
        """Return the search for the most probable values, where all the unknowns are real."""
        search = ModeSearch.of(problem, self.guess or {}, int(self.iterations), self.tol)
        return super().bind_best(problem) if search.plan.hidden else _ModeAlone(search)

    def sample(self, problem: Problem, n: int | None, seed: Any) -> "dict[str, xr.DataArray]":
        """Draw from Laplace's approximation."""
        return self.infer(problem).sample(n, seed)

    def recurrence(self) -> "Recurrence[Any]":
        """Return the search over a stream's latest steps."""
        from factorgraph.schedules.gauss_newton.horizon import MovingHorizon

        return MovingHorizon(self)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _equal(vars(self), vars(other))

    def __hash__(self) -> int:
        return hash((self.iterations, self.tol, frozenset(self.guess or ())))

    def __repr__(self) -> str:
        guess = f"guess for {', '.join(map(str, self.guess))}, " if self.guess else ""
        return f"GaussNewton({guess}iterations={self.iterations}, tol={self.tol:g})"


class _ModeAlone(Binding[Explanation]):
    def __init__(self, search: ModeSearch) -> None:
        self._search, self.runner = search, search.runner

    def load(self, problem: Problem) -> Workspace:
        return self._search.load(problem)

    def result(self, problem: Problem, workspace: Workspace) -> Explanation:
        found = self._search.result(problem, workspace)
        weight = np.asarray(found.log_evidence)
        infer = functools.partial(_found_already, found)
        return Explanation(problem, {}, weight, found.exact, infer, found.converged)


def _found_already(posterior: Posterior, problem: Problem) -> Posterior:
    return posterior


def _equal(one: Any, other: Any) -> bool:
    if hasattr(one, "equals") or hasattr(other, "equals"):
        return type(one) is type(other) and bool(one.equals(other))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_equal(one[k], other[k]) for k in one)
    a, b = np.asarray(one), np.asarray(other)
    return np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f")


def _private(value: Any) -> Any:
    plain = isinstance(value, list | tuple) and all(isinstance(x, int | float) for x in value)
    return np.array(value, float) if plain else copy.deepcopy(value)
