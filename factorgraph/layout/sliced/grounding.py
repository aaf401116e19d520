"""A template as one slice of time: its slots, and its factors with the steps that they apply at."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.data.unread import unread
from factorgraph.errors import ScheduleError
from factorgraph.factor import Factor
from factorgraph.template import Template
from factorgraph.variables import TIME, Ref, Variable, written

#: The dimension, of length one, that a graph with nothing to scan runs along.
ONCE = "slice"
#: The most factors that plates may be written out into, within one slice.
MOST_INSTANCES = 20_000


class Slot(NamedTuple):
    """One variable within a slice: a plate member, `lag` steps back or held from step `pin`.

    `lag` is None for what does not move with time.
    """

    name: str
    size: int
    member: tuple[int, ...] = ()
    lag: int | None = 0
    pin: int | None = None

    def older(self, steps: int = 1) -> "Slot":
        """Return the same value as a later slice names it."""
        return self if self.lag is None else self._replace(lag=self.lag + steps)

    @property
    def current(self) -> "Slot":
        """The same variable and member at the slice's own step."""
        return self if self.lag is None and self.pin is None else self._replace(lag=0, pin=None)

    def __repr__(self) -> str:
        return written(self.name, self.member, self.lag or 0, self.pin)


class Shape(NamedTuple):
    """Which dimension is scanned, which hold independent problems, and which are written out."""

    along: str
    batch: tuple[str, ...]
    spelled: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, problem: Problem) -> "Shape":
        """Scan time, or else the longest plate that nothing indexes."""
        template, sizes = problem.template, problem.axes.sizes
        scannable, independent = template.bound("plate roles", lambda: _roles(template))
        along = max(scannable, key=sizes.__getitem__, default=ONCE)
        rest = [dim for dim in template.dims if dim != along and dim not in independent]
        return cls(along, (*problem.batch, *independent), tuple((dim, sizes[dim]) for dim in rest))

    @classmethod
    def over_time(cls, problem: Problem) -> "Shape":
        """Scan time, and write every plate out."""
        return cls(TIME, problem.batch, tuple(problem.plates.items()))


def _roles(template: Template) -> tuple[list[str], list[str]]:
    refs = [ref for each in template.refs.values() for ref in each]
    picked = {dim for ref in refs for dim in ref.picks}
    spanned = {dim for factor in template.factors for dim in factor.entries}
    plates = [dim for dim in template.dims if dim != TIME and dim not in picked]
    spans = [v.over for v in template.variables.values() if v.kind != "input"]
    spans += [factor.dims for factor in template.factors]
    everywhere = [dim for dim in plates if all(dim in span for span in spans)]
    independent = [dim for dim in everywhere if dim not in spanned]
    if TIME in template.dims:
        return [TIME], independent
    lookups = any(ref.picks and ref.variable.kind == "discrete" for ref in refs)
    return [
        d for d in plates if d not in independent and not (lookups and d in spanned)
    ], independent


class Option(NamedTuple):
    """A slot that a reference may stand for, and what must hold: (selector or index, member)."""

    slot: Slot
    conditions: tuple[tuple[Any, int], ...] = ()


@dataclass(eq=False)
class Instance:
    """One factor at one member of its written-out plates, over some steps."""

    factor: Factor
    member: Mapping[str, int]
    steps: range
    options: dict[Ref, list[Option]]
    #: The hidden slots that it reads.
    reals: tuple[Slot, ...]
    discretes: tuple[Slot, ...]

    @property
    def hidden(self) -> tuple[Slot, ...]:
        """The hidden slots of both kinds."""
        return (*self.reals, *self.discretes)

    @property
    def defines(self) -> Slot | None:
        """The slot that it is the distribution of, where no other port reads that slot."""
        ref = self.factor.defines
        if ref is None or self.options[ref][0].conditions:
            return None
        slot = self.options[ref][0].slot
        mentions = [o.slot for each in self.factor.refs for o in self.options[each]]
        return slot if mentions.count(slot) == 1 else None

    def __repr__(self) -> str:
        return f"{self.factor}{list(self.member.values()) or ''}"


