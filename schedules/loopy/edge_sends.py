"""A send for each directed edge of a graph that is written out, with loopy propagation's rules.

A variable sends a factor the product of its data and its other factors' messages. A factor sends a
variable its sum or integral over its other variables, weighted by their messages. Nothing is
divided, so exact zeros stay as the textbook has them. A message that has not been sent is flat.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.engine.program import Edge, Loop, Send, Step
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import TooLargeError
from factorgraph.layout.flat import Flat
from factorgraph.schedules.loopy.clusters import Clusters, known_sites
from factorgraph.schedules.loopy.edges import (
    BeliefFamily,
    ClusterFamily,
    EdgeFamily,
    EdgeIndex,
    NetworkEdge,
    edges_of,
    table_view,
)
from factorgraph.schedules.loopy.factor_groups import SiteData, has_singular_noise
from factorgraph.schedules.loopy.network import Network, RuleGroup
from factorgraph.schedules.loopy.results.state import NetworkState, constant_messages
from factorgraph.schedules.loopy.rules.base import centred
from factorgraph.schedules.loopy.rules.tables import Tables, Tabulated

#: The most edges that are written out, and the most messages that all their sends read.
MOST_EDGES, MOST_READS = 50_000, 2_000_000
#: Each send is compiled by itself, which is repaid only once it has run about so many times.
MANY_TURNS = 100
_CURE = "Use schedules.JunctionTree(), or over time schedules.ForwardBackward()."


class UnrolledRunner(Runner):
    """Runs a program that grows with its graph, by default in NumPy unless its loops are long."""

    def run(self, workspace: Workspace, compiled: bool | None = None) -> bool:
        """Run the whole program."""
        turns = math.prod(len(workspace.span(loop)) for loop in self.program.loops)
        return super().run(
            workspace, False if compiled is None and turns < MANY_TURNS else compiled
        )


def layout_key(problem: Problem) -> tuple[Any, ...]:
    """Return all that `EdgeSends` takes from a problem, as a key."""
    masks = np.packbits(_roles(problem)).tobytes()
    return masks, has_singular_noise(problem), problem.form, *problem.axes.sizes.items()


class EdgeSends:
    """The engine's edges for both messages on each edge of a graph, and the sends that fill them.

    Attributes
    ----------
    around
        For each cluster, its edges.
    observed
        For each cluster, whether the data fix it. It then sends nothing but those.
    sent
        For each send that has been made, its edge and whether the factor is the sender.
    """

    def __init__(self, problem: Problem, by_max: bool = False) -> None:
        flat, self._batch = Flat.of(problem), problem.batch
        _require(sum(group.sites.size for group in flat.groups), MOST_EDGES, "edges")
        folded, read, observed = _roles(problem)
        forms = 2 if read.any() or has_singular_noise(problem) else 1
        count = math.prod(problem.batch_shape)
        self.layout = layout = Clusters(
            flat.sites, folded, [], forms, problem.needs_moment_matching, count
        )
        self.network = network = Network(problem, layout, read, by_max)
        self.index = EdgeIndex(network, problem)
        self.observed = observed[layout.leaders]
        self.rule_groups = [x for x in (*network.constant, *network.changing) if x.groups]
        self.around: list[list[NetworkEdge]] = [[] for _ in range(layout.count)]
        for edge in (edge for each in self.rule_groups for edge in edges_of(each)):
            self.around[edge.cluster].append(edge)
        for edges in self.around:
            edges.sort(key=self._age)
        self.sent: dict[Send, tuple[NetworkEdge, bool]] = {}
        self._held: dict[tuple[NetworkEdge, bool], Edge] = {}
        with_data = flat.sites.mask(problem.observed) & flat.sites.discrete | read
        self._data = {
            k: self._edge(f"data {layout.name(k)}", ClusterFamily(layout, k))
            for k in np.flatnonzero(with_data[layout.leaders]).tolist()
        }
        data, self._dims = SiteData(problem, layout), dict[RuleGroup, str]()
        self._numbers = {}
        for k, each in enumerate(self.rule_groups, 1):
            self._dims[each] = f"factor_{k}"
            self._numbers[each] = tree.apply(
                functools.partial(self._holder, each), _numbers(each, data)
            )

    def held(self, edge: NetworkEdge, to_variable: bool) -> Edge:
        """Return the engine's edge that holds a message."""
        if (edge, to_variable) not in self._held:
            family = EdgeFamily(edge, self.index.names, to_variable)
            self._held[edge, to_variable] = self._edge(" -> ".join(family.ends), family, fill=0.0)
        return self._held[edge, to_variable]

    def require_room(self) -> None:
        """Raise if every variable's sends, together, would read too many messages."""
        degrees = np.array([len(edges) for edges in self.around]) * ~self.observed
        _require(int(degrees @ degrees), MOST_READS, "pairs of edges that meet at a variable")

    def to_factor(self, edge: NetworkEdge, **options: Any) -> Send:
        """Return the send from a variable to a factor."""
        label = "pass on the data" if self.observed[edge.cluster] else "multiply the other messages"
        rule = functools.partial(_product, self.layout.port(edge.cluster))
        send = Send(label, rule, self._terms(edge), self.held(edge, False), **options)
        self.sent[send] = edge, False
        return send

    def to_variable(
        self, edge: NetworkEdge, stored: Collection[NetworkEdge] | None = None, **options: Any
    ) -> Send:
        """Return the send from a factor to a variable.

        It reads the messages to the factor that are `stored`, by default all, and multiplies out
        the others itself.
        """
        rule_group, factor, _ = edge
        heard, last = self.heard(edge), []
        incoming = [
            [self.held(x, False)] if stored is None or x in stored else self._terms(x)
            for x in heard
        ]
        if not rule_group.rule.exact:
            last = [self.held(edge, True)]
        numbers = tree.apply(
            lambda holder: holder.at({self._dims[rule_group]: factor}), self._numbers[rule_group]
        )
        group, instance = edge.instance
        send = Send(
            rule_group.rule.label,
            functools.partial(_outgoing, edge, heard),
            [incoming, numbers, *last],
            self.held(edge, True),
            source=group.origin(instance),
            **options,
        )
        self.sent[send] = edge, True
        return send

    def heard(self, edge: NetworkEdge) -> list[NetworkEdge]:
        """Return the edges whose messages a send needs; to match moments, its own too."""
        rule = edge.rule_group.rule
        return edge.others + [edge] * bool(not rule.exact and rule.ports[edge.port].size)

    def beliefs(self) -> list[Send]:
        """Return the sends that show each variable's belief. No result is read from them."""
        sends = []
        for k, edges in enumerate(self.around):
            if edges:
                family = (BeliefFamily if k in self._data else ClusterFamily)(self.layout, k)
                reads = [
                    [self._data[k]] if k in self._data else [],
                    [self.held(x, True) for x in edges],
                ]
                rule = functools.partial(_belief, family.port)
                output = Edge(f"belief({self.layout.name(k)})", view=family)
                sends.append(Send("multiply all messages", rule, reads, output, bookkeeping=True))
        return sends

    def complete(self, steps: Sequence[Step], sizes: Mapping[str, int]) -> bool:
        """Tell whether some steps give each unknown variable all that the graph says of it."""
        final: set[Edge] = set(self._data.values())

        def follow(steps: Sequence[Step]) -> None:
            for step in steps:
                if isinstance(step, Loop):
                    # A loop that may end early is sure of one turn.
                    early = getattr(step, "until", None) is not None
                    for _ in step.span(sizes)[: 1 if early else None]:
                        before = set(final)
                        follow(step.body)
                        if final == before:
                            break
                    continue
                reads = (x.edge for x in step.reads if isinstance(x.edge.view, ClusterFamily))
                whole = step in self.sent and final.issuperset(reads)
                (final.update if whole else final.difference_update)(x.edge for x in step.writes)

        follow(steps)
        return final.issuperset(self.needed)

    @property
    def needed(self) -> list[Edge]:
        """The engine's edges of the messages to the variables that are not observed."""
        hidden = (edges for k, edges in enumerate(self.around) if not self.observed[k])
        return [self.held(edge, True) for edges in hidden for edge in edges]

    def workspace(
        self, runner: Runner, problem: Problem, sizes: Mapping[str, int], given: Mapping[Edge, Tree]
    ) -> Workspace:
        """Return a workspace with a problem's data and numbers, besides any that are `given`."""
        data, lead, given = SiteData(problem, self.layout), problem.batch_shape, dict(given)
        evidence = self._evidence(data)
        for k, edge in self._data.items():
            given[edge] = evidence[:, slice(*self.layout.start[k : k + 2])].reshape(*lead, -1, 1)
        for rule_group, holders in self._numbers.items():
            pairs = zip(tree.leaves(holders), tree.leaves(_numbers(rule_group, data)), strict=True)
            for holder, array in pairs:
                batch, factors = array.shape[-2:]
                shape = (*lead[: len(lead) * (batch > 1)], *[factors][: factors > 1])
                given[holder] = np.moveaxis(array, (-2, -1), (0, 1)).reshape(
                    shape + holder.like.shape
                )
        return runner.workspace({**sizes, **self.sizes}, given)

    @property
    def sizes(self) -> dict[str, int]:
        """The lengths of the dimensions that number each rule group's factors."""
        return {dim: rule_group.count for rule_group, dim in self._dims.items()}

    @property
    def inputs(self) -> list[Edge]:
        """The edges that `workspace` loads."""
        return [*self._data.values(), *tree.leaves(list(self._numbers.values()))]

    def state(self, problem: Problem, workspace: Workspace) -> NetworkState:
        """Return the beliefs that the messages in a workspace give."""
        data = SiteData(problem, self.layout)
        held = {x: np.zeros((x.rule.width, data.count, x.count)) for x in self.rule_groups}
        for (edge, to_variable), own in self._held.items():
            if to_variable and own in workspace.arrays:
                messages = workspace[own].reshape(data.count, -1).T
                held[edge.rule_group][edge.entries, :, edge.factor] = messages
        beliefs = self._evidence(data)
        for rule_group, messages in held.items():
            rule_group.multiply(beliefs, messages)
        return NetworkState(self.network, data, beliefs, held, {})

    def product(self, edge: NetworkEdge, read: Any) -> np.ndarray:
        """Return what a variable would now send a factor. ``read(edge)`` gives a stored message."""
        terms = [message for each in self._terms(edge) if (message := read(each)) is not None]
        return _product(self.layout.port(edge.cluster), *terms)

    def _terms(self, edge: NetworkEdge) -> list[Edge]:
        cluster = edge.cluster
        others = [] if self.observed[cluster] else self.around[cluster]
        data = [self._data[cluster]] if cluster in self._data else []
        return data + [self.held(other, True) for other in others if other != edge]

    def _evidence(self, data: SiteData) -> np.ndarray:
        beliefs = self.network.evidence(data)
        for readings in self.network.constant:
            if not readings.groups:
                readings.multiply(beliefs, constant_messages(readings, data).held)
        return beliefs

    def _age(self, edge: NetworkEdge) -> tuple[int, int, int]:
        """Order a variable's factors by their steps, and then as they were added."""
        group, instance = edge.instance
        steps = self.layout.sites.steps[group.sites[instance]]
        return int(steps.max()), int(steps.min()), self.index.added[group.origin(instance)]

    def _edge(self, name: str, family: ClusterFamily, fill: float | None = None) -> Edge:
        return Edge(name, Spec((family.port.width, 1)), self._batch, fill=fill, view=family)

    def _holder(self, rule_group: RuleGroup, array: np.ndarray) -> Edge:
        *core, batch, factors = array.shape
        dims = self._batch * (batch > 1) + (self._dims[rule_group],) * (factors > 1)
        like = Spec((*core, 1), tree.kind(array.dtype))
        if isinstance(rule_group.rule, Tabulated) and core:
            view = functools.partial(table_view, rule_group, self._dims[rule_group])
            return Edge("the factor's table", like, dims, view=view)
        return Edge("the factor's numbers", like, dims)


