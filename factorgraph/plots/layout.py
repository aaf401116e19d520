"""Where the shapes of a diagram go. Neighbouring variables lie about two units apart."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from factorgraph.plots.shapes import (
    CELL,
    LINE,
    MARGIN,
    NOTE_AT,
    SOLID,
    Floor,
    Glyph,
    Wire,
    box,
    text_size,
)
from factorgraph.variables import TIME

SPACING = 2.0
#: Beyond this many variables a stress layout takes too long.
MOST_STRESSED = 300
#: How far a link may bow, in order of preference.
BOWS = (0.0, 0.6, -0.6, 1.1, -1.1, 1.8, -1.8, 2.6, -2.6)


def arrange(variables: Sequence[Glyph], links: Sequence[Wire]) -> Floor:
    """Place the variables, then the factors, their links and their names, clear of each other."""
    ties: dict[Glyph, list[Wire]] = defaultdict(list)
    for link in links:
        ties[link.factor].append(link)
    _place_variables(variables, ties.values())
    floor = Floor()
    for shape in variables:
        floor.claim(shape.xy + box(shape.half + MARGIN), SOLID)
    for factor in sorted(ties, key=lambda shape: -len({link.variable for link in ties[shape]})):
        factor.xy = _free_spot(floor, factor, ties[factor])
        for link in sorted(ties[factor], key=lambda link: bool(link.note)):
            _route(floor, link, ties[factor])
        floor.claim(factor.xy + box(factor.half), SOLID)
        factor.caption = floor.write(factor.label, factor.xy, factor.half)
    return floor


def _place_variables(variables: Sequence[Glyph], ties: Collection[Sequence[Wire]]) -> None:
    """Put parents above children, unless most factors have no child."""
    import networkx as nx

    # The steps of a variable share one node, so that every slice is laid out alike.
    causes, neighbours = nx.DiGraph(), nx.Graph()
    for graph in (causes, neighbours):
        graph.add_nodes_from(map(_track, variables))
    for own in ties:
        # Rows need a direction, so a factor without a child points at its first port.
        child = next((link for link in own if link.child), own[0])
        tracks = dict.fromkeys(_track(link.variable) for link in own)
        neighbours.add_edges_from(itertools.combinations(tracks, 2))
        causes.add_edges_from((t, _track(child.variable)) for t in tracks)
    causes.remove_edges_from(list(nx.selfloop_edges(causes)))
    joining = [own for own in ties if len({_track(link.variable) for link in own}) > 1]
    directed = 2 * sum(any(link.child for link in own) for own in joining) >= len(joining)
    steps = max((shape.place.get(TIME, -1) for shape in variables), default=-1) + 1
    places = _layered(causes, steps > 0) if directed or steps else _stressed(neighbours)
    width = np.ptp([xy[0] for xy in places.values()] or [0]) + 1.45
    for shape in variables:
        offset = shape.place.get(TIME, max(steps - 1, 0) / 2) * width
        shape.xy = SPACING * (np.array(places[_track(shape)]) + np.array([offset, 0]))


def _track(shape: Glyph) -> tuple[Any, ...]:
    return shape.subject.name, *(i for dim, i in shape.place.items() if dim != TIME)


def _layered(causes: Any, staggered: bool) -> dict[Any, tuple[float, float]]:
    """Put each variable a row above its nearest child, and order rows by their parents' places.

    A `staggered` row slopes, so that the links along time of one variable miss the others.
    """
    import networkx as nx

    loops = nx.condensation(causes)
    generations = list(nx.topological_generations(loops))
    depth = {node: i for i, nodes in enumerate(generations) for node in nodes}
    for node in (node for nodes in reversed(generations) for node in nodes):
        depth[node] = min((depth[child] - 1 for child in loops[node]), default=depth[node])
    rows = defaultdict(list)
    for track in causes:
        rows[depth[loops.graph["mapping"][track]]].append(track)
    places: dict[Any, tuple[float, float]] = {}
    top, (across, down) = 0.0, (0.8, 0.45) if staggered else (1.3, 0.0)
    for _, row in sorted(rows.items()):
        above = {t: [places[p][0] for p in causes.pred[t] if p in places] or [0] for t in row}
        for i, track in enumerate(sorted(row, key=lambda t: np.mean(above[t]))):
            places[track] = (across * (i - (len(row) - 1) / 2), top - down * i)
        top -= 1 + down * (len(row) - 1)
    return places


def _stressed(neighbours: Any) -> dict[Any, Any]:
    """Lay out each connected part so that distances follow the graph's, side by side."""
    import networkx as nx
    from scipy.spatial import KDTree

    places, left = dict[Any, Any](), 0.0
    for nodes in nx.connected_components(neighbours):
        part = neighbours.subgraph(nodes)
        layout = nx.kamada_kawai_layout if len(part) <= MOST_STRESSED else nx.spectral_layout
        found = layout(part)
        lengths = [np.linalg.norm(found[a] - found[b]) for a, b in part.edges]
        points = np.array(list(found.values())) / ((np.median(lengths) if lengths else 0) or 1)
        points = _squared_up(points, [found[a] - found[b] for a, b in part.edges])
        if len(part) > 1:  # spread out a part whose variables would touch
            points /= np.clip(KDTree(points).query(points, 2)[0][:, 1].min(), 0.4, 1.0)
        points[:, 0] += left - points[:, 0].min()
        places.update(zip(found, points, strict=True))
        left = points[:, 0].max() + 1
    return places


