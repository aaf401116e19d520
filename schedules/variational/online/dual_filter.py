"""A Kalman filter that learns the weights and the noise of its regressions as it goes.

Given the weights W, the hidden reals x are filtered as usual, and their mean is linear in W::

    x = mean + (W - E W) . slopes + noise

The innovation is therefore a regression on W, and it updates the belief about W. This is the
two-stage form of the extended Kalman filter on x and W together (Friedland 1969; Ljung 1979). Each
noise is a variance component: it learns from its own part of the innovation, which includes what
its earlier values left in x. Leading axes run over hypotheses and states.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.linalg import diagonal, join, outer
from factorgraph.engine.tree import Array, Spec
from factorgraph.messages.conjugate_regression import RegressionBelief, RegressionScatter, times
from factorgraph.messages.gaussian import Gaussian, Moments, gaussian, stack, total

#: The source of what the last step left unknown, where no learned noise accounts for it.
PAST = "past"
#: A noise's sum of squares may be revised down by at most this share in one step.
MOST_REVISION = 0.25
#: A reading more deviations away than this widens its sensor's learned noise before it moves x.
FARTHEST = 5.0


class Filtered(NamedTuple):
    """Each hypothesis's belief about the hidden reals.

    `root` is that of their covariance. While the regressions keep their `members`, the same
    covariance comes from the `sources` instead. Each regression has the slopes by its weights, the
    root of what its earlier noise left unknown, and the sum of that noise's means times its slopes.
    """

    mean: Array
    root: Array
    sources: dict[str, Array]
    members: dict[str, Array]

    @classmethod
    def like(cls, count: int, size: int, shapes: Mapping[str, tuple[int, ...]]) -> "Filtered":
        """Return the form of `count` beliefs, given the shape of each regression's weights."""
        depths = {PAST: size}
        for name, (n, p) in shapes.items():
            depths |= {_weights(name): n * p, _earlier(name): size, _means(name): 1}
        return cls(
            Spec((count, size)),
            Spec((count, size, size)),
            {source: Spec((count, k, size)) for source, k in depths.items() if k},
            dict.fromkeys(shapes, Spec((count,))),
        )

    def vector(self, members: Mapping[str, Array]) -> Gaussian:
        """Return the reals, in terms of the sources while the regressions keep their `members`."""
        same: Array = np.True_
        for name, before in self.members.items():
            if name not in members:
                same = same & (before < 0)
            elif _weights(name) in self.sources:
                same = same & (before == members[name])
        same = np.expand_dims(same, (-2, -1))
        roots: dict[Any, Array] = {PAST: np.where(same, self.sources[PAST], self.root)}
        for name in members:
            own = (s for s in (_weights(name), _earlier(name), _means(name)) if s in self.sources)
            roots |= {s: np.where(same, self.sources[s], 0.0) for s in own}
        return Gaussian.of(self.mean, roots)


class Correction(NamedTuple):
    """What a step's readings teach one regression.

    Its mean moves by `shift` and its precision gains `information`. Its noise gains `count`
    readings, whose sum of squares is `scatter`.
    """

    shift: Array
    information: Array
    count: Array
    scatter: Array

    def statistics(
        self, prior: RegressionBelief, belief: RegressionBelief, so_far: RegressionScatter
    ) -> RegressionScatter:
        """Return the statistics that do this, taken about the belief as those `so_far` are."""
        if not (p := self.shift.shape[-1]):
            return RegressionScatter(self.count, self.scatter)
        cross = (prior.precision + so_far.gram[..., :p, :p] + self.information) @ self.shift.mT
        rows = [[self.information, cross], [cross.mT, self.shift @ cross + self.scatter]]
        return RegressionScatter(self.count, join([join(row, -1, 2) for row in rows], -2, 2))


def response(name: str, belief: RegressionBelief, regressors: Any) -> Gaussian:
    """Return ``W z + noise``, linearised. The errors of W are a source in their own units."""
    n, p = belief.mean.shape[-2:]
    noise = Gaussian.of(np.zeros(n), {name: _noise_root(belief)})
    if not p:
        return noise
    z = gaussian(regressors).mean
    slopes = (z[..., None, :, None] * np.eye(n)[:, None]).reshape(*z.shape[:-1], n * p, n)
    return (
        times(belief.mean, regressors) + noise + Gaussian.of(np.zeros(n), {_weights(name): slopes})
    )


