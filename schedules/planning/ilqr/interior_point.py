"""The messages that hold an iterated plan within its bounds: an interior point on Riccati's pass.

A plan ignores its bounds until a step would cross one. From then on each bound sends a quadratic
cost into the backward pass, and a forward pass of the step finds its change in slack and price.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg, tree
from factorgraph.engine.control import cond
from factorgraph.engine.program import Edge, Index, Step
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.engine.wiring import Derived, wire
from factorgraph.families import Arrays
from factorgraph.messages.barrier import Change, Interior
from factorgraph.messages.discrete import align
from factorgraph.messages.gaussian import Gaussian
from factorgraph.messages.quadratic import Quadratic
from factorgraph.results.beliefs import Axis
from factorgraph.schedules.planning.bellman import rules
from factorgraph.schedules.planning.bellman.rules import Bounded, Chances, Law, Limits, Situation
from factorgraph.schedules.planning.bellman.transition import Transition
from factorgraph.schedules.planning.ilqr import barrier_schedule
from factorgraph.schedules.planning.ilqr.barrier_schedule import (
    FREE,
    RUNNING,
    STARTING,
    BarrierState,
    Magnitudes,
    PassTotals,
)
from factorgraph.schedules.planning.ilqr.bounds import SIDES, Bounds, Excess
from factorgraph.schedules.planning.policy import Leg
from factorgraph.variables import TIME

if TYPE_CHECKING:
    from factorgraph.schedules.planning.ilqr.iterated import IteratedBinding


class Pressure(NamedTuple):
    """The rise in each price, ``pull + bend * change in excess``, given the `margin` to be kept.

    `live` marks the bounds that the plan can do something about.
    """

    pull: Array
    bend: Array
    live: Array
    margin: Array


class InteriorPoint:
    """Builds the sends that bounds add to each pass of an `IteratedBinding`."""

    def __init__(self, plan: "IteratedBinding", bounds: Bounds) -> None:
        self.plan, self.bounds, self.stage = plan, bounds, plan.stage
        stage, labels, lead, k = plan.stage, plan.labels, bounds.lead, bounds.size
        each, marks, size = Spec(bounds.shape), Spec(bounds.shape, bool), stage.n + stage.m
        #: No step leads from one choice's slack to another's, so theirs is solved for outright.
        self._outright = ~bounds.is_limit & bool(stage.choices)
        entries = bounds.axis
        both = (Axis("side", ("upper", "lower")), entries)

        def timed(name: str, like: Any, **axes: tuple[Axis, ...]) -> Edge:
            view = labels.fields(stage.axes, **(axes or dict.fromkeys(like._fields, both)))
            return Edge(name, like, (TIME,), fill=0, view=view)

        def plain(name: str, like: Spec, *axes: Axis) -> Edge:
            view = Arrays(lambda x: labels.parts(stage.axes, {"value": x}, {"value": axes}))
            return Edge(name, like, (TIME,), fill=0, view=view)

        def single(name: str, like: Any) -> Edge:
            axes = {x: (entries,) * len(y.shape) for x, y in like._asdict().items()}
            return Edge(name, like, fill=0, view=labels.fields((), **axes))

        like: Any = Excess(each, Spec((*lead, size, k)), Spec(lead), marks)
        self.excess = timed("excess", like, amount=both, slope=(labels.both, entries), held=both)
        self.point = timed("slacks and prices", Interior(each, each, each, each))
        self.change = timed("change in slacks and prices", Change(each, each, each))
        like = Pressure(each, each, marks, Spec((*lead, k)))
        self.pressure = timed("pressure", like, pull=both, bend=both, live=both)
        self.motion = plain("slopes", Spec((*lead, size, stage.n)), labels.both, labels.state)
        self.margin = plain("margins", Spec((*lead, k)), entries)
        self.guessed = plain("prices to start from", each, *both)
        self.violation = plain("violation", Spec((k,)), entries)
        self.centring = single("barrier", BarrierState(*[Spec()] * len(BarrierState._fields)))
        self.scales = single("scales", Magnitudes(Spec(), Spec(), Spec((k,)), Spec((k,))))
        self.totals = single("totals", tree.spec_of(PassTotals.empty(k)))
        view = Arrays(lambda x: labels.parts(stage.modes, {"mean": x}, {"mean": (labels.state,)}))
        self.shift = Edge("change in state", plan.start.like.mean, view=view)

    @property
    def prices(self) -> Derived:
        """The price of each bound; zero where it plays no part."""
        return Derived(lambda x, y: np.where(y.live, x.price, 0.0), self.point, self.pressure)

    def begin(self) -> Step:
        """Return the send that starts an attempt with the bounds ignored."""

        def fresh() -> tuple[BarrierState, Magnitudes]:
            return BarrierState(), Magnitudes(1.0, 1.0, 1.0, 1.0)

        return wire("ignore the bounds", fresh, [], (self.centring, self.scales), bookkeeping=True)

    def press(self, work: Transition) -> list[Edge]:
        """Add the sends by which the bounds enter the backward pass, and return their costs."""
        plan, bounds, stage = self.plan, self.bounds, self.stage
        found = work.bounded()

        def measure(
            found: Tree, leg: Leg, limits: Limits | None, chances: Chances, state: Gaussian
        ) -> Tree:
            weights = bounds.weights(leg.state.probs, None, chances)
            return bounds.excess(found, leg.inputs, limits, weights), bounds.slope(state)

        args = [found, plan.path, plan.limits, work.chances, work.state]
        measured = work.send("bounds", "linearise the bounds", measure, args, Arrays(self._shown))
        cost = Edge("cost of the bounds", view=plan.labels.quadratic(stage.axes, plan.labels.both))
        args = [Derived(lambda x: x[0], measured), Index(TIME), self.centring, self.scales]
        args += [self.point, self.change, self.guessed, self.margin]
        work.sends += [
            wire("keep", lambda x: x, [measured], (self.excess, self.motion), bookkeeping=True),
            wire("price the bounds", self._price, args, (cost, self.point, self.pressure)),
        ]
        prices = Derived(lambda prices: (SIDES * prices).sum(-2), self.prices)
        curved = [
            work.curvature(each, Derived(lambda x, at=at: x[..., at], prices))
            for each, at in zip(stage.constraints, bounds.parts, strict=False)
            if each.instance.reals and not each.instance.factor.linear
        ]
        return [cost, *curved]

    def _shown(self, measured: tuple[Excess, Array]) -> Any:
        return self.excess.view.label(measured[0])

    def _price(
        self,
        excess: Excess,
        t: Array,
        now: BarrierState,
        scales: Magnitudes,
        point: Interior,
        change: Change,
        guessed: Array,
        margin: Array,
    ) -> tuple[Quadratic, Interior, Pressure]:
        n, barrier, live = self.stage.n, now.barrier, excess.held & (now.phase > FREE)
        if not self.stage.choices:  # at the start, only the inputs can change anything
            moved = (t > self.plan.past) | (excess.slope[..., n:, :] != 0).any(-2)
            live = live & moved[..., None, :]
        amount = np.where(excess.held, excess.amount + margin[..., None, :], -scales.reach)
        penalty = scales.penalty * self.bounds.priority
        point = point.moved(change, now.taken, now.dual)
        point = cond(
            now.phase == STARTING,
            lambda: Interior.near(amount, guessed, barrier, penalty, scales.stiffness),
            lambda: point if self.plan.convex else point.fitted(amount),
        )
        value: Array = np.zeros(())
        if self._outright.any():
            best = Interior.best(amount, barrier, penalty)
            point = rules.either(self._outright, best, point)
            value = np.where(live & self._outright, best.cost(barrier), 0.0).sum((-2, -1))
        softness = (
            barrier_schedule.SOFTNESS * scales.reach**2 / (scales.cost * self.bounds.firmness)
        )
        pull, bend = (np.where(live, x, 0.0) for x in point.model(amount, barrier, softness))
        G, slope = excess.slope, np.where(live, point.price, 0.0) + pull
        gradient = np.matvec(G, slope[..., 0, :] - slope[..., 1, :])
        hessian = (G * (bend[..., 0, :] + bend[..., 1, :])[..., None, :]) @ G.mT
        return Quadratic(value, gradient, hessian), point, Pressure(pull, bend, live, margin)

    def forward(self, first: Any) -> list[Step]:
        """Return the pass that carries the whole step forward. `first` is the law to follow."""
        plan, k = self.plan, self.bounds.size

        def set_out() -> tuple[Array, PassTotals]:
            return np.zeros(()), PassTotals.empty(k)

        args = [self.shift, first, plan.path, self.excess, self.motion, self.point, self.pressure]
        args += [self.margin, self.centring, self.totals]
        found = (self.change, self.shift, self.violation, self.totals)
        return [
            wire("set out", set_out, [], (self.shift, self.totals), bookkeeping=True),
            plan.along([wire("carry the step forward", self._carry, args, found)]),
        ]

    def _carry(
        self,
        shift: Array,
        law: Law,
        leg: Leg,
        excess: Excess,
        motion: Array,
        point: Interior,
        pressure: Pressure,
        margin: Array,
        now: BarrierState,
        totals: PassTotals,
    ) -> Tree:
        stage, live, lead = self.stage, pressure.live, tuple(range(len(self.bounds.lead)))
        decision = linalg.join([shift, law.step + np.matvec(law.gain, shift)], -1)
        decision = align(decision, stage.modes, stage.axes)
        rise = np.where(excess.held, SIDES * np.vecmat(decision, excess.slope)[..., None, :], 0.0)
        change = point.change(pressure.pull + pressure.bend * rise, now.barrier)
        change = Change(*(np.where(live & ~self._outright, x, 0.0) for x in change))
        weights, held, cost = excess.weights, excess.held, np.zeros(())
        if stage.choices:
            chosen = rules.taken(stage, np.ones(leg.choice.shape), leg.choice)
            chosen = align(chosen, (*stage.modes, *stage.choices), stage.axes)
            weights, held = weights * chosen, held & (chosen > 0)[..., None, None]
            costs = weights[..., None, None] * point.cost(now.barrier)
            cost = np.where(live & self._outright, costs, 0.0).sum()
        amount = np.where(held, excess.amount + margin[..., None, :], -np.inf)
        worst = amount.max((*lead, -2))
        nearest = np.maximum(abs(amount.max(-2)), abs(rise).max(-2) * (now.phase == FREE))

        def summed(values: Array) -> Array:
            return np.where(live, values, 0.0).sum()

        def most(values: Array) -> Array:
            return np.where(live, values, 0.0).max()

        found = PassTotals(
            **dict(zip(PassTotals._fields, map(summed, point.products(change)), strict=False)),
            held=np.where(held, 1.0, 0.0).sum(),
            live=summed(1.0),
            giving=summed(point.price * point.give),
            cost=cost,
            violation=self.bounds.weighed(worst),
            primal=most(point.blocking(change)[0]),
            dual=most(point.blocking(change)[1]),
            crossing=np.maximum(amount, amount + rise).max(),
            dearest=most(change.price / point.spare),
            worst=worst,
            residual=np.where(live, amount - point.give, -np.inf).max((*lead, -2)),
            reach=np.where(held.any(-2), nearest, 0.0).max(lead),
            steepest=cond(
                now.phase == FREE,
                lambda: (excess.slope * excess.slope).sum(-2).max(lead),
                lambda: np.zeros(self.bounds.size),
            ),
        )
        shift = self.bounds.mixed(weights, np.vecmat(decision, motion))
        return change, shift, np.maximum(worst, 0.0), totals.plus(found)

    def merit(self, work: Transition, share: Derived) -> Edge:
        """Add the send for what the bounds add to a trial path's cost, over the present path's."""
        args = [work.bounded(), self.plan.trial, self.plan.limits, work.chances]
        if self._outright.any():
            rule, more = self._overrule, [Index(TIME), self.margin]
            work.sends.append(wire("choose within the bounds", rule, args + more, self.plan.trial))
        args.append(share)
        args += [self.excess, self.point, self.change, self.pressure, self.centring, self.scales]
        view = self.plan.spent.view
        return work.send("change in the bounds' cost", "weigh the bounds", self._merit, args, view)

    def _overrule(
        self,
        found: Sequence[Bounded],
        leg: Leg,
        limits: Limits | None,
        chances: Chances,
        t: Array,
        margin: Array,
    ) -> Leg:
        """Replace a choice that breaks a bound at once, where another breaks it less."""
        modes, rank = leg.choice.shape, leg.choice.ndim
        weights = self.bounds.weights(np.ones(modes), None, chances)
        excess = self.bounds.excess(found, leg.inputs, limits, weights)
        over = np.where(excess.held, np.maximum(excess.amount + margin[..., None, :], 0.0), 0.0)
        over = np.where(weights > 0, weights * over.sum((-2, -1)), 0.0)
        over = over.sum(tuple(range(rank + len(self.stage.choices), over.ndim))).reshape(*modes, -1)
        shared = (leg.state.probs[..., None] * over).sum(tuple(range(rank)))
        over = np.where(t == self.plan.past, shared, over)
        kept = linalg.pick(over, leg.choice, -1) <= over.min(-1)
        return leg._replace(choice=np.where(kept, leg.choice, np.argmin(over, -1)))

    def _merit(
        self,
        found: Sequence[Bounded],
        leg: Leg,
        limits: Limits | None,
        chances: Chances,
        share: Array,
        excess: Excess,
        point: Interior,
        change: Change,
        pressure: Pressure,
        now: BarrierState,
        scales: Magnitudes,
    ) -> Array:
        margin, moved = pressure.margin[..., None, :], point.moved(change, share, 0.0)
        amount = self.bounds.amounts(found, leg.inputs, limits) + margin
        price = 2 * (point.price + np.maximum(change.price, 0.0))

        def shortfall(point: Interior, amount: Array) -> Array:
            broken = np.maximum(amount - point.give, 0.0) * (scales.stiffness * scales.reach)
            return price * np.maximum(point.residual(amount), 0.0) + broken

        grown = (moved.slack * moved.give) / (point.slack * point.give)
        more = (point.price + point.spare) * share * change.give - now.barrier * np.log(grown)
        more = more + shortfall(moved, amount) - shortfall(point, excess.amount + margin)
        if self._outright.any():
            best = Interior.best(amount, now.barrier, scales.penalty * self.bounds.priority)
            more = np.where(self._outright, best.cost(now.barrier), more)
        weights = self.bounds.weights(leg.state.probs, leg.choice, chances)[..., None, None]
        more = np.where(pressure.live & (now.phase == RUNNING), weights * more, 0.0)
        return more.sum()

    def spread(self, gain: Any) -> list[Step]:
        """Return the pass that finds the margins of chance constraints, under a feedback `gain`.

        The feedback acts on an estimate, whose error is taken to stay as large as it is now.
        """
        plan, stage, n = self.plan, self.stage, self.stage.n

        def point(leg: Leg, cov: Array, start: Situation, gain: Array) -> Gaussian:
            unit = np.sqrt(np.maximum(linalg.diagonal(cov + start.cov), 1e-300))
            unit = linalg.outer(unit, unit)
            known = linalg.positive_part((cov - start.cov) / unit) * unit
            roots: dict[Any, Array] = {
                "estimate": linalg.root(known) @ linalg.join([np.eye(n), gain.mT], -1, 2),
                "error": linalg.root(start.cov) @ np.eye(n, n + stage.m),
            }
            roots = {key: align(x, stage.modes, stage.axes) for key, x in roots.items()}
            return Gaussian.of(rules.point(stage, leg.state.mean, leg.inputs).mean, roots)

        def widen(found: Tree, leg: Leg, chances: Chances, state: Gaussian) -> Tree:
            # Each branch has a bound of its own, so the gaps between their means do not count.
            centred = Gaussian.of(0 * state.mean, state.roots)
            later = rules.advance(stage, leg.state, leg.choice, chances, centred).cov
            later = state.cov.reshape(n, n) if later is None else later
            return self.bounds.margins(found), later

        def shown(modes: Any, axis: Axis, cov: Array) -> Any:
            return plan.labels.parts(modes, {"cov": cov}, {"cov": (axis, axis.twin)})

        view = Arrays(lambda cov: shown(stage.modes, plan.labels.state, cov))
        cov = Edge("predicted spread", plan.start.like.cov, view=view)
        if not n:
            return []
        at = Edge(
            "spread of the decision",
            view=Arrays(lambda x: shown(stage.axes, plan.labels.both, x.cov)),
        )
        work = Transition(stage, plan.port_inputs, at, 0, plan.active, True, charged=False)
        args = [work.bounded(), plan.path, work.chances, work.state]
        body = [
            wire("close the loop", point, [plan.path, cov, plan.start, gain], at),
            *work.sends,
            wire("keep a margin", widen, args, (self.margin, cov)),
        ]
        begin = wire("set out", lambda start: start.cov, [plan.start], cov, bookkeeping=True)
        return [begin, plan.along(body)]
