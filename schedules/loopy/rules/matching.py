"""Expectation propagation: rules that match the moments of a factor's belief."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.control import cond
from factorgraph.engine.linalg import ROUND_OFF, join, logsumexp, peak, positive_part, root, solve
from factorgraph.engine.tree import Array, Tree
from factorgraph.engine.user_code.auditing import excused
from factorgraph.messages import information, mixture
from factorgraph.messages.gaussian import OWN, Gaussian, Moments, retilted, stack
from factorgraph.messages.information import integrate, leading, trailing
from factorgraph.schedules.loopy.rules.base import Port, Proposal, TiltedJoint
from factorgraph.schedules.loopy.rules.gaussians import Equations, Linear, Real, rows_of

#: A direction that a factor leaves flat gets this many times the variance of the others.
WIDE = 1e6
#: Gives a rule's ports, from a Gaussian for each port with reals and some lanes of the inputs.
Arguments = Callable[[dict[int, Gaussian], Tree], dict[str, Any]]


class Inputs(NamedTuple):
    """What `Arguments` takes, and any `origin` (reals, lanes) that the reals are measured from."""

    values: Tree
    origin: Array = None


class Projected(Real):
    """Expectation propagation: each port's moments under `joint`, divided by its cavity.

    Nothing is sent while `joint` is not a distribution. Negative precisions bring that about, and
    `restricted` is the share of them to leave out. Minka's (2001) restricted EP leaves out all.
    """

    label = "match moments"
    exact = False

    def propose(
        self, cavities: Array, held: Array, numbers: Tree, restricted: Array = 0.0
    ) -> Proposal:
        """Project the factor's belief onto each port's family."""
        return self.project(self.joint(cavities, held, numbers), cavities, held, restricted)

    def project(
        self, joint: TiltedJoint, cavities: Array, held: Array, restricted: Array
    ) -> Proposal:
        """Return the messages that would give each port the moments of `joint`."""
        log_mass, moments, bounded = joint
        assert moments is not None
        possible, every = log_mass != -np.inf, tuple(range(1, log_mass.ndim))
        valid = (bounded | ~possible).all(every) & ~_is_flat(joint)
        mean = np.where(possible[..., None], moments.mean, 0.0)
        cov = np.where(possible[..., None, None], moments.cov, 0.0)
        parts = []
        olds = zip(self.ports, self.parts(cavities), self.parts(held), strict=True)
        for i, (port, message, old) in enumerate(olds):
            summed = tuple(1 + k for k, mode in enumerate(self.modes) if mode != i)
            total = logsumexp(log_mass, summed, keepdims=True)
            best = log_mass.max(summed, keepdims=True) if self.by_max else total
            weights, form = best.reshape(len(best), -1).T, None
            if port.size:
                share = mixture.shares(np.exp(log_mass - peak(log_mass, summed)), summed)
                own = Moments(mean, cov).part(slice(self.starts[i], self.starts[i + 1]))
                target = _target(port, mixture.match(share, own, summed), message, restricted)
                form, log_scale, regular = _divided(port, target, message, old)
                form = np.where(weights == -np.inf, 0.0, form)
                valid = valid & (regular | (weights == -np.inf)).all(0)
                weights = np.where(weights == -np.inf, weights, weights + log_scale)
            if port.states:
                weights = np.where(weights == -np.inf, weights, weights - port.log_weights(message))
            parts.append((weights, form))
        return self.proposal(parts, cavities, held, valid)


class Mixed(Projected, Linear):
    """A factor that is linear and Gaussian given the states of its ports."""

    def propose(
        self, cavities: Array, held: Array, numbers: Equations, restricted: Array = 0.0
    ) -> Proposal:
        """Match moments. A flat belief has none, so then average the linear messages instead."""
        joint = self.joint(cavities, held, numbers)
        matched, flat = self.project(joint, cavities, held, restricted), _is_flat(joint)

        def started() -> Proposal:
            start = self._start(cavities, held, numbers)._replace(provisional=True)
            return tree.apply(lambda a, b: np.where(flat, a, b), start, matched)

        return cond(~flat.any(), lambda: matched, started)

    def _start(self, cavities: Array, held: Array, numbers: Equations) -> Proposal:
        """Average the linear messages over the states, and say nothing about those."""
        incoming, log_weight = self.incoming(cavities, held)
        possible = np.where(log_weight + numbers.log_scale == -np.inf, 0.0, 1.0)
        forms, parts = self.forms(numbers.rows, incoming), []
        for i, port in enumerate(self.ports):
            weights, form = np.zeros((port.states, 1)), None
            if port.size:
                summed = tuple(k for k, mode in enumerate(self.modes) if mode != i)
                form = (forms[i] * mixture.shares(possible, summed)).sum(
                    tuple(3 + k for k in summed)
                )
                form = form.reshape(*form.shape[:3], -1, form.shape[-1])
                # Damping would never quite take back a pin that only some states call for.
                form = form * (np.arange(port.forms) == 0)[:, None, None]
            parts.append((weights, form))
        return self.proposal(parts, cavities, held, True)


class NonlinearRule(Projected):
    """Base of the rules that call a factor's own on its cavities. Its numbers are `Inputs`."""

    def __init__(
        self, ports: Sequence[Port], by_max: bool, rule: Callable[..., Any], arguments: Arguments
    ) -> None:
        super().__init__(ports, by_max)
        self._rule, self._arguments = rule, arguments

    def shifted(self, numbers: Any, origin: np.ndarray) -> Tree:
        """Keep the origin, to add to the cavities."""
        return numbers._replace(origin=origin)

    def source(self, port: int, cavity: information.Conditionals) -> Gaussian:
        """Return a port's cavity as a Gaussian with a source of its own."""
        mean, R, _ = map(self.first, cavity.solved())
        return Gaussian.of(mean, {port: R})

    def arguments(self, vectors: dict[int, Gaussian], numbers: Inputs) -> dict[str, Any]:
        """Return the ports that the factor's rule takes."""
        if numbers.origin is not None:
            origin = np.expand_dims(numbers.origin.T, tuple(range(1, 1 + len(self.modes))))
            ends = self.starts
            vectors = {i: x + origin[..., ends[i] : ends[i + 1]] for i, x in vectors.items()}
        return self._arguments(vectors, numbers.values)


