"""The call that fits a graph's parameters."""

import contextlib
import functools
import math
import time
from collections.abc import Mapping
from typing import Any

from factorgraph.errors import GraphError, warn_unconverged
from factorgraph.graph import Graph
from factorgraph.options import generator, require_count, require_size
from factorgraph.schedules.base import Schedule
from factorgraph.schedules.fitting.ascent import Ascent, Outcome
from factorgraph.schedules.fitting.chunked import source_of
from factorgraph.schedules.fitting.likelihood import Constraints, Likelihood, Point
from factorgraph.schedules.fitting.restarts import best_start, floored
from factorgraph.schedules.fitting.result import Fit
from factorgraph.schedules.fitting.uncertainty import Uncertainty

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
    require_count(restarts or 0, "restarts", 0)
    require_count(iterations, "iterations", 0)
    if tol != math.inf:
        require_size(tol, "tol")
    if not (type(seed) is int and seed >= 0):  # making a generator only to check it takes a while
        generator(seed)
    if free is not None:
        from factorgraph.learning.freeing import freed

        graph = freed(graph, free)
    source = source_of(graph, data, schedule, sizes, parameters, compiled)
    if not source.problem.template.parameters:
        raise GraphError(
            "The graph has nothing to fit. Write fg.Parameter(name, initial) in place of each "
            "array to learn."
        )
    likelihood = Likelihood(source, Constraints(fixed, diagonal, floor, ridge, pseudocounts))
    with contextlib.closing(_ProgressBar(progress)) as bar:

        def climb(start: Point) -> Outcome:
            bar.start += 1
            return Ascent(likelihood, start, tol, accelerate).run(iterations, bar)

        best, reached = best_start(likelihood, climb, restarts, seed, iterations)
    _warn(best, iterations, tol)
    vector, statistics = likelihood.vector, best.point.statistics
    lazily = functools.partial(likelihood.log_evidence, best.theta)
    return Fit(
        likelihood.template,
        vector.values(best.theta),
        best.point.log_evidence if best.evaluated else lazily,
        converged=best.converged and statistics.converged,
        exact=statistics.exact,
        earlier=best.history,
        starts=reached,
        held=[vector.name(i) for i in floored(likelihood, best).nonzero()[0].tolist()],
        uncertainty=Uncertainty(likelihood, best),
    )


def _warn(best: Outcome, iterations: int, tol: float) -> None:
    steps = len(best.history)
    if not best.point.statistics.converged:
        cure = "Give the schedule more iterations, or some damping."
        warn_unconverged("The inference behind the fit's last step", cure)
    elif not best.converged and iterations and tol:
        if steps >= iterations:
            cure = (
                f"Raise iterations= from {iterations}, or go on from fit.graph. With tol=0 it "
                "takes just that many steps, and does not warn."
            )
        elif best.point.statistics.exact:
            cure = f"After {steps} steps it found none that gains. Try other starting values."
        else:
            cure = (
                f"It stalled after {steps} steps, since the approximate beliefs no longer lead "
                "uphill, and returns the best values that it met. Try a more accurate schedule."
            )
        warn_unconverged("The fit", cure)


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
