"""Planning along a path: linearise, pass costs backward, roll forward, and repeat.

This is iterative LQR (Li and Todorov 2004), with a path for each mode that the future depends on.
Constraints and limits enter each pass through an interior point.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.program import Edge, Index, Program, Repeat, Shift, Step
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.engine.wiring import Derived, wire
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import ScheduleError, warn_unconverged
from factorgraph.families import Arrays, scalar
from factorgraph.layout.sliced.messages import shape
from factorgraph.messages.discrete import align
from factorgraph.messages.gaussian import Gaussian
from factorgraph.messages.quadratic import Quadratic
from factorgraph.options import require_count, require_size
from factorgraph.schedules.base import Binding
from factorgraph.schedules.planning.base import PlanBinding, Planner, Replanner
from factorgraph.schedules.planning.bellman import rules
from factorgraph.schedules.planning.bellman.rules import (
    Decision,
    Law,
    Limits,
    Situation,
    TrustRegion,
)
from factorgraph.schedules.planning.bellman.transition import Transition
from factorgraph.schedules.planning.formulation.problem import Task
from factorgraph.schedules.planning.ilqr import barrier_schedule
from factorgraph.schedules.planning.ilqr.barrier_schedule import (
    FREE,
    STARTING,
    BarrierState,
    PassTotals,
)
from factorgraph.schedules.planning.ilqr.bounds import Bounds
from factorgraph.schedules.planning.ilqr.interior_point import InteriorPoint
from factorgraph.schedules.planning.ilqr.line_search import HALVING, HALVINGS, line_search
from factorgraph.schedules.planning.ilqr.restarts import (
    ATTEMPT,
    ITERATION,
    Attempts,
    Progress,
    WarmStart,
)
from factorgraph.schedules.planning.policy import Leg, Policy
from factorgraph.variables import TIME

#: A longer plan has more local optima, so the default number of random attempts grows with it.
FEWEST_RESTARTS, MOST_RESTARTS = 4, 12
#: An attempt gives up once its steps have been damped this much without a gain.
MOST_DAMPING = 1e3
#: The passes in which the spread that costs are averaged over may change.
SPREADING = 16
#: Branches that merge share a bound, and passes settle only slowly on which of them does the work.
SHARED_TOL = 1e-5


@dataclass(frozen=True)
class Iterated(Planner):
    """A local optimum, for gates, nonlinear factors, any cost, bounds, or actions on a real state.

    Parameters
    ----------
    iterations
        The most backward passes for each attempt. In a controller, after its first plan, it is the
        budget for all the attempts of one step, which then returns the best plan so far.
    restarts
        How many random input sequences to try besides the guess. By default one for every two
        steps of the horizon, from 4 to 12, or none where the problem is convex.
    spread
        Their standard deviation, for all inputs or each. By default half the range of the limits,
        or without limits, the size of input that would double the cost.
    tol
        An attempt has converged once a pass promises to save less than this share of the cost.
        Zero takes every pass that gains, with no `ConvergenceWarning`.
    """

    iterations: int = 500
    restarts: int | None = None
    spread: Any = None
    tol: float = 1e-10

    def __post_init__(self) -> None:
        require_count(self.iterations, "iterations")
        require_count(self.restarts or 0, "restarts", 0)
        require_size(self.tol, "tol")
        if self.spread is not None:
            object.__setattr__(self, "spread", tuple(np.ravel(self.spread).tolist()))
            for each in self.spread:
                require_size(each, "spread")

    def bind_task(self, task: Task) -> Binding:
        """Return the passes."""
        if len(self.spread or [0]) not in (1, task.stage.m):
            raise ScheduleError(f"{self} needs one spread, or {task.stage.m}.")
        return IteratedBinding(task, self)


#: A controller's default. Each step starts from the last one's plan, so a few loose passes keep up.
IN_THE_LOOP = Iterated(iterations=40, tol=1e-4)


class Feedback(NamedTuple):
    """Riccati's matrix and gain at one step."""

    hessian: Array
    gain: Array


