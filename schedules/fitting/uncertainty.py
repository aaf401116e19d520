"""Standard errors from the observed information: the slope of the exact gradient at the maximum."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from factorgraph import memory
from factorgraph.errors import FactorGraphError
from factorgraph.schedules.fitting.ascent import Outcome
from factorgraph.schedules.fitting.likelihood import Likelihood, Point

#: The `Information.status` of the entries that have no error.
ON_BOUND, UNIDENTIFIED = 1, 2
#: How many standard errors a probe spans: for a gradient that is exact, approximate, or rough,
#: and for one from draws.
FINE, COARSE, WIDE, WIDEST = 1e-5, 1e-3, 1.0, 2.5
#: A maximum that is under this many standard errors from a bound lies on it.
NEAR = 0.03
#: Directions whose scaled curvature is under this are measured again, more carefully.
WEAK = 1e-3
#: An entry is not identified if this share of it lies along directions without curvature.
LOADING = 2e-3
#: Saving a fit works out its information if that takes no more passes than this.
MOST_SAVED = 300


class Information(NamedTuple):
    """For each entry of the parameters: a row of a `root` of their covariance, and a `status`.

    The `listed` entries are those that were fitted, less the repeats in symmetric matrices. `flat`
    counts the directions without curvature.
    """

    root: np.ndarray
    status: np.ndarray
    listed: np.ndarray
    flat: int


class Uncertainty:
    """What a fit can say beyond its estimates. Each part is worked out when it is first read."""

    def __init__(self, likelihood: Likelihood, outcome: Outcome) -> None:
        self._likelihood, self._outcome = likelihood, outcome

    @functools.cached_property
    def n_parameters(self) -> int:
        """The free numbers. Potentials are free only as far as they change the distribution."""
        chart = self._likelihood.chart
        count = len(chart.directions(chart.position(self._outcome.theta)))
        return count - self.information.flat if self._likelihood.normaliser else count

    @functools.cached_property
    def n_observations(self) -> int:
        """The steps or cases with a reading."""
        return self._likelihood.source.observations()

    @functools.cached_property
    def information(self) -> Information:
        """The inverse of the observed information, at about one pass for each free number."""
        likelihood, (theta, point, evaluated, *_) = self._likelihood, self._outcome
        likelihood.restrict(self._outcome.metric.floor)
        if not evaluated:
            point = likelihood.at(likelihood.chart.position(theta), theta) or point
        with np.errstate(all="ignore"):
            return _Curvature(likelihood, point).information()

    def to_saved(self) -> dict[str, Any]:
        """Return what `SavedUncertainty` takes."""
        found: dict[str, Any] = {}
        passes = np.count_nonzero(self._likelihood.chart.free)
        passes *= 1 + 2 * np.count_nonzero(self._outcome.point.bends)
        with contextlib.suppress(FactorGraphError):
            found |= {"n_observations": self.n_observations, "n_parameters": self.n_parameters}
            if "information" in vars(self) or passes <= MOST_SAVED:
                found |= self.information._asdict()
        return found


class SavedUncertainty:
    """As `Uncertainty`, for a fit that has been parted from its data."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self._saved = dict(saved)

    @property
    def n_parameters(self) -> int:
        """The free numbers."""
        return int(self._part("n_parameters"))

    @property
    def n_observations(self) -> int:
        """The steps or cases with a reading."""
        return int(self._part("n_observations"))

    @property
    def information(self) -> Information:
        """The inverse of the observed information."""
        return Information(*map(self._part, Information._fields))

    def to_saved(self) -> dict[str, Any]:
        """Return the constructor's argument."""
        return self._saved

    def _part(self, name: str) -> Any:
        if name not in self._saved:
            raise FactorGraphError(
                "This fit was saved without its standard errors and counts, which need its data. "
                "Get them from fg.fit(fit.graph, data), and read its stderr before saving it."
            )
        return self._saved[name]


