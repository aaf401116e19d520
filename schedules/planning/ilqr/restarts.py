"""The attempts of an iterated plan: where each starts, which is kept, and when to make no more."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.control import cond
from factorgraph.engine.program import Edge, Index, Step
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.engine.wiring import Derived, wire
from factorgraph.engine.workspace import Workspace
from factorgraph.families import Arrays, scalar
from factorgraph.layout.sliced.messages import shape
from factorgraph.messages.quadratic import Quadratic
from factorgraph.options import generator
from factorgraph.schedules.planning.bellman.rules import Law, Limits, Situation, either
from factorgraph.schedules.planning.formulation.problem import Task
from factorgraph.schedules.planning.ilqr.bounds import Excess, snapped
from factorgraph.schedules.planning.policy import Leg
from factorgraph.variables import TIME

if TYPE_CHECKING:
    from factorgraph.schedules.planning.ilqr.iterated import IteratedBinding

ATTEMPT, ITERATION = "attempt", "iteration"
#: The first attempt follows the guess. The next holds the state where it starts, and follows the
#: law for the dynamics there, which keeps an unstable system in hand. The rest are random.
HELD = 1
#: The correlation between successive random inputs.
SMOOTHNESS = 0.8
#: A plan that goes on from the last one has gone badly if it costs this many times as much.
SETBACK = 2.0
#: Such a plan makes at most this many more attempts. Unless it has gone badly, it makes them at a
#: rate that fades to a floor, until one of them saves a worthwhile share of the cost.
MOST_RETRIES, FADING, RAREST, WORTHWHILE = 2, 0.95, 1 / 16, 0.01


class Progress(NamedTuple):
    """An attempt's cost so far, its damping, whether it has converged, and its total violation."""

    cost: Array
    damping: Array
    converged: Array
    violation: Array = 0.0


class Guess(NamedTuple):
    """The inputs and joint choice that an attempt starts from, or standard normal noise."""

    inputs: Array
    choice: Array


class WarmStart(NamedTuple):
    """What a controller's plan hands to the next.

    It is `warm` if it starts from the last plan, which had a `cost`. It earns random attempts at a
    `rate`, and has `credit` for some. Its first attempt may have gone `badly`.
    """

    warm: Array
    cost: Array
    rate: Array
    credit: Array
    badly: Array


class BestStep(NamedTuple):
    """One step of the best path so far, and that step's violation of each bound."""

    leg: Leg
    law: Law
    value: Quadratic
    violation: Array


