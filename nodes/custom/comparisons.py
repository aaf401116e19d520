"""Each rule that a node may have, and what it is held against."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from factorgraph import memory
from factorgraph.engine import derivatives
from factorgraph.engine.linalg import logsumexp, spans
from factorgraph.errors import GraphError
from factorgraph.expressions import Coefficient
from factorgraph.messages.conjugate_weights import EstimatedWeights
from factorgraph.messages.gaussian import stack
from factorgraph.nodes.custom.integration import Estimate
from factorgraph.nodes.custom.node import Node
from factorgraph.nodes.custom.trial import RandomCase
from factorgraph.variables import Ref, is_random


class Discrepancy(NamedTuple):
    """One comparison: the rule, what it was held against, and the largest gap in any case.

    A gap is in nats for a log mass, and in standard deviations for a mean or a covariance.
    """

    rule: str
    against: str
    gap: float


def every(trial: RandomCase, prior: Any) -> Iterator[Discrepancy]:
    """Yield each comparison that a node's rules allow."""
    node = trial.node
    if any(map(is_random, node.ports.values())):
        if node.has.decide:
            raise GraphError(f"{node} chooses an input, so it has no density to be held against.")
        if prior is None or not node.has.outcome:
            raise GraphError(
                f"To check {node}, pass a node that reads the random parameter, and that "
                "parameter's prior as prior=."
            )
        yield from _conjugate(trial, prior.resolved())
        return
    dense = node.has.log_density
    if dense:
        trial.trace("log_density", trial.point)
        defined = float(trial.density(trial.point)) < np.inf
        yield Discrepancy("log_density", "NaN and infinity", 0.0 if defined else np.inf)
    if trial.unknown and node.has.tilted:
        yield _tilted(trial)
    if dense and node.child and node.child not in trial.given:
        yield from _child(trial)
    if dense and isinstance(node, Node):
        for name in (name for name in node.ports if hasattr(type(node), f"to_{name}")):
            gap = abs(node.described(name, trial.point) - trial.density(trial.point))
            yield Discrepancy(f"to_{name}", "the density", np.nan_to_num(gap, nan=0.0))
    if node.has.forward and trial.unknown.keys() - {node.child}:
        yield _propagated(trial)
    if node.has.outgoing:
        yield _outgoing(trial)
    if node.has.score and trial.unknown:
        slope = _slope(trial, trial.density)
        yield Discrepancy("score", "the density's slope", _miss(node.score(**trial.point), slope))
    if node.has.expansion:
        yield from _expansion(trial)


def _tilted(trial: RandomCase) -> Discrepancy:
    from scipy.stats import multivariate_normal

    trial.trace("tilted", trial.ports)
    whole = stack(list(trial.unknown.values()))
    cuts = np.cumsum([x.size for x in trial.unknown.values()])[:-1]
    prior = multivariate_normal(whole.mean, whole.cov)

    def product(points: np.ndarray) -> np.ndarray:
        parts = dict(zip(trial.unknown, np.split(points, cuts, -1), strict=True))
        return prior.logpdf(points) + trial.density(trial.ports | parts)

    expected = trial.integrated(product, whole.mean, whole.cov)
    return Discrepancy("tilted", "quadrature", _gap(trial.node.tilted(**trial.ports), expected))


def _child(trial: RandomCase) -> Iterator[Discrepancy]:
    node, child = trial.node, trial.node.child
    port, parents = node.ports[child], {k: x for k, x in trial.point.items() if k != child}
    if isinstance(port, Ref):
        logs = trial.density({**parents, child: np.arange(port.variable.size)})
        yield Discrepancy("log_density", "a sum of one", abs(logsumexp(logs, 0)))
        if node.has.draw:
            drawn = node.draw(trial.noise(1, 12)[:, 0], **trial.padded(parents, 1))
            shares = np.bincount(drawn, minlength=len(logs)) / len(drawn)
            yield Discrepancy("draw", "enumeration", abs(shares - np.exp(logs)).max())
        return
    if child not in trial.unknown:
        return
    start = node.forward(**parents) if node.has.forward else trial.unknown[child]
    if np.linalg.matrix_rank(start.cov) < start.size:
        return  # it has no density to integrate
    periods = np.zeros(1) if node.periods is None else node.periods

    def one_turn(x: np.ndarray) -> np.ndarray:
        outside = ((periods > 0) & (abs(x - start.mean) > periods / 2)).any(-1)
        return np.where(outside, -np.inf, trial.density({**parents, child: x}))

    exact = trial.integrated(one_turn, start.mean, start.cov)
    yield Discrepancy("log_density", "an integral of one", abs(exact[0]))
    if node.has.forward:
        yield Discrepancy("forward", "quadrature", _gap((exact[0], start.mean, start.cov), exact))
    if node.has.draw:
        drawn = node.draw(trial.noise(start.size), **trial.padded(parents, 1))
        moments = Estimate.of(drawn.T, np.zeros(len(drawn)))[1:]
        yield Discrepancy("draw", "quadrature", _gap((exact[0], *moments), exact))


