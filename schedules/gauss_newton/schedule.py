"""The Gauss-Newton method as a schedule."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.errors import ScheduleError
from factorgraph.options import require_count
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
    iterations: int = 300
    tol: float = 1e-6

    smooths = True

    def __post_init__(self) -> None:
        require_count(self.iterations, "iterations", most=10**6)
        if not isinstance(self.tol, int | float) or not 0 <= self.tol < math.inf:
            raise ScheduleError(f"tol must be a number that is not negative, not {self.tol!r}.")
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

    def sample(self, problem: Problem, n: int | None, seed: Any) -> "dict[str, xr.DataArray]":
        """Draw from Laplace's approximation."""
        return self.infer(problem).sample(n, seed)

    def recurrence(self) -> "Recurrence[Any]":
        """Return the search over a stream's latest steps."""
        from factorgraph.schedules.gauss_newton.horizon import MovingHorizon

        return MovingHorizon(self)

    def __repr__(self) -> str:
        guess = f"guess for {', '.join(map(str, self.guess))}, " if self.guess else ""
        return f"GaussNewton({guess}iterations={self.iterations}, tol={self.tol:g})"


def _private(value: Any) -> Any:
    plain = isinstance(value, list | tuple) and all(isinstance(x, int | float) for x in value)
    return np.array(value, float) if plain else copy.deepcopy(value)
