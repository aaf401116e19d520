"""The result of a fit."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from factorgraph.errors import GraphError, UnknownNameError
from factorgraph.expressions import Coefficient, Parameter
from factorgraph.graph import Graph
from factorgraph.indexes.matching import Labelled, relabelled
from factorgraph.schedules.fitting.uncertainty import (
    ON_BOUND,
    UNIDENTIFIED,
    SavedUncertainty,
    Uncertainty,
)
from factorgraph.template import Template

if TYPE_CHECKING:
    import pandas as pd

NOTES = {0: "", ON_BOUND: "on a bound", UNIDENTIFIED: "not identified"}


class ByParameter(Mapping[str, Any]):
    """An array for each parameter, shaped and labelled as its initial value. Each is a copy."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)

    def __getitem__(self, key: str | Parameter) -> Any:
        name = key.name if isinstance(key, Parameter) else key
        if name not in self._values:
            raise UnknownNameError("parameter", name, self._values)
        return self._values[name].copy()

    def __contains__(self, key: object) -> bool:
        return (key.name if isinstance(key, Parameter) else key) in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)

    def to_saved(self) -> dict[str, Any]:
        """Return the constructor's arguments, for `factorgraph.save`."""
        return {"values": self._values}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        """Return the object that `to_saved` describes."""
        return cls(**saved)