class Attempts:
    """Builds the sends that begin and end each attempt of an `IteratedBinding`."""

    def __init__(self, plan: "IteratedBinding") -> None:
        self.plan, stage, inside = plan, plan.stage, plan.interior
        lead, n, m = shape(stage.modes), stage.n, stage.m
        self.guess = Edge("guess", Guess(Spec((m,)), Spec((), int)), (ATTEMPT, TIME), fill=0)
        self.wander = Edge("random inputs", Spec((m,)), fill=0.0)
        self.spread = Edge("spread", Spec((m,)))
        self.course = Edge("course", Spec((len(WarmStart._fields),)), fill=0.0)
        self.passes = Edge("passes made", Spec(), fill=0.0, view=scalar("passes"))
        self.finished = Edge("no more attempts", Spec((), bool), view=scalar("finished"))
        like = BestStep(
            plan.path.like, plan.law.like, plan.value.like, inside and inside.violation.like
        )
        view = Arrays(lambda best: plan.path.view.label(best.leg))
        self.best = Edge("best path", like, (TIME,), fill=0, view=view)
        view = Arrays(lambda record: plan.progress.view.label(record[0]))
        self.record = Edge("best attempt", (plan.progress.like, plan.first.like), fill=0, view=view)
        #: A step's state, inputs, gain, choice and prices lie in one row, which is quick to shift.
        self._kept = [(*lead, n), (*lead, m), (*lead, m, n), lead]
        self._kept += [inside.bounds.shape] if inside else []
        row = Spec((sum(map(math.prod, self._kept)),))
        self.earlier = Edge("last plan", row, (TIME,), fill=0.0)
        self.later = Edge("plan to go on from", row, (TIME,), fill=0.0)

    def load(self, workspace: Workspace, task: Task) -> None:
        """Write the guess or the last plan, and the random numbers."""
        plan, arrays, guess = self.plan, workspace.arrays, task.guess
        inputs, choices = arrays[self.guess]
        arrays[self.passes][0][...] = 0.0
        if isinstance(guess, dict):
            arrays[self.earlier][0][...] = guess["rows"]
            arrays[self.course][0][...] = guess["course"]
            drawn = slice(HELD, 1 + MOST_RETRIES)
        else:
            inputs[0, plan.past : -1], choices[0, plan.past : -1] = guess or (0.0, 0)
            arrays[self.course][0][...], drawn = 0.0, slice(HELD + 1, None)
        if len(inputs) > HELD + 1:
            rng = generator(task.seed)
            rng.standard_normal(out=inputs[drawn])
            if plan.stage.choices:
                options = math.prod(shape(plan.stage.choices))
                choices[drawn] = rng.integers(options, size=choices[drawn].shape)

    def shifted(self, workspace: Workspace) -> dict[str, np.ndarray]:
        """Return the best plan a step on. Its last two steps stay, with any terminal prices."""
        (rows,), (course,) = workspace.arrays[self.later], workspace.arrays[self.course]
        shifted, course = rows.copy(), course.copy()
        shifted[:-3], course[0] = rows[1:-2], True
        return {"rows": shifted, "course": course}

    @property
    def now(self) -> Derived:
        """The `WarmStart`."""
        return Derived(lambda row: WarmStart(*row), self.course)

    @property
    def resumed(self) -> Derived:
        """Whether this attempt starts from the last plan."""
        return Derived(lambda i, now: (i == 0) & (now.warm > 0), Index(ATTEMPT), self.now)

    @property
    def held(self) -> Derived:
        """Whether this is the attempt that begins by holding the state where it starts."""
        return Derived(_held, Index(ATTEMPT), self.now)

    @property
    def holding(self) -> Derived:
        """Whether this is the pass that holds the state where it starts."""
        return Derived(lambda held, i: held & (i == 0), self.held, Index(ITERATION))

    def begin(self) -> list[Step]:
        """Return the sends that give an attempt its first path and law."""
        plan = self.plan

        def fresh() -> tuple[Progress, Array]:
            return Progress(np.inf, 0.0, False), np.zeros(plan.stage.m)

        args = [Index(ATTEMPT), Index(TIME), self.now, self.guess, self.earlier, self.wander]
        args += [Derived(self._spread, self.spread, self.record), plan.limits]
        found = (plan.path, plan.law, self.wander, plan.interior and plan.interior.guessed)
        return [
            wire("start afresh", fresh, [], (plan.progress, self.wander), bookkeeping=True),
            plan.along([wire("guess", self._guess, args, found)]),
        ]

    def _spread(self, given: Array, record: tuple[Progress, Quadratic]) -> Array:
        bend = linalg.diagonal(record[1].hessian)[..., self.plan.stage.n :]
        natural = np.sqrt(2 * abs(record[0].cost) / bend.max(tuple(range(bend.ndim - 1))))
        return np.where(given < np.inf, given, np.where(natural < np.inf, natural, 1.0))

    def _guess(
        self,
        attempt: Array,
        t: Array,
        now: WarmStart,
        guess: Guess,
        earlier: Array,
        last: Array,
        spread: Array,
        limits: Limits | None,
    ) -> Tree:
        fresh = np.where(t == self.plan.past, 1.0, math.sqrt(1 - SMOOTHNESS**2))
        wander = SMOOTHNESS * last + fresh * guess.inputs
        centre: Array = 0.0
        if limits is not None:
            centre = np.where(limits.upper - limits.lower < np.inf, sum(limits) / 2, 0.0)
        inputs = np.where(attempt == 0, guess.inputs, centre + spread * wander)
        held = _held(attempt, now)
        inputs, choice = np.where(held, 0.0, inputs), np.where(held, 0, guess.choice)
        own: list[Array] = [0.0, inputs, 0.0, choice, 0.0]
        places = linalg.spans(dict(enumerate(map(math.prod, self._kept)))).values()
        mean, inputs, gain, choice, *prices = (
            np.where((attempt == 0) & (now.warm > 0), earlier[at].reshape(form), other)
            for at, form, other in zip(places, self._kept, own, strict=False)
        )
        state = Situation(0.0, mean, 0.0 if self.plan.branches else None)
        choice = choice.astype(int)
        return Leg(state, inputs, choice), Law(0.0, gain, choice), wander, next(iter(prices), None)

    def end(self) -> list[Step]:
        """Return the sends that keep an attempt if it is the best, and decide whether to go on."""
        plan, inside = self.plan, self.plan.interior
        better = Derived(self._better, Index(ATTEMPT), plan.progress, self.record)
        own = BestStep._make([plan.path, plan.law, plan.value, inside and inside.violation])
        bounds = inside and (inside.excess, inside.prices, plan.limits)
        args = [better, Index(TIME), own, bounds, (self.best, self.later)]
        totals = [better, (plan.progress, plan.first), self.record]
        review = [Index(ATTEMPT), better, self.now, plan.progress, self.record, self.passes]
        keep = wire("keep the best", self._keep, args, (self.best, self.later), bookkeeping=True)
        return [
            plan.along([keep]),
            # The review reads the record as it was, so one send writes both.
            wire(
                "record",
                lambda review, totals: (*self._review(*review), either(*totals)),
                [review, totals],
                (self.course, self.finished, self.record),
                bookkeeping=True,
            ),
        ]

    def _better(self, attempt: Array, now: Progress, record: Tree) -> Array:
        best = record[0]
        cheaper = now.cost < best.cost - self.plan.how.tol * abs(now.cost)
        level = abs(now.violation - best.violation) <= 1e-6 * np.minimum(
            now.violation, best.violation
        )
        nearer = (now.violation < best.violation) & (now.cost < np.inf)
        return (attempt == 0) | ~(best.cost < np.inf) | np.where(level, cheaper, nearer)

    def _keep(self, better: Array, t: Array, own: BestStep, bounds: Any, kept: Tree) -> Tree:
        leg = own.leg
        parts = [leg.state.mean, leg.inputs, own.law.gain, leg.choice.astype(float)]
        if bounds is not None:
            own = own._replace(leg=leg._replace(inputs=self._trimmed(t, leg.inputs, *bounds[::2])))
            parts.append(bounds[1])
        row = np.concatenate([np.ravel(part) for part in parts])
        return either(better, (own, np.where(abs(row) < np.inf, row, 0.0)), kept)

    def _trimmed(self, t: Array, inputs: Array, excess: Excess, limits: Limits | None) -> Array:
        """Return inputs that keep their own bounds exactly, however early the search has ended."""
        assert self.plan.interior is not None
        bounds, still = self.plan.interior.bounds, np.zeros(self.plan.stage.m)
        change = cond(t > self.plan.past, lambda: still, lambda: bounds.correction(excess))
        inputs = inputs + np.where(abs(change) < np.inf, change, 0.0)
        # To put an input on its limit moves the state, which constraints leave no room for.
        tol = 0.0 if self.plan.stage.constraints else self.plan.how.tol
        return snapped(inputs, limits, tol) if limits else inputs

    def _review(
        self,
        attempt: Array,
        better: Array,
        now: WarmStart,
        own: Progress,
        record: Tree,
        passes: Array,
    ) -> tuple[Array, Array]:
        plan, warm, first = self.plan, now.warm > 0, attempt == 0
        sound = own.converged & (own.violation == 0)
        setback = own.cost - now.cost > (SETBACK - 1) * abs(now.cost)
        badly = np.where(first, ~sound | setback, now.badly > 0)
        paid = better & ~first & (own.cost < record[0].cost - WORTHWHILE * abs(own.cost))
        rate = np.where(first, np.maximum(FADING * now.rate, RAREST), now.rate)
        rate = np.where(paid | ~warm, float(MOST_RETRIES), rate)
        credit = np.where(first, now.credit + rate, np.maximum(now.credit - 1, 0.0))
        credit = np.minimum(credit, float(MOST_RETRIES))
        retry = (badly | (plan.restarts(1) > 0) & (credit >= 1)) & (attempt < MOST_RETRIES)
        more = ~warm | (retry & (passes <= plan.how.iterations))
        if plan.convex and not plan.how.restarts:
            more = more & ~(sound | (warm & own.converged))
        cost = np.where(better, own.cost, record[0].cost)
        return np.stack(WarmStart(now.warm, cost, rate, credit, badly.astype(float))), ~more


def _held(attempt: Array, now: WarmStart) -> Array:
    return (attempt == HELD) & ((now.warm == 0) | (now.badly > 0))
