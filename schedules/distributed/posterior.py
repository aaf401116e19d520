"""The posterior of a chunked batch: every array in it is a Dask array, computed when asked for."""

import copy
import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from factorgraph.errors import FactorGraphError, GraphError, inner_iterations
from factorgraph.graph import Graph
from factorgraph.indexes.axes import Axes
from factorgraph.results.beliefs import Axis, Belief, labelled
from factorgraph.results.posterior import Posterior, joint_axes
from factorgraph.schedules import routing
from factorgraph.schedules.distributed.chunks import Chunks, Job
from factorgraph.variables import TIME, Ref

if TYPE_CHECKING:
    import xarray as xr


class BeliefRequest(NamedTuple):
    """A belief that is wanted, in a form that can travel apart from its graph.

    With `given`, the last reference is the subject and the others are the modes. With `ahead` it
    is a prediction that is wanted; with both, the residuals.
    """

    refs: tuple[tuple[Any, ...], ...]
    given: bool = False
    ahead: bool = False

    @classmethod
    def about(cls, refs: Sequence[Ref], given: bool = False) -> "BeliefRequest":
        """Return the request for the joint belief about some references."""
        return cls(tuple((r.variable.name, r.delay, r.step, *r.picks.items()) for r in refs), given)

    def put(self, graph: Graph, posterior: Posterior) -> Any:
        """Return a chunk's answer."""
        refs = [
            Ref(graph[name], delay, step, dict(picks))
            if delay or picks or step is not None
            else graph[name]
            for name, delay, step, *picks in self.refs
        ]
        if self.ahead:
            return posterior.residuals(refs[0]) if self.given else posterior.predictions(refs[0])
        if self.given:
            return posterior.given(*refs[:-1])[refs[-1]]
        return posterior[refs[0]] if len(refs) == 1 else posterior.joint(*refs)


@dataclass
class Solved:
    """What one chunk's run found: beliefs by `BeliefRequest`, and the posterior's other attributes.

    A quantity that does not exist is held as its error, to be raised only if it is read.
    """

    found: dict[Any, Any]

    def __sizeof__(self) -> int:
        """Tell a worker how much it holds, so that it can spill in time."""
        parts = [x for each in self.found.values() for x in getattr(each, "__dict__", {}).values()]
        return sum(map(sys.getsizeof, self.found)) + sum(
            each.nbytes for each in (*parts, *self.found.values()) if hasattr(each, "nbytes")
        )


class ChunkedPosterior(Posterior):
    """The beliefs about a chunked batch. Arrays come back chunked along it, and not yet computed.

    The beliefs about variables without data and the evidence share one run of each chunk, if they
    are computed together. Reading `exact` or `converged` runs every chunk.
    """

    lazy = True

    def __init__(self, chunks: Chunks) -> None:
        self.problem, self._chunks = chunks.problem, chunks
        routing.for_marginals(self.problem, chunks.job.schedule)  # refuse now, not in a worker
        variables = self.problem.template.variables
        self._usual = [
            BeliefRequest.about([variable])
            for name, variable in variables.items()
            if variable.kind in ("real", "discrete") and name not in self.problem.observed
        ]
        self._solved = chunks.map(_infer, self._usual)

    def __getitem__(self, key: str | Ref) -> "ChunkedBelief":
        return self._belief([self._ref(key)])

    @property
    def log_evidence(self) -> "xr.DataArray":
        """The log probability of each member's data."""
        return self._attribute("log_evidence", float)

    @property
    def log_evidence_by_step(self) -> "xr.DataArray":
        """For a chain: the log probability of each step's data given the earlier ones."""
        return self._attribute("log_evidence_by_step", float, TIME)

    @property
    def exact(self) -> bool:  # type: ignore[override]
        """False if the schedule approximated anything, in any chunk."""
        return self._quality[0]

    @property
    def converged(self) -> bool:  # type: ignore[override]
        """False if an iterative schedule stopped before its tolerance was met, in any chunk."""
        return self._quality[1]

    def predictions(self, variable: str | Ref) -> "ChunkedBelief":
        """Return, not yet computed, the belief at each step given the readings before it."""
        ref = self._ref(variable)
        question = BeliefRequest.about([ref])._replace(ahead=True)
        solved, dims = self._chunks.map(_infer, [question]), (*self.problem.batch, *ref.free)
        return ChunkedBelief(solved, question, dims, self.problem.axes, *joint_axes([ref]))

    def residuals(self, variable: str | Ref) -> "xr.DataArray":
        """Return, not yet computed, the errors of `predictions` in standard deviations."""
        ref = self._ref(variable)
        question = BeliefRequest.about([ref], given=True)._replace(ahead=True)
        solved, dims = self._chunks.map(_infer, [question]), (*self.problem.batch, *ref.free)
        own = [Axis(ref.variable.name, ref.variable.labels)]
        found = _gathered(solved, question, None, dims, self.problem.axes, own, float)
        return found.rename("residual")

    def to_dataset(self) -> "xr.Dataset":
        """Return, not yet computed, the beliefs about the variables without data and the evidence.

        `exact` and `converged` are arrays over the batch here, since they too must be computed.
        Each member has those of its chunk.
        """
        import xarray as xr

        names = [request.refs[0][0] for request in self._usual]
        flags = [(name, self._attribute(name, bool)) for name in ("exact", "converged")]
        return xr.Dataset(self._arrays(names, ("log_evidence", self.log_evidence), *flags))

    def __repr__(self) -> str:
        sizes = ", ".join(f"{dim}: {self.problem.axes.sizes[dim]}" for dim in self.problem.batch)
        return f"Posterior (in {self._solved.npartitions} chunks of {sizes}) over {', '.join(self)}"

    @functools.cached_property
    def _quality(self) -> tuple[bool, ...]:
        import dask

        flags = (self._attribute(name, bool).data.all() for name in ("exact", "converged"))
        return tuple(map(bool, dask.compute(*flags)))

    def _belief(self, refs: Sequence[Ref], given: bool = False) -> "ChunkedBelief":
        if drawn := [ref for ref in refs if ref.variable.kind == "random"]:
            raise GraphError(
                f"The belief about the random parameter {drawn[0]} does not come back in chunks. "
                "Load the data, or map fg.infer over the batch with fg.study."
            )
        question, axes = BeliefRequest.about(refs, given), self.problem.axes
        solved = self._solved if question in self._usual else self._chunks.map(_infer, [question])
        over = tuple(dict.fromkeys(dim for ref in refs for dim in ref.free))
        start = max(max(ref.delay, ref.step or 0) for ref in refs)
        if start and TIME in over:
            axes = axes.part(TIME, slice(start, None))
        return ChunkedBelief(
            solved, question, (*self.problem.batch, *over), axes, *joint_axes(refs)
        )

    def _conditional(self, modes: Sequence[Ref], ref: Ref) -> "ChunkedBelief":
        return self._belief([*modes, ref], given=True)

    def _attribute(self, name: str, dtype: type, *dims: str) -> "xr.DataArray":
        batch, axes = self.problem.batch, self.problem.axes
        return _gathered(self._solved, name, None, (*batch, *dims), axes, (), dtype).rename(name)


