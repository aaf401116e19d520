"""The call that fits a graph's parameters."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from factorgraph.errors import GraphError, warn_unconverged
from factorgraph.graph import Graph
from factorgraph.options import generator, require_count, require_size
from factorgraph.schedules.base import Schedule
from factorgraph.schedules.fitting.ascent import Ascent, Outcome
from factorgraph.schedules.fitting.chunked import source_of
from factorgraph.schedules.fitting.likelihood import Constraints, Likelihood, Point
from factorgraph.schedules.fitting.restarts import collapsed, degenerate, floored, perturbed
from factorgraph.schedules.fitting.result import Fit
from factorgraph.schedules.fitting.sources import Source
from factorgraph.schedules.fitting.uncertainty import Uncertainty

#: With no restarts asked for, a degenerate result gets some until so many have not collapsed.
RESCUES, MOST_RESCUES = 6, 16
#: A restart must gain this many nats to displace an earlier result.
MARGIN = 1e-4
#: By default the progress bar appears after this long, and only on a terminal.
QUIET_SECONDS = 1.0


def fit(
    graph: Graph,
    data: Any,
    schedule: Schedule | None = None,
    *,
    free: Any = None,
    fixed: Any = None,
    diagonal: Any = None,
    floor: Mapping[str, Any] | None = None,
    ridge: Mapping[str, Any] | None = None,
    pseudocounts: Any = None,
    restarts: int | None = None,
    seed: Any = 0,
    iterations: int = 2000,
    tol: float = 1e-8,
    accelerate: bool = True,
    progress: bool | None = None,
    sizes: Mapping[str, int] | None = None,
    parameters: Mapping[str, Any] | None = None,
    compiled: bool | None = None,
) -> Fit:
    """Return the values of a graph's parameters that make the data most probable.

    The method is a few steps of expectation maximisation, and then a quasi-Newton search on the
    exact gradient, within the parameters' bounds. The graph is left as it was.

    Parameters
    ----------
    graph
        A graph with `Parameter` objects in place of the arrays to learn.
    data
        As for `infer`, or a list of such mappings: sequences of any lengths. All sequences, and all
        members of a batch, share the parameters.
    schedule
        As for `infer`. Under one that gives only a `log_evidence`, such as a `Written` one, the fit
        differences that, at two passes over the data for each entry.
    free
        Constant arrays to learn too, as in a network from a file: ``"all"``, or some variables'
        names. Each becomes a parameter that is named after its variable.
    fixed
        Names of parameters to leave as they are, or a mask by name, true where an entry is fixed.
    diagonal
        Names of square matrices to keep diagonal.
    floor
        The least variance, by name. By default only a true collapse is held; see `Fit.held`.
    ridge
        By name, the precision of a zero-mean Gaussian prior on a matrix or an offset.
    pseudocounts
        Cases to add to the count of each probability that is free to move: one number, or some by
        name. The fit is then the mode under a Dirichlet prior.
    restarts
        How many random starts to try besides the graph's own. By default a few are tried only if
        two states end up alike, or one is left without data or effect, or collapses onto a few
        points. A fit with such a collapse never beats one without.
    seed
        For the restarts: anything that `numpy.random.default_rng` takes.
    iterations, tol
        Each start ends after this many steps, or once it expects to gain under `tol` nats more.
        Running out of steps raises a `ConvergenceWarning`, unless `tol` is zero.
    accelerate
        False takes plain EM steps only.
    progress
        Whether to show a progress bar. By default a terminal gets one if the fit takes a while.
    sizes, parameters, compiled
        As for `infer`; `parameters` gives other starting values.

    Returns
    -------
    Fit
    """
    search = Search(restarts, seed, iterations, tol, accelerate, progress)
    if free is not None:
        from factorgraph.learning.freeing import freed

        graph = freed(graph, free)
    source = source_of(graph, data, schedule, sizes, parameters, compiled)
    return search.run(source, Constraints(fixed, diagonal, floor, ridge, pseudocounts))


@dataclass(frozen=True)
class Search:
    """How hard to look for the maximum; see `fit`."""

    restarts: int | None
    seed: Any
    iterations: int
    tol: float
    accelerate: bool
    progress: bool | None

    def __post_init__(self) -> None:
        require_count(self.restarts or 0, "restarts", 0)
        require_count(self.iterations, "iterations", 0)
        if self.tol != math.inf:
            require_size(self.tol, "tol")
        if not (type(self.seed) is int and self.seed >= 0):  # making a generator takes a while
            generator(self.seed)

    def run(self, source: Source, constraints: Constraints) -> Fit:
        """Return the best fit to some data."""
        template = source.problem.template
        if not template.parameters:
            raise GraphError(
                "The graph has nothing to fit. Write fg.Parameter(name, initial) in place of each "
                "array to learn."
            )
        likelihood = Likelihood(source, constraints)
        with contextlib.closing(_ProgressBar(self.progress)) as progress:
            outcomes = self._outcomes(likelihood, progress)
        best, vector = outcomes[0], likelihood.vector
        reached = [
            each.point.log_evidence if each.evaluated else likelihood.log_evidence(each.theta)
            for each in (outcomes if len(outcomes) > 1 else ())
        ]
        if reached:
            ranks = [
                (
                    not collapsed(likelihood, each),
                    value - MARGIN * (i > 0) + likelihood.log_prior(each.theta),
                )
                for i, (each, value) in enumerate(zip(outcomes, reached, strict=True))
            ]
            best = outcomes[ranks.index(max(ranks))]
        self._warn(best)
        lazily = functools.partial(likelihood.log_evidence, best.theta)
        statistics = best.point.statistics
        return Fit(
            template,
            vector.values(best.theta),
            best.point.log_evidence if best.evaluated else lazily,
            converged=best.converged and statistics.converged,
            exact=statistics.exact,
            earlier=best.history,
            starts=reached,
            held=[vector.name(i) for i in np.flatnonzero(floored(likelihood, best)).tolist()],
            uncertainty=Uncertainty(likelihood, best),
        )

    def _warn(self, best: Outcome) -> None:
        steps = len(best.history)
        if not best.point.statistics.converged:
            cure = "Give the schedule more iterations, or some damping."
            warn_unconverged("The inference behind the fit's last step", cure)
        elif not best.converged and self.iterations and self.tol:
            if steps >= self.iterations:
                cure = (
                    f"Raise iterations= from {self.iterations}, or go on from fit.graph. With "
                    "tol=0 it takes just that many steps, and does not warn."
                )
            elif best.point.statistics.exact:
                cure = f"After {steps} steps it found none that gains. Try other starting values."
            else:
                cure = (
                    f"It stalled after {steps} steps, since the approximate beliefs no longer lead "
                    "uphill, and returns the best values that it met. Try a more accurate schedule."
                )
            warn_unconverged("The fit", cure)

    def _outcomes(self, likelihood: Likelihood, progress: "_ProgressBar") -> list[Outcome]:
        def climb(start: Point) -> Outcome:
            progress.start += 1
            return Ascent(likelihood, start, self.tol, self.accelerate).run(
                self.iterations, progress
            )

        found, starts = [climb(likelihood.first)], perturbed(likelihood, self.seed)
        if self.restarts is not None:
            return found + [climb(x) for x in itertools.islice(starts, self.restarts) if x]
        ended = found[0].converged or len(found[0].history) < self.iterations
        if ended and (collapsed(likelihood, found[0]) or degenerate(likelihood, found[0])):
            sound = 0
            for start in filter(None, itertools.islice(starts, MOST_RESCUES)):
                found.append(climb(start))
                if (sound := sound + (not collapsed(likelihood, found[-1]))) == RESCUES:
                    break
        return found


class _ProgressBar:
    """Reports each step on a bar, which by default opens only once the fit has taken a while."""

    def __init__(self, shown: bool | None) -> None:
        self.start, self._steps, self._shown = 0, 0, shown
        self._bar: Any = None
        self._due = math.inf if shown is False else time.monotonic() + QUIET_SECONDS * (not shown)

    def __call__(self, log_evidence: float) -> None:
        self._steps += 1
        if time.monotonic() < self._due:
            return
        if self._bar is None:
            from tqdm import tqdm

            options: dict[str, Any] = {"leave": bool(self._shown), "initial": self._steps - 1}
            self._bar = tqdm(desc="fit", unit=" steps", disable=self._shown and False, **options)
        self._bar.set_postfix_str(f"start {self.start}, log evidence {log_evidence:.4f}", False)
        self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
