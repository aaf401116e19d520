"""The forward pass of iterative LQR: follow the new law, halving its step until that gains."""

from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.engine.program import Index, Repeat, Step
from factorgraph.engine.tree import Array, Tree
from factorgraph.engine.wiring import Derived, wire
from factorgraph.messages.gaussian import Gaussian
from factorgraph.messages.quadratic import Quadratic
from factorgraph.schedules.planning.bellman import rules
from factorgraph.schedules.planning.bellman.rules import Chances, Law, Limits, Situation
from factorgraph.schedules.planning.bellman.transition import Transition
from factorgraph.schedules.planning.ilqr.barrier_schedule import (
    RUNNING,
    BarrierState,
)
from factorgraph.schedules.planning.ilqr.restarts import (
    ITERATION,
    Progress,
)
from factorgraph.schedules.planning.policy import Leg
from factorgraph.variables import TIME

if TYPE_CHECKING:
    from factorgraph.schedules.planning.ilqr.iterated import IteratedBinding

HALVING, HALVINGS = "halving", 8


def line_search(plan: "IteratedBinding") -> list[Step]:
    """Return the sends that try ever shorter steps, and keep the first path that costs less."""
    stage, inside = plan.stage, plan.interior
    # A convex problem needs no test of its steps, once they keep within the bounds.
    sure = plan.convex and inside is not None
    rebased = plan.branches and not stage.choices and not sure
    search = inside and inside.centring

    def set_out(start: Situation) -> tuple[Situation, float, float]:
        return start._replace(cov=0.0 if plan.branches else None), 0.0, 0.0

    def length(halving: Array, now: BarrierState | None) -> Array:
        # New gains change the spread, so a step of zero first sets the cost to beat.
        share = np.where(halving < rebased, 0.0, 0.5 ** (halving - float(rebased)))
        return share if now is None else share * now.primal

    def follow(
        share: Array, t: Array, now: Situation, leg: Leg, law: Law, limits: Limits | None
    ) -> Leg:
        inputs = leg.inputs + share * law.step + np.matvec(law.gain, now.mean - leg.state.mean)
        choice = law.choice
        if plan.tied:
            modes, likeliest = tuple(range(now.probs.ndim)), now.probs == now.probs.max()
            mean = (now.probs[..., None] * inputs).sum(modes) / now.probs.sum()
            shared = mean, np.where(likeliest, choice, 0).max()
            inputs, choice = rules.either(t == plan.past, shared, (inputs, choice))
        return Leg(now, np.clip(inputs, *limits) if limits else inputs, choice)

    def judge(i: Array, halving: Array, spent: Array, now: Progress, *bounds: Any) -> Tree:
        spent = np.where(np.isnan(spent), np.inf, spent)
        baseline, gains = (halving < rebased) & (now.cost < np.inf), spent <= now.cost
        if bounds:
            owed, search, totals = bounds
            owed = owed - np.where(search.phase == RUNNING, totals.cost, 0.0)
            gains = sure | (spent + owed <= now.cost + 1e-13 * search.size)
            gains = (search.primal == 0) | (gains & (spent < np.inf))
        accepted = (i == 0) | (gains & (halving >= rebased))
        return accepted, now._replace(cost=np.where(accepted | baseline, spent, now.cost))

    def step_on(leg: Leg, chances: Chances, state: Gaussian, cost: Quadratic, spent: Array) -> Tree:
        weights = rules.taken(stage, leg.state.probs, leg.choice)
        spent = spent + np.where(weights > 0, weights * cost.value, 0.0).sum()
        return rules.advance(stage, leg.state, leg.choice, chances, state), spent

    def adopt(held: Array, accepted: Array, trial: Leg, leg: Leg, start: Situation) -> Leg:
        leg = rules.either(accepted, trial, leg)
        still = leg.state._replace(mean=start.mean, cov=0.0 if plan.branches else None)
        return rules.either(held, Leg(still, 0.0, leg.choice), leg)

    point = Derived(plan.spread_point, plan.trial, plan.feedback or plan.law)
    work = Transition(stage, plan.port_inputs, point, 0, plan.active, plan.noisy)
    cost, share = work.expected("cost of the step"), Derived(length, Index(HALVING), search)
    law = plan.law_to_follow(Derived(lambda i: i > 0, Index(ITERATION)))
    limits: Any = plan.limits
    if sure and limits:  # clipping may lose an unstable plant, which the barrier would not
        limits = Derived(rules.either, plan.attempts.held, Limits(-np.inf, np.inf), limits)
    args: list[Any] = [share, Index(TIME), plan.ahead, plan.path, law, limits]
    moved = [plan.trial, work.chances, work.state, cost, plan.spent]
    if inside and not sure:
        owed = [plan.owed, inside.merit(work, share)]
        work.sends.append(wire("add up", np.add, owed, plan.owed, bookkeeping=True))
    roll = [
        wire("follow the law", follow, args, plan.trial),
        *work.sends,
        wire("step on", step_on, moved, (plan.ahead, plan.spent)),
    ]
    args = [Index(ITERATION), Index(HALVING), plan.spent, plan.progress]
    args += [plan.owed, search, inside.totals] if inside else []
    sums = (plan.ahead, plan.spent, plan.owed)
    tries: list[Step] = [
        wire("set out", set_out, [plan.start], sums, bookkeeping=True),
        plan.along(roll),
        wire("compare costs", judge, args, (plan.accepted, plan.progress)),
    ]
    if search:
        args = [search, share, plan.accepted]
        tries.append(wire("note the step's length", _taken, args, search, bookkeeping=True))
    args = [plan.attempts.holding, plan.accepted, plan.trial, plan.path, plan.start]
    return [
        Repeat(HALVING, tries, until=plan.accepted),
        plan.along([wire("keep the cheaper", adopt, args, plan.path, bookkeeping=True)]),
    ]


def _taken(now: BarrierState, share: Array, accepted: Array) -> BarrierState:
    return now._replace(taken=np.where(accepted, share, 0.0))