def _roles(problem: Problem) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sites that are part of their factors, the other reals with data, and the observed.

    An observed variable keeps its edges unless the messages on them would be mixtures or have no
    exact rule, as where a mode selects a reading's mean.
    """
    flat = Flat.of(problem)
    sites = flat.sites
    known, read = known_sites(problem, sites, [])
    folded = sites.mask({v.name for v in sites.variables if v.kind == "input"})
    folded[sites.single] = True
    for group in flat.groups:
        states = np.array(group.discrete)
        if not states.all():
            plain = known[group.sites[:, states]].all(1) & (group.linear and not group.scheduling)
            folded[group.sites[:, states]] = folded[group.sites[~plain]] = True
    folded &= known
    observed = known | (sites.states(problem) >= 0).all(0)
    return folded, (read | known & ~sites.discrete) & ~folded, observed


def _numbers(rule_group: RuleGroup, data: SiteData) -> Tree:
    """Return a rule group's numbers. One factor at a time gains nothing from plain weights."""
    numbers = rule_group.numbers(data)
    return Tables(numbers.logs, None, None) if isinstance(numbers, Tables) else numbers


def _require(count: int, most: int, what: str) -> None:
    if count > most:
        raise TooLargeError(
            f"Written out, the graph has {count:,} {what}, and a send for each edge is limited to "
            f"{most:,}. {_CURE}"
        )


