"""Checking the coefficients that are computed from inputs, once those have data."""

from typing import TYPE_CHECKING

import numpy as np

from factorgraph.data.occurrences import Occurrences
from factorgraph.errors import DataError, GraphError
from factorgraph.expressions import Coefficient, Varying
from factorgraph.factor import Factor
from factorgraph.variables import TIME, Ref

if TYPE_CHECKING:
    from factorgraph.data.problem import Problem

#: How many occurrences are checked, besides those at which an input is least or greatest: of plain
#: arithmetic, and of a function that must be called for each.
MOST_CHECKED, MOST_CALLS = 20_000, 8


def require_valid(problem: "Problem", factor: Factor, newest: bool = False) -> None:
    """Raise where the inputs make one of a factor's arrays infinite, or such as it refuses.

    With `newest`, the problem holds the latest steps of a stream, and only the last is checked.
    """
    for which in factor.varying:
        inputs = [each for each in which.operands if isinstance(each, Ref)]
        arrays = [each for each in which.operands if isinstance(each, Coefficient)]
        picking = [at for ref in inputs for at in ref.picks.values() if isinstance(at, Ref)]
        if all(ref.variable.name in problem.values for ref in inputs):
            modes = [
                *dict.fromkeys([*picking, *(ref for each in arrays for ref in each.selectors)])
            ]
            since = problem.axes.sizes[TIME] - 1 if newest else 0
            _check(Occurrences(problem, factor, modes, since), which, not newest)


def _check(each: Occurrences, which: Varying, dated: bool) -> None:
    factor, given = each.factor, [np.asarray(each.atom(x)) for x in which.operands]
    own = [x.shape if x.is_array else (x.variable.size,) for x in which.operands]
    leads = [x.shape[: x.ndim - len(shape)] for x, shape in zip(given, own, strict=True)]
    lead = np.broadcast_shapes(*leads, (1,) * max(len(each.shape), 1))
    if not (count := int(np.prod(lead))):
        return
    given = [np.broadcast_to(x, lead + shape) for x, shape in zip(given, own, strict=True)]
    most = MOST_CALLS if which.calls else MOST_CHECKED
    inputs = [
        x.reshape(count, -1) for x, y in zip(given, which.operands, strict=True) if not y.is_array
    ]
    if any(np.isnan(x).any() for x in inputs):  # a stream's step that has yet to read them
        return
    extremes = [at for x in inputs for at in (x.argmin(0), x.argmax(0))]
    chosen = np.unique(np.concatenate([np.arange(0, count, -(-count // most)), *extremes]))
    port = next((name for name, port in factor.ports.items() if port is which), None)

    def fault(rows: np.ndarray) -> str:
        try:
            with np.errstate(all="ignore"):
                found = which.evaluate([x[np.unravel_index(rows, lead)] for x in given], factor)
            if not np.isfinite(found).all():
                return "it is not finite."
            if port is not None:
                factor.clean(port, found)
        except GraphError as error:
            return str(error)
        return ""

    if not fault(chosen):
        return
    while len(chosen) > 1:
        early, late = np.array_split(chosen, 2)
        chosen = early if fault(early) else late
    at = dict(zip(each.spans, np.unravel_index(chosen[0], lead), strict=False))
    refs = (x for x in which.operands if not x.is_array)
    values = [f"{ref} = {x[chosen[0]].squeeze()}" for ref, x in zip(refs, inputs, strict=True)]
    when = each.problem.axes.label(TIME, each.spans[TIME][at[TIME]]) if dated and TIME in at else ""
    raise DataError(
        f"In {factor}{' at ' * bool(when)}{when}, where {', '.join(values)}, {which} will not do: "
        f"{fault(chosen)}"
    )
