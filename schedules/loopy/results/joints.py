"""Beliefs about some sites together, from the cluster or the factor that holds them all."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from factorgraph.engine.linalg import logsumexp, peak
from factorgraph.errors import ScheduleError
from factorgraph.layout.flat.groups import alike
from factorgraph.messages import mixture
from factorgraph.messages.gaussian import Moments
from factorgraph.schedules.loopy.clusters import Clusters
from factorgraph.schedules.loopy.results.state import NetworkState
from factorgraph.schedules.loopy.rules.base import Port, TiltedJoint
from factorgraph.schedules.loopy.rules.tables import Structured


def belief(state: NetworkState, sites: np.ndarray) -> dict[str, np.ndarray]:
    """Return the arguments of `Question.belief` for some sites, (positions, references)."""
    layout, count = state.layout, state.data.count
    shared_or_known = layout.joined[sites] | layout.known[sites]
    if sites.shape[1] == 1 and not layout.conditional and not shared_or_known.any():
        return _alone(state, layout.of[sites[:, 0]])
    sizes, discrete = layout.sites.size[sites[0]], layout.sites.discrete[sites[0]]
    states, n = sizes[discrete].tolist(), int(sizes[~discrete].sum())
    lead = (count, len(sites), *states)
    probs, mean = np.ones(lead), np.zeros((*lead, n))
    cov, free = np.zeros((2, *lead, n, n))
    columns = np.repeat(np.arange(len(sizes)), np.where(discrete, 0, sizes))
    for rows in alike(layout.known[sites].astype(int)):
        known = layout.known[sites[rows[0]]]
        shape = np.where(known, 1, sizes)[discrete].tolist()
        own = np.flatnonzero(~known[columns])
        for some, ports, joint, where in _holders(state, sites[rows][:, ~known]):
            at = rows[some]
            weights, parts = _reduced(layout, ports, joint, sites[at[0], ~known], where)
            probs[:, at] = weights.reshape(count, -1, *shape)
            if parts is not None:
                place = np.ix_(np.arange(count), at, *map(np.arange, states), own, own)
                mean[tuple(index[..., 0] for index in place[:-1])] = parts.mean.reshape(
                    count, -1, *shape, len(own)
                )
                for whole, part in ((cov, parts.cov), (free, parts.free)):
                    if part is not None:
                        whole[place] = part.reshape(count, -1, *shape, len(own), len(own))
        for column in np.flatnonzero(known):
            values = state.data.at(sites[rows, column])
            values = np.expand_dims(values, tuple(range(2, len(lead))))
            if discrete[column]:
                codes = np.indices(states, sparse=True)[discrete[:column].sum()]
                probs[:, rows] *= values == codes
            else:
                first = np.searchsorted(columns, column)
                mean[:, rows, ..., first : first + sizes[column]] = values
    if state.data.origin is not None:
        own, within = sites[:, columns], np.arange(n) - np.searchsorted(columns, columns)
        places = layout.start[layout.of[own]] + layout.place[own] + within
        origin = np.where(layout.known[own], 0.0, state.data.origin.take(places, 1, mode="clip"))
        mean += np.expand_dims(origin, tuple(range(2, len(lead))))
    found = {"probs": probs} if states else {}
    return found | ({"mean": mean, "cov": cov, "free": free} if n else {})


def _alone(state: NetworkState, clusters: np.ndarray) -> dict[str, np.ndarray]:
    """Return the beliefs of clusters that are each one site, at next to no cost for each call."""
    port = state.layout.port(clusters[0])
    if port.states:
        logs = state.beliefs[:, state.layout.start[clusters, None] + np.arange(port.states)]
        weights = np.exp(logs - logs.max(-1, keepdims=True))
        return {"probs": weights / weights.sum(-1, keepdims=True)}
    family, joint = state.reals[port]
    lanes = np.arange(state.data.count)[:, None] * len(family) + np.searchsorted(family, clusters)
    assert joint.moments is not None
    return {name: array[lanes] for name, array in joint.moments._asdict().items()}


def _holders(
    state: NetworkState, sites: np.ndarray
) -> Iterator[tuple[Any, Sequence[Port], TiltedJoint, Sequence[int]]]:
    """Yield some positions, the ports and belief of what holds them, and each site's port."""
    layout = state.layout
    clusters = layout.of[sites]
    if not sites.size:
        return
    within = (clusters == clusters[:, :1]).all(1)
    if within.any():
        rows = np.flatnonzero(within)
        port = layout.port(clusters[rows[0], 0])
        rule, arguments = state.own(port, clusters[rows, 0])
        yield rows, [port], rule.joint(*arguments), [0] * sites.shape[1]
    found = defaultdict(list)
    for row in np.flatnonzero(~within):
        wanted = clusters[row].tolist()
        for rule_group, factor in min((state.neighbours[cluster] for cluster in wanted), key=len):
            held = rule_group.clusters[factor].tolist()
            if set(wanted) <= set(held) and not isinstance(rule_group.rule, Structured):
                found[rule_group, tuple(map(held.index, wanted))].append((row, factor))
                break
        else:
            raise ScheduleError(
                "Loopy propagation has joint beliefs only within one factor's table or Gaussian, "
                f"and none holds {', '.join(map(layout.sites.name, sites[row]))}. "
                "Use schedules.Exact(), or ask about them one at a time."
            )
    for (rule_group, where), pairs in found.items():
        rows, factors = np.array(pairs).T
        joint = rule_group.rule.joint(*state.arguments(rule_group, factors))
        yield rows, rule_group.rule.ports, joint, where


def _reduced(
    layout: Clusters,
    ports: Sequence[Port],
    joint: TiltedJoint,
    sites: np.ndarray,
    where: Sequence[int],
) -> tuple[np.ndarray, Moments | None]:
    """Return the probabilities (lanes, joint states) of some sites, and the moments given each."""
    modes = [i for i, port in enumerate(ports) if port.states]
    shape, lanes = joint.log_mass.shape[1:], len(joint.log_mass)
    codes, starts = np.indices(shape), np.cumsum([0, *(port.size for port in ports)])
    index, count, components = np.zeros(shape, int), 1, list[int]()
    for site, port in zip(sites, where, strict=True):
        size = int(layout.sites.size[site])
        if layout.sites.discrete[site]:
            index, count = index * size + layout.state(site, codes[modes.index(port)]), count * size
        else:
            components += range(first := starts[port] + layout.place[site], first + size)
    logs = joint.log_mass.reshape(lanes, -1)
    weights = np.exp(logs - peak(logs, 1))
    probs = np.zeros((count, lanes))
    np.add.at(probs, index.ravel(), weights.T)
    probs = probs.T / weights.sum(1, keepdims=True)
    if joint.moments is None or not components:
        return probs, None
    logs = np.where(index.reshape(-1, 1) == np.arange(count), logs[..., None], -np.inf)
    share = np.exp(logs - peak(logsumexp(logs, 1, keepdims=True), ()))

    def spread(array: Any) -> Any:
        if array is None:
            return None
        core = array.shape[1 + len(shape) :]
        flat = np.broadcast_to(array, (lanes, *shape, *core)).reshape(lanes, index.size, 1, *core)
        return np.where(np.isfinite(flat), flat, 0.0)

    return probs, mixture.match(share, Moments(*map(spread, joint.moments.part(components))), (1,))