def log_predictive(errors: Sequence[Gaussian], beliefs: Mapping[str, RegressionBelief]) -> Array:
    """Return the log density of the readings, given each one's prediction less itself.

    It is a Student-t, with Satterthwaite's degrees of freedom for the least certain component.
    """
    from scipy.special import gammaln

    if not errors:
        return np.zeros(())
    miss, rows, _ = _seen(stack(errors))
    parts = {source: root.mT @ root for source, root in _standard_rows(rows, beliefs).items()}
    cov = total(sorted(parts.values(), key=lambda x: math.prod(x.shape)), None)
    factored = linalg.cholesky(join([cov, miss[..., None]], -1, 2))
    pivots, misfit = diagonal(factored), (factored[..., -1] ** 2).sum(-1)
    count = np.where(pivots > 0, 1.0, 0.0).sum(-1)
    doubts = [
        total(
            [diagonal(parts[s]) for s in (name, _earlier(name), _weights(name)) if s in parts], 0.0
        )
        ** 2
        / belief.predictive_dof[..., None]
        for name, belief in beliefs.items()
    ]
    volume = np.log(np.where(pivots > 0, pivots, 1.0)).sum(-1)
    normal = -volume - 0.5 * (misfit + count * math.log(2 * math.pi))
    if not doubts:
        return normal
    doubt = np.where(diagonal(cov) > 0, total(doubts, None) / diagonal(cov) ** 2, 0.0).max(-1)
    dof = 1 / np.maximum(doubt, 1e-6)
    constant = gammaln((dof + count) / 2) - gammaln(dof / 2) - count / 2 * np.log(math.pi * dof)
    heavy = constant - volume - (dof + count) / 2 * np.log1p(misfit / dof)
    return np.where(doubt > 1e-6, heavy, normal)


class DualUpdate(NamedTuple):
    """The reals given the readings, what each regression learns, and whether anything was read."""

    moments: Moments
    sources: dict[str, Array]
    corrections: dict[str, Correction]
    read: Array


def update(
    reals: Gaussian, errors: Sequence[Gaussian], beliefs: Mapping[str, RegressionBelief], kept: int
) -> DualUpdate:
    """Condition on the readings. The `sources` are those of the first `kept` components."""
    miss, rows, seen = _seen(stack(errors) if errors else gaussian(np.full(1, np.nan)))
    m, d = miss.shape[-1], reals.size
    noise_roots = {name: _noise_root(belief) for name, belief in beliefs.items()}
    for name in (k for k in beliefs if k in rows and k not in reals.roots):
        if not beliefs[name].mean.shape[-1]:
            wider = _widening(miss, _standard_rows(rows, beliefs), name)[..., None, None]
            rows[name], noise_roots[name] = wider * rows[name], wider * noise_roots[name]
    weights = {_weights(k): belief for k, belief in beliefs.items() if belief.mean.shape[-1]}
    depth: dict[Any, int] = dict.fromkeys([PAST, *map(_earlier, beliefs), *map(_means, beliefs)], 1)
    depth |= {s: root.shape[-2] for s, root in (reals.roots | rows).items()}
    noises = [source for source in depth if source not in {*weights, *map(_means, beliefs)}]

    # The first stage: the Kalman update given the weights, in Joseph's form.
    cov = total([rows[s].mT @ rows[s] for s in noises if s in rows], np.zeros((m, m)))
    whitener, _ = linalg.whitener(cov)
    innovation = np.matvec(whitener, miss)
    reach = {s: rows.get(s, np.zeros((k, m))) @ whitener.mT for s, k in depth.items()}
    roots = {s: reals.roots.get(s, np.zeros((k, d))) for s, k in depth.items()}
    gain = total([reach[s].mT @ roots[s] for s in noises], None)
    roots = {s: root - reach[s] @ gain for s, root in roots.items()}
    mean = reals.mean + np.vecmat(innovation, gain)
    parts = {s: roots[s].mT @ roots[s] for s in noises}

    # The second: the innovation as a regression on the weights.
    design = {s: _standardised(belief, reach[s]) for s, belief in weights.items()}
    slopes = {s: _standardised(belief, roots[s]) for s, belief in weights.items()}
    whitener, _ = linalg.whitener(sum((x.mT @ x for x in design.values()), np.eye(m)))
    inverse = whitener.mT @ whitener
    surprise = np.matvec(inverse, innovation)
    gain = inverse @ sum((design[s].mT @ slopes[s] for s in weights), np.zeros((m, d)))
    left = [gain, *(slopes[s] - design[s] @ gain for s in weights)]
    moments = Moments(
        mean + np.vecmat(innovation, gain),
        total([*parts.values(), *(x.mT @ x for x in left)], None),
    )

    corrections, sources = {}, {s: roots[s][..., :kept] for s in weights}
    for name, belief in beliefs.items():
        (n, p), root, source = belief.mean.shape[-2:], noise_roots[name], _weights(name)
        shift, information = np.zeros((n, 0)), np.zeros((0, 0))
        noise, revealed = np.matvec(reach[name], surprise), reach[name] @ inverse @ reach[name].mT
        squares, least = outer(noise, noise), np.zeros(())
        if p:
            moved = _split(np.matvec(design[source], surprise)[..., None], n)[..., 0]
            shift = root.mT @ moved @ belief.spread
            # All the responses share one precision, which gains the mean of what each would.
            each = _mixed(root, reach[source])
            information = (each @ each.mT).sum(-3) / n
            # The noise is the scale of the weights too, so their errors count towards it.
            each = design[source] @ whitener.mT
            each = each.reshape(*each.shape[:-2], n, -1)
            squares, revealed = squares + moved @ moved.mT, revealed + each @ each.mT
            least = np.where(seen.any(-1), 1.0, 0.0)
        # EM counts a whole reading, and fills in from the belief what the reading does not reveal.
        # A noise with no weights leaves out all it can of that, and finds the same answer sooner.
        count = np.maximum(abs(revealed).sum(-1).max(-1), least)
        squares = squares + count[..., None, None] * np.eye(n) - revealed
        # Its earlier values are revised too. Only their total size is followed.
        earlier, means = _earlier(name), _means(name)
        revision = np.matvec(reach[earlier], surprise)
        more = (revision * revision).sum(-1) + 2 * np.matvec(reach[means], surprise)[..., 0]
        more = np.maximum(more / n, -MOST_REVISION * belief.predictive_dof)
        count = count + ((reach[earlier] @ inverse) * reach[earlier]).sum((-2, -1)) / n
        squares = squares + more[..., None, None] * np.eye(n)
        corrections[name] = Correction(shift, information, count, root.mT @ squares @ root)
        found = np.vecmat(noise, roots[name]) + np.vecmat(revision, roots[earlier])
        sources[means] = (roots[means] + found[..., None, :])[..., :kept]
        sources[earlier] = linalg.cholesky(
            (parts.pop(name) + parts.pop(earlier))[..., :kept, :kept]
        )
    sources[PAST] = linalg.cholesky(total([*parts.values()], None)[..., :kept, :kept])
    return DualUpdate(moments, sources, corrections, seen.any(-1))


