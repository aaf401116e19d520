"""Like factors as one: a single set of rules, with arrays that say what each instance reads."""

import copy
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.tree import Array
from factorgraph.expressions import Coefficient
from factorgraph.factor import Factor
from factorgraph.layout.flat.sites import Sites, Span
from factorgraph.messages.gaussian import total
from factorgraph.ports import log_weights, one_of, port_values
from factorgraph.variables import TIME, Ref


class Member(NamedTuple):
    """One factor as it was added, and the positions at which it applies."""

    factor: Factor
    span: Span
    coefficients: list[Coefficient]


class Group:
    """Instances of factors that differ only in the sites that they read and in their numbers.

    Attributes
    ----------
    factor
        The first of them. Its rules serve all.
    sites
        (instances, columns): what each instance reads. No site stands twice in a row, and the sites
        of a column are of one kind and size.
    sizes, discrete
        For each column: its states or components, and which of the two.
    columns
        For each of `factor`'s references, its column. One whose member is picked by discrete
        variables has a column for each of their joint states.
    coefficients
        Those of `factor`, in the order of `numbers`.
    """

    def __init__(
        self, layout: Sites, members: Sequence[Member], sites: np.ndarray, widths: Mapping[Ref, int]
    ) -> None:
        self.factor, self.coefficients = members[0].factor, members[0].coefficients
        self.layout, self.members, self.sites = layout, members, sites
        ends = np.cumsum([0, *widths.values()]).tolist()
        self.columns = {ref: tuple(range(ends[i], ends[i + 1])) for i, ref in enumerate(widths)}
        self._ends = np.cumsum([member.span.size for member in members])
        self._rows = np.arange(len(sites))

    @property
    def count(self) -> int:
        """The number of instances."""
        return len(self.sites)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of states or components in each column."""
        return tuple(self.layout.size[self.sites[0]].tolist())

    @property
    def discrete(self) -> tuple[bool, ...]:
        """Which columns are discrete."""
        return tuple(self.layout.discrete[self.sites[0]].tolist())

    @property
    def child(self) -> int | None:
        """The column that the factor is the distribution of, where no other port reads it."""
        ref = self.factor.defines
        if ref is None or len(self.columns[ref]) > 1:
            return None
        column = self.columns[ref][0]
        mentions = sum(column in self.columns[each] for each in self.factor.refs)
        return column if mentions == 1 else None

    @property
    def linear(self) -> bool:
        """Whether the factors are linear and Gaussian, given any states."""
        return self.factor.linear and self.factor.has.forward

    @property
    def scheduling(self) -> list[int]:
        """The columns of the factor's `scheduling` variables."""
        return sorted({column for ref in self.factor.scheduling for column in self.columns[ref]})

    @property
    def origins(self) -> list[Factor]:
        """The factors, as they were added, that the instances come from."""
        used = np.unique(np.searchsorted(self._ends, self._rows, "right"))
        return [self.members[which].factor for which in used]

    def origin(self, instance: int) -> Factor:
        """Return the factor, as it was added, that an instance comes from."""
        return self._source(instance)[0].factor

    def identity(self, instance: int) -> tuple[Factor, int]:
        """Return an instance's factor and its number there, which hold in any part of a group."""
        member, number = self._source(instance)
        return member.factor, number

    def place(self, instance: int) -> dict[str, int]:
        """Return an instance's position along each dimension that its factor is repeated over."""
        (_, span, _), number = self._source(instance)
        places = zip(span.dims, np.unravel_index(number, span.shape), strict=True)
        return {dim: int(i) + span.start * (dim == TIME) for dim, i in places}

    def instances(self, member: int, position: Mapping[str, int]) -> np.ndarray:
        """Return the instances of one of the `members` that lie at a position along some dims."""
        span = self.members[member].span
        numbers = self._rows - (self._ends[member] - span.size)
        found = np.flatnonzero((numbers >= 0) & (numbers < span.size))
        for dim in position.keys() & span.dims:
            along = np.broadcast_to(span.along(dim), span.shape)
            found = found[along.flat[numbers[found]] == position[dim]]
        return found

    def take(self, instances: np.ndarray) -> "Group":
        """Return the group of some of the instances."""
        part = copy.copy(self)
        part.sites, part._rows = self.sites[instances], self._rows[instances]
        for kept in ("own_numbers", "own_log_table"):
            vars(part).pop(kept, None)
        return part

    def split(self, labels: np.ndarray) -> list["Group"]:
        """Return parts in which a column's sites all have one of `labels`, (sites,)."""
        return self._parts(labels[self.sites])

    def distinct(self) -> list["Group"]:
        """Return parts in which the columns that hold the same site have become one."""
        ordered = np.sort(self.sites, 1)
        if not (ordered[:, 1:] == ordered[:, :-1]).any():
            return [self]
        parts = [copy.copy(part) for part in self._parts(_first_equal(self.sites))]
        for part in parts:
            kept, moved = np.unique(_first_equal(part.sites[:1])[0], return_inverse=True)
            part.sites = part.sites[:, kept]
            part.columns = {r: tuple(moved[list(c)].tolist()) for r, c in part.columns.items()}
        return parts

    def numbers(self, problem: Problem) -> list[np.ndarray]:
        """Return each coefficient as (instances, selectors' axes, shape). Do not write to them.

        The first axis has length one where all instances share the array, whatever the call.
        """
        return self._stacked(problem.numbers) if self.overridden(problem) else self.own_numbers

    def overridden(self, problem: Problem) -> bool:
        """Tell whether a call gives any coefficient other numbers than the graph's own."""
        return bool(problem.numbers) and not self._coefficients.isdisjoint(problem.numbers)

    @functools.cached_property
    def own_numbers(self) -> list[np.ndarray]:
        """The `numbers` of a call that changes no parameter."""
        return self._stacked({})

    @functools.cached_property
    def own_log_table(self) -> np.ndarray:
        """The `log_table` of `own_numbers`, where every column is discrete."""
        return self.log_table(self.own_numbers)

    def ports(
        self, values: Sequence[Any], numbers: Sequence[Array], rank: int, without: str | None = None
    ) -> dict[str, Any]:
        """Return the ports as the factor's rules take them. It can be traced.

        Parameters
        ----------
        values
            For each column: states (...), or a real value (..., size), as an array or `Gaussian`.
            Each has `rank` leading axes, which broadcast.
        numbers
            As from `numbers`, if the first leading axis runs over instances; or one instance's.
        without
            A port to leave out.
        """
        given = dict(zip(self.coefficients, numbers, strict=True))

        def value(atom: Any) -> Any:
            if isinstance(atom, Ref):
                options = [values[column] for column in self.columns[atom]]
                pickers = [atom.picks.get(dim) for dim in atom.variable.over]
                by = [(value(at), at.variable.size) for at in pickers if isinstance(at, Ref)]
                return _either(options, by, atom.variable.kind) if by else options[0]
            array, states = given[atom], tuple(value(ref) for ref in atom.selectors)
            lead = array.shape[: array.ndim - len(atom.values.shape)]
            padded = (*lead, *[1] * (rank - len(lead)))
            if not states:
                return np.reshape(array, padded + atom.shape)
            return array[(np.arange(lead[0]).reshape(padded), *states) if lead else states]

        return port_values(self.factor, value, without)

    def log_table(
        self, numbers: Sequence[np.ndarray], known: Mapping[int, np.ndarray] | None = None
    ) -> np.ndarray:
        """Return the log of the factor as (instances or 1, the states of each other column).

        `known` gives some columns a value: states (instances,) or readings (instances, size).
        Every real column needs one.
        """
        known = known or {}
        shape = [size for column, size in enumerate(self.sizes) if column not in known]
        axes = iter(np.indices((1, *shape), sparse=True)[1:])
        values = [
            np.expand_dims(known[c], tuple(range(1, 1 + len(shape)))) if c in known else next(axes)
            for c in range(self.sites.shape[1])
        ]
        with np.errstate(all="ignore"):
            ports = self.ports(values, numbers, 1 + len(shape))
            logs = log_weights(self.factor, ports, len(shape))
        return np.broadcast_to(logs, np.broadcast_shapes(logs.shape, (1, *shape)))

    def __repr__(self) -> str:
        return str(self.origin(0)) + (f" and {self.count - 1:,} like it" if self.count > 1 else "")

    @functools.cached_property
    def _coefficients(self) -> frozenset[Coefficient]:
        return frozenset(which for member in self.members for which in member.coefficients)

    def _source(self, instance: int) -> tuple[Member, int]:
        row = self._rows[instance]
        which = np.searchsorted(self._ends, row, "right")
        member = self.members[which]
        return member, int(row - self._ends[which] + member.span.size)

    def _parts(self, keys: np.ndarray) -> list["Group"]:
        parts = alike(keys)
        return [self] if len(parts) == 1 else [self.take(rows) for rows in parts]

    def _stacked(self, changed: Mapping[Coefficient, np.ndarray]) -> list[np.ndarray]:
        found = []
        for i in range(len(self.coefficients)):
            each = [member.coefficients[i] for member in self.members]
            arrays = [changed.get(which, which.values.array) for which in each]
            if any(which.values.dims for which in each):
                rows = map(_along, self.members, each, arrays)
                found.append(np.concatenate(list(rows))[self._rows])
                continue
            stack = np.array(arrays)
            # A parameter may change later, so only its name can show that it is shared.
            named = {id(which.source) if which.parameters else None for which in each}
            if len(named) == 1 and (each[0].parameters or (stack == stack[0]).all()):
                found.append(stack[:1])
            else:
                found.append(stack[np.searchsorted(self._ends, self._rows, "right")])
        return found


