"""Checks on what a user's rules return."""

from typing import Any

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.tree import Array
from factorgraph.engine.user_code.auditing import finite
from factorgraph.errors import GraphError


def is_log(terms: Any) -> Array:
    """Tell whether some numbers are the logs of finite weights."""
    return finite(tree.apply(lambda x: np.maximum(x, 0.0), terms))


def is_scaled(log_scale: Array, moments: Any) -> Array:
    """Tell whether a Gaussian has a finite weight, and finite moments unless that is zero."""
    return (log_scale == -np.inf) | finite((log_scale, moments))


def of_shape(value: Any, shape: tuple[int, ...], what: str) -> Array:
    """Return numbers in a shape, or raise if there are not that many."""
    value = np.stack(value) if isinstance(value, list | tuple) else value
    if value is None or np.size(value) != np.prod(shape):
        raise GraphError(f"{what} must have shape {shape}, not {np.shape(value)}.")
    return 1.0 * np.reshape(value, shape)


def _moments(mean: Any, cov: Any, n: int, name: str) -> tuple[Array, Array]:
    """Return a mean and a covariance, given that as a matrix, variances or a scalar."""
    cov = np.stack(cov) if isinstance(cov, list | tuple) and np.ndim(cov[0]) == 0 else cov
    if np.ndim(cov) < 2 and np.size(cov) in (1, n):
        cov = cov * np.eye(n)
    mean = of_shape(mean, (n,), f"The mean from {name}")
    return mean, of_shape(cov, (n, n), f"The cov from {name}")


def as_gaussian(found: Any, n: int, name: str) -> tuple[Array, Array, Array]:
    """Return the mean, covariance and log scale that a port's rule gave."""
    if not isinstance(found, tuple) or len(found) not in (2, 3):
        raise GraphError(f"{name} must return (mean, cov), or (mean, cov, log_scale).")
    mean, cov, log_scale, *_ = *found, 0.0
    return *_moments(mean, cov, n, name), of_shape(log_scale, (), f"The scale from {name}")


def as_tilt(found: Any, n: int, name: str) -> tuple[Array, Array, Array]:
    """Return the log mass, mean and covariance that `tilted` gave."""
    if not isinstance(found, tuple) or len(found) != 3:
        raise GraphError(f"{name} must return (log_mass, mean, cov).")
    return of_shape(found[0], (), f"The log mass from {name}"), *_moments(*found[1:], n, name)
