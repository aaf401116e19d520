"""A junction tree whose rows are tangents: for a search's steps, and the beliefs at its end."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from factorgraph.engine.linalg import join
from factorgraph.messages.rows import Rows
from factorgraph.schedules.gauss_newton.tangents import Tangents
from factorgraph.schedules.junction.evidence import Evidence
from factorgraph.schedules.junction.gaussian.forest import GaussianForest
from factorgraph.schedules.junction.gaussian.normal_equations import (
    NormalEquations,
    squared_columns,
)
from factorgraph.schedules.junction.gaussian.passes import Inward
from factorgraph.schedules.junction.plan import PART_BYTES, TreePlan

#: The relative round-off that a step may have, which the next corrects; and that beliefs may have.
STEP_ERROR, BELIEF_ERROR = 1e-4, 1e-6
#: What a row without noise may miss by, as a share of its terms.
MET = 1e-12
#: The weight of such a row beside the others on its cells, and how often it may be aimed again.
HEAVY, CORRECTIONS = 1e3, 6
#: The beliefs of a tree with fewer cliques come from rotations, which then take no time.
MANY_CLIQUES = 50


class TangentPlan(TreePlan):
    """The plan for a `Centred` problem, whose beliefs are Laplace's approximation."""

    equations = Tangents

    @functools.cached_property
    def tangents(self) -> list[Tangents]:
        """The forest's sources that are factors."""
        return [x for x in (self.forest.sources if self.forest else ()) if isinstance(x, Tangents)]

    def inward(self, forest: GaussianForest, evidence: Evidence) -> Inward:
        """Return the inward pass at the mode."""
        sources = [each.rows(evidence, False) for each in forest.sources]
        quick = len(forest.ordered) >= MANY_CLIQUES and not forest.two_way
        found = self._normal.inward(sources, BELIEF_ERROR) if quick else None
        return found or Inward.by_rows(forest, forest.placed(sources, len(evidence.states), 1))

    @functools.cached_property
    def components(self) -> np.ndarray:
        """For each cell, a number that it shares with the same component of its variable."""
        layout = self.layout
        sites = np.arange(layout.count).repeat(layout.size)
        firsts = np.cumsum([0, *(variable.size for variable in layout.variables)])
        return firsts[layout.owner[sites]] + np.arange(layout.cells) - layout.start[sites]

    def step(
        self, evidence: Evidence, tangents: Sequence[Rows], damping: np.ndarray | None
    ) -> np.ndarray:
        """Return the deviations (batch, cells) that fit some rows best; zero along flat directions.

        `damping` (batch, cells) is the precision with which each is held back.
        """
        forest, step = self.forest, np.zeros(evidence.readings.shape)
        assert forest is not None
        for part in evidence.parts(max(PART_BYTES // forest.nbytes, 1)):
            members = slice(part.first, part.first + len(part.states))
            sources = [Rows(*(x[members] for x in rows)) for rows in tangents]
            sources += [each.rows(part, False) for each in forest.sources[len(sources) :]]
            own = damping[members] if damping is not None and damping[members].any() else None
            if not self._by_weighting(forest, sources, own, step[members]):
                _substitute(Inward.by_rows(forest, _damped(forest, sources, own)), step[members])
        return np.where(np.isnan(evidence.readings), step, 0.0)

    def _by_weighting(
        self,
        forest: GaussianForest,
        sources: Sequence[Rows],
        damping: np.ndarray | None,
        step: np.ndarray,
    ) -> bool:
        """Fill in the step from the normal equations, and tell whether that was accurate.

        A row without noise is given a heavy weight, and then aimed past its target by as much as it
        missed, until it holds (Van Loan 1985).
        """
        if any(rows.exact.any() for rows in sources):
            precision = squared_columns(forest, sources) + (0.0 if damping is None else damping)
            variance = np.where(precision > 0, 1 / precision, 0.0)
        weighted, hard = list(sources), {}
        for i, (source, rows) in enumerate(zip(forest.sources, sources, strict=True)):
            if (exact := rows.exact != 0).any():
                squares = rows.values[..., :-1] ** 2
                spread = np.matvec(squares, variance[:, source.cells])
                weight = np.where(exact, HEAVY / np.sqrt(np.where(spread > 0, spread, 1.0)), 1.0)
                values = rows.values * weight[..., None]
                weighted[i], hard[i] = rows._replace(values=values, exact=0 * rows.exact), weight
        for _ in range(CORRECTIONS):
            found = self._normal.inward(weighted, STEP_ERROR, damping)
            if found is None:
                return False
            _substitute(found, step)
            met = True
            for i, weight in hard.items():
                (values, extent, exact, _), along = sources[i], step[:, forest.sources[i].cells]
                miss = np.where(exact, values[..., -1] - np.matvec(values[..., :-1], along), 0.0)
                size = extent[..., -1] + np.matvec(extent[..., :-1], abs(along))
                met &= bool((abs(miss) <= 0.1 * MET * size).all())
                weighted[i].values[..., -1] += weight * miss
            if met:
                return True
        return False

    @functools.cached_property
    def _normal(self) -> NormalEquations:
        assert self.forest is not None
        return NormalEquations(self.forest)


def _substitute(inward: Inward, step: np.ndarray) -> None:
    """Fill in the unknown cells, from the roots outward."""
    for clique, (offset, gain, *_) in reversed(inward.conditionals.items()):
        rest = np.vecmat(step[:, clique.cells[clique.count :]], gain)
        step[:, clique.cells[: clique.count]] = offset + rest


def _damped(
    forest: GaussianForest, sources: Sequence[Rows], damping: np.ndarray | None
) -> Iterator[Rows]:
    """Yield each clique's rows, and any that draw its own cells toward zero."""
    every = forest.placed(sources, len(sources[0].values), 1)
    if damping is None:
        yield from every
        return
    weights = np.sqrt(damping)
    for clique, (values, extent, exact, log_scale) in zip(forest.ordered, every, strict=True):
        more = weights[:, clique.cells[: clique.count], None] * np.eye(
            clique.count, values.shape[-1]
        )
        exact = np.pad(exact, [(0, 0), (0, clique.count)])
        yield Rows(join([values, more], -2, 2), join([extent, more], -2, 2), exact, log_scale)
