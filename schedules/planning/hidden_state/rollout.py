"""Closed-loop runs of a linear plant with hidden modes, after each of several first inputs.

A run filters its readings, and applies the certainty-equivalent input. It is charged its regret:
what each input costs beyond the best one for each mode, averaged over the belief. All runs share
the filter's covariances, which leave out how far merged means lie apart. So a run's step is a few
products with vectors, and the runs lie along the last axis, which compiles to vector code.

The sizes k, d, n, m and p are those of `bellman.stage_model`.
"""

from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg, tree
from factorgraph.engine.control import loop
from factorgraph.engine.program import Edge, Program
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Array, Spec
from factorgraph.engine.wiring import wire
from factorgraph.messages import discrete, mixture
from factorgraph.schedules.planning.bellman.rules import Limits, Situation
from factorgraph.schedules.planning.bellman.stage_model import Branches, StageModel

#: The most steps and runs after each first input, and about how many products all may take.
STEPS, RUNS, WORK = 20, 64, 4e6
FEWEST_STEPS, FEWEST_RUNS = 8, 16


class Regret(NamedTuple):
    """An input u costs ``e' hessian e / 2`` more than the best, where ``e = u - step - gain @ x``.

    `step` and `gain` are over (steps, k), and `hessian` over (k).
    """

    step: Array
    gain: Array
    hessian: Array


class RandomDraws(NamedTuple):
    """Uniform numbers (1 + steps, runs) for modes, and normal ones (1 + steps, runs, n + p).

    The first row is for the start. The second half of the runs has the first's noise, negated.
    """

    uniform: Array
    normal: Array


class Rollouts:
    """The program that runs the loop, for one form of stage and a number of first inputs."""

    def __init__(self, process: StageModel, tries: int, longest: int) -> None:
        k, d, n, m, width = process.k, process.d, process.n, process.m, process.n + process.p
        room = WORK / tries / (k * d * (width * (1 + width + m) + k * (1 + n) + 40))
        self.steps = steps = min(longest, int(np.clip(room / RUNS, FEWEST_STEPS, STEPS)))
        pairs = int(np.clip(room / steps, FEWEST_RUNS, RUNS)) // 8 * 4
        rng = np.random.default_rng(0)
        uniform = (rng.permuted(np.tile(np.arange(pairs), (1 + steps, 1)), axis=1) + 0.5) / pairs
        uniform[1:] += rng.uniform(-0.5, 0.5, (steps, pairs)) / pairs
        normal = rng.standard_normal((1 + steps, pairs, width))
        self._draws = RandomDraws(np.tile(uniform, 2), np.hstack([normal, -normal]))
        likes = {
            "first inputs": Spec((tries, m)),
            "start": Situation(Spec((k,)), Spec((k, n)), Spec((k, n, n))),
            "plant": tree.spec_of(plant_of(process)),
            "regret": Regret(Spec((steps, k, m)), Spec((steps, k, m, n)), Spec((k, m, m))),
            "limits": Limits(Spec((m,)), Spec((m,))),
            "discount": Spec(),
            "draws": tree.spec_of(self._draws),
        }
        self._given = [Edge(name, like) for name, like in likes.items()]
        self._paid = Edge("regret of each run", Spec((tries, 2 * pairs)))
        self.runner = Runner(Program([wire("run the loop", regrets, self._given, self._paid)]))

    def __call__(self, *given: Any, compiled: bool | None) -> np.ndarray:
        """Return `regrets`, given all its arguments but the draws."""
        messages = dict(zip(self._given, (*given, self._draws), strict=True))
        workspace = self.runner.workspace({}, messages)
        self.runner.run(workspace, compiled)
        return workspace[self._paid]


def plant_of(process: StageModel) -> Branches:
    """Return the first step's branches (k, d), which the runs take at every step."""
    return tree.apply(lambda x: x[:, 0], process.dynamics(0))


