"""Particle filtering and smoothing as a schedule."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.errors import ScheduleError
from factorgraph.options import fixed_seed, require_count
from factorgraph.schedules.base import QueryName, Schedule
from factorgraph.schedules.particles.binding import About, ParticleBinding
from factorgraph.schedules.particles.smoother import BackwardSimulation, ParticleDraws
from factorgraph.variables import Ref

if TYPE_CHECKING:
    import xarray as xr

    from factorgraph.schedules.recurrence.base import Recurrence


@dataclass(frozen=True)
class Particles(Schedule):
    """Beliefs from `n` weighted samples: about each step given the data up to it, or given all.

    A particle draws only the modes, and whatever a factor that is not linear reads. The other
    reals stay Gaussian given those, and linear readings steer the draws. Any factor with a
    `log_density` may weigh the particles, and any with a `draw` may move them.

    Parameters
    ----------
    n
        The number of particles.
    seed
        An integer, or None for different draws on each call. Each member of a batch has draws of
        its own, which follow from the seed and its position.
    smooth
        Whether to go back, and draw `n` whole paths given all the data. The reals that a particle
        does not draw are smoothed exactly along each path. The work stays linear in `n`.
    """

    n: int = 1000
    seed: int | None = 0
    smooth: bool = False

    stochastic = True

    def __post_init__(self) -> None:
        require_count(self.n, "n")
        if self.seed is not None:
            require_count(self.seed, "seed", 0, 2**1024)
        if not isinstance(self.smooth, bool | np.bool_):
            raise ScheduleError(f"smooth must be True or False, not {self.smooth!r}.")

    @property
    def smooths(self) -> bool:  # type: ignore[override]
        """Whether each belief is given all the data."""
        return bool(self.smooth)

    def answers(self, query: QueryName) -> bool:
        """As for any schedule, but a filter has no draws."""
        return super().answers(query) and (self.smooths or query != "samples")

    def bind(self, problem: Problem, about: About = None) -> "ParticleBinding":
        """Return the pass, to find the joint beliefs `about` some references.

        By default those are the variables without data.
        """
        kind = BackwardSimulation if self.smooth else ParticleBinding
        return kind.of(problem, int(self.n), about, self.seed)

    def bind_joint(self, problem: Problem, refs: Sequence[Ref]) -> "ParticleBinding":
        """Return the pass that finds one joint belief."""
        return self.bind(problem, [refs])

    def sample(self, problem: Problem, n: int | None, seed: Any) -> "dict[str, xr.DataArray]":
        """Draw whole paths by backward simulation, if it smooths."""
        if not self.smooth:
            return super().sample(problem, n, seed)
        return ParticleDraws.drawn(problem, int(self.n), self.seed, n, seed)

    def seeded(self) -> "Particles":
        """Return the schedule with a seed that gives the same draws each time."""
        return replace(self, seed=fixed_seed(None)) if self.seed is None else self

    def recurrence(self) -> "Recurrence[Any]":
        """Return the filter that takes one step at a time."""
        from factorgraph.schedules.particles.recurrence import ParticleRecurrence

        return ParticleRecurrence(int(self.n), self.seed)
