"""Discrete messages: tables of log weights over named axes.

Sums run on plain weights, as matrix products, while no weight comes near underflow, and on log
weights otherwise. A state that is thousands of nats behind therefore keeps its exact weight.
Compiled code skips the zeros of a large table; see `sparse`.
"""

import functools
import math
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from factorgraph.engine.control import cond
from factorgraph.engine.linalg import logsumexp, peak
from factorgraph.engine.tracing.traced import Traced
from factorgraph.engine.tree import Array, Record
from factorgraph.messages.sparse import LEAST_ROWS, PackedTable

Axes: TypeAlias = tuple[Any, ...]
#: A sum of plain weights above this has lost nothing to underflow.
SAFE = 1e-140
#: Up to this many entries, finding the best state for every context is quicker than for the one.
SMALL = 64


def agrees(states: Array, reading: Array) -> Array:
    """Return the log weight that a discrete reading gives some states: zero if it is missing."""
    return np.where((reading < 0) | (states == reading), 0.0, -np.inf)


def align(array: Array, axes: Axes, onto: Axes) -> Array:
    """Return an array whose leading `axes` stand as in `onto`, with length one for the others."""
    if axes == onto:
        return array
    order = [axes.index(axis) for axis in onto if axis in axes]
    shape = [array.shape[axes.index(axis)] if axis in axes else 1 for axis in onto]
    moved = np.transpose(array, [*order, *range(len(axes), np.ndim(array))])
    return moved.reshape([*shape, *np.shape(array)[len(axes) :]])


def union(*groups: Iterable[Hashable]) -> Axes:
    """Return the axes of several groups, each once, in order of appearance."""
    return tuple(dict.fromkeys(axis for group in groups for axis in group))


def others(axes: Axes, keep: Axes) -> tuple[int, ...]:
    """Return the positions of the axes that are not in `keep`."""
    return tuple(i for i, axis in enumerate(axes) if axis not in keep)


def squeezed(array: Array, axes: Axes, keep: Axes) -> Array:
    """Drop the leading axes, of length one by now, that are not in `keep`, and order the rest."""
    rest = tuple(axis for axis in axes if axis in keep)
    return align(np.squeeze(array, others(axes, keep)), rest, keep)


@dataclass(frozen=True)
class Potential(Record):
    """Weights ``exp(values + scale)``, with one array axis for each of `axes`.

    `plain` is ``exp(values)`` where that is at hand and at most about one. It keeps logarithms off
    the path from one step to the next, while `values` keep what it loses to underflow.
    """

    axes: Axes
    values: Array
    scale: Array = 0.0
    plain: Array = None
    arrays = ("values", "scale", "plain")

    def on(self, axes: Axes) -> Array:
        """Return `values` aligned with more axes."""
        return align(self.values, self.axes, axes)


@dataclass(frozen=True)
class Weights(Record):
    """Plain weights, such as probabilities, with one array axis for each of `axes`."""

    axes: Axes
    values: Array
    arrays = ("values",)

    def on(self, axes: Axes) -> Array:
        """Return `values` aligned with more axes."""
        return align(self.values, self.axes, axes)

    def marginal(self, keep: Axes) -> "Weights":
        """Sum out all axes but `keep`."""
        total = self.values.sum(others(self.axes, keep), keepdims=True)
        return Weights(keep, squeezed(total, self.axes, keep))


def product(potentials: Sequence[Potential], axes: Axes | None = None) -> Potential:
    """Multiply potentials, over `axes` or the union of their own."""
    axes = union(*(each.axes for each in potentials)) if axes is None else axes
    values = functools.reduce(operator.add, (each.on(axes) for each in potentials))
    return Potential(axes, values, functools.reduce(operator.add, (p.scale for p in potentials)))


