"""Quadratic functions: the messages that carry a cost backward. Leading axes broadcast."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.tree import Array
from factorgraph.messages.gaussian import Gaussian, total


class Quadratic(NamedTuple):
    """``value + gradient @ d + d @ hessian @ d / 2``, where d is the gap from some point."""

    value: Array
    gradient: Array
    hessian: Array

    def moved(self, by: Array) -> "Quadratic":
        """Return the same function about a point that lies `by` further on."""
        gradient = self.gradient + np.matvec(self.hessian, by)
        value = self.value + 0.5 * np.vecdot(by, self.gradient + gradient)
        return Quadratic(value, gradient, self.hessian)

    def through(self, G: Array) -> "Quadratic":
        """Return the function of z, where ``d = z @ G``."""
        return Quadratic(self.value, np.matvec(G, self.gradient), G @ self.hessian @ G.mT)

    def closed(self, gain: Array) -> "Quadratic":
        """Return the function of x, where ``d = (x, gain @ x)``."""
        n = gain.shape[-1]
        gradient = self.gradient[..., :n] + np.vecmat(self.gradient[..., n:], gain)
        rows = self.hessian[..., :n, :] + gain.mT @ self.hessian[..., n:, :]
        return Quadratic(self.value, gradient, rows[..., :n] + rows[..., n:] @ gain)

    def expected(self, vector: Gaussian, source: Hashable, size: int) -> "Quadratic":
        """Return the function of one source of a vector, averaged over its other sources.

        The function must be about the vector's mean, and the source has `size` entries.
        """
        noise = [
            (root @ self.hessian * root).sum((-2, -1))
            for name, root in vector.roots.items()
            if name != source
        ]
        found = self.through(vector.roots.get(source, np.zeros((size, vector.size))))
        return found._replace(value=self.value + 0.5 * total(noise, 0.0))

    def scaled(self, by: Array) -> "Quadratic":
        """Return ``by * self``, for `by` of shape (...)."""
        vector = np.expand_dims(by, -1)
        return Quadratic(by * self.value, vector * self.gradient, vector[..., None] * self.hessian)

    def plus(self, other: "Quadratic") -> "Quadratic":
        """Return the sum of two functions about one point."""
        return Quadratic(*(mine + its for mine, its in zip(self, other, strict=True)))

    def summed(self, axes: tuple[int, ...]) -> "Quadratic":
        """Return the sum over some leading axes, which stay with length one."""
        return Quadratic(*(part.sum(axes, keepdims=True) for part in self))


def weighed(error: Gaussian, weight: Array) -> Gaussian:
    """Return the reading whose being zero has a likelihood of ``exp(-error' weight error / 2)``."""
    return error.times(linalg.root(weight)) + Gaussian.standard(error.size)


def square(values: Array, rank: int, n: int) -> Array:
    """Return scalars, diagonals or matrices (`rank` 0, 1, 2) as n by n matrices."""
    return values if rank == 2 else (values if rank else values[..., None])[..., None] * np.eye(n)
