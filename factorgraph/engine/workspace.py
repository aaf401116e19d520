"""The arrays behind a program's edges. Both executors work on the same workspace."""

import math
from collections.abc import Container, Iterable, Mapping

import numpy as np

from factorgraph import memory
from factorgraph.engine import tree
from factorgraph.engine.program import Edge, Loop
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.errors import FactorGraphError

Forms = list[tuple[tuple[int, ...], type]]


class Layout:
    """The stored edges of a program, flattened once so that each run only allocates."""

    def __init__(self, edges: Iterable[Edge]) -> None:
        self.specs: dict[Edge, list[Spec]] = {
            edge: tree.leaves(edge.like) for edge in edges if not edge.local
        }
        self._latest: tuple[Mapping[str, int], dict[Edge, Forms], int] = ({"": 0}, {}, 0)

    def forms(self, sizes: Mapping[str, int]) -> tuple[dict[Edge, Forms], int]:
        """Return the shape and type of every array, and their bytes. The latest answer is kept."""
        latest = self._latest
        if latest[0] != sizes:
            forms = {
                edge: [(full_shape(edge, spec, sizes), spec.dtype) for spec in specs]
                for edge, specs in self.specs.items()
            }
            latest = self._latest = (dict(sizes), forms, self.nbytes(sizes))
        return latest[1:]

    def nbytes(self, sizes: Mapping[str, int], without: Container[Edge] = ()) -> int:
        """Return the memory that a workspace of these sizes takes."""
        return sum(
            8 * math.prod(full_shape(edge, spec, sizes))
            for edge, specs in self.specs.items()
            if edge not in without
            for spec in specs
        )


def full_shape(edge: Edge, spec: Spec, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """Return the shape of the array that holds one leaf of all of an edge's messages."""
    lead = [1 if dim in spec.shared else edge.ring.get(dim) or sizes[dim] for dim in edge.dims]
    return (*lead, *spec.shape)


class Workspace:
    """Sizes of the run-time dimensions, and the arrays of every stored edge.

    Parameters
    ----------
    layout
        The edges to allocate.
    sizes
        The length of each dimension that a loop or an edge names.
    given
        Messages for some edges, with the edge's dimensions leading. They are used without a copy
        where they are contiguous and of the right type.

    Attributes
    ----------
    faults
        None, so that a user's function raises where it is not finite. A search that backs away from
        such points puts a list here, which then gets the first of those errors.
    """

    faults: list[FactorGraphError] | None = None

    def __init__(
        self, layout: Layout, sizes: Mapping[str, int], given: Mapping[Edge, Tree] | None = None
    ) -> None:
        self._given = given = given or {}
        self.sizes = dict(sizes)
        #: Indices to visit in place of a loop's own, for running part of a program.
        self.spans: dict[Loop, range] = {}
        self.arrays: dict[Edge, list[Array]] = {}
        forms, nbytes = layout.forms(sizes)
        if not memory.fits(nbytes):
            memory.require(
                layout.nbytes(sizes, given),
                f"The messages for {', '.join(f'{dim}={n:,}' for dim, n in sizes.items())}",
                "Split the data into parts, or run them through fg.stream.",
            )
        for edge, shapes in forms.items():
            if edge in given:
                arrays = _conform(edge, shapes, given[edge])
            elif edge.fill is None:
                arrays = [np.empty(shape, dtype) for shape, dtype in shapes]
            else:
                arrays = [np.full(shape, edge.fill, dtype) for shape, dtype in shapes]
            self.arrays[edge] = arrays

    def __getitem__(self, edge: Edge) -> Tree:
        """Return all the messages of an edge, as one tree of arrays."""
        return tree.rebuild(edge.like, self.arrays[edge])

    def starting(self, edges: Iterable[Edge]) -> list[tuple[Array, Array]]:
        """Return the arrays of some edges that a run may start from, each with a copy."""
        return [
            (array, array.copy())
            for edge in edges
            for array in self.arrays.get(edge, ())
            if self.spans or edge.fill is not None or edge in self._given or not edge.dims
        ]

    def span(self, loop: Loop) -> range:
        """Return the indices that a loop visits, in increasing order."""
        return self.spans[loop] if loop in self.spans else loop.span(self.sizes)


def _conform(edge: Edge, shapes: Forms, message: Tree) -> list[Array]:
    """Check what compiled code takes on trust: shape, type and contiguity."""
    leaves = [message] if type(edge.like) is Spec else tree.leaves(message, edge.like)
    for i, (shape, dtype) in enumerate(shapes):
        leaves[i] = np.asarray(leaves[i], dtype, "C")
        if leaves[i].shape != shape:
            raise ValueError(f"{edge} needs shape {shape}, not {leaves[i].shape}")
    return leaves
