"""Single edges of a network: finding those that a user names, and their messages' families."""

import copy
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.program import Send
from factorgraph.engine.tree import Array, Tree
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import ScheduleError, UnknownNameError
from factorgraph.factor import Factor
from factorgraph.families import Family, Parts, Route
from factorgraph.graph import stands_for
from factorgraph.indexes.axes import Axes
from factorgraph.labels import Axis, dataset, labelled
from factorgraph.layout.flat import Flat, Group
from factorgraph.layout.flat.names import FactorNames
from factorgraph.messages import information
from factorgraph.schedules.loopy import naming
from factorgraph.schedules.loopy.clusters import Clusters
from factorgraph.schedules.loopy.families import degenerate, fields, rewrite
from factorgraph.schedules.loopy.network import Network, RuleGroup
from factorgraph.schedules.loopy.rules.base import centred
from factorgraph.schedules.loopy.rules.gaussians import rows_of
from factorgraph.template import Template
from factorgraph.variables import TIME, Ref

if TYPE_CHECKING:
    import xarray as xr


class NetworkEdge(NamedTuple):
    """The edge at one `port` of one `factor` of a rule group."""

    rule_group: RuleGroup
    factor: int
    port: int

    @property
    def cluster(self) -> int:
        """The cluster at its other end."""
        return int(self.rule_group.clusters[self.factor, self.port])

    @property
    def instance(self) -> tuple[Group, int]:
        """The instance of a factor at its one end."""
        return self.rule_group.instances(self.factor)[0]

    @property
    def entries(self) -> np.ndarray:
        """Where its message lies among the factor's, leaving out any padding."""
        rule = self.rule_group.rule
        own = self.rule_group.layout.unpadded(self.cluster, rule.ports[self.port])
        return rule.ends[self.port] + own

    @property
    def others(self) -> "list[NetworkEdge]":
        """The factor's other edges."""
        ports = np.flatnonzero(self.rule_group.clusters[self.factor] >= 0).tolist()
        return [self._replace(port=port) for port in ports if port != self.port]


class Named(NamedTuple):
    """An edge of the graph written out: an `instance` in a `group` of factors, and a `site`."""

    group: Group
    instance: int
    site: int


class EdgeIndex:
    """Finds the edges of a graph by the factor and the variable that a user gives."""

    def __init__(self, network: Network, problem: Problem) -> None:
        self._network, self._flat, self._template = network, Flat.of(problem), problem.template
        self.names = self._flat.names
        #: The number of each factor, in the order that they were added.
        self.added = {factor: k for k, factor in enumerate(problem.template.factors)}

    def named(
        self, sender: Any, receiver: Any, position: Mapping[str, int]
    ) -> tuple[list[Named], bool]:
        """Return the edges between two ends at a position, and whether the factor is the sender.

        The position is the factor's, or along a dimension that the factor lacks, the variable's.
        A reference that the factor mentions, such as ``x.prev``, means that port. Any other means
        those of the variable's sites that it picks.
        """
        factor, ref, to_variable = ends(self._template, sender, receiver)
        sites, found = self._flat.sites, []
        if lacking := position.keys() - {*factor.dims, *ref.variable.over}:
            known = (*factor.dims, *ref.variable.over)
            raise UnknownNameError("dimension", min(lacking), known, f" in {factor} or {ref}")
        mentioned = list(dict.fromkeys(x for x in factor.atoms() if isinstance(x, Ref)))
        same = [k for k, each in enumerate(mentioned) if each.same(ref)]
        ports = same or [k for k, each in enumerate(mentioned) if each.variable is ref.variable]
        picks = {} if same else {**ref.picks, TIME: ref.step}
        wanted = {dim: i % sites.sizes[dim] for dim, i in picks.items() if isinstance(i, int)}
        wanted |= {dim: i for dim, i in position.items() if dim not in factor.dims}
        for group, member in self._members.get(factor, ()) if same or not ref.delay else ():
            columns = sorted({c for k in ports for c in list(group.columns.values())[k]})
            for instance in group.instances(member, position).tolist():
                for site in group.sites[instance, columns].tolist():
                    if not wanted or wanted.items() <= sites.place(site).items():
                        found.append(Named(group, instance, site))
        if not found:
            where = "".join(f" at {dim}={i}" for dim, i in position.items())
            raise ScheduleError(f"No edge joins {factor} and {ref}{where}.")
        return sorted(found, key=lambda x: x.group.identity(x.instance)[1]), to_variable

    def one(self, sender: Any, receiver: Any, position: Mapping[str, int]) -> tuple[Named, bool]:
        """Return what `named` does, or raise unless that is a single edge."""
        (first, *others), to_variable = self.named(sender, receiver, position)
        if others:
            sites = self._flat.sites
            dims = [dim for dim in first.group.place(first.instance) if dim not in position]
            cure = f"give {dims[0]}=" if dims else f"name the member, as {sites.name(first.site)}"
            raise ScheduleError(
                f"{len(others) + 1:,} edges join {first.group.origin(first.instance)} and "
                f"{sites.variable(first.site).name}. To say which, {cure}."
            )
        return first, to_variable

    def in_network(self, edge: Named) -> NetworkEdge | None:
        """Return the network's own edge; None where the variable's data are part of the factor."""
        factor = self._rows.get(edge.group.identity(edge.instance))
        clusters = factor[0].clusters[factor[1]].tolist() if factor else []
        cluster = self._network.layout.of[edge.site]
        if factor is None or cluster < 0 or cluster not in clusters:
            return None
        return NetworkEdge(*factor, clusters.index(cluster))

    @functools.cached_property
    def _members(self) -> dict[Factor, list[tuple[Group, int]]]:
        found: dict[Factor, list[tuple[Group, int]]] = {}
        for group in self._flat.groups:
            for k, member in enumerate(group.members):
                found.setdefault(member.factor, []).append((group, k))
        return found

    @functools.cached_property
    def _rows(self) -> dict[tuple[Factor, int], tuple[RuleGroup, int]]:
        return {
            group.identity(instance): (rule_group, factor)
            for rule_group in (*self._network.changing, *self._network.constant)
            for factor in range(rule_group.count)
            for group, instance in rule_group.instances(factor)
        }