def _standard_rows(
    rows: Mapping[Any, Array], beliefs: Mapping[str, RegressionBelief]
) -> dict[Any, Array]:
    """Return the roots of a vector on standard normal sources."""
    found = dict(rows)
    for name, belief in beliefs.items():
        found.pop(_means(name), None)
        if _weights(name) in rows:
            found[_weights(name)] = _standardised(belief, rows[_weights(name)])
    return found


def _widening(miss: Array, rows: Mapping[Any, Array], sensor: str) -> Array:
    """Return the factor for a sensor's noise that brings its reading within `FARTHEST`."""
    variances = {source: (root * root).sum(-2) for source, root in rows.items()}
    whole = total([*variances.values()], None)
    own = np.where(whole > 0, variances[sensor] * (miss / whole) ** 2, 0.0)
    return np.maximum(np.sqrt(own.max(-1)) / FARTHEST, 1.0)


def _earlier(name: str) -> str:
    return f"earlier {name}"


def _means(name: str) -> str:
    return f"means of {name}"


def _weights(name: str) -> str:
    return f"weights of {name}"


def _noise_root(belief: RegressionBelief) -> Array:
    return linalg.cholesky(belief.scatter / belief.predictive_dof[..., None, None])


def _split(rows: Array, n: int) -> Array:
    """Return rows (..., n p, m), one for each weight, as (..., n, p, m)."""
    return rows.reshape(*rows.shape[:-2], n, -1, rows.shape[-1])


def _mixed(root: Array, rows: Array) -> Array:
    """Return those rows, split, after a noise's `root` has acted along the responses."""
    n, m = root.shape[-1], rows.shape[-1]
    mixed = root @ rows.reshape(*rows.shape[:-2], n, -1)
    return mixed.reshape(*mixed.shape[:-1], -1, m)


def _standardised(belief: RegressionBelief, rows: Array) -> Array:
    """Return slopes by the weights as a root on a standard normal source."""
    found = belief.spread[..., None, :, :] @ _mixed(_noise_root(belief), rows)
    return found.reshape(*found.shape[:-3], *rows.shape[-2:])


def _seen(error: Gaussian) -> tuple[Array, dict[Any, Array], Array]:
    """Return the readings less their predictions, the roots, with zeros in gaps, and the mask."""
    seen = ~np.isnan(error.mean)
    rows = {s: np.where(seen[..., None, :], root, 0.0) for s, root in error.roots.items()}
    return np.where(seen, -error.mean, 0.0), rows, seen
