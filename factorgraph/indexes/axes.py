"""The sizes and labels of time, plates and batches, agreed among everything that has them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from factorgraph.errors import DataError
from factorgraph.indexes.matching import Along, MismatchError

#: The one ordered dimension.
TIME = "time"


class Axes:
    """The size of each dimension, and its labels (a pandas index) where it has any."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self.coords: dict[str, Any] = {}
        #: For some dimensions that have no labels yet, the order that any must be put in.
        self.expected: Mapping[str, Along] = {}
        #: The xarray coordinates already built for results that lie along these axes.
        self.made: dict[Any, Any] = {}
        self._owners: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "made": {}}

    def fix(self, dim: str, size: int, owner: str) -> None:
        """Record the size that `owner` gives a dimension, which must agree with any earlier one."""
        if size < 1:
            raise DataError(f"{owner} has no entries along {dim!r}. Give at least one.")
        if self.sizes.setdefault(dim, size) != size:
            raise DataError(
                f"{owner} has {size} entries along {dim!r}, but {self._owners[dim]} has "
                f"{self.sizes[dim]}. Give them one length; NaN or None marks what is missing."
            )
        self._owners.setdefault(dim, owner)

    def admit(
        self, array: np.ndarray, dims: Sequence[str], coords: Mapping[str, Any], owner: str
    ) -> np.ndarray:
        """Record an array's leading axes, and return it in the order of the labels seen first."""
        for axis, dim in enumerate(dims):
            self.fix(dim, array.shape[axis], owner)
            if dim not in coords:
                continue
            labels = coords[dim]
            require_sound(dim, labels, owner)
            first = self.coords.get(dim)
            if first is None and dim not in self.expected:
                self.coords[dim] = labels.copy(deep=True)
                continue
            if first is None:
                first = self.coords[dim] = labels[self._order(dim, labels, owner)]
            if not first.equals(labels):
                order = labels.get_indexer(first)
                if (order < 0).any():
                    raise DataError(
                        f"{owner} and {self._owners[dim]} have different labels along {dim!r}: "
                        f"the first lacks {first[order < 0].tolist()[0]!r}. Reindex them alike."
                    )
                array = array.take(order, axis)
        return array

    def ordered(
        self, array: np.ndarray, dims: Sequence[str], coords: Mapping[str, Any], owner: str
    ) -> np.ndarray:
        """As `admit`, but record nothing."""
        other = Axes()
        other.sizes, other.coords = dict(self.sizes), dict(self.coords)
        other.expected, other._owners = self.expected, dict(self._owners)
        return other.admit(array, dims, coords, owner)

    def shape(self, dims: Iterable[str]) -> tuple[int, ...]:
        """Return the lengths of some dimensions."""
        return tuple([self.sizes[dim] for dim in dims])

    def along(self, dim: str) -> Along:
        """Return the role of an axis that runs along a dimension."""
        return Along(dim, (self.coords[dim],), True) if dim in self.coords else Along(dim)

    def orders(self, dims: Iterable[str]) -> dict[str, Along]:
        """Return the roles of those of some dimensions, time apart, whose order is settled."""
        settled = {**self.expected, **{dim: self.along(dim) for dim in self.coords}}
        return {dim: settled[dim] for dim in dims if dim in settled and dim != TIME}

    def _order(self, dim: str, labels: Any, owner: str) -> list[int]:
        try:
            return self.expected[dim].order(labels)
        except MismatchError as error:
            raise DataError(f"The entries of {owner} along {dim!r} {error}") from None

    def name(self, dim: str, index: int) -> Any:
        """Return the data's label for a position, or the position if there is none."""
        labels = self.coords.get(dim, ())
        return labels[index] if 0 <= index < len(labels) and np.ndim(labels[index]) == 0 else index

    def label(self, dim: str, position: int) -> str:
        """Return a position for a message, such as ``time 3 (1874)``."""
        known = dim in self.coords and self.coords[dim][position] != position
        return f"{dim} {position}" + (f" ({self.coords[dim][position]})" if known else "")

    def replaced(self, dim: str, size: int, labels: Any = None, owner: str = "") -> "Axes":
        """Return a copy in which one dimension has another size and other labels."""
        other = Axes()
        other.sizes, other._owners = {**self.sizes, dim: size}, {**self._owners, dim: owner or dim}
        other.expected = self.expected
        other.coords = {name: index for name, index in self.coords.items() if name != dim}
        if labels is not None:
            other.coords[dim] = labels
        return other

    def part(self, dim: str, chosen: slice) -> "Axes":
        """Return a copy that covers only part of one dimension, whose labels stay with it."""
        labels = self.coords.get(dim, range(self.sizes[dim]))[chosen]
        return self.replaced(dim, len(labels), labels)


def untimed(dims: Iterable[str]) -> tuple[str, ...]:
    """Return some dimensions without time."""
    return tuple([dim for dim in dims if dim != TIME])


def require_sound(dim: str, labels: Any, owner: str) -> None:
    """Raise if labels repeat, or if times are out of order."""
    if not labels.is_unique:
        repeated = labels[labels.duplicated()].tolist()[0]
        raise DataError(
            f"{owner} has the label {repeated!r} twice along {dim!r}. Keep one of them."
        )
    if dim == TIME and not _in_order(labels):
        if labels.to_flat_index().hasnans:
            raise DataError(f"One of the times of {owner} is missing. Fill it in, or drop its row.")
        raise DataError(f"The times of {owner} are not in increasing order. Sort the data by time.")


def _in_order(times: Any) -> bool:
    """Tell whether times increase. Names have no order, unless they spell dates."""
    if times.inferred_type == "string":
        import pandas as pd

        dates = pd.to_datetime(times, format="ISO8601", errors="coerce", utc=True)
        return dates.hasnans or dates.is_monotonic_increasing
    return times.inferred_type in ("categorical", "mixed") or times.is_monotonic_increasing