def ends(template: Template, sender: Any, receiver: Any) -> tuple[Factor, Ref, bool]:
    """Return the factor and the variable among two ends, and whether the factor comes first."""

    def is_variable(end: Any) -> bool:
        return isinstance(end, Ref) or (isinstance(end, str) and end in template.variables)

    to_variable = isinstance(sender, Factor) or is_variable(receiver)
    factor, ref = (sender, receiver) if to_variable else (receiver, sender)
    if is_variable(factor) or not isinstance(factor, Factor | str) or isinstance(ref, Factor):
        raise ScheduleError(
            f"A message passes between a factor and a variable, not {sender!r} and {receiver!r}."
        )
    variable = template.variable(ref.variable if isinstance(ref, Ref) else ref)
    if isinstance(factor, str):
        found = [each for each in template.factors if str(each) == factor]
    else:
        found = [each for each in template.factors if stands_for(each, factor)]
    if not found:
        raise UnknownNameError("factor", str(factor), map(str, template.factors), " in this graph")
    if len(found) > 1:
        raise ScheduleError(f"The graph has {factor} {len(found)} times. Give one of g.factors.")
    own = Ref(variable, ref.delay, ref.step, ref.picks) if isinstance(ref, Ref) else variable
    return found[0], own, to_variable


def edges_of(rule_group: RuleGroup) -> Iterator[NetworkEdge]:
    """Yield every edge of a rule group's factors."""
    for factor, port in np.argwhere(rule_group.clusters >= 0).tolist():
        yield NetworkEdge(rule_group, factor, port)


def table_view(
    rule_group: RuleGroup, dim: str, logs: np.ndarray, position: Mapping[str, int]
) -> "xr.Dataset":
    """Return the `weight` of each state of a factor, the one along `dim` unless all share it."""
    layout, clusters = rule_group.layout, rule_group.clusters
    rows = clusters[[position[dim]]] if dim in position else clusters
    axes = []
    for k, column in enumerate(rows.T[rows[0] >= 0]):
        sites = layout.leaders[column]
        variable, alike = layout.sites.variable(sites[0]), np.ptp(layout.sites.owner[sites]) == 0
        name = layout.name(column[0]) if len(rows) == 1 else variable.name
        axes.append(
            Axis(name, variable.labels) if alike else Axis(f"port_{k}", range(variable.size))
        )
    own = logs[tuple(slice(len(axis.labels)) for axis in axes)]
    own = own.reshape(*own.shape[: len(axes)], -1)[..., 0]  # the rest only pad
    return dataset({"weight": labelled(np.exp(own), (), Axes(), axes)})