class IteratedBinding(PlanBinding):
    """Several attempts at a path, of which the cheapest within its bounds is kept."""

    def __init__(self, task: Task, how: Iterated) -> None:
        super().__init__(task)
        self.how, stage, labels = how, self.stage, self.labels
        lead, n, m = shape(stage.modes), stage.n, stage.m
        straight = all(x.instance.factor.linear or not x.instance.reals for x in stage.constraints)
        self.convex = straight and not stage.nonlinear and not stage.choices
        # Paths that branch spread out, which adds to the cost and must be carried along.
        self.branches = len(stage.axes) > len(stage.averaged) or stage.smoothed
        self.noisy = self.branches and (stage.smoothed or not stage.nonlinear)
        state = Situation(
            Spec(lead), Spec((*lead, n)), Spec((*lead, n, n)) if self.branches else None
        )
        state_view = labels.fields(stage.modes, probs=(), mean=(labels.state,))
        input_view = labels.fields(stage.modes, inputs=(labels.inputs,), choice=())
        leg_view = Arrays(lambda leg: state_view.label(leg.state).merge(input_view.label(leg)))
        like = Leg(state, Spec((*lead, m)), Spec(lead, int))
        status = Progress(Spec(), Spec(), Spec((), bool), Spec())
        status_view = labels.fields((), **dict.fromkeys(Progress._fields, ()))
        self.path = Edge("path", like, (TIME,), fill=0, view=leg_view)
        self.trial = Edge("trial path", like, (TIME,), view=leg_view)
        self.ahead = Edge("next state", state, view=state_view)
        self.spent = Edge("cost so far", Spec(), view=scalar("cost"))
        self.owed = Edge("bounds' cost so far", Spec(), view=scalar("cost"))
        self.progress = Edge("progress", status, view=status_view)
        self.accepted = Edge("accepted", Spec((), bool), view=scalar("accepted"))
        self.done = Edge("done", Spec((), bool), view=scalar("done"))
        self.limits = task.limits and Edge("limits", Limits(Spec((m,)), Spec((m,))))
        bounds = Bounds(stage, bool(task.limits)) if task.limits or stage.constraints else None
        self.interior = InteriorPoint(self, bounds) if bounds else None
        self._chancy = bounds is not None and bool(bounds.quantiles.any())
        #: Bounds must hold whichever mode the start is in, so all modes share the first decision.
        self.tied = bool(bounds and stage.modes)
        #: Riccati's matrix and gain without the bounds, which say how paths spread about the plan.
        self.feedback = None
        if self._chancy or stage.smoothed or (self.branches and stage.constraints):
            free = Feedback(self.value.like.hessian, self.law.like.gain)
            view = labels.fields(stage.modes, gain=(labels.inputs, labels.state))
            self.feedback = Edge("feedback without bounds", free, (TIME,), fill=0, view=view)
        self.attempts = attempts = Attempts(self)
        improve = Repeat(ITERATION, [*line_search(self), *self._backward()], until=self.done)
        body = [*attempts.begin(), *([self.interior.begin()] if self.interior else []), improve]
        if stage.smoothed:
            first = wire("spread as the guess does", _guessed, [self.law], self.feedback)
            body.insert(-1, self.along([first]))
        args = [attempts.record, attempts.best.at(time=self.past), self.start]
        steps: list[Step] = [
            Repeat(ATTEMPT, [*body, *attempts.end()], until=attempts.finished),
            wire("decide", self._decide, args, self.decision),
        ]
        self.runner = Runner(Program(steps))

    def restarts(self, horizon: int) -> int:
        """Return the number of random attempts."""
        usual = 0 if self.convex else min(max(horizon // 2, FEWEST_RESTARTS), MOST_RESTARTS)
        return usual if self.how.restarts is None else self.how.restarts

    def sizes(self, task: Task) -> dict[str, int]:
        """Return the length of each dimension that the program loops over."""
        loops = {ATTEMPT: 2 + self.restarts(task.horizon), ITERATION: self.how.iterations + 1}
        return super().sizes(task) | loops | {HALVING: HALVINGS}

    def filled(self, problem: Task) -> Workspace:
        """Return a workspace that holds a task's numbers, its start and its first guesses."""
        workspace = super().filled(problem)
        lower, upper = problem.limits or Limits(-np.inf, np.inf)
        workspace[self.attempts.spread][...] = self.how.spread or (upper - lower) / 2
        if self.limits:
            workspace[self.limits].lower[...], workspace[self.limits].upper[...] = lower, upper
        return workspace

    def begin(self, workspace: Workspace, task: Task) -> None:
        """Write the start, the guess and the random numbers."""
        super().begin(workspace, task)
        self.attempts.load(workspace, task)

    def shifted(self, workspace: Workspace) -> Any:
        """Return the best plan, as the next step's guess."""
        return self.attempts.shifted(workspace)

    def law_found(self, workspace: Workspace) -> Law:
        """Return the law about the best path."""
        return self.rows(workspace, self.attempts.best).law

    def result(self, problem: Any, workspace: Workspace) -> Policy:
        """Return the best path, and the law that holds near it."""
        decision = self.decided(workspace)
        legs, found, value, excess = self.rows(workspace, self.attempts.best)
        law = Law(legs.inputs - np.matvec(found.gain, legs.state.mean), found.gain, legs.choice)
        status, converged = workspace[self.attempts.record][0], self.checked(workspace)
        if self.tied and converged:  # the law is for one who knows the mode
            law.step[0] += found.step[0]
        value, feasible = value.moved(-legs.state.mean), bool(status.violation == 0)
        return Policy(problem, law, value, decision, legs, False, converged, feasible, excess)

    def checked(self, workspace: Workspace) -> bool:
        """Tell whether the best attempt converged, and warn if not."""
        status = workspace[self.attempts.record][0]
        if self.how.tol and not status.converged:
            cure = (
                "No step from it saves anything. Check that the costs and dynamics are smooth."
                if status.damping > MOST_DAMPING
                else f"Raise iterations= of schedules.Iterated from {self.how.iterations}."
            )
            warn_unconverged("The plan", cure)
        return bool(status.converged)

    def replanner(self) -> Replanner:
        """Return what a controller calls at each step. Its default passes are a budget."""
        budget = not self.how.tol or replace(self.how, spread=None) == IN_THE_LOOP
        found = super().replanner()
        found.check = None if budget else self.checked
        return found

    def _followed(self, law: Law, leg: Leg, t: Array, first: Decision, known: Array) -> Law:
        """Return a step's law, in which the modes share the `first` decision once it is `known`."""
        shared = law._replace(step=first.inputs - leg.inputs, choice=first.choice)
        return rules.either(known & (t == self.past), shared, law)

    def law_to_follow(self, known: Derived | bool = True) -> Derived | Edge:
        """Return the law, in which `tied` modes share the first decision once that is `known`."""
        args = self.law, self.path, Index(TIME), self.decision, known
        return Derived(self._followed, *args) if self.tied else self.law

    def spread_point(self, leg: Leg, law: Law) -> Gaussian:
        """Return a step's state and inputs, with the spread that they have under a law."""
        stage = self.stage
        mean = rules.point(stage, leg.state.mean, leg.inputs).mean
        if not self.branches or not stage.n:
            return Gaussian.of(mean)
        root = linalg.root(leg.state.cov) @ linalg.join([np.eye(stage.n), law.gain.mT], -1, 2)
        return Gaussian.of(mean, {rules.SPREAD: align(root, stage.modes, stage.axes)})

    def _point(self, leg: Leg, law: Law | None) -> Gaussian:
        """Return the vector that derivatives are taken by, with its spread under any `law`."""
        point = rules.point(self.stage, leg.state.mean, leg.inputs)
        roots = {} if law is None else self.spread_point(leg, law).roots
        return Gaussian.of(point.mean, point.roots | roots)

    def _backward(self) -> list[Step]:
        stage, inside, holding = self.stage, self.interior, self.attempts.holding

        def damp(held: Array, accepted: Array, now: Progress) -> Progress:
            eased = np.where(now.damping > 0.5, now.damping / 10, 0.0)
            damping = np.where(accepted, eased, np.maximum(1.0, 10 * now.damping))
            return Progress(np.where(held, np.inf, now.cost), damping, False)

        def lower(now: BarrierState, totals: PassTotals) -> BarrierState:
            return barrier_schedule.lowered(
                now, totals, self.how.tol, self.convex, bool(stage.choices)
            )

        point = Derived(self._point, self.path, self.feedback if stage.smoothed else None)
        about = Derived(lambda leg: leg.state.mean, self.path.at(time=Shift(1)))
        trust = Derived(_trust_region, self.progress, self.path, self.limits)
        work = Transition(
            stage, self.port_inputs, point, stage.n + stage.m, self.active, self.noisy
        )
        bend = self._unbounded(work, about) if self.feedback else None
        terms = inside.press(work) if inside else []
        later = self.value.at(time=Shift(1))
        cost = work.backward(later, about, *terms, bend=bend if self.branches else None)
        steps: list[Step] = [
            wire("damp", damp, [holding, self.accepted, self.progress], self.progress)
        ]
        if inside:
            steps.append(
                wire("lower the barrier", lower, [inside.centring, inside.totals], inside.centring)
            )
        steps += self.minimised(work, cost, trust)
        promised = Derived(
            lambda x, y: (x.probs * y.value).sum(), self.start, self.value.at(time=self.past)
        )
        if self.tied:
            leg = self.path.at(time=self.past)
            trust = Derived(_trust_region, self.progress, leg, self.limits)
            args = [self.first, leg, self.start, trust]
            steps.append(wire("decide for all modes at once", self._shared, args, self.decision))
            promised = Derived(lambda decision: decision.cost, self.decision)
        args = [Index(ITERATION), self.progress, promised, self.attempts.now, self.attempts.passes]
        found: list[Edge] = [self.progress, self.done, self.attempts.passes]
        if inside:
            steps += (
                inside.spread(Derived(lambda law: law.gain, self.feedback)) if self._chancy else []
            )
            steps += inside.forward(self.law_to_follow())
            args += [holding, self.attempts.resumed, self.first]
            args += [inside.totals, inside.centring, inside.scales]
            found += [inside.centring, inside.scales]
        return [*steps, wire("test for convergence", self._check, args, tuple(found))]

    def _unbounded(self, work: Transition, about: Derived) -> Derived:
        """Add the sends of Riccati's step without the bounds, and return the next step's matrix."""
        assert self.feedback is not None

        def minimise(cost: Quadratic, i: Array, last: Feedback) -> Feedback:
            value, law = rules.minimise(self.stage, cost)
            if not self.stage.smoothed:
                return Feedback(value.hessian, law.gain)
            # The gain sets the spread, and that the curvature. So it moves halfway, and then stays.
            share = np.where(i == 0, 1.0, np.where(i < SPREADING, 0.5, 0.0))
            gain = last.gain + share * (law.gain - last.gain)
            return Feedback(cost.closed(gain).hessian, gain)

        later = self.value.at(time=Shift(1))
        bend = Derived(lambda law: law.hessian, self.feedback.at(time=Shift(1)))
        cost = work.backward(Derived(lambda x, y: x._replace(hessian=y), later, bend), about)
        args = [cost, Index(ITERATION), self.feedback]
        work.sends.append(wire("minimise without bounds", minimise, args, self.feedback))
        return bend

    def _check(
        self,
        i: Array,
        now: Progress,
        promised: Array,
        course: WarmStart,
        passes: Array,
        *bounds: Any,
    ) -> Tree:
        tol: Array = self.how.tol
        rest: Tree = ()
        warm = course.warm > 0
        size, saving, met = abs(now.cost), abs(now.cost - promised), np.True_
        stuck = (now.damping > MOST_DAMPING) | ~np.isfinite(promised)
        steady = now.damping == 0
        if bounds:
            holding, resumed, first, totals, search, scales = bounds
            free = search.phase == FREE
            engage = free & ~holding & ((totals.crossing > 0) | bool(self.stage.choices))
            bend = linalg.diagonal(first.hessian).max() if first.hessian.size else 0.0
            scales = rules.either(
                engage, barrier_schedule.measured(totals, size + saving, bend), scales
            )
            saving = abs(now.cost + totals.cost - promised)
            size = np.where(free & ~engage, size, barrier_schedule.size(now.cost, totals, scales))
            search = search._replace(size=size, saving=saving)
            tol = np.maximum(tol, np.where(free, 0.0, barrier_schedule.resolution(search)))
            if self.branches and self.stage.constraints:
                tol = np.maximum(tol, np.where(free, 0.0, SHARED_TOL))
            met = (free & ~engage) | barrier_schedule.settled(search, totals, scales, tol)
            search = barrier_schedule.aimed(search, totals, scales, engage, resumed)
            met = met & (saving <= tol * size)
            rest = barrier_schedule.yielded(search, totals, scales, now.cost, met)
            met = met & (rest[0].phase != STARTING)
            now = now._replace(violation=barrier_schedule.violation(totals, scales))
        # The last plan is near, but one more step is cheap and brings it much nearer.
        settled = (saving <= tol * size) & (now.cost < np.inf) & met & ((i > 0) | ~warm)
        converged = settled & steady
        if bounds and not self.stage.m:  # no other choices do better, whatever the barrier promised
            converged = (settled | stuck) & np.isfinite(promised)
        spent = warm & (passes >= self.how.iterations)
        return now._replace(converged=converged), settled | stuck | spent, passes + 1, *rest

    def _shared(self, cost: Quadratic, leg: Leg, start: Situation, trust: Any = None) -> Decision:
        about = linalg.join([leg.state.mean, leg.inputs], -1)
        return rules.decide(self.stage, cost, about, start._replace(cov=0 * start.cov), trust)

    def _decide(self, record: Tree, best: Tree, start: Situation) -> Decision:
        (status, cost), leg = record, best.leg
        if self.tied or not self.stage.modes:
            first = (0,) * len(self.stage.modes)
            return Decision(leg.inputs[first], leg.choice[first], status.cost)
        # Short of convergence a further step is untried, so only reconcile the modes' inputs.
        cost = cost._replace(gradient=np.where(status.converged, cost.gradient, 0.0))
        return self._shared(cost, leg, start)


def _guessed(law: Law) -> Feedback:
    return Feedback(0.0, law.gain)


def _trust_region(now: Progress, leg: Leg, limits: Limits | None) -> TrustRegion:
    span = np.inf if limits is None else limits.upper - limits.lower
    return TrustRegion(now.damping, np.where(span < np.inf, span, 1 + abs(leg.inputs)))
