"""A graph as loopy propagation sees it: clusters, and groups of factors that share one rule."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.engine.tree import Tree
from factorgraph.expressions import Coefficient
from factorgraph.layout.flat import Flat, Group
from factorgraph.layout.flat.groups import alike
from factorgraph.messages import information
from factorgraph.rules import Required
from factorgraph.schedules.loopy import padding
from factorgraph.schedules.loopy.clusters import Clusters
from factorgraph.schedules.loopy.factor_groups import (
    FactorGroup,
    SiteData,
    factor_groups,
    structured_columns,
)
from factorgraph.schedules.loopy.rules.base import Rule, cavity
from factorgraph.schedules.loopy.rules.gaussians import Equations, Linear, Real
from factorgraph.schedules.loopy.rules.matching import Inputs, Linearised, Mixed, Reweighing, Tilted
from factorgraph.schedules.loopy.rules.tables import Structured, Tables, Tabulated

#: Tables with no more entries than this, all told, are summed in logs alone: that compiles faster.
FEW = 2**14


@dataclass(eq=False)
class RuleGroup:
    """Factors that share a rule.

    Attributes
    ----------
    clusters
        (factors, ports): what each factor sends to; -1 for a port that only pads.
    groups
        Where the factors come from, in order. Readings have none.
    compute
        Gives the rule's numbers, each ending in an axis for the batch and one for the factors.
    """

    rule: Rule
    layout: Clusters
    clusters: np.ndarray
    groups: Sequence[Group]
    compute: Callable[[SiteData], Tree]
    reads_data: bool

    def __post_init__(self) -> None:
        self.count = len(self.clusters)
        self.layout.require_room(self.count * self.rule.width, f"The messages of {self}")
        ports = zip(self.clusters.T, self.rule.ports, strict=True)
        #: (entries, factors): the entry of the beliefs that each entry of a message belongs to.
        self.entries = np.concatenate([self.layout.entries(own, port) for own, port in ports])
        #: The numbers, once computed, if no call can change them.
        self.kept: Tree = None

    @property
    def constant(self) -> bool:
        """Whether the messages depend on no other message, so that they are sent only once."""
        return self.rule.exact and len(self.rule.ports) == 1

    def numbers(self, data: SiteData) -> Tree:
        """Return the rule's numbers. Those that no call can change are computed once."""
        fixed = not self.reads_data and not data.problem.numbers
        with np.errstate(all="ignore"):
            numbers = self.kept if fixed and self.kept is not None else self.compute(data)
        if fixed:
            self.kept = numbers
        if data.origin is None or not isinstance(self.rule, Real):
            return numbers
        ports = zip(self.clusters.T, self.rule.ports, strict=True)
        places = np.concatenate([self.layout.components(own, port) for own, port in ports])
        return self.rule.shifted(numbers, data.origin[:, places].swapaxes(0, 1))

    def arguments(
        self, beliefs: np.ndarray, held: np.ndarray, numbers: Tree, rows: Any = slice(None)
    ) -> tuple[np.ndarray, np.ndarray, Tree]:
        """Return the rule's arguments for some factors, with a lane for each in each problem.

        `beliefs` is (batch, entries), and `held` (entries, batch, factors).
        """
        held = held[..., rows]
        cavities = cavity(beliefs[:, self.entries[:, rows]].swapaxes(0, 1), held)

        def lanes(array: np.ndarray) -> np.ndarray:
            if array.shape[-2:] == (1, 1):
                return array[..., 0]
            core = array.shape[:-2]
            return np.broadcast_to(array, core + held.shape[1:]).reshape(*core, held[0].size)

        chosen = tree.apply(lambda x: x[..., rows] if x.shape[-1] > 1 else x, numbers)
        return lanes(cavities), lanes(held), tree.apply(lanes, chosen)

    def multiply(self, beliefs: np.ndarray, messages: np.ndarray) -> None:
        """Multiply messages (entries, batch, factors) into the beliefs, in place."""
        rows = np.arange(messages.shape[1])[:, None] * beliefs.shape[-1]
        np.add.at(beliefs.reshape(-1), (self.entries[:, None] + rows).ravel(), messages.ravel())

    def instances(self, factor: int) -> list[tuple[Group, int]]:
        """Return the instance that one of the factors is; several, if they act as one."""
        if sum(group.count for group in self.groups) > self.count:
            return [(group, factor) for group in self.groups]
        for group in self.groups:
            if factor < group.count:
                return [(group, factor)]
            factor -= group.count
        return []

    def __repr__(self) -> str:
        first = self.groups[0].origin(0) if self.groups else "a reading"
        return f"{first} and {self.count - 1:,} more" if self.count > 1 else str(first)


