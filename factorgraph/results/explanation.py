"""One value for every variable: the most probable explanation of the data."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.indexes.axes import Axes
from factorgraph.results.beliefs import Axis, labelled
from factorgraph.variables import GAP, Variable

if TYPE_CHECKING:
    import xarray as xr


def labelled_values(
    variable: Variable, values: np.ndarray, batch: Sequence[str], axes: Axes
) -> "xr.DataArray":
    """Label a variable's components, or turn its state codes into names."""
    dims = (*batch, *variable.over)
    if variable.kind != "discrete":
        return labelled(values, dims, axes, [Axis(variable.name, variable.labels)], variable.name)
    if variable.named:
        same = len({type(label) for label in variable.labels}) == 1 and np.isscalar(
            variable.labels[0]
        )
        names = np.array(variable.labels) if same else np.fromiter(variable.labels, object)
        values = names[values, ...]
    return labelled(values, dims, axes, name=variable.name)


class Explanation(Mapping[str, "xr.DataArray"]):
    """The most probable states by variable name, and the real variables' means given them.

    Attributes
    ----------
    log_weight
        The log of the product of the factors at those states, with the reals integrated out.
    exact, converged
        As for a `Posterior`.
    """

    def __init__(
        self,
        problem: Problem,
        codes: Mapping[str, np.ndarray],
        log_weight: np.ndarray,
        exact: bool,
        infer: Callable[[Problem], Any],
        converged: bool = True,
    ) -> None:
        self.problem, self.exact, self.converged = problem, exact, converged
        self._codes, self._infer = codes, infer
        batch = problem.batch
        self.log_weight = (
            labelled(log_weight, batch, problem.axes, name="log_weight")
            if batch
            else float(log_weight)
        )

    def __getitem__(self, key: Any) -> "xr.DataArray":
        problem = self.problem
        variable = problem.template.variable(key)
        name = variable.name
        if name in self._codes:
            return labelled_values(variable, self._codes[name].copy(), problem.batch, problem.axes)
        if problem.complete(name):
            return labelled_values(
                variable, problem.values[name].copy(), problem.observed[name].batch, problem.axes
            )
        return self._given[name].mean

    def __iter__(self) -> Iterator[str]:
        variables, values = self.problem.template.variables, self.problem.values
        shown = values.keys() - {GAP}
        return (name for name, v in variables.items() if v.kind != "input" or name in shown)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        quality = "exact" if self.exact else "approximate"
        return f"Explanation ({quality}) of {', '.join(list(self)[:12])}"

    @functools.cached_property
    def _given(self) -> Any:
        problem = self.problem
        return self._infer(problem.with_values(self._codes, problem.batch))
