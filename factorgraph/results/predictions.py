"""What a posterior over time says about each step before its readings, and how that turned out."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from factorgraph.data.problem import Problem
from factorgraph.errors import DataError, GraphError, ScheduleError
from factorgraph.results.beliefs import Belief
from factorgraph.variables import TIME, Ref, Variable

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


class Predicting:
    """The part of a `Posterior` that checks a model against its data, one step at a time."""

    problem: Problem
    #: What finds `predictions`, given the problem and a variable. `factorgraph.infer` sets it.
    predictor: Callable[[Problem, Variable], Belief] | None = None
    require_unedited: Callable[..., None]
    _beliefs: dict[str, Belief]
    _certain: Callable[..., Belief]

    def predictions(self, variable: str | Ref) -> Belief:
        """Return the belief about a variable at each step, given the readings before that step.

        It comes from a filter: the schedule's own on a chain, and otherwise the default one. Where
        the start is flat so are the first predictions; read `mean_where_proper` and `var`.
        """
        own = self.problem.template.variable(variable)
        if not isinstance(variable, str | Variable) or TIME not in own.over or own.kind == "input":
            raise GraphError(f"Predictions are of a whole variable over time, not of {variable}.")
        if (key := f"prediction of {own.name}") not in self._beliefs:
            self.require_unedited("A prediction")
            if random := self.problem.template.random:
                raise ScheduleError(
                    f"The belief about {random[0]!r} rests on all the data, so there are no "
                    "predictions from only the earlier ones. Stream the graph, and call predict()."
                )
            if self.predictor is None:
                raise ScheduleError("Predictions run a filter again. Ask what fg.infer returns.")
            self._beliefs[key] = self.predictor(self.problem, own)
        return self._beliefs[key]

    def residuals(self, variable: str | Ref) -> "xr.DataArray":
        """Return the errors of `predictions` in standard deviations: (batch, time, variable).

        Each component is predicted given the earlier ones too, so under a true model all entries
        are uncorrelated. A discrete reading has Pearson's residual for each state. An entry is NaN
        where there is no reading, or where its prediction is flat or certain.
        """
        from factorgraph.results.residuals import standardised

        own = self.problem.template.variable(variable)
        if own.name not in self.problem.values:
            raise DataError(f"{own.name!r} has no data, so it has no residuals.")
        periods = self.problem.template.periods.get(own.name)
        return standardised(self.predictions(variable), self._certain(own), periods)

    def residual_tests(
        self, variable: str | Ref, lags: int | None = None, fitted: int = 0
    ) -> "pd.DataFrame":
        """Test whether the `residuals` are what the model says, with a row for each series.

        Parameters
        ----------
        variable
            A variable with data.
        lags
            How many autocorrelations to test. By default it grows slowly with the series.
        fitted
            How many of those a fit has used up, such as p + q for an ARMA model.

        Returns
        -------
        pandas.DataFrame
            The ``count``, ``mean`` and ``mean square``, and four p-values, of which a small one
            speaks against the model: ``p unbiased`` for a mean of zero, ``p consistent`` for a mean
            square of one (two-sided chi-squared), ``p white`` for no autocorrelation (Ljung-Box)
            and ``p normal`` for the shape (Jarque-Bera).
        """
        from factorgraph.results.residuals import tests

        return tests(self.residuals(variable), lags, fitted)

    def plot_residuals(self, variable: str | Ref, ax: Any = None, lags: int | None = None) -> Any:
        """Plot the `residuals`, their autocorrelation and their quantiles, on three axes."""
        from factorgraph.plots import plot_residuals

        return plot_residuals(self.residuals(variable), ax, lags)
