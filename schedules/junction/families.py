"""The names of a flat layout's sites, and the families of a junction tree's Gaussian messages.

Each message has a leading axis of length one, for the batch.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from factorgraph.families import Arrays, Family, Link, Naming, Route
from factorgraph.families.discrete import LogWeightsFamily
from factorgraph.labels import Axis
from factorgraph.layout.flat import Group, Sites, names
from factorgraph.messages.gaussian import Moments
from factorgraph.messages.rows import Rows


class SiteNaming(Naming):
    """Names discrete variables by their sites, and real components by their cells."""

    def __init__(self, layout: Sites) -> None:
        self.layout = layout

    def axis(self, key: int) -> Axis:
        """Return the axis of a site's states or components."""
        return Axis(self.layout.name(key), self.layout.variable(key).labels)

    def components(self, reals: Sequence[Any], name: str = "joint") -> Axis:
        """Return the axis of some cells, which need not be all those of their sites."""
        sites = self.layout.sites_at(reals)
        pairs = zip(map(self.axis, sites), reals - self.layout.start[sites], strict=True)
        names = [(axis.name, axis.labels[k]) for axis, k in pairs]
        if len(set(sites)) == 1:
            return Axis(names[0][0], tuple(label for _, label in names))
        return Axis(name, tuple(f"{site}[{label}]" for site, label in names))


class CliqueFamily(LogWeightsFamily):
    """Log weights over some sites, into which the tables of some `instances` have just gone."""

    def __init__(self, naming: SiteNaming, sites: Sequence[int]) -> None:
        super().__init__(naming, sites)
        self._layout, self.instances = naming.layout, list[tuple[Group, int]]()

    def route(self, message: np.ndarray) -> Route:
        """Return a link to each site, from those of the factors that read it, or else from none."""
        layout, links = self._layout, []
        for site in self.modes:
            own = [names.link(g, i, site) for g, i in self.instances if site in g.sites[i]]
            links += own or [Link(None, {}, layout.variable(site).name, layout.place(site))]
        return Route(links)


def rows_family(naming: Naming, modes: Sequence[int], cells: Any) -> Family:
    """Return the family of `Rows`: ``exp(log_scale - x' precision x / 2 + information' x)``.

    `pinned` spans the directions that exact rows fix.
    """

    def parts(message: Rows) -> dict[str, Any]:
        values, exact = message.values[0], message.exact[0][..., None]
        noisy, fixed = np.where(exact, 0.0, values), np.where(exact, values, 0.0)[..., :-1]
        square = noisy.mT @ noisy
        log_scale = message.log_scale[0, ..., 0] - 0.5 * square[..., -1, -1]
        found = {"log_scale": naming.array(log_scale, modes)}
        if len(cells):
            along = naming.components(cells)
            found["information"] = naming.array(square[..., :-1, -1], modes, along)
            found["precision"] = naming.array(square[..., :-1, :-1], modes, along, along.twin)
            if fixed.any():
                found["pinned"] = naming.array(fixed.mT @ fixed, modes, along, along.twin)
        return found

    return Arrays(parts)


def belief_family(naming: Naming, modes: Sequence[int], cells: Any) -> Family:
    """Return the family of the modes' probabilities, paired with the moments given each mode."""

    def parts(message: tuple[np.ndarray, Moments]) -> dict[str, Any]:
        probs, moments = message
        found = naming.moments(Moments(*(x[0] for x in moments)), modes, naming.components(cells))
        return found | ({"probs": naming.array(probs[0], modes)} if modes else {})

    return Arrays(parts)
