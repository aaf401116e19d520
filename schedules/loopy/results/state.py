"""The beliefs and messages that a run ends with, and the Bethe free energy at them."""

import functools
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine.linalg import diagonal, pick
from factorgraph.engine.tree import Tree
from factorgraph.messages.information import WeightedRows
from factorgraph.schedules.loopy.factor_groups import SiteData
from factorgraph.schedules.loopy.network import Network, RuleGroup
from factorgraph.schedules.loopy.rules.base import Port, Rule, TiltedJoint
from factorgraph.schedules.loopy.rules.gaussians import Equations, Linear, rows_of
from factorgraph.schedules.loopy.rules.tables import Tables, Tabulated

#: Means within this many standard deviations of each other are the same.
AGREEMENT = 0.1


class GroupMessages(NamedTuple):
    """A rule group's messages, (entries, batch, factors), and its numbers."""

    held: np.ndarray
    numbers: Tree


def constant_messages(rule_group: RuleGroup, data: SiteData) -> GroupMessages:
    """Return the messages of a rule group that sends only once."""
    numbers = rule_group.numbers(data)
    nothing = np.zeros((rule_group.rule.width, data.count, rule_group.count))
    beliefs = np.broadcast_to(0.0, (data.count, rule_group.layout.zero + 1))
    with np.errstate(all="ignore"):
        messages, *_ = rule_group.rule.propose(*rule_group.arguments(beliefs, nothing, numbers))
    return GroupMessages(messages.reshape(nothing.shape), numbers)


