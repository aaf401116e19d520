"""One message with its place: labelled when someone looks, and rebuilt when someone edits it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.program import Edge
from factorgraph.engine.tree import Tree
from factorgraph.errors import DataError, ScheduleError, UnknownNameError
from factorgraph.families import Family, Parts
from factorgraph.families.distances import distance
from factorgraph.indexes.matching import Labelled, MismatchError
from factorgraph.labels import assembled

if TYPE_CHECKING:
    import xarray as xr

#: How closely a message must read back as what it was replaced with, relative to its size.
AGREEMENT = 1e-6


@dataclass(frozen=True, eq=False)
class Message:
    """A message as the engine holds it, on an edge at a place, with the family that reads it."""

    edge: Edge
    value: Tree
    place: Mapping[str, Any]
    family: Family
    problem: Problem

    def dataset(self) -> "xr.Dataset":
        """Return a labelled copy, with its place as scalar coordinates."""
        found = self.placed(self._labelled())
        found.attrs["edge"] = self.edge.name
        return found

    def placed(self, shown: "xr.Dataset") -> "xr.Dataset":
        """Return a family's Dataset again, with this message's place as scalar coordinates."""
        import xarray as xr

        coords = {
            dim: xr.as_variable(self.problem.axes.name(dim, i))
            for dim, i in self.place.items()
            if not np.ndim(i) and dim not in shown.dims
        }
        variables = {name: shown.variables[name].copy() for name in shown.data_vars}
        return assembled(variables, {**shown.coords.variables, **coords}, dict(shown.xindexes))

    def distance(self, other: "Message") -> float | None:
        """Return the largest gap between the marginals that two messages share; None if none."""
        with np.errstate(all="ignore"):
            return distance(*(each.family.comparable(each.value) for each in (self, other)))

    def changes(self, given: Mapping[Any, Any]) -> dict[str, np.ndarray]:
        """Check new values for some of the message's parts, and return those that differ."""
        old, found = self._labelled(), {}
        for name, value in given.items():
            if name not in old.data_vars:
                raise UnknownNameError("part", name, old.data_vars, f" in {self.edge.name}")
            if not _equal(old[name].values, value):
                found[name] = self._checked(old[name], value)
        return {name: x for name, x in found.items() if not _equal(old[name].values, x)}

    def with_changes(self, changes: Parts) -> Tree:
        """Return the engine's form of the message with other values for some parts."""
        with np.errstate(all="ignore"):
            value = self.family.edit(self.value, changes)
        result = replace(self, value=value)._labelled()
        for name, wanted in changes.items():
            scale = abs(wanted[np.isfinite(wanted)]).max(initial=0.0)
            if name not in result or not np.allclose(result[name], wanted, 0, AGREEMENT * scale):
                raise ScheduleError(
                    f"{self.edge.name} cannot take this {name}: it follows from the message's "
                    "other parts or from earlier messages. Replace one of those."
                )
        return value

    def _labelled(self) -> "xr.Dataset":
        with np.errstate(all="ignore"):
            return self.family.label(self.value)

    def _checked(self, old: "xr.DataArray", value: Any) -> np.ndarray:
        name, what = old.name, f"The new {old.name} of {self.edge.name}"
        try:
            array = np.array(Labelled.of(value).against(Labelled.of(old).roles).array, float)
            if name in ("cov", "precision") and old.ndim > 1 and not array.ndim:
                array = array * np.eye(old.shape[-1])
            array = np.broadcast_to(array, old.shape).copy()
        except MismatchError as error:
            raise DataError(f"{what} has entries that {error}") from None
        except (TypeError, ValueError, KeyError):
            raise DataError(f"{what} must be numbers that fit {dict(old.sizes)}.") from None
        if not (np.isfinite(array) | (array == -np.inf) & str(name).startswith("log")).all():
            raise DataError(f"{what} holds NaN or infinity. Give finite numbers.")
        if name in ("probs", "likelihood", "var") and ((array < 0).any() or not array.any()):
            raise DataError(f"{what} must be non-negative, and not all zero.")
        if name == "probs":  # a stack of beliefs sums to one in each row
            array /= array.sum(None if np.isclose(old.values.sum(), 1) else -1, keepdims=True)
        if name == "likelihood":
            array /= array.max()
        if name in ("cov", "precision") and old.ndim > 1 and not _semidefinite(array):
            raise DataError(f"{what} must be symmetric and positive semidefinite.")
        return array


def _equal(old: np.ndarray, value: Any) -> bool:
    try:
        found = Labelled.of(value)  # labels may be in another order
        return found.bare and np.array_equal(old, found.array, equal_nan=old.dtype.kind == "f")
    except (TypeError, ValueError):
        return False


def _semidefinite(matrix: np.ndarray) -> bool:
    spread = np.sqrt(abs(np.diagonal(matrix, 0, -2, -1)))
    unit = np.where(spread > 0, spread, 1.0)
    scaled = matrix / unit[..., None] / unit[..., None, :]
    return np.allclose(scaled, scaled.mT, 0, 1e-6) and np.linalg.eigvalsh(scaled).min() > -1e-6
