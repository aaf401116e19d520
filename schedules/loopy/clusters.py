"""Which variables share a belief, and where each belief lies in the long array of them all."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from factorgraph import memory
from factorgraph.data.problem import Problem
from factorgraph.indexes.axes import Axes
from factorgraph.layout.flat import Sites
from factorgraph.layout.flat.groups import alike
from factorgraph.schedules.loopy.rules.base import Port
from factorgraph.variables import TIME, Variable

#: The most joint states of the discrete variables in one step's belief.
MOST_MODES = 64
#: Without time, the reals share a belief in a graph of up to so many factors, if they have up to so
#: many components. Each factor then has a rule of its own, whose work is cubic in that number.
FEW_FACTORS, FEW_COMPONENTS = 40, 24
#: How many arrays the size of all the messages a run needs: held, proposed, indices and results.
COPIES = 6


class Clusters:
    """A *cluster* is the sites that share one belief: one site, or a chain's state at one step.

    Parameters
    ----------
    sites
        The graph's sites.
    known
        Which of them are known. Real ones then have no cluster.
    joined
        Lists of variables, over the same dimensions, whose members share their clusters.
    forms, slopes
        As for `Port`.
    problems
        How many there are in the batch.

    Attributes
    ----------
    of
        Each site's cluster, or -1.
    place
        For a real site, its first component in the cluster. For a discrete one, the stride of its
        states among the cluster's.
    states, size
        For each cluster, as for `Port`.
    start
        Each cluster's first entry in the array of beliefs. After the last come two entries that
        pad: `one` and `zero`, the logs of those weights.
    """

    def __init__(
        self,
        sites: Sites,
        known: np.ndarray,
        joined: Sequence[Sequence[Variable]],
        forms: int,
        slopes: bool,
        problems: int,
    ) -> None:
        self.sites, self.forms, self._slopes = sites, forms, slopes
        self.joined = sites.mask({variable.name for each in joined for variable in each})
        self.known = known
        leader, self.place = np.arange(sites.count), sites.discrete.astype(int)
        for variables in joined:
            stride, offset = 1, 0
            for variable in variables:
                own = sites.of(variable.name)
                leader[own] = leader[sites.of(variables[0].name)]
                if variable.kind == "discrete":
                    self.place[own], stride = stride, stride * variable.size
                else:
                    self.place[own], offset = offset, offset + variable.size
        kept = sites.discrete | ~self.known
        self.of = np.full(sites.count, -1)
        self.leaders, self.of[kept] = np.unique(leader[kept], return_inverse=True)
        self.count = len(self.leaders)
        self.states, self.size = np.zeros((2, self.count), int)
        self.states[self.of[sites.discrete]] = 1
        np.multiply.at(self.states, self.of[sites.discrete], sites.size[sites.discrete])
        np.add.at(self.size, self.of[kept & ~sites.discrete], sites.size[kept & ~sites.discrete])
        forms_each = self.size * (self.size + 1) * forms * np.maximum(self.states, 1)
        self.start = np.concatenate([[0], np.cumsum(self.states + forms_each)])
        self.one, self.zero = int(self.start[-1]), int(self.start[-1]) + 1
        #: Whether some cluster has a Gaussian for each of its states.
        self.conditional = bool((self.states * self.size).any())
        self._problems, self._claimed = problems, 0
        self.require_room(self.zero, "The beliefs")

    def require_room(self, entries: int, what: str) -> None:
        """Count more entries of messages or beliefs, and raise unless all so far would fit."""
        self._claimed += COPIES * 8 * entries * self._problems
        memory.require(self._claimed, what, "Use fewer states, or split the graph or the batch.")

    def port(self, cluster: int) -> Port:
        """Return the family of a cluster's messages."""
        return Port(int(self.states[cluster]), int(self.size[cluster]), self.forms, self._slopes)

    @functools.cached_property
    def families(self) -> list[tuple[Port, np.ndarray]]:
        """Each family, with its clusters."""
        return [(self.port(rows[0]), rows) for rows in alike(np.stack([self.states, self.size], 1))]

    def entries(self, clusters: np.ndarray, port: Port) -> np.ndarray:
        """Return where some beliefs lie, (entries, clusters).

        Where a port is larger than its cluster the other states have no weight, and the other
        reals are flat. The cluster -1 has one state, or no reals.
        """
        places = np.arange(port.width)[:, None]
        if port.size and port.states:
            return self.start[clusters] + places
        if port.states:
            states = np.where(clusters < 0, 1, self.states[clusters])
            return np.where(places < states, self.start[clusters] + places, self.zero)
        n = np.where(clusters < 0, 0, self.size[clusters])
        row, column, form = np.unravel_index(places, (port.size, port.size + 1, port.forms))
        own = (row * (n + 1) + np.minimum(column, n)) * port.forms + form
        present = (row < n) & ((column < n) | (column == port.size))
        return np.where(present, self.start[clusters] + own, self.one)

    def unpadded(self, cluster: int, port: Port) -> np.ndarray:
        """Return which entries of a message on a port, which may be larger, are a cluster's own."""
        return np.flatnonzero(self.entries(np.array([cluster]), port) < self.one)

    def components(self, clusters: np.ndarray, port: Port) -> np.ndarray:
        """Return a place in an array like the beliefs' for each real, (reals, clusters)."""
        return np.minimum(self.start[clusters] + np.arange(port.size)[:, None], self.one - 1)

    def state(self, site: int, codes: np.ndarray) -> np.ndarray:
        """Return the state of a discrete site in some states of its cluster."""
        return codes // self.place[site] % self.sites.size[site]

    def members(self, cluster: int) -> list[int]:
        """Return a cluster's sites."""
        leader = int(self.leaders[cluster])
        return np.flatnonzero(self.of == cluster).tolist() if self.joined[leader] else [leader]

    def name(self, cluster: int, axes: Axes | None = None) -> str:
        """Return a cluster as a user would write its sites."""
        return ", ".join(self.sites.name(site, axes) for site in self.members(cluster))


