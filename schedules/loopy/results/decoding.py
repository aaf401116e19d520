"""From max-product beliefs to one state for every variable."""

from collections import deque

import numpy as np

from factorgraph.engine import tree
from factorgraph.schedules.loopy.network import RuleGroup
from factorgraph.schedules.loopy.results.state import NetworkState
from factorgraph.schedules.loopy.rules.tables import Discrete

#: States within this many nats of each other are tied.
TIE = 1e-6


def decode(state: NetworkState) -> tuple[np.ndarray, np.ndarray]:
    """Return each cluster's state (batch, clusters), and the log of the discrete factors there.

    The best state of each belief serves, unless ties or loops make those disagree. The clusters
    in doubt are then decided one after another, each given the ones before.
    """
    layout = state.layout
    codes = np.zeros((state.data.count, layout.count), int)
    tied = np.zeros((state.data.count, layout.count + 1), bool)
    for port, clusters in layout.families:
        if port.states:
            beliefs = state.beliefs[:, layout.entries(clusters, port)]
            codes[:, clusters] = beliefs.argmax(1)
            tied[:, clusters] = (beliefs > beliefs.max(1, keepdims=True) - TIE).sum(1) > 1
    logs, doubtful = _log_factors(state, codes), np.zeros_like(tied)
    for rule_group, values in logs.items():
        members, factors = np.nonzero(values == -np.inf)
        doubtful[members[:, None], rule_group.clusters[factors]] = True
    doubtful |= tied & _disagree(state, codes, tied)[:, None]
    for member in np.flatnonzero(doubtful.any(1)).tolist():
        _decide(state, member, codes[member], doubtful[member, :-1])
    if doubtful.any():
        logs = _log_factors(state, codes)
    parts = [*logs.values(), *state.log_constants]
    return codes, np.zeros(len(codes)) + sum(part.sum(1) for part in parts)


def _certain(state: NetworkState, codes: np.ndarray) -> np.ndarray:
    """Return the beliefs (batch, entries) that are certain of some states."""
    layout = state.layout
    beliefs = np.full((len(codes), layout.zero + 1), -np.inf)
    np.put_along_axis(beliefs, layout.start[:-1] + codes, 0.0, 1)
    beliefs[:, layout.one] = 0.0
    return beliefs


def _log_mass(
    state: NetworkState, rule_group: RuleGroup, beliefs: np.ndarray, held: np.ndarray
) -> np.ndarray:
    arguments = rule_group.arguments(beliefs, held, state.sent[rule_group].numbers)
    return rule_group.rule.log_mass(*arguments).reshape(len(beliefs), -1)


def _log_factors(state: NetworkState, codes: np.ndarray) -> dict[RuleGroup, np.ndarray]:
    certain = _certain(state, codes)
    return {
        rule_group: _log_mass(state, rule_group, certain, np.zeros_like(held))
        for rule_group, (held, _) in state.sent.items()
        if isinstance(rule_group.rule, Discrete)
    }


def _disagree(state: NetworkState, codes: np.ndarray, tied: np.ndarray) -> np.ndarray:
    """Tell, for each problem, whether a factor with tied clusters would choose other states."""
    found = np.zeros(len(codes), bool)
    for rule_group in state.network.changing if tied.any() else ():
        if isinstance(rule_group.rule, Discrete):
            held, chosen = state.sent[rule_group].held, state.beliefs + _certain(state, codes)
            best, there = (_log_mass(state, rule_group, x, held) for x in (state.beliefs, chosen))
            found |= ((there < best - TIE) & tied[:, rule_group.clusters].any(-1)).any(1)
    return found


def _decide(state: NetworkState, member: int, codes: np.ndarray, doubtful: np.ndarray) -> None:
    """Rewrite the `codes` of the doubtful clusters, outwards from one of each connected set."""
    layout, free = state.layout, state.beliefs[member]
    open_entries = np.append(np.repeat(doubtful, np.diff(layout.start)), [True, True])
    beliefs = np.where(open_entries, free, _certain(state, codes[None])[0])
    waiting = set(np.flatnonzero(doubtful).tolist())
    for root in sorted(waiting):
        queue = deque([root])
        while queue:
            if (cluster := queue.popleft()) not in waiting:
                continue
            waiting.remove(cluster)
            own = slice(*layout.start[cluster : cluster + 2])
            score = free[own].copy()
            for rule_group, factor in state.neighbours[cluster]:
                if isinstance(rule_group.rule, Discrete):
                    score += _revision(state, member, beliefs, rule_group, factor, cluster)
                    queue.extend(rule_group.clusters[factor].tolist())
            codes[cluster] = np.argmax(score if score.max() > -np.inf else free[own])
            beliefs[own] = np.where(np.arange(len(score)) == codes[cluster], 0.0, -np.inf)


def _revision(
    state: NetworkState,
    member: int,
    beliefs: np.ndarray,
    rule_group: RuleGroup,
    factor: int,
    cluster: int,
) -> np.ndarray:
    """Return how a factor's message to a cluster changes, given the states decided so far."""
    held, numbers = state.sent[rule_group]
    numbers = tree.apply(lambda x: x[..., member % x.shape[-2], None, :], numbers)
    arguments = rule_group.arguments(beliefs[None], held[:, member, None], numbers, [factor])
    new, old = rule_group.rule.propose(*arguments).messages, arguments[1]
    change = rule_group.rule.parts(np.where(old == -np.inf, 0.0, new - old))
    port = rule_group.clusters[factor].tolist().index(cluster)
    return change[port][: state.layout.states[cluster], 0]
