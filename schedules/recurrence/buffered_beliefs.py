"""Beliefs that are views of a snapshot's buffer. In a small update, labelling is the main cost."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.labels import stamp
from factorgraph.layout.sliced.messages import Joint
from factorgraph.messages.discrete import Weights
from factorgraph.messages.gaussian import Moments
from factorgraph.results.beliefs import DiscreteBelief, GaussianBelief

if TYPE_CHECKING:
    import xarray as xr

#: Where an array lies in a buffer: its offset and its shape.
Place = tuple[int, tuple[int, ...]]


class _Source:
    """What all the beliefs about one variable of a stream share. Stamps are made at first use."""

    def __init__(self, first: Any) -> None:
        self.first = first
        self.mean, self.cov, self.probs = (
            functools.partial(self._stamped, name, rank)
            for name, rank in [("mean", 1), ("cov", 2), ("probs", 0)]
        )

    def _stamped(self, name: str, rank: int, values: np.ndarray) -> "xr.DataArray":
        own = (self.first.components, self.first.components.twin)[:rank] if rank else ()
        setattr(self, name, made := stamp(self.first._label(np.float64(0.0), name, *own)))
        return made(values)


def _shared(name: str) -> Any:
    return property(lambda self: getattr(self._source.first, name))


def _cut(buffer: np.ndarray, place: Place) -> np.ndarray:
    at, shape = place
    return buffer[at : at + math.prod(shape)].reshape(shape)


class BufferedGaussian(GaussianBelief):
    """A `GaussianBelief` whose arrays are cut from a snapshot's buffer as they are read."""

    dims, axes, components = _shared("dims"), _shared("axes"), _shared("components")
    states, companions, _probs, _free = (), "", None, None

    #: `reader` sets these itself, which is quicker than a constructor.
    __init__ = object.__init__
    _source: _Source
    _buffer: np.ndarray
    _place: Place

    @property
    def mean(self) -> "xr.DataArray":
        """The mean: (batch, the variable's plates, components)."""
        return self._source.mean(self._mean)

    @property
    def cov(self) -> "xr.DataArray":
        """The covariance: (batch, the variable's plates, components, components_)."""
        return self._source.cov(self._cov)

    @property
    def _cov(self) -> np.ndarray:  # type: ignore[override]
        return _cut(self._buffer, self._place)

    def part(self, dim: str, chosen: slice) -> Any:
        """Return the belief along a slice of one dimension."""
        return self._plain().part(dim, chosen)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._mean, dtype, copy=copy) if copy or dtype else self._mean

    def __reduce__(self) -> Any:
        return GaussianBelief, (self.dims, self.axes, self.components, self._mean, self._cov)

    def _plain(self) -> GaussianBelief:
        make, args = self.__reduce__()
        return make(*args)


class BufferedDiscrete(DiscreteBelief):
    """A `DiscreteBelief` that shares its labels with the others of its stream."""

    dims, axes, states = _shared("dims"), _shared("axes"), _shared("states")

    def __init__(self, source: _Source, probs: np.ndarray) -> None:
        self._source, self._probs = source, probs

    @property
    def probs(self) -> "xr.DataArray":
        """The probabilities: (batch, the variable's plates, states)."""
        return self._source.probs(self._probs)

    def part(self, dim: str, chosen: slice) -> Any:
        """Return the belief along a slice of one dimension."""
        make, args = self.__reduce__()
        return make(*args).part(dim, chosen)

    def __reduce__(self) -> Any:
        return DiscreteBelief, (self.dims, self.axes, self.states, self._probs)


def joint(belief: Any) -> tuple[tuple[str, ...], Joint]:
    """Return the dimensions and plain arrays of a belief that a `reader` gave."""
    if isinstance(belief, DiscreteBelief):
        return belief.dims, Joint(Weights((), belief._probs), None)
    return belief.dims, Joint(None, Moments(belief._mean, belief._cov, belief._free))


def reader(
    first: Any, places: Sequence[Sequence[Place]], lag: int
) -> Callable[[np.ndarray, int], Any]:
    """Return ``read(buffer, newest)``, which gives beliefs that are labelled as `first` is.

    `places` tells where each of the belief's arrays lies, for each position of their ring.
    """
    source, ring, shape = _Source(first), len(places[0]), places[0][0][1]
    cuts = [slice(at, at + math.prod(shape)) for at, _ in places[0]]
    covs, frees = () if isinstance(first, DiscreteBelief) else places[1], (*places, None, None)[2]

    def proper(buffer: np.ndarray, t: int) -> BufferedGaussian:
        found, i = BufferedGaussian(), t % ring
        found._source, found._buffer, found._place = source, buffer, covs[i]
        found._mean = buffer[cuts[i]]
        return found

    def read(buffer: np.ndarray, newest: int) -> Any:
        i = (newest - lag) % ring if newest > lag else 0
        if not covs:
            return BufferedDiscrete(source, buffer[cuts[i]].reshape(shape))
        found = proper(buffer, i)
        found._mean = found._mean.reshape(shape)
        if frees is None or not np.count_nonzero(free := _cut(buffer, frees[i])):
            return found
        return GaussianBelief(*found.__reduce__()[1], free=free)

    return proper if covs and len(shape) == 1 and not lag and frees is None else read
