"""How each NumPy function is written on a `Tape`.

An array is taken as its places on the tape, with its labels. Axes of time, plates and selectors
lead, and are matched by name. A function sees only the rest, as it would for one step and state.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.packages import is_toolkits
from factorgraph.errors import UnknownNameError
from factorgraph.expressions import discretisation, stationarity
from factorgraph.expressions.base import Expression
from factorgraph.expressions.tape import Casewise, Tape, where
from factorgraph.indexes.matching import Along, Labelled, MismatchError, counts


def first_axis(array: Any, indicator: Any) -> Any:
    """Return the entry along an array's first axis at which an indicator is one."""
    return np.tensordot(indicator, array, 1)


def _by_name(names: str, module: Any = np) -> dict[Any, str]:
    return {getattr(module, name): name for name in names.split()}


#: The functions that only move the entries of their first argument: a list of arrays, or one.
JOINING = _by_name("array stack concatenate hstack vstack column_stack block")
MOVING = _by_name(
    "transpose swapaxes moveaxis reshape ravel squeeze expand_dims broadcast_to atleast_1d "
    "atleast_2d diag diagflat diagonal tril triu roll flip tile repeat take"
) | {operator.getitem: "getitem"}
#: The functions that are mere arithmetic, so that a file may name them.
NAMED = {
    **JOINING,
    **MOVING,
    **_by_name("sum mean prod cumsum cumprod diff max min trace dot outer kron convolve clip"),
    **_by_name("solve inv det cholesky matrix_power norm", np.linalg),
    **stationarity.STEPS,
    **discretisation.STEPS,
    where: "where",
    first_axis: "first axis",
}


def is_named(function: Any) -> bool:
    """Tell whether a function is one of `NAMED`."""
    package = getattr(function, "__module__", None) or ""
    known = package.startswith(("numpy", "_operator")) or is_toolkits(function)
    return known and callable(function) and function in NAMED


class Placed(NamedTuple):
    """An array's places. Its first axes run along `lead`: dimensions, and then selectors."""

    places: Labelled
    lead: tuple[Any, ...] = ()


def aligned(
    operands: Sequence[Placed], named: Sequence[str]
) -> tuple[tuple[Any, ...], tuple[Any, ...], list[Labelled]]:
    """Return the leading axes of all operands together, their labels, and each spread over them.

    The names and labels of those are then only the ones of their own, last axes.
    """
    if not any(each.lead for each in operands):
        return (), (), [each.places for each in operands]
    lead: list[Any] = [dim for dim in named if any(dim in each.lead for each in operands)]

    def axis(key: Any) -> int:
        for i, other in enumerate(lead):
            if key == other or (
                not (isinstance(key, str) or isinstance(other, str)) and key.same(other)
            ):
                return i
        lead.append(key)
        return len(lead) - 1

    axes = [[*map(axis, each.lead)] for each in operands]
    sizes = {i: key.variable.size for i, key in enumerate(lead) if not isinstance(key, str)}
    labels, found = dict[int, Any](), []
    for (places, _), own in zip(operands, axes, strict=True):
        grids = []
        for i, n, given in zip(own, places.array.shape, places.labels, strict=False):
            if sizes.setdefault(i, n) != n:
                raise MismatchError(f"number {n} along {lead[i]}, where {sizes[i]} are needed.")
            order = np.arange(n)
            if given is not None and labels.setdefault(i, given) is not given:
                order = np.array(Along(str(lead[i]), (labels[i],), True).order(given))
            grids.append(order.reshape([n if j == i else 1 for j in range(len(lead))]))
        array = places.array[tuple(grids)] if own else places.array[(None,) * len(lead)]
        found.append(Labelled(array, places.names[len(own) :], places.labels[len(own) :]))
    shape = tuple(sizes[i] for i in range(len(lead)))
    found = [replace(x, array=np.broadcast_to(x.array, shape + _inner(x))) for x in found]
    return tuple(lead), tuple(map(labels.get, range(len(lead)))), found


def _inner(array: Labelled) -> tuple[int, ...]:
    return array.array.shape[array.array.ndim - len(array.names) :]


def _arranged(array: Labelled, roles: Sequence[Along]) -> Labelled:
    """Return an operand with its own axes in the order of some roles."""
    if array.bare:
        return array
    spare = (None,) * (array.array.ndim - len(array.names))
    whole = Labelled(array.array, spare + array.names, spare + array.labels)
    found = whole.arranged([*(Along() for _ in spare), *roles])
    return Labelled(found.array, found.names[len(spare) :], found.labels[len(spare) :])


