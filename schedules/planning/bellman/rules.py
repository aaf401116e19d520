"""The arithmetic of planning: costs pulled back through a stage, averaged and minimised.

Within a stage every array has one leading axis for each of `Stage.axes`, most of length one. Real
vectors are `Gaussian`s whose root on `DECISION` is their derivative by the state and the inputs.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph import memory
from factorgraph.engine import derivatives, linalg, tree
from factorgraph.engine.cases import over_cases
from factorgraph.engine.control import steady
from factorgraph.engine.tree import Array
from factorgraph.expressions import Affine
from factorgraph.factor import Factor
from factorgraph.layout.sliced.messages import shape
from factorgraph.messages import mixture
from factorgraph.messages.discrete import align
from factorgraph.messages.gaussian import OWN, Gaussian, Moments, gaussian, stack, total
from factorgraph.messages.nonlinear import quadrature
from factorgraph.messages.nonlinear.functions import port_rank, recordings
from factorgraph.messages.quadratic import Quadratic
from factorgraph.rules import Required
from factorgraph.schedules.planning.formulation.stage import Stage

#: The source that stands for a small change in the state and the inputs, end to end.
DECISION = "decision"
#: The source of how far runs have strayed from the path by now.
SPREAD = "spread"
#: The points over which a cost that is not quadratic is averaged.
SMOOTHING_POINTS = 64
#: A table of this many probabilities takes longer to average by than to test for a change.
LARGE_TABLE = 10_000
#: The share of a cost to go that round-off alone may change from step to step.
ROUND_OFF = 2e-14
_BOUNDS = ("lower", "upper")


class ModeProbabilities(NamedTuple):
    """The probabilities of a drawn mode, and the gradient of their log if they have one."""

    probs: Array
    score: Array = None


#: The probabilities of each mode that a stage draws, parents first.
Chances = Sequence[ModeProbabilities]


class Situation(NamedTuple):
    """A belief about the state: probabilities of the modes, and moments of the reals for each."""

    probs: Array
    mean: Array
    cov: Array = None

    @property
    def overall_mean(self) -> Array:
        """The mean of the reals over all the modes."""
        return np.tensordot(self.probs, self.mean, self.probs.ndim)


class Law(NamedTuple):
    """For each mode: the joint choice, and the inputs' change ``step + gain @ state's change``."""

    step: Array
    gain: Array
    choice: Array


class Limits(NamedTuple):
    """The least and the most of each input."""

    lower: Array
    upper: Array


class Bounded(NamedTuple):
    """A constraint's quantity and its bounds (..., 1 or entries), and whether they apply."""

    quantity: Gaussian
    lower: Array
    upper: Array
    applies: Array


class TrustRegion(NamedTuple):
    """How to shorten a step where the quadratic model cannot be trusted.

    `damping` is Marquardt's. `reach` (modes, m) is how far an input goes if its cost does not bend.
    """

    damping: Array
    reach: Array

    def stiffened(self, slope: Array, bend: Array) -> Array:
        """Return a cost's curvature in the inputs (modes, choices, m, m), with the damping."""
        own, damping = linalg.diagonal(bend), self.damping
        least = abs(slope) / np.maximum(self.reach, 1e-300)[..., None, :]
        more = np.where(own > 0, damping * np.maximum(own, least), (1 + damping) * least)
        return bend + more[..., None] * np.eye(slope.shape[-1])


class Decision(NamedTuple):
    """The inputs and the joint choice to apply now, and the cost that is then expected."""

    inputs: Array
    choice: Array
    cost: Array


def point(stage: Stage, state: Array, inputs: Array) -> Gaussian:
    """Return the state and inputs (modes, ...) as the vector that derivatives are taken by."""
    mean = align(linalg.join([state, inputs], -1), stage.modes, stage.axes)
    return Gaussian.of(mean, {DECISION: np.eye(stage.n + stage.m)})


