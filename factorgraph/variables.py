"""Variables, and references to them at a lag, at one step or at members of a plate."""

import operator
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from factorgraph import memory
from factorgraph.errors import GraphError, UnknownNameError
from factorgraph.expressions import Affine, Expression, Operation, Term
from factorgraph.indexes.axes import TIME
from factorgraph.indexes.matching import Along, Labelled, counts, is_pandas

#: The dimension that counts variational passes over the data.
SWEEP = "sweep"
#: The input that holds the time since the step before. It is worked out from the labels.
GAP = "time gap"
#: The axis of an index that came as a Series, which runs where a plain array would.
UNNAMED = "index of a Series"
Kind = Literal["discrete", "real", "input", "random"]


class Ref(Expression):
    """A variable as a factor mentions it.

    Attributes
    ----------
    variable
        The variable itself.
    delay
        How many steps before the factor's own it stands.
    step
        The one position in time that it stands at (negative from the end), or None.
    picks
        For some plates, the member: an integer, an array of them, or a discrete `Ref`.
    """

    def __init__(
        self,
        variable: "Variable",
        delay: int = 0,
        step: int | None = None,
        picks: Mapping[str, Any] | None = None,
    ) -> None:
        self.variable = variable
        self.delay = delay
        self.step = step
        self.picks = picks or {}

    @property
    def prev(self) -> "Ref":
        """The variable one step earlier. A factor that mentions it applies from t = 1."""
        return self.lag(1)

    @property
    def first(self) -> "Ref":
        """The variable at the first step."""
        return self.at(time=0)

    @property
    def last(self) -> "Ref":
        """The variable at the last step."""
        return self.at(time=-1)

    @property
    def free(self) -> tuple[str, ...]:
        """The dimensions along which the reference still ranges."""
        fixed = {*self.picks, *([] if self.step is None else [TIME])}
        return tuple(dim for dim in self.variable.over if dim not in fixed)

    @property
    def reach(self) -> dict[str, int]:
        """For each dimension that the reference indexes, the least size that it needs."""

        def least(at: Any) -> int:
            if isinstance(at, Ref):
                return at.variable.size
            low, high = (at, at) if isinstance(at, int) else (int(at.min()), int(at.max()))
            return max(high + 1, -low)

        indices = self.picks if self.step is None else {**self.picks, TIME: self.step}
        return {dim: least(at) for dim, at in indices.items()}

    def lag(self, n: int) -> "Ref":
        """Return the variable n steps earlier. A factor that mentions it applies from t = n."""
        if TIME not in self.variable.over:
            raise GraphError(f"{self} has no past. Declare it with over='time'.")
        if not isinstance(n, int | np.integer) or n < 0:
            raise GraphError(f"The lag of {self} must be a whole number of steps back, not {n!r}.")
        if self.step is None:
            return Ref(self.variable, self.delay + int(n), None, self.picks)
        if 0 <= self.step < n:
            raise GraphError(f"There is no step {n} before {self}.")
        return Ref(self.variable, 0, self.step - int(n), self.picks)

    def at(self, *members: Any, **named: Any) -> "Ref":
        """Return the variable at one step, ``x.at(time=k)``, or at members of its plates.

        Members are positions, for each plate in order or by the plate's name. An array of them
        makes the factor stand for one factor per entry; a DataArray also names that axis.
        """
        plates = [dim for dim in self.free if dim != TIME] or list(self.free)
        if len(members) == 1 and isinstance(members[0], tuple) and len(plates) > 1:
            members = members[0]
        if len(members) > len(plates):
            raise GraphError(
                f"{self} is over {self.free}, so it cannot take {len(members)} indices."
            )
        step, picks = self.step, dict(self.picks)
        for dim, index in {**dict(zip(plates, members, strict=False)), **named}.items():
            if dim not in self.free:
                raise GraphError(f"{self} is not over {dim!r}. Declare it with over={dim!r}.")
            if dim != TIME:
                picks[dim] = index if isinstance(index, Ref) else self._positions(index)
            elif isinstance(index, int | np.integer):
                step = int(index)
            else:
                raise GraphError(f"{self}.at(time=...) takes one integer position, not {index!r}.")
        if step == self.step:
            return Ref(self.variable, self.delay, step, picks)
        return Ref(self.variable, 0, step, picks).lag(self.delay)

    def _positions(self, index: Any) -> Any:
        array = np.array(Labelled.of(index).array)
        if array.dtype.kind not in "iu" or array.ndim > 1 or not array.size:
            raise GraphError(f"{self}.at takes an integer or a 1-D array of them, not {index!r}.")
        if array.ndim == 0:
            return int(array)
        if is_pandas(index) and not counts(index.index) and index.index.is_unique:
            return Labelled(array, (UNNAMED,), (index.index,)).to_array()
        return index.copy(data=array) if hasattr(index, "dims") else array

    def same(self, other: "Ref") -> bool:
        """Tell whether another reference stands for the same value wherever both exist."""
        return (
            self.variable is other.variable
            and (self.delay, self.step) == (other.delay, other.step)
            and self.picks.keys() == other.picks.keys()
            and all(np.array_equal(at, other.picks[dim]) for dim, at in self.picks.items())
        )

    def __getitem__(self, key: Any) -> Affine:
        """Return components of a real variable, by name, position, slice or a list of them."""
        variable = self.variable
        if variable.kind == "discrete":
            raise GraphError(f"{self} is discrete and has no components. For members, use .at().")
        if isinstance(key, slice):
            chosen = list(range(variable.size)[key])
        else:
            keys = key if isinstance(key, list | tuple | range | np.ndarray) else [key]
            chosen = [variable.component(each) for each in keys]
        return Affine((Term((Operation("[]", tuple(chosen)),), self),))

    __iter__ = None

    def __repr__(self) -> str:
        picks = [str(at) if isinstance(at, int | Ref) else "..." for at in self.picks.values()]
        return written(self.variable.name, picks, self.delay, self.step)


