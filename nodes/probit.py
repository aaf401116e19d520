"""A yes-or-no outcome of a real score."""

from typing import Any

import numpy as np

from factorgraph.engine.tree import Array
from factorgraph.errors import GraphError
from factorgraph.expressions import affine
from factorgraph.factor import Factor
from factorgraph.messages.gaussian import Gaussian
from factorgraph.messages.nonlinear import truncation
from factorgraph.variables import Ref, require_discrete


class Probit(Factor):
    """``out`` takes its second state with probability ``Phi(score)``.

    That is, when ``score + noise > 0`` for standard normal noise. Divide the score for other noise.

    Parameters
    ----------
    out
        A discrete variable with two states.
    score
        An affine expression of real variables and inputs, with one component.
    """

    child = "out"

    def __init__(self, out: Ref, score: Any) -> None:
        require_discrete(out, "Probit")
        super().__init__(out=out, score=affine(score))

    def check(self) -> None:
        """Require two states and one score."""
        out, score = self.ports["out"], self.ports["score"]
        if out.variable.size != 2:
            raise GraphError(f"{out} has {out.variable.size} states, but must have two.")
        if score.size not in (None, 1):
            raise GraphError(
                f"the score has {score.size} components, but must have one. Weigh them with "
                "weights @ x, or declare the outcome over a plate."
            )

    def tilted(self, out: Array, score: Gaussian) -> tuple[Array, Array, Array]:
        """The moments of the score given the outcome."""
        sign = (2.0 * out - 1.0)[..., None]
        log_mass, mean, cov = truncation.above_zero(score.scaled(sign), noise=1.0)
        return log_mass, sign * mean, cov

    def log_density(self, out: Array, score: Array) -> Array:
        """``log Phi(score)`` for the second state, and ``log Phi(-score)`` for the first."""
        return truncation.standard((2.0 * out - 1.0) * score[..., 0])[0]

    def draw(self, noise: Array, score: Array) -> Array:
        """``score + noise > 0``."""
        return np.where(score[..., 0] + noise > 0, 1, 0)