def sum_out(potentials: Sequence[Potential], keep: Axes) -> Potential:
    """Multiply potentials and sum over every axis but `keep`."""
    parts = [_with_plain(each) for each in potentials]
    logs = [Potential(each.axes, each.values) for each in parts]
    sparse = _SparseSum.of(logs, keep)
    total = _plain_sum(parts, keep, sparse)

    def in_logs() -> tuple[Array, ...]:
        def dense() -> Array:
            joint = product(logs)
            summed = logsumexp(joint.values, others(joint.axes, keep), True)
            return squeezed(summed, joint.axes, keep)

        summed = dense() if sparse is None else cond(sparse.table.few, sparse.folded, dense)
        found = _with_plain(Potential(keep, summed))
        return found.values, found.scale, found.plain

    values, shift, plain = cond(_safe(total).all(), lambda: (np.log(total), 0.0, total), in_logs)
    return Potential(keep, values, sum((each.scale for each in parts), shift), plain)


def max_out(potentials: Sequence[Potential], keep: Axes) -> Potential:
    """Multiply potentials and maximise over every axis but `keep`."""
    joint, sparse = product(potentials), _SparseSum.of(potentials, keep)

    def dense() -> Array:
        values = product(potentials).values
        return squeezed(values.max(others(joint.axes, keep), keepdims=True), joint.axes, keep)

    if sparse is None:
        return Potential(keep, dense(), joint.scale)
    best = cond(~sparse.table.very_few, dense, lambda: sparse.folded(by_max=True))
    return Potential(keep, best, joint.scale)


def normalise(potentials: Sequence[Potential], axes: Axes) -> tuple[Potential, Array]:
    """Return the product of potentials over `axes`, normalised, and the log of its sum."""
    parts = [each for each in potentials if each.plain is not None]
    if rest := [each for each in potentials if each.plain is None]:
        parts.append(_with_plain(product(rest)))
    joint = product(parts, axes)
    weights = _times([Weights(each.axes, each.plain) for each in parts]).on(axes)

    def in_logs() -> tuple[Array, Array]:
        top = np.maximum(joint.values.max(), -1e300)
        return np.exp(joint.values - top), top

    shift: Array = 0.0
    if any(each.plain is not None for each in potentials):
        weights, shift = cond(_safe(weights.sum()), lambda: (weights, 0.0), in_logs)
    total = weights.sum()
    log_total = np.log(total) + shift
    return Potential(axes, joint.values - log_total, 0.0, weights / total), joint.scale + log_total


def normalise_by_max(potential: Potential) -> tuple[Potential, Array]:
    """Return a potential scaled so that its largest weight is one, and the log of what it was."""
    top = potential.values.max()
    return Potential(potential.axes, potential.values - top), potential.scale + top


def probabilities(potential: Potential) -> Weights:
    """Return the probabilities that a potential stands for."""
    weights = _with_plain(potential).plain
    return Weights(potential.axes, weights / weights.sum())


def conditional(potential: Potential, given: Axes) -> Weights:
    """Return the other axes' probabilities for each state of `given`; zeros if it has none."""
    summed = others(potential.axes, given)
    if not summed:
        return Weights(potential.axes, np.ones(potential.values.shape))
    weights = np.exp(potential.values - peak(potential.values, summed))
    return Weights(potential.axes, weights / np.maximum(weights.sum(summed, keepdims=True), 1.0))


