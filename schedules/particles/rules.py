"""The arithmetic of a particle filter whose particles each hold a Gaussian.

Within a step the leading axes are the modes that are enumerated, and then the particles.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.tracing.functions import lift
from factorgraph.engine.tracing.trace import RECORDER
from factorgraph.engine.tree import Array
from factorgraph.layout.sliced.messages import Joint, shape
from factorgraph.messages.discrete import Axes, Weights
from factorgraph.messages.elimination import condition
from factorgraph.messages.gaussian import CANCELLED, Gaussian, Moments, stack
from factorgraph.messages.nonlinear.angles import wrapped
from factorgraph.partial_readings import Refusal

Vectors = Mapping[Hashable, Gaussian]


class Cloud(NamedTuple):
    """Equally weighted particles: a state for each discrete slot, and a Gaussian over the reals.

    `root` has one entry for each particle, or a single one where they share their covariance.
    """

    codes: tuple[Array, ...]
    mean: Array
    root: Array


class Moved(NamedTuple):
    """The Gaussians after one move, the log weight that it adds, and any value that it drew.

    Where the value was given instead, `support` tells apart the components that could vary.
    """

    vectors: Vectors
    log_weight: Array = None
    value: Array = None
    support: Array = None


class Weighed(NamedTuple):
    """The particles' shares, the log of their mean weight, and their effective number."""

    shares: Array
    log_evidence: Array
    effective: Array


def read(residual: Gaussian, seen: Array, vectors: Vectors) -> Moved:
    """Condition on the `seen` components of ``residual = 0``: the Kalman update."""
    log_weight = condition(residual, seen=seen, rivals=np.ndim(residual.mean)).log_likelihood
    if seen is not None:
        kept = {source: root * seen for source, root in residual.roots.items()}
        residual = Gaussian.of(np.where(seen, residual.mean, 0.0), kept)
    standard = _standardised(residual)
    return Moved(_given(standard, -standard.mean, vectors), log_weight)


def sample(ports: Sequence[Gaussian], noise: Array, vectors: Vectors) -> Moved:
    """Draw some vectors, and condition the others on the draw. They stay Gaussian given it."""
    standard = _standardised(stack(ports))
    drawn = _given(standard, noise, dict(enumerate(ports)))
    return Moved(_given(standard, noise, vectors), value=[x.mean for x in drawn.values()])


def impose(ports: Sequence[Gaussian], values: Sequence[Array], vectors: Vectors) -> Moved:
    """As `sample`, but with the draw given, and weighed by its density.

    A component that is certain, given those before it, keeps its own value.
    """
    vector = stack(ports)
    W = _whitener(vector)
    standard, scales = vector.times(W), linalg.diagonal(W)
    noise, varies = np.matvec(W, linalg.join(list(values), -1) - vector.mean), scales > 0
    logs = np.where(varies, np.log(np.where(varies, scales, 1.0)) - 0.5 * noise * noise, 0.0)
    drawn = [x.mean for x in _given(standard, noise, dict(enumerate(ports))).values()]
    support = np.where(varies, np.sqrt(2.0 + np.arange(vector.size)), 0.0).sum(-1)
    return Moved(_given(standard, noise, vectors), logs.sum(-1), drawn, support)


def steer(frontier: Gaussian, smoothed: Gaussian, vectors: Vectors) -> Moved:
    """Return vectors given that later data have turned the `frontier` into `smoothed`."""
    W = _whitener(frontier)
    standard, change = frontier.times(W), (smoothed - frontier).times(W)
    return Moved(_following(standard, change, vectors))


def weigh(axes: Axes, log_weights: Sequence[Array]) -> Weighed:
    """Multiply the weights of a step, and normalise them."""
    logs = np.broadcast_to(functools.reduce(np.add, log_weights, 0.0), shape(axes))
    top = np.maximum(np.max(logs), -1e300)
    weights = np.exp(logs - top)
    shares = weights / weights.sum()
    own = shares.reshape(-1, axes[-1].size).sum(0)
    return Weighed(shares, np.log(weights.sum() / axes[-1].size) + top, 1 / (own * own).sum())


