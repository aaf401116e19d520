"""State-dependent switching: a discrete variable whose probabilities depend on real ones."""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.tree import Array
from factorgraph.errors import GraphError
from factorgraph.expressions import Coefficient, affine, coefficient
from factorgraph.factor import Factor
from factorgraph.learning import Cells, Counts, Pinned, Quadratic, Scatter, Surrogate
from factorgraph.messages import discrete
from factorgraph.messages.gaussian import Gaussian, gaussian
from factorgraph.messages.nonlinear import quadrature
from factorgraph.nodes.normal import covariance
from factorgraph.nodes.quadrature.adaptive import RESOLUTION
from factorgraph.nodes.quadrature.gates import Gated, log_share
from factorgraph.options import require_count
from factorgraph.variables import Ref, require_discrete

#: A gate of this sharpness cuts a belief, and does so often if at this share of its occurrences.
CUTS, OFTEN = 1.0, 0.1
#: Such a gate is fitted by differences if it has up to so many entries, each costing two passes.
MOST_DIFFERENCED = 40


class GateMoments(NamedTuple):
    """Second moments (..., states, n + 1, n + 1) of ``(by, 1)``, under two weights for each state.

    `surplus` weighs by whether the state was taken, less its probability p. `doubt` weighs by
    ``2 p (1 - p)``, which bounds the softmax's curvature with one block for each state. `sharp`
    counts the occurrences at which the gate cuts the belief, which is then far from Gaussian.
    """

    surplus: Array
    doubt: Array
    sharp: Array


class Gate(Factor):
    """Base of the gates: ``p(out = k | by)`` is the softmax of the subclass's `logits`."""

    child = "out"

    def __init__(self, out: Ref, by: Any, points: int | None, **arrays: Any) -> None:
        require_discrete(out, type(self).__name__)
        if points is not None:
            require_count(points, "points", error=GraphError)
        ports = {name: coefficient(x, f"the {name} of a gate") for name, x in arrays.items()}
        super().__init__(out=out, by=affine(by), **ports)
        self.points = points

    @property
    def resolution(self) -> float:
        """As for any factor. A fixed rule moves smoothly."""
        return RESOLUTION if self.points is None else 0.0

    def logits(self, at: Array, **arrays: Array) -> Array:
        """Return log weights (..., states, count) at some points (..., n, count)."""
        raise NotImplementedError

    def slopes(self, by: Array, **arrays: Array) -> Array:
        """Return the gradient (..., states, n) of each logit at one point (..., n)."""
        raise NotImplementedError

    def bends(self, **arrays: Array) -> Array:
        """Return minus the Hessian (..., states, n, n) of each logit; None if they are affine."""
        return None

    def log_density(self, out: Array, by: Array, **arrays: Array) -> Array:
        """``log p(out | by)``."""
        return log_share(self.logits(by[..., None], **arrays), out)[..., 0]

    def score(self, out: Array, by: Array, **arrays: Array) -> Array:
        """The gradient of `log_density` with respect to `by`."""
        logits, slopes = self.logits(by[..., None], **arrays), self.slopes(by, **arrays)
        probs = np.exp(logits - linalg.logsumexp(logits, -2, keepdims=True))
        return linalg.pick(slopes - (probs * slopes).sum(-2, keepdims=True), out, -2)

    def tilted(self, out: Array, by: Gaussian, **arrays: Array) -> tuple[Array, Array, Array]:
        """The probability of `out`, and the moments of `by` given it, by quadrature."""
        if self.points is None:
            return Gated(self, out, by.mean, by.cov, arrays).tilted()
        rule = quadrature.points(by.size, self.points)
        return quadrature.tilted(
            by.mean, by.cov, lambda at: log_share(self.logits(at, **arrays), out), rule
        )

    def draw(self, noise: Array, by: Array, **arrays: Array) -> Array:
        """Invert the cumulative probabilities."""
        logits = self.logits(by[..., None], **arrays)[..., 0]
        return discrete.draw_by_normal(np.exp(logits - linalg.peak(logits, -1)), noise)

    def statistics(
        self, regressors: Gaussian, out: Array, by: Gaussian | Array, **arrays: Array
    ) -> GateMoments:
        """The gradient and curvature of the expected log density, by quadrature."""
        by, states = gaussian(by), np.arange(self.ports["out"].variable.size)
        at, weights = by.mean[..., None], np.ones(1)
        sharp = np.zeros(())
        if by.roots and self.points is None:
            sharp = np.where(Gated(self, out, by.mean, by.cov, arrays).sharpness > CUTS, 1.0, 0.0)
        if by.roots:
            rule = quadrature.points(by.size, self.points)
            at, weights = rule.placed(by.mean, linalg.root(by.cov)), rule.weights
        logits = self.logits(at, **arrays)
        probs = np.exp(logits - linalg.peak(logits, -2))
        probs = probs / probs.sum(-2, keepdims=True)
        features = linalg.join([at, np.ones((1, len(weights)))], -2, 2).mT
        squares = linalg.outer(features, features)
        flat = squares.reshape(*squares.shape[:-2], -1) * weights[:, None]
        taken = np.where(out[..., None] == states, 1.0, 0.0)[..., None]
        sums = ((taken - probs) @ flat, (2 * probs * (1 - probs)) @ flat)
        surplus, doubt = (x.reshape(*x.shape[:-1], *squares.shape[-2:]) for x in sums)
        return GateMoments(surplus, doubt, sharp)

    def _pinned(self, total: GateMoments, cells: Cells) -> list[Surrogate]:
        """Return the parameters that the statistics cannot move.

        They say nothing of those within `by`, and are biased where the gate often cuts the belief.
        """
        entries = sum(x.values.array.size for x in self.coefficients if x.parameters)
        biased = total.sharp.sum() > OFTEN * cells.count.sum() and entries <= MOST_DIFFERENCED
        atoms = self.atoms() if biased else self.ports["by"].atoms()
        return [Pinned(cells.entries(x)) for x in atoms if isinstance(x, Coefficient)]

    def _require_shapes(self, **axes: int) -> None:
        """Require each array to have an axis of states, and then so many of the size of `by`."""
        states, n = self.ports["out"].variable.size, self.ports["by"].size or 1
        for name, count in axes.items():
            if self.ports[name].shape != (wanted := (states, *[n] * count)):
                raise GraphError(
                    f"{name}= has shape {self.ports[name].shape}, but {states} states and {n} "
                    f"components need {wanted}."
                )


