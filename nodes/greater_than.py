"""The constraint that one real value exceeds another."""

from typing import Any

import numpy as np

from factorgraph.engine.tree import Array
from factorgraph.errors import GraphError
from factorgraph.expressions import affine
from factorgraph.factor import Factor
from factorgraph.messages.gaussian import Gaussian
from factorgraph.messages.nonlinear import truncation


class GreaterThan(Factor):
    """One where ``larger > smaller``, and zero elsewhere.

    Parameters
    ----------
    larger, smaller
        Numbers, or affine expressions of real variables and inputs, with one component.
    """

    positive = "margin"

    def __init__(self, larger: Any, smaller: Any = 0.0) -> None:
        super().__init__(margin=affine(larger) - affine(smaller))

    def check(self) -> None:
        """Require one component."""
        if (size := self.ports["margin"].size) not in (None, 1):
            raise GraphError(
                f"it compares {size} components, but takes one. Add a factor for each, as in "
                "GreaterThan(x[0], y[0])."
            )

    def tilted(self, margin: Gaussian) -> tuple[Array, Array, Array]:
        """The moments of the margin given that it is positive."""
        return truncation.above_zero(margin, noise=0.0)

    def log_density(self, margin: Array) -> Array:
        """Zero where the margin is positive, and -inf elsewhere."""
        return np.where(margin[..., 0] > 0, 0.0, -np.inf)
