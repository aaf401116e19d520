"""The backward pass of a Markov decision process whose one table of moves is large.

Reading that table is nearly all the work, so a step reads as little of it as it can. A sparse table
is packed once. Of a dense one, a step skips each row whose action is sure not to be the best, or
whose mean is known to round-off from earlier steps (action elimination; Puterman 1994, 6.7).
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.control import cond, each
from factorgraph.engine.program import Edge, Index, Shift, Step
from factorgraph.engine.tracing.traced import Traced
from factorgraph.engine.tree import Array, Spec
from factorgraph.engine.wiring import Derived, wire
from factorgraph.expressions import Coefficient
from factorgraph.layout.sliced.messages import shape
from factorgraph.messages.discrete import Axes, align
from factorgraph.messages.gaussian import Gaussian
from factorgraph.messages.quadratic import Quadratic
from factorgraph.schedules.planning.base import PlanBinding
from factorgraph.schedules.planning.bellman import rules
from factorgraph.schedules.planning.bellman.transition import Transition
from factorgraph.schedules.planning.formulation.stage import Stage
from factorgraph.variables import TIME

#: An entry of a packed row takes about as long to read as this many of a dense row.
GATHER = 6
#: A table is packed if that cuts the work of reading all of it to this share.
SPARSE = 0.2


class MeanBounds(NamedTuple):
    """A cost to go (states), scaled to a range of one, and bounds on each row's mean of it."""

    scaled: Array
    lower: Array
    upper: Array


class SparseMoves(NamedTuple):
    """The next `states` and their `probs` for each row, (width, rows), and the rows too `long`.

    A long row leads for certain to a state of its own, which is numbered after the real ones.
    """

    states: Array
    probs: Array
    long: Array


def large_table(stage: Stage) -> tuple[Coefficient, Axes] | None:
    """Return the table that alone moves a stage's one mode, and its axes, if it is large."""
    if stage.n + stage.m or len(stage.dynamics) != 1 or stage.drawn != stage.next_modes:
        return None
    instance, ahead = stage.dynamics[0]
    table = instance.factor.ports.get(instance.factor.probs_port or "")
    if not isinstance(table, Coefficient) or table.values.dims or instance.factor.runs_users_code:
        return None
    axes = (*(instance.options[x][0].slot.older(-ahead) for x in table.selectors), *stage.drawn)
    whole = len(axes) == len(stage.axes) and set(axes) == set(stage.axes)
    return (table, axes) if whole and table.values.array.size >= rules.LARGE_TABLE else None


def backward_pass(plan: PlanBinding, table: Coefficient, axes: Axes) -> list[Step]:
    """Return the backward pass through a `large_table`."""
    stage, lead = plan.stage, shape((*plan.stage.modes, *plan.stage.choices))
    view = plan.labels.quadratic((*stage.modes, *stage.choices), plan.labels.both)
    # Costs are averaged before they are weighted, so that fixed ones are averaged only once.
    nothing, unweighted = Gaussian.of(np.zeros(0)), np.ones(len(stage.costs))
    work = Transition(stage, plan.port_inputs, Derived(lambda: nothing), 0, unweighted, True)
    chances: Sequence[object] = work.chances
    if not any(stage.drawn[0] in cost.slots for cost in stage.costs):
        chances, work.sends = [rules.ModeProbabilities(None)], work.sends[1:]
    mean = functools.partial(rules.expect, stage)
    costs = [work.send(f"mean {x.name}", "average", mean, [chances, [x]], view) for x in work.costs]

    def rows(array: Array) -> Array:
        return align(array, axes, stage.axes).reshape(lead[0], -1, lead[0])

    def present(costs: Sequence[Quadratic], weights: Array) -> Array:
        values = enumerate(cost.value.reshape(-1) for cost in costs)
        terms = (np.where(weights[i] > 0, weights[i] * x, 0.0) for i, x in values)
        return functools.reduce(np.add, terms)

    def quadratic(value: Array) -> Quadratic:
        return Quadratic(value.reshape(lead), np.zeros((*lead, 0)), np.zeros((*lead, 0, 0)))

    now = Derived(present, costs, plan.active)
    later = Derived(lambda cost: cost.value, plan.value.at(time=Shift(1)))
    cost, label = Edge("cost of deciding", view=view), "add the mean of the cost to go"
    if packed := None if table.parameters else pack(rows(table.values.array)):
        edges = [_constant(plan, *part) for part in packed._asdict().items()]
        value = Derived(packed_step, SparseMoves(*edges), now, later)
        work.sends.append(wire(label, quadratic, [value], cost))
        return plan.minimised(work, cost)

    def step(table: Array, now: Array, later: Array, known: MeanBounds, t: Array) -> tree.Tree:
        value, known = dense_step(rows(table), now.reshape(lead[0], -1), later, known, t == past)
        return quadratic(value), known

    past, each_row = plan.past, Spec((lead[0], math.prod(lead[1:])))
    known = Edge("bounds on the means", MeanBounds(Spec(lead[:1]), each_row, each_row))
    args = [plan.port_inputs.kept(table), now, later, known, Index(TIME)]
    work.sends.append(wire(label, step, args, (cost, known)))
    begin = wire("set out", lambda: MeanBounds(0.0, 0.0, 0.0), [], known, bookkeeping=True)
    return [begin, *plan.minimised(work, cost)]


