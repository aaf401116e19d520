"""The textbook's message on one edge, read from the state of a run.

Propagation keeps less than that. It works observed variables into their factors, and it divides
beliefs by messages, which says nothing of a state that the belief rules out. Both are made good
here, with the same rules.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.errors import ScheduleError
from factorgraph.schedules.loopy.clusters import Clusters
from factorgraph.schedules.loopy.edge_sends import outgoing
from factorgraph.schedules.loopy.edges import ClusterFamily, EdgeIndex, Named
from factorgraph.schedules.loopy.factor_groups import SiteData
from factorgraph.schedules.loopy.network import Network, RuleGroup
from factorgraph.schedules.loopy.results.state import NetworkState
from factorgraph.schedules.loopy.rules.base import centred
from factorgraph.schedules.loopy.rules.tables import Discrete

if TYPE_CHECKING:
    import xarray as xr

#: Around loops, the weights of states that are ruled out are iterated at most so many times.
MOST_SWEEPS = 200


def split(problem: Problem, position: Mapping[str, int]) -> tuple[int, dict[str, int]]:
    """Return the number of the batch's member at a position, and the rest of the position."""
    for dim, size in zip(problem.batch, problem.batch_shape, strict=True):
        if size > 1 and dim not in position:
            raise ScheduleError(f"There is such a message for each {dim}. Say which, with {dim}=.")
    at = [position.get(dim, 0) for dim in problem.batch]
    member = int(np.ravel_multi_index(at, problem.batch_shape)) if at else 0
    return member, {dim: i for dim, i in position.items() if dim not in problem.batch}


def shown(family: ClusterFamily, message: Any) -> "xr.Dataset":
    """Return a message with its labels."""
    with np.errstate(all="ignore"):
        return family.label(message)


def between(
    state: NetworkState, index: EdgeIndex, named: Named, to_variable: bool, member: int
) -> "xr.Dataset":
    """Return the message on an edge, in one problem of the batch."""
    edge = index.in_network(named)
    if edge is None:
        return at_observed(state, index, named, to_variable, member)
    held, cavities = _undivided(state, member)
    message = (held if to_variable else cavities)[edge.rule_group][edge.entries, edge.factor, None]
    layout, origin = state.layout, state.data.origin
    port = layout.port(edge.cluster)
    if origin is not None:
        origin = origin[member, layout.components(np.array([edge.cluster]), port)[:, 0]]
    return shown(
        ClusterFamily(layout, edge.cluster, origin), message if port.size else centred(message)
    )


def at_observed(
    state: NetworkState, index: EdgeIndex, named: Named, to_variable: bool, member: int
) -> "xr.Dataset":
    """Return a message to or from a variable whose data have been worked into the factor."""
    old, problem, site = state.layout, state.data.problem, named.site
    sites = old.sites
    name, factor = sites.name(site), named.group.origin(named.instance)
    if sites.variable(site).kind == "input":
        raise ScheduleError(f"The input {name} has no distribution, and so no messages.")
    own = np.arange(sites.count) == site
    pinned = own & ~sites.discrete
    forms = 2 if pinned.any() and not to_variable else old.forms
    layout = Clusters(sites, old.known & ~own, [], forms, problem.needs_moment_matching, 1)
    family, data = ClusterFamily(layout, layout.of[site]), SiteData(problem, layout)
    if not to_variable:
        message = np.zeros((family.port.width, 1))
        value = data.at(np.array([site]))[member, 0]
        if family.port.states:
            message[np.arange(len(message)) != value] = -np.inf
        else:
            family.port.form(message)[:, :, 1, 0, 0] = np.c_[np.eye(len(value)), value]
        return shown(family, message)
    refusal = ScheduleError(
        f"{factor} has the data for {name} worked in, and its message to {name} would be neither "
        "a table nor a Gaussian. Read its messages to its other variables."
    )
    if old.joined[named.group.sites[named.instance]].any() or np.any(state.data.origin):
        raise refusal
    opened = EdgeIndex(Network(problem, layout, np.zeros_like(own), state.network.by_max), problem)
    edge = opened.in_network(named)
    assert edge is not None
    if not edge.rule_group.rule.exact:
        raise refusal
    cavities, incoming = _undivided(state, member)[1], {}
    for other in edge.others:
        there = index.in_network(named._replace(site=int(layout.leaders[other.cluster])))
        assert there is not None
        incoming[other.port] = cavities[there.rule_group][there.entries, there.factor, None]
    numbers = _lanes(edge.rule_group.numbers(data), member, [edge.factor])
    with np.errstate(all="ignore"):
        return shown(family, outgoing(edge, incoming, numbers)[0])


