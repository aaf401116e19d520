"""Partially observed decision processes: point-based backups, and bounds on the optimum.

A belief b is a row of probabilities over the states. A step has `moves` M[a, o, s, s'], the chance
of the next state and reading, and `costs` c[a, s].

The upper bound is the cost of a plan that is found by backups at sampled beliefs (Pineau, Gordon
and Thrun 2003). It is ``min(alphas @ b)``, where each row is one plan's cost from each state. The
lower bound is the better of two relaxations, in which the controller is told more than it can see.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.layout.sliced.messages import shape
from factorgraph.messages import discrete
from factorgraph.messages.nonlinear import quadrature
from factorgraph.schedules.planning.bellman.stage_model import Branches, StageModel

#: For each round: the beliefs to add, and the entries that the delayed bound may have.
ROUNDS = ((96, 2e4), (96, 3e5), (256, 3e6), (512, 5e7))
#: About how many numbers one bound, or one backup's scores, may work through.
WORK = 3e8
#: The delayed bound works through this many numbers at a time, which stay in the cache.
BLOCK = 100_000
#: Up to this many states, the beliefs include certainty about each.
MOST_CORNERS = 128
#: Beliefs are sampled this many steps ahead.
DEPTH = 40
#: Real readings are sorted into this many cells.
CELLS = 12


class Stretch(NamedTuple):
    """Some successive steps that are alike."""

    steps: int
    moves: np.ndarray
    costs: np.ndarray


class Solution(NamedTuple):
    """The first step, the plans that can follow it, and a lower bound at the start."""

    costs: np.ndarray
    futures: np.ndarray
    lower: float

    def options(self, belief: np.ndarray) -> np.ndarray:
        """Return each action's cost, with the best plan after each reading."""
        return self.costs @ belief + (belief @ self.futures).min(-1).sum(-1)


def stretches(process: StageModel) -> list[Stretch]:
    """Return a process's steps, from the last to the first."""
    task, found, last = process.task, list[Stretch](), None
    for t in reversed(range(task.horizon)):
        branches = process.branches(t)
        if branches is last:
            found[-1] = found[-1]._replace(steps=found[-1].steps + 1)
            continue
        moves = found[-1].moves if found and task.timeless else _moves(process, branches)
        found.append(Stretch(1, moves, branches.cost.value.T))
        last = branches
    if task.endless:  # so long that the discount leaves nothing of the rest
        return [found[0]._replace(steps=math.ceil(math.log(1e-13) / math.log(task.discount)))]
    return found


def solve(
    steps: Sequence[Stretch],
    discount: float,
    start: np.ndarray,
    tol: float | None,
    reported: bool = False,
) -> Solution:
    """Add beliefs until the bounds at `start` are within `tol`; with None, take one round.

    Unless the lower bound is to be `reported`, the last round does not improve it.
    """
    rng, (actions, readings, states, _) = np.random.default_rng(0), steps[0].moves.shape
    points = np.vstack([start, np.eye(states if states <= MOST_CORNERS else 0, states)])
    alphas, lower, delay = None, -math.inf, 0
    first, best, upper, stalled = steps[-1], None, math.inf, False
    later = [*steps[:-1], first._replace(steps=first.steps - 1)]
    for i, (count, entries) in enumerate(ROUNDS):
        # More beliefs are no use if the last ones gained little; the gap is then the bound's.
        work = (len(points) + count) * actions * readings * (10 * (len(points) + count) + states**2)
        if i and (stalled or work > WORK):
            count = 0
        if count:
            points = _more(points, count, steps, discount, alphas, rng)
            alphas = _plans(later, discount, points, np.zeros((len(points), states)))
            found = Solution(
                first.costs, discount * first.moves @ np.unique(alphas[0], axis=0).T, 0
            )
            if best is None or found.options(start).min() <= best.options(start).min():
                best = found
        assert best is not None and alphas is not None
        if tol is None or (i + 1 == len(ROUNDS) and not reported):
            break
        upper, before = best.options(start).min(), upper
        stalled = i > 1 and before - upper < tol / 4 * abs(upper)
        # The first rounds are cheap, so they aim at more than was asked.
        slack = abs(upper) * (tol if i > 1 else tol / 5)
        if upper - lower > slack and delay < (delay := _delay(steps, entries)):
            lower = max(lower, _delayed(steps, discount, start, delay, slack / 20))
        if upper - lower > 1e-9 * abs(upper) and count:
            lower = max(lower, _sawtooth(steps, discount, points, alphas[0], slack / 100))
        if upper - lower <= slack:
            break
    assert best is not None
    return best._replace(lower=min(lower, best.options(start).min()))