class ClusterFamily(Family):
    """A function of one cluster, (entries, 1), over its variables' own labels.

    States have `probs` and `log_weight`. Reals have `precision` and `shift`, for
    ``exp(shift @ x - x @ precision @ x / 2)``, any `pinned` directions, and if it is proper `mean`
    and `cov`. They are measured from any `origin`.
    """

    def __init__(self, layout: Clusters, cluster: int, origin: np.ndarray | None = None) -> None:
        self.layout, self.cluster, self.port = layout, cluster, layout.port(cluster)
        self._origin = origin

    def label(self, message: np.ndarray) -> "xr.Dataset":
        """Return the parts."""
        along, found = self._along(), {}
        for name, (dims, array) in fields(self.port, message, self._origin).items():
            if name != "pinned" or array.any():
                found[name] = labelled(array, (), Axes(), [along[dim] for dim in dims])
        return dataset(found)

    def edit(self, message: np.ndarray, changes: Parts) -> np.ndarray:
        """Take new weights, moments or natural parameters."""
        old = {name: array for name, (_, array) in fields(self.port, message).items()}
        rewrite(self.port, edited := np.array(message), old | dict(changes), set(changes))
        return edited

    def improper(self, message: Array) -> Array:
        """Tell whether it is flat along some direction, or zero everywhere."""
        return np.any(degenerate(self.port, message))

    def _along(self) -> dict[str, Axis]:
        layout, found = self.layout, {}
        members = sorted(layout.members(self.cluster), key=layout.place.__getitem__)
        for dim, discrete in (("state", True), ("component", False)):
            sites = [site for site in members if layout.sites.discrete[site] == discrete]
            variables = [layout.sites.variable(site) for site in sites]
            if len(sites) == 1:
                found[dim] = Axis(variables[0].name, variables[0].labels)
            elif discrete:
                codes = (layout.state(site, np.arange(self.port.states)) for site in sites)
                own = ([str(v.labels[k]) for k in x] for v, x in zip(variables, codes, strict=True))
                states = zip(*own, strict=True)
                name = ", ".join(variable.name for variable in variables)
                found[dim] = Axis(name, tuple(map(", ".join, states)))
            else:
                names = (f"{v.name}[{k}]" for v in variables for k in v.labels)
                found[dim] = Axis("joint", tuple(names))
        return found | {"component_": found["component"].twin}


class EdgeFamily(ClusterFamily):
    """The message on one edge, one way."""

    def __init__(self, edge: NetworkEdge, names: FactorNames, to_variable: bool) -> None:
        super().__init__(edge.rule_group.layout, edge.cluster)
        self.edge, self.to_variable, self._names = edge, to_variable, names
        self._axes: Axes | None = None

    @property
    def ends(self) -> tuple[str, str]:
        """The names of the sender and the receiver."""
        rule_group, factor, _ = self.edge
        own = naming.factor_name(rule_group, factor, self._names, self._axes)
        variable = self.layout.name(self.cluster, self._axes)
        return (own, variable) if self.to_variable else (variable, own)

    def in_run(self, axes: Axes, workspace: Workspace, place: Mapping[str, Any]) -> Self:
        """Return the family that knows the labels of the plates' members."""
        own = copy.copy(self)
        own._axes = axes
        return own

    def route(self, message: np.ndarray) -> Route:
        """Return the edge."""
        link = naming.link(self.edge.rule_group, self.edge.factor, self.cluster, self.to_variable)
        return Route([link], *([name] for name in self.ends))


class BeliefFamily(ClusterFamily):
    """The product of a variable's data, if it has any, and of all its messages."""

    def surprise(self, message: Array, send: Send, inputs: Tree) -> Array:
        """Return how far the data lie from what the messages alone predict.

        For a state, that is how far a Gaussian reading would lie that lost as many nats.
        """
        data, messages = inputs
        if not data or not messages:
            return 0.0
        port, seen, predicted = self.port, data[0], sum(messages)
        if port.states:
            weights = np.exp(centred(predicted))
            share = np.where(seen == -np.inf, 0.0, weights).sum() / weights.sum()
            return np.sqrt(np.maximum(-2 * np.log(share), 0.0))
        solved = information.integrate(rows_of(port, predicted, predicted))[0]
        pins, moments = port.form(seen)[:, :, 1, 0, 0], solved.moments()
        read = information.diagonal(pins) != 0
        variance = information.diagonal(moments.cov[0, 0])
        miss = abs(pins[:, -1] - moments.mean[0, 0]) / np.sqrt(variance)
        return np.where(read & (variance > 0) & solved.proper.all(), miss, 0.0).max()
