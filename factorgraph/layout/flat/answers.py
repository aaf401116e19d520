"""From flat arrays back to labelled beliefs and states."""

from collections.abc import Mapping, Sequence

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.errors import GraphError
from factorgraph.factor import Factor
from factorgraph.layout.flat.sites import Sites
from factorgraph.results.beliefs import Belief
from factorgraph.results.posterior import joint_axes
from factorgraph.variables import TIME, Ref


class Question:
    """The joint belief about some references, at every step and member where they all exist.

    If they are a `factor`'s, it is at each of its occurrences, and index arrays may pick members.

    Attributes
    ----------
    sites
        (positions, references): the sites that are asked about together.
    """

    def __init__(self, layout: Sites, refs: Sequence[Ref], factor: Factor | None = None) -> None:
        self._axes = joint_axes([ref.variable for ref in refs] if factor else refs)
        for ref in () if factor else refs:
            for dim, at in {**ref.picks, **({} if ref.step is None else {TIME: ref.step})}.items():
                if not -layout.sizes[dim] <= at < layout.sizes[dim]:
                    raise GraphError(f"There is no {ref}: {dim!r} has {layout.sizes[dim]} entries.")
        dims = tuple(dict.fromkeys(dim for ref in refs for dim in ref.free))
        own = (factor.refs, factor.dims, factor.entries) if factor else (refs, dims, {})
        self.span = span = layout.span(*own)
        if not span.size:
            raise GraphError(f"The series is too short for a belief about {list(refs)}.")
        sites = np.empty((*span.shape, len(refs)), int)
        for i, ref in enumerate(refs):
            sites[..., i] = layout.locate(ref, span, factor.index_dim if factor else None)[0]
        self.sites = sites.reshape(-1, len(refs))

    @classmethod
    def within(
        cls, layout: Sites, asked: Mapping[Factor, Sequence[Ref]]
    ) -> dict[Factor, "Question"]:
        """Return the questions about some factors' references, unless variables pick members."""
        return {
            factor: cls(layout, refs, factor)
            for factor, refs in asked.items()
            if not any(isinstance(at, Ref) for ref in refs for at in ref.picks.values())
        }

    def belief(
        self,
        problem: Problem,
        probs: np.ndarray | None = None,
        mean: np.ndarray | None = None,
        cov: np.ndarray | None = None,
        free: np.ndarray | None = None,
    ) -> Belief:
        """Label arrays that start with (batch, positions, an axis for each discrete reference).

        `mean` then has the real references end to end, and `cov` and `free` have them twice.
        """
        span, axes, lead = self.span, problem.axes, problem.batch_shape
        if TIME in span.dims and span.start:
            axes = axes.part(TIME, slice(span.start, None))

        def shaped(array: np.ndarray) -> np.ndarray:
            batch = lead if len(array) > 1 else (1,) * len(lead)
            return array.reshape(batch + span.shape + array.shape[2:])

        arrays = (x if x is None else shaped(x) for x in (probs, mean, cov, free))
        return self._axes.belief((*problem.batch, *span.dims), axes, *arrays)


def by_variable(layout: Sites, problem: Problem, states: np.ndarray) -> dict[str, np.ndarray]:
    """Return the codes that an `Explanation` takes, given a state for each of (batch, sites)."""
    lead = problem.batch_shape
    return {
        variable.name: states[:, layout.of(variable.name)].reshape(lead + layout.shape(variable))
        for variable in layout.variables
        if variable.kind == "discrete" and not problem.complete(variable.name)
    }
