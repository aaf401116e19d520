"""Arrays that are computed from others, and the tapes that their numbers come from."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from factorgraph.coefficients import matched, numbers
from factorgraph.engine import tree
from factorgraph.errors import GraphError
from factorgraph.expressions.base import Expression
from factorgraph.expressions.operations import Placed, aligned, is_named, rule_for
from factorgraph.expressions.stationarity import invertible, mirrored
from factorgraph.expressions.tape import Current, Tape, unchanged
from factorgraph.indexes.matching import Along, Labelled, MismatchError

#: The most operations that may be nested in one formula.
DEEPEST = 100
_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "power": "**"}


class Formula:
    """``function(*arguments, **options)``, where some arguments are or hold expressions.

    Attributes
    ----------
    operands
        Those expressions: coefficients, and perhaps inputs.
    selectors
        The discrete variables that pick any of them. The formula has a leading axis for each.
    functions
        The user's own functions, in this formula or in any that it is made of.
    """

    def __init__(self, function: Any, arguments: Sequence[Any], options: Any = None) -> None:
        self.function, self.arguments, self.options = function, tuple(arguments), options or {}
        self.operands: list[Any] = [
            leaf for leaf in tree.leaves(self.arguments) if isinstance(leaf, Expression)
        ]
        self.selectors: list[Any] = []
        for ref in self._gathered("selectors"):
            self.selectors += [] if any(map(ref.same, self.selectors)) else [ref]
        self.parameters, self.names = self._gathered("parameters"), set(self._gathered("names"))
        ours = isinstance(function, np.ufunc) or hasattr(function, "pull") or is_named(function)
        found = [*self._gathered("functions"), *([] if ours else [function])]
        self.functions = tuple({id(each): each for each in found}.values())
        inner = (part for each in self.operands for part in getattr(each, "parts", ()))
        self.depth: int = 1 + max([0, *(x.depth for x in inner if isinstance(x, Formula))])
        if self.depth > DEEPEST:
            raise GraphError(
                f"{self} is over {DEEPEST} operations deep. Put the loop that makes it into a "
                "function, and pass that to fg.computed."
            )
        self._written: dict[tuple[str, ...], tuple[ParameterTape, Labelled]] = {}

    def mapped(self, change: Callable[[Any], Any]) -> "Formula":
        """Return the formula with each operand passed through `change`."""
        arguments = tree.apply(
            lambda leaf: change(leaf) if isinstance(leaf, Expression) else leaf, self.arguments
        )
        return Formula(self.function, arguments, self.options)

    def value(
        self, named: Collection[str], values: Mapping[str, np.ndarray], current: Current | None
    ) -> Labelled:
        """Return the numbers, given other arrays for some parameters, laid out as their own are."""
        key = tuple(dim for dim in named if dim in self.names)
        if key not in self._written:
            tape = ParameterTape(self.parameters, current or unchanged)
            self._written[key] = tape, tape.writer.formula(self, key)
            tape.current = unchanged
        tape, places = self._written[key]
        stale = values or self.functions
        vector = Tape.forward(tape, tape.vector(values), current) if stale else tape.values
        found = np.asarray(vector[places.array])
        if not _finite(found):
            raise GraphError(f"{self} is not finite{tape.described(vector)}.")
        return Labelled(found, places.names, places.labels)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_written": {}}

    def __repr__(self) -> str:
        return self.text(3)

    def text(self, depth: int) -> str:
        """Return the formula as a user would write it, down to some depth."""
        name = getattr(self.function, "__name__", "function")
        parts = [each.text(depth - 1) for each in self.operands[:4]] if depth else ["..."]
        parts += ["..."] * (len(self.operands) > 4 and depth > 0)
        if name in _SYMBOLS and len(parts) == 2:
            return ("{}" if depth == 3 else "({})").format(f" {_SYMBOLS[name]} ".join(parts))
        if self.function is operator.getitem:
            return f"{parts[0]}[...]"
        return f"{name}({', '.join(parts)})"

    def _gathered(self, name: str) -> tuple[Any, ...]:
        every = {id(x): x for each in self.operands for x in getattr(each, name, ())}
        return tuple(every.values())


class FormulaWriter:
    """Writes formulas on a tape, each only once.

    `parameters` has the places of those by name, and `given` those of other operands by identity.
    """

    def __init__(
        self, tape: Tape, parameters: Mapping[str, Labelled], given: Mapping[int, Labelled]
    ) -> None:
        self.tape, self._parameters, self._given = tape, parameters, given
        self._done: dict[Any, Labelled] = {}

    def part(self, part: Any, named: Collection[str]) -> Labelled:
        """Return the places of a formula, a parameter or an array."""
        if isinstance(part, Formula):
            return self.formula(part, named)
        if isinstance(part, Expression):
            return self._parameters[part.name]  # type: ignore[attr-defined]
        found = Labelled.of(part) if type(part) is np.ndarray else numbers(part, "An array")
        return Labelled(self.tape.constant(found.array), found.names, found.labels)

    def formula(self, formula: Formula, named: Collection[str]) -> Labelled:
        """Return the places of a formula, as (its `named` axes, its selectors, the rest)."""
        key = formula, tuple(dim for dim in named if dim in formula.names)
        if key not in self._done:
            operands = [self._operand(each, key[1]) for each in formula.operands]
            try:
                lead, labels, arrays = aligned(operands, key[1])
                found = rule_for(formula.function)(self.tape, formula, arrays, len(lead))
            except GraphError:
                raise
            except (ValueError, IndexError, TypeError) as error:
                subject = "its entries " * isinstance(error, MismatchError)
                raise GraphError(f"{formula} cannot be worked out: {subject}{error}") from None
            if lead:
                names = tuple(dim if isinstance(dim, str) else None for dim in lead)
                found = Labelled(found.array, names + found.names, labels + found.labels)
            self._done[key] = found
        return self._done[key]

    def _operand(self, which: Any, named: Sequence[str]) -> Placed:
        if id(which) in self._given:
            return Placed(self._given[id(which)])
        parts = [self.part(part, named) for part in which.parts]
        plain = len(parts) == 1 and parts[0].bare and not which.has_choices
        if plain and parts[0].array.ndim >= len(which.selectors):
            return Placed(parts[0], which.selectors)
        if which.roles:  # it is in a graph, where its labels have been matched
            values = which.like(which.joined(parts)).read(named)
            rest = (None,) * len(values.shape)
            labels = (*map(values.coords.get, values.dims), *rest)
            found = Labelled(values.array.astype(int), values.dims + rest, labels)
            return Placed(found, (*values.dims, *which.selectors))
        found = Labelled.of(parts) if which.has_choices else parts[0]
        selectors = which.selectors
        if found.array.ndim < len(selectors):
            raise GraphError(f"{which} needs one leading axis for each selector.")
        if found.bare:
            return Placed(found, selectors)
        dims = [dim for dim in named if dim in found.names]
        front = [found.names.index(dim) for dim in dims]
        found = found.transposed([*front, *(i for i in range(found.array.ndim) if i not in front)])
        roles = [*map(Along, dims), *(x.variable.along()._replace(name=str(x)) for x in selectors)]
        roles += [Along()] * (found.array.ndim - len(roles))
        return Placed(matched(found, roles, str(which)), (*dims, *selectors))


class ParameterTape(Tape):
    """A tape whose free numbers are the entries of some parameters, end to end.

    Attributes
    ----------
    places
        Where each parameter lies, by name.
    coefficients
        For a template's tape, where the `values` of each coefficient with parameters lie.
    """

    def __init__(self, parameters: Iterable[Any], current: Current = unchanged) -> None:
        own = {each.name: Labelled.of(each.value) for each in parameters}
        super().__init__(np.concatenate([[], *(x.array.ravel() for x in own.values())]), current)
        self.places, start = dict[str, np.ndarray](), 0
        for name, each in own.items():
            self.places[name] = np.arange(start, start + each.array.size).reshape(each.array.shape)
            start += each.array.size
        labelled = {k: Labelled(self.places[k], x.names, x.labels) for k, x in own.items()}
        self.writer = FormulaWriter(self, labelled, {})
        self.coefficients: dict[Any, np.ndarray] = {}
        self._computed = np.zeros(0, int)

    @classmethod
    def of(cls, template: Any) -> "ParameterTape":
        """Return the tape of all a template's parameters, and of each coefficient made of them."""
        factors = template.all_factors
        owners = {id(f): factor for factor in factors for f in factor.functions}
        tape = cls(
            template.parameters.values(),
            lambda f: owners[id(f)].called(f) if id(f) in owners else f,
        )
        for which in (x for factor in factors for x in factor.coefficients if x.parameters):
            parts = [tape.writer.part(part, which.values.dims) for part in which.parts]
            if len(parts) == 1 and parts[0].bare and not which.has_choices:
                at = parts[0].array
            else:
                at = which.like(which.joined(parts)).read(which.values.dims).array.astype(int)
            tape.coefficients[which] = at
        every = np.concatenate([tape._computed, *(at.ravel() for at in tape.coefficients.values())])
        tape._computed = every[every > tape.free]
        return tape

    @property
    def indirect(self) -> np.ndarray:
        """Which of the free numbers some step reads."""
        found = np.zeros(self.size, bool)
        for at in (at for step in self.steps for at in step.arguments):
            found[at] = True
        return found[: self.free]

    def vector(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the free numbers, given other arrays for some parameters."""
        free = self.values[: self.free].copy()
        for name, value in values.items():
            free[self.places[name]] = value
        return free

    def forward(self, free: np.ndarray, current: Current | None = None) -> np.ndarray:
        """Return the whole vector, or raise `GraphError` if some coefficient is undefined."""
        vector = super().forward(free, current)
        if self.steps and not _finite(vector.take(self._computed, -1)):
            raise GraphError(f"A computed coefficient is not finite{self.described(vector)}.")
        return vector

    def mirrored(self, free: np.ndarray) -> np.ndarray:
        """Return free numbers with each moving average made invertible; the same array if all are.

        The likelihood is alike on both sides of that border. A search that is reflected there
        keeps its progress along it, where one that backs off would stall.
        """
        for step in self.steps:
            at = step.arguments[0]
            if step.function is invertible and at.ndim == 1 and at.max() < self.free:
                try:
                    invertible(free[at])
                except GraphError:
                    free = free.copy()
                    free[at] = mirrored(free[at]) if _finite(free[at]) else free[at]
        return free

    def described(self, vector: np.ndarray) -> str:
        """Return the values of the small parameters, to end a sentence with."""
        small = [(name, at) for name, at in self.places.items() if at.size <= 4][:6]
        return " at " * bool(small) + ", ".join(f"{name} = {vector[..., at]}" for name, at in small)


def _finite(array: np.ndarray) -> bool:
    return np.count_nonzero(np.isfinite(array)) == array.size