class Linearised(NonlinearRule, Linear):
    """A factor whose `forward` rule fits a line under its parents' cavities.

    ``rule(ports)`` gives the child's prediction less the child. Only the port `child`, which
    nothing else reads, may have a cavity that is not proper.
    """

    child: int | None = None

    def joint(self, cavities: Array, held: Array, numbers: Inputs) -> TiltedJoint:  # type: ignore[override]
        """Turn the prediction into rows over the reals, and go on as for a linear factor."""
        vectors, sources, proper = {}, {}, np.ones(1, bool)
        for i, rows in self.incoming(cavities, held)[0].items():
            n = self.ports[i].size
            if i == self.child:
                lead = (1,) * (1 + len(self.modes))
                vectors[i] = Gaussian.of(np.zeros((*lead, n)), {i: np.eye(n)})
                sources[i] = np.eye(n, n + 1)
                continue
            found = integrate(rows)[0]
            vectors[i] = self.source(i, found)
            scale = np.where(found.exact | (found.precision < 0), 0.0, np.sqrt(found.precision))
            sources[i] = self.first(leading(found.pivots * scale[:, None], 2))
            proper = proper & self.first(found.proper)
        with excused(~proper.all()):
            miss = self._rule(self.arguments(vectors, numbers))
        # Each source is ``a @ x - y`` for the rows [a, y] of its cavity.
        parts = [miss.roots[i].mT @ rows for i, rows in sources.items()]
        target = sum(part[..., -1:] for part in parts) - miss.mean[..., None]
        matrix = join([*(part[..., :-1] for part in parts), target], -1, 2)
        noise = miss.roots[OWN].mT @ miss.roots[OWN]
        noise = np.broadcast_to(noise, np.broadcast_shapes(noise.shape, (*matrix.shape[:-2], 1, 1)))
        rows, log_scale = information.whiten(
            *(np.moveaxis(trailing(x, 2), 2, -1) for x in (noise, matrix))
        )
        usable = proper
        if self.ports[0].forms == 1:
            usable, rows = proper & ~self.first(rows.exact.any(0)), rows._replace(exact=None)
        joint = Linear.joint(self, cavities, held, Equations(rows, log_scale))
        return TiltedJoint(
            np.where(usable, joint.log_mass, 0.0), joint.moments, joint.bounded & usable
        )


class Tilted(NonlinearRule):
    """A factor with a `tilted` rule. While a cavity is not proper, any `fallback` serves."""

    fallback: Linearised | None = None

    def joint(self, cavities: Array, held: Array, numbers: Inputs) -> TiltedJoint:
        """Ask the factor for the moments of its arguments, and move the reals with them."""
        incoming, log_weight = self.incoming(cavities, held)
        vectors, proper = {}, True
        for i, rows in incoming.items():
            found = integrate(rows)[0]
            vectors[i] = self.source(i, found)
            log_weight, proper = log_weight + found.log_volume, proper & found.proper
        ports, proper = self.arguments(vectors, numbers), self.first(proper)
        with excused(~proper.all()):
            log_mass, mean, cov = self._rule(**ports)
        about = stack([port for port in ports.values() if isinstance(port, Gaussian)])
        whole = retilted(stack(list(vectors.values())), about, Moments(mean, cov), "tilted")
        # A cavity that is not proper gives the rule nonsense, which must not rule out a state.
        log_mass = self.first(log_weight) + np.where(proper, log_mass, 0.0)
        joint = TiltedJoint(log_mass, Moments(whole.mean, whole.cov), proper)
        if self.fallback is None:
            return joint
        other = self.fallback.joint(cavities, held, numbers)
        tilts = proper.all(tuple(range(1, proper.ndim)))

        def either(own: Array, others: Array) -> Array:
            return np.where(tilts.reshape(-1, *[1] * (own.ndim - 1)), own, others)

        moments = Moments(whole.mean, whole.cov, np.zeros(whole.cov.shape))
        return tree.apply(either, joint._replace(moments=moments), other)


