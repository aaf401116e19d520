"""A Gaussian on one side of a threshold, accurate however far into the tail that lies."""

import math

import numpy as np

from factorgraph.engine.tree import Array
from factorgraph.messages.elimination import HALF_LOG_TWO_PI
from factorgraph.messages.gaussian import Gaussian

#: This many standard deviations on the wrong side, Laplace's continued fraction takes over.
TAIL = 6.0
TERMS = 20


def above_zero(x: Gaussian, noise: float) -> tuple[Array, Array, Array]:
    """Return ``log P(x + e > 0)`` and the mean and covariance of x given that.

    x has one component, and e is normal with the variance `noise`, which may be zero.
    """
    mean, variance = x.mean[..., 0], x.cov[..., 0, 0]
    certain = variance + noise == 0
    total = np.where(certain, 1.0, variance + noise)
    log_mass, moved, left = standard(mean / np.sqrt(total))
    return (
        np.where(certain, np.where(mean > 0, 0.0, -np.inf), log_mass),
        ((noise * mean + variance * np.sqrt(total) * moved) / total + certain * mean)[..., None],
        (variance * ((noise + variance * left) / total))[..., None, None],
    )


def standard(z: Array) -> tuple[Array, Array, Array]:
    """Return ``log P(x > 0)`` for ``x ~ N(z, 1)``, and the mean and variance of x given that."""
    from scipy.special import erfc

    log_density = -0.5 * z * z - HALF_LOG_TWO_PI
    near = np.maximum(z, -TAIL)
    mass = 0.5 * erfc(-near / math.sqrt(2))
    hazard = np.exp(log_density) / mass
    far, fraction = np.maximum(-z, TAIL), 0.0
    for k in range(TERMS, 1, -1):
        fraction = k / (far + fraction)
    excess, tail = 1.0 / (far + fraction), z < -TAIL
    return (
        np.where(tail, log_density - np.log(far + excess), np.log(mass)),
        np.where(tail, excess, near + hazard),
        np.where(tail, excess * (fraction - excess), 1.0 - hazard * (near + hazard)),
    )