class _Curvature:
    """The Hessian at a point, along each of the chart's independent directions."""

    def __init__(self, likelihood: Likelihood, point: Point) -> None:
        self._likelihood, self._point = likelihood, point
        ways, p = likelihood.chart.directions(point.position), len(point.theta)
        memory.require(
            32 * len(ways) * p,
            f"The covariance of {len(ways):,} estimates",
            "Pass fixed= for the parameters whose errors are not needed.",
        )
        self._entries = np.array([way[0] for way in ways], int)
        self._basis = np.zeros((len(ways), p))
        for row, (_, at, rates) in zip(self._basis, ways, strict=True):
            row[at] = rates
        statistics, self._theta = point.statistics, likelihood.chart.theta(point.position)
        smooth = statistics.exact and not point.bends.any()
        self._span = WIDE if statistics.noisy else FINE if smooth else COARSE
        if statistics.noisy and not point.bends.any():
            self._span = WIDEST
        roots = likelihood.roots | likelihood.chart.probabilities.free
        size = np.where(roots, abs(point.position), point.position)
        lower = np.where(roots, np.maximum(likelihood.lower, 0), likelihood.lower)
        below, above = (size - lower)[self._entries], (likelihood.upper - size)[self._entries]
        #: How far each direction is from a bound, and which way leads from it.
        self._room = np.where(point.held[self._entries], 0.0, np.minimum(below, above))
        flipped = (roots & (point.position < 0))[self._entries]
        self._signs = np.where((above < below) != flipped, -1.0, 1.0)

    def information(self) -> Information:
        """Return the inverse of the Hessian, as the covariance of the entries."""
        H, J = self._measured()
        bend = np.diagonal(H)
        bound = (self._room <= 0) | ((bend > 0) & (self._room**2 * bend < NEAR**2))
        live = ~bound & (bend > 0)
        scale = bend[live] ** -0.5
        H, basis = H[live][:, live] * scale * scale[:, None], self._basis[live] * scale[:, None]
        values, vectors = np.linalg.eigh((H + H.T) / 2)
        least: Any = 0.0
        if self._span != FINE:
            # A true Hessian is symmetric, and a curved ridge has no curvature only on its crest.
            least = 1e-4 + np.linalg.norm((H - H.T) @ vectors, axis=0) / 2
            least += 0.1 * abs(basis @ self._point.gradient).max(initial=0)
        elif len(values) and values[0] < WEAK:
            values, vectors, least = self._refined(values, vectors, basis)
        flat, rates = values <= least, J[live].T * scale
        loadings = rates @ vectors
        root, length = loadings[:, ~flat] / np.sqrt(values[~flat]), (rates * rates).sum(-1)
        status, chart = np.zeros(len(root), int), self._likelihood.chart
        # What is left of a row of probabilities, once the others are at zero, is on a bound too.
        status[chart.free & (length == 0)] = ON_BOUND
        lost = (loadings[:, flat] ** 2).sum(-1) > LOADING**2 * length
        status[lost | J[~bound & ~live].any(0)] = UNIDENTIFIED
        status[self._entries[bound]] = ON_BOUND
        listed = chart.free & (chart.mirror >= np.arange(len(root)))
        for at, *_ in chart.covariances.matrices:
            listed[at] &= np.tri(at.shape[-1], dtype=bool).T
        root = np.column_stack([root, np.where(status > 0, np.nan, 0.0)])
        return Information(root, status, listed, int(flat.sum() + (~bound & ~live).sum()))

    def _measured(self) -> tuple[np.ndarray, np.ndarray]:
        """Return minus the Hessian, and the derivatives of the entries."""
        found = self._probed()
        if self._span < WIDE and self._likelihood.may_kink:
            # A density with a kink, such as Laplace's, has curvature only on a wider scale.
            span, self._span = self._span, WIDE
            wide = self._probed()
            ratio = np.diagonal(found[0]) / np.diagonal(wide[0])
            if ((ratio > 20) | (abs(ratio) < 0.05)).any():
                return wide
            self._span = span
        return found

    def _probed(self) -> tuple[np.ndarray, np.ndarray]:
        H, J = np.zeros((len(self._basis),) * 2), np.zeros(self._basis.shape)
        for k in np.flatnonzero(self._room > 0).tolist():
            H[k], J[k] = self._along(k)
        return H, J

    def _along(self, k: int) -> tuple[Any, np.ndarray]:
        """Return one row of each, from a probe that is resized until it spans what it should."""
        point, chart, way, span = self._point, self._likelihood.chart, self._basis[k], self._span
        size = abs(point.position[self._entries[k]])
        h, most = self._signs[k] * min(span, 0.1) * (size / 4 or 1.0), 300 * span * max(size, 1.0)
        slack, moved = {WIDEST: 1.5, WIDE: 2.0}.get(span, 30.0), np.zeros(len(way))
        for _ in range(10):
            found = self._likelihood.at(point.position + h * way)
            other = self._likelihood.at(point.position - h * way) if span > FINE else None
            if found is None:
                h /= -4
                continue
            other, width = (other, 2 * h) if other and abs(h) < self._room[k] else (point, h)
            row = self._basis @ (other.gradient - found.gradient) / width
            short = h * FINE / span
            moved = (chart.theta(point.position + short * way) - self._theta) / short
            reach = abs(h) * abs(row[k]) ** 0.5 / span
            if 1 / slack < reach < slack:
                return row, moved
            if reach < 1 and abs(h) >= most:
                break
            h = np.clip(h / np.clip(reach, 1e-4, 1e4), -most, most)
        return 0.0, moved

    def _refined(
        self, values: np.ndarray, vectors: np.ndarray, basis: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Return eigenvalues, eigenvectors, and the least eigenvalue that is more than error.

        A curved ridge seems to have curvature anywhere but on its crest, so that is found first.
        """
        basis, point, strong = vectors.T @ basis, self._point, values >= WEAK
        for _ in range(2):
            step = (basis[strong] @ point.gradient / values[strong]) @ basis[strong]
            found = self._likelihood.at(point.position + step)
            point = found if found and found.objective > point.objective - 1e-6 else point
        H, error = np.diag(values), 1e-10 + 3 * abs(basis[strong] @ point.gradient).max(initial=0)

        def slope(change: np.ndarray) -> Any:
            ends = [self._likelihood.at(point.position + sign * change) for sign in (1, -1)]
            return ends[0] and ends[1] and basis @ (ends[1].gradient - ends[0].gradient) / 2

        for k in np.flatnonzero(~strong).tolist():
            near, far = slope(3e-3 * basis[k]), slope(6e-3 * basis[k])
            if near is None or far is None:
                error = max(error, 10 * FINE)
                continue
            H[k] = H[:, k] = (8 * near - far) / 6 / 3e-3
            error = max(error, 1e-2 * abs(near[k] - far[k] / 2) / 3e-3)
        values, turned = np.linalg.eigh(H)
        return values, vectors @ turned, error
