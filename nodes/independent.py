"""The base of nodes whose outputs are independent given one affine expression."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg, tree
from factorgraph.engine.tree import Array
from factorgraph.errors import GraphError
from factorgraph.expressions import Affine
from factorgraph.factor import Factor
from factorgraph.learning import Design, Surrogate, second_moment
from factorgraph.messages import sources
from factorgraph.messages.gaussian import OWN, Gaussian, stack
from factorgraph.messages.sources import Ahead, Reweighted, marginals
from factorgraph.nodes.quadrature import outliers, scalar
from factorgraph.rules import Required


class OutputTerms(NamedTuple):
    """A log density as the sum of ``likelihood.log(argument) + constant`` over what is `seen`."""

    argument: Any
    likelihood: Any
    constant: Array
    seen: Array


class Slopes(NamedTuple):
    """For each output's term f and the regressors z: ``E[f' z]``, and a curvature.

    `zz` is ``E[z z']``, weighted by the sum of those curvatures.
    """

    gradient: Array
    curvature: Array
    zz: Array

    @classmethod
    def of(
        cls, terms: OutputTerms, z: Gaussian, more: scalar.Function = lambda *_: ()
    ) -> tuple["Slopes", list[Array]]:
        """Return them for some terms, with the expectations of any `more` functions."""
        x, (mean, variance) = terms.argument, marginals(terms.argument)

        def parts(likelihood: Any, at: Array) -> tuple[Array, ...]:
            slope, curvature = likelihood.slopes(at)
            centred = at - mean[..., None] if isinstance(x, Gaussian) else 0.0
            return slope, slope * centred, curvature, *more(likelihood, at)

        found = scalar.expectation(parts, terms.likelihood, mean, variance)
        slope, moment, curvature, *rest = (np.where(terms.seen, each, 0.0) for each in found)
        gradient = slope[..., None] * z.mean[..., None, :]
        if isinstance(x, Gaussian):  # z follows the argument by its regression on that
            gradient = gradient + (moment / (variance + 1e-200))[..., None] * x.cross(z)
        zz = curvature.sum(-1)[..., None, None] * second_moment(z, z)
        return cls(gradient, curvature, zz), rest

    def newton(self, design: Design, curvature: np.ndarray) -> list[Surrogate]:
        """Return a Newton step, in which the outputs share their regressors' moments."""
        weight = np.maximum(self.curvature.sum(-1), 1e-300)[..., None, None]
        left = curvature[..., None] * np.eye(curvature.shape[-1])
        return [*design.quadratic(self.gradient, left, self.zz / weight)]


class Independent(Factor):
    """A product of one term for each component of the child ``out``.

    A subclass gives the `terms`. They are integrated one at a time, so the work is linear in their
    number, and a missing component takes out only its own.
    """

    child = "out"
    skips_gaps = True
    size: int

    def terms(self, **ports: Any) -> OutputTerms:
        """Return the log density's terms, each (..., size)."""
        raise NotImplementedError

    @property
    def effort(self) -> int:
        """Roughly how many ordinary messages one of this node's costs in NumPy."""
        return 4 * self.size

    @property
    def resolution(self) -> float:
        """How far the moments may jump, as the outputs are revisited once more or once less."""
        return 1e-5 if self.size == 1 else sources.SETTLED / 10

    def check(self) -> None:
        """Require every port to have the size of ``out``, or to be one number for all."""
        out = self.ports["out"]
        self.refuse_input_child()
        self.size = n = out.size or 1
        for name, port in self.ports.items():
            shape = (port.size or 1,) if isinstance(port, Affine) else port.shape
            if shape not in ((), (1,), (n,)):
                raise GraphError(
                    f"{out} has {n} components, but its {name} has shape {shape}. Give one number "
                    "for each, or one for all. For one per state use fg.select; for one per step, "
                    "a DataArray with a 'time' axis."
                )

    def rule(self, *names: Required, needed: str) -> tuple[Required, Callable[..., Any]]:
        """As for any factor, but `tilted` comes first: `forward` gives only two moments."""
        return super().rule(*sorted(names, key=lambda name: name != "tilted"), needed=needed)

    def log_density(self, **ports: Array) -> Array:
        """The sum of the terms that have a reading."""
        x, likelihood, constant, seen = self.terms(**ports)
        return np.where(seen, likelihood.log(x) + constant, 0.0).sum(-1)

    def expected_log_density(self, **ports: Any) -> Array:
        """The same, averaged over the belief about each term's argument."""
        x, likelihood, constant, seen = self.terms(**ports)
        logs = scalar.average(lambda each, at: each.log(at), likelihood, *marginals(x))
        return np.where(seen, logs + constant, 0.0).sum(-1)

    def argument(self, members: int = 0, **ports: Any) -> Gaussian:
        """What the terms are functions of."""
        return self._terms_by_output(members, ports).argument

    def second_order(self, **ports: Any) -> tuple[Gaussian, Array, Array, Array, Array]:
        """The argument, and at its mean each term's log, slope, weight and curvature."""
        x, likelihood, constant, seen = self._terms_by_output(0, ports)
        slope, weight = likelihood.slopes(x.mean)
        parts = likelihood.log(x.mean) + constant, slope, weight
        log, slope, weight = (np.where(seen, part, 0.0) for part in parts)
        return x, log, slope, weight, self._curvature(likelihood, slope, weight)

    def reweighted(
        self, members: int = 0, ahead: Ahead | None = None, **ports: Any
    ) -> tuple[Gaussian, Reweighted]:
        """The terms' argument, and the belief about its sources times each term in turn."""
        x, likelihood, constant, seen = self._terms_by_output(members, ports)
        several = self.heavy_tailed and x.size > 1
        first = outliers.inliers(x, likelihood, seen, ahead) if several else None
        found = sources.one_at_a_time(x, self._match, likelihood, seen, ahead=ahead, first=first)
        return x, found._replace(log_mass=found.log_mass + np.where(seen, constant, 0.0).sum(-1))

    def stand_in(self, cavity: Ahead, **ports: Any) -> tuple[Array, Array, Array]:
        """What each term makes of a flat belief, when its moments are matched under the cavity."""
        _, likelihood, constant, seen = self.terms(**ports)
        likelihood = tree.apply(lambda x: x + np.zeros(cavity.at.shape), likelihood)
        log_mass, moved, left = self._match(likelihood, cavity.at, 1.0, np.True_, cavity, 1e-3)
        parts = (log_mass + constant, 0.0), (cavity.at + moved, 0.0), (left, np.inf)
        log_mass, mean, variance = (np.where(seen, x, blank) for x, blank in parts)
        return log_mass, mean, variance

    def tilted(self, **ports: Any) -> tuple[Array, Array, Array]:
        """The moments of the unknown ports, as their sources move."""
        argument, found = self.reweighted(**ports)
        whole = stack([port for port in ports.values() if isinstance(port, Gaussian)])
        whole = found.moved(whole, argument, "tilted")
        return found.log_mass, whole.mean, whole.cov

    @property
    def _match(self) -> Callable[..., tuple[Array, Array, Array]]:
        return outliers.match if self.heavy_tailed else scalar.match

    def _curvature(self, likelihood: Any, slope: Array, weight: Array) -> Array:
        """Return minus each term's second derivative, given the likelihood's `slopes`."""
        return weight

    def _terms_by_output(self, members: int, ports: dict[str, Any]) -> OutputTerms:
        """Return the terms with an argument for each, those of a plate's `members` end to end."""
        terms = self.terms(**ports)
        if not isinstance(terms.argument, Gaussian):
            x = terms.argument + np.zeros(self.size)
            terms = terms._replace(argument=Gaussian.of(x, {OWN: np.zeros((1, self.size))}))
        if any(root.shape[-1] < self.size for root in terms.argument.roots.values()):
            terms = terms._replace(argument=terms.argument.scaled(np.ones(self.size)))
        return _end_to_end(terms, members, self.size) if members else terms

    def _noise(self, variance: Array, shared: Array = None) -> Gaussian:
        """Return independent noise for each output, plus any that has the covariance `shared`."""
        variance = (variance + np.zeros(self.size))[..., None]
        if shared is None:
            return Gaussian.of(np.zeros(self.size), {OWN: np.sqrt(variance) * np.eye(self.size)})
        root = linalg.cholesky(variance * np.eye(self.size) + shared)
        return Gaussian.of(np.zeros(self.size), {OWN: root})


def _end_to_end(terms: OutputTerms, members: int, size: int) -> OutputTerms:
    """Turn a first axis of a plate's members into more components."""
    argument = terms.argument
    rank = max(np.ndim(x) for x in (argument.mean, terms.seen, *tree.leaves(terms.likelihood)))

    def joined(x: Array, core: int = 0) -> Array:
        x = np.reshape(x, (1,) * (rank + core - np.ndim(x)) + np.shape(x))
        x = np.moveaxis(np.broadcast_to(x, (members, *x.shape[1:-1], size)), 0, -2)
        return x.reshape(*x.shape[:-2], -1)

    roots = {source: joined(root, 1) for source, root in argument.roots.items()}
    return OutputTerms(
        Gaussian.of(joined(argument.mean), roots, argument.flat), *tree.apply(joined, terms[1:])
    )