class Reweighing(NonlinearRule):
    """A factor with a `reweighted` rule, which takes flat cavities too.

    What it leaves flat has no moments. That is made wide instead, in a provisional message.
    """

    def joint(self, cavities: Array, held: Array, numbers: Inputs) -> TiltedJoint:
        """Ask the factor for the belief about the cavities' sources."""
        return self._joint(cavities, held, numbers)[0]

    def propose(
        self, cavities: Array, held: Array, numbers: Tree, restricted: Array = 0.0
    ) -> Proposal:
        """Project the factor's belief onto each port's family."""
        joint, widened = self._joint(cavities, held, numbers)
        return self.project(joint, cavities, held, restricted)._replace(provisional=widened)

    def _joint(self, cavities: Array, held: Array, numbers: Inputs) -> tuple[TiltedJoint, Array]:
        incoming, log_weight = self.incoming(cavities, held)
        vectors, bounded = {}, True
        for i, rows in incoming.items():
            found = integrate(rows)[0]
            mean, R, free = map(self.first, found.solved())
            vectors[i] = Gaussian.of(mean, {i: R + free}, {i: (free != 0).any(-1)})
            log_weight = log_weight + found.log_volume
            bounded = bounded & self.first((found.precision >= 0).all(0))
        about, new = self._rule(**self.arguments(vectors, numbers))
        whole = new.moved(stack(list(vectors.values())), about, "tilted")
        cov, free = whole.cov, whole.free
        sizes = [np.trace(x, 0, -2, -1)[..., None, None] for x in (cov, free)]
        width = WIDE * np.where(sizes[0] > 0, sizes[0], 1.0) / np.maximum(sizes[1], 1e-100)
        log_mass = self.first(log_weight) + np.where(bounded, new.log_mass, 0.0)
        joint = TiltedJoint(log_mass, Moments(whole.mean, cov + width * free), bounded)
        return joint, (sizes[1] > 0).any(tuple(range(1, cov.ndim)))


def _is_flat(joint: TiltedJoint) -> Array:
    """Tell, for each lane, whether the belief is flat in some state that is possible."""
    if joint.moments is None or joint.moments.free is None:
        return np.zeros(1, bool)
    flat = (joint.moments.free != 0).any((-2, -1)) & (joint.log_mass != -np.inf)
    return flat.any(tuple(range(1, flat.ndim)))


def _target(port: Port, matched: Moments, message: Array, restricted: Array) -> Moments:
    """Return moments (lanes, states or 1, ...), narrowed towards the cavity's if `restricted`."""
    n, lanes = port.size, message.shape[-1]
    cov = matched.cov.reshape(lanes, -1, n, n)

    def narrowed() -> Array:
        R, precision = root(cov), leading(port.form(message)[:, :n, 0], 2).swapaxes(0, 1)
        excess = R @ precision @ R.mT - np.eye(n)
        return R.mT @ solve(np.eye(n) + restricted * positive_part(excess), R)

    cov = cond(restricted == 0, lambda: cov, narrowed)
    return Moments(matched.mean.reshape(lanes, -1, n), cov)


def _divided(
    port: Port, target: Moments, message: Array, held: Array
) -> tuple[Array, Array, Array]:
    """Return the form and log scale of a Gaussian over a cavity, and whether the port holds it."""
    n = port.size
    mean, cov = trailing(target.mean, 1).swapaxes(-1, -2), trailing(target.cov, 2).swapaxes(-1, -2)
    identity = np.broadcast_to(np.eye(n)[..., None, None], (n, *mean.shape))
    matrix = np.concatenate([identity, mean[:, None]], 1)
    # Rounding in the means leaves a spread of its own, even where all the states agree exactly.
    rows, log_scale = information.whiten(cov, matrix, (ROUND_OFF * mean) ** 2)
    log_scale, pinned = log_scale + rows.log_value(), rows.exact.sum(0)
    if port.forms == 1:
        return rows._replace(exact=None).form() - port.form(message), log_scale, pinned == 0
    form, before = rows.form(), (rows_of(port, message, held).weight[n : 2 * n] != 0).sum(0)
    parts = [
        form[:, :, 0] - port.form(message)[:, :, 0],
        np.where(pinned > before, form[:, :, 1], 0.0),
    ]
    return np.stack(parts, 2), log_scale, pinned >= 0
