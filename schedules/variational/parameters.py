"""The random parameters of a graph: their priors, the factors that read them, and their labels."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from factorgraph.coefficients import Values, matched, numbers
from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.errors import DataError, GraphError, MissingRuleError
from factorgraph.expressions import Coefficient
from factorgraph.factor import Factor
from factorgraph.indexes.axes import Axes
from factorgraph.indexes.matching import Along
from factorgraph.labels import dataset
from factorgraph.messages.conjugate import Conjugate
from factorgraph.messages.conjugate_regression import RegressionBelief
from factorgraph.messages.conjugate_responses import ByResponse
from factorgraph.messages.discrete import align
from factorgraph.results.beliefs import Axis, Belief, labelled
from factorgraph.variables import Ref, Variable

if TYPE_CHECKING:
    import xarray as xr


class RandomParameter:
    """One random variable. Its beliefs lead with one axis over all the members of its plates.

    That of a regression whose response is in `Problem.partial` is held `by_response`.
    """

    def __init__(self, variable: Variable, problem: Problem) -> None:
        self.partial = problem.partial
        self.variable, self.name = variable, variable.name
        self.plates = {dim: problem.axes.sizes[dim] for dim in variable.over}
        self.members = math.prod(self.plates.values())
        mentions = [
            factor
            for factor in problem.template.factors
            if any(ref.variable is variable for ref in factor.refs)
        ]
        priors = [factor for factor in mentions if factor.has.prior]
        self.readers = [factor for factor in mentions if factor not in priors]
        if len(priors) != 1:
            raise GraphError(
                f"The random parameter {self.name!r} has {len(priors)} priors. Give it one, such "
                "as Dirichlet, Gamma or MatrixNormalWishart."
            )
        self.node = priors[0]
        for factor in self.readers:
            if not factor.has.outcome:
                raise MissingRuleError(
                    f"{factor} has no rule for the random parameter {self.name!r}. Define outcome "
                    f"on {type(factor).__name__}, or use Categorical or Regression."
                )
        shapes = {factor.parameter_shape for factor in self.readers}
        if len(shapes) != 1:
            raise GraphError(
                f"The factors that read {self.name!r} need the shapes {sorted(shapes)}. A random "
                "parameter takes its shape from them, so give it at least one, and all alike."
            )
        self.shape: tuple[int, ...] = shapes.pop()
        self.by_response = self.shape[0] > 1 and any(
            not self.partial.isdisjoint(responses(factor)) for factor in self.readers
        )
        self._regressors = (*problem.template.implied.get(self.name, ()), Along(), Along())[1]
        #: The prior under the first problem's numbers: the form of every belief.
        self.example = self.prior(problem)

    @property
    def correlated(self) -> bool:
        """Whether it holds a full noise precision, which a partial reading is not conjugate to."""
        return (
            isinstance(self.example, RegressionBelief | ByResponse) and self.example.noise == "full"
        )

    def prior(self, problem: Problem) -> Conjugate:
        """Return the prior of every member, under a problem's numbers."""
        ports, plates = {}, tuple(self.plates)
        for name, which in self.node.ports.items():
            if isinstance(which, Coefficient):
                spread = align(problem.number(which), which.values.dims, plates)
                spread = np.broadcast_to(spread, (*self.plates.values(), *which.shape))
                ports[name] = spread.reshape(self.members, *which.shape)
        with np.errstate(all="ignore"):
            prior: Any = self.node.rules.prior(self.shape, **ports)
        return ByResponse.of(prior) if self.by_response else prior

    def index(self, factor: Factor, port: str) -> Coefficient:
        """Return which member a factor reads, as an array over its selectors and plates."""
        ref: Ref = factor.ports[port]
        others = {dim for each in factor.refs if each is not ref for dim in each.free}
        if loose := [dim for dim in ref.free if dim not in others]:
            raise GraphError(
                f"In {factor}: {self.name!r} has a member for each {loose[0]!r}, but nothing says "
                f"which is meant. Write fg.select({self.name}, selector)."
            )
        places: list[tuple[np.ndarray, tuple[Any, ...]]] = []
        for dim, size in self.plates.items():
            at = ref.picks.get(dim)
            if at is None:
                places.append((np.arange(size), (dim,)))
            elif isinstance(at, Ref):
                places.append((np.arange(at.variable.size), (at,)))
            else:
                places.append((np.asarray(at), (factor.index_dim(at),) if np.ndim(at) else ()))
        spanned = list(dict.fromkeys(axis for _, axes in places for axis in axes))
        dims = tuple(axis for axis in spanned if isinstance(axis, str))
        selectors = tuple(axis for axis in spanned if isinstance(axis, Ref))
        members = np.arange(self.members, dtype=float).reshape(tuple(self.plates.values()))
        chosen = np.array(members[tuple(align(at, axes, dims + selectors) for at, axes in places)])
        which = Coefficient(chosen, selectors)
        which.values = Values(chosen, dims)
        return which

    def belief(self, values: Conjugate, batch: Sequence[str], axes: Axes) -> "ParameterBelief":
        """Label a belief whose arrays lead with the batch and then the members."""
        lead = (*axes.shape(batch), *self.plates.values())
        values = tree.apply(lambda x: x.reshape(lead + x.shape[len(batch) + 1 :]), values)
        return ParameterBelief((*batch, *self.plates), axes, self.name, values, self._roles)

    def label(self, message: Conjugate) -> "xr.Dataset":
        """Label a belief about every member."""
        axes = Axes()
        axes.sizes = dict(self.plates)
        return self.belief(message, (), axes).to_dataset()

    @functools.cached_property
    def _roles(self) -> dict[str, Axis]:
        reader = self.readers[0]
        child, name = reader.defines, "response"
        labels: Sequence[Any] = range(self.shape[0])
        if child is not None:
            name, labels = child.variable.name, child.variable.labels
        own = Axis(name, labels)
        regressor = Axis("regressor", self._regressors.known[0] if self._regressors.known else ())
        return {
            **{"state": own, "response": own, "response_": own.twin},
            **{"regressor": regressor, "regressor_": regressor.twin},
        }


