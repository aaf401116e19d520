"""The result of inference, whatever the schedule."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.errors import GraphError, ImproperError, ScheduleError, abridged
from factorgraph.factor import Factor
from factorgraph.indexes.axes import Axes
from factorgraph.labels import side_by_side
from factorgraph.results.beliefs import (
    Axis,
    Belief,
    DiscreteBelief,
    GaussianBelief,
    labelled,
    pointwise,
)
from factorgraph.results.predictions import Predicting
from factorgraph.variables import GAP, Ref, Variable

if TYPE_CHECKING:
    import xarray as xr

#: One number for each problem: a float, or a DataArray over a batch.
PerProblem: TypeAlias = "float | xr.DataArray"


class Posterior(Predicting, ABC):
    """Beliefs about every variable, by name: ``post["x"].mean``, ``post["s"].probs``.

    Every schedule's result has this type. Reading a part that its schedule does not find raises an
    `AttributeError` that says which schedules do.

    Attributes
    ----------
    exact
        False if the schedule approximated anything.
    converged
        False if an iterative schedule stopped before its tolerance was met.
    problem
        The graph, data and parameters that the beliefs are about.
    schedule
        The schedule that `infer` ran on that problem; None for beliefs from anywhere else.
    edits
        Where messages were replaced or the schedule was edited: ``edits(binding, problem)`` makes
        another run with the same edits, and returns its workspace. Otherwise None.
    iterations, residual, skipped, restricted
        How a run of `Loopy` or `ExpectationPropagation` ended.
    effective
        Under `Particles`, the effective number of particles at each step.
    """

    iterations: int
    residual: float
    skipped: int
    restricted: bool
    effective: PerProblem
    schedule: Any = None
    edits: Any = None
    #: What works out `gradient`, where `factorgraph.infer` has supplied it.
    differentiate: Any = None
    #: Whether its arrays are still to be computed, by Dask.
    lazy = False

    def __init__(self, problem: Problem, exact: bool, converged: bool = True) -> None:
        self.problem = problem
        self.exact = exact
        self.converged = converged
        self._beliefs: dict[str, Belief] = {}

    @property
    @abstractmethod
    def log_evidence(self) -> PerProblem:
        """The log probability of the data: a float, or a DataArray over a batch."""

    @functools.cached_property
    def gradient(self) -> Mapping[str, Any]:
        """The gradient of `log_evidence` by each parameter, summed over any batch.

        Each is shaped and labelled as the parameter is. It takes one more pass over the data.
        Under approximate beliefs it is that of the expected log density, with the beliefs held.
        """
        if self.differentiate is None:
            raise ScheduleError(
                "A gradient takes another pass over the data. Read it from what fg.infer returns "
                "for data in memory."
            )
        return self.differentiate(self)

    @property
    def log_evidence_by_step(self) -> "xr.DataArray":
        """The log probability of each step's data given the earlier ones, (batch, time)."""
        raise self._lacks("log_evidence_by_step", "Filter, ForwardBackward, Exact or Particles")

    @property
    def collapse(self) -> "xr.Dataset":
        """What each step's collapse of a mixture gave up, under `Filter` or `ForwardBackward`."""
        raise self._lacks("collapse", "Filter or ForwardBackward")

    @property
    def free_energy(self) -> "xr.DataArray":
        """The free energy after each sweep, under `Variational`."""
        raise self._lacks("free_energy", "Variational")

    @abstractmethod
    def _belief(self, refs: Sequence[Ref]) -> Belief:
        """Return the joint belief about some references; real moments are given the discrete."""

    def __getitem__(self, key: str | Ref) -> Belief:
        if isinstance(key, Ref) and key is not key.variable:
            return self.joint(key)
        variable = self.problem.template.variable(key)
        if (name := variable.name) not in self._beliefs:
            known = self.problem.settled(name)
            self._beliefs[name] = self._read(variable) if known else self._belief([variable])
        return self._beliefs[name]

    def __iter__(self) -> Iterator[str]:
        problem = self.problem
        for name, variable in problem.template.variables.items():
            skipped = problem.settled(name) and not problem.complete(name)  # no belief in its gaps
            skipped &= name not in problem.template.outputs
            if (variable.kind != "input" or name in problem.values) and not skipped and name != GAP:
                yield name

    def __contains__(self, name: object) -> bool:
        return name in set(self)

    def joint(self, *variables: str | Ref) -> Belief:
        """Return the joint belief about several variables, such as ``joint(x, x.prev)``.

        Discrete variables each get an axis of `probs`. Real ones lie end to end along the axis
        ``joint``, with moments for each discrete state. With a lag, time starts at that lag.
        """
        refs = [self._ref(key) for key in variables]
        if not refs or len(set(map(str, refs))) < len(refs):
            raise GraphError(f"A joint belief needs distinct variables, not {refs}.")
        for ref in refs:
            for dim, least in ref.reach.items():
                if least > (size := self.problem.axes.sizes.get(dim, least)):
                    raise GraphError(f"There is no {ref}: {dim!r} has only {size} entries.")
        return self._belief(refs)

    def within(self, asked: Mapping[Factor, Sequence[Ref]]) -> dict[Factor, Belief]:
        """Return the joint belief about some of each factor's references, wherever it occurs.

        A factor is left out if its references pick members in a way that has no joint belief here.
        """
        return {
            factor: self.joint(*refs)
            for factor, refs in asked.items()
            if all(isinstance(at, int) for ref in refs for at in ref.picks.values())
        }

    def given(self, *modes: str | Ref) -> "ConditionalBeliefs":
        """Return the beliefs for each state of discrete variables: ``post.given(s)["x"].mean``."""
        refs = [self._ref(key) for key in modes]
        for ref in refs:
            if ref.variable.kind != "discrete":
                raise GraphError(f"given() takes discrete variables; for {ref}, use joint().")
        return ConditionalBeliefs(self, refs)

    def sample(self, n: int | None = None, seed: Any = None) -> "dict[str, xr.DataArray]":
        """Draw every unknown variable jointly, given all the data; see `factorgraph.sample`."""
        raise ScheduleError(
            "These beliefs hold no joint distribution to draw from. Use fg.sample on the graph and "
            "data, or a posterior from schedules.ForwardBackward() or schedules.Exact()."
        )

    def forecast(
        self, steps: Any, data: Any = None, parameters: Mapping[str, Any] | None = None
    ) -> "Posterior":
        """Return the beliefs about the next steps.

        Parameters
        ----------
        steps
            How far to look. Where an `SDE` follows the time labels, it may be a list of times.
        data
            The inputs for those steps, and anything else that is known about them.
        parameters
            Values for the whole series and the forecast, for parameters that vary with time.
        """
        from factorgraph.results.forecast import forecast

        return forecast(self, self._extended, steps, data, parameters)

    def predict(self, data: Any = None, *, sizes: Mapping[str, int] | None = None) -> "Posterior":
        """Return the posterior for new data, given the parameters that `Variational` learned."""
        raise self._lacks("predict", "Variational")

    def to_dataset(self) -> "xr.Dataset":
        """Return every belief in one Dataset, as ``x_mean``, ``x_cov``, ``s_probs`` and so on.

        The entries of components that are flat are NaN.
        """
        import xarray as xr

        found = self._arrays(self)
        return xr.Dataset(found, attrs={"exact": int(self.exact), "converged": int(self.converged)})

    def require_unedited(self, what: str) -> None:
        """Raise if there are `edits`, which the run that `what` takes could not repeat."""
        if self.edits is not None:
            raise ScheduleError(
                f"{what} takes another run, which cannot repeat the edits to this one. Make the "
                "change in the graph, or ask a run without edits."
            )

    def __repr__(self) -> str:
        quality = "exact" if self.exact else "approximate" if self.converged else "not converged"
        return f"Posterior ({quality}) over {abridged(list(self), 12)}"

    def _repr_html_(self) -> str:
        from factorgraph.plots import notebook

        return notebook.posterior(self)

    def _lacks(self, part: str, schedules: str) -> AttributeError:
        return AttributeError(f"These beliefs have no .{part}. Use fg.infer with {schedules}.")

    def _extended(self, longer: Problem) -> "Posterior":
        """Return the posterior of the same series with more steps, for a forecast."""
        self.require_unedited("A forecast")
        if self.schedule is None:
            raise ScheduleError(
                "A forecast runs the schedule again, and these beliefs have none. Forecast from "
                "what fg.infer returns for data in memory, or call predict() on a stream."
            )
        return self.schedule.infer(longer)

    def _conditional(self, modes: Sequence[Ref], ref: Ref) -> Belief:
        """Return the belief about a reference for each state of some modes."""
        belief = self.joint(*modes, ref)
        if isinstance(belief, GaussianBelief):
            return belief
        # Given a state that cannot occur, nothing is known.
        weights = belief.values + np.finfo(float).tiny * (belief.values.sum(-1, keepdims=True) == 0)
        return DiscreteBelief(
            belief.dims, belief.axes, belief.states, weights / weights.sum(-1, keepdims=True)
        )

    def _arrays(self, names: Iterable[str], *more: Any) -> "dict[str, xr.DataArray]":
        """Return the arrays of some beliefs, and `more` named ones, under names that differ."""
        axes, variables = self.problem.axes, self.problem.template.variables.values()
        own = {v.name: v.labels for v in variables if v.kind != "random"}
        own |= {dim: axes.coords.get(dim, range(size)) for dim, size in axes.sizes.items()}
        parts = ((f"{n}_{part}", x) for n in names for part, x in self[n].to_dataset().items())
        return side_by_side([*parts, *more], own)

    def _over_batch(self, values: np.ndarray, name: str) -> PerProblem:
        """Return one number a problem: a float, or a DataArray where there is a batch."""
        batch = self.problem.batch
        return labelled(values, batch, self.problem.axes, name=name) if batch else float(values)

    def _ref(self, key: str | Ref) -> Ref:
        variable = self.problem.template.variable(key)
        return key if isinstance(key, Ref) else variable

    def _read(self, variable: Variable) -> Belief:
        """Return the belief about a variable that the schedule took as known."""
        data = self._certain(variable)
        if isinstance(data, GaussianBelief) and variable.name in self.problem.template.outputs:
            from factorgraph.results.outputs import with_predicted_gaps

            return with_predicted_gaps(self, data, variable.name)
        return data

    def _certain(self, variable: Variable) -> Belief:
        problem = self.problem
        dims = (*problem.batch, *variable.over)
        spread = np.expand_dims(problem.values[variable.name], problem.lacking_axes(variable.name))
        values = np.broadcast_to(spread, problem.axes.shape(dims) + spread.shape[len(dims) :])
        axis = Axis(variable.name, variable.labels)
        if variable.kind == "discrete":
            probs = (values[..., None] == np.arange(variable.size)).astype(float)
            return DiscreteBelief(dims, problem.axes, [axis], probs)
        cov = np.zeros((1,) * len(dims) + (variable.size,) * 2)
        gaps = np.isnan(values)  # a factor that skips a gap predicts nothing for it
        free = gaps[..., None] * np.eye(variable.size) if gaps.any() else None
        return GaussianBelief(dims, problem.axes, axis, np.where(gaps, 0.0, values), cov, free=free)


