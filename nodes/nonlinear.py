"""Gaussian noise on any function, and on angles."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.control import loop
from factorgraph.engine.tree import Array
from factorgraph.errors import GraphError, UnknownNameError
from factorgraph.expressions import affine, coefficient
from factorgraph.factor import Factor
from factorgraph.messages.elimination import condition
from factorgraph.messages.gaussian import Gaussian, Moments, stack
from factorgraph.messages.nonlinear import sigma_points
from factorgraph.messages.nonlinear.angles import turns, wrapped
from factorgraph.messages.nonlinear.functions import Applied, argument_ports
from factorgraph.messages.nonlinear.sigma_points import Linearisation
from factorgraph.messages.quadratic import square
from factorgraph.nodes.normal import covariance, require_square
from factorgraph.options import require_count
from factorgraph.rules import Capabilities

METHODS = ("sigma", "linearise")


class Nonlinear(Factor):
    """``out = function(*arguments) + noise``, with ``noise ~ N(0, cov)``.

    Parameters
    ----------
    out
        A real variable.
    function
        Plain NumPy: it takes one value of each argument and returns one value of `out`. It is
        compiled, or called back if it uses what cannot be, such as `math.sin`.
    arguments
        Real variables or affine expressions, which arrive as vectors; discrete variables, as the
        numbers of their states; and arrays, a `Parameter` or a `fg.select`.
    cov
        As for `Normal`.
    method
        How a Gaussian belief passes through: ``"sigma"`` regresses the function on sigma points,
        and ``"linearise"`` takes its tangent at the mean, as the extended Kalman filter does.
    iterations
        Where `out` is observed, how many times to fit the line, each time about the posterior that
        the last one gave (Garcia-Fernandez et al. 2015). One is the plain filter.
    points
        A fixed budget of sigma points; see `quadrature.points`. By default there are as many as
        the moments of a quadratic take, for up to 16 unknown components.
    angles
        The components of `out` that are angles, by name or position, or True for all.
    period
        One turn, in their units.
    """

    child = "out"
    runs_users_code = True
    port_axes: ClassVar[dict[str, Any]] = {"cov": ("out", "out")}
    additive = True
    cov_port = "cov"

    def __init__(
        self,
        out: Any,
        function: Callable[..., Any],
        *arguments: Any,
        cov: Any = None,
        method: Literal["sigma", "linearise"] = "sigma",
        iterations: int = 1,
        points: int | None = None,
        angles: Any = False,
        period: float = 2 * math.pi,
    ) -> None:
        name = f"{type(self).__name__}({out})"
        if not callable(function) or cov is None:
            raise GraphError(f"{name} needs a function, then its arguments, and cov=.")
        if method not in METHODS:
            raise UnknownNameError("method", method, METHODS)
        require_count(iterations, "iterations", most=10**6, error=GraphError)
        if points is not None:
            require_count(points, "points", error=GraphError)
        if not isinstance(period, int | float) or not 0 < period < math.inf:
            raise GraphError(f"{name} needs a positive period, not {period!r}.")
        noise = coefficient(cov, f"the covariance of {out}")
        super().__init__(out=affine(out), cov=noise, **argument_ports(arguments))
        self.function, self.method, self.iterations = function, method, iterations
        self.points, self.angles, self.period = points, angles, period

    def check(self) -> None:
        """Require a covariance that fits, and find which components are angles."""
        out = self.defines
        if out is None or out.variable.kind != "real":
            raise GraphError(f"{self.ports['out']} must be one variable, declared with g.real.")
        self.size = n = out.variable.size
        require_square(self.ports["cov"].shape, n)
        self.periods = np.full(n, float(self.period) * (self.angles is True))
        if not isinstance(self.angles, bool):
            keys = self.angles if isinstance(self.angles, list | tuple) else [self.angles]
            self.periods[[out.variable.component(key) for key in keys]] = self.period

    def clean(self, port: str, values: np.ndarray) -> np.ndarray:
        """Require a symmetric, positive semidefinite covariance."""
        return covariance(values, len(self.ports[port].shape)) if port == "cov" else values

    def forward(self, cov: Array, **arguments: Any) -> Gaussian:
        """The line that fits the function under the arguments' belief, plus noise."""
        return self.forward_given(None, cov, **arguments)

    def forward_given(
        self, out: Array, cov: Array, line: Linearisation | None = None, **arguments: Any
    ) -> Gaussian:
        """As `forward`, but fitted where a reading `out` puts the arguments, and on its turn."""
        applied, x = self._applied(arguments)
        noise = square(cov, len(self.ports["cov"].shape), self.size)
        if not x.size:
            vector = self._certain(applied, noise)
        else:
            line = line or self.linearised(out, cov, **arguments)
            vector = line.along(x) + Gaussian.noise(noise + line.error)
        if out is None or not self.periods.any():
            return vector
        return vector + turns(out - vector.mean, self.periods)

    def linearised(self, out: Array, cov: Array, **arguments: Any) -> Linearisation:
        """The line that `forward_given` goes along."""
        applied, x = self._applied(arguments)
        line = self._fit(applied, Moments(x.mean, x.cov))
        if out is None or self.iterations == 1:
            return line
        noise = square(cov, len(self.ports["cov"].shape), self.size)
        return self._refit(applied, line, x, out, noise)

    def tangent(self, cov: Array, **arguments: Any) -> Gaussian:
        """The function to first order about the arguments' means, plus noise."""
        applied, x = self._applied(arguments)
        noise = square(cov, len(self.ports["cov"].shape), self.size)
        if not x.roots:
            return self._certain(applied, noise)
        line = self._tangent(applied, x.mean, None)
        return line.along(x) + Gaussian.noise(noise + line.error)

    def log_density(self, out: Array, cov: Array, **arguments: Array) -> Array:
        """``log N(out; function(*arguments), cov)``, by the short way round for angles."""
        return condition(self.forward_given(out, cov, **arguments) - out).log_likelihood

    def draw(self, noise: Array, cov: Array, **arguments: Array) -> Array:
        """``function(*arguments) + noise @ root(cov)``."""
        vector = self.forward(cov, **arguments)
        (root,) = vector.roots.values()
        return wrapped(vector.mean + np.vecmat(noise, root), self.periods)

    def _capabilities(self) -> Capabilities:
        """A tangent is quicker to take again than to keep, and a subclass may not take a line."""
        costly = self.method == "sigma" or self.iterations > 1
        return super()._capabilities()._replace(linearised=costly and type(self) is Nonlinear)

    def _applied(self, arguments: dict[str, Any]) -> tuple[Applied, Gaussian]:
        beliefs = {name: x for name, x in arguments.items() if isinstance(x, Gaussian)}
        applied = Applied(self, self.size, arguments, list(beliefs))
        return applied, stack(list(beliefs.values()))

    def _certain(self, applied: Applied, noise: Array) -> Gaussian:
        return applied.value(applied.centre) + Gaussian.noise(noise)

    def _tangent(self, applied: Applied, at: Array, spread: Array) -> Linearisation:
        value, slope = applied.jacobian(at, spread, lambda gaps: wrapped(gaps, self.periods))
        return Linearisation(at, value, slope, np.zeros((self.size, self.size)))

    def _fit(self, applied: Applied, belief: Moments) -> Linearisation:
        mean, cov, _ = belief
        if self.method == "linearise":
            return self._tangent(applied, mean, np.sqrt(np.maximum(linalg.diagonal(cov), 0.0)))
        if not self.periods.any():
            return sigma_points.fit(applied, mean, cov, self.points)
        centre, periods = applied.value(mean)[..., None], self.periods[:, None]
        return sigma_points.fit(
            lambda at: centre + wrapped(applied(at) - centre, periods), mean, cov, self.points
        )

    def _refit(
        self, applied: Applied, first: Linearisation, x: Gaussian, out: Array, noise: Array
    ) -> Linearisation:
        seen = ~np.isnan(out)

        def again(line: Linearisation) -> Linearisation:
            miss = line.along(x) + Gaussian.noise(noise + line.error) - np.where(seen, out, 0.0)
            update = condition(miss - turns(miss.mean, self.periods), x, seen=seen)
            return self._fit(applied, update.kept.moments())

        # The first round gives every part of the line the axes of the reading.
        return loop(self.iterations - 2, lambda _, line: again(line), again(first))


class Angular(Nonlinear):
    """A `Normal` on a circle: ``out = mean + noise``, up to whole turns.

    Parameters
    ----------
    out, mean, cov
        As for `Normal`; `out` is one variable.
    angles, period
        As for `Nonlinear`. By default every component is an angle.
    """

    port_axes: ClassVar = {"arg0": ("out",), "cov": ("out", "out")}

    runs_users_code = False

    def __init__(
        self,
        out: Any,
        mean: Any = 0.0,
        cov: Any = None,
        *,
        angles: Any = True,
        period: float = 2 * math.pi,
    ) -> None:
        if size := getattr(getattr(out, "variable", None), "size", None):
            mean = affine(mean) + np.zeros(size)
        options: dict[str, Any] = {"method": "linearise", "angles": angles, "period": period}
        super().__init__(out, np.positive, mean, cov=cov, **options)

    def check(self) -> None:
        """Require the mean to fit too."""
        super().check()
        if self.ports["arg0"].size != self.size:
            raise GraphError(f"the mean must have {self.size} components.")

    def _tangent(self, applied: Applied, at: Array, spread: Array) -> Linearisation:
        return Linearisation(at, at, np.eye(self.size), np.zeros((self.size, self.size)))
