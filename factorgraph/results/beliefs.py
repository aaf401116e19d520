"""Beliefs about variables: plain arrays inside, labelled as xarray objects on access."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from factorgraph.errors import ImproperError
from factorgraph.indexes.axes import Axes
from factorgraph.labels import Axis, dataset, labelled

__all__ = ["Axis", "Belief", "DiscreteBelief", "GaussianBelief", "labelled", "pointwise"]

if TYPE_CHECKING:
    import xarray as xr


class Belief:
    """A distribution for each position along `dims`, perhaps for each state of some modes.

    ``np.asarray(belief)`` is its mean or its probabilities, with no labelling cost. Each kind of
    belief has only some of the parts below; reading another raises an `AttributeError`.
    """

    #: Of a belief about a random parameter; see the page on Bayesian learning.
    concentration: "xr.DataArray"
    noise_cov: "xr.DataArray"
    precision: "xr.DataArray"
    dof: "xr.DataArray"
    scatter: "xr.DataArray"

    def __init__(self, dims: Sequence[str], axes: Axes, states: Sequence[Axis]) -> None:
        self.dims = tuple(dims)
        self.axes = axes
        self.states = tuple(states)

    @property
    def values(self) -> np.ndarray:
        """The mean or the probabilities, as a plain array."""
        raise NotImplementedError

    @property
    def probs(self) -> "xr.DataArray":
        """The probabilities: (batch, the variable's dimensions, one axis for each discrete)."""
        raise self._lacks("probs")

    @property
    def mean(self) -> "xr.DataArray":
        """The mean: (batch, the variable's dimensions, components)."""
        raise self._lacks("mean")

    @property
    def cov(self) -> "xr.DataArray":
        """The covariance: (batch, the variable's dimensions, components, components_)."""
        raise self._lacks("cov")

    @property
    def var(self) -> "xr.DataArray":
        """The variance of each component; infinite where the belief is flat."""
        raise self._lacks("var")

    @property
    def std(self) -> "xr.DataArray":
        """The standard deviation of each component; infinite where the belief is flat."""
        raise self._lacks("std")

    @property
    def proper(self) -> "xr.DataArray":
        """Which components are pinned down."""
        raise self._lacks("proper")

    @property
    def mean_where_proper(self) -> "xr.DataArray":
        """The mean, with NaN for the components that are flat, as in a filter's first steps."""
        raise self._lacks("mean_where_proper")

    def predictive(self, regressors: Any = 1.0) -> "xr.Dataset":
        """Return a random parameter's Student-t for the response to one vector of regressors."""
        raise self._lacks("predictive")

    def to_dataset(self) -> "xr.Dataset":
        """Return everything that the belief holds."""
        raise NotImplementedError

    @property
    def improper(self) -> bool:
        """Whether the belief is flat anywhere."""
        return False

    def part(self, dim: str, chosen: slice) -> Self:
        """Return the belief along a slice of one dimension, such as the steps that are proper."""
        axis, clone = self.dims.index(dim), self._unlabelled()
        clone.axes = self.axes.part(dim, chosen)
        for name, array in self._arrays().items():
            if array.shape[axis] == self.axes.sizes[dim]:
                setattr(clone, name, array[(slice(None),) * axis + (chosen,)])
        return clone

    def marginals(self) -> "xr.Dataset":
        """Return what a plot shows: ``probs``, or the ``mean`` and ``var`` of each component."""
        found = self.to_dataset()
        if "mean" in found and found["mean"].dims == self.dims:  # it has no components
            found = found[[name for name in ("mean", "var") if name in found]]
            return found.expand_dims(value=1, axis=-1)
        return found

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """Plot the belief and return the axes; see `factorgraph.plots.plot_belief`."""
        from factorgraph.plots import plot_belief

        return plot_belief(self, ax, **options)

    def _lacks(self, part: str) -> AttributeError:
        return AttributeError(f"This belief has no .{part}. See what it has with .to_dataset().")

    def _unlabelled(self) -> Self:
        """Return a copy without the labelled arrays that this one has kept."""
        clone = copy.copy(self)
        clone.__dict__ = {k: v for k, v in vars(self).items() if k not in ("mean", "cov", "probs")}
        return clone

    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{', improper' * self.improper}\n{self.to_dataset()}"

    def _label(self, array: np.ndarray, name: str, *own: Axis) -> "xr.DataArray":
        return labelled(array, self.dims, self.axes, (*self.states, *own), name)


def pointwise(whole: Belief, position: Mapping[str, int]) -> Belief:
    """Return a copy of a belief at one position along some of its dimensions."""
    found = whole._unlabelled()
    found.dims = tuple(dim for dim in whole.dims if dim not in position)
    for name, array in whole._arrays().items():
        index = [
            position[dim] % n if dim in position else slice(None)
            for dim, n in zip(whole.dims, array.shape, strict=False)
        ]
        setattr(found, name, np.array(array[tuple(index)]))
    return found


class DiscreteBelief(Belief):
    """Probabilities of the states of one or more discrete variables."""

    def __init__(
        self, dims: Sequence[str], axes: Axes, states: Sequence[Axis], probs: np.ndarray
    ) -> None:
        super().__init__(dims, axes, states)
        self._probs = probs

    @property
    def values(self) -> np.ndarray:
        """The probabilities, as a plain array."""
        return self._probs

    @functools.cached_property
    def probs(self) -> "xr.DataArray":
        """The probabilities: (batch, the variable's dimensions, one axis for each variable)."""
        return self._label(self._probs, "probs")

    def to_dataset(self) -> "xr.Dataset":
        """Return the probabilities as a Dataset."""
        return dataset({"probs": self.probs})

    def to_saved(self) -> dict[str, Any]:
        """Return the constructor's arguments, for `factorgraph.save`."""
        return {"dims": self.dims, "axes": self.axes, "states": self.states, "probs": self._probs}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        """Return the belief that `to_saved` describes."""
        return cls(**saved)

    def _lacks(self, part: str) -> AttributeError:
        names = ", ".join(repr(axis.name) for axis in self.states)
        return AttributeError(f"{names} is discrete, so its belief has no .{part}: read .probs.")


class GaussianBelief(Belief):
    """The mean and covariance of one or more real variables.

    Where the belief is a mixture these are its overall moments. With `states` they are the moments
    given each state, and `probs` weighs them. `free` is nonzero along directions that are flat.
    """

    def __init__(
        self,
        dims: Sequence[str],
        axes: Axes,
        components: Axis,
        mean: np.ndarray,
        cov: np.ndarray,
        *,
        free: np.ndarray | None = None,
        states: Sequence[Axis] = (),
        probs: np.ndarray | None = None,
    ) -> None:
        super().__init__(dims, axes, states)
        self.components = components
        self._mean, self._cov, self._free, self._probs = mean, cov, free, probs
        #: Added to the error for an improper belief, to name the others that are flat with it.
        self.companions = ""

    @property
    def values(self) -> np.ndarray:
        """The mean, as a plain array."""
        self._require_proper()
        return self._mean

    @functools.cached_property
    def mean(self) -> "xr.DataArray":
        """The mean: (batch, the variable's dimensions, components)."""
        return self._label(self.values, "mean", self.components)

    @functools.cached_property
    def cov(self) -> "xr.DataArray":
        """The covariance: (batch, the variable's dimensions, components, components_)."""
        self._require_proper()
        return self._matrices(self._cov)

    @property
    def var(self) -> "xr.DataArray":
        """The variance of each component; infinite where the belief is flat."""
        return self._label(self._variances, "var", self.components)

    @property
    def std(self) -> "xr.DataArray":
        """The standard deviation of each component; infinite where the belief is flat."""
        return self._label(np.sqrt(self._variances), "std", self.components)

    @property
    def proper(self) -> "xr.DataArray":
        """Which components are pinned down."""
        return self._label(~self._flat, "proper", self.components)

    @property
    def mean_where_proper(self) -> "xr.DataArray":
        """The mean, with NaN for the components that are flat, as in a filter's first steps."""
        return self._label(np.where(self._flat, np.nan, self._mean), "mean", self.components)

    @property
    def probs(self) -> "xr.DataArray":
        """The probability of each of the states that the moments are given for."""
        if self._probs is None:
            raise self._lacks("probs")
        return self._label(self._probs, "probs")

    def to_dataset(self) -> "xr.Dataset":
        """Return the mean, the covariance and any weights; NaN for the components that are flat."""
        if self.improper:
            cov = np.where(self._flat[..., None] | self._flat[..., None, :], np.nan, self._cov)
            found = {"mean": self.mean_where_proper, "cov": self._matrices(cov)}
        else:
            found = {"mean": self.mean, "cov": self.cov}
        return dataset(found if self._probs is None else {**found, "probs": self.probs})

    def to_saved(self) -> dict[str, Any]:
        """Return the constructor's arguments, for `factorgraph.save`."""
        labels = {name: getattr(self, name) for name in ("dims", "axes", "components", "states")}
        return labels | {
            name: getattr(self, f"_{name}") for name in ("mean", "cov", "free", "probs")
        }

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        """Return the belief that `to_saved` describes."""
        return cls(**saved)

    @property
    def improper(self) -> bool:
        """Whether the belief is flat anywhere."""
        return self._free is not None and bool(self._flat.any())

    def marginals(self) -> "xr.Dataset":
        """Return `mean`, `var` and any `probs`; a flat component has mean zero."""
        found = self.mean_where_proper.fillna(0.0).to_dataset().assign(var=self.var)
        return found.assign(probs=self.probs) if self.states else found

    def overflows(self, along: str) -> bool:
        """Tell whether the covariance is not finite at the end of `along`, where growth peaks."""
        last = (slice(None),) * self.dims.index(along) + (-1,) if along in self.dims else ()
        return not np.maximum.reduce(self._cov[last], None) < np.inf

    def _lacks(self, part: str) -> AttributeError:
        name = self.components.name
        return AttributeError(
            f"{name!r} is real, so its belief has no .{part}: read .mean and .cov."
        )

    def _matrices(self, cov: np.ndarray) -> "xr.DataArray":
        return self._label(cov, "cov", self.components, self.components.twin)

    @property
    def _variances(self) -> np.ndarray:
        return np.where(self._flat, np.inf, np.maximum(np.diagonal(self._cov, 0, -2, -1), 0.0))

    @property
    def _flat(self) -> np.ndarray:
        if self._free is None:
            return np.zeros(len(self.components.labels), bool)
        return np.diagonal(self._free, 0, -2, -1) > 0

    def _require_proper(self) -> None:
        if self._free is None or not self.improper:
            return
        *place, component = np.argwhere(self._flat)[0]
        direction = self._free[(*place, component)] / self._free[(*place, component, component)]
        along = zip(self.components.labels, direction, strict=True)
        name = self.components.name
        terms = " ".join(f"{x:+.3g} {name}[{k!r}]" for k, x in along if x)
        where = ", ".join(self.axes.label(dim, i) for dim, i in zip(self.dims, place, strict=False))
        raise ImproperError(
            f"{name!r} has no mean or covariance{' at ' + where if where else ''}: nothing pins it "
            f"down along the free direction {terms}{self.companions}. Give it a prior or more "
            "data, or read .mean_where_proper and .var."
        )