class Grounding:
    """The slots and instances of a problem's form, for a series of `length` steps."""

    def __init__(self, problem: Problem, shape: Shape, length: int) -> None:
        self.template, self.observed = problem.template, problem.observed
        self.template.require_fixed_parameters("A chain schedule")
        self.along, self.batch, self.length = shape.along, shape.batch, length
        self.sizes = dict(shape.spelled)
        self.known = {name for name in self.observed if problem.settled(name)}
        self.hidden = [
            variable
            for variable in self.template.variables.values()
            if variable.name not in self.known and variable.kind != "input"
        ]
        count = sum(math.prod(self._plates(factor).values()) for factor in self.template.factors)
        if count > MOST_INSTANCES:
            raise ScheduleError(
                f"A chain schedule would write the plates {list(self.sizes)} out as {count:,} "
                f"factors a step, and its limit is {MOST_INSTANCES:,}. Use schedules.Loopy()."
            )
        self.instances = [each for f in self.template.factors for each in self._instances(f)]

    def members(self, variable: Variable) -> list[tuple[int, ...]]:
        """Return the members of a variable's written-out plates."""
        return list(itertools.product(*(range(self.sizes[d]) for d in self.spelled(variable))))

    def spelled(self, variable: Variable) -> list[str]:
        """Return the plates of a variable that are written out."""
        return [dim for dim in variable.over if dim in self.sizes]

    def slots(self, variable: Variable) -> list[Slot]:
        """Return a variable's slots at the slice's own step."""
        lag = 0 if self.along in variable.over else None
        return [Slot(variable.name, variable.size, m, lag) for m in self.members(variable)]

    def unread(self, slot: Slot, steps: range) -> np.ndarray:
        """Return which components of a real slot no factor reads at any of some steps."""
        variable = self.template.variables[slot.name]
        sizes = {**dict.fromkeys(self.batch, 1), **self.sizes, TIME: 2 * self.length}
        at: dict[str, Any] = dict(zip(self.spelled(variable), slot.member, strict=True))
        at[TIME] = slice(steps.start, steps.stop)
        place = tuple(at.get(dim, 0) for dim in variable.over)
        return unread(self.template, variable, sizes)[place].reshape(-1, slot.size).all(0)

    def is_real(self, slot: Slot) -> bool:
        """Tell whether a slot is a real variable's."""
        return self.template.variables[slot.name].kind != "discrete"

    def steps(self, refs: list[Ref], owner: object) -> range:
        """Return the steps at which all of some references exist."""
        moving = [ref for ref in refs if self.along in ref.free]
        fixed = [ref.step for ref in refs if ref.step is not None]
        if moving and any(step < 0 for step in fixed):
            raise ScheduleError(
                f"{owner} ties every step to one counted from the end, which a forward pass has "
                "not reached. Use a variable without over='time' for the value that they share."
            )
        start = max([0, *(ref.delay for ref in moving), *(step % self.length for step in fixed)])
        return range(start, self.length if moving else start + 1)

    def options(
        self, ref: Ref, member: Mapping[str, int], steps: range, factor: Any
    ) -> list[Option]:
        """Return the slots that a reference may stand for."""
        variable = ref.variable
        choices = [self._choices(ref, dim, member, factor) for dim in self.spelled(variable)]
        lag, pin = (ref.delay if self.along in variable.over else None), None
        if ref.step is not None:
            step = ref.step % self.length
            if ref.step < 0 or steps == range(step, step + 1):
                lag = steps.start - step
            else:
                lag, pin = None, step
        return [
            Option(
                Slot(variable.name, variable.size, tuple(k for _, k in picked), lag, pin),
                tuple(pair for pair in picked if pair[0] is not None),
            )
            for picked in itertools.product(*choices)
        ]

    def _choices(self, ref: Ref, dim: str, member: Mapping[str, int], factor: Any) -> list[Any]:
        at, size = ref.picks.get(dim), self.sizes[dim]
        if at is None or isinstance(at, int):
            return [(None, member[dim] if at is None else at % size)]
        if not isinstance(at, Ref) and factor.index_dim(at) in member:
            return [(None, int(np.asarray(at)[member[factor.index_dim(at)]]) % size)]
        if ref.variable.kind == "discrete":
            raise ScheduleError(
                f"In {factor}: which member {ref} stands for changes from step to step. A chain "
                "schedule allows that for real variables only; use schedules.Loopy()."
            )
        return [(at, k) for k in range(at.variable.size if isinstance(at, Ref) else size)]

    def _plates(self, factor: Factor) -> dict[str, int]:
        looped = (self.along, *self.batch)
        return {d: factor.entries.get(d) or self.sizes[d] for d in factor.dims if d not in looped}

    def _instances(self, factor: Factor) -> Iterator[Instance]:
        refs, plates = factor.refs, self._plates(factor)
        steps = self.steps(refs, factor)
        for place in itertools.product(*map(range, plates.values())):
            member = dict(zip(plates, place, strict=True))
            options = {ref: self.options(ref, member, steps, factor) for ref in refs}
            slots = dict.fromkeys(option.slot for each in options.values() for option in each)
            hidden = [slot for slot in slots if slot.name not in self.known]
            reals = tuple(slot for slot in hidden if self.is_real(slot))
            discretes = tuple(slot for slot in hidden if not self.is_real(slot))
            yield Instance(factor, member, steps, options, reals, discretes)
