"""Any non-negative potential over discrete variables."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from factorgraph.engine.tree import Array
from factorgraph.errors import GraphError
from factorgraph.expressions import Varying, coefficient, select
from factorgraph.factor import Factor
from factorgraph.learning import Cells, Counts, Surrogate
from factorgraph.variables import Ref, require_discrete


class Table(Factor):
    """The weight ``values[a, b, ...]``, which need not be normalised.

    Parameters
    ----------
    variables
        Discrete variables.
    values
        Non-negative weights, with an axis for each variable. With index arrays in ``.at``, one
        more leading axis gives each entry a table of its own.
    """

    def __init__(self, variables: Ref | Sequence[Ref], values: Any) -> None:
        scope = list(variables) if isinstance(variables, Iterable) else [variables]
        for variable in scope:
            require_discrete(variable, "Table")
        given = coefficient(values, "the values of a Table")
        super().__init__(weight=select(given, *scope) if scope else given)

    def check(self) -> None:
        """Require one axis for each variable."""
        weight = self.ports["weight"]
        self.spread_over_entries(weight, 0)
        states = tuple(ref.variable.size for ref in weight.selectors)
        if isinstance(weight, Varying):
            if weight.shape:
                raise GraphError(f"the values have {len(weight.shape)} more axes than variables.")
        elif weight.values.shape != states:
            raise GraphError(
                f"the values have shape {weight.values.shape}, but the variables have {states} "
                "states. Give one axis for each variable, in order."
            )

    def clean(self, port: str, values: np.ndarray) -> np.ndarray:
        """Require non-negative weights."""
        if (values < 0).any():
            raise GraphError(
                f"a weight is negative ({values.min():g}). For log weights, take np.exp."
            )
        return values

    def log_density(self, weight: Array) -> Array:
        """``log weight``."""
        return np.log(weight)

    def statistics(self, regressors: Any, weight: Array) -> None:
        """Nothing: the number of occurrences in each cell says it all."""

    def surrogates(self, total: None, cells: Cells) -> list[Surrogate]:
        """``counts * log weight``, which only the graph as a whole normalises."""
        entries = cells.entries(self.ports["weight"])
        return [Counts(entries[..., None], cells.count[..., None], normalised=False)]