def pack(table: np.ndarray) -> SparseMoves | None:
    """Return a table (states, actions, states) without its zeros; None if they are too few."""
    occupied, n = (table != 0).reshape(-1, len(table)), len(table)
    counts = np.count_nonzero(occupied, -1)
    longer = len(counts) - np.bincount(counts).cumsum()
    work = GATHER * np.arange(len(longer)) * len(counts) + longer * n
    width = max(int(work.argmin()), 1)
    if work[width] > SPARSE * table.size:
        return None
    long = np.flatnonzero(counts > width)
    occupied[long] = False
    row, state = np.nonzero(occupied)
    place = np.arange(len(row)) - np.searchsorted(row, row)
    states, probs = np.zeros((width, len(counts)), int), np.zeros((width, len(counts)))
    states[place, row], probs[place, row] = state, table[*np.divmod(row, table.shape[1]), state]
    states[0, long], probs[0, long] = n + np.arange(len(long)), 1.0
    return SparseMoves(states, probs, table[np.divmod(long, table.shape[1])])


def packed_step(table: SparseMoves, now: Array, later: Array) -> Array:
    """Return the cost of deciding: the cost `now`, plus each row's mean of the `later` one."""
    later = np.concatenate([later, np.vecdot(table.long, later)])
    return now + (table.probs * later[table.states]).sum(0)


def dense_step(
    table: Array, now: Array, later: Array, known: MeanBounds, every: Array
) -> tuple[Array, MeanBounds]:
    """Return the cost of deciding, and new bounds. It is exact for each action that may be best.

    A row's mean changes by no less than the least change in the cost to go, and no more than the
    most. With `every`, the other actions' costs are exact too.
    """
    scaled, level, scale = rules.normalised(later)
    change = scaled - known.scaled
    lower, upper = known.lower + change.min(), known.upper + change.max()
    beaten = (now + scale * lower > (now + scale * upper).min(-1, keepdims=True)) & ~every
    settled = scale * (upper - lower) <= rules.ROUND_OFF * abs(level + scale * lower)
    wanted = ~(beaten | settled)

    def product(s: Array, a: Array) -> Array:
        # Four parts of a row side by side keep more loads in flight than one running sum does.
        n = len(scaled) // 4
        parts = (table[s, a, i * n : i * n + n] * scaled[i * n : i * n + n] for i in range(4))
        return functools.reduce(np.add, parts).sum() + table[s, a, 4 * n :] @ scaled[4 * n :]

    def mean(s: Array, a: Array) -> Array:
        return cond(wanted[s, a], lambda: product(s, a), lambda: np.zeros(()))

    if isinstance(wanted, Traced):
        means = each(len(now), lambda s: each(now.shape[1], functools.partial(mean, s)))
        lower, upper = np.where(wanted, means, lower), np.where(wanted, means, upper)
    else:  # NumPy takes the whole product sooner than it picks rows out
        lower = upper = np.vecdot(table, scaled)
    return now + level + scale * (lower + upper) / 2, MeanBounds(scaled, lower, upper)


def _constant(plan: PlanBinding, name: str, array: np.ndarray) -> Edge:
    edge = Edge(f"packed table's {name}", tree.spec_of(array))
    return plan.port_inputs.edge(edge, lambda: edge, lambda _: array)
