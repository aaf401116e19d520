"""Planning along a path: linearise, pass costs backward, roll forward, and repeat.

This is iterative LQR (Li and Todorov 2004) with limits (Tassa et al. 2014), and a path for each
mode that the future depends on.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg, tree
from factorgraph.engine.program import Edge, Index, Program, Repeat, Scan, Shift, Step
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
from factorgraph.options import generator, require_count, require_size
from factorgraph.schedules.base import Binding
from factorgraph.schedules.planning import rules
from factorgraph.schedules.planning.backward import PlanBinding, Planner, Replanner
from factorgraph.schedules.planning.policy import Leg, Policy
from factorgraph.schedules.planning.rules import Decision, Law, Limits, Situation, TrustRegion
from factorgraph.schedules.planning.task import Task
from factorgraph.schedules.planning.transition import Transition
from factorgraph.variables import TIME

ATTEMPT, ITERATION, HALVING = "attempt", "iteration", "halving"
#: The first attempt follows the guess. The next holds the state where it starts, and follows the
#: law for the dynamics there, which keeps an unstable system in hand. The rest are random.
HELD = 1
HALVINGS = 8
#: A longer plan has more local optima, so the default number of random attempts grows with it.
FEWEST_RESTARTS, MOST_RESTARTS = 4, 12
#: The correlation between successive random inputs.
SMOOTHNESS = 0.8
#: An attempt gives up once its steps have been damped this much without a gain.
MOST_DAMPING = 1e3


@dataclass(frozen=True)
class Iterated(Planner):
    """A local optimum, for gates, nonlinear factors, any cost, limits, or actions on a real state.

    Parameters
    ----------
    iterations
        The most backward passes for each attempt.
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

    iterations: int = 100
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
IN_THE_LOOP = Iterated(iterations=15, tol=1e-4)


class Progress(NamedTuple):
    """An attempt's cost so far, its damping, and whether it has converged."""

    cost: Array
    damping: Array
    converged: Array


class Guess(NamedTuple):
    """The inputs and joint choice that an attempt starts from, or standard normal noise."""

    inputs: Array
    choice: Array