def spread(potentials: Sequence[Potential], later: Weights, keep: Axes) -> Weights:
    """Undo `sum_out`: given the posterior `later` of what it kept, return that of `keep`.

    This is ``sum p(summed | kept) later(kept)`` over all axes but `keep`.
    """
    if set(keep) <= set(later.axes):
        return later.marginal(keep)
    parts = [_with_plain(each) for each in potentials]
    forth = _SparseSum.of(potentials, later.axes)
    back = forth and _SparseSum.of(
        [Potential(later.axes, later.values), forth.big], forth.small.axes
    )
    total = _plain_sum(parts, later.axes, forth)

    def in_weights() -> Array:
        ratio = Weights(later.axes, later.values * (1.0 / np.maximum(total, SAFE)))
        return _contract([*(Weights(each.axes, each.plain) for each in parts), ratio], keep).values

    def dense() -> Array:
        share = conditional(product(potentials), later.axes)
        return Weights(share.axes, share.values * later.on(share.axes)).marginal(keep).values

    def sparse(forth: _SparseSum, back: _SparseSum | None) -> Array:
        logs = np.where(later.values > 0, np.log(later.values) - forth.folded(), -np.inf)
        ratio, small = Potential(later.axes, logs), forth.small
        if set(keep) == set(forth.big.axes) >= set(later.axes):
            return forth.products(logs, keep)
        if back is None or not set(keep) <= set(small.axes):
            joint = product([small, ratio, forth.big])
            return Weights(joint.axes, np.exp(joint.values)).marginal(keep).values
        found = np.exp(small.values + back._replace(small=ratio).folded())
        return Weights(small.axes, found / found.sum()).marginal(keep).values

    def in_logs() -> Array:
        if forth is None:
            return dense()
        few = forth.table.few & (back.table.few if back else True)
        return cond(few, lambda: sparse(forth, back), dense)

    return Weights(keep, cond((_safe(total) | (later.values == 0)).all(), in_weights, in_logs))