class NetworkState:
    """`beliefs` (batch, entries), and the messages `held` by the rule groups that iterate, or more.

    `log_masses` (batch, factors) has `Rule.log_mass` for any rule groups that the run has weighed.
    """

    def __init__(
        self,
        network: Network,
        data: SiteData,
        beliefs: np.ndarray,
        held: dict[RuleGroup, np.ndarray],
        log_masses: dict[RuleGroup, np.ndarray],
    ) -> None:
        self.network, self.layout, self.data = network, network.layout, data
        self.beliefs, self._held, self._log_masses = beliefs, held, log_masses

    @functools.cached_property
    def sent(self) -> dict[RuleGroup, GroupMessages]:
        """Every rule group's messages and numbers."""
        found = {b: GroupMessages(held, b.numbers(self.data)) for b, held in self._held.items()}
        return found | {
            b: constant_messages(b, self.data) for b in self.network.constant if b not in found
        }

    @functools.cached_property
    def log_constants(self) -> list[np.ndarray]:
        """The log of each factor group that has nothing unknown, (batch or 1, factors)."""
        logs = [(each, each.log_table(self.data)) for each in self.network.settled]
        return [np.broadcast_to(x, (len(x), each.group.count)) for each, x in logs]

    @functools.cached_property
    def neighbours(self) -> list[list[tuple[RuleGroup, int]]]:
        """For each cluster, the factors that join it to others."""
        found: list[list[tuple[RuleGroup, int]]] = [[] for _ in range(self.layout.count + 1)]
        for rule_group in self.network.changing:
            for factor, clusters in enumerate(rule_group.clusters.tolist()):
                for cluster in clusters:
                    found[cluster].append((rule_group, factor))
        return found[:-1]

    def arguments(self, rule_group: RuleGroup, factors: Any = slice(None)) -> tuple[Tree, ...]:
        """Return what a group's rule takes for some of its factors, at these beliefs."""
        return rule_group.arguments(self.beliefs, *self.sent[rule_group], factors)

    def own(self, port: Port, clusters: np.ndarray) -> tuple[Rule, tuple[Tree, ...]]:
        """Return the rule and arguments of a constant factor, whose belief is the cluster's."""
        beliefs = self.beliefs[:, self.layout.entries(clusters, port)].swapaxes(0, 1)
        beliefs = beliefs.reshape(port.width, -1)
        if not port.size:
            rule: Rule = Tabulated([port.states], by_max=False)
            return rule, (beliefs, beliefs, Tables(np.zeros((1, 1)), None, None))
        rest = (1,) * (1 + bool(port.states))
        exact = np.zeros((0, *rest), bool) if port.forms == 2 else None
        rows = WeightedRows(np.zeros((0, port.size + 1, *rest)), np.zeros((0, *rest)), exact)
        return Linear([port]), (beliefs, np.zeros_like(beliefs), Equations(rows, 0.0))

    @functools.cached_property
    def reals(self) -> dict[Port, tuple[np.ndarray, TiltedJoint]]:
        """For each family that has reals: its clusters, and their beliefs in every problem."""
        found = {}
        for port, clusters in self.layout.families:
            if port.size:
                rule, arguments = self.own(port, clusters)
                with np.errstate(all="ignore"):
                    found[port] = clusters, rule.joint(*arguments)
        return found

    def means(self) -> np.ndarray:
        """Return each cluster's mean in its likeliest state, at `Clusters.components`."""
        found, count = np.zeros((self.data.count, self.layout.one)), self.data.count
        for port, (clusters, (log_mass, moments, _)) in self.reals.items():
            assert moments is not None
            mean = pick(moments.mean, log_mass.argmax(1), -2) if port.states else moments.mean
            found[:, self.layout.components(clusters, port).T] = mean.reshape(count, -1, port.size)
        return found

    def agrees(self, other: "NetworkState") -> bool:
        """Tell whether another run on a network without modes ended with the same means."""
        pairs = zip(self.reals.values(), other.reals.values(), strict=True)
        moments: Any = [(mine.moments, its.moments) for (_, mine), (_, its) in pairs]
        return all(
            ((a.mean - b.mean) ** 2 <= AGREEMENT**2 * diagonal(a.cov)).all() for a, b in moments
        )

    @functools.cached_property
    def improper(self) -> np.ndarray:
        """Which beliefs are flat, and which curve upwards, in any problem: (2, clusters)."""
        found = np.zeros((2, self.layout.count), bool)
        for clusters, (log_mass, moments, bounded) in self.reals.values():
            assert moments is not None
            wrong = np.stack([moments.free.any((-2, -1)), ~bounded]) & (log_mass != -np.inf)
            found[:, clusters] = wrong.reshape(2, self.data.count, len(clusters), -1).any((1, 3))
        return found

    @functools.cached_property
    def degree(self) -> np.ndarray:
        """How many factors each cluster has."""
        rule_groups = (*self.network.changing, *self.network.constant)
        ends = np.concatenate([np.zeros(0, int), *(each.clusters.ravel() for each in rule_groups)])
        return np.bincount(ends[ends >= 0], minlength=self.layout.count)

    @functools.cached_property
    def log_evidence(self) -> np.ndarray:
        """Minus the Bethe free energy, (batch,): exact at the fixed point on a tree.

        It is ``sum log Z(factor) + sum (1 - degree) log Z(cluster)``, where a factor's Z is taken
        over its cavities. That form is stationary in the messages, so their error counts squared.
        """
        count, layout = self.data.count, self.layout
        total = np.zeros(count) + sum(logs.sum(1) for logs in self.log_constants)
        # Scaling each Gaussian message to one at the mean keeps large means from cancelling.
        centres = self.means()

        def log_mass(
            rule: Rule, arguments: Tree, clusters: np.ndarray, known: Any = None
        ) -> np.ndarray:
            logs = rule.log_mass(*arguments) if known is None else known.ravel()
            parts = zip(rule.ports, clusters.T, *map(rule.parts, arguments[:2]), strict=True)
            for port, own, message, held in parts:
                if not port.states:
                    centre = centres[:, layout.components(own, port)].swapaxes(0, 1)
                    at = centre.reshape(port.size, 1, -1)
                    logs = logs - rows_of(port, message, held).log_value(at)[0]
            return logs.reshape(count, -1)

        with np.errstate(all="ignore"):
            for group in self.sent:
                known = self._log_masses.get(group)
                total += log_mass(group.rule, self.arguments(group), group.clusters, known).sum(1)
            for port, clusters in layout.families:
                logs = log_mass(*self.own(port, clusters), clusters[:, None])
                weight = 1 - self.degree[clusters]
                total += np.where((logs == -np.inf).any(1), -np.inf, logs @ weight)
        return total