class IteratedBinding(PlanBinding):
    """Several attempts at a path, of which the cheapest is kept."""

    def __init__(self, task: Task, how: Iterated) -> None:
        super().__init__(task)
        self.how, stage, labels = how, self.stage, self.labels
        lead, n, m = shape(stage.modes), stage.n, stage.m
        convex = not stage.nonlinear and not stage.choices
        self._restarts = 0 if convex and how.restarts is None else how.restarts
        # Paths that branch spread out, which adds to the cost and must be carried along.
        self.branches = len(stage.axes) > len(stage.averaged)
        self.noisy = self.branches and not stage.nonlinear
        state = Situation(
            Spec(lead), Spec((*lead, n)), Spec((*lead, n, n)) if self.branches else None
        )
        state_view = labels.fields(stage.modes, probs=(), mean=(labels.state,))
        input_view = labels.fields(stage.modes, inputs=(labels.inputs,), choice=())
        leg_view = Arrays(lambda leg: state_view.label(leg.state).merge(input_view.label(leg)))
        like = Leg(state, Spec((*lead, m)), Spec(lead, int))
        status = Progress(Spec(), Spec(), Spec((), bool))
        status_view = labels.fields((), cost=(), damping=(), converged=())
        self.path = Edge("path", like, (TIME,), fill=0, view=leg_view)
        self.trial = Edge("trial path", like, (TIME,), view=leg_view)
        self.ahead = Edge("next state", state, view=state_view)
        self.spent = Edge("cost so far", Spec(), view=scalar("cost"))
        self.progress = Edge("progress", status, view=status_view)
        self.accepted = Edge("accepted", Spec((), bool), view=scalar("accepted"))
        self.done = Edge("done", Spec((), bool), view=scalar("done"))
        self.guess = Edge("guess", Guess(Spec((m,)), Spec((), int)), (ATTEMPT, TIME), fill=0)
        self.wander = Edge("random inputs", Spec((m,)), fill=0.0)
        self.spread = Edge("spread", Spec((m,)))
        self.limits = task.limits and Edge("limits", Limits(Spec((m,)), Spec((m,))))
        self.best = Edge(
            "best path",
            (like, self.law.like, self.value.like),
            (TIME,),
            fill=0,
            view=Arrays(lambda best: leg_view.label(best[0])),
        )
        self.record = Edge(
            "best attempt",
            (status, self.first.like),
            fill=0,
            view=Arrays(lambda record: status_view.label(record[0])),
        )
        improve = Repeat(ITERATION, [*self._line_search(), *self._backward()], until=self.done)
        attempts = Scan(ATTEMPT, [*self._begin(), improve, *self._keep_best()])
        args = [self.record, self.best.at(time=self.past), self.start, self.limits]
        self.runner = Runner(Program([attempts, wire("decide", self._decide, args, self.decision)]))

    def sizes(self, task: Task) -> dict[str, int]:
        """Return the length of each dimension that the program loops over."""
        usual = min(max(task.horizon // 2, FEWEST_RESTARTS), MOST_RESTARTS)
        restarts = usual if self._restarts is None else self._restarts
        loops = {ATTEMPT: 2 + restarts, ITERATION: self.how.iterations + 1, HALVING: HALVINGS}
        return super().sizes(task) | loops

    def filled(self, problem: Task) -> Workspace:
        """Return a workspace that holds a task's numbers, its start and its first guesses."""
        workspace = super().filled(problem)
        lower, upper = problem.limits or Limits(-np.inf, np.inf)
        workspace[self.spread][...] = self.how.spread or (upper - lower) / 2
        if self.limits:
            workspace[self.limits].lower[...], workspace[self.limits].upper[...] = lower, upper
        return workspace

    def begin(self, workspace: Workspace, task: Task) -> None:
        """Write the start, the guess and the random numbers."""
        super().begin(workspace, task)
        (inputs, choices), rng = workspace.arrays[self.guess], generator(task.seed)
        inputs[0, self.past : -1], choices[0, self.past : -1] = task.guess or (0.0, 0)
        rng.standard_normal(out=inputs[HELD + 1 :])
        if self.stage.choices:
            options = math.prod(shape(self.stage.choices))
            choices[HELD + 1 :] = rng.integers(options, size=choices[HELD + 1 :].shape)

    def shifted(self, workspace: Workspace) -> tuple[np.ndarray, np.ndarray]:
        """Return the best path's decisions in its likeliest modes, as the next step's guess."""
        (probs, _, _), inputs, choice = workspace[self.best][0]
        steps = np.minimum(np.arange(self.past + 1, len(choice)), len(choice) - 2)
        if not self.stage.modes:
            return inputs[steps], choice[steps]
        likeliest = probs[steps].reshape(len(steps), -1).argmax(-1)
        at = (steps, *np.unravel_index(likeliest, shape(self.stage.modes)))
        return inputs[at], choice[at]

    def law_found(self, workspace: Workspace) -> Law:
        """Return the law about the best path."""
        return self.rows(workspace, self.best)[1]

    def result(self, problem: Any, workspace: Workspace) -> Policy:
        """Return the best path, and the law that holds near it."""
        decision, (legs, law, value) = self.decided(workspace), self.rows(workspace, self.best)
        law = Law(legs.inputs - np.matvec(law.gain, legs.state.mean), law.gain, legs.choice)
        converged = self.checked(workspace)
        return Policy(problem, law, value.moved(-legs.state.mean), decision, legs, False, converged)

    def checked(self, workspace: Workspace) -> bool:
        """Tell whether the best attempt converged, and warn if not."""
        status = workspace[self.record][0]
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
        return Replanner(self, None if budget else self.checked)

    def _begin(self) -> list[Step]:
        def fresh() -> tuple[Progress, Array]:
            return Progress(np.inf, 0.0, False), np.zeros(self.stage.m)

        args = [Index(ATTEMPT), Index(TIME), self.guess, self.wander, self._spread(), self.limits]
        return [
            wire("start afresh", fresh, [], (self.progress, self.wander), bookkeeping=True),
            self.along([wire("guess", self._guess, args, (self.path, self.law, self.wander))]),
        ]

    def _spread(self) -> Derived:
        n, rank = self.stage.n, len(self.stage.modes) + len(self.stage.choices)

        def spread(given: Array, record: tuple[Progress, Quadratic]) -> Array:
            bend = linalg.diagonal(record[1].hessian)[..., n:].max(tuple(range(rank)))
            natural = np.sqrt(2 * abs(record[0].cost) / bend)
            return np.where(given < np.inf, given, np.where(natural < np.inf, natural, 1.0))

        return Derived(spread, self.spread, self.record)

    def _guess(
        self, attempt: Array, t: Array, guess: Guess, last: Array, spread: Array, limits: Any
    ) -> Tree:
        fresh = np.where(t == self.past, 1.0, math.sqrt(1 - SMOOTHNESS**2))
        wander = SMOOTHNESS * last + fresh * guess.inputs
        centre: Array = 0.0
        if limits is not None:
            centre = np.where(limits.upper - limits.lower < np.inf, sum(limits) / 2, 0.0)
        inputs = np.where(attempt > HELD, centre + spread * wander, guess.inputs)
        state = Situation(0.0, 0.0, 0.0 if self.branches else None)
        return Leg(state, inputs, guess.choice), Law(0.0, 0.0, guess.choice), wander

    def _line_search(self) -> list[Step]:
        stage, rebased = self.stage, self.branches and not self.stage.choices

        def set_out(start: Situation) -> tuple[Situation, float]:
            return start._replace(cov=0.0 if self.branches else None), 0.0

        def follow(halving: Array, now: Situation, leg: Leg, law: Law, limits: Any) -> Leg:
            # New gains change the spread, so a step of zero first sets the cost to beat.
            share = np.where(halving < rebased, 0.0, 0.5 ** (halving - float(rebased)))
            inputs = leg.inputs + share * law.step + np.matvec(law.gain, now.mean - leg.state.mean)
            return Leg(now, np.clip(inputs, *limits) if limits else inputs, law.choice)

        def judge(iteration: Array, halving: Array, spent: Array, now: Progress) -> Tree:
            spent = np.where(np.isnan(spent), np.inf, spent)
            baseline = (halving < rebased) & (now.cost < np.inf)
            accepted = (iteration == 0) | ((spent <= now.cost) & (halving >= rebased))
            return accepted, now._replace(cost=np.where(accepted | baseline, spent, now.cost))

        def step_on(leg: Leg, chances: Any, state: Gaussian, cost: Quadratic, spent: Array) -> Tree:
            weights = rules.taken(stage, leg.state.probs, leg.choice)
            spent = spent + np.where(weights > 0, weights * cost.value, 0.0).sum()
            return rules.advance(stage, leg.state, leg.choice, chances, state), spent

        def adopt(held: Array, accepted: Array, trial: Leg, leg: Leg, start: Situation) -> Leg:
            leg = _either(accepted, trial, leg)
            still = leg.state._replace(mean=start.mean, cov=0.0 if self.branches else None)
            return leg._replace(state=_either(held, still, leg.state))

        point = Derived(self._spread_point, self.trial, self.law)
        work = Transition(stage, self.port_inputs, point, 0, self.active, self.noisy)
        cost = work.expected("cost of the step")
        args: list[Any] = [Index(HALVING), self.ahead, self.path, self.law, self.limits]
        moved = [self.trial, work.chances, work.state, cost, self.spent]
        roll = [
            wire("follow the law", follow, args, self.trial),
            *work.sends,
            wire("step on", step_on, moved, (self.ahead, self.spent)),
        ]
        args = [Index(ITERATION), Index(HALVING), self.spent, self.progress]
        tries: list[Step] = [
            wire("set out", set_out, [self.start], (self.ahead, self.spent), bookkeeping=True),
            self.along(roll),
            wire("compare costs", judge, args, (self.accepted, self.progress)),
        ]
        args = [self._held(), self.accepted, self.trial, self.path, self.start]
        return [
            Repeat(HALVING, tries, until=self.accepted),
            self.along([wire("keep the cheaper", adopt, args, self.path, bookkeeping=True)]),
        ]

    def _spread_point(self, leg: Leg, law: Law) -> Gaussian:
        stage = self.stage
        mean = rules.point(stage, leg.state.mean, leg.inputs).mean
        if not self.branches or not stage.n:
            return Gaussian.of(mean)
        root = linalg.root(leg.state.cov) @ linalg.join([np.eye(stage.n), law.gain.mT], -1, 2)
        return Gaussian.of(mean, {"spread": align(root, stage.modes, stage.axes)})

    def _held(self) -> Derived:
        return Derived(lambda a, i: (a == HELD) & (i == 0), Index(ATTEMPT), Index(ITERATION))

    def _backward(self) -> list[Step]:
        def damp(held: Array, accepted: Array, now: Progress) -> Progress:
            eased = np.where(now.damping > 0.5, now.damping / 10, 0.0)
            damping = np.where(accepted, eased, np.maximum(1.0, 10 * now.damping))
            return Progress(np.where(held, np.inf, now.cost), damping, False)

        def room(held: Array, limits: Limits, leg: Leg) -> Limits:
            return _either(held, Limits(-np.inf, np.inf), limits.around(leg.inputs))

        def check(now: Progress, start: Situation, value: Quadratic) -> Tree:
            promised = (start.probs * value.value).sum()
            saving = abs(now.cost - promised)
            settled = (saving <= self.how.tol * abs(now.cost)) & (now.cost < np.inf)
            stuck = (now.damping > MOST_DAMPING) | ~np.isfinite(promised)
            return now._replace(converged=settled & (now.damping == 0)), settled | stuck

        point = Derived(lambda leg: rules.point(self.stage, leg.state.mean, leg.inputs), self.path)
        about = Derived(lambda leg: leg.state.mean, self.path.at(time=Shift(1)))
        limits = self.limits and Derived(room, self._held(), self.limits, self.path)
        trust = Derived(_trust_region, self.progress, self.path, self.limits)
        args = [self.progress, self.start, self.value.at(time=self.past)]
        return [
            wire("damp", damp, [self._held(), self.accepted, self.progress], self.progress),
            *self.sweep(point, about, self.noisy, limits, trust),
            wire("test for convergence", check, args, (self.progress, self.done)),
        ]

    def _keep_best(self) -> list[Step]:
        def cheaper(attempt: Array, now: Progress, record: Tree) -> Array:
            return (attempt == 0) | (now.cost < record[0].cost - self.how.tol * abs(now.cost))

        better = Derived(cheaper, Index(ATTEMPT), self.progress, self.record)
        rows = [better, (self.path, self.law, self.value), self.best]
        totals = [better, (self.progress, self.first), self.record]
        return [
            self.along([wire("keep the cheapest", _either, rows, self.best, bookkeeping=True)]),
            wire("record", _either, totals, self.record, bookkeeping=True),
        ]

    def _decide(self, record: Tree, best: Tree, start: Situation, limits: Any) -> Decision:
        (status, cost), leg = record, best[0]
        if not self.stage.modes:
            return Decision(leg.inputs, leg.choice, status.cost)
        # Short of convergence a further step is untried, so only reconcile the modes' inputs.
        cost = cost._replace(gradient=np.where(status.converged, cost.gradient, 0.0))
        about = linalg.join([leg.state.mean, leg.inputs], -1)
        return rules.decide(self.stage, cost, about, start._replace(cov=0 * start.cov), limits)


def _trust_region(now: Progress, leg: Leg, limits: Limits | None) -> TrustRegion:
    span = np.inf if limits is None else limits.upper - limits.lower
    return TrustRegion(now.damping, np.where(span < np.inf, span, 1 + abs(leg.inputs)))


def _either(test: Array, yes: Tree, no: Tree) -> Tree:
    return tree.apply(functools.partial(np.where, test), yes, no)