def _propagated(trial: RandomCase) -> Discrepancy:
    """Compare `forward` on beliefs with its average over points of them."""
    node = trial.node
    parents = {k: x for k, x in trial.ports.items() if k != node.child}
    unknown = {k: x for k, x in trial.unknown.items() if k != node.child}
    trial.trace("forward", parents)
    whole = stack(list(unknown.values()))
    noise = trial.noise(whole.size, 7)
    noise = np.vstack([noise, -noise])
    noise = noise @ np.linalg.inv(np.linalg.cholesky(noise.T @ noise / len(noise))).T
    points = whole.mean + noise @ np.linalg.cholesky(whole.cov).T
    cuts = np.cumsum([x.size for x in unknown.values()])[:-1]
    parts = dict(zip(unknown, np.split(points, cuts, -1), strict=True))
    each = node.forward(**trial.padded(parents | parts))
    means = np.broadcast_to(each.mean, (len(points), each.size))
    log_mass, mean, cov = Estimate.of(np.hstack([points, means]).T, np.zeros(len(points)))
    cov[whole.size :, whole.size :] += each.cov.reshape(-1, each.size, each.size).mean(0)
    joint = stack([whole, node.forward(**parents)])
    gap = _gap((log_mass, joint.mean, joint.cov), (log_mass, mean, cov))
    return Discrepancy("forward", "its average over the parents", gap)


def _outgoing(trial: RandomCase) -> Discrepancy:
    """Compare the messages to all the discrete ports with sums over their joint states."""
    node = trial.node
    names = [name for name, port in node.ports.items() if isinstance(port, Ref)]
    shape = [node.ports[name].variable.size for name in names]
    memory.require(8 * len(names) * math.prod(shape), f"Enumerating {node}", "Check a smaller one.")
    states, incoming = np.indices(shape), trial.rng.normal(size=(len(names), shape[0]))
    logs = trial.density(trial.point | dict(zip(names, states, strict=True)))
    logs = logs + sum(message[state] for message, state in zip(incoming, states, strict=True))
    axes = range(len(names))
    sums = [logsumexp(np.moveaxis(logs, i, 0).reshape(shape[i], -1), 1) for i in axes]
    numbers = {k: x[..., None] for k, x in trial.point.items() if k not in names}
    found = node.outgoing(incoming[..., None], np.logaddexp, **numbers)[..., 0] + incoming
    found, exact = (np.exp(x - logsumexp(x, 1, True)) for x in (found, np.array(sums)))
    return Discrepancy("outgoing", "enumeration", abs(found - exact).max())


def _expansion(trial: RandomCase) -> Iterator[Discrepancy]:
    """Compare a cost's quadratic model with its value and its derivatives."""
    node = trial.node
    model = node.expansion(**trial.point)
    yield Discrepancy("expansion", "the value", _miss(model.value, node.value(**trial.point)))
    if trial.unknown:
        slope = _slope(trial, lambda ports: node.value(**ports))
        yield Discrepancy("expansion", "the value's slope", _miss(model.gradient, slope))
    if trial.unknown and node.quadratic:  # any other model leaves out downward curvature
        curvature = _slope(trial, lambda ports: node.expansion(**ports).gradient)
        yield Discrepancy("expansion", "the gradient's slope", _miss(model.hessian, curvature))


def _conjugate(trial: RandomCase, prior: Any) -> Iterator[Discrepancy]:
    """Hold a prior's rules to two identities: its predictions sum to one, and Bayes' rule.

    A point estimate has no Bayes' rule, and must instead fit some data better than its neighbours.
    """
    node = trial.node
    if not prior.has.prior:
        raise GraphError(
            f"prior= is the prior of a random parameter that {node} reads, not {prior}."
        )
    numbers = {
        name: port.values.array.reshape(-1, *port.shape)[:1]
        for name, port in prior.ports.items()
        if isinstance(port, Coefficient)
    }
    belief, child = prior.prior(node.parameter_shape, **numbers), node.child
    data = {k: x for k, x in trial.point.items() if not is_random(node.ports[k])}

    def outcome(values: np.ndarray) -> Any:
        return node.outcome(**trial.padded({**data, child: values}))

    if child in trial.unknown:
        start = trial.unknown[child]
        total = trial.integrated(
            lambda x: belief.log_predictive(outcome(x)), start.mean, start.cov
        )[0]
    else:
        total = logsumexp(belief.log_predictive(outcome(np.arange(node.parameter_shape[0]))), 0)
    yield Discrepancy("log_predictive", "a total of one", abs(total))
    if isinstance(belief, EstimatedWeights):
        seen = outcome(trial.rng.integers(node.parameter_shape[0], size=20))
        counts = belief.statistics(seen).sum(0) + 0.5 * np.eye(node.parameter_shape[0] + 1)[:, 1:]
        fits = [belief.updated(c[None], belief).expected_log_density(seen).sum() for c in counts]
        yield Discrepancy("updated", "nearby estimates", max(fits) - fits[0])
        return
    seen = outcome(data[child][None])
    after = belief.updated(belief.statistics(seen), belief)
    bound = after.expected_log_density(seen) - after.divergence(belief)
    yield Discrepancy(
        "the variational bound", "Bayes' rule", abs(bound - belief.log_predictive(seen)).max()
    )


def _slope(trial: RandomCase, function: Callable[[Any], Any]) -> np.ndarray:
    """Return the derivative along each unknown component, end to end on the last axis."""
    parts = spans({name: belief.size for name, belief in trial.unknown.items()})
    slope = derivatives.jacobian(
        lambda x: function(trial.point | {name: x[at] for name, at in parts.items()})
    )
    return slope(np.concatenate([trial.point[name] for name in parts]))[1]


def _miss(found: np.ndarray, expected: np.ndarray) -> float:
    return abs(found - expected).max() / (abs(expected).max() or 1.0)


def _gap(found: tuple[Any, ...], expected: tuple[Any, ...]) -> float:
    if np.all(found[0] == -np.inf) and expected[0] == -np.inf:
        return 0.0
    unit = np.sqrt(np.diag(expected[2]))
    unit = np.where(unit > 0, unit, 1.0)
    units = (1.0, unit, 2 * np.outer(unit, unit))
    return np.max([np.max(abs(a - b) / u) for a, b, u in zip(found, expected, units, strict=True)])