class SoftmaxGate(Gate):
    """``p(out = k) = softmax(weights @ by + bias)[k]``.

    Parameters
    ----------
    out
        A discrete variable.
    by
        A real variable or an affine expression, of n components: usually ``x.prev``.
    weights
        (states, n).
    bias
        (states,); zero by default. ``fg.select(biases, s.prev)`` makes the modes sticky.
    points
        A fixed budget of quadrature points; see `quadrature.points`. By default there are as many
        as the gate's sharpness calls for, under each belief.
    """

    port_axes: ClassVar = {"weights": ("out", "by"), "bias": ("out",)}

    def __init__(
        self, out: Ref, by: Any, weights: Any, bias: Any = None, *, points: int | None = None
    ) -> None:
        require_discrete(out, "SoftmaxGate")
        bias = np.zeros(out.variable.size) if bias is None else bias
        super().__init__(out, by, points, weights=weights, bias=bias)

    def check(self) -> None:
        """Require a row of weights and a bias for each state."""
        self._require_shapes(weights=1, bias=0)

    def logits(self, at: Array, weights: Array, bias: Array) -> Array:  # type: ignore[override]
        """``weights @ at + bias``."""
        return weights @ at + bias[..., None]

    def slopes(self, by: Array, weights: Array, bias: Array) -> Array:  # type: ignore[override]
        """``weights``."""
        return weights

    def tilted(self, out: Array, by: Gaussian, **arrays: Array) -> tuple[Array, Array, Array]:
        """As for any gate, but over the differences between logits where those are fewer."""
        weights, bias = arrays["weights"], arrays["bias"]
        if not 1 < weights.shape[-2] <= by.size:
            return super().tilted(out, by, **arrays)
        gaps = by.times(weights[..., 1:, :] - weights[..., :1, :])
        logits = np.eye(gaps.size + 1)[:, 1:]
        log_mass, mean, cov = super().tilted(out, gaps, weights=logits, bias=bias)
        slope = linalg.solve(gaps.cov, gaps.cross(by))
        shift, change = np.vecmat(mean - gaps.mean, slope), slope.mT @ (cov - gaps.cov) @ slope
        return log_mass, by.mean + shift, by.cov + change

    def surrogates(self, total: GateMoments, cells: Cells) -> list[Surrogate]:
        """A damped step of Newton's method for each state's weights and bias."""
        weights, bias = (cells.entries(self.ports[name]) for name in ("weights", "bias"))
        entries = linalg.join([weights, bias[..., None]], -1)[..., None, :]
        gradient, count = total.surplus[..., -1:, :], float(cells.count.sum())
        step = Quadratic(entries, gradient, np.ones((1, 1)), total.doubt, count)
        return [step, *self._pinned(total, cells)]


