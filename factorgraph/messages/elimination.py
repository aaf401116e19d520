"""Conditioning Gaussians: the one step behind filtering, smoothing and the evidence.

Three correlated vectors are rewritten on new independent sources::

    observed = mean + e @ T                    e: the innovation, fixed by the data
    kept     = mean + e @ gain + z @ root      z: all that the future depends on
    others   = mean + e @ pull + z @ carry + noise

The second line is the Kalman update. The third is the conditional that smoothing needs: given the
posterior of z it gives that of the others, and it inverts no state covariance.

One Cholesky factorisation of the joint covariance yields all of it. Where that would lose digits
or meet a flat or singular direction, reflections of the roots yield the same matrices instead.
Where exact readings use up all the new noise, as in an ARMA model, one reflection for each will do.
Many readings with independent noise go first, in information form; see `independent_readings`.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.control import cond
from factorgraph.engine.linalg import diagonal, join, outer
from factorgraph.engine.tree import Array
from factorgraph.messages import point_masses
from factorgraph.messages.gaussian import (
    PAST,
    Gaussian,
    Moments,
    Root,
    Rooted,
    cleared,
    free_through,
    stack,
    total,
)
from factorgraph.messages.independent_readings import IndependentReadings, shared_sources
from factorgraph.messages.reflection import Triangle, after_readings, flat_lengths, triangularise

#: The covariance route serves while conditioning leaves every variance this share of what it was.
WELL_CONDITIONED = 1e-6
#: It also needs each reading's variance to be under this many times that given the other readings.
COLLINEAR = 1e4
#: What is left of a root counts as zero under this share of the noise that one step adds.
VANISHED = 1e-20
HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Factors(NamedTuple):
    """The matrices of the module's equations. They depend on no mean and no reading."""

    whitener: Array  # inv(T)
    random: Array  # which innovations are standard normal
    certain: Array  # which readings are already known exactly
    log_scale: Array  # infinite where round-off leaves in doubt whether a flat direction is seen
    resolved: Array  # how many flat entries the readings fix
    gain: Array
    root: Array
    flat: Array
    pull: Array
    carry: Array
    noise: Array
    free: Array
    past_root: Array


class Update(NamedTuple):
    """The result of `condition`.

    `others` holds the moments of the other vector where z is zero; see `given`.
    """

    log_likelihood: Array
    kept: Root
    others: Moments
    carry: Array
    innovation: Array
    resolved: Array
    past: Rooted | None = None

    def given(self, source: Moments | Rooted) -> Moments:
        """Return the moments of the other vector, given those of the kept vector's source."""
        moved = source.through(self.carry, self.others.mean)
        free = [each for each in (moved.free, self.others.free) if each is not None]
        return Moments(moved.mean, moved.cov + self.others.cov, total(free, None))


class Conditioning(NamedTuple):
    """The task of conditioning on ``residual = 0``.

    Attributes
    ----------
    residual
        Prediction less reading, (..., p).
    kept, others
        See the module's equations.
    seen
        Which components of `residual` count; all by default.
    rivals
        How many of the last leading axes are modes that compete. One that predicts a reading
        exactly outweighs any that only gives it a density, in any units.
    later
        The posterior of z, if it is known already. `Update.others` then includes it.
    past
        With a `Rooted` for `later`: how many leading components of `others` are a standard normal
        source. Their posterior comes back apart, as `Update.past`.
    reading
        The reading within `residual`, if it is at hand. What it fixes then keeps all its digits.
    independent
        Whether the readings' noises are expected to be independent. That only saves time, but the
        `Factors` may then lack a whitener.
    """

    residual: Gaussian
    kept: Gaussian
    others: Gaussian
    seen: Array = None
    rivals: int = 0
    later: Any = None
    past: int = 0
    reading: Array = None
    independent: bool = False

    def counted(self, values: Array) -> Array:
        """Return values (..., p) with zeros for the components that are not seen."""
        return values if self.seen is None else np.where(self.seen, values, 0.0)


