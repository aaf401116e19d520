"""Where linear dynamics and Markov chains settle, as steps of a tape with their own derivatives.

Every function takes leading axes. Its ``pull(weights, value, *arguments)`` gives the gradient of
``sum(weights * value)`` by each argument.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from factorgraph.engine import linalg
from factorgraph.errors import GraphError

#: How often the horizon is doubled before dynamics count as unstable: a root of 1 - 1e-12 passes.
DOUBLINGS = 48
#: A power of the transition matrix has died away once its squares sum to less than this.
NOTHING = 1e-24
#: Up to this many states, a step's whole effect on a covariance is a small matrix.
FEW_STATES = 4


def pulled_by(pull: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return the decorator that gives a function its ``pull``."""

    def attach(function: Any) -> Any:
        function.pull = pull
        return function

    return attach


def _unstable(A: np.ndarray) -> GraphError:
    largest = abs(np.linalg.eigvals(A)).max() if np.isfinite(A).all() else np.inf
    return GraphError(
        f"the dynamics have no stationary distribution, since they have a root of modulus "
        f"{largest:.6g}. Every root must be below one. For a trend, leave the first step flat."
    )


def _pull_covariance(weights: Any, P: Any, A: Any, W: Any) -> tuple[Any, Any]:
    adjoint = stationary_covariance(A.mT, weights)
    return (adjoint + adjoint.mT) @ A @ P, adjoint


@pulled_by(_pull_covariance)
def stationary_covariance(A: np.ndarray, W: np.ndarray) -> np.ndarray:
    """Solve ``P = A P A' + W``, by summing twice as many steps of noise at each round."""
    times: Any = np.ndarray.dot if A.ndim == W.ndim == 2 else np.matmul  # half the overhead
    if A.shape[-1] <= FEW_STATES:
        return _by_entries(A, W, times)
    P, power = W, A
    for _ in range(DOUBLINGS):
        P = P + times(times(power, P), power.mT)
        power = times(power, power)
        if (size := np.vdot(power, power)) < NOTHING:
            return P
        if not size < np.inf:
            break
    raise _unstable(A)