class ConditionalBeliefs:
    """Beliefs by variable name, each with an axis for every mode that they are given."""

    def __init__(self, posterior: Posterior, modes: Sequence[Ref]) -> None:
        self._posterior, self._modes = posterior, modes

    def __getitem__(self, key: str | Ref) -> Belief:
        return self._posterior._conditional(self._modes, self._posterior._ref(key))


def infinite_evidence(flat: Sequence[str]) -> ImproperError:
    """Return the error for evidence that the flat beliefs about some variables make infinite."""
    return ImproperError(
        f"The evidence is infinite: nothing pins down {', '.join(flat[:12]) or 'a variable'} along "
        "some direction of its flat prior. Give it a prior or more data."
    )


def companions(flat: Sequence[str]) -> str:
    """Return `GaussianBelief.companions`, given the variables whose beliefs are flat."""
    return f" (the flat beliefs are {', '.join(map(repr, flat[:12]))})" if len(flat) > 1 else ""


class JointAxes(NamedTuple):
    """The axes of a joint belief: one for each discrete reference, and one for all the real."""

    states: list[Axis]
    components: Axis | None

    def belief(
        self,
        dims: Sequence[str],
        axes: Axes,
        probs: Any,
        mean: Any = None,
        cov: Any = None,
        free: np.ndarray | None = None,
    ) -> Belief:
        """Label arrays that start with `dims` and the states; None for those that it lacks."""
        states, components = self
        if components is None:
            return DiscreteBelief(dims, axes, states, probs)
        return GaussianBelief(
            dims, axes, components, mean, cov, free=free, states=states, probs=probs
        )