def responses(factor: Factor) -> list[str]:
    """Return the variables in the response of a regression; none for any other factor."""
    ports = [factor.ports[name] for name in ("out", "offset") if "offset" in factor.ports]
    return [x.variable.name for port in ports for x in port.atoms() if isinstance(x, Ref)]


def parameters_of(problem: Problem) -> dict[str, RandomParameter]:
    """Return a problem's random parameters, by name."""
    template = problem.template
    return {name: RandomParameter(template.variables[name], problem) for name in template.random}


class ParameterBelief(Belief):
    """The belief about a random parameter. Its parts are DataArrays over the parameter's plates.

    Attributes
    ----------
    mean
        The expected probabilities, regression weights (response, regressor) or precision matrix.
        A lone constant regressor has no axis, so a Gaussian's mean is a vector.
    concentration
        Of a Dirichlet.
    noise_cov
        The inverse of the expected noise precision.
    precision, dof, scatter
        The hyperparameters, as the priors take them. A Gamma's shape and rate halve the last two.
        After partial readings, each response has a `precision` and a `dof` of its own.
    family
        The plain `Conjugate` message.
    """

    def __init__(
        self,
        dims: Sequence[str],
        axes: Axes,
        name: str,
        family: Conjugate,
        roles: Mapping[str, Axis],
    ) -> None:
        super().__init__(dims, axes, ())
        self.name, self.family, self._roles = name, family, roles

    @property
    def values(self) -> np.ndarray:
        """The mean, as a plain array."""
        return self._parts()["mean"][1]

    def to_dataset(self) -> "xr.Dataset":
        """Return every part."""
        return dataset({name: getattr(self, name) for name in self._parts()})

    def part(self, dim: str, chosen: slice) -> Self:
        """Return the belief along a slice of one dimension."""
        family = self.family[(*[slice(None)] * self.dims.index(dim), chosen)]
        return type(self)(self.dims, self.axes.part(dim, chosen), self.name, family, self._roles)

    def predictive(self, regressors: Any = 1.0) -> "xr.Dataset":
        """Return the Student-t of the response to one vector of regressors, for every member.

        It has `dof`, `location` and `scale`, the squared scale matrix. Under a `Gamma` or
        `NormalGamma` prior with a rate for each component, each is a Student-t of its own.
        """
        if not isinstance(self.family, RegressionBelief | ByResponse):
            raise GraphError(f"{self.name!r} holds probabilities: its predictive is its .mean.")
        p = self.family.mean.shape[-1]
        role = Along("regressor", (self._roles["regressor"].labels,), True)
        given = matched(numbers(regressors, "The regressors"), [role], "The vector of regressors")
        z = given.array.reshape(-1) if p else np.zeros(0)
        if len(z) != p:
            raise DataError(f"{self.name!r} takes {p} regressors, not {regressors!r}.")
        own = self._roles["response"]
        axes: dict[str, Any] = {"location": (own,), "scale": (own, own.twin)}
        axes["dof"] = (own,) if isinstance(self.family, ByResponse) else ()
        found = self.family.predictive(z)._asdict()
        return dataset({k: labelled(found[k], self.dims, self.axes, axes[k]) for k in found})

    def to_saved(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        kept = {"dims": self.dims, "sizes": self.axes.sizes, "coords": self.axes.coords}
        return kept | {"name": self.name, "family": self.family, "roles": self._roles}

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> "ParameterBelief":
        """Return the belief that was saved."""
        axes = Axes()
        axes.sizes, axes.coords = dict(saved["sizes"]), dict(saved["coords"])
        return cls(saved["dims"], axes, saved["name"], saved["family"], saved["roles"])

    def __getattr__(self, name: str) -> "xr.DataArray":
        parts = self._parts() if "family" in vars(self) else {}
        if name not in parts:
            raise AttributeError(f"This belief has {', '.join(parts)}, but no {name!r}.")
        own, array = parts[name]
        return labelled(array, self.dims, self.axes, own, name)

    def _parts(self) -> dict[str, tuple[list[Axis], np.ndarray]]:
        found = {}
        for name, (roles, array) in self.family.summary().items():
            if tuple(self._roles["regressor"].labels) == ("constant",):
                kept = tuple(role for role in roles if not role.startswith("regressor"))
                roles, array = kept, array.reshape(array.shape[: len(self.dims) + len(kept)])
            found[name] = ([self._roles[role] for role in roles], np.array(array))
        return found
