"""The distribution of a discrete variable."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from factorgraph.engine.linalg import pick
from factorgraph.engine.tree import Array
from factorgraph.errors import GraphError
from factorgraph.expressions import coefficient
from factorgraph.factor import Factor
from factorgraph.indexes.matching import Along
from factorgraph.learning import Cells, Counts, Surrogate
from factorgraph.messages import discrete
from factorgraph.variables import Ref, is_random, require_discrete

#: How far from one a row of probabilities may sum. Single precision passes.
TOLERANCE = 1e-6


class Categorical(Factor):
    """``out`` takes each state with the given probability.

    Parameters
    ----------
    out
        A discrete variable.
    probs
        Probabilities, (states,). ``fg.select(P, parents...)`` makes them depend on other
        variables, with the child's states on the last axis of P. They may also be a random
        parameter with a `Dirichlet` prior, or `fg.select` of one over a plate.
    """

    child = "out"
    probs_port = "probs"
    port_axes: ClassVar = {"probs": ("out",)}

    def __init__(self, out: Ref, probs: Any) -> None:
        require_discrete(out, "Categorical")
        if not is_random(probs):
            probs = coefficient(probs, f"the probabilities of {out}")
        super().__init__(out=out, probs=probs)

    def check(self) -> None:
        """Require one probability for each state."""
        out, probs = self.ports["out"], self.ports["probs"]
        states = out.variable.size
        if is_random(probs):
            self.parameter_shape = (states,)
            return
        if any(map(out.same, probs.selectors)):
            raise GraphError(f"{out} selects its own probabilities. Did you mean .prev?")
        self.spread_over_entries(probs, 1)
        if probs.shape != (states,):
            raise GraphError(
                f"the probabilities have shape {probs.shape}, but there are {states} states. Give "
                "one for each; for a row per state of a parent, write fg.select(P, parent)."
            )

    @property
    def effort(self) -> int:
        """One, and more for a table so large that its logarithms take most of the time."""
        probs = self.ports["probs"]
        selectors = () if is_random(probs) else probs.selectors
        return 1 + math.prod(ref.variable.size for ref in (self.ports["out"], *selectors)) // 5000

    def parameter_axes(self, along: Callable[[str], Along]) -> tuple[Along, ...]:
        """Random probabilities run along the states."""
        return (along("out"),)

    def clean(self, port: str, values: np.ndarray) -> np.ndarray:
        """Require rows that are non-negative and sum to one."""
        sums = values.sum(-1, keepdims=True)
        if (values < 0).any():
            raise GraphError(f"a probability is negative ({values.min():g}).")
        if (wrong := abs(sums - 1) > TOLERANCE).any():
            row = np.argwhere(wrong)[0][:-1].tolist()
            raise GraphError(
                f"the probabilities{f' in row {row}' if row else ''} sum to {sums[wrong][0]:.8g}, "
                "not one. Normalise them along the last axis, or use Table for any potential."
            )
        return values / sums

    def log_density(self, out: Array, probs: Array) -> Array:
        """``log probs[out]``."""
        return pick(np.log(probs), out, -1)

    def outcome(self, out: Array) -> Array:
        """What a belief about random probabilities scores and counts: the state."""
        return out

    def draw(self, noise: Array, probs: Array) -> Array:
        """Invert the cumulative probabilities."""
        return discrete.draw_by_normal(probs, noise)

    def statistics(self, regressors: Any, out: Array, probs: Array) -> None:
        """Nothing: the number of occurrences in each cell says it all."""

    def surrogates(self, total: None, cells: Cells) -> list[Surrogate]:
        """``counts * log probs``."""
        out, rows = self.ports["out"], cells.entries(self.ports["probs"])
        return [Counts(rows, cells.count[..., None].swapaxes(cells.grid.axis(out), -1))]