def choose(
    potentials: Sequence[Potential], chosen: Mapping[Any, Array], uniform: Array = None
) -> dict[Any, Array]:
    """Extend `chosen` to the potentials' other axes: their best states, or a draw by `uniform`."""
    axes = union(*(each.axes for each in potentials))
    fixed, rest = _within(axes, tuple(chosen)), tuple(axis for axis in axes if axis not in chosen)
    if not rest:
        return dict(chosen)
    sizes = {a: n for each in potentials for a, n in zip(each.axes, each.values.shape, strict=True)}
    if uniform is None and math.prod(sizes.values()) <= SMALL:
        logs = product(potentials, rest + fixed).values.reshape(-1, *(sizes[a] for a in fixed))
        index = np.argmax(logs, 0)[tuple(chosen[axis] for axis in fixed)]
    else:
        logs = product([_at(each, chosen) for each in potentials], rest).values.reshape(-1)
        index = np.argmax(logs) if uniform is None else draw(np.exp(logs - peak(logs, 0)), uniform)
    found = dict(chosen)
    for i, axis in enumerate(rest):
        step = math.prod(sizes[each] for each in rest[i + 1 :])
        found[axis], index = (index // step, index % step) if step > 1 else (index, 0 * index)
    return found


def draw(weights: Array, uniform: Array) -> Array:
    """Return the state, along the last axis, that `uniform` in [0, 1) falls on."""
    running = np.cumsum(weights, -1)
    threshold = np.minimum(uniform, 1 - 1e-15)[..., None] * running[..., -1:]
    return np.argmax(running > threshold, -1)


def draw_by_normal(weights: Array, noise: Array) -> Array:
    """As `draw`, from the standard normal noise that a node's `draw` rule is given."""
    from scipy.special import ndtr

    return draw(weights, ndtr(noise))


class _SparseSum(NamedTuple):
    """The sum over all axes but `keep` of a `small` potential times a `big` one, packed."""

    small: Potential
    big: Potential
    keep: Axes
    table: PackedTable

    @classmethod
    def of(cls, potentials: Sequence[Potential], keep: Axes) -> "_SparseSum | None":
        """Return the sum if a kernel could gain by skipping zeros. NumPy would not."""
        *rest, big = sorted(potentials, key=lambda each: np.size(each.values))
        if not rest or not isinstance(big.values, Traced):
            return None
        small, sizes = product(rest), dict(zip(big.axes, big.values.shape, strict=True))
        inner = tuple(axis for axis in big.axes if axis not in keep)
        rows = math.prod(sizes[axis] for axis in inner)
        columns = math.prod(n for axis, n in sizes.items() if axis not in small.axes)
        if min(rows, columns) < LEAST_ROWS or not set(inner) <= set(small.axes) <= {*inner, *keep}:
            return None
        table = big.on(inner + keep)
        return cls(
            small, big, keep, PackedTable.of(table.reshape(rows, *table.shape[len(inner) :]))
        )

    def folded(self, by_max: bool = False) -> Array:
        """Return the logs of the sum, or of the largest term, without the potentials' scales."""
        return self.table.folded(self._vector(), by_max)

    def products(self, weights: Array, axes: Axes) -> Array:
        """Return every term times some log `weights` over `keep`, as plain weights over `axes`."""
        shape = self.big.on(axes).shape
        offsets = align(np.arange(math.prod(shape)).reshape(shape), axes, self._inner + self.keep)
        offsets = offsets.reshape(-1, *offsets.shape[len(self._inner) :])
        return self.table.products(self._vector(), weights, offsets, shape)

    @property
    def _inner(self) -> Axes:
        return tuple(axis for axis in self.big.axes if axis not in self.keep)

    def _vector(self) -> Array:
        vector = self.small.on(self.keep + self._inner)
        return vector.reshape(*vector.shape[: len(self.keep)], -1)


def _plain_sum(parts: Sequence[Potential], keep: Axes, sparse: _SparseSum | None) -> Array:
    """Return a sum of plain weights; or zeros, as if they underflowed, where logs are quicker."""

    def dense() -> Array:
        return _contract([Weights(each.axes, each.plain) for each in parts], keep).values

    return dense() if sparse is None else cond(~sparse.table.very_few, dense, lambda: 0.0)


def _safe(total: Array) -> Array:
    """Tell where a sum of plain weights is far from underflow, and not far above one."""
    return (total > SAFE) & (total < 1e20)


def _with_plain(potential: Potential) -> Potential:
    if potential.plain is not None:
        return potential
    top = np.maximum(np.max(potential.values), -1e300)
    values = potential.values - top
    return Potential(potential.axes, values, potential.scale + top, np.exp(values))


def _at(potential: Potential, chosen: Mapping[Any, Array]) -> Potential:
    fixed = _within(potential.axes, tuple(chosen))
    rest = tuple(axis for axis in potential.axes if axis not in chosen)
    return Potential(rest, potential.on(fixed + rest)[tuple(chosen[axis] for axis in fixed)])


def _contract(tables: Sequence[Weights], keep: Axes) -> Weights:
    """Multiply tables and sum over all axes but `keep`, with the largest in a matrix product."""
    *rest, big = sorted(tables, key=lambda table: np.size(table.values))
    outside = [table for table in rest if set(table.axes) <= set(keep)]
    inside = [table for table in rest if not set(table.axes) <= set(keep)]
    result = (
        _times_sum(_times(inside), big, keep) if inside else big.marginal(_within(big.axes, keep))
    )
    return Weights(keep, _times([result, *outside]).on(keep))


def _within(axes: Axes, chosen: Axes) -> Axes:
    return tuple(axis for axis in axes if axis in chosen)


def _times(tables: Sequence[Weights]) -> Weights:
    axes = union(*(table.axes for table in tables))
    return Weights(axes, functools.reduce(operator.mul, (table.on(axes) for table in tables)))


def _times_sum(left: Weights, right: Weights, keep: Axes) -> Weights:
    left = left.marginal(_within(left.axes, keep + right.axes))
    right = right.marginal(_within(right.axes, keep + left.axes))
    sizes = {a: n for t in (left, right) for a, n in zip(t.axes, t.values.shape, strict=True)}
    both = _within(right.axes, left.axes)
    stack, inner = _within(both, keep), tuple(axis for axis in both if axis not in keep)
    rows, columns = (tuple(a for a in table.axes if a not in both) for table in (left, right))

    def grouped(table: Weights, *groups: Axes) -> Array:
        lengths = [math.prod(sizes[axis] for axis in group) for group in groups]
        return table.on(union(*groups)).reshape(lengths)

    result = grouped(left, stack, rows, inner) @ grouped(right, stack, inner, columns)
    axes = stack + rows + columns
    return Weights(axes, result.reshape([sizes[axis] for axis in axes]))