def regrets(
    tries: Array,
    start: Situation,
    plant: Branches,
    regret: Regret,
    limits: Limits,
    discount: Array,
    draws: RandomDraws,
) -> Array:
    """Return the discounted regret (tries, runs). Every first input meets the same noise."""
    (k, d), n, runs = plant.probs.shape, start.mean.shape[-1], draws.uniform.shape[-1]
    count, noise = len(tries) * runs, linalg.root(plant.noise)
    leads = np.where(plant.mode.reshape(-1) == np.arange(k)[:, None], 1.0, 0.0)

    def repeated(values: Array) -> Array:
        """Give each first input the same values (..., runs)."""
        return np.tile(values, len(tries))

    def wishes(t: Array, mean: Array) -> Array:
        return regret.step[t][..., None] + regret.gain[t] @ mean

    def charge(probs: Array, wished: Array, inputs: Array) -> Array:
        gap = inputs - wished
        return 0.5 * (probs[:, None] * gap * (regret.hessian @ gap)).sum((0, 1))

    def step(t: Array, now: tree.Tree) -> tree.Tree:
        (mode, state, inputs), (probs, mean), (prior, cov), weight, paid = now
        at = mode, discrete.draw(plant.probs[mode], draws.uniform[t + 1])
        offset = plant.offset[at] + np.vecmat(draws.normal[t + 1], noise[at])
        slope = repeated(np.moveaxis(plant.slope[at], 0, -1))
        ahead = repeated(offset.mT) + (slope * np.concatenate([state, inputs])[:, None]).sum(0)
        state, reading = ahead[:n], ahead[n:]

        update, volume, cov = _kalman_update(plant, cov, reading)
        found = update @ linalg.join([np.ones((1, count)), mean, inputs, reading], -2, 2)
        found = found.reshape(k * d, -1, count)
        fits = plant.symbol.reshape(-1, 1) == repeated(plant.symbol[at])
        weights = np.where(fits, (probs[:, None] * plant.probs[..., None]).reshape(k * d, -1), 0.0)
        logs = -volume.reshape(-1, 1) - 0.5 * (found[:, n:] * found[:, n:]).sum(1)
        logs = np.where(weights > 0, logs, -np.inf)
        weights = weights * np.exp(logs - linalg.peak(logs, 0))
        weights = weights * (1 / np.maximum(weights.sum(0), 1e-300))
        probs = leads @ weights
        mean = (leads @ (weights[:, None] * found[:, :n]).reshape(k * d, -1)).reshape(k, n, count)
        mean = mean * (1 / np.maximum(probs, 1e-300))[:, None]
        shares = leads * (prior[:, None] * plant.probs).reshape(-1)
        cov = (mixture.shares(shares, (1,)) @ cov.reshape(k * d, -1)).reshape(k, n, n)

        wished = wishes(t + 1, mean)
        inputs = _compromise(probs, regret.hessian, wished)
        inputs = np.clip(inputs, limits.lower[:, None], limits.upper[:, None])
        paid = paid + weight * charge(probs, wished, inputs)
        truth = plant.mode[at], state, inputs
        return truth, (probs, mean), (shares.sum(1), cov), weight * discount, paid

    mode = discrete.draw(start.probs, draws.uniform[0])
    state = start.mean[mode] + np.vecmat(draws.normal[0, :, :n], linalg.root(start.cov)[mode])
    inputs = np.repeat(tries.mT, runs, -1)
    probs, mean = (np.broadcast_to(x[..., None], (*x.shape, count)) for x in start[:2])
    paid = charge(probs, wishes(0, mean), inputs)
    first = (mode, repeated(state.mT), inputs), (probs, mean), start[::2], discount, paid
    return loop(len(regret.step) - 1, step, first)[-1].reshape(len(tries), runs)


def _kalman_update(plant: Branches, cov: Array, reading: Array) -> tuple[Array, Array, Array]:
    """Return each branch's update, half the log determinant of its readings, and its covariance.

    The update (k, d (n + p), 1 + n + m + p) takes one, the mean, the inputs and the readings to the
    next mean and the whitened errors.
    """
    (k, n, _), p = cov.shape, len(reading)
    moved = plant.slope[..., :n, :]
    cov = plant.noise + moved.mT @ cov[:, None] @ moved
    # An exact reading must still tell the branches that match it from those that do not.
    floor = ((1e-12 * abs(reading).max(-1)) ** 2 + 1e-200) * np.eye(p)
    W, volume = linalg.whitener(cov[..., n:, n:] + floor)
    gain = W @ cov[..., n:, :n]
    ahead = linalg.join([plant.offset[..., None], plant.slope.mT, np.eye(n + p, p, -n) * -1], -1, 2)
    error = -W @ ahead[..., n:, :]
    update = linalg.join([ahead[..., :n, :] + gain.mT @ error, error], -2, 2)
    return update.reshape(k, -1, update.shape[-1]), volume, cov[..., :n, :n] - gain.mT @ gain


def _compromise(probs: Array, hessian: Array, wished: Array) -> Array:
    """Return the inputs (m, runs) of least mean regret, by Gauss-Jordan elimination in each run."""
    k, m, count = wished.shape
    bend = (hessian.reshape(k, -1).mT @ probs).reshape(m, m, count)
    rows = np.concatenate([bend, (probs[:, None] * (hessian @ wished)).sum(0)[:, None]], 1)
    for i in range(m):
        pivot = rows[i] * np.where(rows[i, i] > linalg.ROUND_OFF * bend[i, i], 1 / rows[i, i], 0.0)
        rows = np.where(np.arange(m)[:, None, None] == i, pivot, rows - rows[:, i, None] * pivot)
    return rows[:, m]
