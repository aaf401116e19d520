"""A Gaussian times a factor with narrow peaks, on heavy tails, on a floor or beside each other.

No one grid suits both a peak and what it stands on. So nested windows about each peak take their
shares of the density, each on a grid of its own scale, and `adaptive.moments` takes the rest.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg, tree
from factorgraph.engine.cases import entry
from factorgraph.engine.control import cond, each, loop
from factorgraph.engine.tree import Array
from factorgraph.messages.gaussian import Moments
from factorgraph.nodes.quadrature import adaptive
from factorgraph.nodes.quadrature.adaptive import (
    Estimate,
    LogDensity,
    QuadratureGrid,
    log_normal,
    placed,
)

#: A log factor that bends by this much between neighbouring points is not resolved by them.
BEND = 0.1
#: The most peaks that are followed up from a grid, besides those that are guessed.
MOST_PEAKS = 4
#: Each window about a peak is this much wider than the last, up to so many times the peak.
RATIO, WIDEST = 4.0, 1e8
#: While a peak is sought the factor is raised to this power, which sinks its tails and floor.
POWER = 4.0
#: The points along each axis of the grid that seeks a peak, and the most times that it moves.
SEARCH, MOST_MOVES = {1: 21, 2: 13, 3: 9, 4: 7}, 40
#: A factor that is at its least on this share of a grid is scanned for what rises above that.
FLAT = 0.8
#: That is done up to so many times, at so many points, out to so many standard deviations.
SCANS, SCANNED, SPAN = 32, 512, 6.0
#: A peak whose mass is this many nats below the rest is left out.
SLIGHT = 25.0
#: Only the first two windows can hold the edges of a peak. Others may err by this much more.
LAXER = 4.0


class Starts(NamedTuple):
    """Points (count, n) near which a peak may lie, the `gap` around each, and which to try.

    The climb from each sees no more of the log factor than its `ceiling`.
    """

    points: Array
    gap: Array
    promising: Array
    ceiling: Array

    @classmethod
    def none(cls, count: int, n: int) -> "Starts":
        """Return so many that are not to be tried."""
        return cls(np.zeros((count, n)), np.ones(count), np.zeros(count, bool), np.zeros(count))


class Windows(NamedTuple):
    """`centres` (count, n), `roots` of the precisions (count, n, n), and which are `used`."""

    centres: Array
    roots: Array
    used: Array

    def log_shares(self, index: Array, points: Array) -> tuple[Array, Array]:
        """Return the logs of the shares that one window takes at some points, and leaves."""
        distance = entry(self.roots, index) @ (points - entry(self.centres, index)[:, None])
        t = (distance * distance).sum(0) / (4 if len(points) in adaptive.GRIDS else 1.5)
        taken = np.minimum(np.log1p(t) - t, 0.0)
        return taken, np.log(-np.expm1(taken))

    def log_left(self, count: Array, points: Array) -> Array:
        """Return the log of the share that the first `count` windows leave at some points."""

        def step(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            return state[0] + self.log_shares(i, points)[1], i + 1 >= count

        whole = np.zeros(points.shape[-1])
        return cond(
            count > 0,
            lambda: loop(len(self.used), step, (whole, np.False_), until=lambda x: x[1])[0],
            lambda: whole,
        )


def tilted(
    mean: Array, cov: Array, log_factor: LogDensity, guesses: list[tuple[slice, Array]]
) -> tuple[Array, Array, Array]:
    """Return the log mass, mean and covariance of a Gaussian times any factor.

    `guesses` give values of some components, at which a peak may hide from every grid.
    """
    n, root = len(mean), linalg.root(cov)

    def factor(z: Array) -> Array:
        return log_factor(placed(mean, root, z))

    (points, *_), (log_volumes, *_), *_ = adaptive.grid(n)
    logs = factor(points)
    flat, starts = np.where(logs == logs.min(), 1.0, 0.0).mean() > FLAT, []
    if guesses:
        parts = [_places(mean, cov, root, *guess) for guess in guesses]
        places, partial = (np.concatenate(column) for column in zip(*parts, strict=True))
        starts.append(
            each(len(places), lambda i: _guessed(factor, entry(places, i), entry(partial, i)))
        )
        flat = flat & ~starts[0].promising.any()
    starts.append(cond(~flat, lambda: Starts.none(1, n), lambda: _scanned(factor, points, logs)))
    if n in adaptive.GRIDS:
        starts.append(_on_grid(logs, n))
    every = tree.apply(lambda *parts: np.concatenate(parts), *starts)
    logs = logs + log_normal(points)
    windows = _windows(factor, every, linalg.logsumexp(logs + log_volumes, 0))
    count = windows.used.sum()

    def rest(z: Array) -> Array:
        return factor(z) + log_normal(z) + windows.log_left(count, z)

    logs = logs + windows.log_left(count, points)
    found = adaptive.moments(rest, n, logs)

    def with_peaks() -> Estimate:
        # Scattered points may never settle on what is left around a hole.
        unmoved, settled = Estimate.of(points, logs + log_volumes), ~np.isnan(found.log_total)
        return _within(
            factor, windows, tree.apply(functools.partial(np.where, settled), found, unmoved)
        )

    log_mass, *source = cond(count == 0, lambda: found, with_peaks)
    return log_mass, *Moments(*source).through(root, mean)[:2]


def moments(log_density: LogDensity, n: int, guesses: list[Array]) -> Moments:
    """Return the moments of a density, with any narrow peaks that it has at some `guesses`."""
    _, mean, cov = adaptive.moments(log_density, n)
    if not guesses:
        return Moments(mean, cov)
    W, places = linalg.whitener(cov)[0], np.stack(guesses)

    def log_factor(x: Array) -> Array:
        return log_density(x) - log_normal(W @ (x - mean[:, None]))

    def hides(i: Array) -> Array:
        at = W @ (entry(places, i) - mean)
        root = linalg.cholesky(cov)
        return _guessed(lambda z: log_density(placed(mean, root, z)), at, np.False_).promising

    def again() -> Moments:
        return Moments(*tilted(mean, cov, log_factor, [(slice(0, n), x) for x in guesses])[1:])

    return cond(~each(len(guesses), hides).any(), lambda: Moments(mean, cov), again)


def _gap(z: Array) -> Array:
    """Return about how far apart the points of the first grid are, near some (..., n)."""
    return adaptive.grid(z.shape[-1]).gap * np.sqrt(1.0 + (z * z).max(-1))


def _places(
    mean: Array, cov: Array, root: Array, part: slice, values: Array
) -> tuple[Array, Array]:
    """Return the likeliest standard points (count, n) at which a part has its guessed values.

    Each of a few components may have a peak of its own, so every subset of them is tried. The
    second result tells which points are for those.
    """
    size = len(values)
    subsets = (
        np.indices((2,) * size).reshape(size, -1).T[:0:-1] if size <= 3 else np.ones((1, size))
    )
    chosen = np.where(np.isnan(values), 0.0, subsets)
    offsets = np.where(chosen > 0, values - mean[part], 0.0)[..., None]
    pull = linalg.solve(cov[part, part] * linalg.outer(chosen, chosen), offsets)
    return pull[..., 0] @ root[:, part].T, np.arange(len(subsets)) > 0


def _guessed(factor: LogDensity, guess: Array, partial: Array) -> Starts:
    """Look for a fall from the guess, within a gap of the grid, that then levels off."""
    n, gap = len(guess), _gap(guess)
    steps = np.kron(np.eye(n), RATIO ** np.arange(-6.0, 2.0))
    logs = factor(guess[:, None] + gap * np.hstack([steps, -steps, np.zeros((n, 1))]))
    fall = logs[-1] - logs[:-1].reshape(2, n, -1).mean(0)
    near, far = fall[:, :-1], fall[:, 1:]
    levels = (near > BEND) & ((far < 0.9 * RATIO * near) | (near == np.inf))
    # A ridge must not be left for the higher peak where it crosses another.
    return Starts(guess, gap, levels.any(), np.where(partial, logs[-1], np.inf))


def _scanned(factor: LogDensity, points: np.ndarray, logs: Array) -> Starts:
    """Look at ever more points for one above the factor's floor, and close in on the highest."""
    n, floor = len(points), logs.min()
    strides = max(np.roots([1, *[0] * (n - 1), -1, -1]).real) ** -np.arange(1.0, n + 1)[:, None]

    def looked(turn: Array, state: tuple[Array, ...], centre: Array, span: Array) -> Any:
        kronecker = strides * (turn * SCANNED + np.arange(SCANNED)) % 1
        at = centre[:, None] + span * (2 * kronecker - 1)
        found = factor(at)
        better = found.max() > state[1]
        return np.where(better, at.T[np.argmax(found)], state[0]), np.maximum(found.max(), state[1])

    best = entry(points.T, np.argmax(logs)), logs.max()
    best = loop(
        SCANS,
        lambda i, best: looked(i, best, np.zeros(n), SPAN),
        best,
        lambda best: best[1] > floor,
    )
    gap = _gap(best[0])
    best = loop(
        3,
        lambda i, best: looked(i, best, best[0], gap * 2.0**-i),
        best,
        until=lambda best: (best[1] == floor) | (best[1] > floor + 1),
    )
    gap = gap * 2 * SCANNED ** (-1 / n)
    return Starts(best[0][None], gap[None], (best[1] > floor)[None], np.full(1, np.inf))


