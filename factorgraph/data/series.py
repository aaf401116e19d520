"""Reading the data of one variable: its axes, its labels and its values."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from factorgraph import memory
from factorgraph.errors import DataError, UnknownNameError
from factorgraph.indexes.axes import Axes
from factorgraph.indexes.matching import Along, Labelled, MismatchError, gaps, is_a, is_pandas
from factorgraph.variables import TIME, Variable

#: The code of a discrete value that is missing.
MISSING = -1
#: The kinds of array that hold real numbers.
NUMERIC = "fiub"


@dataclass
class Series:
    """One variable's data, as (batch dimensions, the variable's own, components if it is real)."""

    array: np.ndarray
    dims: tuple[str, ...]
    coords: dict[str, Any] = field(default_factory=dict)

    def rows(self, steps: Any) -> "Series":
        """Return the data at some steps, without their times; itself, if it is not over time."""
        if TIME not in self.dims:
            return self
        coords = {dim: labels for dim, labels in self.coords.items() if dim != TIME}
        return Series(self.array.take(steps, self.dims.index(TIME)), self.dims, coords)


Merge = Callable[[Variable, dict[str, Series]], dict[str, Series]]


def read(
    variable: Variable, value: Any, implied: Sequence[Any] = (), merge: Merge | None = None
) -> Series:
    """Return a private copy of one variable's data: floats with NaN, or state codes.

    `implied` has the labels that coefficients gave to components that have no names. `merge`
    puts components that are given apart on the same times.
    """
    if type(value) is np.ndarray and value.dtype != object:
        series = Series(value, variable.over)
    elif isinstance(value, Series):
        return value
    else:
        # A lazy array or a range may stand for far more than it holds.
        count = len(value) if type(value) is range else getattr(value, "size", 0)
        if type(count) is int and not memory.fits(16 * count):
            cure = "Use less, or chunk a batch of problems with Dask."
            memory.require(16 * count, f"The data for {variable.name!r}", cure)
        try:
            series = _from_any(variable, value, variable.along(implied), merge)
        except MismatchError as error:
            raise DataError(f"The data for {variable.name!r} {error}") from None
    convert = _codes if variable.kind == "discrete" else _floats
    series.array = convert(variable, _shaped(variable, series))
    return series


def _from_any(variable: Variable, value: Any, own: Along, merge: Merge | None) -> Series:
    if is_a(value, "xarray", "DataArray"):
        return _from_xarray(variable, value, own)
    if is_pandas(value):
        return _from_pandas(variable, value, own)
    real, over = variable.kind != "discrete", variable.over
    if isinstance(value, Mapping) and real:
        return _from_components(variable, value, own, merge)
    roles = [*map(Along, over), *[own] * real]
    found = Labelled.of(value, roles).arranged(roles)
    coords = {dim: x for dim, x in zip(over, found.labels, strict=False) if x is not None}
    return Series(found.array, over, coords)


def _from_components(
    variable: Variable, value: Mapping[Any, Any], own: Along, merge: Merge | None
) -> Series:
    """Read a dict or Dataset that has an entry for each component."""
    axes, keys = Axes(), list(value)
    parts: list[Series] = []
    names = {f"{variable.name}[{keys[i]!r}]": keys[i] for i in own.order(keys)}
    given = {k: read(Variable(k, "real", 1, variable.over), value[x]) for k, x in names.items()}
    for name, part in (merge(variable, given) if merge else given).items():
        if parts and part.dims != parts[0].dims:
            raise DataError(f"The components of {variable.name!r} differ in their dimensions.")
        parts.append(Series(axes.admit(part.array, part.dims, part.coords, name), part.dims))
    if not parts:
        raise DataError(f"The data for {variable.name!r} are empty. Give each of its components.")
    return Series(np.concatenate([part.array for part in parts], -1), parts[0].dims, axes.coords)


def _from_pandas(variable: Variable, value: Any, own: Along) -> Series:
    axes, real = list(value.axes), variable.kind != "discrete"
    if real and len(axes) > len(variable.over):
        value = value.take(own.order(axes[-1]), axis=len(axes) - 1)
    elif value.ndim == 2 and value.shape[1] == 1 and len(variable.over) == 1:
        value = value.iloc[:, 0]
    if all(axis.name in variable.over for axis in axes) and axes[0].name != variable.over[0]:
        value, axes = value.T, axes[::-1]
    kinds = {dtype.kind for dtype in (value.dtypes if value.ndim == 2 else [value.dtype])}
    numeric = real and kinds <= set(NUMERIC)
    array = (
        value.to_numpy(float, na_value=np.nan) if numeric else Labelled.of(value.to_numpy()).array
    )
    return Series(array, variable.over, dict(zip(variable.over, axes, strict=False)))


def roles(variable: Variable, value: Any) -> tuple[Any, list[str], list[str]]:
    """Return a DataArray with named axes, its dimension of components if any, and its batch."""
    name = variable.name
    if value.dims == tuple(f"dim_{i}" for i in range(value.ndim)):
        value = value.rename(dict(zip(value.dims, (*variable.over, name), strict=False)))
    if absent := [dim for dim in variable.over if dim not in value.dims]:
        raise DataError(
            f"The data for {name!r} have dimensions {value.dims}, without {absent[0]!r}. "
            f"Rename the one that is meant, with .rename(...={absent[0]!r})."
        )
    extra = [dim for dim in value.dims if dim not in variable.over]
    own = _component_dim(variable, value, extra)
    return value, own, [dim for dim in extra if dim not in own]


def _from_xarray(variable: Variable, value: Any, components: Along) -> Series:
    value, own, batch = roles(variable, value)
    if own and own[0] in value.indexes:
        value = value.isel({own[0]: components.order(value.indexes[own[0]])})
    dims = (*batch, *variable.over)
    coords = {dim: value.indexes[dim] for dim in dims if dim in value.indexes}
    return Series(Labelled.of(value.transpose(*dims, *own).to_numpy()).array, dims, coords)


def _component_dim(variable: Variable, value: Any, extra: list[str]) -> list[str]:
    """Return the dimension that holds a variable's components, if there is one."""
    name = variable.name
    if variable.kind == "discrete":
        if name in extra:
            raise DataError(
                f"The data for {name!r} must be state names, not have an axis {name!r}."
            )
        return []
    if name in extra:
        return [name]
    labelled = [
        dim
        for dim in extra
        if variable.named and set(value.indexes.get(dim, ())) == set(variable.labels)
    ]
    fitting = labelled or [dim for dim in extra if value.sizes[dim] == variable.size > 1]
    if len(fitting) != 1 and variable.size > 1:
        raise DataError(
            f"{name!r} has {variable.size} components, and its data have {dict(value.sizes)}. "
            f"Name the dimension that holds the components {name!r}."
        )
    return fitting[:1]


