"""Known numbers in a graph: arrays, parameters, and what is computed from them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from factorgraph.coefficients import Values, alike, matched, numbers, private
from factorgraph.errors import GraphError
from factorgraph.expressions.base import Expression
from factorgraph.expressions.formulas import Formula
from factorgraph.expressions.tape import Current
from factorgraph.indexes.matching import Along, Labelled, relabelled


class Known(Expression):
    """An array whose numbers are known before any message is sent."""

    is_array = True
    roles: tuple[Along, ...] = ()
    selectors: tuple[Any, ...] = ()
    by_position = has_choices = False
    #: The user's functions that it is computed by.
    functions: Any
    parts: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that a rule sees, once the named axes and the selectors have been applied."""
        raise NotImplementedError

    @property
    def rank(self) -> int:
        """The most axes that `shape` can have. Which of them follow plates is known only later."""
        return len(self.shape)

    def __bool__(self) -> bool:
        tests = (np.less, np.less_equal, np.greater, np.greater_equal)
        if any(isinstance(part, Formula) and part.function in tests for part in self.parts):
            raise GraphError(f"{self} has no fixed answer. Use np.where, or fg.computed.")
        return True

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Return the entries as objects, so that no library takes an array for one number."""
        if dtype is not None and np.dtype(dtype).kind != "O":
            float(self)  # which raises, with the cure
        found = np.empty(self.shape, object)
        for index in np.ndindex(found.shape):
            found[index] = self[index] if index else self
        return found

    def __iter__(self) -> Iterator[Any]:
        if not self.shape:
            raise TypeError(f"{self} is a scalar, so it has no entries to unpack")
        return (self[i] for i in range(self.shape[0]))


class Coefficient(Known):
    """An array in a graph: constant, a `Parameter` or a `Formula`, perhaps picked by selectors.

    Once its factor is in a graph, `values` holds it as (named axes, selectors' axes, `shape`).

    Attributes
    ----------
    roles
        Once in a graph: what the axes of `values.shape` stand for, where labels can be given.
    by_position
        Whether its labels are ignored, as they were when a file of format 1 was written.
    """

    values: Values

    def __init__(self, source: Any, selectors: Sequence[Expression] = ()) -> None:
        #: An array-like, a `Parameter`, a `Formula`, or a `Choices` of those.
        self.source = source
        #: References to the discrete variables that pick along its leading axes.
        self.selectors = tuple(selectors)
        self.has_choices = isinstance(source, Choices)

    @property
    def parts(self) -> tuple[Any, ...]:
        """The source, or each of the choices."""
        return self.source if self.has_choices else (self.source,)

    @property
    def parameters(self) -> tuple["Parameter", ...]:
        """The parameters that the array is made of."""
        found: tuple[Parameter, ...] = ()
        for part in self.parts:
            if isinstance(part, Formula):
                found += part.parameters
            elif isinstance(part, Parameter):
                found += (part,)
        return found

    @property
    def functions(self) -> tuple[Any, ...]:
        """The user's functions that it is computed by."""
        return tuple(f for part in self.parts if isinstance(part, Formula) for f in part.functions)

    @property
    def is_computed(self) -> bool:
        """Whether any part is a `Formula`."""
        return any(isinstance(part, Formula) for part in self.parts)

    @property
    def names(self) -> set[Any]:
        """The names of the array's axes, which may turn out to be those of time or of plates."""
        if "values" in vars(self):
            return set(self.values.dims)
        found: set[Any] = set()
        for part in (part.value if isinstance(part, Parameter) else part for part in self.parts):
            if not isinstance(part, np.ndarray | float | int):
                found.update(
                    (part if isinstance(part, Formula) else numbers(part, "An array")).names
                )
        return found - {None}

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that a rule sees, once the named axes and the selectors have been applied."""
        if "values" in vars(self):
            return self.values.shape[len(self.selectors) :]
        own = self.source.value if isinstance(self.source, Parameter) else self.source
        plain = type(own) in (np.ndarray, float, int)
        return (np.shape(own) if plain else self.read(["time"]).shape)[len(self.selectors) :]

    def read(
        self,
        named: Collection[str],
        overrides: Mapping[str, Any] | None = None,
        current: Current | None = None,
    ) -> Values:
        """Return the numbers, with other values for some parameters."""
        first, *_ = parts = self._read_parts(named, overrides or {}, current)
        if not self.has_choices:
            return first
        if any((part.dims, part.array.shape) != (first.dims, first.array.shape) for part in parts):
            raise GraphError(f"The choices of {self} differ in shape. Give them all one shape.")
        coords = {dim: labels for part in parts[::-1] for dim, labels in part.coords.items()}
        roles = [Along(dim, (coords[dim],), True) if dim in coords else Along() for dim in named]
        roles = [role for dim, role in zip(named, roles, strict=True) if dim in first.dims]
        inner = (None,) * len(first.shape)
        arrays = [
            matched(
                Labelled(x.array, x.dims + inner, (*map(x.coords.get, x.dims), *inner)),
                [*roles, *(Along() for _ in inner)],
                f"A choice of {self}",
            ).array
            for x in parts
        ]
        return Values(np.stack(arrays, len(first.dims)), first.dims, coords)

    def inner(self) -> list[Labelled]:
        """Return the names and labels of the axes of states and components, for each part."""
        parts = self._read_parts(self.values.dims, {}) if self.has_choices else [self.values]
        return [x.inner for x in parts if x.inner]

    def arrange(self, roles: Sequence[Along]) -> None:
        """Put the values in the order of the roles of their axes."""
        self.roles = tuple(roles)
        if self.has_choices or self.values.inner:
            self.values = self.read(self.values.dims)

    def resolved(self, named: Collection[str]) -> "Coefficient":
        """Return a private copy, with its `values` read as they stand."""

        def own(part: Any) -> Any:
            if isinstance(part, Formula) and not (part.parameters or part.functions):
                part = part.value(named, {}, None)
            return part if isinstance(part, Parameter | Formula) else private(part)

        parts = [*map(own, self.parts)]
        clone = self.like(self.joined(parts))
        clone.roles = ()
        plain = type(clone.source) is np.ndarray
        clone.values = Values(clone.source) if plain else clone.read(named)
        if not plain and all(isinstance(part, np.ndarray) for part in parts):
            clone.source, clone.has_choices = clone.values.array, False
        return clone

    def joined(self, parts: Sequence[Any]) -> Any:
        """Return the source that has other `parts`."""
        return Choices(parts) if self.has_choices else parts[0]

    def with_parameters(
        self, fresh: Mapping[str, "Parameter"], done: dict[Formula, Formula] | None = None
    ) -> "Coefficient":
        """Return a coefficient that is made of other parameters, by name. It has no `values`."""
        done = {} if done is None else done

        def renewed(part: Any) -> Any:
            if isinstance(part, Formula):
                if part not in done:
                    done[part] = part.mapped(lambda each: each.with_parameters(fresh, done))
                return done[part]
            return fresh.get(part.name, part) if isinstance(part, Parameter) else part

        return self.like(self.joined([*map(renewed, self.parts)]))

    def like(self, source: Any) -> "Coefficient":
        """Return a coefficient with other numbers, which are read as this one's are."""
        clone = Coefficient(source, self.selectors)
        clone.roles, clone.by_position = self.roles, self.by_position
        return clone

    def text(self, depth: int) -> str:
        """Return the coefficient as it reads within a formula."""
        if isinstance(self.source, Formula):
            core = self.source.text(depth)
        elif depth < 3 and isinstance(self.source, np.ndarray) and not self.source.ndim:
            core = f"{self.source:g}"
        else:
            core = ", ".join(p.name for p in self.parameters) or "array"
        return f"select({core}, {', '.join(map(str, self.selectors))})" if self.selectors else core

    def _read_parts(
        self, named: Collection[str], overrides: Mapping[str, Any], current: Current | None = None
    ) -> list[Values]:
        def one(part: Any) -> Values:
            if isinstance(part, Formula):
                return Values.read(
                    _computed(part, named, overrides, current), named, "", self.roles
                )
            if not isinstance(part, Parameter):
                return Values.read(part, named, "An array", self.roles)
            value = overrides.get(part.name, part.value)
            if part.name in overrides and not (self.by_position or type(part.value) is np.ndarray):
                value = alike(value, part.value, repr(part))
            found = Values.read(value, named, repr(part), self.roles)
            if part.name in overrides and part.bounds is not None:
                part.require_within(part.laid_out(value, named, self.roles))
            return found

        return [*map(one, self.parts)]

    def __repr__(self) -> str:
        return self.text(3)


class Choices(tuple[Any, ...]):
    """One array or `Parameter` for each state of a selector."""


class Parameter(Coefficient):
    """A named array that can be given another value for one call, or fitted.

    Parameters
    ----------
    name
        Its key in ``parameters={...}``.
    initial
        Its value otherwise: any array-like. Labels are matched by name, and a later value that has
        none is laid out as this one is.
    bounds
        ``(lower, upper)``: the least and the greatest value that an entry may take, in a fit or in
        a call. Each is a number, an array with one for each entry, or None.

    Attributes
    ----------
    lower, upper
        The bounds of each entry, which are infinite where there is none.
    """

    def __init__(self, name: str, initial: Any, bounds: Any = None) -> None:
        super().__init__(self)
        self.name = name
        array = numbers(initial, f"Parameter {name!r}").array
        array.flags.writeable = False
        self.value = relabelled(array, initial)
        if bounds is not None and not (isinstance(bounds, tuple | list) and len(bounds) == 2):
            raise GraphError(f"The bounds of {self} must be a pair (lower, upper), not {bounds!r}.")
        lower, upper = (None, None) if bounds is None else bounds
        self.lower, self.upper = self._bound(lower, -np.inf), self._bound(upper, np.inf)
        self.bounds = None if bounds is None else (self.lower, self.upper)
        if bounds is not None:
            self.require_within(array)

    def laid_out(
        self, value: Any, named: Collection[str], roles: Sequence[Along] = ()
    ) -> np.ndarray:
        """Return another value in the order of the initial one, or in that of `roles` if need be.

        Along time or a plate, it may be of another length.
        """
        if type(value) is np.ndarray and value.shape == self.value.shape:
            return numbers(value, repr(self)).array
        found, own = alike(value, self.value, repr(self)), Labelled.of(self.value)
        axes = zip(own.names, found.array.shape, own.array.shape, strict=False)
        if found.array.ndim != own.array.ndim or any(m != n and d not in named for d, m, n in axes):
            raise GraphError(
                f"{self} has shape {own.array.shape}, so it cannot take a value of shape "
                f"{found.array.shape}."
            )
        order = [*roles][len(roles) - own.array.ndim :] if own.bare and roles else own.roles
        for i, (dim, ours) in enumerate(zip(own.names, own.labels, strict=True)):
            theirs = found.labels[i]
            if dim in named and (ours is None or theirs is None or order[i].find(theirs) is None):
                order[i] = Along(str(dim))
        return matched(found, order, repr(self)).array

    def require_within(self, array: np.ndarray) -> None:
        """Raise unless a value, laid out as the initial one, lies within the bounds."""
        lower, upper = self.lower, self.upper
        if array.shape != lower.shape:
            lower, upper = (np.broadcast_to(x, array.shape) for x in (lower.min(), upper.max()))
        if (outside := (array < lower) | (array > upper)).any():
            at = tuple(np.argwhere(outside)[0].tolist())
            raise GraphError(
                f"{self}{list(at) or ''} is {array[at]:g}, outside its bounds "
                f"({lower[at]:g}, {upper[at]:g})."
            )

    def _bound(self, given: Any, default: float) -> np.ndarray:
        if given is None or type(given) in (int, float):
            array = np.full(self.value.shape, default if given is None else float(given))
        else:
            try:
                found = Labelled.of(given).against(Labelled.of(self.value).roles).array
                found = np.where(np.equal(found, None), default, found).astype(float)  # type: ignore[call-overload]
                array = np.array(np.broadcast_to(found, self.value.shape))
            except (TypeError, ValueError) as error:
                raise GraphError(f"The bounds of {self} do not fit its entries: {error}") from None
        if given is not None and np.isnan(array).any():
            raise GraphError(f"A bound of {self} is NaN. Give None where there is none.")
        return array

    def __repr__(self) -> str:
        return f"Parameter {self.name!r}"


def _computed(
    formula: Formula, named: Collection[str], overrides: Mapping[str, Any], current: Current | None
) -> Labelled:
    """Return a formula's numbers, with other values for some parameters."""
    values, moved = {}, {}
    for each in (each for each in formula.parameters if each.name in overrides):
        given = overrides[each.name]
        values[each.name] = array = each.laid_out(given, named)
        each.require_within(array)
        if each.names.intersection(named):  # it may cover other steps, as for a forecast
            own, new = Labelled.of(each.value), alike(given, each.value, repr(each))
            labels = [
                x if dim not in named or (x is not None and y is not None and role.find(y)) else y
                for dim, x, y, role in zip(
                    own.names, own.labels, new.labels, own.roles, strict=True
                )
            ]
            moved[each.name] = Parameter(each.name, Labelled(array, own.names, tuple(labels)))
    if moved:
        formula = Coefficient(formula).with_parameters(moved).source
    return formula.value(named, values, current)
