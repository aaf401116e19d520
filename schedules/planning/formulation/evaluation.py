"""A factor's ports at one step, in plain NumPy, for many cases at once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.tree import Array
from factorgraph.expressions import Coefficient
from factorgraph.factor import Factor
from factorgraph.layout.sliced.grounding import Grounding, Instance, Slot
from factorgraph.ports import one_of, port_values
from factorgraph.variables import TIME, Ref


def ports_at(
    problem: Problem,
    instance: Instance,
    step: int,
    value: Callable[[Slot], Any],
    rank: int = 0,
    without: str | None = None,
) -> dict[str, Any]:
    """Return an instance's ports at a step. Arrays over time hold their last entry.

    `value` gives each slot as state codes, components or a `Gaussian`, with `rank` leading axes.
    """

    def picked(by: Any) -> Any:
        if isinstance(by, Ref):
            return value(instance.options[by][0].slot)
        return np.take(by, step, mode="clip")

    def atom(which: Any) -> Any:
        if isinstance(which, Coefficient):
            array = problem.number(which)
            for dim in which.values.dims:
                array = array[min(step, len(array) - 1) if dim == TIME else instance.member[dim]]
            return array[tuple(map(picked, which.selectors)) or (None,) * rank + (...,)]
        options = instance.options[which]
        if not options[0].conditions:
            return value(options[0].slot)
        chosen = [
            np.prod(np.broadcast_arrays(*(picked(by) == k for by, k in each.conditions)), 0)
            for each in options
        ]
        return one_of([value(each.slot) for each in options], chosen)

    return port_values(instance.factor, atom, without)


def datum(problem: Problem, grounding: Grounding, slot: Slot, step: int) -> Array:
    """Return the data for a slot as a slice at `step` names it. They hold their ends."""
    variable, array = problem.template.variables[slot.name], problem.values[slot.name]
    at = dict(zip(grounding.spelled(variable), slot.member, strict=True))
    if TIME in variable.over:
        wanted = step - (slot.lag or 0) if slot.pin is None else slot.pin
        at[TIME] = min(max(wanted, 0), array.shape[variable.over.index(TIME)] - 1)
    return array[tuple(at[dim] for dim in variable.over)]


def drawn(factor: Factor, noise: Array, parents: dict[str, Any]) -> Array:
    """Return a factor's child, given standard normal noise of its shape."""
    return factor.rule("draw", needed="to simulate its child")[1](noise, **parents)
