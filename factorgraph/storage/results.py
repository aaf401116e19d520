"""Results as they come back from a file: what was found, without the run that found it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.errors import (
    FactorGraphError,
    FileError,
    ImproperError,
    ScheduleError,
    UnknownNameError,
)
from factorgraph.results.beliefs import Belief
from factorgraph.results.explanation import Explanation
from factorgraph.results.posterior import Posterior
from factorgraph.variables import Ref, Variable

#: What is kept of a posterior besides its beliefs, where it has them.
FINDINGS = ("log_evidence", "log_evidence_by_step", "step_log_evidence", "free_energy", "time")


class SavedPosterior(Posterior):
    """A posterior from a file. It holds each variable's belief and the evidence.

    If it came straight from `infer`, then anything else, such as a joint belief or a forecast, is
    found by running the same schedule on the same data again.
    """

    def __init__(
        self,
        problem: Problem,
        schedule: Any,
        names: Sequence[str],
        beliefs: Mapping[str, Any],
        findings: Mapping[str, Any],
        exact: bool,
        converged: bool,
    ) -> None:
        super().__init__(problem, exact, converged)
        self.schedule, self._names = schedule, list(names)
        self.beliefs, self.findings = dict(beliefs), dict(findings)
        for name, belief in beliefs.items():
            if isinstance(belief, SavedBelief):
                belief.whole = functools.partial(self._again_about, name)

    @classmethod
    def of(cls, posterior: Posterior) -> Self:
        """Return all that is kept of a posterior."""
        if posterior.lazy:
            raise FileError("A chunked posterior is not computed yet. Use .to_dataset().to_zarr().")
        problem, schedule, names = posterior.problem, posterior.schedule, list(posterior)
        if schedule is None:
            problem = replace(problem, values={}, given={}, observed={})
        beliefs = {name: lasting(posterior[name]) for name in names if not problem.complete(name)}
        findings = {}
        for name in FINDINGS:
            lazy = isinstance(getattr(type(posterior), name, None), functools.cached_property)
            if lazy and schedule is not None and name not in vars(posterior):
                continue  # it may take another run, which can as well be made after loading
            with contextlib.suppress(AttributeError, FactorGraphError):
                findings[name] = getattr(posterior, name)
        return cls(
            problem, schedule, names, beliefs, findings, posterior.exact, posterior.converged
        )

    def to_saved(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        public = ("problem", "schedule", "beliefs", "findings", "exact", "converged")
        return {"names": self._names, **{name: getattr(self, name) for name in public}}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        """Return the posterior that `to_saved` describes."""
        return cls(**saved)

    @property
    def log_evidence(self) -> Any:
        """The log probability of the data: a float, or a DataArray over a batch."""
        if "log_evidence" not in self.findings and self.schedule is None:
            raise ImproperError("The posterior had no finite evidence when it was saved.")
        return self.__getattr__("log_evidence")

    def sample(self, n: int | None = None, seed: Any = None) -> Any:
        """Draw every unknown variable jointly, given all the data; see `factorgraph.sample`."""
        return self._again.sample(n, seed)

    def forecast(self, *arguments: Any, **options: Any) -> Posterior:
        """Return the beliefs about the next steps; see `Posterior.forecast`."""
        return self._again.forecast(*arguments, **options)

    def predict(self, *arguments: Any, **options: Any) -> Posterior:
        """Return the posterior for new data; see `Posterior.predict`."""
        return self._again.predict(*arguments, **options)

    def _read(self, variable: Variable) -> Belief:
        """Return the saved belief about an output with gaps, and otherwise the data."""
        return (
            self._belief([variable]) if variable.name in self.beliefs else super()._read(variable)
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("findings", ()):
            return self.findings[name]
        if name.startswith("_") or self.schedule is None:
            raise AttributeError(f"The saved posterior has no {name!r}.")
        return getattr(self._again, name)

    def _belief(self, refs: Sequence[Ref]) -> Any:
        name = ", ".join(map(str, refs))
        return self.beliefs[name] if name in self.beliefs else self._again.joint(*refs)

    def _again_about(self, name: str) -> Any:
        return self._again[name]

    @functools.cached_property
    def _again(self) -> Any:
        if self.schedule is None:
            raise ScheduleError(
                "The file holds only each variable's own belief, since this posterior did not come "
                "straight from fg.infer. Save the belief that you need beside it."
            )
        return self.schedule.infer(self.problem)


class SavedBelief(Belief):
    """A belief of any other family, as the arrays of its `to_dataset`."""

    def __init__(self, dims: Sequence[str], axes: Any, values: np.ndarray, parts: Any) -> None:
        super().__init__(dims, axes, ())
        self._values, self._parts = values, parts
        #: Finds the belief itself again, for anything that is not an array of it.
        self.whole: Callable[[], Any] | None = None

    @property
    def values(self) -> np.ndarray:
        """The mean, as a plain array."""
        return self._values

    def to_dataset(self) -> Any:
        """Return every part."""
        return self._parts.copy()

    def to_saved(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return {"dims": self.dims, "axes": self.axes, "values": self._values, "parts": self._parts}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        """Return the belief that `to_saved` describes."""
        return cls(**saved)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name in self._parts:
            return self._parts[name]
        if name.startswith("_") or self.whole is None:
            raise AttributeError(f"The saved belief has no {name!r}.")
        return getattr(self.whole(), name)


@dataclass(eq=False, repr=False)
class SavedExplanation(Explanation):
    """The most probable states, from a file."""

    states: dict[str, Any]
    log_weight: Any
    exact: bool
    converged: bool

    def __getitem__(self, key: Any) -> Any:
        name = key.variable.name if isinstance(key, Ref) else key
        if name not in self.states:
            raise UnknownNameError("variable", name, self.states)
        return self.states[name].copy()

    def __iter__(self) -> Iterator[str]:
        return iter(self.states)


def lasting(value: Any) -> Any:
    """Return a result in the form that is saved, and anything else as it is."""
    if hasattr(type(value), "from_saved"):
        return value
    if isinstance(value, Posterior):
        return SavedPosterior.of(value)
    if isinstance(value, Belief):
        return SavedBelief(value.dims, value.axes, value.values, value.to_dataset())
    if isinstance(value, Explanation):
        return SavedExplanation(dict(value), value.log_weight, value.exact, value.converged)
    return value


def saved_as(value: Any) -> type:
    """Return the class that an object comes back as: for a belief, the one that can rebuild it."""
    if isinstance(value, Belief):
        return next(cls for cls in type(value).__mro__ if "from_saved" in vars(cls))
    return type(value)


def shown(value: Any) -> dict[Any, Any]:
    """Return the labelled arrays of a result, for any reader of netCDF to see."""
    import xarray as xr

    if isinstance(value, SavedPosterior):
        return value._arrays(value.beliefs)
    if isinstance(value, xr.DataArray):
        return {value.name or "values": value}
    return dict(value.data_vars) if isinstance(value, xr.Dataset) else {}
