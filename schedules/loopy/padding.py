"""Padding factors of many shapes to a few, so that compile time does not grow with the graph."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from factorgraph.messages.information import WeightedRows
from factorgraph.schedules.loopy.factor_groups import FactorGroup, SiteData
from factorgraph.schedules.loopy.rules.gaussians import Equations

#: Factors are padded until no more than this many shapes are left.
MOST_SHAPES = 4
#: No merge of two shapes may add more work than this.
MOST_WASTE = 2**22
#: What a port costs for each of its states, in entries of a table.
PORT_COST = 4

Work = Callable[[np.ndarray], np.ndarray]


class Padded:
    """Factor groups padded to one shape, ports longest first. All have only states, or only reals.

    Attributes
    ----------
    shape
        The states or reals of each port.
    clusters
        (factors, ports); -1 for a port that a factor lacks.
    """

    def __init__(self, factor_groups: Sequence[FactorGroup]) -> None:
        self.factor_groups = factor_groups
        self._orders = [
            np.argsort(np.negative(_lengths(part)), stable=True) for part in factor_groups
        ]
        ends = np.cumsum([0, *(part.group.count for part in factor_groups)])
        self._spans = list(map(slice, ends[:-1], ends[1:]))
        self.clusters = np.full((ends[-1], max(map(len, self._orders))), -1)
        for part, order, span in zip(factor_groups, self._orders, self._spans, strict=True):
            self.clusters[span, : len(order)] = part.clusters[:, order]
        self.shape = _stacked(list(map(_shape, factor_groups))).max(0).tolist()

    def log_tables(self, data: SiteData) -> np.ndarray:
        """Return the tables (states..., batch, factors), with no weight in the padding."""
        tables = [
            np.expand_dims(
                part.log_table(data).transpose(*order, -2, -1),
                tuple(range(len(order), len(self.shape))),
            )
            for part, order in zip(self.factor_groups, self._orders, strict=True)
        ]
        return self._side_by_side(tables, -np.inf)

    def equations(self, data: SiteData) -> Equations:
        """Return the linear factors, which read none of the padding."""
        each = [part.equations(data) for part in self.factor_groups]
        starts = np.cumsum([0, *self.shape])
        matrices = []
        for part, order, (rows, _) in zip(self.factor_groups, self._orders, each, strict=True):
            places = zip(starts[np.argsort(order)], _lengths(part), strict=True)
            columns = [*(start + k for start, n in places for k in range(n)), starts[-1]]
            matrices.append(np.zeros((len(rows.matrix), starts[-1] + 1, *rows.matrix.shape[2:])))
            matrices[-1][:, columns] = rows.matrix
        rows = WeightedRows(
            self._side_by_side(matrices, 0.0),
            self._side_by_side([part.rows.weight for part in each], 0.0),
            self._side_by_side([part.rows.exact for part in each], False),
        )
        return Equations(rows, self._side_by_side([part.log_scale for part in each], 0.0))

    def _side_by_side(self, arrays: Sequence[np.ndarray], filler: float) -> np.ndarray:
        if len(arrays) == 1:
            return arrays[0]
        shape = np.max([array.shape[:-1] for array in arrays], 0)
        whole = np.full((*shape, len(self.clusters)), filler)
        for array, span in zip(arrays, self._spans, strict=True):
            whole[(*map(slice, array.shape[:-2]), slice(None), span)] = array
        return whole


def table_work(shapes: np.ndarray) -> np.ndarray:
    """Return the work of one table of each shape, (..., ports); zero stands for no port."""
    return np.maximum(shapes, 1).prod(-1) + PORT_COST * shapes.sum(-1)


def linear_work(shapes: np.ndarray) -> np.ndarray:
    """Return the work of one linear factor of each shape."""
    return (shapes.sum(-1) + 1) ** 3


def padded(factor_groups: Sequence[FactorGroup], work: Work) -> Iterator[Padded]:
    """Yield the groups in a few sets. The two whose padding adds least work merge, repeatedly."""
    if len(factor_groups) <= MOST_SHAPES:  # each then keeps any numbers that all its factors share
        yield from (Padded([part]) for part in factor_groups)
        return
    by_shape: dict[tuple[int, ...], list[FactorGroup]] = {}
    for part in factor_groups:
        by_shape.setdefault(_shape(part), []).append(part)
    sets, shapes = list(by_shape.values()), _stacked(list(by_shape)).astype(float)
    count = np.array([sum(part.group.count for part in each) for each in sets], float)

    def added(i: int) -> np.ndarray:
        before = count * work(shapes)
        extra = (count + count[i]) * work(np.maximum(shapes, shapes[i])) - before - before[i]
        return np.where((count > 0) & (np.arange(len(count)) != i), extra, np.inf)

    waste = np.array([added(i) for i in range(len(sets))])
    for _ in range(len(sets) - MOST_SHAPES):
        i, j = map(int, np.unravel_index(waste.argmin(), waste.shape))
        if waste[i, j] > MOST_WASTE:
            break
        shapes[i], count[i], count[j] = np.maximum(shapes[i], shapes[j]), count[i] + count[j], 0
        sets[i], sets[j] = sets[i] + sets[j], []
        waste[i] = waste[:, i] = added(i)
        waste[j] = waste[:, j] = np.inf
    yield from (Padded(each) for each in sets if each)


def _lengths(part: FactorGroup) -> list[int]:
    return [port.states or port.size for port in part.ports]


def _shape(part: FactorGroup) -> tuple[int, ...]:
    return tuple(sorted(_lengths(part), reverse=True))


def _stacked(shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
    rank = max(map(len, shapes))
    return np.array([[*shape, *[0] * (rank - len(shape))] for shape in shapes])