def _product(port: Any, *messages: Array) -> Array:
    total = sum(messages, np.zeros((port.width, 1)))
    return total if port.size else centred(total)


def _belief(port: Any, data: list[Array], messages: list[Array]) -> Array:
    return _product(port, *data, *messages)


def outgoing(
    edge: NetworkEdge, incoming: Mapping[int, Array], numbers: Tree
) -> tuple[Array, Array]:
    """Return a factor's message along an edge, and whether that is valid.

    `incoming` has the messages to the factor, by port. Any that it lacks is flat.
    """
    rule_group, factor, _ = edge
    rule, layout, cavities = rule_group.rule, rule_group.layout, []
    for k, (port, cluster) in enumerate(zip(rule.ports, rule_group.clusters[factor], strict=True)):
        entries = layout.entries(np.array([cluster]), port)[:, 0]
        own = entries < layout.one
        cavity = np.where(entries == layout.zero, -np.inf, 0.0)[:, None]
        if k in incoming:
            spread = incoming[k][np.maximum(np.cumsum(own) - 1, 0)]
            cavity = incoming[k] if own.all() else np.where(own[:, None], spread, cavity)
        cavities.append(cavity)
    found = rule.propose(np.concatenate(cavities), np.zeros((rule.width, 1)), numbers)
    return found.messages[edge.entries], found.valid


def _outgoing(
    edge: NetworkEdge,
    heard: Sequence[NetworkEdge],
    incoming: list[list[Array]],
    numbers: Tree,
    last: Array = None,
) -> Array:
    products = {x.port: sum(terms) for x, terms in zip(heard, incoming, strict=True) if terms}
    message, valid = outgoing(edge, products, numbers)
    return message if last is None else np.where(valid, message, last)