def known_sites(
    problem: Problem, sites: Sites, joined: Sequence[Sequence[Variable]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sites that are constants in every problem, and the real ones with any data."""
    known, read = np.zeros((2, sites.count), bool)
    known[sites.mask({v.name for v in sites.variables if v.kind == "input"})] = True
    for name, values in problem.values.items():
        own = sites.of(name)
        if problem.complete(name) or (problem.settled(name) and name in problem.template.curved):
            known[own] = True
        elif values.dtype == float:
            seen = ~np.isnan(values).reshape(-1, own.stop - own.start, values.shape[-1])
            known[own], read[own] = seen.all((0, 2)), seen.any((0, 2))
    for variable in itertools.chain(*joined):
        known[sites.of(variable.name)] = False
    return known | (sites.discrete & (sites.size == 1)), read


def chain_states(problem: Problem) -> list[list[Variable]]:
    """Return, for each set of dimensions, the reals that cross between steps and their modes."""
    template, found = problem.template, dict[tuple[str, ...], list[Variable]]()
    hidden = [
        variable
        for name, variable in template.variables.items()
        if TIME in variable.over and variable.kind != "input" and not problem.complete(name)
    ]
    crossing = {v.name for v in hidden if any(ref.delay for ref in template.refs[v.name])}
    for variable in hidden:
        if variable.kind == "real" and variable.name in crossing:
            found.setdefault(variable.over, []).append(variable)
    for over, state in found.items():
        modes = 1
        for variable in sorted(hidden, key=lambda v: v.name not in crossing):
            wanted = variable.name in crossing or variable.name not in problem.values
            fits = variable.over == over and 1 < variable.size <= MOST_MODES // modes
            if variable.kind == "discrete" and wanted and fits:
                state.append(variable)
                modes *= variable.size
    return list(found.values())


def single_reals(problem: Problem) -> list[list[Variable]]:
    """Return the unknown reals outside plates, as one list, if so few can share a belief.

    Only those that linear factors alone give a prior are taken. Any other is flat until some factor
    has matched moments, and would keep that factor from starting.
    """
    template = problem.template
    if len(template.factors) > FEW_FACTORS:
        return []
    proper = {
        v for name, v in template.variables.items() if v.kind != "real" or problem.complete(name)
    }
    priors = [(f.defines.variable, f.refs) for f in template.factors if f.linear and f.defines]
    for _ in priors:
        proper |= {
            v for v, refs in priors if all(x.variable in proper or x.variable is v for x in refs)
        }
    found = [
        variable
        for name, variable in template.variables.items()
        if variable.kind == "real" and variable in proper
        if not variable.over and name not in problem.values
    ]
    return [found] if len(found) > 1 and sum(v.size for v in found) <= FEW_COMPONENTS else []