def condition(
    residual: Gaussian, kept: Gaussian | None = None, seen: Array = None, rivals: int = 0
) -> Update:
    """Condition on ``residual = 0``; see `Conditioning`."""
    return solved(Conditioning(residual, kept or stack([]), stack([]), seen, rivals))[0]


def solved(task: Conditioning) -> tuple[Update, Factors]:
    """Return the result of a conditioning, and its matrices."""
    residual, kept, others, seen, rivals, later, past, reading, independent = task

    def whitened() -> tuple[Array, Array, Array]:
        innovation = np.vecmat(miss, factors.whitener)
        surprise = np.where(factors.random, innovation, 0.0)
        return innovation, surprise, (surprise * surprise).sum(-1)

    miss = task.counted(-residual.mean)
    if shared := independent and shared_sources(residual, kept.roots | others.roots):
        many = IndependentReadings(residual, shared, seen, WELL_CONDITIONED)
        regular, quick = _by_information(task, many)
        factors = cond(regular, lambda: quick, lambda: _factored(task)[1])
        found = many.innovations(miss)
        innovation, surprise, square = cond(regular, lambda: found, whitened)
    else:
        regular, factors = _factored(task)
        innovation, surprise, square = whitened()
    log_likelihood = factors.log_scale - 0.5 * square
    mean = kept.mean + np.vecmat(innovation, factors.gain)

    def checked() -> tuple[Array, Array]:
        terms = np.vecmat(task.counted(residual.extent.mean), abs(factors.whitener))
        # A mean that is now known exactly must not keep round-off for a later reading to trip on.
        extent = kept.extent.mean + np.vecmat(terms, abs(factors.gain))
        read: Array = 0.0
        if reading is not None:
            read = np.vecmat(np.vecmat(task.counted(reading), factors.whitener), factors.gain)
        known = (factors.root == 0).all(-2) & (cleared(mean - read, 1e-2 * extent) == 0)
        found = point_masses.weighed(log_likelihood, factors.certain, innovation, terms, rivals)
        return found, np.where(known, read, mean)

    log_likelihood, mean = cond(regular, lambda: (log_likelihood, mean), checked)
    rest, free = others.mean + np.vecmat(innovation, factors.pull), factors.free
    if later is not None:
        rest = rest + np.vecmat(later.mean, factors.carry)
        if later.free is not None:
            free = free_through(later.free, factors.carry) + (0.0 if free is None else free)
    earlier = None
    if past:
        flat, free = (
            (None, None) if free is None else (free[..., :past, :past], free[..., past:, past:])
        )
        earlier, rest = Rooted(rest[..., :past], factors.past_root, flat), rest[..., past:]
    update = Update(
        log_likelihood,
        Root(mean, factors.root, factors.flat),
        Moments(rest, factors.noise, free),
        factors.carry,
        surprise,
        factors.resolved,
        earlier,
    )
    return update, factors


def _factored(task: Conditioning) -> tuple[Array, Factors]:
    """Return whether the covariance route served, and the matrices."""
    if not task.rivals and _has_few_sources(task):
        return np.False_, _by_reflection(task, few_sources=True)
    regular, quick = _by_cholesky(task)
    return regular, cond(regular, lambda: quick, lambda: _by_reflection(task, few_sources=False))


