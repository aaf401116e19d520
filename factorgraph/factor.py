"""The base of every node: its named ports, its checks, and its place in a graph."""

import copy
import functools
import inspect
import re
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np

from factorgraph.axis_roles import Roles
from factorgraph.coefficients import Values
from factorgraph.engine.packages import is_toolkits
from factorgraph.engine.user_code.auditing import Function, defined
from factorgraph.engine.user_code.pinning import Pin, Session
from factorgraph.errors import GraphError, MissingRuleError
from factorgraph.expressions import Affine, Coefficient, Varying
from factorgraph.indexes.matching import Along
from factorgraph.missing_rules import missing_rule
from factorgraph.rules import TRACED, Capabilities, Flags, Required, Rules
from factorgraph.variables import TIME, UNNAMED, Ref, is_random

#: The axis along which a factor with plain index arrays in ``.at`` is repeated.
ENTRY = "entry"
#: What a factor holds about its place in a graph, as opposed to the options that its rules read.
PLACEMENT = frozenset(
    {"ports", "dims", "entries", "has", "functions", "_entry_dim", "_pin", "_pin_index"}
)
#: The toolkit's own factors define their rules on the class, so one record serves all of a kind.
_built_in_capabilities: Callable[[type], Capabilities] = functools.cache(Capabilities.of)


