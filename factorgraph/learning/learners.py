"""How each factor with parameters learns: what one occurrence adds, and the terms of the sums.

A node with `statistics` and `surrogates` says that itself. For any other, Fisher's identity gives
the gradient as the expected derivative of the node's own log density.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import derivatives, linalg, tree
from factorgraph.engine.tree import Array, Tree
from factorgraph.engine.user_code.auditing import excused
from factorgraph.expressions import Coefficient
from factorgraph.factor import Factor
from factorgraph.learning.adjoints import Adjoint, Displacement, shifted
from factorgraph.learning.cells import Cells, Grid
from factorgraph.learning.design import second_moment
from factorgraph.learning.residuals import Disturbances, Residuals, precision, scatter
from factorgraph.learning.statistics import POSTERIOR, Sums
from factorgraph.learning.surrogates import Pinned, Quadratic, Surrogate
from factorgraph.messages.gaussian import OWN, Gaussian, gaussian, stack
from factorgraph.messages.nonlinear import quadrature
from factorgraph.messages.nonlinear.angles import turns
from factorgraph.messages.quadratic import square
from factorgraph.ports import port_values
from factorgraph.template import Template

#: The source of the one shift that a factor's own statistics see.
SHIFT = Displacement("noise")
#: With more entries than this, only the diagonal of the scores' outer product is summed.
MOST_PAIRED = 32
#: The value of each of a factor's coefficients and references.
Atom = Callable[[Any], Any]


class FactorLearner(ABC):
    """One factor's way to learn.

    Attributes
    ----------
    atoms
        The coefficients and references whose values `occurrence` takes.
    adjoint_atoms
        Those that `disturbed` takes; None if the factor cannot use the disturbance smoother.
    """

    adjoint_atoms: Sequence[Any] | None = None

    def __init__(self, factor: Factor) -> None:
        self.factor, self.grid = factor, Grid(factor)
        self.atoms = list({id(atom): atom for atom in factor.atoms()}.values())

    def occurrence(self, weight: Array, values: Sequence[Any]) -> Sums:
        """Return the statistics for each state, times its probability if there is one."""
        total = self._statistics(_lookup(self.atoms, values))
        if weight is None:
            return Sums(1.0, total)

        def times(like: np.ndarray, value: Array) -> Array:
            return weight.reshape(weight.shape + (1,) * like.ndim) * value

        return Sums(weight, tree.apply(times, self.blank.total, total))

    def disturbed(self, adjoint: Adjoint, level: Array, values: Sequence[Any]) -> Sums:
        """Return the statistics from the noise's adjoint. Hidden values respond to `SHIFT`."""
        r = shifted(Gaussian.of(adjoint.gradient), {SHIFT: np.eye(len(adjoint.gradient))})
        atom = _lookup(self.adjoint_atoms or (), values)
        return Sums(1.0, self._disturbances(r, adjoint.information, level, atom))

    @functools.cached_property
    def blank(self) -> Sums:
        """Zeros in the shape of one `occurrence`, found by trying it."""
        with np.errstate(all="ignore"), excused(np.True_):
            return _zeros(self.occurrence(None, self._examples(self.atoms)))

    @functools.cached_property
    def blank_adjoint(self) -> Sums:
        """As `blank`, for `disturbed`."""
        n, values = self.size, self._examples(self.adjoint_atoms or ())
        with np.errstate(all="ignore"), excused(np.True_):
            return _zeros(self.disturbed(Adjoint(np.zeros(n), np.eye(n)), np.zeros(n), values))

    @property
    def size(self) -> int:
        """The number of components of a Gaussian factor's noise."""
        ports = (self.factor.child, self.factor.mean_port)
        return max(self.factor.ports[name].size or 1 for name in ports if name)

    def empty(self, adjoint: bool = False) -> Sums:
        """Return zeros in every cell."""
        blank = self.blank_adjoint if adjoint else self.blank
        return tree.apply(lambda x: np.zeros(self.grid.shape + x.shape), blank)

    @abstractmethod
    def surrogates(self, total: Tree, cells: Cells) -> list[Surrogate]:
        """Return the terms of either kind of sums."""

    @abstractmethod
    def _statistics(self, atom: Atom) -> Tree: ...

    def _examples(self, atoms: Sequence[Any]) -> list[Array]:
        """Return values that show the shapes. An integration gives up at once on NaN."""
        factor = self.factor
        # A skeleton has no numbers, and a user's function is tried on those it was added with.
        pairs = zip(factor.coefficients, factor.as_added.coefficients, strict=False)
        own = {x: added for x, added in pairs if x.shape == added.shape}
        return [_example(own.get(x, x), np.nan if factor.continuous else 0.0) for x in atoms]

    def _disturbances(self, r: Gaussian, N: Array, level: Array, atom: Atom) -> Tree:
        raise NotImplementedError


