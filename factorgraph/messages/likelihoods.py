"""A posterior divided by its prior, and back: how a backward message is read and edited.

These run on one message that someone is looking at, so they use NumPy freely and are not traced.
"""

from typing import NamedTuple

import numpy as np

from factorgraph.engine.linalg import diagonal
from factorgraph.messages import discrete
from factorgraph.messages.discrete import Potential, Weights
from factorgraph.messages.gaussian import Moments, Root
from factorgraph.messages.reflection import triangularise

#: A change in a standardised variance below this is round-off.
NEGLIGIBLE = 1e-11


class Ratio(NamedTuple):
    """The likelihood ``exp(information @ x - x @ precision @ x / 2)``, up to a constant.

    `peak` is its maximum, the one nearest the prior's mean if there are many. Along the span of
    `pinned` it is a point at the peak, which no finite precision could say. It is known only on
    the directions that the prior allows.
    """

    precision: np.ndarray
    information: np.ndarray
    peak: np.ndarray
    pinned: np.ndarray


def of_states(posterior: Weights, prior: Potential) -> np.ndarray:
    """Return the likelihood of each state, the largest being one; zero where the prior is."""
    with np.errstate(all="ignore"):
        logs = np.where(prior.values > -np.inf, np.log(posterior.values) - prior.values, -np.inf)
        return np.nan_to_num(np.exp(logs - logs.max()))


def with_states(likelihood: np.ndarray, prior: Potential) -> Weights:
    """Return the posterior of states, given their likelihood."""
    with np.errstate(all="ignore"):
        return discrete.probabilities(Potential(prior.axes, prior.values + np.log(likelihood)))


def of_reals(source: Moments, prior: Root) -> Ratio:
    """Return the likelihood that takes the source of `prior` from standard normal to `source`."""
    eye = np.eye(prior.mean.shape[-1])
    inverse = _to_source(prior)
    known = eye if source.free is None else eye - source.free @ _inverted(source.free)
    cov = known @ source.cov @ known
    # A flat entry has no standard unit, so take its posterior's.
    flat = np.zeros(len(eye), bool) if prior.flat is None else prior.flat
    unit = np.where(flat & (diagonal(cov) > 0), np.sqrt(abs(diagonal(cov))), 1.0)
    inverse, mean = inverse / unit[..., None, :], source.mean / unit
    cov = cov / unit[..., None, :] / unit[..., None]
    sharp = _inverted(cov, 1e-14)
    pinned = np.round(known - cov @ sharp, 9)
    rest = eye - pinned
    gain = sharp - rest @ (eye * ~flat[..., None]) @ rest
    gain = gain @ _inverted(gain) @ gain
    peak = np.matvec(pinned, mean) + np.matvec(_inverted(gain) @ sharp, mean)
    precision = inverse @ gain @ inverse.mT
    at = prior.mean + np.vecmat(peak * unit, prior.root)
    information = np.matvec(inverse @ sharp, mean) + np.matvec(precision, prior.mean)
    return Ratio(precision, information, at, inverse @ pinned @ inverse.mT)


def with_reals(precision: np.ndarray, information: np.ndarray, prior: Root) -> Moments:
    """Return the posterior of the source of `prior`, given a likelihood."""
    eye, U = np.eye(prior.mean.shape[-1]), prior.root
    own = eye if prior.flat is None else eye * ~prior.flat[..., None]
    total = own + U @ precision @ U.mT
    cov = np.linalg.pinv(total, hermitian=True)
    mean = np.matvec(cov @ U, information - np.matvec(precision, prior.mean))
    return Moments(mean, cov, None if prior.flat is None else np.round(eye - total @ cov, 9))


def _to_source(prior: Root) -> np.ndarray:
    """Return `Root.inverse`, also for a root that is not triangular."""
    U, n = prior.root, prior.root.shape[-1]
    if U.ndim > 2 or not np.tril(U, -1).any() or (prior.flat is not None and prior.flat.any()):
        return prior.inverse()
    both = np.hstack([U, np.eye(n)])
    with np.errstate(all="ignore"):
        T = triangularise(both, abs(both), n).rows
    return Root(prior.mean, T[:, :n]).inverse() @ T[:, n:]


def _inverted(matrix: np.ndarray, floor: float = NEGLIGIBLE) -> np.ndarray:
    """Invert a symmetric matrix in standard units, leaving out the directions where it is zero."""
    values, vectors = np.linalg.eigh(matrix)
    kept = abs(values) > np.maximum(floor, 1e-14 * abs(values).max(-1, keepdims=True))
    return (vectors * (kept / np.where(kept, values, 1.0))[..., None, :]) @ vectors.mT