def predict(factor: Factor, source: Hashable, noisy: bool, ports: Mapping[str, Any]) -> Gaussian:
    """Return a factor's child to first order in its parents, with its own noise or without."""
    wanted: list[Required] = ["forward"] if factor.linear else ["tangent", "forward"]
    vector = factor.rule(*wanted, needed="to plan through")[1](**ports)
    roots = {key: root for key, root in vector.roots.items() if noisy or key != OWN}
    return Gaussian.of(vector.mean, roots).named(source)


def chance(factor: Factor, ports: Mapping[str, Any]) -> ModeProbabilities:
    """Return a discrete factor's probabilities where its real ports are at their means."""
    if (port := factor.probs_port) and not factor.runs_users_code:
        return ModeProbabilities(linalg.pick(ports[port], ports[factor.child or ""], -1))
    at, reals = _at_means(factor, ports)
    probs = np.exp(factor.rule("log_density", needed="to plan through")[1](**at))
    if DECISION not in reals.roots:
        return ModeProbabilities(probs)
    score = factor.rules.score(**at) if factor.has.score else _score(factor, at)
    return ModeProbabilities(probs, np.matvec(reals.roots[DECISION], score))


def average(
    axes: tuple[int, ...], chances: Chances, vectors: Mapping[Any, Gaussian]
) -> dict[Any, Gaussian]:
    """Return the vectors' means over gated modes. Their derivatives count the gates' own."""
    probs = functools.reduce(np.multiply, [each.probs for each in chances])
    share = (probs if len(chances) == len(axes) else mixture.shares(probs, axes))[..., None]
    score = total([each.score for each in chances if each.score is not None], None)

    def one(vector: Gaussian) -> Gaussian:
        mean, roots = (share * vector.mean).sum(axes, keepdims=True), dict(vector.roots)
        if score is not None:
            roots[DECISION] = roots.get(DECISION, 0.0) + linalg.outer(score, vector.mean - mean)
        weighted = {key: share[..., None] * root for key, root in roots.items()}
        return Gaussian.of(mean, {key: x.sum(axes, keepdims=True) for key, x in weighted.items()})

    return {slot: one(vector) for slot, vector in vectors.items()}


def charge(
    factor: Factor, size: int, ports: Mapping[str, Any], active: Array, smooth: bool = False
) -> Quadratic:
    """Return a cost as a function of the `size` entries of `DECISION`, averaged over noise.

    That is to second order, or with `smooth` by quadrature.
    """
    at, reals = _at_means(factor, ports)
    if smooth and SPREAD in reals.roots and not factor.quadratic:
        cost = _smoothed(factor, size, at, reals)
    elif reals.roots:
        cost = factor.rules.expansion(**at).expected(_without_spread(reals, size), DECISION, size)
    else:
        cost = Quadratic(factor.rules.value(**at), np.zeros(size), np.zeros((size, size)))
    # A cost may be undefined where it does not apply, so zero it by choice and not by product.
    return Quadratic(*(np.where(active > 0, part, 0.0) for part in cost.scaled(active)))


def bound(factor: Factor, ports: Mapping[str, Any], active: Array) -> Bounded:
    """Return a constraint's quantity to first order, with its bounds."""
    lower, upper = (
        ports[name] if factor.ports[name].shape else ports[name][..., None] for name in _BOUNDS
    )
    return Bounded(factor.rules.tangent(**_unbounded(ports)), lower, upper, active > 0)


def curvature(factor: Factor, size: int, ports: Mapping[str, Any], prices: Array) -> Quadratic:
    """Return what the bending of a constraint's function adds to the cost, at some prices."""
    arguments = _unbounded(ports)
    reals = stack([x for x in arguments.values() if isinstance(x, Gaussian)])
    found = factor.rules.expansion(prices=prices, **arguments).through(reals.roots[DECISION])
    priced = (prices != 0).any(-1)[..., None, None]
    return Quadratic(np.zeros(()), np.zeros(size), np.where(priced, found.hessian, 0.0))