def _squared_up(points: np.ndarray, edges: Sequence[np.ndarray]) -> np.ndarray:
    """Turn some points so that their edges run as level and upright as they can, as in a grid."""
    angle = np.angle(sum(complex(*edge) ** 4 for edge in edges)) / 4
    return points @ [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]


def _wish(links: Sequence[Wire]) -> np.ndarray:
    """Return where a factor would best stand, were it alone."""
    points = np.unique([link.variable.xy for link in links], axis=0)
    child = next((link.variable for link in links if link.child), None)
    if len(points) == 1:
        reach = links[0].variable.half[0] + max(0.7, 0.45 + text_size(links[0].note)[0])
        prior = len(links) == 1 and child is not None
        return points[0] + ([-reach, 0] if prior else [reach - 0.2, 0.8])
    if child is None:
        return points.mean(0)
    parents = [link.variable for link in links if link.variable is not child]
    earlier = [shape for shape in parents if shape.subject is child.subject]
    way = np.mean([shape.xy for shape in earlier[:1] or parents], 0) - child.xy
    return child.xy + way * min(0.5, 0.75 * SPACING / (np.hypot(*way) or 1))


def _free_spot(floor: Floor, factor: Glyph, links: Sequence[Wire]) -> np.ndarray:
    """Return a place near a factor's wish, where it and its links would cover least."""
    turns = np.arange(12) * np.pi / 6
    steps = np.repeat([0.0, 0.35, 0.7, 1.1, 1.5, 2.0], 12)
    spots = _wish(links) + steps[:, None] * np.tile(np.c_[np.cos(turns), np.sin(turns)], (6, 1))
    costs = 10 * steps + floor.cost(spots[:, None] + box(factor.half + 2 * MARGIN)).sum(-1)
    for link in links:
        end = link.variable.xy
        lines = spots[:, None] + _shares(spots[0], end)[:, None] * (end - spots)[:, None]
        covered = (floor.cost(lines) * _between(lines, link)).sum(-1)
        costs += np.minimum(covered, 15)  # it can bow instead
        room = (abs(spots - end) - link.variable.half).max(-1)
        costs += 60 * np.maximum(0.3 + text_size(link.note)[0] - room, 0)
    return spots[np.argmin(costs)]


def _route(floor: Floor, link: Wire, own: Sequence[Wire]) -> None:
    """Bow a link as little as will take it past other shapes, and away from its twins."""
    twins = [each for each in own if each.variable is link.variable]
    earlier = sorted(twins, key=lambda each: bool(each.note))
    taken = [each.bow for each in earlier[: earlier.index(link)]]
    shares, costs = _shares(link.factor.xy, link.variable.xy), {}
    for link.bow in BOWS:
        points = link.along(shares)
        if all(abs(link.bow - bow) > 1 for bow in taken):
            costs[link.bow] = floor.cost(points) @ _between(points, link) + 8 * abs(link.bow)
            if costs[link.bow] <= 8 * abs(link.bow):
                break
    link.bow = min(costs, key=costs.__getitem__, default=0.0)
    floor.claim(link.along(shares), LINE)
    if link.note:
        floor.claim(link.along(NOTE_AT) + box(text_size(link.note) / 2), SOLID)


def _shares(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    return np.linspace(0, 1, int(np.clip(np.hypot(*(end - start)) / CELL, 20, 200)))


def _between(points: np.ndarray, link: Wire) -> np.ndarray:
    """Tell which points lie outside the room of the variable that a link leads to."""
    return (abs(points - link.variable.xy) > link.variable.half + MARGIN + CELL).any(-1)
