"""The calls that run a schedule on a graph."""

import copy
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from factorgraph.data.problem import Problem
from factorgraph.graph import Graph
from factorgraph.results.explanation import Explanation
from factorgraph.results.posterior import Posterior
from factorgraph.schedules import routing
from factorgraph.schedules.base import Binding, Schedule
from factorgraph.schedules.distributed.chunks import Chunks, chunked

if TYPE_CHECKING:
    import xarray as xr


def infer(
    graph: Graph,
    data: Any = None,
    schedule: Schedule | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
    parameters: Mapping[str, Any] | None = None,
    compiled: bool | None = None,
) -> Posterior:
    """Return the posterior of every variable.

    Parameters
    ----------
    graph
        The graph.
    data
        Arrays, lists, pandas or xarray objects by variable name, with axes as the variable's `over`
        and then its components. NaN or None is missing. Discrete data are state names. Extra named
        dimensions in a DataArray are a batch of independent problems.
    schedule
        By default `ForwardBackward` for a graph over time, and `Exact` for any other, unless
        a factor such as `Probit` or `Nonlinear` needs `ExpectationPropagation`.
    sizes
        The length of time or of a plate, where no data give it.
    parameters
        Other values for named `Parameter` objects, for this call.
    compiled
        True or False forces an executor, also for whatever is asked of the result later. By
        default a run is compiled once that repays itself.

    Returns
    -------
    Posterior
        For a batch in Dask arrays, one whose arrays are chunked and not yet computed.
    """
    if chunked(graph, data):
        from factorgraph.schedules.distributed.posterior import ChunkedPosterior

        options = schedule, copy.copy(sizes), copy.deepcopy(parameters), compiled
        lazy = ChunkedPosterior(Chunks(graph, data, *options))
        lazy.differentiate = functools.partial(_gradient, chunks=(copy.copy(data), *options))
        return lazy
    problem = Problem.read(graph, data, sizes, parameters, compiled=compiled)
    found = routing.posterior(problem, schedule)
    found.differentiate = _gradient
    return found


def _gradient(posterior: Posterior, chunks: tuple[Any, ...] = ()) -> Mapping[str, Any]:
    from factorgraph.schedules.fitting.gradient import chunked_gradient, gradient

    return chunked_gradient(posterior, *chunks) if chunks else gradient(posterior)


def bind(
    graph: Graph,
    data: Any = None,
    schedule: Schedule | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> Binding[Posterior]:
    """Return what `infer` would run, without running it. It prints as a numbered table."""
    problem = Problem.read(graph, data, sizes, parameters)
    return routing.for_marginals(problem, schedule).bind(problem)


def most_probable(
    graph: Graph,
    data: Any = None,
    schedule: Schedule | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
    parameters: Mapping[str, Any] | None = None,
    compiled: bool | None = None,
) -> Explanation:
    """Return the jointly most probable states of the discrete variables; arguments as for `infer`.

    Real variables are integrated out, and come back as their means given those states. On a
    switching chain with too many paths to try, each mode keeps its best few histories; see `exact`.
    """
    problem = Problem.read(graph, data, sizes, parameters, compiled=compiled)
    problem.template.require_fixed_parameters("fg.most_probable")
    return routing.for_best(problem, schedule).most_probable(problem, compiled)


def sample(
    graph: Graph,
    data: Any = None,
    n: int | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
    parameters: Mapping[str, Any] | None = None,
    seed: Any = None,
    compiled: bool | None = None,
) -> "dict[str, xr.DataArray]":
    """Draw every variable that the data leave unknown.

    With `n`, the draws lie along a new dimension ``sample``. `seed` is anything that
    `numpy.random.default_rng` takes, and the other arguments are as for `infer`. Given readings of
    a switching chain with too many paths to try, the draws rest on a filter that merges histories.
    Random parameters are drawn too, from their priors if the data hold nothing but inputs.
    """
    problem = Problem.read(graph, data, sizes, parameters, compiled=compiled)
    if problem.template.random:
        return routing.for_marginals(problem).sample(problem, n, seed)
    return routing.samples(problem, n, seed)
