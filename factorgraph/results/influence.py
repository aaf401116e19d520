"""Observations ranked by how far leaving each one out moves something."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.errors import DataError
from factorgraph.options import require_count

if TYPE_CHECKING:
    import xarray as xr


class Candidates(NamedTuple):
    """The `places` (observations, dims) at which a variable has data."""

    name: str
    dims: tuple[str, ...]
    places: np.ndarray


def ranked(
    candidates: Iterable[Candidates],
    near: Mapping[str, Any],
    most: int,
    gap: Callable[[str, dict[str, int]], float],
    problem: Problem,
) -> "xr.DataArray":
    """Return ``gap(name, place)`` for the `most` observations nearest a place, largest first."""
    import xarray as xr

    require_count(most, "most", error=DataError)
    nearest = []
    for name, dims, places in candidates:
        far = np.zeros(len(places))
        for k, dim in enumerate(dims):
            if dim in near:  # another member of a batch is farther than any step of one's own
                far += abs(places[:, k] - near[dim]) * (1e12 if dim in problem.batch else 1)
        for i in np.argsort(far, stable=True)[:most]:
            nearest.append((far[i], name, dict(zip(dims, places[i].tolist(), strict=True))))
    chosen = [each[1:] for each in sorted(nearest, key=lambda each: each[0])[:most]]
    gaps = np.array([gap(name, place) for name, place in chosen], float)
    order = np.argsort(-gaps, stable=True)
    chosen = [chosen[i] for i in order]
    coords: dict[str, Any] = {"variable": [name for name, _ in chosen]}
    for dim in dict.fromkeys(dim for _, place in chosen for dim in place):
        coords[dim] = [problem.axes.name(dim, at[dim]) if dim in at else None for _, at in chosen]
    along = {name: ("observation", values) for name, values in coords.items()}
    return xr.DataArray(gaps[order], along, ["observation"], "influence")