def _undivided(
    state: NetworkState, member: int
) -> tuple[dict[RuleGroup, np.ndarray], dict[RuleGroup, np.ndarray]]:
    """Return the messages to the variables and to the factors, each (entries, factors)."""
    held = {group: sent.held[:, member] for group, sent in state.sent.items()}
    evidence = state.network.evidence(state.data)[member]
    dead = state.beliefs[member] == -np.inf
    tables = [group for group in state.network.changing if isinstance(group.rule, Discrete)]
    tables = [x for x in tables if (dead[x.entries] & (x.entries < state.layout.one)).any()]
    # A zero that the division spread must not vouch for itself, so those entries start flat.
    held |= {x: np.where(dead[x.entries] & (held[x] == -np.inf), 0.0, held[x]) for x in tables}
    for _ in range((state.layout.count if state.network.tree else MOST_SWEEPS) if tables else 0):
        cavities = _cavities(evidence, held)
        new = {x: _revived(x, state, member, held[x], cavities[x], dead) for x in tables}
        settled = all(np.allclose(new[x], held[x], 0, 1e-12) for x in tables)
        held |= new
        if settled:
            break
    return held, _cavities(evidence, held)


def _cavities(
    evidence: np.ndarray, held: Mapping[RuleGroup, np.ndarray]
) -> dict[RuleGroup, np.ndarray]:
    """Multiply each variable's other messages, with the zeros counted apart."""
    zeros, logs = (evidence == -np.inf).astype(int), np.zeros(len(evidence))
    finite = {group: np.where(x == -np.inf, 0.0, x) for group, x in held.items()}
    for group, messages in held.items():
        np.add.at(zeros, group.entries, messages == -np.inf)
        np.add.at(logs, group.entries, finite[group])
    return {
        x: np.where(zeros[x.entries] > (held[x] == -np.inf), -np.inf, logs[x.entries] - finite[x])
        for x in held
    }


def _revived(
    group: RuleGroup,
    state: NetworkState,
    member: int,
    held: np.ndarray,
    cavities: np.ndarray,
    dead: np.ndarray,
) -> np.ndarray:
    """Return a group's messages with the rule's own weights for the states that are ruled out."""
    rule = group.rule
    assert isinstance(rule, Discrete)
    numbers, found = _lanes(state.sent[group].numbers, member, slice(None)), []
    with np.errstate(all="ignore"):
        sums = rule.sums([centred(run) for run in rule.runs(cavities)], numbers)
        for total, old, gone in zip(
            sums, *map(rule.runs, (held, dead[group.entries])), strict=True
        ):
            shift = np.where(gone, -np.inf, old).max(1) - np.where(gone, -np.inf, total).max(1)
            scaled = total + np.where(np.isfinite(shift), shift, 0.0)[:, None]
            found.append(np.where(gone, scaled, old).reshape(-1, group.count))
    return np.concatenate(found)


def _lanes(numbers: Any, member: int, factors: Any) -> Any:
    """Return a rule group's numbers for some of its factors, in one problem."""

    def own(array: np.ndarray) -> np.ndarray:
        array = array[..., member % array.shape[-2], :]
        return array[..., factors] if array.shape[-1] > 1 else array

    return tree.apply(own, numbers)
