"""Putting the user's names on plain arrays.

xarray's constructors check and copy for longer than a short run takes, and the parts fit here by
construction. So this module, and no other, fills in xarray's objects directly. It checks that once,
at first use, and with an xarray that is laid out otherwise it calls the public constructors.
"""

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from factorgraph.indexes.axes import Axes
from factorgraph.variables import TIME

if TYPE_CHECKING:
    import xarray as xr


class Axis(NamedTuple):
    """An axis of states or components."""

    name: str
    labels: Sequence[Any]

    @property
    def twin(self) -> "Axis":
        """The second axis of a covariance."""
        return Axis(self.name + "_", self.labels)


def labelled(
    array: Any, dims: Sequence[str], axes: Axes, own: Sequence[Axis] = (), name: str | None = None
) -> "xr.DataArray":
    """Return an array of shape (dims, own axes) as a DataArray; shared axes are broadcast."""
    every = [*[(dim, axes.coords.get(dim, range(axes.sizes[dim]))) for dim in dims], *own]
    coords: dict[Any, Any] = {}
    indexes: dict[Any, Any] = {}
    for dim, labels in every:
        if dim in coords:  # the user has an axis called joint, say, or x_
            dim = unused(dim, {*coords, *(name for name, _ in every)})
        kept = isinstance(labels, range | tuple)
        key = dim, labels if kept else id(labels)
        if key not in axes.made:
            made = (
                _kept(dim, labels, type(labels[0]).__name__) if kept else _coordinate(dim, labels)
            )
            axes.made[key] = *made, labels
        coords[dim], indexes[dim], _ = axes.made[key]
    shape, data = tuple([len(labels) for _, labels in every]), np.asarray(array)
    values = data if data.shape == shape else np.broadcast_to(data, shape)
    return _makers().array(tuple(coords), coords, indexes, name)(values)


def unused(name: str, taken: Container[Any]) -> str:
    """Return a name of the toolkit's, with as many underscores as keep it clear of the user's."""
    while name in taken:
        name += "_"
    return name


def side_by_side(
    arrays: Iterable[tuple[str, "xr.DataArray"]], own: Mapping[str, Sequence[Any]]
) -> dict[str, "xr.DataArray"]:
    """Return named arrays that can share a Dataset, with other names for any that would clash.

    `own` has the labels of each of the user's dimensions.
    """
    arrays, found = list(arrays), dict[str, Any]()
    taken = {*own, *(dim for _, array in arrays for dim in array.dims)}
    for name, array in arrays:
        added = [dim for dim in map(str, array.dims) if dim in own and dim != TIME]
        array = array.assign_coords(
            {dim: list(own[dim]) for dim in added if dim not in array.coords}
        )
        foreign = [dim for dim in added if list(array.indexes[dim]) != list(own[dim])]
        renamed = array.rename({dim: unused(dim, taken) for dim in foreign})
        found[unused(name, taken | found.keys())] = renamed
    return found


def stamp(first: "xr.DataArray") -> Callable[[np.ndarray], "xr.DataArray"]:
    """Return a function that puts other values of the same shape under the labels of `first`."""
    coords, indexes = dict(first.coords.variables), dict(first.xindexes)
    return _makers().array(first.dims, coords, indexes, first.name)


def dataset(parts: Mapping[Any, Any]) -> "xr.Dataset":
    """Return copies of numbers and arrays whose labels agree, as one Dataset."""
    import xarray as xr

    coords: dict[Any, xr.Variable] = {}
    variables, indexes = dict[Any, Any](), dict[Any, Any]()
    for name, part in parts.items():
        if isinstance(part, xr.DataArray):
            coords.update(dict.items(part._coords))  # past `_Borrowed`, since they are copied below
            indexes.update(dict.items(part._indexes))
            variables[name] = part.variable.copy()
        else:
            variables[name] = xr.as_variable(part)
    return assembled(variables, _copies(coords), _copies(indexes))


def assembled(variables: dict, coords: dict, indexes: dict) -> "xr.Dataset":
    """Return a Dataset of variables whose labels are known to agree. Nothing is copied."""
    # A variable of the user's may be called "mean". Its axis then goes without labels.
    coords = {name: each for name, each in coords.items() if name not in variables}
    indexes = {name: index for name, index in indexes.items() if name in coords}
    return _makers().dataset(variables, coords, indexes)


def _copies(parts: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: part.copy(deep=True) for name, part in parts.items()}