def pull_back(
    stage: Stage, later: Quadratic, about: Array, state: Gaussian, bend: Array = None
) -> Quadratic:
    """Return the next step's cost to go, which is `about` a state, as a function of this one.

    Bounds hold a mode's mean, and not each branch that makes it up. So with them, what branches pay
    for straying from that mean has a curvature of its own, `bend`.
    """
    later, about, bend = tree.apply(
        lambda x: align(x, stage.next_modes, stage.axes), (later, about, bend)
    )
    size, own = stage.n + stage.m, later if bend is None else later._replace(hessian=bend)
    state = _without_spread(state, size)
    found = own.moved(state.mean - about).expected(state, DECISION, size)
    if bend is None:
        return found
    return found._replace(hessian=later.expected(state, DECISION, size).hessian)


def expect(stage: Stage, chances: Chances, terms: Sequence[Quadratic]) -> Quadratic:
    """Add costs up and average them over the drawn modes, children first: (modes, choices, ...)."""
    rank = len(stage.axes)
    terms = [_padded(term, rank) for term in terms]
    for axis, (probs, score) in reversed(list(enumerate(chances, rank - len(chances)))):
        varies = [any(part.shape[axis] > 1 for part in term) for term in terms]
        if any(varies):
            term = functools.reduce(Quadratic.plus, itertools.compress(terms, varies))
            _require_room(stage, probs, term)
            if score is not None:
                term = term._replace(gradient=term.gradient + score * term.value[..., None])
            terms = [x for x, moves in zip(terms, varies, strict=True) if not moves]
            if probs.size < LARGE_TABLE or term.gradient.shape[-1] or term.value.shape[axis] == 1:
                terms.append(term.scaled(probs).summed((axis,)))
            else:
                mean = _settling_mean(probs, term.value, axis)
                terms.append(Quadratic(mean, *(x.sum(axis, keepdims=True) for x in term[1:])))
    lead, drawn = shape((*stage.modes, *stage.choices)), tuple(range(rank - len(chances), rank))
    parts = [np.squeeze(part, drawn) for part in functools.reduce(Quadratic.plus, terms)]
    return Quadratic(*(np.broadcast_to(x, lead + x.shape[len(lead) :]) for x in parts))


def minimise(
    stage: Stage, cost: Quadratic, trust: TrustRegion | None = None
) -> tuple[Quadratic, Law]:
    """Return the least cost for each state, and the law that gives it: one step of Riccati's."""
    n, m, rank = stage.n, stage.m, len(stage.modes)
    cost = _by_choice(stage, cost)
    lead = cost.value.shape
    step, gain = np.zeros((*lead, m)), np.zeros((*lead, m, n))
    if m:
        bend, slope = cost.hessian[..., n:, n:], cost.gradient[..., n:]
        bend = bend if trust is None else trust.stiffened(slope, bend)
        W, _ = linalg.whitener(bend)
        step, gain = -np.vecmat(np.matvec(W, slope), W), -W.mT @ (W @ cost.hessian[..., n:, :n])
        cost = cost.moved(linalg.join([np.zeros(n), step], -1)).closed(gain)
    cost = cost._replace(hessian=0.5 * (cost.hessian + cost.hessian.mT))
    choice = np.argmin(cost.value, -1)
    value, (step, gain) = tree.apply(
        lambda x: linalg.pick(x, choice, rank - x.ndim) if lead[-1] > 1 else np.squeeze(x, rank),
        (cost, (step, gain)),
    )
    return value, Law(step, gain, choice)


