"""A graph as schedules read it: unchanging, analysed on demand, and keeping its bindings."""

import functools
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from factorgraph import memory
from factorgraph.coefficients import Values, matched, numbers
from factorgraph.engine.user_code.pinning import Pin
from factorgraph.errors import GraphError, ScheduleError, UnknownNameError
from factorgraph.expressions import Affine, Coefficient, Parameter
from factorgraph.factor import Factor, pin, written_out
from factorgraph.indexes.matching import Along, Labelled
from factorgraph.variables import GAP, TIME, Ref, Variable

Bound = TypeVar("Bound")
#: How many bound schedules a graph keeps.
KEPT_BINDINGS = 64
#: The `step` by which each row of the data is one step, whatever its label.
ROW = "row"


@dataclass(eq=False)
class Template:
    """An unchanging view of a graph, which schedules bind to and results refer to.

    Attributes
    ----------
    step
        As for `Graph`.
    implied
        For variables whose states or components have no names: the labels that coefficients have
        given them. Whatever else has those labels is matched to them. For a random parameter: the
        roles of its axes.
    pin
        What holds the users' code in the factors as it was, unless an earlier template's does.
    """

    variables: Mapping[str, Variable]
    all_factors: tuple[Factor, ...]
    parameters: Mapping[str, Parameter]
    step: Any = None
    implied: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    _bound: OrderedDict[Hashable, Any] = field(default_factory=OrderedDict, init=False, repr=False)
    _lock: Any = field(default_factory=threading.RLock, init=False, repr=False)

    def __post_init__(self) -> None:
        self.all_factors, self.pin = pin(written_out(self._with_gaps()))

    def _with_gaps(self) -> Sequence[Factor]:
        """Declare the input of the gaps between times if it is read, and return the factors."""
        refs = (ref for factor in self.all_factors if factor.continuous for ref in factor.refs)
        read = {ref.variable for ref in refs if ref.variable.name == GAP}
        if not read:
            return self.all_factors
        self.variables = {**self.variables, GAP: (own := self.variables.get(GAP) or read.pop())}
        others = read - {own}  # as when a graph from a file gains another SDE
        return [
            f.substituted(lambda x: own if x in others else x) if others & {*f.refs} else f
            for f in self.all_factors
        ]

    @functools.cached_property
    def period(self) -> Any:
        """The step, if it is a span of time; otherwise None."""
        return None if self.step == ROW or TIME not in self.dims else self.step

    @functools.cached_property
    def continuous(self) -> list[Factor]:
        """The factors whose dynamics are in continuous time."""
        return [factor for factor in self.all_factors if factor.continuous]

    @functools.cached_property
    def clocked(self) -> bool:
        """Whether some of those take their steps from the time labels."""
        return GAP in self.variables

    @functools.cached_property
    def held(self) -> frozenset[str]:
        """In continuous time: the inputs that keep their value until they are given another."""
        spans = (port for f in self.continuous for name, port in f.ports.items() if name == "dt")
        timers = {x.variable for port in spans for x in port.atoms() if isinstance(x, Ref)}
        inputs = (v for v in self.variables.values() if v.kind == "input" and TIME in v.over)
        return frozenset(v.name for v in inputs if self.continuous and v not in timers)

    @functools.cached_property
    def dynamics(self) -> list[Factor]:
        """The factors that tie one step to another."""
        every = (factor for factor in self.all_factors if not factor.planning_only)
        return [factor for factor in every if any(ref.delay for ref in factor.refs)]

    @functools.cached_property
    def picked(self) -> dict[str, Along]:
        """For each plate whose members a discrete variable picks, the order of its states."""
        fixed = {dim for _, c in self.labelled if c.by_position for dim in c.values.coords}
        return {
            dim: self.along(at.variable.name)._replace(strict=False)
            for refs in self.refs.values()
            for ref in refs
            for dim, at in ref.picks.items()
            if isinstance(at, Ref) and dim not in fixed
        }

    @functools.cached_property
    def indices(self) -> list[tuple[str, str, Any]]:
        """The index arrays that have labels along a plate: whose, which plate, and the labels."""
        return [
            (f"The index in {factor}", dim, labels)
            for factor in self.factors
            if factor.entries
            for ref in factor.refs
            for at in ref.picks.values()
            for labels in getattr(at, "indexes", {}).values()
            for dim in [factor.index_dim(at)]
            if dim in self.dims and dim != TIME and any(dim in each.free for each in factor.refs)
        ]

    @functools.cached_property
    def factors(self) -> tuple[Factor, ...]:
        """The factors that inference reads: all but the costs."""
        return tuple(factor for factor in self.all_factors if not factor.planning_only)

    @functools.cached_property
    @memory.uncollected()
    def atoms(self) -> list[list[Any]]:
        """For each of `factors`, its coefficients and references."""
        return [factor.atoms() for factor in self.factors]

    @functools.cached_property
    def refs(self) -> dict[str, list[Ref]]:
        """For each variable, its mentions in `factors`."""
        found: dict[str, list[Ref]] = {name: [] for name in self.variables}
        for atom in itertools.chain.from_iterable(self.atoms):
            if isinstance(atom, Ref):
                found[atom.variable.name].append(atom)
        return found

    @functools.cached_property
    def skippable(self) -> frozenset[str]:
        """The real variables that are mentioned just once, by a factor that `skips_gaps`.

        Their port must show their gaps as they are, so it has no matrix and no other real variable.
        Outputs that are `split` among factors count too.
        """
        reals = []
        for factor in (factor for factor in self.factors if factor.skips_gaps):
            for port in (port for port in factor.ports.values() if isinstance(port, Affine)):
                terms = [
                    (source.variable.name, operations)
                    for operations, source in port.terms
                    if isinstance(source, Ref) and source.variable.kind == "real"
                ]
                if len(terms) == 1 and not any("@" in each.kind for each in terms[0][1]):
                    reals.append(terms[0][0])
        return frozenset(name for name in reals if len(self.refs[name]) == 1) | self.split

    @functools.cached_property
    def outputs(self) -> dict[str, list[Factor]]:
        """The reals that only factors with a `reweighted` rule mention, as all or part of a child.

        Those skip their gaps, and have rules to predict and draw them.
        """
        found: dict[str, list[Factor]] = {}
        for factor in (factor for factor in self.factors if factor.has.reweighted):
            ref = factor.part[0] if factor.part else None
            if ref is not None and ref.variable.kind == "real" and _one_to_one(factor, ref):
                found.setdefault(ref.variable.name, []).append(factor)
        return {name: each for name, each in found.items() if len(each) == len(self.refs[name])}

    @functools.cached_property
    def split(self) -> frozenset[str]:
        """The `outputs` that no one factor defines whole. Without data they are all gaps."""
        return frozenset(
            name
            for name, (first, *others) in self.outputs.items()
            if others or first.defines is not self.variables[name]
        )

    @functools.cached_property
    def counting(self) -> list[Factor]:
        """The factors whose readings are counts."""
        return [factor for factor in self.factors if factor.counts]

    @functools.cached_property
    def read_together(self) -> list[tuple[Factor, Variable, Variable]]:
        """Pairs of one factor's `skippable` variables, of which the second may be a reading."""
        found = []
        for factor in (factor for factor in self.factors if factor.skips_gaps):
            own = [ref.variable for ref in factor.refs if ref.variable.name in self.skippable]
            child = factor.defines and factor.defines.variable
            found += [(factor, a, b) for a, b in itertools.permutations(own, 2) if a is not child]
        return found

    @functools.cached_property
    def curved(self) -> frozenset[str]:
        """The real variables read by a factor that is not linear and has `tilted`."""
        factors = (f for f in self.factors if not f.linear and f.has.tilted)
        variables = (ref.variable for factor in factors for ref in factor.refs)
        return frozenset(variable.name for variable in variables if variable.kind == "real")

    @functools.cached_property
    def nonlinear(self) -> frozenset[str]:
        """The real variables read by any factor that is not linear."""
        if not any(variable.kind == "real" for variable in self.variables.values()):
            return frozenset()
        variables = (ref.variable for f in self.factors if not f.linear for ref in f.refs)
        return frozenset(variable.name for variable in variables if variable.kind == "real")

    @functools.cached_property
    def varying(self) -> list[Factor]:
        """The factors with an array that is computed from inputs."""
        return [factor for factor in self.factors if factor.varying]

    @functools.cached_property
    def constrained(self) -> bool:
        """Whether some factor is a hard inequality."""
        return any(factor.positive for factor in self.factors)

    @functools.cached_property
    def dims(self) -> tuple[str, ...]:
        """Time and the plates."""
        return tuple(dict.fromkeys(dim for v in self.variables.values() for dim in v.over))

    @functools.cached_property
    def random(self) -> tuple[str, ...]:
        """The names of the random parameters."""
        return tuple(name for name, v in self.variables.items() if v.kind == "random")

    def require_fixed_parameters(self, user: object) -> None:
        """Raise if there are random parameters, which `user` has no rules for."""
        if self.random:
            raise ScheduleError(
                f"{user} has no rules for the random parameter {self.random[0]!r}. Find beliefs "
                "with fg.infer and schedules.Variational(), or with schedules.Online() in a "
                "stream; or put a fg.Parameter in its place."
            )

    @functools.cached_property
    def periods(self) -> dict[str, np.ndarray]:
        """For each variable that has angles, the period of each component, or zero."""
        circular = [f for f in self.factors if f.periods is not None and f.periods.any()]
        return {f.defines.variable.name: f.periods for f in circular}  # type: ignore[union-attr]

    @property
    def timed_arrays(self) -> bool:
        """Whether some coefficient has an axis of time."""
        return any(TIME in which.values.dims for _, which in self.labelled)

    @functools.cached_property
    def labelled(self) -> list[tuple[Factor, Coefficient]]:
        """The coefficients that have named axes."""
        return [
            (factor, atom)
            for factor, atoms in zip(self.factors, self.atoms, strict=True)
            for atom in atoms
            if isinstance(atom, Coefficient) and atom.values.dims
        ]

    @functools.cached_property
    def reach(self) -> dict[str, tuple[int, Ref]]:
        """For each indexed dimension: the least size that allows, and by which reference."""
        found: dict[str, tuple[int, Ref]] = {}
        for ref in (x for refs in self.refs.values() for x in refs if x.variable.over):
            for dim, least in ref.reach.items():
                if least > found.get(dim, (0,))[0]:
                    found[dim] = (least, ref)
        return found

    @property
    def parts(self) -> tuple[Any, ...]:
        """The constructor's arguments."""
        return self.variables, self.all_factors, self.parameters, self.step, self.implied

    def along(self, name: str) -> Along:
        """Return the role of an axis of a variable's states or components."""
        return self.variables[name].along(self.implied.get(name, ()))

    def variable(self, key: str | Ref) -> Variable:
        """Return a variable, given its name or any reference to it."""
        name = key.variable.name if isinstance(key, Ref) else key
        if not isinstance(name, str) or name not in self.variables:
            raise UnknownNameError("variable", name, self.variables)
        return self.variables[name]

    def overrides(self, parameters: Mapping[str, Any] | None) -> dict[Coefficient, Values]:
        """Return the checked numbers of every coefficient that `parameters` changes."""
        if not parameters:
            return {}
        if not isinstance(parameters, Mapping):
            raise GraphError(f"parameters= maps names to values, and cannot be {parameters!r}.")
        for name in parameters:
            if name not in self.parameters:
                raise UnknownNameError("parameter", name, self.parameters)
        return {
            which: factor.overridden(which, parameters)
            for factor, which in self._parametric
            if any(parameter.name in parameters for parameter in which.parameters)
        }

    def laid_out(self, name: str, value: Any, what: str) -> np.ndarray:
        """Return numbers for the entries of a parameter, in an array that broadcasts against it."""
        found, parameter = numbers(value, what), self.parameters[name]
        if found.bare:
            return found.array
        own = Labelled.of(parameter.value)
        roles: Sequence[Along] = own.roles
        if own.bare:
            user = next(which for _, which in self._parametric if parameter in which.parameters)
            roles = user.roles[len(user.roles) - own.array.ndim :]
        return matched(found, roles, what).array

    def bound(self, key: Hashable, bind: Callable[[], Bound]) -> Bound:
        """Return what `bind` makes of this template, keeping it for the next call with `key`."""
        found = self._bound.get(key, self)
        if found is not self and len(self._bound) < KEPT_BINDINGS // 2:  # none is about to go
            return found
        with self._lock:
            found = self._bound.pop(key, self)
            if found is self:
                with memory.uncollected():
                    found = bind()
            self._bound[key] = found
            if len(self._bound) > KEPT_BINDINGS:
                self._bound.popitem(last=False)
            return found

    def pinned(self, function: Callable[..., Any]) -> Pin:
        """Return a pin on a schedule's function: the same one until what that reads has changed."""
        latest: list[Pin] = self.bound((Pin, function), list)
        if not latest or latest[0].outdated():
            latest[:] = [Pin([function])]
        return latest[0]

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Template, self.parts

    @functools.cached_property
    def _parametric(self) -> list[tuple[Factor, Coefficient]]:
        return [(f, c) for f in self.all_factors for c in f.coefficients if c.parameters]


def _one_to_one(factor: Factor, ref: Ref) -> bool:
    """Tell whether each occurrence of a factor has a member or a step of a variable to itself."""
    return not (ref.picks or ref.delay) and set(factor.dims) == set(ref.free)