def _shaped(variable: Variable, series: Series) -> np.ndarray:
    array, rank, real = series.array, len(series.dims), variable.kind != "discrete"
    if real and variable.size == 1 and array.ndim == rank:
        return array[..., None]
    if not real and array.shape[rank:] == (1,):
        return array[..., 0]
    if real and array.ndim == rank and gaps(array).all():  # a lone gap stands for a whole row
        return np.full((*array.shape, variable.size), np.nan)
    if array.ndim != rank + real or (real and array.shape[-1] != variable.size):
        wanted = ", ".join([*series.dims, *([str(variable.size)] if real else [])])
        raise DataError(
            f"The data for {variable.name!r} have shape {array.shape}, but must have shape "
            f"({wanted}). For a batch, pass a DataArray with an extra named dimension."
        )
    return array


def _floats(variable: Variable, array: np.ndarray) -> np.ndarray:
    if array.dtype == object:
        array = np.where(gaps(array), np.nan, array)
        if wrong := {kind for kind in set(map(type, array.flat)) if not _is_number(kind)}:
            index, entry = next(each for each in np.ndenumerate(array) if type(each[1]) in wrong)
            raise DataError(
                f"The data for {variable.name!r} hold {entry!r} at {place(index[:-1])}, which "
                "is not a number. Convert it, or mark it as missing with NaN or None."
            )
    elif array.dtype.kind not in NUMERIC:
        raise DataError(f"The data for {variable.name!r} must be real numbers, not {array.dtype}.")
    array = np.array(array, float, order="C")
    if np.count_nonzero(np.isinf(array)):
        raise DataError(
            f"The data for {variable.name!r} are infinite at "
            f"{place(np.argwhere(np.isinf(array))[0][:-1])}. Mark a missing value with NaN."
        )
    return array


def _is_number(kind: type) -> bool:
    return hasattr(kind, "__float__") and not issubclass(kind, str | bytes | complex)


def _codes(variable: Variable, array: np.ndarray) -> np.ndarray:
    counted = not variable.named and array.dtype.kind in "iub"
    if counted and (not array.size or 0 <= array.min() <= array.max() < variable.size):
        return np.array(array, int, order="C")
    known = {label: code for code, label in enumerate(variable.labels)}
    if array.ndim == 0 and isinstance(array.item(), Hashable) and array.item() in known:
        return np.array(known[array.item()])
    import pandas as pd

    try:
        places, found = pd.factorize(array.ravel())
    except TypeError as error:
        raise DataError(f"The data for {variable.name!r} must be state names ({error}).") from None
    labels = found.tolist()
    for i, label in enumerate(labels):
        if label not in known:
            index = np.unravel_index(np.argmax(places == i), array.shape)
            where = f" in {variable.name!r}" + (f" (found at {place(index)})" if index else "")
            raise UnknownNameError("state", label, variable.labels, where)
    return np.array([*map(known.get, labels), MISSING])[places].reshape(array.shape)


def place(index: Any) -> str:
    """Return a position in the data for a message, such as ``index 3, 0``."""
    return "index " + (", ".join(str(int(i)) for i in index) or "0")
