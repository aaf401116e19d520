"""The schedules that run along time."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_args

from factorgraph.data.problem import Problem
from factorgraph.errors import UnknownNameError
from factorgraph.results.explanation import Explanation
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.base import Binding, Schedule
from factorgraph.schedules.chain import paths, sampling
from factorgraph.schedules.chain.beliefs import Pass
from factorgraph.schedules.chain.sends.backward import Smoother
from factorgraph.schedules.collapse import Collapse, policy
from factorgraph.variables import Ref

if TYPE_CHECKING:
    import xarray as xr

    from factorgraph.learning.statistics import Statistics
    from factorgraph.schedules.recurrence.base import Recurrence

SMOOTHERS = get_args(Smoother)


@functools.lru_cache(64)
def _pass(collapse: Collapse | str, smoother: Smoother | None) -> Pass:
    """Return the same object each time, which is quicker to find among the keys of bindings."""
    return Pass(policy(collapse), smoother)


@dataclass(frozen=True)
class Filter(Schedule):
    """Beliefs about each step given the data up to it. Exact unless a mixture must collapse.

    Parameters
    ----------
    collapse
        How a switching chain's mixture is kept small: ``"gpb2"``, ``"imm"``, ``"gpb1"``, ``"all"``,
        or a policy: `KeepLast`, `Prune`, `Merge` or `KeepAll`.
    """

    collapse: Collapse | str = "gpb2"

    shares_bindings = True

    def __post_init__(self) -> None:
        policy(self.collapse)

    def bind(self, problem: Problem) -> Binding[Posterior]:
        """Return the forward pass."""
        return _pass(self.collapse, None).bind(problem)

    def bind_joint(self, problem: Problem, refs: Sequence[Ref]) -> Binding[Posterior]:
        """Return the forward pass that finds one joint belief."""
        return _pass(self.collapse, None).bind(problem, [refs])

    def bind_statistics(self, problem: Problem) -> "Binding[Statistics]":
        """Return the statistics of `ForwardBackward`, whose evidence is this filter's."""
        return ForwardBackward(self.collapse).bind_statistics(problem)

    def recurrence(self) -> "Recurrence[Any]":
        """Return the online filter; with a lag, as `ForwardBackward` does."""
        return ForwardBackward(self.collapse).recurrence()


@dataclass(frozen=True)
class ForwardBackward(Schedule):
    """Beliefs about each step given all the data. Exact unless a mixture must collapse.

    Parameters
    ----------
    collapse
        As for `Filter`.
    smoother
        How the backward pass undoes a collapse. ``"ep"`` applies the later data's likelihood to
        each component. ``"ec"``, expectation correction (Barber 2006), and ``"kim"`` (Kim 1994)
        impose the smoothed belief on each: they are somewhat quicker, and outliers mislead them.
    """

    collapse: Collapse | str = "gpb2"
    smoother: Smoother = "ep"

    smooths = shares_bindings = True

    def __post_init__(self) -> None:
        policy(self.collapse)
        if self.smoother not in SMOOTHERS:
            raise UnknownNameError("smoother", self.smoother, SMOOTHERS)

    def bind(self, problem: Problem) -> Binding[Posterior]:
        """Return the forward and backward passes."""
        return _pass(self.collapse, self.smoother).bind(problem)

    def bind_joint(self, problem: Problem, refs: Sequence[Ref]) -> Binding[Posterior]:
        """Return the passes that find one joint belief."""
        return _pass(self.collapse, self.smoother).bind(problem, [refs])

    def bind_best(self, problem: Problem) -> Binding[Explanation]:
        """Return the Viterbi passes, in which each collapse keeps its best component."""
        return paths.bind(problem, policy(self.collapse))

    def sample(self, problem: Problem, n: int | None, seed: Any) -> "dict[str, xr.DataArray]":
        """Draw parents first where that gives true samples, and otherwise from the posterior."""
        return sampling.samples(problem, policy(self.collapse), n, seed)

    def bind_statistics(self, problem: Problem) -> "Binding[Statistics]":
        """Return the passes that sum statistics on the way back."""
        from factorgraph.schedules.chain import statistics

        return statistics.bind(problem, policy(self.collapse), self.smoother)

    def recurrence(self) -> "Recurrence[Any]":
        """Return the online fixed-lag smoother."""
        from factorgraph.schedules.chain.recurrence import ChainRecurrence

        return ChainRecurrence(policy(self.collapse), self.smoother)
