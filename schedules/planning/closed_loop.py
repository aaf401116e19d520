"""What a policy pays when it acts on a filter's beliefs, under the graph's noise and sensors.

Many runs are drawn side by side. Where the stage is linear, a run is charged its regret: what each
decision costs beyond the least that is possible with the state known. That has the same mean as
the costs themselves, and far less variance. Under linear Gaussian doubt it has none.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.errors import ScheduleError
from factorgraph.layout.sliced.messages import shape
from factorgraph.messages import discrete
from factorgraph.messages.discrete import Axes
from factorgraph.messages.quadratic import Quadratic
from factorgraph.schedules.planning.bellman import infinite_horizon
from factorgraph.schedules.planning.bellman.rules import Decision, Law, Situation
from factorgraph.schedules.planning.bellman.stage_model import Branches, StageModel, joint
from factorgraph.schedules.planning.formulation import evaluation
from factorgraph.schedules.planning.formulation.problem import Task
from factorgraph.schedules.planning.formulation.sensors import Sensors

#: Given the step and beliefs (runs, k, ...), returns the inputs (runs, m) and the choices (runs,).
Rule = Callable[[int, Situation], tuple[np.ndarray, np.ndarray]]
FEWEST_RUNS, MOST_RUNS = 128, 8192
#: About how many numbers the filters of one estimate may work through.
WORK = 4e7
#: The filter follows this many of the likeliest branches, or those of two modes if that is more.
FOLLOWED = 32
#: An infinite horizon is followed for this many steps at most, or until the discount leaves `TAIL`.
LONGEST, TAIL = 400, 1e-6


class CostEstimate(NamedTuple):
    """An expected cost and its standard error; and over an infinite horizon, the cost of a step."""

    cost: float
    stderr: float = 0.0
    rate: float = 0.0


class ClosedLoop:
    """A task's system, its sensors and a filter that keeps one Gaussian for each mode."""

    def __init__(self, task: Task) -> None:
        sensors = Sensors.of(task)
        self.task, self.seen = task, sensors.settled(task)
        if sensors.refusal and not self.seen:
            raise ScheduleError(
                f"The cost under the graph's sensors is not known: {sensors.refusal} Read "
                ".nominal_cost, or name what is read with measured=."
            )
        self.process = process = StageModel(task, None if self.seen else sensors)
        self.steps, self.rate = steps_followed(task), 0.0
        #: For each step, the cost (k, c) of deciding and its least (k), with the state known.
        self.known: list[tuple[Quadratic, Quadratic]] = []
        if not task.stage.nonlinear:
            later, self.rate = (
                infinite_horizon.solve(process) if task.endless else (process.nothing(), 0.0)
            )
            for t in reversed(range(task.horizon)):
                cost = process.backup(process.branches(t), later)
                later = process.minimise(cost)[0]
                self.known.append((cost, later))
            self.known = self.known[::-1] * (self.steps if task.endless else 1)

    def certainty_equivalent(self, t: int, belief: Situation) -> tuple[np.ndarray, np.ndarray]:
        """Return the decisions of least expected cost, were the state to be known from now on."""
        cost, runs = self._given(self.known[t][0], belief), np.arange(len(belief.probs))
        with np.errstate(all="ignore"):
            inputs = cost.gradient
            if self.process.m:
                inputs = -linalg.solve(cost.hessian, cost.gradient[..., None])[..., 0]
        inputs = self.task.clipped(inputs)
        choice = cost.moved(inputs).value.argmin(-1)
        return inputs[runs, choice], choice

    def following(self, law: Law) -> Rule:
        """Return the rule that averages a law of the task's own stage over the modes."""
        sensors, k = Sensors.of(self.task), self.process.k
        modes, reals = sensors.own_modes, sensors.own_reals
        if self.seen:
            modes, reals = _codes(self.task.stage.modes, np.arange(k)), [*range(self.process.n)]

        def rule(t: int, belief: Situation) -> tuple[np.ndarray, np.ndarray]:
            step, gain, choice = (x[t][modes or None] for x in law)
            inputs = np.vecmat(belief.probs, step + np.matvec(gain, belief.mean[..., reals]))
            votes = belief.probs @ np.eye(self.process.c)[np.broadcast_to(choice, k)]
            return self.task.clipped(inputs), votes.argmax(-1)

        return rule

    def charges(
        self,
        start: Situation,
        first: Decision,
        rule: Rule,
        steps: int,
        runs: int,
        believed: bool,
    ) -> np.ndarray:
        """Return what each run is charged at each step, (steps, runs), undiscounted.

        Runs come in pairs of opposite noise. With `believed`, regret is averaged over the belief.
        """
        process, rng = self.process, np.random.default_rng(0)
        k, n, pairs, every = process.k, process.n, -(-runs // 2), np.arange(runs)

        def noise(*size: int) -> np.ndarray:
            half = rng.standard_normal((pairs, *size))
            return np.concatenate([half, -half])[:runs]

        shapes = (1, k), (1, k, n), (1, k, n, n)
        belief = Situation(*(np.repeat(x, runs, 0) for x in map(np.reshape, start, shapes)))
        mode = discrete.draw(belief.probs, (every % pairs + 0.5) / pairs)
        state = belief.mean[every, mode]
        if process.n:
            state = state + np.vecmat(noise(process.n), linalg.root(belief.cov[0])[mode])
        inputs, choice = np.tile(first.inputs, (runs, 1)), np.repeat(first.choice, runs)
        found = np.zeros((steps, runs))
        for t in range(steps):
            truth = Situation(np.eye(process.k)[mode], state[:, None])
            if t:
                belief = truth if self.seen else belief
                inputs, choice = rule(t, belief)
            if self.known:
                over = belief if believed or not t else truth
                found[t] = self._regret(t, over, inputs, choice)
                if t + 1 == steps:
                    break
            values = self._drawn(t, mode, state, inputs, choice, noise)
            for each, weight in zip(process.costs, process.weights_at(t), strict=True):
                if weight and not self.known:
                    ports = process.ports(each, t, values, 1)
                    found[t] += weight * each.instance.factor.rules.value(**ports)
            if not self.seen:
                about = np.nan_to_num(np.median(np.hstack([state, inputs]), 0))
                belief = self._filter(process.branches(t, about), belief, inputs, choice, values)
            mode = joint(process.stage.next_modes, values) + 0 * every
            state = _joined([values[x.older(-1)] for x in process.stage.reals], len(every))
        return found

    def _given(self, cost: Quadratic, belief: Situation) -> Quadratic:
        """Return the mean of a cost (k, c) over beliefs, as a function (runs, c) of the inputs."""
        n, probs, mean = self.process.n, belief.probs, belief.mean[:, :, None]
        if not n:
            return Quadratic(*(np.tensordot(probs, part, 1) for part in cost))
        pulled = np.matvec(cost.hessian[..., :n], mean)
        value = cost.value + np.vecdot(mean, cost.gradient[..., :n] + pulled[..., :n] / 2)
        if belief.cov is not None:
            value = value + np.einsum("kcij,rkij->rkc", cost.hessian[..., :n, :n], belief.cov) / 2
        gradient = np.einsum("rk,rkcm->rcm", probs, cost.gradient[..., n:] + pulled[..., n:])
        return Quadratic(
            np.vecmat(probs, value), gradient, np.tensordot(probs, cost.hessian[..., n:, n:], 1)
        )

    def _regret(self, t: int, belief: Situation, inputs: Any, choice: Any) -> np.ndarray:
        """Return the cost of deciding, less after the first step the least that it could be."""
        cost, least = self.known[t]
        found = self._given(cost, belief).moved(inputs[:, None]).value
        found = found[np.arange(len(choice)), choice]
        least = Quadratic(*(part[:, None] for part in least))
        return found - self._given(least, belief).value[:, 0] if t else found

    def _drawn(
        self, t: int, mode: Any, state: Any, inputs: Any, choice: Any, noise: Callable[..., Any]
    ) -> dict[Any, Any]:
        stage = self.process.stage
        values = _states(stage.modes, mode) | _states(stage.choices, choice)
        values |= {slot: state[:, at] for slot, at in stage.state_parts.items()}
        values |= {slot: inputs[:, at] for slot, at in stage.input_parts.items()}
        for each in stage.dynamics:
            size = () if each.child in stage.drawn else (each.child.size,)
            parents = self.process.ports(each, t, values, 1, child=False)
            values[each.child] = evaluation.drawn(each.instance.factor, noise(*size), parents)
        return values

    def _filter(
        self, branches: Branches, belief: Situation, inputs: Any, choice: Any, values: Any
    ) -> Situation:
        """Return the beliefs after a step: a Kalman update for each branch, merged by mode."""
        process, runs = self.process, np.arange(len(choice))[:, None]
        k, d, n = process.k, process.d, process.n
        fits = branches.symbol[:, choice] == np.reshape(joint(process.symbols, values), (-1, 1))
        weights = belief.probs[..., None] * (branches.probs[:, choice] * fits).swapaxes(0, 1)
        weights, most = weights.reshape(len(runs), k * d), max(FOLLOWED, 2 * d)
        kept = np.arange(k * d)[None]
        if n and k * d > most:
            kept = np.argpartition(-weights, most)[:, :most]
            weights = weights[runs, kept]
        source = kept // d
        at = source, choice[:, None] if process.c > 1 else 0, kept % d
        slope, mean, cov = branches.slope[at], branches.offset[at], branches.noise[at]
        if process.m:
            mean = mean + np.vecmat(inputs[:, None], slope[..., n:, :])
        if n:
            mean = mean + np.vecmat(belief.mean[runs, source], slope[..., :n, :])
            cov = cov + slope[..., :n, :].mT @ belief.cov[runs, source] @ slope[..., :n, :]
        logs = np.log(weights + 1e-300 * (not n))
        if process.p:
            reading = _joined([values[x] for x in process.signals], len(runs))[:, None]
            # An exact reading must still tell the branches that match it from those that do not.
            floor = (1e-12 * reading) ** 2 + 1e-200
            floor = floor[..., None] * np.eye(process.p)
            W, volume = linalg.whitener(cov[..., n:, n:] + floor)
            error, gain = np.matvec(W, reading - mean[..., n:]), W @ cov[..., n:, :n]
            logs = logs - volume - np.vecdot(error, error) / 2
            mean, cov = mean[..., :n] + np.vecmat(error, gain), cov[..., :n, :n] - gain.mT @ gain
        weights = np.exp(logs - linalg.peak(logs, -1))
        weights /= weights.sum(-1, keepdims=True)
        mode = np.broadcast_to(branches.mode[at], weights.shape)
        probs = np.bincount((k * runs + mode).ravel(), weights.ravel(), k * len(runs)).reshape(
            -1, k
        )
        if not n:
            return belief._replace(probs=probs)
        shares = (mode[:, None] == np.arange(k)[:, None]) * weights[:, None]
        shares /= np.maximum(probs, 1e-300)[..., None]
        merged = shares @ mean
        gap = mean - merged[runs, mode]
        cov = shares @ (cov + linalg.outer(gap, gap)).reshape(*mode.shape, -1)
        return Situation(probs, merged, cov.reshape(-1, k, n, n))


def estimate(task: Task, decision: Decision, law: Law | None) -> CostEstimate:
    """Return the cost of a first decision and then a law, or else the certainty-equivalent rule."""
    sensors = Sensors.of(task)
    assert task.start is not None
    if law is None and sensors.settled(task) and not task.endless:
        return CostEstimate(float(decision.cost))
    loop = ClosedLoop(task)
    process, steps = loop.process, loop.steps
    start = (task.start if loop.seen and sensors.wider else sensors.start(task)).belief
    single = process.d == 1 and start.probs.max() == 1
    if law is not None and single and not start.cov.any() and _noiseless(process, steps):
        return CostEstimate(float(decision.cost))
    gaussian = law is None and single and not process.stage.nonlinear
    work = steps * (process.size / process.c if process.n else process.k * process.d)
    if process.stage.nonlinear:  # users' functions are called for one run at a time
        work += 200 * steps * len(process.stage.nonlinear)
    runs = 1 if gaussian else 2 * int(np.clip(WORK / work, FEWEST_RUNS, MOST_RUNS) / 2)
    steps = 1 if law is None and loop.seen else steps
    rule = loop.certainty_equivalent if law is None else loop.following(law)
    with np.errstate(all="ignore"):
        charges = loop.charges(start, decision, rule, steps, runs, gaussian or not process.n)
        totals = task.discount ** np.arange(steps) @ charges
    rate = 0.0
    if task.endless and task.discount < 1 and steps > 1:
        totals += charges[steps // 2 :].mean(0) * task.discount**steps / (1 - task.discount)
    elif task.endless and task.discount == 1:
        late = charges[max(steps // 2, 1) :]
        excess = float(late[-1, 0] if gaussian else late.mean()) if len(late) else 0.0
        rate = loop.rate + excess * (excess > 1e-9 * abs(totals.mean()) / steps)
    if rate or not np.isfinite(totals).all():
        return CostEstimate(math.inf, 0.0, rate)
    pairs = totals.reshape(min(runs, 2), -1).mean(0)
    return CostEstimate(float(pairs.mean()), float(pairs.std() / len(pairs) ** 0.5))


def steps_followed(task: Task) -> int:
    """Return the horizon, or as much of an infinite one as is simulated."""
    if not task.endless:
        return task.horizon
    fading = math.log(TAIL) / math.log(task.discount) if task.discount < 1 else math.inf
    return math.ceil(min(fading + 1, LONGEST))


def _noiseless(process: StageModel, steps: int) -> bool:
    """Tell whether nothing disturbs the state, so that a known start stays known."""
    n, times = process.n, range(1 if process.task.timeless else steps)
    return not any(process.branches(t).noise[..., :n, :n].any() for t in times)


def _states(slots: Axes, code: np.ndarray) -> dict[Any, Any]:
    return dict(zip(slots, _codes(slots, code), strict=True))


def _codes(slots: Axes, code: np.ndarray) -> tuple[np.ndarray, ...]:
    return np.unravel_index(code, shape(slots)) if slots else ()


def _joined(vectors: list[np.ndarray], runs: int) -> np.ndarray:
    return linalg.join([np.zeros((runs, 0)), *vectors], -1)