def _part(name: str, rank: int, dtype: type = float) -> Any:
    """Return the property for one array of a belief, with `rank` axes of components."""

    def get(self: "ChunkedBelief") -> "xr.DataArray":
        own = self.components
        if rank and own is None:
            raise AttributeError(f"A belief about discrete variables has no .{name}: read .probs.")
        if not rank and not self.states:
            raise AttributeError(f"{own and own.name!r} is real: read .mean and .cov.")
        axes = (*self.states, *((own, own.twin)[:rank] if own else ()))
        whole = _gathered(self._solved, self._question, name, self.dims, self.axes, axes, dtype)
        return functools.reduce(lambda array, cut: array.isel(cut), self._cuts, whole)

    return property(get, doc=f"As the belief's own `{name}`, in chunks.")


class ChunkedBelief(Belief):
    """A belief whose arrays are chunked along the batch. ``np.asarray`` computes it."""

    def __init__(
        self,
        solved: Any,
        question: BeliefRequest,
        dims: Sequence[str],
        axes: Axes,
        states: Sequence[Axis],
        components: Axis | None,
    ) -> None:
        super().__init__(dims, axes, states)
        self._solved, self._question, self.components = solved, question, components
        self._cuts: tuple[dict[str, slice], ...] = ()

    probs, cov, proper = _part("probs", 0), _part("cov", 2), _part("proper", 1, bool)
    mean, var, std = _part("mean", 1), _part("var", 1), _part("std", 1)
    mean_where_proper = _part("mean_where_proper", 1)

    @property
    def values(self) -> np.ndarray:
        """The mean or the probabilities, computed."""
        return (self.mean if self.components else self.probs).values

    def part(self, dim: str, chosen: slice) -> Self:
        """Return the belief along a slice of one dimension."""
        clone = copy.copy(self)
        clone._cuts = (*self._cuts, {dim: chosen})
        return clone

    def to_dataset(self) -> "xr.Dataset":
        """Return the mean, the covariance and any probabilities, not yet computed."""
        import xarray as xr

        names = ("mean", "cov") * bool(self.components) + ("probs",) * bool(self.states)
        return xr.Dataset({name: getattr(self, name) for name in names})


def _infer(job: Job, blocks: Sequence[Any], questions: Sequence[BeliefRequest]) -> Solved:
    problem = job.problem(blocks)
    with inner_iterations() as unconverged:
        posterior = routing.posterior(problem, job.schedule)
        found: dict[Any, Any] = {each: each.put(job.graph, posterior) for each in questions}
    if unconverged:
        job.warn(unconverged[0])
    for name in ("exact", "converged"):
        found[name] = np.full(problem.batch_shape, getattr(posterior, name))
    for name in ("log_evidence", "log_evidence_by_step"):
        try:
            found[name] = getattr(posterior, name)
        except (FactorGraphError, AttributeError) as error:
            found[name] = error.with_traceback(None)
    return Solved(found)


def _gathered(
    solved: Any,
    key: Any,
    part: str | None,
    dims: Sequence[str],
    axes: Axes,
    own: Sequence[Axis],
    dtype: type,
) -> "xr.DataArray":
    """Return one array from each chunk's results, as a chunked DataArray."""
    import dask.array as da

    names = (*dims, *(axis.name for axis in own))
    shape = (*axes.shape(dims), *(len(axis.labels) for axis in own))
    array = da.blockwise(
        functools.partial(_taken, key, part, names),
        range(len(names)),
        solved,
        tuple(range(solved.ndim)),
        new_axes=dict(list(enumerate(shape))[solved.ndim :]),
        token=f"factorgraph-{part or key}",
        meta=np.empty((0,) * len(names), dtype),
    )
    return labelled(0.0, dims, axes, own, part).copy(deep=False, data=array)


def _taken(key: Any, part: str | None, dims: Sequence[str], solved: Solved) -> np.ndarray:
    found = solved.found[key]
    if isinstance(found, Exception):
        raise found
    if isinstance(found, np.ndarray):
        return found
    array = getattr(found, part) if part else found
    # Only the evidence has dimensions to spare: the independent members of a plate.
    spare = [dim for dim in array.dims if dim not in dims]
    return (array.sum(spare) if spare else array).transpose(*dims).values