def belief(
    states: Axes, periods: np.ndarray, shares: Array, codes: Sequence[Array], vector: Gaussian
) -> Joint:
    """Return the probabilities of some discrete slots, and a vector's moments for each state."""
    lead, n, count = shape(states), vector.size, shares.size
    flat = functools.partial(_flat, shares.shape)
    joint: Array = np.zeros((), int)
    for slot, code in zip(states, codes, strict=True):
        joint = joint * slot.size + code
    weights = np.where(np.arange(math.prod(lead))[:, None] == flat(joint), flat(shares), 0.0)
    probs = weights.sum(-1)
    found = Weights(states, probs.reshape(lead)) if states else None
    if not n:
        return Joint(found, None)
    weights = weights / np.maximum(probs, 1e-300)[:, None]
    means, cov = flat(vector.mean, 1).T, vector.cov
    if periods.any():
        centre = means[:, np.argmax(flat(shares))][:, None]
        means = centre + wrapped(means - centre, periods[:, None])
    mean = (weights[:, None] * means).sum(-1)
    gaps = means - mean[..., None]
    spread = ((weights[:, None] * gaps)[:, None] * gaps[:, :, None]).sum(-1)
    if math.prod(cov.shape[:-2]) > 1:
        cov = weights @ flat(cov, 2).reshape(count, n * n)
    return Joint(
        found,
        Moments(mean.reshape(*lead, n), (spread + cov.reshape(-1, n, n)).reshape(*lead, n, n)),
    )


def survivors(shares: Array, chance: Array) -> Array:
    """Choose among all pairs of a mode and a particle, by systematic resampling."""
    count, flat = shares.shape[-1], functools.partial(_flat, shares.shape)
    running = np.cumsum(flat(shares))
    marks = (np.cumsum(np.ones_like(running[:count])) - chance) * (running[-1] / count)
    return np.minimum(np.searchsorted(running, marks), shares.size - 1)


def resample(shares: Array, chance: Array, codes: Sequence[Array], vector: Gaussian) -> Cloud:
    """Draw the next particles."""
    return among(shares.shape, survivors(shares, chance), packed(codes, vector))


def packed(codes: Sequence[Array], vector: Gaussian) -> Cloud:
    """Return some states and a vector as particles, whose leading axes need only broadcast."""
    return Cloud(tuple(codes), vector.mean, linalg.cholesky(vector.cov, _floor(vector)))


def among(lead: tuple[int, ...], chosen: Array, cloud: Cloud) -> Cloud:
    """Return the particles at some flat places along the axes `lead`."""
    codes, mean, root = cloud
    shared = math.prod(root.shape[:-2]) == 1
    return Cloud(
        tuple(taken(lead, chosen, code) for code in codes),
        taken(lead, chosen, mean, 1),
        root.reshape(1, *root.shape[-2:]) if shared else taken(lead, chosen, root, 2),
    )


def taken(lead: tuple[int, ...], chosen: Array, array: Array, core: int = 0) -> Array:
    """Return the entries, of `core` axes each, at some flat places along the axes `lead`."""
    return np.take(_flat(lead, array, core), chosen, 0)


def propose(
    draw: Callable[..., Array] | None,
    density: Callable[..., Array],
    factor: Any,
    noise: Array,
    data: Array,
    ports: Mapping[str, Any],
) -> Moved:
    """Return a child's value: its data, weighed by its density, or failing that a draw."""
    drawn = draw(noise, **ports) if draw else 0.0 * noise
    if data is None:
        return Moved({}, value=drawn)
    real = data.ndim > 0
    seen = ~np.isnan(data).any() if real else data >= 0
    value = np.where(seen, data, drawn)
    log_weight = np.where(seen, density(**ports, **{factor.child: value}), 0.0)
    if real and data.size > 1:
        refusal = Refusal(factor, factor.child, "Give each component a variable of its own")
        log_weight = log_weight + refusal.unless(seen | np.isnan(data).all())
    return Moved({}, log_weight, value)


def _flat(lead: tuple[int, ...], array: Array, core: int = 0) -> Array:
    own = np.shape(array)[np.ndim(array) - core :]
    if RECORDER.get() is not None:  # or a constant would be written into the code for each particle
        array = lift(array)
    return np.broadcast_to(array, lead + own).reshape((math.prod(lead), *own))


def _floor(vector: Gaussian) -> Array:
    return linalg.ROUND_OFF * linalg.diagonal(vector.cov) + (CANCELLED * vector.extent.spread) ** 2


def _standardised(vector: Gaussian) -> Gaussian:
    """Return the vector's independent components, with unit variance, and zeros for the rest."""
    return vector.times(_whitener(vector))


def _whitener(vector: Gaussian) -> Array:
    both = linalg.join([vector.cov, np.eye(vector.size)], -1, 2)
    return linalg.cholesky(both, _floor(vector))[..., vector.size :]


def _given(standard: Gaussian, gap: Array, vectors: Vectors) -> dict[Hashable, Gaussian]:
    """Return vectors given that a standardised one lies `gap` from its mean."""
    change = Gaussian.of(gap, {source: -root for source, root in standard.roots.items()})
    return _following(standard, change, vectors)


def _following(standard: Gaussian, change: Gaussian, vectors: Vectors) -> dict[Hashable, Gaussian]:
    """Return vectors that follow a change in a standardised one, by their regressions on it."""
    return {
        key: vector + change.times(vector.cross(standard))
        if vector.roots.keys() & standard.roots.keys()
        else vector
        for key, vector in vectors.items()
    }