class Fit(ByParameter):
    """The fitted parameters by name, each shaped and labelled as its initial value.

    It can be passed wherever ``parameters=`` is taken.

    Attributes
    ----------
    log_evidence
        The log probability of all the data at these values.
    converged
        False if the iterations ran out first, no step could be found, or an approximate climb
        stalled.
    exact
        False if the beliefs behind the steps, and so the evidence, were approximate.
    iterations
        How many steps the winning start took.
    history
        The log evidence before each of those steps, and at the end.
    starts
        The log evidence that each start reached, the graph's own first.
    held
        The variances that collapsed and are held at a floor, such as ``"R[0]"``.
    graph
        A copy of the graph whose parameters start at these values.
    stderr, cov, on_bound, unidentified
        From the observed information, which is worked out when one of them is first read.
    aic, bic, n_parameters, n_observations
        The information criteria, and the counts behind them.
    """

    def __init__(
        self,
        template: Template,
        values: Mapping[str, Any],
        log_evidence: float | Callable[[], float],
        *,
        converged: bool,
        exact: bool,
        earlier: Sequence[float] = (),
        starts: Sequence[float] = (),
        held: Sequence[str] = (),
        uncertainty: Uncertainty | Mapping[str, Any] | None = None,
    ) -> None:
        known = uncertainty if isinstance(uncertainty, Mapping) else {}
        self._uncertainty = (
            uncertainty if isinstance(uncertainty, Uncertainty) else SavedUncertainty(known)
        )
        super().__init__(values)
        self.template, self._log_evidence = template, log_evidence
        self.converged, self.exact, self.held = converged, exact, tuple(held)
        self._earlier, self._starts, self.iterations = tuple(earlier), tuple(starts), len(earlier)

    @property
    def log_evidence(self) -> float:
        """The log probability of the data. After a last, safe step it is found on first access."""
        if callable(self._log_evidence):
            self._log_evidence = self._log_evidence()
        return self._log_evidence

    @property
    def history(self) -> np.ndarray:
        """The log evidence before each step, and at the end."""
        return np.array([*self._earlier, self.log_evidence])

    @property
    def starts(self) -> np.ndarray:
        """The log evidence that each start reached."""
        return np.array(self._starts or [self.log_evidence])

    @property
    def graph(self) -> Graph:
        """A copy of the graph whose parameters start at the fitted values."""
        return with_parameters(self.template, self)

    @property
    def stderr(self) -> ByParameter:
        """The standard errors, shaped as the values: 0 if fixed, and NaN where there is none."""
        errors, start, found = self._errors(), 0, {}
        for name, value in self._values.items():
            own, start = errors[start : start + value.size], start + value.size
            found[name] = relabelled(own.reshape(value.shape), value)
        return ByParameter(found)

    @property
    def cov(self) -> "pd.DataFrame":
        """The covariance of the estimates, with a row and a column for each row of `summary`."""
        import pandas as pd

        information = self._uncertainty.information
        rows = np.flatnonzero(information.listed)
        names = self._names(rows)
        return pd.DataFrame(information.root[rows] @ information.root[rows].T, names, names)

    @property
    def on_bound(self) -> tuple[str, ...]:
        """The entries that lie on a bound, such as a variance of zero. They have no error."""
        return self._with_status(ON_BOUND)

    @property
    def unidentified(self) -> tuple[str, ...]:
        """The entries that can change at no loss of evidence. They have no error."""
        return self._with_status(UNIDENTIFIED)

    @property
    def n_parameters(self) -> int:
        """The free numbers: n (n + 1) / 2 in a covariance, and all but one of a row of shares."""
        return self._uncertainty.n_parameters

    @property
    def n_observations(self) -> int:
        """How many steps or cases have a reading."""
        return self._uncertainty.n_observations

    @property
    def aic(self) -> float:
        """Akaike's information criterion, ``2 n_parameters - 2 log_evidence``."""
        return 2 * self.n_parameters - 2 * self.log_evidence

    @property
    def bic(self) -> float:
        """Schwarz's criterion, ``n_parameters log(n_observations) - 2 log_evidence``."""
        return self.n_parameters * math.log(max(self.n_observations, 1)) - 2 * self.log_evidence

    def summary(self, level: float = 0.95) -> "pd.DataFrame":
        """Return a table with a row for each entry that was fitted.

        It has the ``estimate``, its ``stderr``, the ``z`` score and two-sided ``p`` value against
        zero, the ``lower`` and ``upper`` ends of the normal interval at a `level`, and a ``note``
        on each entry that has no error.
        """
        import pandas as pd

        if not isinstance(level, int | float) or not 0 < level < 1:
            raise GraphError(
                f"level= must lie between 0 and 1, as 0.95 does, and not be {level!r}."
            )
        information = self._uncertainty.information
        rows = np.flatnonzero(information.listed)
        estimate = np.concatenate([np.ravel(value) for value in self._values.values()])[rows]
        error, reach = self._errors()[rows], NormalDist().inv_cdf((1 + level) / 2)
        z = estimate / error
        columns = {
            "estimate": estimate,
            "stderr": error,
            "z": z,
            "p": [math.erfc(abs(each) / math.sqrt(2)) for each in z],
            "lower": estimate - reach * error,
            "upper": estimate + reach * error,
            "note": [NOTES[each] for each in information.status[rows]],
        }
        return pd.DataFrame(columns, pd.Index(self._names(rows), name="parameter"))

    def _errors(self) -> np.ndarray:
        return np.sqrt((self._uncertainty.information.root**2).sum(-1))

    def _with_status(self, status: int) -> tuple[str, ...]:
        found = self._uncertainty.information
        return tuple(self._names(np.flatnonzero(found.listed & (found.status == status))))

    def _names(self, entries: np.ndarray) -> list[str]:
        every = [each for name, value in self._values.items() for each in entry_names(name, value)]
        return [every[i] for i in entries]

    def to_saved(self) -> dict[str, Any]:
        """Return the constructor's arguments, for `factorgraph.save`."""
        found = {
            name: getattr(self, name)
            for name in ("template", "log_evidence", "converged", "exact", "held")
        }
        found["uncertainty"] = self._uncertainty.to_saved()
        return {**found, "values": self._values, "earlier": self._earlier, "starts": self._starts}

    def __getstate__(self) -> dict[str, Any]:
        uncertainty = SavedUncertainty(self._uncertainty.to_saved())
        return {**vars(self), "_log_evidence": self.log_evidence, "_uncertainty": uncertainty}

    def __repr__(self) -> str:
        outcome = "converged" if self.converged else "not converged"
        lines = [
            f"Fit of {', '.join(self)}: {outcome} after {self.iterations} iterations",
            f"{'' if self.exact else 'approximate '}log evidence {self.log_evidence:.6f}",
            *([f"collapsed, and held at a floor: {', '.join(self.held)}"] if self.held else []),
        ]
        return "\n  ".join(lines)

    def _repr_html_(self) -> str:
        from factorgraph.plots import notebook

        entries = (zip(entry_names(k, x), np.ravel(x), strict=True) for k, x in self.items())
        return notebook.fit(self, dict(pair for own in entries for pair in own))


def with_parameters(template: Template, values: Mapping[str, Any]) -> Graph:
    """Return a graph like `template`, whose parameters have other initial values."""
    numbers = template.overrides(values)
    fresh = {
        name: Parameter(name, values[name], x.bounds) for name, x in template.parameters.items()
    }

    def renewed(atom: Any) -> Any:
        if not isinstance(atom, Coefficient) or not atom.parameters:
            return atom
        clone = atom.with_parameters(fresh)
        clone.values = numbers[atom]
        return clone

    factors = tuple(factor.substituted(renewed).pinned(None) for factor in template.all_factors)
    return Graph.of(replace(template, all_factors=factors, parameters=fresh), live=True)


def entry_names(name: str, value: Any) -> list[str]:
    """Return how a user would index each entry of a parameter: by labels, where it has them."""
    own = Labelled.of(value)
    axes = [range(n) if x is None else x for n, x in zip(own.array.shape, own.labels, strict=True)]
    every = itertools.product(*axes)
    return [f"{name}[{', '.join(map(str, at))}]" if at else name for at in every]