def _on_grid(logs: Array, n: int) -> Starts:
    """Return the grid's highest sharp summits, unless the log factor is concave or smooth."""
    (points, *_), *_ = adaptive.grid(n)
    side = adaptive.GRIDS[n][0]
    axis, inner = points[-1, :side], (slice(1, -1),) * n
    share = (axis[1:-1] - axis[:-2]) / (axis[2:] - axis[:-2])
    points = points.reshape(n, *[side] * n)[(slice(None), *inner)].reshape(n, -1)
    near, cube = abs(points).max(0) < 2 * SPAN, logs.reshape([side] * n)
    own = cube[inner].reshape(-1)
    hollow, sharp, summit = False, False, near
    for k in range(n):
        before, after = (
            cube[(*inner[:k], part, *inner[k + 1 :])] for part in (slice(-2), slice(2, None))
        )
        weight = share.reshape(-1, *[1] * (n - 1 - k))
        bend = ((1 - weight) * before + weight * after).reshape(-1) - own
        hollow = hollow | (near & (bend > BEND + 1e-9 * abs(own))).any()
        sharp = sharp | (bend < -BEND)
        summit = summit & (own >= np.maximum(before, after).reshape(-1))

    def highest() -> Starts:
        heights, chosen = np.where(summit & sharp, own + log_normal(points), -np.inf), []
        for _ in range(MOST_PEAKS):
            best = np.argmax(heights)
            at = entry(points.T, best)
            chosen.append(Starts(at, _gap(at), heights.max() > -np.inf, np.float64(np.inf)))
            heights = np.where(np.arange(len(own)) == best, -np.inf, heights)
        return tree.apply(lambda *rows: np.stack(rows), *chosen)

    return cond(~hollow, lambda: Starts.none(MOST_PEAKS, n), highest)