def _matching(
    arrays: Sequence[Labelled],
) -> tuple[list[Labelled], tuple[Any, ...], tuple[Any, ...]]:
    """Return operands with their last axes in one order, and the names and labels of those."""
    rank = max(len(each.names) for each in arrays)
    names: list[Any] = [None] * rank
    labels: list[Any] = [None] * rank
    found = list(arrays)
    for k in sorted(range(len(found)), key=lambda k: -len(found[k].names)):
        if not found[k].bare:
            skip = rank - len(found[k].names)
            roles = Labelled(np.empty(()), tuple(names), tuple(labels)).roles
            found[k] = each = _arranged(found[k], roles[skip:])
            for i, (name, own) in enumerate(zip(each.names, each.labels, strict=True), skip):
                names[i] = name if names[i] is None else names[i]
                labels[i] = own if counts(labels[i]) and own is not None else labels[i]
    return found, tuple(names), tuple(labels)


def rule_for(function: Any) -> Callable[[Tape, Any, list[Labelled], int], Labelled]:
    """Return what writes a formula on a tape, given its operands and their leading rank."""
    if function is np.matmul:
        return _product
    if function is first_axis:
        return _selection
    if function is where or (isinstance(function, np.ufunc) and function.signature is None):
        return _elementwise
    return _moved if is_named(function) and function in JOINING | MOVING else _whole


def _elementwise(tape: Tape, formula: Any, arrays: list[Labelled], lead: int) -> Labelled:
    return _entrywise(tape, formula.function, arrays, lead)


def _entrywise(tape: Tape, function: Any, arrays: list[Labelled], lead: int) -> Labelled:
    arrays, names, labels = _matching(arrays)
    places = [x.array for x in arrays]
    if len({x.shape for x in places}) > 1:
        np.broadcast_shapes(*map(_inner, arrays))
        spare = [tuple(range(lead, lead + len(names) - len(x.names))) for x in arrays]
        places = [*np.broadcast_arrays(*map(np.expand_dims, places, spare))]
    found = tape.step(function, *places)
    sizes = zip(labels, found.shape[lead:], strict=True)
    return Labelled(found, names, tuple(x if x is None or len(x) == n else None for x, n in sizes))


def _product(tape: Tape, formula: Any, arrays: list[Labelled], lead: int) -> Labelled:
    """``left @ right``. As in an affine expression, a scalar on the right fits any length."""
    left, right = arrays
    if not left.names:
        return _entrywise(tape, np.multiply, arrays, lead)
    if not right.names:
        wide = np.repeat(right.array[..., None], left.array.shape[-1], -1)
        right = Labelled(wide, (None,), (None,))
    at = max(len(right.names) - 2, 0)
    shared = left.roles[-1]._replace(name="")
    if not counts(right.labels[at]):
        right = replace(right, array=right.array.take(shared.order(right.labels[at]), lead + at))
    if _inner(left)[-1] != _inner(right)[at]:
        raise ValueError(f"the shapes {_inner(left)} and {_inner(right)} do not fit.")
    rank = max(len(left.names), len(right.names), 2)
    A, B = left.array, right.array if len(right.names) > 1 else right.array[..., None]
    A, B = (np.expand_dims(x, tuple(range(lead, lead + rank - (x.ndim - lead)))) for x in (A, B))
    found = tape.step(np.matmul, A, B)
    stacks = (None,) * (rank - 2)
    rows = slice(-2, -1) if len(left.names) > 1 else slice(0)
    columns = slice(-1, None) if len(right.names) > 1 else slice(0)
    return Labelled(
        found.reshape(found.shape[:-2] + _inner(left)[rows] + _inner(right)[columns]),
        stacks + left.names[rows] + right.names[columns],
        stacks + left.labels[rows] + right.labels[columns],
    )


def _selection(tape: Tape, formula: Any, arrays: list[Labelled], lead: int) -> Labelled:
    options, indicator = arrays
    if _inner(options)[:1] != _inner(indicator):
        raise ValueError("it needs a leading axis with an entry for each state.")
    options = _arranged(options, [*indicator.roles, *(Along() for _ in options.names[1:])])
    rows = options.array.reshape(*indicator.array.shape, -1)
    found = tape.step(np.matmul, indicator.array[..., None, :], rows)
    shape = options.array.shape[:lead] + _inner(options)[1:]
    return Labelled(found.reshape(shape), options.names[1:], options.labels[1:])