def alike(keys: np.ndarray) -> list[np.ndarray]:
    """Return the numbers of the rows of a matrix, in sets of equal rows."""
    if (keys == keys[:1]).all():
        return [np.arange(len(keys))] if len(keys) else []
    order = np.lexsort(keys.T)
    breaks = np.flatnonzero((keys[order[1:]] != keys[order[:-1]]).any(1)) + 1
    return [order[i:j] for i, j in itertools.pairwise([0, *breaks.tolist(), len(keys)])]


def _along(member: Member, which: Coefficient, array: np.ndarray) -> np.ndarray:
    """Return a coefficient at each position of one factor."""
    span, shape = member.span, which.values.shape
    picked = array[(*(span.along(dim) for dim in which.values.dims), ...)]
    return np.broadcast_to(picked, span.shape + shape).reshape(span.size, *shape)


def _first_equal(sites: np.ndarray) -> np.ndarray:
    """Return, for each entry, the first column of its row that holds the same site."""
    return np.stack([(sites == column[:, None]).argmax(1) for column in sites.T], 1)


def _either(options: Sequence[Any], by: Sequence[tuple[Array, int]], kind: str) -> Any:
    """Return the option that some states pick, as a sum so that it can differ from mode to mode."""
    sizes = [size for _, size in by]
    chosen = sum(states * math.prod(sizes[i + 1 :]) for i, (states, _) in enumerate(by))
    if kind == "discrete":
        return total([np.where(chosen == k, option, 0) for k, option in enumerate(options)], None)
    return one_of(options, [chosen == k for k in range(len(options))])