def written(name: str, members: Sequence[object], delay: int, step: int | None) -> str:
    """Return a reference as a user would write it."""
    text = name + (f".at({', '.join(map(str, members))})" if members else "")
    if step is not None:
        return text + {0: ".first", -1: ".last"}.get(step, f".at(time={step})")
    return text + {0: "", 1: ".prev"}.get(delay, f".lag({delay})")


def mention_pattern(names: Iterable[str]) -> re.Pattern[str]:
    """Return the pattern that finds some variables' names in a text, as `written` puts them."""
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(rf"(?<![\w.])(?:{'|'.join(map(re.escape, longest_first))})(?!\w)")


class Variable(Ref):
    """A discrete, real or input variable. `Graph.discrete`, `.real` and `.input` make them.

    Attributes
    ----------
    name, kind
        As declared.
    labels
        The names of the states or components; ``range(size)`` where only a count was given.
    over
        Time and the plates, in the order of the data's axes.
    """

    def __init__(
        self,
        name: str,
        kind: Kind,
        labels: int | Sequence[Hashable],
        over: Any,
    ) -> None:
        super().__init__(self)
        self.name = name
        self.kind = kind
        several = np.iterable(over) and not isinstance(over, str)
        self.over: tuple[str, ...] = () if over is None else tuple(over if several else [over])
        self.labels = _labels(name, "state" if kind == "discrete" else "component", labels)
        self.size = len(self.labels)
        if not all(isinstance(dim, str) and dim for dim in (name, *self.over)):
            raise GraphError(f"Variables and plates are named by text, not {(name, *self.over)}.")
        if len({name, *self.over}) <= len(self.over) or name == TIME:
            raise GraphError(f"{name!r} over {self.over} uses one name for two axes. Rename one.")

    @property
    def named(self) -> bool:
        """Whether the states or components were given names."""
        return not isinstance(self.labels, range)

    def along(self, implied: Sequence[Any] = ()) -> Along:
        """Return the role of an axis of states or components; see `Template.implied`."""
        return Along(self.name, (self.labels, *implied), self.named)

    def component(self, key: Hashable) -> int:
        """Return the position of a component, given its name or position."""
        if key in self.labels:
            return self.labels.index(key)
        if isinstance(key, int | np.integer) and -self.size <= key < self.size:
            return int(key) % self.size
        raise UnknownNameError("component", key, self.labels, f" in {self.name!r}")


def _labels(name: str, noun: str, given: Any) -> Sequence[Any]:
    labels: Sequence[Any] = ()
    if isinstance(given, int | np.integer):
        labels = range(operator.index(given))
        memory.require(8 * labels.stop, f"One value for each {noun} of {name!r}", "Declare fewer.")
    elif np.iterable(given) and not isinstance(given, str | set):
        labels = tuple(given.tolist() if isinstance(given, np.ndarray) else given)
    if not labels or (isinstance(labels, tuple) and not all(map(_is_name, labels))):
        raise GraphError(
            f"{name!r} needs a positive count or a list of {noun} names, not {given!r}."
        )
    if isinstance(labels, tuple) and len(set(labels)) < len(labels):
        raise GraphError(
            f"{name!r} names a {noun} twice in {list(labels)}. Make the names distinct."
        )
    return labels


def _is_name(label: Any) -> bool:
    return label is not None and isinstance(label, Hashable)  # in data, None marks a gap


def is_random(value: Any) -> bool:
    """Tell whether `value` refers to a random parameter, made by `Graph.random`."""
    return isinstance(value, Ref) and value.variable.kind == "random"


def require_discrete(value: Any, user: str) -> None:
    """Raise unless `value` refers to a discrete variable."""
    if not isinstance(value, Ref) or value.variable.kind != "discrete":
        raise GraphError(
            f"{user} takes discrete variables, made by g.discrete; {value!r} is not one."
        )
