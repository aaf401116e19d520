"""Noise with heavy tails, for readings with outliers and for states that jump."""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from factorgraph.engine.tree import Array
from factorgraph.errors import GraphError
from factorgraph.expressions import affine, coefficient
from factorgraph.learning import Cells, Design, Pinned, Quadratic, Surrogate
from factorgraph.messages.gaussian import Gaussian
from factorgraph.messages.sources import Ahead, GaussianSite, Reweighted, one_at_a_time
from factorgraph.messages.votes import Misfits
from factorgraph.nodes.independent import Independent, OutputTerms, Slopes

#: The variance is ``dof / (dof - 2)`` squared scales. Where a Gaussian must stand for the noise,
#: that divisor is taken to be at least this.
LEAST_EXCESS = 0.1


class HeavyTails(NamedTuple):
    """The likelihood of a residual x: ``(1 + (x / scale) ** 2 / dof) ** (-(dof + 1) / 2)``."""

    scale: Array
    dof: Array

    def log(self, x: Array) -> Array:
        """Return the log, less a constant."""
        return -0.5 * (self.dof + 1) * np.log1p(x * x / (self.dof * self.scale * self.scale))

    def slopes(self, x: Array) -> tuple[Array, Array]:
        """Return the log's derivative, and the weight that reweighted least squares gives x."""
        weight = (self.dof + 1) / (self.dof * self.scale * self.scale + x * x)
        return -weight * x, weight

    def landmarks(self) -> tuple[Array, Array, Array, Array]:
        """Return the peak, width, smooth and window."""
        width = self.scale * np.sqrt(self.dof / (self.dof + 1))
        return 0.0, width, 0.3 * width, 1e6 * width


class TailSums(NamedTuple):
    """The derivatives by the residual, and for each output its `count`, `squares` and `tails`.

    With u the squared residual in scales, those are ``E[u (dof + 1) / (dof + u)]`` and
    ``E[log(1 + u / dof)]``. `hidden` counts the occurrences as the noise of a hidden state.
    """

    slopes: Slopes
    count: Array
    squares: Array
    tails: Array
    hidden: Array