class Declared(FactorLearner):
    """A node with `statistics` and `surrogates`."""

    def __init__(self, factor: Factor) -> None:
        super().__init__(factor)
        if factor.cov_port and factor.mean_port:
            self.adjoint_atoms = list(self.grid.regressors.values())
            self._ports = [factor.ports[x or ""] for x in (factor.child, factor.mean_port)]
            self._cov = factor.ports[factor.cov_port]

    def surrogates(self, total: Tree, cells: Cells) -> list[Surrogate]:
        """Return the node's own terms."""
        if isinstance(total, Disturbances):
            return total.surrogates(self._ports[0], self._ports[1], self._cov, cells)
        return self.factor.rules.surrogates(total, cells)

    def _statistics(self, atom: Atom) -> Tree:
        return self.factor.rules.statistics(
            self._regressors(atom), **port_values(self.factor, atom)
        )

    def _disturbances(self, r: Gaussian, N: Array, level: Array, atom: Atom) -> Tree:
        slopes = any(x.parameters and x is not self._cov for x in self.factor.coefficients)
        whole = slopes or len(self._cov.shape) == 2
        return Disturbances.of(r, N, level, self._regressors(atom), whole)

    def _regressors(self, atom: Atom) -> Gaussian:
        values = map(atom, self.grid.regressors.values())
        return stack([*map(gaussian, values), Gaussian.of(np.ones(1))])


class Scores(NamedTuple):
    """A gradient by some coefficients, end to end, and its outer product or else its squares."""

    gradient: Array
    products: Array


class Differentiated(FactorLearner):
    """A node whose log density is differentiated by its coefficients, at points of the posterior.

    The covariance of those scores stands for the curvature (Berndt et al. 1974).
    """

    def __init__(self, factor: Factor, apart: Any = None) -> None:
        super().__init__(factor)
        self._learned = [x for x in self.atoms if _learned(x) and x is not apart]
        self._gradient = derivatives.gradient(self._log_density)

    def surrogates(self, total: Scores, cells: Cells) -> list[Surrogate]:
        """Return one step of scoring."""
        lead = cells.count.ndim
        parts = [cells.entries(x) for x in self._learned]
        entries = linalg.join([x.reshape(*x.shape[:lead], -1) for x in parts], -1)
        (g, products), n = total, np.maximum(cells.count, 1.0)[..., None, None]
        if products.ndim > lead + 1:
            entries, g = entries[..., None, :], g[..., None, :]
        else:
            entries, g, products, n = (
                x[..., None, None] for x in (entries, g, products, n[..., 0])
            )
        # Far from the maximum the scores' mean would swamp their spread, and shorten the step.
        spread = products - g.mT @ g * (n - 1) / n**2
        return [Quadratic(entries, g, np.ones((1, 1)), spread, float(cells.count.sum()))]

    def _statistics(self, atom: Atom) -> Tree:
        return self._scores(self._gradient, self.atoms, atom)

    def _scores(
        self, gradient: Callable[..., Any], atoms: Sequence[Any], atom: Atom, *more: Tree
    ) -> Scores:
        """Return the scores of each case. They are apart since each has its own coefficients."""
        lead = np.broadcast_shapes(*(_lead(x, atom(x)) for x in atoms))
        own = [np.broadcast_to(atom(x), lead + x.shape) for x in self._learned]
        rest = [None if any(x is y for y in self._learned) else atom(x) for x in atoms]
        slopes = gradient(own, rest, *more)[1]
        parts = zip(slopes, self._learned, strict=True)
        g = linalg.join([np.reshape(s, (*lead, math.prod(x.shape))) for s, x in parts], -1)
        return Scores(g, linalg.outer(g, g) if g.shape[-1] <= MOST_PAIRED else g * g)

    def _log_density(self, own: list[Array], rest: list[Any]) -> Array:
        """Return the expected log density, summed over the cases."""
        factor, atom = self.factor, _lookup([*self.atoms, *self._learned], [*rest, *own])
        hidden = [x for x in rest if isinstance(x, Gaussian)]
        if not hidden:
            return np.sum(factor.rules.log_density(**port_values(factor, atom)))
        if factor.has.expected_log_density:
            return np.sum(factor.rules.expected_log_density(**port_values(factor, atom)))
        rule = quadrature.points(hidden[0].roots[POSTERIOR].shape[-2])
        rank = own[0].ndim - len(self._learned[0].shape)

        def at_points(which: Any) -> Array:
            value = atom(which)
            if not isinstance(value, Gaussian):
                return value
            points = rule.placed(value.mean, value.roots[POSTERIOR])
            return np.moveaxis(
                np.reshape(points, (1,) * (rank + 2 - points.ndim) + points.shape), -1, 0
            )

        logs = factor.rules.log_density(**port_values(factor, at_points))
        return np.sum(rule.weights.reshape(-1, *(1,) * rank) * logs)


