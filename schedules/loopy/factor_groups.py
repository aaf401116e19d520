"""Factors of one form as ports on clusters, and their tables or equations given the data.

Every array of numbers here ends in two axes, the batch and the factors. Either has length one where
nothing varies along it.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from factorgraph import memory
from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.engine.tree import Tree
from factorgraph.expressions import Coefficient
from factorgraph.layout.flat import Flat, Group
from factorgraph.layout.flat.groups import alike
from factorgraph.layout.flat.linear import residual
from factorgraph.messages import information
from factorgraph.messages.gaussian import OWN, Gaussian
from factorgraph.messages.information import WeightedRows
from factorgraph.ports import prediction_error
from factorgraph.schedules.loopy.clusters import Clusters
from factorgraph.schedules.loopy.rules.gaussians import Equations
from factorgraph.variables import Ref

#: The source that stands for all of a factor's unknown reals.
UNKNOWN = "unknown"
#: A table of this many entries costs next to nothing.
SMALL_TABLE = 2**10


class SiteData:
    """A problem's data by site, gathered when first needed.

    Where clusters are conditional, reals are measured from `origin`, (batch, entries), which is
    read at `Clusters.components`.
    """

    def __init__(
        self, problem: Problem, layout: Clusters, origin: np.ndarray | None = None
    ) -> None:
        self.problem, self.sites = problem, layout.sites
        self.count = math.prod(problem.batch_shape)
        if origin is None and layout.conditional:
            origin = np.zeros((self.count, layout.one))
        self.origin = origin

    @functools.cached_property
    def states(self) -> np.ndarray:
        """The observed states, (batch, sites); -1 where there is none."""
        return self.sites.states(self.problem)

    @functools.cached_property
    def readings(self) -> np.ndarray:
        """The observed components, (batch, cells); NaN where there is none."""
        return self.sites.readings(self.problem)

    def at(self, sites: np.ndarray) -> np.ndarray:
        """Return the states (batch, sites) or readings (batch, sites, size) of known sites."""
        if self.sites.discrete[sites[0]]:
            return np.maximum(self.states[:, sites], 0)
        return self.readings[:, self.sites.cells_at(sites)]


class FactorGroup:
    """Factors of one form that also agree in which variables are known, and share a cluster.

    Attributes
    ----------
    clusters
        (factors, ports): what each factor sends messages to.
    port
        For each column that is not known, its port.
    """

    def __init__(self, group: Group, layout: Clusters, batched: np.ndarray) -> None:
        self.group, self.layout, self._sites = group, layout, group.sites[0]
        self.known = np.flatnonzero(layout.known[self._sites]).tolist()
        hidden = np.flatnonzero(~layout.known[self._sites])
        held = layout.of[group.sites[:, hidden]]
        _, first, ports = np.unique(held[0], return_index=True, return_inverse=True)
        self.port = dict(zip(hidden.tolist(), ports.tolist(), strict=True))
        self.clusters = held[:, first]
        self.ports = [layout.port(cluster) for cluster in self.clusters[0]]
        self.states = [port.states for port in self.ports if port.states]
        self.has_reals = not layout.sites.discrete[self._sites[hidden]].all()
        #: Whether the numbers depend on the data, and whether they differ across the batch.
        self.reads_data = bool(self.known)
        self._batched = batched[group.sites[:, self.known]].any()

    def log_table(self, data: SiteData) -> np.ndarray:
        """Return the log of factors with no unknown reals, with an axis for each port's states."""
        numbers, known = self._inputs(data)
        count = max(map(len, [*numbers, *known.values()]), default=1)
        cure = "Split the factor into smaller ones, or give its node an `outgoing` rule."
        memory.require(32 * count * math.prod(self.states), f"The tables of {self.group}", cure)
        table = self.group.log_table(numbers, known)
        if self.port:
            table = table[(slice(None), *(self._codes(column)[0] for column in self.port))]
            table = np.broadcast_to(table, (len(table), *self.states))
        return self._last(table)

    def equations(self, data: SiteData) -> Equations:
        """Return linear factors, or tables, as rows over all the reals of their ports."""
        n, rank = sum(port.size for port in self.ports), 1 + len(self.states)
        if not self.has_reals:
            none = np.zeros((0, *[1] * (rank + 1)))
            rows = WeightedRows(np.zeros((0, n + 1, *none.shape[1:])), none, none.astype(bool))
            return Equations(rows, self.log_table(data))
        whole = Gaussian.of(np.zeros((*[1] * rank, n)), {UNKNOWN: np.eye(n)})
        ends = np.cumsum([0, *(port.size for port in self.ports)])
        vectors = {i: whole[ends[i] : ends[i + 1]] for i in range(len(self.ports))}
        miss = self.miss(self._ports(vectors, *self._inputs(data)))
        noise = miss.roots.get(OWN, np.zeros((1, miss.size)))
        parts = [miss.roots[UNKNOWN].mT, -miss.mean[..., None], noise.mT @ noise]
        lead = np.broadcast_shapes((1, *self.states), *(part.shape[:-2] for part in parts))
        a, y, cov = (
            self._last(np.moveaxis(np.broadcast_to(x, lead + x.shape[-2:]), (-2, -1), (1, 2)))
            for x in parts
        )
        return Equations(*information.whiten(cov, np.concatenate([a, y], 1)))

    def miss(self, ports: dict[str, Any]) -> Gaussian:
        """Return the factor's prediction of its child, less the child."""
        factor = self.group.factor
        read = not isinstance(ports[factor.child or ""], Gaussian)
        return prediction_error(factor, ports, given=read)

    def inputs(self, data: SiteData) -> Tree:
        """Return the numbers that `arguments` takes."""
        return tree.apply(self._last, self._inputs(data))

    def arguments(self, vectors: dict[int, Gaussian], inputs: Tree) -> dict[str, Any]:
        """Return the ports for a rule, given some lanes of `inputs`. It can be traced."""
        return self._ports(vectors, *tree.apply(lambda array: np.moveaxis(array, -1, 0), inputs))

    def _ports(
        self, vectors: dict[int, Gaussian], numbers: list[Any], known: dict[int, Any]
    ) -> dict[str, Any]:
        def value(column: int, site: int) -> Any:
            if column in known:
                return np.expand_dims(known[column], tuple(range(1, 1 + len(self.states))))
            if self.layout.sites.discrete[site]:
                return self._codes(column)
            start = self.layout.place[site]
            return vectors[self.port[column]][start : start + self.layout.sites.size[site]]

        values = [value(column, site) for column, site in enumerate(self._sites)]
        return self.group.ports(values, numbers, 1 + len(self.states))

    def _codes(self, column: int) -> np.ndarray:
        """Return the state of a column for each state of the ports, (1, states...)."""
        axis = 1 + sum(bool(port.states) for port in self.ports[: self.port[column]])
        codes = np.indices((1, *self.states), sparse=True)[axis]
        return self.layout.state(self._sites[column], codes)

    def _inputs(self, data: SiteData) -> tuple[list[np.ndarray], dict[int, np.ndarray]]:
        """Return the coefficients and known values, with the batch and the factors on one axis."""
        count = data.count if self._batched else 1
        numbers = [
            array if len(array) == 1 or count == 1 else np.concatenate([array] * count)
            for array in self.group.numbers(data.problem)
        ]
        known = {column: data.at(self.group.sites[:, column])[:count] for column in self.known}
        return numbers, {c: x.reshape(-1, *x.shape[2:]) for c, x in known.items()}

    def _last(self, array: np.ndarray) -> np.ndarray:
        """Split a first axis into the batch and the factors, and move those to the end."""
        count = 1 if len(array) == 1 else self.group.count
        return np.moveaxis(array.reshape(-1, count, *array.shape[1:]), (0, 1), (-2, -1))