@functools.cache
def _search_grid(n: int) -> QuadratureGrid:
    """Return few points, among them the centre, so that the best one so far is never lost."""
    if n in SEARCH:
        return adaptive.thinning(n, SEARCH[n], 2.2, 1)
    points, log_volumes, _, gap = adaptive.scattered(n, 1024)
    points[..., 0], log_volumes[..., 0] = 0.0, log_volumes.min()
    return QuadratureGrid(points, log_volumes, np.zeros((1, 1024)), gap)


def _climbed(factor: LogDensity, start: Starts) -> tuple[Array, Array, Array]:
    """Return the centre of the nearest peak, a root of its spread, and whether it was found."""
    grid = _search_grid(n := len(start.points))

    def move(_: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
        centre, root, _ = state

        def sharpened(points: Array) -> Array:
            z = placed(centre, root, points)
            return POWER * np.minimum(factor(z), start.ceiling) + log_normal(z)

        seen = grid.visit(0, sharpened)[0]
        found = (seen.narrowest > 0.7) & (seen.mean @ seen.mean + np.trace(seen.cov) < 1.7 * n)
        found = found & (seen.log_total > -np.inf)
        return centre + seen.mean @ root, seen.next_root(root, grid.gap / 2), found

    state = start.points, start.gap / 3 * np.eye(n), np.False_
    return loop(MOST_MOVES, move, state, until=lambda state: state[2])


def _windows(factor: LogDensity, starts: Starts, log_rest: Array) -> Windows:
    """Return the windows about the peaks that the starts lead to, the smallest first."""
    count, n = starts.points.shape
    ratio = RATIO if n in adaptive.GRIDS else RATIO**0.5
    widths = ratio ** np.arange(np.log(WIDEST) / np.log(ratio))
    none = Windows(np.zeros((count, n)), np.zeros((count, n, n)), np.zeros(count, bool))

    def follow(i: Array, peaks: Windows) -> Windows:
        def added() -> Windows:
            centre, root, found = _climbed(factor, tree.apply(lambda x: entry(x, i), starts))
            root, at = POWER**0.5 * root, centre[:, None]
            log_mass = (factor(at) + log_normal(at))[0] + np.log(linalg.diagonal(root)).sum()
            apart = (np.matvec(peaks.roots, centre - peaks.centres) ** 2).sum(-1)
            sizes = np.log(linalg.diagonal(peaks.roots) * linalg.diagonal(root))
            known = peaks.used & (apart < 1) & (abs(sizes).max(-1) < 1)
            new = found & ~known.any() & (log_mass > log_rest - SLIGHT)
            here = new & (np.arange(count) == i)
            return Windows(
                np.where(here[:, None], centre, peaks.centres),
                np.where(here[:, None, None], linalg.upper_inverse(root).T, peaks.roots),
                peaks.used | here,
            )

        return cond(entry(starts.promising, i), added, lambda: peaks)

    def nested() -> Windows:
        centres, roots, used = loop(count, follow, none)
        roots = roots[:, None] / widths[:, None, None]
        # The widest window is the first that the grid of the rest can resolve.
        sharpness = np.sqrt((roots * roots).sum((-2, -1)) / n) * _gap(centres)[:, None]
        narrow = (sharpness[:, :1] > 0.25) & (sharpness > 0.2)
        volume = np.where(used[:, None] & narrow, -np.log(linalg.diagonal(roots)).sum(-1), np.inf)
        order = np.argsort(volume.reshape(-1), stable=True)
        return Windows(
            entry(centres, order // len(widths)),
            entry(roots.reshape(-1, n, n), order),
            entry(volume.reshape(-1), order) < np.inf,
        )

    unused = tree.apply(lambda x: np.repeat(x, len(widths), 0), none)
    return cond(~starts.promising.any(), lambda: unused, nested)


def _within(factor: LogDensity, windows: Windows, rest: Estimate) -> Estimate:
    """Add to the `rest` what each window takes of that which the narrower ones leave."""
    n, count = len(rest.mean), windows.used.sum()
    grid, nothing = adaptive.grid(n), Estimate.nothing(n)

    def add(i: Array, state: tuple[Estimate, Array]) -> tuple[Estimate, Array]:
        # The grid follows the window times the Gaussian.
        own, at = entry(windows.roots, i), entry(windows.centres, i)
        cov = linalg.solve(own.T @ own + np.eye(n), np.eye(n))
        centre, root = at - cov @ at, linalg.cholesky(cov)

        def share(points: Array) -> Array:
            z = placed(centre, root, points)
            return factor(z) + log_normal(z) + windows.log_shares(i, z)[0] + windows.log_left(i, z)

        def copy(turn: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
            seen, error, _ = grid.visit(turn, share)
            return state[0].plus(seen), turn + 1.0, np.maximum(state[2], error)

        def settled(state: tuple[Any, ...]) -> Array:
            return state[2] < adaptive.TOLERANCE * np.where(i < 2, 1.0, LAXER) * state[1]

        zero = np.float64(0)
        pooled, copies, _ = loop(len(grid.points), copy, (nothing, zero, zero), until=settled)
        pooled = pooled._replace(log_total=pooled.log_total - np.log(copies))
        return state[0].plus(pooled.through(root, centre)), i + 1 >= count

    return loop(len(windows.used), add, (rest, np.False_), until=lambda state: state[1])[0]