def _has_few_sources(task: Conditioning) -> bool:
    """Tell whether a few readings, with no noise of their own, use up all the new sources."""
    residual, kept, others, seen, *_ = task
    p, n = residual.size, kept.size
    own = [root for source, root in residual.roots.items() if source not in kept.roots]
    if not 0 < p <= max(n // 3, 1) or not n or any(root.shape[-2] for root in own):
        return False
    arrays = [root for vector in (residual, kept, others) for root in vector.roots.values()]
    single = all(root.ndim == 2 for root in arrays) and np.ndim(seen) <= 1
    return single and 0 < sum(root.shape[-2] for root in kept.roots.values()) <= n + p


def _without_vanished(factors: Factors, kept: Gaussian) -> Array:
    """Return the kept root, with zeros where it is far under the round-off of the mean.

    Exact readings can make it shrink for ever, and it would then never count as settled.
    """
    new = [abs(root).sum(-2) for s, root in kept.roots.items() if s != PAST and s not in kept.flat]
    if PAST not in kept.roots or not new or factors.root.ndim > 2:
        return factors.root
    vanished = abs(factors.root) < VANISHED * total(new, None)
    if factors.flat is not None:
        vanished = vanished & ~factors.flat.any()
    return np.where(vanished, 0.0, factors.root)


def _by_cholesky(task: Conditioning) -> tuple[Array, Factors]:
    """Return whether the covariance route is accurate here, and what it gives."""
    residual, kept, others, seen, _, later, past, *_ = task
    both, p, n, q = stack([residual, kept]), residual.size, kept.size, others.size
    flats = both.flat | others.flat
    both, others = replace(both, flat={}), replace(others, flat={})
    cov, spread = both.cross(both, linalg.upper_gram), both.extent.spread
    count = p if seen is None else seen.sum(-1)
    if seen is not None:
        counted = join([seen, np.ones(n, bool)], -1)
        cov = np.where(outer(counted, counted), cov, np.eye(p + n))
        spread = np.where(counted, spread, 0.0)
    wide = join([cov, np.eye(p + n, p), both.cross(others)], -1, 2)
    T = linalg.cholesky(wide, (WELL_CONDITIONED * spread) ** 2 + 1e-280, WELL_CONDITIONED)
    pivots = diagonal(T)
    whitener = T[..., :p, p + n : 2 * p + n].mT
    # A kept component that no source reaches, such as an earlier reading, is rightly singular.
    regular = ((pivots > 0) | ((spread == 0) & (np.arange(p + n) >= p))).all()
    if p > 1:
        variance = (T[..., :p, :p] * T[..., :p, :p]).sum(-2)
        regular &= ((whitener * whitener).sum(-1) * variance < COLLINEAR).all()
    pull, carry = T[..., :p, 2 * p + n :], T[..., p:, 2 * p + n :]
    if seen is not None:
        pull = np.where(seen[..., None], pull, 0.0)
    prior, past_root = others.cov, None
    if past:
        back = later.root @ carry[..., :past]
        before = prior[..., :past, :past]  # the identity, unless a `tilted` rule has moved it
        posterior = before + linalg.upper_gram(back, back)
        for spent in (pull[..., :past], carry[..., :past]):
            posterior = posterior - linalg.upper_gram(spent, spent)
        past_root = linalg.cholesky(posterior, np.full(past, WELL_CONDITIONED))
        regular &= (diagonal(past_root) > 0).all()
    prior, pulled, carried = prior[..., past:, past:], pull[..., past:], carry[..., past:]
    unexplained = prior - pulled.mT @ pulled
    if later is None:
        noise, left = unexplained - carried.mT @ carried, unexplained
    else:
        noise = left = unexplained - carried.mT @ ((np.eye(n) - later.cov) @ carried)
    regular &= (diagonal(left) >= WELL_CONDITIONED * diagonal(prior)).all()
    for mask in flats.values():
        regular &= ~mask.any()
    return regular, Factors(
        whitener=whitener,
        random=np.ones(p, bool),
        certain=np.zeros(p, bool),
        log_scale=-np.log(pivots[..., :p]).sum(-1) - HALF_LOG_TWO_PI * count,
        resolved=np.zeros((), int),
        gain=T[..., :p, p : p + n],
        root=T[..., p:, p : p + n],
        flat=np.zeros(n, bool) if flats else None,
        pull=pull,
        carry=carry,
        noise=noise,
        free=np.zeros((q, q)) if flats else None,
        past_root=past_root,
    )


def _by_information(task: Conditioning, many: IndependentReadings) -> tuple[Array, Factors]:
    """As `_by_cholesky`, with innovations that are the misses in units of their own noise."""
    residual, kept, others, seen, _, later, past, *_ = task
    p, nothing = residual.size, replace(stack([]), flat=residual.flat)
    rest = Conditioning(nothing, many.narrowed(kept), many.narrowed(others), later=later, past=past)
    regular, found = _by_cholesky(rest)
    return regular & many.accurate, found._replace(
        whitener=linalg.unset((p, p)),
        random=np.ones(p, bool),
        certain=np.zeros(p, bool),
        log_scale=-many.half_log_det - HALF_LOG_TWO_PI * (p if seen is None else seen.sum(-1)),
        gain=many.gain(kept),
        pull=many.gain(others),
    )


def _by_reflection(task: Conditioning, few_sources: bool) -> Factors:
    """Return the matrices by reflecting the roots, which is right for any input."""
    residual, kept, others, seen, rivals, later, past, *_ = task
    everything, p, n = stack([residual, kept, others]), residual.size, kept.size
    if not any(root.shape[-2] for root in everything.roots.values()):
        everything += Gaussian.of(np.zeros(everything.size), {None: np.zeros((1, everything.size))})
    rows, extent, flat = everything.rows()
    if seen is not None:
        rows = np.where(join([seen, np.ones(n + others.size, bool)], -1)[..., None, :], rows, 0.0)

    def in_full() -> Triangle:
        return triangularise(rows, extent, p + n, flat if everything.flat else None, p)

    if few_sources:
        enough, quick = after_readings(rows, extent, p + n, p)
        T, flat_pivot, rest, doubtful, _ = cond(enough & ~flat.any(), lambda: quick, in_full)
    else:
        T, flat_pivot, rest, doubtful, _ = in_full()
    pivots = diagonal(T)
    random = (pivots != 0)[..., :p] & ~flat_pivot[..., :p]
    certain, state = (pivots == 0)[..., :p], T[..., p:, :]
    log_scale = -np.log(np.where(certain, 1.0, pivots[..., :p])).sum(-1)
    log_scale = log_scale - HALF_LOG_TWO_PI * random.sum(-1)
    if everything.flat and n:
        lengths = cond(
            ~flat_pivot[..., p:].any(),
            lambda: np.ones(n),
            lambda: flat_lengths(state[..., p : p + n], flat_pivot[..., p:]),
        )
        state, log_scale = state / lengths[..., None], log_scale - np.log(lengths).sum(-1)
    carry, rest = state[..., p + n :], rest[..., p + n :]
    if everything.flat:  # damping the drift must not make flat what began proper
        reached = ((rows[..., p + n :] != 0) & flat[..., None]).any(-2, keepdims=True)
        carry = np.where(flat_pivot[..., p:, None] & ~reached, 0.0, carry)
        rest = np.where(flat[..., None] & ~reached, 0.0, rest)
    proper, loose = np.where(flat[..., None], 0.0, rest), np.where(flat[..., None], rest, 0.0)
    past_root, noise = None, proper[..., past:].mT @ proper[..., past:]
    if later is not None:
        noise = noise + later.through(carry[..., past:], 0.0).cov
    if past:
        sources = join([proper[..., :past], later.root @ carry[..., :past]], -2, 2)
        cov = sources.mT @ sources
        quick = linalg.cholesky(cov, WELL_CONDITIONED * np.maximum(diagonal(cov), 1.0))
        past_root = cond(
            (diagonal(quick) > 0).all(),
            lambda: quick,
            lambda: triangularise(sources, abs(sources), past).rows,
        )
    found = Factors(
        whitener=linalg.upper_inverse(T[..., :p, :p]),
        random=random,
        certain=certain,
        log_scale=np.where(doubtful, np.inf, log_scale),
        resolved=flat_pivot[..., :p].sum(-1),
        gain=T[..., :p, p : p + n],
        root=state[..., p : p + n],
        flat=flat_pivot[..., p:] if everything.flat else None,
        pull=T[..., :p, p + n :],
        carry=carry,
        noise=noise,
        past_root=past_root,
        free=loose.mT @ loose if everything.flat else None,
    )
    return found if rivals else found._replace(root=_without_vanished(found, kept))
