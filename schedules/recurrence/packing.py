"""The arrays of many edges in one buffer, so that one copy takes a snapshot of them all."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from factorgraph import memory
from factorgraph.engine import tree
from factorgraph.engine.program import Edge
from factorgraph.engine.tree import Tree
from factorgraph.engine.workspace import full_shape
from factorgraph.variables import TIME


class Packing:
    """Where each array of some edges lies in a buffer of floats."""

    def __init__(self, edges: Iterable[Edge], sizes: Mapping[str, int]) -> None:
        #: For each edge and each of its arrays: the offset in floats, the shape and the type.
        self.places: dict[Edge, list[tuple[int, tuple[int, ...], type]]] = {}
        self.size = 0
        for edge in dict.fromkeys(edges):
            self.places[edge] = []
            for spec in tree.leaves(edge.like):
                shape = full_shape(edge, spec, sizes)
                self.places[edge].append((self.size, shape, spec.dtype))
                self.size += math.prod(shape)

    def buffer(self) -> np.ndarray:
        """Return a new buffer of zeros."""
        memory.require(3 * 8 * self.size, "The stream's window", "Use a shorter lag.")
        return np.zeros(self.size)

    def arrays(self, buffer: np.ndarray, edge: Edge) -> Tree:
        """Return all the messages of an edge, as views of a buffer."""
        found = [np.ndarray(shape, of, buffer, 8 * at) for at, shape, of in self.places[edge]]
        return tree.rebuild(edge.like, found)

    def at(self, buffer: np.ndarray, edge: Edge, t: int) -> Tree:
        """Return views of an edge's message at step `t`, which its ring must still hold."""
        found = [np.ndarray(shape, of, buffer, 8 * at) for at, shape, of in self.places[edge]]
        rows = (array[t % len(array), ...] for array in found) if TIME in edge.dims else found
        return tree.rebuild(edge.like, rows)
