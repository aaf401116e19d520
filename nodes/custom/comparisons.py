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
from factorgraph.nodes.custom.node import Node
from factorgraph.nodes.custom.random_case import RandomCase
from factorgraph.nodes.quadrature.adaptive import Estimate
from factorgraph.variables import Ref, is_random


class Discrepancy(NamedTuple):
    """One comparison: the rule, what it was held against, and the largest gap in any case.

    A gap is in nats for a log mass, and in standard deviations for a mean or a covariance.
    """

    rule: str
    against: str
    gap: float


def every(case: RandomCase, prior: Any) -> Iterator[Discrepancy]:
    """Yield each comparison that a node's rules allow."""
    node = case.node
    if any(map(is_random, node.ports.values())):
        if node.has.decide:
            raise GraphError(f"{node} chooses an input, so it has no density to be held against.")
        if prior is None or not node.has.outcome:
            raise GraphError(
                f"To check {node}, pass a node that reads the random parameter, and that "
                "parameter's prior as prior=."
            )
        yield from _conjugate(case, prior.resolved())
        return
    dense = node.has.log_density
    if dense:
        case.trace("log_density", case.point)
        defined = float(case.density(case.point)) < np.inf
        yield Discrepancy("log_density", "NaN and infinity", 0.0 if defined else np.inf)
    if case.unknown and node.has.tilted:
        yield _tilted(case)
    if dense and node.child and node.child not in case.given:
        yield from _child(case)
    if dense and isinstance(node, Node):
        for name in (name for name in node.ports if hasattr(type(node), f"to_{name}")):
            gap = abs(node.described(name, case.point) - case.density(case.point))
            yield Discrepancy(f"to_{name}", "the density", np.nan_to_num(gap, nan=0.0))
    if node.has.forward and case.unknown.keys() - {node.child}:
        yield _propagated(case)
    if node.has.outgoing:
        yield _outgoing(case)
    if node.has.score and case.unknown:
        slope = _slope(case, case.density)
        yield Discrepancy("score", "the density's slope", _miss(node.score(**case.point), slope))
    if node.has.expansion:
        yield from _expansion(case)


def _tilted(case: RandomCase) -> Discrepancy:
    from scipy.stats import multivariate_normal

    case.trace("tilted", case.ports)
    whole = stack(list(case.unknown.values()))
    cuts = np.cumsum([x.size for x in case.unknown.values()])[:-1]
    prior = multivariate_normal(whole.mean, whole.cov)

    def product(points: np.ndarray) -> np.ndarray:
        parts = dict(zip(case.unknown, np.split(points, cuts, -1), strict=True))
        return prior.logpdf(points) + case.density(case.ports | parts)

    expected = case.integrated(product, whole.mean, whole.cov)
    return Discrepancy("tilted", "quadrature", _gap(case.node.tilted(**case.ports), expected))


def _child(case: RandomCase) -> Iterator[Discrepancy]:
    node, child = case.node, case.node.child
    port, parents = node.ports[child], {k: x for k, x in case.point.items() if k != child}
    if isinstance(port, Ref):
        logs = case.density({**parents, child: np.arange(port.variable.size)})
        yield Discrepancy("log_density", "a sum of one", abs(logsumexp(logs, 0)))
        if node.has.draw:
            drawn = node.draw(case.noise(1, 12)[:, 0], **case.padded(parents, 1))
            shares = np.bincount(drawn, minlength=len(logs)) / len(drawn)
            yield Discrepancy("draw", "enumeration", abs(shares - np.exp(logs)).max())
        return
    if child not in case.unknown:
        return
    start = node.forward(**parents) if node.has.forward else case.unknown[child]
    if np.linalg.matrix_rank(start.cov) < start.size:
        return  # it has no density to integrate
    periods = np.zeros(1) if node.periods is None else node.periods

    def one_turn(x: np.ndarray) -> np.ndarray:
        outside = ((periods > 0) & (abs(x - start.mean) > periods / 2)).any(-1)
        return np.where(outside, -np.inf, case.density({**parents, child: x}))

    exact = case.integrated(one_turn, start.mean, start.cov)
    yield Discrepancy("log_density", "an integral of one", abs(exact[0]))
    if node.has.forward:
        yield Discrepancy("forward", "quadrature", _gap((exact[0], start.mean, start.cov), exact))
    if node.has.draw:
        drawn = node.draw(case.noise(start.size), **case.padded(parents, 1))
        moments = Estimate.of(drawn.T, np.zeros(len(drawn)))[1:]
        yield Discrepancy("draw", "quadrature", _gap((exact[0], *moments), exact))