class StudentT(Independent):
    """``out = mean + scale * noise``, where each component's noise is an independent Student's t.

    Any array here may be a `Parameter`, vary with time, or be picked by `fg.select`.

    Parameters
    ----------
    out
        A real variable, or any affine expression of several.
    mean
        An array, or an affine expression of real variables and inputs.
    scale
        Positive, for each component or for all. It is in the units of `out`, not their square.
    dof
        The degrees of freedom, likewise. One gives Cauchy noise, and many give Gaussian noise.
    """

    additive = heavy_tailed = True
    mean_port = "mean"
    port_axes: ClassVar = dict.fromkeys(["mean", "scale", "dof"], ("out",))

    def __init__(self, out: Any, mean: Any, scale: Any, dof: Any) -> None:
        super().__init__(
            out=affine(out),
            mean=affine(mean),
            scale=coefficient(scale, f"the scale of {out}"),
            dof=coefficient(dof, f"the degrees of freedom of {out}"),
        )

    def clean(self, port: str, values: np.ndarray) -> np.ndarray:
        """Require a positive scale and degrees of freedom."""
        if (values <= 0).any():
            raise GraphError(f"the {port} must be positive, not {values.min():g}.")
        return values

    def terms(self, out: Any, mean: Any, scale: Array, dof: Array) -> OutputTerms:  # type: ignore[override]
        """The log density of ``out - mean``."""
        from scipy.special import gammaln

        seen = np.ones(self.size, bool)
        if not isinstance(out, Gaussian):
            seen = ~np.isnan(out)
            out = np.where(seen, out, 0.0)
        noise = self._likelihood(scale, dof)
        half = noise.dof / 2
        # For many degrees of freedom the two logs cancel, and their series is better.
        ratio = gammaln(half + 0.5) - gammaln(half) - 0.5 * np.log(half)
        ratio = np.where(half > 1e3, (1 / (192 * half * half) - 1 / 8) / half, ratio)
        return OutputTerms(
            out - mean, noise, ratio - np.log(np.sqrt(2 * np.pi) * noise.scale), seen
        )

    def forward(self, mean: Gaussian | Array, scale: Array, dof: Array) -> Gaussian:
        """``mean + noise``, for a Gaussian noise of the same variance."""
        return mean + self._noise(self._variance(scale, dof))

    def corrected(self, ahead: Ahead | None = None, **ports: Any) -> tuple[Gaussian, Reweighted]:
        """As `reweighted`, for a belief that holds the noise of `forward` in place of this one."""
        x, likelihood, constant, seen = self._terms_by_output(0, ports)
        sites = GaussianSite.normal(self._variance(ports["scale"], ports["dof"]))
        # A site that stays, as where nothing reads the child, must not gain the constant.
        sites = sites._replace(value=sites.value - constant)
        return x, one_at_a_time(x, self._match, likelihood, seen, sites, ahead)

    def misfit(self, members: int = 0, **ports: Any) -> Misfits:
        """The residuals, how far the log density at each mean is below its peak, and the scale."""
        x, noise, _, seen = self._terms_by_output(members, ports)
        zero = np.zeros(x.size)
        # On its way a state is, on average, a quarter of the distance from the nearer readings.
        costs, passing = (zero - noise.log(x.mean * share) for share in (1.0, 0.25))
        return Misfits(x, costs, np.where(seen, noise.scale + zero, 0.0), passing)

    def draw(self, noise: Array, mean: Array, scale: Array, dof: Array) -> Array:
        """Bailey's polar method. The noise's first digits give the radius, the rest the angle."""
        from scipy.special import erfc

        scale, dof = self._likelihood(scale, dof)
        radius = np.sqrt(dof * np.expm1(-2 / dof * np.log(erfc(abs(noise) / np.sqrt(2)))))
        turns = 2.0**20 * abs(noise)
        return mean + scale * np.sign(noise) * radius * np.cos(
            np.pi / 2 * (turns - np.floor(turns))
        )

    def statistics(self, regressors: Gaussian, **ports: Any) -> TailSums:
        """What the derivatives of the log density need, under the belief with its heavy tails."""

        def more(noise: HeavyTails, x: Array) -> tuple[Array, Array]:
            return -noise.slopes(x)[0] * x, -2 * noise.log(x) / (noise.dof + 1)

        slopes, (squares, tails) = Slopes.of(terms := self.terms(**ports), regressors, more)
        hidden = np.full((), 1.0 * isinstance(ports["out"], Gaussian))
        return TailSums(slopes, 1.0 * terms.seen, squares, tails, hidden)

    def surrogates(self, total: TailSums, cells: Cells) -> list[Surrogate]:
        """Reweighted least squares, EM's step for the scale, and scoring for the log of `dof`."""
        from scipy.special import polygamma, psi

        (slopes, count, squares, tails, hidden), ports = total, self.ports
        noise = self._likelihood(*(cells.value(ports[name]) for name in HeavyTails._fields))
        scale, dof, some = *noise, np.maximum(count, 1e-300)
        by_scale = (squares - count) / scale, count * (1 + np.sqrt(squares / some)) / scale**2
        slope = (count * (psi((dof + 1) / 2) - psi(dof / 2)) - tails + (squares - count) / dof) / 2
        information = (polygamma(1, dof / 2) - polygamma(1, (dof + 1) / 2)) / 4
        information = information - (dof + 5) / (2 * dof * (dof + 1) * (dof + 3))
        information = np.where(dof > 1e3, 3.5 / dof**4, information)  # the terms cancel there
        by_dof = slope, np.maximum(count * information, 2 * abs(slope) / dof)
        design = Design(ports["out"], cells, self.size, minus=ports["mean"])
        found = slopes.newton(design, slopes.curvature)
        entries = self._likelihood(*(cells.entries(ports[name]) for name in HeavyTails._fields))
        for name, at, parts in zip(HeavyTails._fields, entries, (by_scale, by_dof), strict=True):
            # Many readings share in each jump of a state, so two moments say little of its tails.
            if ports[name].parameters and hidden.any():
                found.append(Pinned(at))
            elif ports[name].parameters:
                at, gradient, curvature = (x[..., None, None] for x in (at, *parts))
                found.append(Quadratic(at, gradient, np.ones((1, 1)), curvature, count.sum()))
        return found

    def _curvature(self, likelihood: HeavyTails, slope: Array, weight: Array) -> Array:
        return weight - 2 * slope * slope / (likelihood.dof + 1)

    def _likelihood(self, scale: Array, dof: Array) -> HeavyTails:
        """Return the scale and the degrees of freedom, each with an axis of components."""
        given = {"scale": scale, "dof": dof}
        return HeavyTails(*(x if self.ports[k].shape else x[..., None] for k, x in given.items()))

    def _variance(self, scale: Array, dof: Array) -> Array:
        scale, dof = self._likelihood(scale, dof)
        return scale * scale * (1 + 2 / np.maximum(dof - 2, LEAST_EXCESS))