class Network:
    """The clusters and rule groups of a form of problem.

    Attributes
    ----------
    changing, constant
        The rule groups whose messages are iterated, and those that are sent once.
    settled
        The factor groups whose variables are all known. They only add to the evidence.
    """

    def __init__(
        self, problem: Problem, layout: Clusters, partly: np.ndarray, by_max: bool
    ) -> None:
        self.layout, self.by_max = layout, by_max
        self.settled: list[FactorGroup] = []
        sites = layout.sites
        batched = sites.mask({name for name, form in problem.observed.items() if form.batch})
        rule_groups, tables, linear = list(self._readings(partly)), [], []
        for group in Flat.of(problem).groups:
            if columns := structured_columns(group, layout):
                rule_groups.append(self._structured(group, columns))
                continue
            for factor_group in factor_groups(group, layout, batched):
                if not factor_group.ports:
                    self.settled.append(factor_group)
                elif not any(port.size for port in factor_group.ports):
                    tables.append(factor_group)
                elif not factor_group.has_reals or group.linear:
                    linear.append(factor_group)
                else:
                    rule_groups.append(self._nonlinear(factor_group))
        rule_groups = [*self._tables(tables), *self._linear(linear), *rule_groups]
        self.constant = [rule_group for rule_group in rule_groups if rule_group.constant]
        self.changing = [rule_group for rule_group in rule_groups if not rule_group.constant]
        observed = np.flatnonzero(sites.mask(problem.observed) & sites.discrete)
        keys = np.stack([layout.states[layout.of[observed]], layout.place[observed]], 1)
        self._observed = [observed[rows] for rows in alike(np.c_[keys, sites.size[observed]])]

    @functools.cached_property
    def exact(self) -> bool:
        """Whether the fixed point is the true posterior: exact rules, and no loop."""
        return not self.matches and self.tree

    @property
    def matches(self) -> bool:
        """Whether some messages are projections of the true ones."""
        return not all(rule_group.rule.exact for rule_group in self.changing)

    @functools.cached_property
    def tree(self) -> bool:
        """Whether the clusters and factors form no loop."""
        ends, n = links([rule_group.clusters for rule_group in self.changing]), self.layout.count
        if not 0 < ends.shape[1] < n:
            return not ends.size
        return bool(connected_parts(ends, n).max() + 1 == n - ends.shape[1])

    def evidence(self, data: SiteData) -> np.ndarray:
        """Return the beliefs (batch, entries) that hold nothing but the observed states."""
        layout = self.layout
        beliefs = np.zeros((data.count, layout.zero + 1))
        beliefs[:, layout.zero] = -np.inf
        for sites in self._observed:
            clusters, seen = layout.of[sites], data.states[:, sites, None]
            codes = np.arange(layout.states[clusters[0]])
            ruled_out = (seen >= 0) & (seen != layout.state(sites[0], codes))
            beliefs[:, layout.start[clusters, None] + codes] += np.where(ruled_out, -np.inf, 0.0)
        return beliefs

    def _tables(self, found: list[FactorGroup]) -> Iterator[RuleGroup]:
        for parts in _padded(found, padding.table_work):
            rule = Tabulated(parts.shape, self.by_max)
            many = len(parts.clusters) * rule.work > FEW
            plain = many and len(parts.shape) > 1 and not self.by_max
            compute = functools.partial(_tables, parts, plain)
            yield self._rule_group(rule, parts.clusters, parts.factor_groups, compute)

    def _structured(self, group: Group, columns: list[int]) -> RuleGroup:
        names = [name for name, port in group.factor.ports.items() if isinstance(port, Coefficient)]

        def compute(data: SiteData) -> dict[str, np.ndarray]:
            pairs = zip(names, group.numbers(data.problem), strict=True)
            return {name: np.moveaxis(array, 0, -1)[..., None, :] for name, array in pairs}

        rule = Structured(group.factor, len(columns), group.sizes[0], self.by_max)
        clusters = self.layout.of[group.sites[:, columns]]
        return RuleGroup(rule, self.layout, clusters, [group], compute, reads_data=False)

    def _linear(self, found: list[FactorGroup]) -> Iterator[RuleGroup]:
        # A chain's factors between the same two steps are one, or they would make a loop.
        fused: dict[Any, list[FactorGroup]] = {}
        for part in found:
            joined = self.layout.joined[self.layout.leaders[part.clusters[0]]].all()
            key = (len(part.ports), part.clusters.tobytes()) if joined else part
            fused.setdefault(key, []).append(part)
        plain = []
        for first, *others in fused.values():
            if not first.states and not others:
                plain.append(first)
                continue
            kind = Mixed if first.states and len(first.ports) > 1 else Linear
            parts = [first, *others]
            compute = functools.partial(self._equations, parts)
            yield self._rule_group(kind(first.ports, self.by_max), first.clusters, parts, compute)
        for each in _padded(plain, padding.linear_work):
            rule = Linear([each.factor_groups[0].ports[0]._replace(size=n) for n in each.shape])
            compute = functools.partial(self._equations, [each])
            yield self._rule_group(rule, each.clusters, each.factor_groups, compute)

    def _equations(
        self, parts: Sequence[FactorGroup | padding.Padded], data: SiteData
    ) -> Equations:
        each = [part.equations(data) for part in parts]
        rows = information.product([part.rows for part in each])
        log_scale = sum(part.log_scale for part in each)
        return Equations(rows if self.layout.forms == 2 else rows._replace(exact=None), log_scale)

    def _nonlinear(self, part: FactorGroup) -> RuleGroup:
        factor, child = part.group.factor, part.group.child
        hidden = factor.child is not None and child not in part.known
        # A line through a hidden angle would not know where the circle closes.
        circular = hidden and np.any(factor.periods)
        names: list[Required] = ["tilted"] if circular else ["tilted", "forward"]
        name, own = factor.rule(*names, needed="for loopy propagation")
        line = Linearised(part.ports, self.by_max, part.miss, part.arguments)
        if child in part.port and not self.layout.joined[part.group.sites[0, child]]:
            line.child = part.port[child]
        rule: Rule = line
        if factor.has.reweighted:
            rule = Reweighing(part.ports, self.by_max, factor.rules.reweighted, part.arguments)
        elif name == "tilted":
            rule = tilted = Tilted(part.ports, self.by_max, own, part.arguments)
            tilted.fallback = line if hidden and factor.has.forward else None
        return self._rule_group(rule, part.clusters, [part], lambda data: Inputs(part.inputs(data)))

    def _readings(self, partly: np.ndarray) -> Iterator[RuleGroup]:
        """Pin the components that have data, in the real sites that are `partly` read."""
        layout, sites = self.layout, np.flatnonzero(partly)
        for rows in alike(layout.sites.owner[sites, None]):
            clusters = layout.of[sites[rows], None]
            rule = Linear([layout.port(clusters[0, 0])])
            compute = functools.partial(self._pins, sites[rows], rule)
            yield RuleGroup(rule, layout, clusters, [], compute, reads_data=True)

    def _pins(self, sites: np.ndarray, rule: Linear, data: SiteData) -> Equations:
        values = np.moveaxis(data.at(sites), -1, 0)
        values = np.expand_dims(values, tuple(range(1, 1 + len(rule.modes))))
        seen, n = ~np.isnan(values), len(values)
        a = np.eye(n).reshape(n, n, *[1] * (values.ndim - 1)) * seen
        matrix = np.concatenate([a, np.where(seen, values, 0.0)[:, None]], 1)
        rows = information.WeightedRows(matrix, np.ones(seen.shape), np.ones(seen.shape, bool))
        placed = rows.placed(self.layout.place[sites[0]], rule.size)
        return Equations(placed, np.zeros(seen.shape[1:]))

    def _rule_group(
        self,
        rule: Rule,
        clusters: np.ndarray,
        parts: Sequence[FactorGroup],
        compute: Callable[[SiteData], Tree],
    ) -> RuleGroup:
        groups, reads_data = [part.group for part in parts], any(p.reads_data for p in parts)
        return RuleGroup(rule, self.layout, clusters, groups, compute, reads_data)


def links(scopes: Sequence[np.ndarray]) -> np.ndarray:
    """Return (2, links) from the first of each row of some matrices to its others, but for -1."""
    pairs = (np.stack([x[:, 0], own])[:, own >= 0] for x in scopes for own in x.T[1:])
    return np.hstack([np.zeros((2, 0), int), *pairs])


def connected_parts(ends: np.ndarray, n: int) -> np.ndarray:
    """Return the number of the connected part that each of n nodes is in, given its `links`."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), (n, n))
    return csgraph.connected_components(graph, directed=False)[1]


def _padded(found: list[FactorGroup], work: padding.Work) -> Iterator[padding.Padded]:
    """Pad the groups that iterate. Those with one port are never compiled, so they stay apart."""
    yield from (padding.Padded([each]) for each in found if len(each.ports) == 1)
    yield from padding.padded([each for each in found if len(each.ports) > 1], work)


def _tables(parts: padding.Padded, plain: bool, data: SiteData) -> Tables:
    return Tables.of(parts.log_tables(data), len(parts.shape), plain)