class NoiseScores(NamedTuple):
    """The statistics of a noise, and the scores of the other coefficients if any are learned."""

    noise: Residuals | Disturbances
    scores: Scores | None


class Additive(Differentiated):
    """A node that adds Gaussian noise to a function of its parents, which is differentiated.

    With ``r = inv(cov) @ noise`` held still, the gradient is that of ``E[r' f] + tr(G cov) / 2``,
    where G is ``E[r r'] - inv(cov)``.
    """

    def __init__(self, factor: Factor) -> None:
        self._cov = cov = factor.ports[factor.cov_port or ""]
        super().__init__(factor, apart=cov)
        self.adjoint_atoms = [x for x in self.atoms if self._learned and x is not factor.defines]
        if factor.defines and sum(x is factor.defines for x in factor.atoms()) > 1:
            self.adjoint_atoms = self.atoms
        self._gradients = {
            adjoint: derivatives.gradient(functools.partial(self._pairing, adjoint))
            for adjoint in (False, True)
        }

    def surrogates(self, total: NoiseScores, cells: Cells) -> list[Surrogate]:  # type: ignore[override]
        """Return scoring for the function's coefficients, and the covariance's own term."""
        (noise, scores), cov = total, self._cov
        if scores and isinstance(noise, Disturbances):
            # A change in the function adds up over steps, which each step's score does not show.
            n = np.sqrt(cells.count)[(..., *[None] * (scores.products.ndim - cells.count.ndim))]
            scores = Scores(scores.gradient, scores.products * np.maximum(n, 1.0))
        found = [] if scores is None else super().surrogates(scores, cells)
        whole = isinstance(cov, Coefficient)
        if isinstance(noise, Disturbances):
            return found + (noise.noise(cov, cells) if whole else [])
        if noise.ez.any():
            found += [Pinned(cells.entries(x)) for x in self._learned]
        return found + (scatter(cov, cells, noise.ee, noise.level, noise.square) if whole else [])

    def _statistics(self, atom: Atom) -> Tree:
        factor, ports, n = self.factor, port_values(self.factor, atom), self.size
        out, cov = ports.pop(factor.child or ""), ports[factor.cov_port or ""]
        mean = factor.rules.forward(**ports | {factor.cov_port or "": np.zeros(self._cov.shape)})
        if factor.periods is not None and factor.periods.any():
            mean = mean + turns(gaussian(out).mean - mean.mean, factor.periods)
        noise = Residuals.of(out, mean, Gaussian.of(np.ones(1)), self._cov)
        P, exact = precision(cov, len(self._cov.shape), n)
        # The regressor is a one, so its place can count the components without noise.
        noise = noise._replace(ez=np.where(exact, 1.0, 0.0)[..., None])
        if not self._learned:
            return NoiseScores(noise, None)
        r = (out - mean).times(P)
        r = Gaussian.of(r.mean, {source: x for source, x in r.roots.items() if source != OWN})
        G = second_moment(r, r) - P
        return NoiseScores(noise, self._scores(self._gradients[False], self.atoms, atom, r, G))

    def _disturbances(self, r: Gaussian, N: Array, level: Array, atom: Atom) -> Tree:
        noise = Disturbances.of(r, N, level, Gaussian.of(np.ones(1)), len(self._cov.shape) == 2)
        if not self._learned:
            return NoiseScores(noise, None)
        G, atoms = linalg.outer(r.mean, r.mean) - N, self.adjoint_atoms or ()
        return NoiseScores(noise, self._scores(self._gradients[True], atoms, atom, r, G))

    def _pairing(
        self, adjoint: bool, own: list[Array], rest: list[Any], r: Gaussian, G: Array
    ) -> Array:
        factor, atoms = self.factor, (self.adjoint_atoms or ()) if adjoint else self.atoms
        atom = _lookup([*atoms, *self._learned], [*rest, *own])
        ports = port_values(factor, atom, factor.child if factor.defines else None)
        out, cov = ports.pop(factor.child or "", 0.0), ports[factor.cov_port or ""]
        rule = factor.rules.tangent if adjoint and not factor.linear else factor.rules.forward
        mean = rule(**ports | {factor.cov_port or "": np.zeros(self._cov.shape)}) - out
        V = square(cov, len(self._cov.shape), self.size)
        if factor.continuous and not factor.linear:  # its drift shapes the noise
            V = mean.roots[OWN].mT @ mean.roots[OWN]
        return linalg.diagonal(second_moment(r, mean)).sum() + (G * V).sum() / 2


