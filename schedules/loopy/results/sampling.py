"""Draws of real variables from Gaussian beliefs: a few first, then outwards factor by factor."""

import numpy as np

from factorgraph.engine import linalg
from factorgraph.layout.flat import Flat
from factorgraph.layout.flat.groups import alike
from factorgraph.schedules.loopy.network import connected_parts, links
from factorgraph.schedules.loopy.results import joints
from factorgraph.schedules.loopy.results.state import NetworkState


class Draws:
    """`values` (draws, batch, cells) of every real site, where no discrete one is unknown.

    On a tree they follow the beliefs exactly. Around a loop some factors are passed over.
    """

    def __init__(self, state: NetworkState, count: int, rng: np.random.Generator) -> None:
        self._state, self._rng, layout = state, rng, state.layout
        self.values = np.repeat(state.data.readings[None], count, 0)
        self._hidden = ~layout.known & ~layout.sites.discrete
        self._waiting = self._hidden & layout.sites.mask(
            {name for name, refs in state.data.problem.template.refs.items() if refs}
        )
        factors = [group.sites for group in Flat.of(state.data.problem).split(self._hidden)]
        factors = [sites[:, self._hidden[sites[0]]] for sites in factors]
        if layout.joined.any():
            self._draw(np.flatnonzero(layout.joined)[None])
        while self._waiting.any():
            if not sum(self._spread(sites) for sites in factors):
                self._start(factors)

    def _start(self, factors: list[np.ndarray]) -> None:
        """Draw one site of each connected part that is still waiting."""
        parts = connected_parts(links(factors), len(self._waiting))
        waiting = np.flatnonzero(self._waiting)
        first = waiting[np.unique(parts[waiting], return_index=True)[1]]
        for rows in alike(self._state.layout.sites.owner[first, None]):
            self._draw(first[rows, None])

    def _spread(self, sites: np.ndarray) -> bool:
        """Draw the sites that a group's factors join to drawn ones, and tell if there were any."""
        waiting = self._waiting[sites]
        ready = np.flatnonzero(waiting.any(1) & ~waiting.all(1))
        if not len(ready):
            return False
        rows = ready[alike(waiting[ready].astype(int))[0]]
        new = sites[rows][:, waiting[rows[0]]]
        owner = np.empty(len(self._waiting), int)
        owner[new[::-1]] = rows[::-1, None]  # a site goes to the first factor that reaches it
        self._draw(sites[rows[(owner[new] == rows[:, None]).all(1)]])
        return True

    def _draw(self, sites: np.ndarray) -> None:
        """Draw the waiting columns of some sites (positions, columns), given the others."""
        layout, waiting = self._state.layout, self._waiting[sites[0]]
        sites = sites[:, np.argsort(waiting, stable=True)]
        belief = joints.belief(self._state, sites)
        cells = np.hstack([layout.sites.cells_at(column) for column in sites.T])
        k = int(layout.sites.size[sites[0, : np.sum(~waiting)]].sum())
        U, mean = linalg.cholesky(belief["cov"]), belief["mean"]
        given = np.vecmat(
            self.values[..., cells[:, :k]] - mean[..., :k], linalg.upper_inverse(U[..., :k, :k])
        )
        fresh = self._rng.standard_normal((*given.shape[:-1], cells.shape[1] - k))
        drawn = mean + np.vecmat(np.concatenate([given, fresh], -1), U)
        self.values[..., cells[:, k:]] = drawn[..., k:]
        self._waiting[sites] = False