def _plans(
    steps: Sequence[Stretch], discount: float, points: np.ndarray, alphas: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a plan for each point, as its cost from each state, and its first action.

    While backups gain nothing they are spaced out, and between them the plans keep their links.
    """
    inner, action = points + 1e-9, np.zeros(len(points), int)  # no reading is then impossible
    for count, moves, costs in steps:
        wait, scale = 1, np.ptp(costs) + 1e-300
        follow: Callable[[np.ndarray], np.ndarray] | None = None
        while count:
            _, distinct = np.unique(alphas, axis=0, return_index=True)
            scores = (inner @ each for each in moves @ alphas[distinct].T)
            links, least = zip(*((x.argmin(-1), x.min(-1).sum(0)) for x in scores), strict=True)
            action = (costs @ inner.T + discount * np.array(least)).argmin(0)
            chosen = distinct[np.array(links)[action, :, np.arange(len(points))]]
            held = follow(alphas) if follow else None
            follow = functools.partial(_follow, moves, costs, discount, action, chosen)
            alphas, count = follow(alphas), count - 1
            gain = math.inf if held is None else np.vecdot(points, held - alphas).mean()
            wait = 2 * wait if gain < 1e-4 * scale else wait + 1 if wait > 1 else 1
            wait += (wait == 1) and steps[0].steps - count > DEPTH
            skipped = min(wait - 1, max(count - DEPTH // 2, 0))
            alphas = _repeated(follow, alphas, skipped, discount, 1e-10 * scale, np.max)
            count -= skipped
    return alphas, action


def _follow(
    moves: np.ndarray,
    costs: np.ndarray,
    discount: float,
    action: np.ndarray,
    links: np.ndarray,
    alphas: np.ndarray,
) -> np.ndarray:
    """Return the costs of plans that take an `action`, then go on by `links` (plan, reading)."""
    found = costs[action]
    for a in np.unique(action):
        found[action == a] += discount * (alphas[links[action == a].T] @ moves[a].mT).sum(0)
    return found


def _repeated(
    step: Callable[[np.ndarray], np.ndarray],
    value: np.ndarray,
    count: int,
    discount: float,
    slack: float,
    side: Callable[[np.ndarray], float],
    unit: np.ndarray | None = None,
    most: float = math.inf,
) -> np.ndarray:
    """Return a bound on `count` backups, by their least or greatest change (MacQueen's bounds).

    It stops once those agree to within `slack`, or after `most`. A constant counts `unit` times.
    """
    for done in range(1, count + 1):
        value, before, left = step(value), value, count - done
        if done > 8 and done % 4 and done < most:
            continue
        change = value - before
        if unit is not None:
            change = change[unit > 0] / unit[unit > 0]
        rest = left if discount == 1 else discount * (1 - discount**left) / (1 - discount)
        if np.ptp(change) * rest <= slack or done >= most:
            return value + side(change) * rest * (1 if unit is None else unit)
    return value


def _delay(steps: Sequence[Stretch], entries: float) -> int:
    """Return the longest delay whose bound works through only so many entries in a step."""
    actions, readings, states, _ = steps[0].moves.shape
    delay = int(math.log(max(entries / states / actions, 1), max(actions * readings, 2)))
    return min(max(delay, entries == ROUNDS[-1][1]), sum(each.steps for each in steps), 12)


def _delayed(
    steps: Sequence[Stretch], discount: float, start: np.ndarray, delay: int, slack: float
) -> float:
    """Return the least cost if each state were revealed `delay` steps late.

    Q[a, h, s] is the cost from state s, times the chance of the history h of readings and actions
    since, latest first, if a comes next. A delay of one gives Hauskrecht's fast informed bound.
    """
    actions, readings, states, _ = steps[0].moves.shape
    mass = np.zeros((actions, *(readings, actions) * (delay - 1), states))
    mass[:, *(0, slice(None)) * (delay - 1)] = 1.0  # past the horizon nothing is read
    Q, size = np.zeros(mass.shape), mass.size * actions * readings

    def earlier(M: np.ndarray, Q: np.ndarray) -> np.ndarray:
        """Add a step at the far end of each history, and choose the action at its near end."""
        rows = Q.reshape(actions, readings if delay > 1 else 1, -1, states)
        blocks = np.array_split(rows, min(rows.shape[2], 1 + size // BLOCK), 2)
        products = ((x.reshape(-1, states) @ M).reshape(actions, readings, -1) for x in blocks)
        return np.concatenate([x.min(0).sum(0) for x in products]).reshape(Q.shape)

    def backup(M: np.ndarray, paid: np.ndarray, Q: np.ndarray) -> np.ndarray:
        return paid + discount * earlier(M, Q)

    for count, moves, costs in steps:
        M = moves.transpose(3, 1, 0, 2).reshape(states, -1)
        for _ in range(min(count, delay)):
            mass = earlier(M, mass)
            Q = backup(M, mass * costs, Q)
        step = functools.partial(backup, M, mass * costs)
        Q = _repeated(step, Q, count - delay, discount, slack, np.min, mass, 4 * WORK / size)
    found = Q @ start
    for _ in range(delay - 1):
        found = found.min(0).sum(0)
    return float(found.min())


def _sawtooth(
    steps: Sequence[Stretch], discount: float, points: np.ndarray, alphas: np.ndarray, slack: float
) -> float:
    """Return the least cost if each next belief were split into one of the points and certainties.

    The points are the start, each certain belief, and others. `alphas` tell which split is best.
    """
    actions, readings, states, _ = steps[0].moves.shape
    size, kinds = len(points) * actions * readings, len({id(each.moves) for each in steps})
    if kinds * size * points.size > WORK or states > MOST_CORNERS:
        return -math.inf
    corners, value, last = slice(1, states + 1), np.zeros(len(points)), None
    guess = (points @ alphas.T).min(-1)
    bulge = np.maximum(guess - points @ guess[corners], 0.0)

    def backup(
        ahead: np.ndarray, to: np.ndarray, share: np.ndarray, *rest: np.ndarray
    ) -> np.ndarray:
        paid, value = rest
        above = (share * (value - points @ value[corners])[to]).sum(1)
        return (paid + discount * (ahead @ value[corners] + above)).min(0)

    for count, moves, costs in steps:
        if moves is not last:
            ahead, last = points @ moves, moves
            shares = np.full((*ahead.shape[:-1], len(points)), np.inf)
            with np.errstate(all="ignore"):
                for s in range(states):
                    np.fmin(shares, ahead[..., s, None] / points[:, s], out=shares)
            to = (shares * bulge).argmax(-1)
            split = ahead.sum(1), to, np.take_along_axis(shares, to[..., None], -1)[..., 0]
        step = functools.partial(backup, *split, costs @ points.T)
        value = _repeated(step, value, count, discount, slack, np.min, most=WORK / size / 10)
    return float(value[0])


def _more(
    points: np.ndarray,
    count: int,
    steps: Sequence[Stretch],
    discount: float,
    plans: tuple[np.ndarray, np.ndarray] | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """Add beliefs that are met from the first point, under the best plans so far and at random."""
    ahead = [each.moves for each in steps[::-1] for _ in range(min(each.steps, DEPTH))]
    beliefs, runs = np.tile(points[0], (count, 1)), np.arange(count)
    action, met, weights = rng.integers(len(ahead[0]), size=count), [], []
    for t in range(DEPTH):
        moves = ahead[min(t, len(ahead) - 1)]
        if plans is not None:
            action = plans[1][(beliefs @ plans[0].T).argmin(-1)]
        other = rng.random(count) < (0.5 if plans is None else 0.2)
        action = np.where(other, rng.integers(len(moves), size=count), action)
        joint = (beliefs @ moves)[action, :, runs]
        beliefs = joint[runs, discrete.draw(joint.sum(-1), rng.random(count))]
        beliefs = beliefs / beliefs.sum(-1, keepdims=True)
        met.append(beliefs)
        weights += [discount**t / (1 + t) * (1.0 if t < len(ahead) else 0.05)] * count
    every = np.vstack([points, *met])
    _, first, which = np.unique(every.round(7), axis=0, return_index=True, return_inverse=True)
    often = np.bincount(which[len(points) :], weights, len(first)) * (first >= len(points))
    order = np.argsort(-often / rng.exponential(size=len(first)))[: min(count, np.sum(often > 0))]
    return np.vstack([points, every[first[order]]])


def _moves(process: StageModel, branches: Branches) -> np.ndarray:
    """Return M[a, o, s, s'], less any reading that never occurs."""
    k, c, symbols = process.k, process.c, math.prod(shape(process.symbols))
    cells = _cells(branches) if process.p else np.ones((1, 1, 1, 1))
    source, action = np.arange(k)[:, None, None], np.arange(c)[:, None]
    at = (((action * symbols + branches.symbol) * k + source) * k + branches.mode).ravel()
    weights = (branches.probs[..., None] * cells).reshape(len(at), -1)
    found = np.stack(
        [np.bincount(at, x, c * symbols * k * k).reshape(c, -1, k, k) for x in weights.T], 1
    )
    # Products of far smaller chances would be subnormal, on which arithmetic is very slow.
    found = np.where(found > 1e-30, found, 0.0).reshape(c, -1, k, k)
    return found[:, found.any((0, 2, 3))]


def _cells(branches: Branches) -> np.ndarray:
    """Return each branch's chance of each cell. A cell holds readings that say much the same."""
    p = branches.offset.shape[-1]
    every = np.concatenate([branches.offset, branches.noise.reshape(*branches.probs.shape, -1)], -1)
    kinds, which = np.unique(every.reshape(-1, p + p * p), axis=0, return_inverse=True)
    mean, cov = kinds[:, :p], kinds[:, p:].reshape(-1, p, p)
    nodes = quadrature.scattered(p, max(16, min(1024, 2**20 // len(kinds) ** 2)))
    with np.errstate(all="ignore"):
        readings = nodes.placed(mean, linalg.root(cov)).mT.reshape(-1, 1, p)
        floor = (1e-12 * abs(readings).max((0, 1))) ** 2 + 1e-200
        W, volume = linalg.whitener(cov + np.diag(floor))
        errors = np.matvec(W, readings - mean)
        logs = -volume - np.vecdot(errors, errors) / 2
    says = np.exp(logs - linalg.logsumexp(logs, -1, keepdims=True))
    cells = [says]
    for _ in range(CELLS - 1):  # halve the cell that loses the most, along its longest direction
        cell = cells.pop(int(np.argmax([len(x) * x.var(0).sum() for x in cells])))
        gaps = cell - cell.mean(0)
        side = gaps @ np.linalg.eigh(gaps.T @ gaps)[1][:, -1] > 0
        cells += [x for x in (cell[side], cell[~side]) if len(x)]
    chances = np.stack([cell.sum(0) for cell in cells], -1)
    return (chances / chances.sum(-1, keepdims=True))[which].reshape(*branches.probs.shape, -1)
