"""What a node contributes to `factorgraph.fit`: two methods, and the terms that they return.

``statistics(regressors, **ports)``
    A rule like any other, which runs inside the backward pass. Unknown real ports arrive as the
    `Gaussian` posterior for each state of the factor's discrete variables, and so does
    `regressors`: the real variables that its parameters multiply, end to end, and then a one.
    It returns a tree of arrays: what one occurrence of the factor adds to its statistics.
``surrogates(total, cells)``
    Gets that tree, weighted by each state's probability and summed into `Cells`. It returns the
    factor's expected log density as a list of `Quadratic`, `Scatter` and `Counts` terms.

The fit pools the terms of all factors, so shared parameters and fixed entries need no care here.
A node needs neither method: `learners` then differentiates its log density within the same pass.
Gaussian noise on a chain is learned through its `adjoints`, which hold where it is zero.
"""

from factorgraph.learning.cells import Cells
from factorgraph.learning.design import Design, second_moment
from factorgraph.learning.residuals import Residuals
from factorgraph.learning.surrogates import (
    Counts,
    Disturbance,
    Pinned,
    Quadratic,
    Scatter,
    Surrogate,
)

__all__ = [
    "Cells",
    "Counts",
    "Design",
    "Disturbance",
    "Pinned",
    "Quadratic",
    "Residuals",
    "Scatter",
    "Surrogate",
    "second_moment",
]