def decide(
    stage: Stage, cost: Quadratic, about: Array, start: Situation, trust: TrustRegion | None = None
) -> Decision:
    """Return the one decision of least expected cost under a belief about the present state.

    `cost` (modes, choices, ...) is `about` a state and inputs, (modes, n + m).
    """
    n, modes = stage.n, tuple(range(len(stage.modes)))
    guess = (start.probs[..., None] * about[..., n:]).sum(modes)
    gap = linalg.join([start.mean, guess], -1) - about
    cost = _by_choice(stage, cost).moved(gap[..., None, :])
    unsure = (cost.hessian[..., :n, :n] * start.cov[..., None, :, :]).sum((-2, -1))
    cost = Quadratic(cost.value + 0.5 * unsure, cost.gradient[..., n:], cost.hessian[..., n:, n:])
    bend = cost.hessian if trust is None else trust.stiffened(cost.gradient, cost.hessian)
    bend = (start.probs[..., None, None, None] * bend).sum(modes)
    cost = Quadratic(*(part.sum(modes) for part in cost.scaled(start.probs[..., None])))
    step = cost.gradient
    if stage.m:
        step = -linalg.solve(bend, cost.gradient[..., None])[..., 0]
    values = cost.moved(step).value
    choice = np.argmin(values, -1)
    return Decision(guess + linalg.pick(step, choice, -2), choice, values.min())


def advance(
    stage: Stage,
    now: Situation,
    choice: Array,
    chances: Chances,
    state: Gaussian,
) -> Situation:
    """Return the belief about the next state, with one mean for each of its modes."""
    axes, keep = stage.axes, stage.next_modes
    if now.cov is None:
        return Situation(now.probs, state.mean.reshape(stage.n))
    weights = align(taken(stage, now.probs, choice), (*stage.modes, *stage.choices), axes)
    weights = functools.reduce(np.multiply, [each.probs for each in chances], weights)
    summed = tuple(i for i, axis in enumerate(axes) if axis not in keep)
    weights = np.broadcast_to(weights, shape(axes))
    parts = Moments(state.mean, state.cov)
    mean, cov, _ = mixture.match(mixture.shares(weights, summed), parts, summed)
    rest = tuple(axis for axis in axes if axis in keep)
    found = Situation(weights.sum(summed, keepdims=True), mean, cov)
    if not summed:
        found = found._replace(mean=mean + 0 * weights[..., None])
        found = found._replace(cov=cov + 0 * weights[..., None, None])
    return tree.apply(lambda x: align(np.squeeze(x, summed), rest, keep), found)


def taken(stage: Stage, probs: Array, choice: Array) -> Array:
    """Return the probabilities (modes, choices), given the modes' and the choice in each."""
    options = shape(stage.choices)
    chosen = np.arange(math.prod(options)) == choice[..., None]
    return np.where(chosen, probs[..., None], 0.0).reshape(shape(stage.modes) + options)


def normalised(values: Array) -> tuple[Array, Array, Array]:
    """Return z, level and scale, where ``values = level + scale * z`` and z is at most one."""
    level = np.clip(0.0, values.min(), values.max())
    scale = np.maximum(abs(values - level).max(), 1e-300)
    return (values - level) / scale, level, scale


def either(test: Array, yes: Any, no: Any) -> Any:
    """Return one of two trees of arrays, entry by entry."""
    return tree.apply(functools.partial(np.where, test), yes, no)


def _by_choice(stage: Stage, cost: Quadratic) -> Quadratic:
    """Return a cost with one axis for the joint choice, in place of one for each or none."""
    lead, rank = (*shape(stage.modes), math.prod(shape(stage.choices))), cost.value.ndim
    return Quadratic(*(part.reshape(lead + part.shape[rank:]) for part in cost))


def _unbounded(ports: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in ports.items() if name not in _BOUNDS}


def _at_means(factor: Factor, ports: Mapping[str, Any]) -> tuple[dict[str, Array], Gaussian]:
    """Return the ports as plain arrays, and the affine ones end to end."""
    reals = {k: gaussian(x) for k, x in ports.items() if isinstance(factor.ports[k], Affine)}
    return {**ports, **{k: x.mean for k, x in reals.items()}}, stack(list(reals.values()))