class Factor(Flags):
    """A node of a graph. A subclass names its ports, and defines some rules and flags.

    A port holds a discrete `Ref`, an `Affine`, a `Coefficient` or a `Varying`. A rule is a method
    such as ``log_density``, ``forward``, ``tilted`` or ``draw``, which takes the ports by name, as
    arrays with leading axes. A flag is an attribute such as ``child`` or ``linear``.
    `factorgraph.rules` gives the signature of every rule and the meaning of every flag.

    Attributes
    ----------
    has
        The record of which rules it has, as in ``factor.has.forward``.
    dims
        Once in a graph: time and the plates along which the factor is repeated.
    """

    #: Once in a graph: the dimension that plain index arrays run along.
    _entry_dim = ""
    #: Once in a graph: the user's functions that its coefficients are computed by.
    functions: tuple[Callable[..., Any], ...] = ()
    #: In a `Template`: what holds the user's code still, and this factor's place among its roots.
    _pin: Pin | None = None
    _pin_index = 0

    def __init_subclass__(cls) -> None:
        if not is_toolkits(cls):
            cls.runs_users_code = True
            for name in TRACED:
                rule = inspect.getattr_static(cls, name, None)
                if isinstance(rule, types.FunctionType | staticmethod) and not is_toolkits(rule):
                    setattr(cls, name, _as_users_rule(name, rule))

    def __init__(self, **ports: Ref | Affine | Coefficient) -> None:
        self.ports: dict[str, Any] = dict(ports)
        self.dims: tuple[str, ...] = ()
        #: Once in a graph: the length of the index arrays along each dimension that they span.
        self.entries: dict[str, int] = {}

    def check(self) -> None:
        """Raise `GraphError` if the ports' shapes do not fit each other. Called on `Graph.add`."""

    def refuse_input_child(self) -> None:
        """Raise `GraphError` if the factor would be the distribution of an input."""
        if (out := self.defines) is not None and out.variable.kind == "input":
            raise GraphError(
                f"{out} is an input, so it has no distribution. Declare it with g.real."
            )

    def clean(self, port: str, values: np.ndarray) -> np.ndarray:
        """Check the numbers of a coefficient port, and return them in the form that rules take."""
        return values

    def written_out(self, factors: Sequence["Factor"]) -> list["Factor"]:
        """Return the factors that stand for this one in the template of a graph of `factors`."""
        return [self]

    def parameter_axes(self, along: Callable[[str], Along]) -> tuple[Along, ...]:
        """Return the roles of the axes of a random parameter that it reads, given its ports'."""
        return ()

    @functools.cached_property
    def has(self) -> Capabilities:
        """Which rules the factor has. `Graph.add` records it."""
        return self._capabilities()

    @property
    def rules(self) -> Rules:
        """The factor as the signatures of its rules. Call only those that it `has`."""
        return cast(Rules, self)

    def rule(self, *names: Required, needed: str) -> tuple[Required, Callable[..., Any]]:
        """Return the first of the named rules that the factor has, with its name, or raise."""
        for name in names:
            if getattr(self.has, name):
                return name, getattr(self, name)
        raise self.lacks(*names, needed=needed)

    def predictor(self, given: bool) -> tuple[Required, Callable[..., Any]]:
        """Return the `rule` that predicts the child, which is `given` if it has a reading."""
        if given and self.has.forward_given:
            return "forward_given", self.rules.forward_given
        return self.rule("forward", needed="to predict its child")

    def lacks(self, *names: str, needed: str) -> MissingRuleError:
        """Return the error for having none of the named rules, with near matches and a stub."""
        return missing_rule(self, list(self.ports), self.has, names, needed)

    @property
    def is_resolved(self) -> bool:
        """Whether this is a graph's checked copy of a factor."""
        return bool(self._entry_dim)

    @property
    def as_added(self) -> Self:
        """The factor in `Graph.factors` that this one in a template stands for."""
        return self if self._pin is None else self._pin.originals[self._pin_index]

    def as_called(self) -> Self:
        """Return the factor whose code is to run: as it was when this one's template was made."""
        return self if self._pin is None else self._pin.roots()[self._pin_index]

    def pinned(self, pin: Pin | None, root: int = 0) -> Self:
        """Return a copy whose code is that of one of a pin's roots; with None, its own."""
        clone = copy.copy(self)
        clone._pin, clone._pin_index = pin, root
        return clone

    def called(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return one of its `functions` as it was when this factor's template was made."""
        for i, each in enumerate(self.as_added.functions):
            if each is function:
                return self.as_called().functions[i]
        return function

    def recomputed(self) -> Self:
        """Return the factor with the numbers that its `functions` give now."""
        if not self.functions:
            return self

        def renewed(atom: Any) -> Any:
            if not (isinstance(atom, Coefficient) and atom.functions):
                return atom
            clone = copy.copy(atom)
            clone.values = self.overridden(atom, {})
            return clone

        return self.substituted(renewed)

    def is_users(self, name: str) -> bool:
        """Tell whether an attribute is the user's code, or is there for that to read."""
        return name == "function" or not (is_toolkits(type(self)) or name in PLACEMENT)

    def atoms(self) -> list[Any]:
        """Return every coefficient and reference, those that select or pick included."""
        found: list[Any] = []
        for port in self.ports.values():
            found += port.atoms()
        for atom in found:
            for each in atom.selectors if isinstance(atom, Coefficient) else atom.picks.values():
                if isinstance(each, Ref):
                    found.append(each)
        return found

    @property
    def refs(self) -> list[Ref]:
        """Every mention of a variable."""
        return [atom for atom in self.atoms() if isinstance(atom, Ref)]

    @property
    def coefficients(self) -> list[Coefficient]:
        """Every array and parameter."""
        return [atom for atom in self.atoms() if isinstance(atom, Coefficient)]

    @property
    def varying(self) -> list[Varying]:
        """Every array that is computed from inputs. Their operands are among the `atoms`."""
        return [
            each
            for port in self.ports.values()
            for each in (port.operands() if isinstance(port, Affine) else [port])
            if isinstance(each, Varying)
        ]

    @property
    def defines(self) -> Ref | None:
        """The variable that the factor is the distribution of, if its child is a plain one."""
        port = self.ports[self.child] if self.child else None
        if isinstance(port, Affine):
            (operations, source), *others = port.terms
            port = None if operations or others else source
        return port if isinstance(port, Ref) else None

    @property
    def part(self) -> tuple[Ref, np.ndarray] | None:
        """The real variable that the child is all or part of, and which of its components."""
        port = self.ports[self.child] if self.child else None
        return components_of(port)

    @property
    def scheduling(self) -> list[Ref]:
        """The reals that, where they are known, may set the slopes or the noise of `forward`."""
        parents = [p for name, p in self.ports.items() if name != self.child]
        sources = [*(port for port in parents if isinstance(port, Affine)), *self.varying]
        atoms = (atom for each in sources for atom in each.atoms())
        return [atom for atom in atoms if isinstance(atom, Ref)]

    def index_dim(self, index: Any) -> str:
        """Return the dimension that an index array of one of the factor's references spans."""
        (dim,) = getattr(index, "dims", (UNNAMED,))
        return self._entry_dim if dim == UNNAMED else dim

    def substituted(self, change: Callable[[Any], Any]) -> Self:
        """Return a copy with each port's coefficients and references passed through `change`."""
        clone = copy.copy(self)
        clone.ports = {name: port.substituted(change) for name, port in self.ports.items()}
        return clone

    def resolved(self, implied: dict[str, tuple[Any, ...]] | None = None) -> Self:
        """Return the checked copy that a graph keeps, which owns its arrays.

        `implied` is as in `Template`, and gains whatever this factor says.
        """
        clone, implied = copy.copy(self), {} if implied is None else implied
        try:
            clone._span(self.refs)
            named = dict.fromkeys((TIME, *clone.dims))
            clone = clone.substituted(
                lambda atom: atom.resolved(named) if isinstance(atom, Coefficient) else atom
            )
            coefficients, random = clone.coefficients, [*filter(is_random, clone.ports.values())]
            varying = clone.varying
            for computed in varying:
                computed.write()
            if functions := {id(f): f for x in (*coefficients, *varying) for f in x.functions}:
                clone.functions = tuple(functions.values())
            if random or varying or any(type(x.source) is not np.ndarray for x in coefficients):
                roles = Roles(clone.ports, clone.port_axes, clone.refs, implied)
                roles.match()
            clone.check()
            clone.has = clone._capabilities()
            if random and (axes := clone.parameter_axes(roles.along)):
                implied.setdefault(random[0].variable.name, axes)
            for each in coefficients:
                clone._check_axes(each)
                each.values = clone.cleaned(each, each.values)
        except GraphError as error:
            raise GraphError(f"In {self}: {error}") from None
        return clone

    def cleaned(self, which: Coefficient, values: Values) -> Values:
        """Return the numbers of one coefficient, checked by `clean` where it is a whole port."""
        for name, port in self.ports.items():
            if port is which:
                return replace(values, array=self.clean(name, values.array))
        return values

    def overridden(self, which: Coefficient, parameters: Mapping[str, Any]) -> Values:
        """Return the checked numbers of a coefficient, with other values for some parameters."""
        try:
            values, own = which.read(which.values.dims, parameters, self.called), which.values
            if (
                values.inner
                and own.dims
                and values.dims == own.dims[:-1]
                and values.shape[1:] == own.shape
            ):
                values = values.along(own.dims[-1])
                values = replace(values, coords={**own.coords, **values.coords})
            if values.dims != own.dims or values.shape != own.shape:
                if values.array.shape != own.array.shape:
                    raise GraphError(
                        f"{which} has shape {own.array.shape}, so it cannot take a value of shape "
                        f"{values.array.shape}."
                    )
                values = replace(own, array=values.array)
            return self.cleaned(which, values)
        except GraphError as error:
            raise GraphError(f"In {self}: {error}") from None

    def spread_over_entries(self, which: Coefficient, rank: int) -> None:
        """Read one axis beyond a fixed `rank` as the axis of the factor's plain index arrays."""
        if isinstance(which, Varying):
            return
        values, dim = which.values, self._entry_dim
        extra = len(which.shape) == rank + 1 and dim not in values.dims
        if extra and self.entries.get(dim) == values.shape[0]:
            which.values = values.along(dim)

    def _capabilities(self) -> Capabilities:
        return Capabilities.of(self) if self.runs_users_code else _built_in_capabilities(type(self))

    def _span(self, refs: list[Ref]) -> None:
        if not refs:
            raise GraphError("it mentions no variable.")
        free = list(dict.fromkeys(dim for ref in refs for dim in ref.free))
        start = max(ref.delay for ref in refs)
        if TIME in free and (ahead := [ref for ref in refs if (ref.step or 0) > start]):
            raise GraphError(
                f"it applies at every step, but {ahead[0]} lies ahead of the first of them. Pin "
                "its other variables too, or use a variable without over='time' for that value."
            )
        picks = [(ref, at) for ref in refs for at in ref.picks.values()]
        indexed = [(ref, at) for ref, at in picks if not isinstance(at, int | Ref)]
        # Plain index arrays run along the one plate that the indexed variables lack, if any.
        lacking = [dim for dim in free if all(dim not in ref.free for ref, _ in indexed)]
        plates = [dim for dim in lacking if dim != TIME] or lacking
        self._entry_dim = plates[0] if len(plates) == 1 else ENTRY
        self.entries = {}
        for ref, index in indexed:
            if self.entries.setdefault(self.index_dim(index), len(index)) != len(index):
                raise GraphError(f"the indices of {ref} differ in length from the others.")
        self.dims = tuple(dict.fromkeys([*free, *self.entries]))

    def _check_axes(self, which: Coefficient) -> None:
        values, wanted = which.values, tuple(ref.variable.size for ref in which.selectors)
        if values.shape[: len(wanted)] != wanted:
            raise GraphError(
                f"{which} has shape {values.shape}, but its selectors have {wanted} states. "
                "Give it one leading axis for each selector, with an entry for each state."
            )
        if TIME in values.dims and all(TIME not in ref.variable.over for ref in self.refs):
            raise GraphError(f"{which} has a 'time' axis, but no variable here is over time.")
        for dim, n in zip(values.dims, values.array.shape, strict=False):
            if self.entries.get(dim, n) != n:
                raise GraphError(f"{which} has {n} entries along {dim!r}, not {self.entries[dim]}.")

    def __repr__(self) -> str:
        given = [atom for atom in self.atoms() if isinstance(atom, Ref)]
        names = list(dict.fromkeys(map(str, given)))
        names[6:] = ["..."] * (len(names) > 6)
        if self.defines is not None and len(names) > 1:
            own = str(self.defines)
            return f"{type(self).__name__}({own} | {', '.join(n for n in names if n != own)})"
        return f"{type(self).__name__}({', '.join(names)})"


def components_of(port: Any) -> tuple[Ref, np.ndarray] | None:
    """Return a real variable and some of its components, if a port is no more than those."""
    if not isinstance(port, Affine):
        return None
    (operations, source), *others = port.terms
    if others or not isinstance(source, Ref) or any(x.kind != "[]" for x in operations):
        return None
    components = np.arange(source.variable.size)
    for operation in operations:
        components = components[list(operation.by)]
    return source, components


def random_port(factor: Factor) -> str | None:
    """Return the name of the port through which a factor mentions a random parameter."""
    return next((name for name, port in factor.ports.items() if is_random(port)), None)


def written_out(factors: Sequence[Factor]) -> list[Factor]:
    """Return a graph's factors, with those that stand for others replaced by them."""
    found = []
    for factor in factors:
        try:
            found += [x if x is factor else x.resolved() for x in factor.written_out(factors)]
        except GraphError as error:
            cause = re.sub(r"^In \w+\(.*?\): ", "", str(error))
            raise GraphError(f"In {factor}: {cause}") from None
    return found


def pin(factors: Sequence[Factor]) -> tuple[tuple[Factor, ...], Pin | None]:
    """Return factors whose users' code is held as it is now, and the pin if there is any such."""
    loose = [f for f in factors if (f.runs_users_code or f.functions) and f._pin is None]
    if not loose:
        return tuple(factors), None
    ports = {name for of in set(map(type, loose)) for name in dir(of) if name.startswith("to_")}
    held = Pin(loose, {"function", "functions", "_written", *TRACED, *ports} - {"to_saved"})
    with Session.current():
        copies = {id(f): f.pinned(held, root).recomputed() for root, f in enumerate(loose)}
    return tuple(copies.get(id(factor), factor) for factor in factors), held


def _as_users_rule(name: str, rule: Any) -> Callable[..., Any]:
    """Return a subclass's rule as a method that a template's factors call as a `Function`."""

    @functools.wraps(rule)
    def method(self: Factor, *args: Any, **ports: Any) -> Any:
        if self._pin is None:
            return rule.__get__(self)(*args, **ports)

        def plain(*args: Any, **ports: Any) -> Any:
            return getattr(self.as_called(), name)(*args, **ports)

        return Function(plain, f"rule {name}", self)(args, ports, defined)

    return method
