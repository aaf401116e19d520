"""Arrays that are computed from inputs, and so within a schedule's program."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from factorgraph.coefficients import matched
from factorgraph.engine import linalg, tree
from factorgraph.engine.tree import Array
from factorgraph.errors import MissingRuleError
from factorgraph.expressions.arrays import Known
from factorgraph.expressions.formulas import Formula, FormulaWriter
from factorgraph.expressions.tape import Tape, unchanged
from factorgraph.indexes.matching import Along, Labelled


class Varying(Known):
    """An array that is computed from inputs, so a schedule works it out wherever it is read.

    Attributes
    ----------
    operands
        The coefficients and the inputs that it is computed from. An input of one component counts
        as a scalar.
    """

    def __init__(self, formula: Formula) -> None:
        self.formula, self.parts = formula, (formula,)
        self.operands = tuple(dict.fromkeys(x for each in formula.operands for x in each.atoms()))
        self.functions = formula.functions
        self._written: tuple[Tape, Labelled] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one value."""
        return (self._written or self._write())[1].array.shape

    @functools.cached_property
    def key(self) -> Any:
        """Once in a graph: equal for those that compute the same from their operands."""
        tape, places = self._written or self._write()
        return tape.key, places.array.shape, places.array.tobytes()

    @property
    def calls(self) -> bool:
        """Whether some value takes a call of a function, and not just arithmetic."""
        steps = (self._written or self._write())[0].steps
        return any(hasattr(step.function, "pull") for step in steps)

    def atoms(self) -> Sequence[Any]:
        """Return the operands."""
        return self.operands

    def substituted(self, change: Callable[[Any], Any]) -> "Varying":
        """Return the same computation, with each operand passed through `change`."""
        clone = copy.copy(self)
        clone.operands = tuple(map(change, self.operands))
        done = dict(zip(self.operands, clone.operands, strict=True))

        def changed(each: Any) -> Any:
            if each not in done:
                done[each] = Varying(each.formula.mapped(changed))
            return done[each]

        clone.formula = self.formula.mapped(changed)
        clone.parts = (clone.formula,)
        return clone

    def write(self) -> None:
        """Work out the steps, from the shapes and labels that the operands have now."""
        self._written = self._write()
        vars(self).pop("key", None)

    def inner(self) -> list[Labelled]:
        """Return the names and labels of its axes."""
        places = (self._written or self._write())[1]
        return [] if places.bare else [places]

    def arrange(self, roles: Sequence[Along]) -> None:
        """Put its entries in the order of the roles of its axes."""
        tape, places = self._written or self._write()
        self._written = tape, matched(places, roles, str(self))

    def evaluate(self, values: Sequence[Any], owner: Any = None) -> Array:
        """Return the numbers (..., *shape), given each operand's, for the factor `owner`."""
        tape, places = self._written or self._write()
        rows = []
        for operand, value in zip(self.operands, values, strict=True):
            if isinstance(value, tree.Record):
                raise MissingRuleError(
                    f"There is no rule for the coefficient {self} where {operand} is not known, "
                    "as it is not when it is planned. Give it as data, or use Nonlinear."
                )
            own = operand.shape if operand.is_array else (operand.variable.size,)
            lead = np.shape(value)[: np.ndim(value) - len(own)]
            rows.append(np.reshape(value, (*lead, math.prod(own))))
        current = unchanged if owner is None else owner.called
        return tape.spread(linalg.join(rows, -1), current, owner)[..., places.array]

    def text(self, depth: int) -> str:
        """Return the formula as a user would write it."""
        return self.formula.text(depth)

    def __repr__(self) -> str:
        return self.text(3)

    def _write(self) -> tuple[Tape, Labelled]:
        examples = [*map(_example, self.operands)]
        tape, given, start = Tape(np.concatenate([x.array.ravel() for x in examples])), {}, 0
        for operand, x in zip(self.operands, examples, strict=True):
            places = np.arange(start, start + x.array.size).reshape(x.array.shape)
            given[id(operand)], start = Labelled(places, x.names, x.labels), start + places.size
        return tape, FormulaWriter(tape, {}, given).formula(self.formula, ())


def _example(operand: Any) -> Labelled:
    """Return one value of an operand, with its labels, from which shapes can be found."""
    if operand.is_array:
        values = operand.values if "values" in vars(operand) else operand.read(["time"])
        array = values.array[(0,) * (len(values.dims) + len(operand.selectors))]
        inner = values.inner or next(iter(operand.inner() if operand.roles else ()), None)
        if inner is None:
            return Labelled.of(np.asarray(array))
        own = slice(len(inner.names) - array.ndim, None)
        return Labelled(np.asarray(array), inner.names[own], inner.labels[own])
    variable = operand.variable
    if variable.size == 1:
        return Labelled.of(np.array(0.6))
    array = np.sqrt(np.linspace(0.2, 0.7, variable.size))
    if not variable.named:
        return Labelled.of(array)
    import pandas as pd

    return Labelled(array, (None,), (pd.Index(variable.labels, tupleize_cols=False),))