def _score(factor: Factor, at: Mapping[str, Array]) -> Array:
    """Return the gradient of a factor's log density in its affine ports, end to end."""
    reals = [name for name in at if isinstance(factor.ports[name], Affine)]
    gradient = derivatives.gradient(
        lambda vectors, rest: factor.rules.log_density(**vectors, **rest),
        recordings(factor, "score"),
    )

    def one(case: dict[str, Array]) -> Array:
        _, slopes = gradient({name: case.pop(name) for name in reals}, case)
        return np.concatenate([slopes[name] for name in reals])

    return over_cases(one, {name: (x, port_rank(factor.ports[name])) for name, x in at.items()})


def _settling_mean(probs: Array, values: Array, axis: int) -> Array:
    """Return the mean of some values, by a product that is skipped once their shape has settled.

    Far from the horizon, a cost to go changes only by a constant and by the discount.
    """
    scaled, level, scale = normalised(values)
    form = steady(scaled, lambda: ROUND_OFF * abs(values) / scale)
    weighed = np.vecdot(np.moveaxis(probs, axis, -1), np.moveaxis(form, axis, -1))
    return level + scale * np.expand_dims(weighed, axis)


def _smoothed(factor: Factor, size: int, at: dict[str, Array], reals: Gaussian) -> Quadratic:
    """Return the mean of any cost over its noise, with the means of its derivatives."""
    roots = {key: root for key, root in reals.roots.items() if key != DECISION}
    n, rank = reals.size, reals.mean.ndim - 1
    # A coarse grid would stop short of the tails, which is where a steep cost lies.
    rule = quadrature.points(n) if n < 3 else quadrature.scattered(n, max(SMOOTHING_POINTS, 8 * n))
    points = rule.placed(reals.mean, linalg.root(Gaussian.of(reals.mean, roots).cov)).mT
    sizes = {k: x.shape[-1] for k, x in at.items() if isinstance(factor.ports[k], Affine)}
    ports = {k: np.expand_dims(x, rank) for k, x in at.items()}
    ports |= {name: points[..., part] for name, part in linalg.spans(sizes).items()}
    if not size:
        value = (factor.rules.value(**ports) * rule.weights).sum(-1)
        return Quadratic(value, np.zeros(0), np.zeros((0, 0)))
    each = factor.rules.expansion(**ports).scaled(rule.weights)
    cost = Quadratic(*(part.sum(rank) for part in each))
    # The cost to go adds the spread's share again, through the noise of earlier steps.
    again = (roots[SPREAD] @ cost.hessian * roots[SPREAD]).sum((-2, -1)) / 2
    return cost._replace(value=cost.value - again).through(reals.roots[DECISION])


def _without_spread(vector: Gaussian, size: int) -> Gaussian:
    """Drop the path's spread in a backward pass, where it says only how far to smooth."""
    if not size or SPREAD not in vector.roots:
        return vector
    return Gaussian.of(vector.mean, {k: x for k, x in vector.roots.items() if k != SPREAD})


def _padded(cost: Quadratic, rank: int) -> Quadratic:
    """Give each part of a cost `rank` leading axes."""
    shapes = ((1,) * (rank + core - np.ndim(x)) + np.shape(x) for core, x in enumerate(cost))
    return Quadratic(*map(np.reshape, cost, shapes))


def _require_room(stage: Stage, probs: Array, term: Quadratic) -> None:
    entries = math.prod(np.broadcast_shapes(probs.shape, term.value.shape))
    memory.require(
        24 * entries * (stage.n + stage.m + 1) ** 2,
        f"The costs for each state of {', '.join(dict.fromkeys(x.name for x in stage.axes))}",
        "Plan with fewer modes, or for independent parts of the graph one at a time.",
    )