class GaussianGate(Gate):
    """``p(out = k)`` is in proportion to ``probs[k] N(by; means[k], covs[k])``.

    Parameters
    ----------
    out, by, points
        As for `SoftmaxGate`.
    means, covs
        The region of each state: (states, n) and (states, n, n), positive definite.
    probs
        The weight of each region, (states,); equal by default.
    """

    port_axes: ClassVar = {"means": ("out", "by"), "covs": ("out", "by", "by"), "probs": ("out",)}

    def __init__(
        self,
        out: Ref,
        by: Any,
        means: Any,
        covs: Any,
        probs: Any = None,
        *,
        points: int | None = None,
    ) -> None:
        require_discrete(out, "GaussianGate")
        probs = np.full(out.variable.size, 1 / out.variable.size) if probs is None else probs
        super().__init__(out, by, points, means=means, covs=covs, probs=probs)

    def check(self) -> None:
        """Require a region and a weight for each state."""
        self._require_shapes(means=1, covs=2, probs=0)

    def clean(self, port: str, values: np.ndarray) -> np.ndarray:
        """Require regions with a volume, and weights that are not all zero."""
        if port == "probs" and ((values < 0).any() or not values.sum(-1).all()):
            raise GraphError("probs= must be non-negative, and not all zero.")
        if port == "covs":
            values = covariance(values, 2)
            with np.errstate(all="ignore"):
                if not linalg.diagonal(linalg.cholesky(values)).all():
                    raise GraphError("a region's covariance is singular. Give each a volume.")
        return values

    def logits(self, at: Array, means: Array, covs: Array, probs: Array) -> Array:  # type: ignore[override]
        """``log probs + log N(at; means, covs)``, up to a constant."""
        W, half_log_det = linalg.whitener(covs)
        distance = W @ (at[..., None, :, :] - means[..., None])
        return (np.log(probs) - half_log_det)[..., None] - 0.5 * (distance * distance).sum(-2)

    def slopes(self, by: Array, means: Array, covs: Array, probs: Array) -> Array:  # type: ignore[override]
        """``inv(covs) @ (means - by)``."""
        return linalg.solve(covs, (means - by[..., None, :])[..., None])[..., 0]

    def bends(self, means: Array, covs: Array, probs: Array) -> Array:  # type: ignore[override]
        """``inv(covs)``."""
        return linalg.solve(covs, np.eye(covs.shape[-1]))

    def surrogates(self, total: GateMoments, cells: Cells) -> list[Surrogate]:
        """Move each region toward the points that it should claim, and from those it should not.

        Each term has the true gradient, with a count large enough to keep its maximum valid: the
        extended Baum-Welch update.
        """
        ports = [self.ports[name] for name in ("means", "covs", "probs")]
        (m, V, p), (means, covs, probs) = map(cells.value, ports), map(cells.entries, ports)
        W, n = linalg.whitener(V)[0], m.shape[-1]
        centring = linalg.join([np.eye(n), -m[..., None]], -1, 2)
        excess, count = total.surplus[..., -1, -1], total.doubt[..., -1, -1]
        pull = (centring @ total.surplus)[..., -1:]
        stretch = centring @ total.surplus @ centring.mT - excess[..., None, None] * V
        count = count + 2 * abs(np.linalg.eigvalsh(W @ stretch @ W.mT)).max(-1)
        weight, precision = count[..., None, None], W.mT @ W
        shares = p / p.sum(-1, keepdims=True)
        pseudo = cells.count + 2 * np.where(shares > 0, -excess / shares, 0.0).max(-1).clip(0)
        return [
            Quadratic(
                means[..., None], precision @ pull, precision, weight, float(cells.count.sum())
            ),
            Scatter(covs, V, weight * V + stretch, count),
            Counts(probs, pseudo[..., None] * shares + excess),
            *self._pinned(total, cells),
        ]
