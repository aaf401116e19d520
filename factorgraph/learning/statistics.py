"""Expected statistics, summed over some data."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from factorgraph.engine import linalg, tree
from factorgraph.engine.tree import Array, Tree
from factorgraph.messages.gaussian import Gaussian

#: The name of the source behind a posterior.
POSTERIOR = "posterior"


class Sums(NamedTuple):
    """One factor's expected number of occurrences, and its statistics, in each of its cells."""

    count: Array
    total: Tree


@dataclass
class Statistics:
    """All that a fit needs of some data. Those of independent data add, and they pickle.

    `sums` is keyed by each factor's position in `Template.factors`, and so is `adjoints`, for the
    occurrences that the disturbance smoother served. `converged` is False if the beliefs came from
    an iteration that ran out, and `noisy` is True if they rest on random draws.
    """

    log_evidence: float
    sums: dict[int, Sums]
    exact: bool
    converged: bool = True
    noisy: bool = False
    adjoints: dict[int, Sums] = field(default_factory=dict)

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(
            self.log_evidence + other.log_evidence,
            _added(self.sums, other.sums),
            self.exact and other.exact,
            self.converged and other.converged,
            self.noisy or other.noisy,
            _added(self.adjoints, other.adjoints),
        )


def rooted(mean: Array, cov: Array) -> Gaussian:
    """Return a posterior, of any rank, as rules take it."""
    floor = linalg.ROUND_OFF * abs(linalg.diagonal(cov)) + 1e-280
    return Gaussian.of(mean, {POSTERIOR: linalg.cholesky(cov, floor)})


def _added(one: dict[int, Sums], other: dict[int, Sums]) -> dict[int, Sums]:
    return one | other | {i: tree.apply(np.add, one[i], other[i]) for i in one.keys() & other}