class _Private(dict):
    """The coordinates or the indexes of one result, which no other can reach."""

    __slots__ = ()

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class _Borrowed(_Private):
    """Shared coordinates or indexes, which become private copies when they are first touched.

    Their names and attributes can be changed in place, but copying them for every result would
    take longer than a stream's update, and most results are read only for their values.
    """

    __slots__ = ()


def _copying_first(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **options: Any) -> Any:
        dict.update(self, _copies(dict(dict.items(self))))
        self.__class__ = _Private
        return getattr(dict, name)(self, *args, **options)

    return method


for _name in (
    *("__getitem__", "__setitem__", "__iter__", "__or__", "__ror__", "__ior__"),
    *("get", "items", "values", "copy", "pop", "popitem", "setdefault", "update"),
):
    setattr(_Borrowed, _name, _copying_first(_name))


class _Makers(NamedTuple):
    """``array(dims, coords, indexes, name)(values)``, ``dataset(variables, coords, indexes)``."""

    array: Callable[..., Callable[[np.ndarray], "xr.DataArray"]]
    dataset: Callable[..., "xr.Dataset"]


@functools.cache
def _makers() -> _Makers:
    try:
        direct = _direct()
        return direct if _sound(direct) else _public()
    except (AttributeError, TypeError, KeyError):
        return _public()


def _sound(makers: _Makers) -> bool:
    """Tell whether every slot gets filled, and reads back. A constructor would import Dask."""
    (coordinate, index), values = _coordinate("x", ("a", "b")), np.arange(2.0)
    made = makers.array(("x",), {"x": coordinate}, {"x": index}, "y")(values)
    whole = makers.dataset({"y": made.variable}, {"x": coordinate}, {"x": index})
    filled = all(
        hasattr(each, slot)
        for each in (made, made.variable)
        for base in type(each).__mro__
        for slot in vars(base).get("__slots__", ())
        if slot not in ("__weakref__", "_cache")
    )
    return (
        filled
        and (made.name, made.dims, made.attrs, made.encoding) == ("y", ("x",), {}, {})
        and made.variable._data is values
        and list(whole.data_vars) == ["y"]
        and all(list(each.indexes["x"]) == ["a", "b"] for each in (made, whole))
    )


def _public() -> _Makers:
    import xarray as xr

    def stamp(dims: Any, coords: dict, indexes: dict, name: Any) -> Callable[..., "xr.DataArray"]:
        return lambda x: xr.DataArray(
            x, xr.Coordinates(_copies(coords), _copies(indexes)), dims, name
        )

    return _Makers(stamp, lambda variables, *labels: xr.Dataset(variables, xr.Coordinates(*labels)))


def _direct() -> _Makers:
    import xarray as xr

    class Unguarded(xr.DataArray):
        """The same slots, without xarray's constructor and its check on each assignment."""

        __slots__ = ()
        __init__, __setattr__ = object.__init__, object.__setattr__  # type: ignore[assignment]

    new, variable_type, array_type = object.__new__, xr.Variable, xr.DataArray

    def stamp(dims: Any, coords: dict, indexes: dict, name: Any) -> Callable[..., "xr.DataArray"]:
        def array(values: np.ndarray) -> "xr.DataArray":
            variable: Any = new(variable_type)
            variable._data, variable._dims = values, dims
            variable._attrs = variable._encoding = None
            made: Any = Unguarded()
            made._variable, made._name, made._close = variable, name, None
            made._coords, made._indexes = _Borrowed(coords), _Borrowed(indexes)
            made.__class__ = array_type
            return made

        return array

    def whole(variables: dict, coords: dict, indexes: dict) -> "xr.Dataset":
        return xr.Dataset._construct_direct(variables | coords, set(coords), indexes=indexes)

    return _Makers(stamp, whole)


def _coordinate(dim: str, labels: Any, _: str = "") -> tuple["xr.Variable", "xr.Index"]:
    import pandas as pd
    import xarray as xr

    if isinstance(labels, pd.MultiIndex):
        labels = labels.to_flat_index()
    if not isinstance(labels, pd.Index):
        labels = pd.Index(
            labels, tupleize_cols=False, dtype=object if isinstance(labels[0], str) else None
        )
    index = xr.indexes.PandasIndex(labels.rename(dim), dim)
    return index.create_variables()[dim], index


# The third argument tells apart labels that compare equal, such as (0, 1) and (False, True).
_kept = functools.lru_cache(256)(_coordinate)