def _moved(tape: Tape, formula: Any, arrays: list[Labelled], lead: int) -> Labelled:
    """Run the function on the numbers of the entries, from one. Any zeros are its own."""
    function, (first, *rest) = formula.function, formula.arguments
    stacked = function is np.array or (function is np.stack and not (rest or formula.options))
    names: tuple[Any, ...] = ()
    labels: tuple[Any, ...] = ()
    if stacked:
        arrays, names, labels = _matching(arrays)
    if function is operator.getitem:
        rest = [_positions(rest[0], arrays[0])]
    outer, start, numbered = arrays[0].array.shape[:lead], 1, []
    for shape in map(_inner, arrays):
        numbered.append(np.arange(start, start := start + math.prod(shape)).reshape(shape))
    chosen = np.asarray(function(tree.rebuild(first, numbered), *rest, **formula.options), int)
    flat = [np.zeros((*outer, 1), int) + tape.zero, *(x.array.reshape(*outer, -1) for x in arrays)]
    found = np.asarray(np.concatenate(flat, -1).take(chosen, -1))
    if function in MOVING and not arrays[0].bare:
        return Labelled(found, *_followed(arrays[0], chosen))
    spare = (None,) * (chosen.ndim - len(names))
    return Labelled(found, spare + names, spare + labels)


def _positions(key: Any, array: Labelled) -> Any:
    """Return an index with any names in it replaced by their positions."""

    def position(name: Any, labels: Any) -> Any:
        if isinstance(name, list):
            return [position(each, labels) for each in name]
        if isinstance(name, str) and (labels is None or name not in labels):
            raise UnknownNameError("entry", name, () if labels is None else labels)
        return list(labels).index(name) if isinstance(name, str) else name

    keys = key if isinstance(key, tuple) else (key,)
    return (*map(position, keys, array.labels), *keys[len(array.labels) :])


def _followed(array: Labelled, chosen: np.ndarray) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Return the names and labels of the axes of a result that each run along one of an array's."""
    names: list[Any] = [None] * chosen.ndim
    labels: list[Any] = [None] * chosen.ndim
    places = np.nonzero(np.atleast_1d(chosen))
    origins = np.unravel_index(np.atleast_1d(chosen)[places] - 1, _inner(array))
    for k, n in enumerate(chosen.shape):
        for j, origin in enumerate(origins):
            order = np.full(n, -1)
            order[places[k]] = origin
            whole = (order[places[k]] == origin).all() and len({*order.tolist()} - {-1}) == n
            if whole and (n > 1 or _inner(array)[j] == 1 or len(origins) == 1):
                own = array.labels[j]
                names[k], labels[k] = array.names[j], None if counts(own) else own[order]
                break
    return tuple(names), tuple(labels)


def _whole(tape: Tape, formula: Any, arrays: list[Labelled], lead: int) -> Labelled:
    """Call the function for each case. A result shaped as a labelled argument takes its labels."""
    function = formula.function
    if not hasattr(function, "pull"):
        fixed = [_OPERAND if isinstance(x, Expression) else x for x in formula.arguments]
        bind = functools.partial(_bound, fixed, formula.options)
        key = id(function), *(x.tobytes() if isinstance(x, np.ndarray) else repr(x) for x in fixed)
        function = Casewise(
            function, bind, [len(x.names) for x in arrays], (key, repr(formula.options))
        )
    like = [x for x in arrays if not x.bare]
    for k, each in enumerate(arrays):  # arguments with the same labels arrive in the same order
        roles = (x.roles for x in like if _inner(x) == _inner(each))
        arrays[k] = _arranged(each, [x._replace(strict=False) for x in next(roles, ())])
    found = tape.step(function, *(x.array for x in arrays))
    spare = (None,) * (found.ndim - lead)
    same = next((x for x in like if _inner(x) == found.shape[lead:]), None)
    return Labelled(found, spare, spare) if same is None else replace(same, array=found)


#: Stands, among a function's fixed arguments, for one that is an array on the tape.
_OPERAND = Expression


def _bound(fixed: Sequence[Any], options: Mapping[str, Any], function: Any, *arrays: Any) -> Any:
    supply = iter(arrays)
    return function(*(next(supply) if x is _OPERAND else x for x in fixed), **options)
