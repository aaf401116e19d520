"""A Gaussian times a gate, by the cheapest rule that resolves the gate under that Gaussian.

A gate's sharpness is how fast the logits of rival modes part, in nats to a standard deviation. All
modes share a fixed rule while that is low enough, and otherwise each is integrated adaptively.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.cases import over_cases
from factorgraph.engine.control import cond
from factorgraph.engine.tree import Array
from factorgraph.messages.nonlinear import quadrature
from factorgraph.nodes.quadrature import adaptive

Tilt = tuple[Array, Array, Array]

#: A mode is a rival if it comes within so many nats of the likeliest, within so many deviations.
NATS, DEVIATIONS = 5.0, 4.5
#: A mode that is no rival lies beyond every fixed rule, if it is sharper than this.
IN_THE_TAIL = 2.5
#: A narrow region leaves a hole in its rivals, which so many copies of a grid do not miss.
COPIES = 21
#: The fixed rule along one direction, and the most sharpness that it resolves.
LINE, LINE_LIMIT = quadrature.trapezoid(1, 72, 8.0), 14.0


def log_share(logits: Array, out: Array) -> Array:
    """Return the log probability (..., count) of a state, given logits (..., states, count)."""
    return linalg.pick(logits, out, -2) - linalg.logsumexp(logits, -2)


class Gated:
    """A Gaussian (`mean`, `cov`) times the probability that a gate gives the state `out`."""

    def __init__(
        self, gate: Any, out: Array, mean: Array, cov: Array, arrays: Mapping[str, Array]
    ) -> None:
        self.gate, self.out, self.mean, self.cov, self.arrays = gate, out, mean, cov, arrays
        self.n, self.bends = mean.shape[-1], gate.bends(**arrays)
        # All logits are measured from that of the mode which is likeliest at the mean.
        logits = gate.logits(mean[..., None], **arrays)[..., 0]
        states, behind = np.arange(logits.shape[-1]), logits.max(-1, keepdims=True) - logits
        self.behind = behind
        top = np.where(states == np.argmax(logits, -1)[..., None], 1.0, 0.0)
        slopes = gate.slopes(mean, **arrays)
        self.slopes = (slopes - top[..., None, :] @ slopes) @ linalg.root(cov).mT
        slope, bend = np.sqrt((self.slopes * self.slopes).sum(-1)), 0.0
        if self.bends is not None:
            bends = self.bends - (top[..., None, None] * self.bends).sum(-3, keepdims=True)
            bends = bends @ cov[..., None, :, :]
            bend = np.sqrt(abs((bends * bends.mT).sum((-2, -1))))
        rival = behind < NATS + DEVIATIONS * (slope + DEVIATIONS / 2 * bend)
        sharpness = slope + DEVIATIONS * bend
        self.sharpness = np.where(rival, sharpness, 0.0).max(-1)
        #: Whether the state lies within reach of the fixed rules, or has no weight to matter.
        self.near: Array = np.True_
        cases = math.prod(np.broadcast_shapes(np.shape(out), mean.shape[:-1]))
        if np.size(out) == 1 or cases < np.size(out) * math.prod(mean.shape[:-1]):
            # The state is given, not one of all those that are tried under each belief.
            far = (behind > NATS + 3 * slope) & (behind < np.inf) & (sharpness > IN_THE_TAIL)
            self.near = ~(far & (states == out[..., None])).any(-1)

    def tilted(self) -> Tilt:
        """Return the log probability of the state, and the Gaussian's moments given it."""
        found, done = (np.zeros(()), self.mean, self.cov), np.False_
        for suits, rule in self._rules():
            found, done = self._tried(found, done, suits & self.near & ~done, rule)
        return cond(done.all(), lambda: found, lambda: self._adaptive(found, ~done))

    def _rules(self) -> Iterator[tuple[Array, Callable[[], tuple[Tilt, Array]]]]:
        """Yield each fixed rule, after the cases in which it may err by less than 1%."""
        n = self.n
        if self.bends is None:  # modes in a row, such as intervals of one component, need one axis
            sizes = (self.slopes * self.slopes).sum(-1)
            axis = linalg.pick(self.slopes, np.argmax(sizes, -1), -2)
            axis = axis / np.sqrt(np.maximum(sizes.max(-1, keepdims=True), 1e-300))
            across = sizes - np.matvec(self.slopes, axis) ** 2
            in_a_row = (across <= 1e-8 + linalg.ROUND_OFF * sizes).all(-1)
            yield in_a_row, functools.partial(self._along, axis)
        if n == 1:
            rules = [] if self.bends is None else [(LINE_LIMIT, LINE)]
        elif n == 2:
            rules = [(1.5, quadrature.points(2)), (8.0, quadrature.trapezoid(2, 44, 7.0))]
        elif n == 3:
            rules = [(0.8, quadrature.points(3)), (1.5, quadrature.points(3, 512))]
            rules.append((4.0, quadrature.trapezoid(3, 20, 6.0)))
        else:
            rules = [(0.3, quadrature.points(n)), (2.0, quadrature.points(n, max(2048, 32 * n)))]
        for limit, rule in rules:
            yield self.sharpness <= limit, functools.partial(self._fixed, rule)

    def _tried(
        self, found: Tilt, done: Array, chosen: Array, rule: Callable[[], tuple[Tilt, Array]]
    ) -> tuple[Tilt, Array]:
        def applied() -> tuple[Tilt, Array]:
            own, resolved = rule()
            return _where(chosen & resolved, own, found), done | (chosen & resolved)

        return cond(chosen.any(), applied, lambda: (found, done))

    def _fixed(self, rule: quadrature.Points) -> tuple[Tilt, Array]:
        def log_factor(at: Array) -> Array:
            return log_share(self.gate.logits(at, **self.arrays), self.out)

        return quadrature.tilted(self.mean, self.cov, log_factor, rule), np.True_

    def _along(self, axis: Array) -> tuple[Tilt, Array]:
        step = axis[..., None, :] @ linalg.root(self.cov)
        logits = np.matvec(self.slopes, axis)[..., None] * LINE.nodes[0] - self.behind[..., None]
        total = linalg.logsumexp(logits, -2)
        log_mass, source = quadrature.reweighted(LINE, linalg.pick(logits, self.out, -2) - total)
        mean, change, _ = source._replace(cov=source.cov - 1.0).through(step, self.mean)
        # Only neighbouring modes meet, and the bend of the normaliser shows how sharply.
        kink = (total[..., 2:] + total[..., :-2] - 2 * total[..., 1:-1]).max(-1)
        gap = LINE.nodes[0, 1] - LINE.nodes[0, 0]
        return (log_mass, mean, self.cov + change), kink <= (0.4 * LINE_LIMIT * gap) ** 2

    def _adaptive(self, found: Tilt, needed: Array) -> Tilt:
        def one(case: dict[str, Array]) -> Tilt:
            out, mean, cov, wanted = (case.pop(k) for k in ("out", "mean", "cov", "needed"))

            def log_factor(at: Array) -> Array:
                return log_share(self.gate.logits(at, **case), out)

            copies = 1 if self.bends is None else COPIES
            return cond(
                wanted,
                lambda: adaptive.tilted(mean, cov, log_factor, copies),
                lambda: (np.zeros(()), mean, cov),
            )

        cases = {name: (x, len(self.gate.ports[name].shape)) for name, x in self.arrays.items()}
        cases |= {"out": (self.out, 0), "mean": (self.mean, 1), "cov": (self.cov, 2)}
        own = over_cases(one, {**cases, "needed": (needed, 0)})
        if self.n not in adaptive.GRIDS:  # scattered points may not settle
            own = _where(np.isnan(own[0]), self._fixed(quadrature.points(self.n))[0], own)
        return _where(needed, own, found)


def _where(chosen: Array, first: Tilt, second: Tilt) -> Tilt:
    masks = chosen, chosen[..., None], chosen[..., None, None]
    return tuple(map(np.where, masks, first, second))  # type: ignore[return-value]