def learners(template: Template) -> dict[int, FactorLearner]:
    """Return the learner of each factor that has parameters and can have one, by its position."""

    def make() -> dict[int, FactorLearner]:
        every = {
            i: _kind(f) for i, f in enumerate(template.factors) if any(map(_learned, f.atoms()))
        }
        return {i: kind(template.factors[i]) for i, kind in every.items() if kind}

    return template.bound("learners", make)


def _kind(factor: Factor) -> Callable[[Factor], FactorLearner] | None:
    if factor.has.statistics and not factor.varying:
        return Declared
    if factor.cov_port:
        return Additive
    return Differentiated if factor.has.log_density and not factor.positive else None


def _learned(atom: Any) -> bool:
    return isinstance(atom, Coefficient) and bool(atom.parameters)


def _lookup(atoms: Sequence[Any], values: Sequence[Any]) -> Atom:
    known = dict(zip(map(id, atoms), values, strict=True))
    return lambda atom: known[id(atom)]


def _lead(atom: Any, value: Any) -> tuple[int, ...]:
    """Return the shape of the cases that an atom's value is for."""
    if isinstance(value, Gaussian):
        roots = (root.shape[:-2] for root in value.roots.values())
        return np.broadcast_shapes(value.mean.shape[:-1], *roots)
    own = len(atom.shape) if isinstance(atom, Coefficient) else atom.variable.kind != "discrete"
    return np.shape(value)[: np.ndim(value) - own]


def _example(atom: Any, real: float) -> Array:
    if isinstance(atom, Coefficient):
        return atom.values.array[(0,) * (atom.values.array.ndim - len(atom.shape))]
    discrete = atom.variable.kind == "discrete"
    return np.zeros((), int) if discrete else np.full(atom.variable.size, real)


def _zeros(sums: Sums) -> Sums:
    return tree.apply(lambda x: np.zeros(np.shape(x)), sums)