def at_members(belief: Belief, refs: Sequence[Ref]) -> Belief:
    """Return a belief that was found for whole plates, at the members that its references pick."""
    position = {}
    for ref in refs:
        for dim, at in ref.picks.items():
            if dim in belief.dims and not any(dim in other.free for other in refs):
                if not -(size := belief.axes.sizes[dim]) <= at < size:
                    raise GraphError(f"There is no {ref}: {dim!r} has {size} entries.")
                position[dim] = at
    return pointwise(belief, position) if position else belief


def joint_axes(refs: Sequence[Ref]) -> JointAxes:
    """Return the axes of the joint belief about some references."""
    if any(not isinstance(at, int) for ref in refs for at in ref.picks.values()):
        raise GraphError(f"A belief about {list(refs)} takes single members in .at(), not arrays.")
    states = [Axis(str(r), r.variable.labels) for r in refs if r.variable.kind == "discrete"]
    reals = [ref for ref in refs if ref.variable.kind != "discrete"]
    if len(reals) > 1:
        labels = tuple(f"{ref}[{k}]" for ref in reals for k in ref.variable.labels)
        return JointAxes(states, Axis("joint", labels))
    own = reals[0].variable if reals else None
    return JointAxes(states, None if own is None else Axis(own.name, own.labels))