def factor_groups(group: Group, layout: Clusters, batched: np.ndarray) -> Iterator[FactorGroup]:
    """Split a group by what is known. `batched` marks the sites whose data differ by member."""
    keys, joined = [layout.known[group.sites]], layout.joined[group.sites]
    if joined.any():
        clusters = layout.of[group.sites]
        keys.append(np.where(joined, layout.sites.owner[group.sites], -1))
        keys += [np.sign(clusters - own[:, None]) * joined for own in clusters.T]
    for rows in alike(np.concatenate(keys, 1, dtype=int)):
        yield FactorGroup(group if len(rows) == group.count else group.take(rows), layout, batched)


def structured_columns(group: Group, layout: Clusters) -> list[int] | None:
    """Return the column of each variable port, where a factor's `outgoing` rule can serve."""
    ports = list(group.factor.ports.values())
    refs = [port for port in ports if isinstance(port, Ref)]
    fixed = [port for port in ports if isinstance(port, Coefficient) and not port.selectors]
    serves = (
        group.factor.has.outgoing
        and len(refs) + len(fixed) == len(ports)
        and len({ref.variable.size for ref in refs}) == 1
        and all(len(group.columns[ref]) == 1 for ref in refs)
        and not layout.joined[group.sites].any()
        # The rule takes its ports for different variables, which a small table has no need to.
        and (len(refs) == len(group.sizes) or math.prod(group.sizes) > SMALL_TABLE)
    )
    return [group.columns[ref][0] for ref in refs] if serves else None


def has_singular_noise(problem: Problem) -> bool:
    """Tell whether some linear factor, in some state, holds a relation without noise."""

    def singular(group: Group) -> bool:
        if group.factor.scheduling:  # the data may set its noise
            return True
        root = residual(group, group.numbers(problem)).root
        cov = information.trailing(root.mT @ root, 2)
        return bool(information.whiten(cov, cov[:, :0])[0].exact.any())

    def found() -> bool:
        with np.errstate(all="ignore"):
            return any(singular(group) for group in Flat.of(problem).groups if group.linear)

    key = ("singular noise", *problem.sizes.items())
    return found() if problem.numbers else problem.template.bound(key, found)