def _by_entries(A: np.ndarray, W: np.ndarray, times: Callable[..., np.ndarray]) -> np.ndarray:
    """The same sum at one product a round, since a step is linear in P's entries and a one."""
    lead, m = A.shape[:-2], A.shape[-1] ** 2
    step = np.zeros((*lead, m + 1, m + 1))
    step[..., :m, :m] = (A[..., :, None, :, None] * A[..., None, :, None, :]).reshape(*lead, m, m)
    step[..., :m, m], step[..., m, m] = W.reshape(*lead, m), 1.0
    for _ in range(DOUBLINGS // 4):
        for _ in range(4):
            step = times(step, step)
        power = step[..., :m, :m].ravel()
        if (size := power.dot(power)) < NOTHING**2:
            return step[..., :m, m].reshape(A.shape)
        if not size < np.inf:
            break
    raise _unstable(A)


def _pull_mean(weights: Any, mean: Any, A: Any, offsets: Any) -> tuple[Any, Any]:
    adjoint = stationary_mean(A.mT, weights)
    return adjoint @ mean.mT, adjoint


@pulled_by(_pull_mean)
def stationary_mean(A: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Solve ``m = A m + c`` for each column c of `offsets`."""
    try:
        return np.linalg.solve(np.eye(A.shape[-1]) - A, offsets)
    except np.linalg.LinAlgError:
        raise _unstable(A) from None


def _root(P: np.ndarray) -> np.ndarray:
    """Return L with ``L L' = P``, taking any negative variance for round-off."""
    try:
        return np.linalg.cholesky(P)
    except np.linalg.LinAlgError:
        sd = np.sqrt(abs(P.diagonal(0, -2, -1)))[..., None]
        unit = sd + (sd == 0)
        variances, axes = np.linalg.eigh(P / unit / unit.mT)
        return sd * axes * np.sqrt(np.maximum(variances, 0.0))[..., None, :]


@pulled_by(_pull_covariance)
def semidefinite_covariance(A: np.ndarray, W: np.ndarray) -> np.ndarray:
    """`stationary_covariance`, through a root, so that it is semidefinite where terms cancel."""
    root = _root(stationary_covariance(A, W))
    return root @ root.mT


@pulled_by(lambda weights, _, B, P: ((weights + weights.mT) @ B @ P, B.mT @ weights @ B))
def mapped_covariance(B: np.ndarray, P: np.ndarray) -> np.ndarray:
    """``B P B'``, through a root of P, so that it is semidefinite where terms cancel."""
    root = B @ _root(P)
    return root @ root.mT


def _factors(cov: np.ndarray, blocks: np.ndarray) -> tuple[Any, Any, Any, Any]:
    """Return the block diagonal of a root, which rows have a pivot, and two invertible roots."""
    U, same = linalg.cholesky(cov), blocks[..., :, None] == blocks[..., None, :]
    pivots = U.diagonal(0, -2, -1)[..., None] != 0
    whole = U + ~pivots * np.eye(U.shape[-1])
    return U * same, pivots, whole, whole * same


def _pull_regressions(weights: Any, value: Any, cov: Any, blocks: Any) -> tuple[Any, None]:
    _, pivots, _, own = _factors(cov, blocks)
    inverse, T = np.linalg.inv(own), np.eye(cov.shape[-1]) - value[..., 0, :, :]
    order = blocks[..., :, None] - blocks[..., None, :]
    slopes = weights[..., 0, :, :] @ T.mT @ inverse @ (pivots * inverse.mT)
    found = T.mT @ ((order > 0) * slopes + (order == 0) * weights[..., 1, :, :]) @ T
    return (found + found.mT) / 2, None


@pulled_by(_pull_regressions)
def regressions(cov: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Regress each block of a Gaussian on the earlier ones. `blocks` numbers each component's.

    The result stacks the slopes, which lie below the diagonal blocks, and the covariance of the
    errors, which lies on them.
    """
    root, _, whole, own = _factors(cov, blocks)
    earlier = blocks[..., :, None] > blocks[..., None, :]
    return np.stack([-np.linalg.solve(whole, own).mT * earlier, root.mT @ root], -3)


def _balance(P: np.ndarray) -> np.ndarray:
    """Return M with ``M @ probs = (0, ..., 0, 1)``. It reads no diagonal, so rare moves count."""
    eye = np.eye(P.shape[-1])
    moves = P * (1 - eye)
    M = (moves - moves.sum(-1, keepdims=True) * eye).mT
    M[..., -1, :] = 1.0
    return M


def _pull_probabilities(weights: Any, probs: Any, P: Any) -> tuple[Any]:
    adjoint = np.linalg.solve(_balance(P).mT, weights[..., None])
    adjoint[..., -1, :] = 0.0
    return (probs[..., None] * (adjoint - adjoint.mT),)


@pulled_by(_pull_probabilities)
def stationary_probabilities(P: np.ndarray) -> np.ndarray:
    """Solve ``probs = probs @ P``. States that the chain leaves for good get exactly zero."""
    n, recurrent = P.shape[-1], True
    if not P.all():
        reached = (P != 0) + np.eye(n)
        for _ in range(n.bit_length()):
            reached = np.minimum(reached @ reached, 1.0)
        recurrent = reached.all(-2)
        if not np.all(np.any(recurrent, -1)):
            raise GraphError(
                "the chain has no single stationary distribution, since it has groups of states "
                "that never lead to each other. Give the first step a distribution of its own."
            )
    probs = np.maximum(np.linalg.solve(_balance(P), np.eye(n)[-1]), 0.0) * recurrent
    return probs / probs.sum(-1, keepdims=True)


@pulled_by(lambda weights, *_: (weights,))
def invertible(ma: np.ndarray) -> np.ndarray:
    """Return c, once ``1 + c[0] B + c[1] B^2 ...`` has its roots outside the unit circle."""
    for row in ma.reshape(-1, ma.shape[-1]).tolist():
        while row:  # the Schur-Cohn test
            *rest, last = row
            if not abs(last) < 1:
                raise GraphError(f"the moving average {ma} is not invertible.")
            row = [(a - last * b) / (1 - last**2) for a, b in zip(rest, rest[::-1], strict=True)]
    return ma


def mirrored(ma: np.ndarray) -> np.ndarray:
    """Return the invertible moving average with the same autocorrelations as any other."""
    roots = np.roots(np.r_[1.0, ma])
    outside = abs(roots) > 1
    roots[outside] = 1 / roots[outside].conj()
    return np.poly(roots).real[1:]


#: By their names in a saved file.
STEPS = {
    stationary_covariance: "stationary covariance",
    semidefinite_covariance: "semidefinite covariance",
    stationary_mean: "stationary mean",
    mapped_covariance: "mapped covariance",
    regressions: "regressions",
    stationary_probabilities: "stationary probabilities",
    invertible: "invertible",
}