def _propagated(case: RandomCase) -> Discrepancy:
    """Compare `forward` on beliefs with its average over points of them."""
    node = case.node
    parents = {k: x for k, x in case.ports.items() if k != node.child}
    unknown = {k: x for k, x in case.unknown.items() if k != node.child}
    case.trace("forward", parents)
    whole = stack(list(unknown.values()))
    noise = case.noise(whole.size, 7)
    noise = np.vstack([noise, -noise])
    noise = noise @ np.linalg.inv(np.linalg.cholesky(noise.T @ noise / len(noise))).T
    points = whole.mean + noise @ np.linalg.cholesky(whole.cov).T
    cuts = np.cumsum([x.size for x in unknown.values()])[:-1]
    parts = dict(zip(unknown, np.split(points, cuts, -1), strict=True))
    each = node.forward(**case.padded(parents | parts))
    means = np.broadcast_to(each.mean, (len(points), each.size))
    log_mass, mean, cov = Estimate.of(np.hstack([points, means]).T, np.zeros(len(points)))
    cov[whole.size :, whole.size :] += each.cov.reshape(-1, each.size, each.size).mean(0)
    joint = stack([whole, node.forward(**parents)])
    gap = _gap((log_mass, joint.mean, joint.cov), (log_mass, mean, cov))
    return Discrepancy("forward", "its average over the parents", gap)


def _outgoing(case: RandomCase) -> Discrepancy:
    """Compare the messages to all the discrete ports with sums over their joint states."""
    node = case.node
    names = [name for name, port in node.ports.items() if isinstance(port, Ref)]
    shape = [node.ports[name].variable.size for name in names]
    memory.require(8 * len(names) * math.prod(shape), f"Enumerating {node}", "Check a smaller one.")
    states, incoming = np.indices(shape), case.rng.normal(size=(len(names), shape[0]))
    logs = case.density(case.point | dict(zip(names, states, strict=True)))
    logs = logs + sum(message[state] for message, state in zip(incoming, states, strict=True))
    axes = range(len(names))
    sums = [logsumexp(np.moveaxis(logs, i, 0).reshape(shape[i], -1), 1) for i in axes]
    numbers = {k: x[..., None] for k, x in case.point.items() if k not in names}
    found = node.outgoing(incoming[..., None], np.logaddexp, **numbers)[..., 0] + incoming
    found, exact = (np.exp(x - logsumexp(x, 1, True)) for x in (found, np.array(sums)))
    return Discrepancy("outgoing", "enumeration", abs(found - exact).max())


def _expansion(case: RandomCase) -> Iterator[Discrepancy]:
    """Compare a cost's quadratic model with its value and its derivatives."""
    node = case.node
    model = node.expansion(**case.point)
    yield Discrepancy("expansion", "the value", _miss(model.value, node.value(**case.point)))
    if case.unknown:
        slope = _slope(case, lambda ports: node.value(**ports))
        yield Discrepancy("expansion", "the value's slope", _miss(model.gradient, slope))
    if case.unknown and node.quadratic:  # any other model leaves out downward curvature
        curvature = _slope(case, lambda ports: node.expansion(**ports).gradient)
        yield Discrepancy("expansion", "the gradient's slope", _miss(model.hessian, curvature))


def _conjugate(case: RandomCase, prior: Any) -> Iterator[Discrepancy]:
    """Hold a prior's rules to two identities: its predictions sum to one, and Bayes' rule.

    A point estimate has no Bayes' rule, and must instead fit some data better than its neighbours.
    """
    node = case.node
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
    data = {k: x for k, x in case.point.items() if not is_random(node.ports[k])}

    def outcome(values: np.ndarray) -> Any:
        return node.outcome(**case.padded({**data, child: values}))

    if child in case.unknown:
        start = case.unknown[child]
        total = case.integrated(lambda x: belief.log_predictive(outcome(x)), start.mean, start.cov)[
            0
        ]
    else:
        total = logsumexp(belief.log_predictive(outcome(np.arange(node.parameter_shape[0]))), 0)
    yield Discrepancy("log_predictive", "a total of one", abs(total))
    if isinstance(belief, EstimatedWeights):
        seen = outcome(case.rng.integers(node.parameter_shape[0], size=20))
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


def _slope(case: RandomCase, function: Callable[[Any], Any]) -> np.ndarray:
    """Return the derivative along each unknown component, end to end on the last axis."""
    parts = spans({name: belief.size for name, belief in case.unknown.items()})
    slope = derivatives.jacobian(
        lambda x: function(case.point | {name: x[at] for name, at in parts.items()})
    )
    return slope(np.concatenate([case.point[name] for name in parts]))[1]


def _miss(found: np.ndarray, expected: np.ndarray) -> float:
    return abs(found - expected).max() / (abs(expected).max() or 1.0)


def _gap(found: tuple[Any, ...], expected: tuple[Any, ...]) -> float:
    if np.all(found[0] == -np.inf) and expected[0] == -np.inf:
        return 0.0
    unit = np.sqrt(np.diag(expected[2]))
    unit = np.where(unit > 0, unit, 1.0)
    units = (1.0, unit, 2 * np.outer(unit, unit))
    return np.max([np.max(abs(a - b) / u) for a, b, u in zip(found, expected, units, strict=True)])
