"""The user's words for the factors of a graph that is written out."""

import functools
from collections import Counter
from collections.abc import Sequence

from factorgraph.factor import Factor
from factorgraph.families.routes import Link
from factorgraph.indexes.axes import Axes
from factorgraph.layout.flat.groups import Group

#: A factor's name lists up to so many of its variables.
MOST_NAMED = 6


def written(group: Group, instance: int, axes: Axes | None = None) -> str:
    """Return one instance of a factor with the members that it joins, as ``Table(v.at(0), w)``."""
    kind, child, columns = _form(group)
    sites = group.sites[instance, columns].tolist()
    names = [group.layout.name(site, axes) for site in sites]
    names += ["..."] * (group.sites.shape[1] > MOST_NAMED)
    if child and len(names) > 1:
        return f"{kind}({names[0]} | {', '.join(names[1:])})"
    return f"{kind}({', '.join(names)})"


def link(group: Group, instance: int, site: int, to_variable: bool = True) -> Link:
    """Return the edge between an instance of a factor and a site."""
    factor, sites = group.origin(instance).as_added, group.layout
    name = sites.variable(site).name
    return Link(factor, group.place(instance), name, sites.place(site), to_variable)


class FactorNames:
    """Gives each instance in some groups a name of its own: the second of two alike is ``#2``."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups

    def __call__(self, group: Group, instance: int, axes: Axes | None = None) -> str:
        """Return the name of an instance of one of the groups, or of a part of one."""
        rank = self._ranks.get(group.identity(instance))
        return written(group, instance, axes) + (f" #{rank}" if rank else "")

    @functools.cached_property
    def _ranks(self) -> dict[tuple[Factor, int], int]:
        seen, found = Counter[tuple[object, ...]](), {}
        for group in self._groups:
            kind, child, columns = _form(group)
            for instance, sites in enumerate(group.sites[:, columns].tolist()):
                key = (kind, child and len(sites) > 1, *sites)
                seen[key] += 1
                if seen[key] > 1:
                    found[group.identity(instance)] = seen[key]
        return found


def _form(group: Group) -> tuple[str, bool, list[int]]:
    """Return the kind of factor, whether it has a child, and the columns to name, that first."""
    child, columns = group.child, range(group.sites.shape[1])
    ordered = sorted(columns, key=lambda column: column != child)
    return type(group.factor).__name__, child is not None, ordered[:MOST_NAMED]
