"""The interface of a message family, and the family of plain arrays."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.program import Edge, Send
from factorgraph.engine.tree import Array, Tree
from factorgraph.engine.workspace import Workspace
from factorgraph.families.routes import Route
from factorgraph.indexes.axes import Axes
from factorgraph.labels import Axis, dataset, labelled
from factorgraph.messages.discrete import Potential
from factorgraph.messages.gaussian import Gaussian, Moments, Root, Rooted
from factorgraph.variables import Variable

if TYPE_CHECKING:
    import xarray as xr

#: Values for some parts of a labelled message, by name.
Parts: TypeAlias = Mapping[str, np.ndarray]


class Family(ABC):
    """One kind of message, over particular variables. Only `label` must be written.

    Parts with the same name mean the same in every family: ``probs`` and ``log_weight`` over
    states; ``mean``, ``cov`` and the flat directions ``free`` over components. New values are
    checked, and messages compared and plotted, by those names.

    `improper`, `surprise`, `loss` and `change` are written like rules, so that they compile.

    Attributes
    ----------
    against
        For a message that is stored relative to another, the other's edge; see `given`.
    anchors
        The parts of this message that others are stored relative to; see `restated`.
    """

    against: Edge | None = None
    anchors: frozenset[str] = frozenset()

    @abstractmethod
    def label(self, message: Tree) -> "xr.Dataset":
        """Return a copy of a message, as named parts over the user's labels."""

    def edit(self, message: Tree, changes: Parts) -> Tree:
        """Return a message with other values for some of the parts that `label` shows.

        By default a part is found among the arrays by its values. The caller labels the result
        again, and refuses a change that did not take.
        """
        shown = {name: part.values for name, part in self.label(message).items()}
        leaves = tree.leaves(message)
        for name, value in changes.items():
            # Parts are listed in the order of the arrays, which tells equal ones apart.
            earlier = list(shown)[: list(shown).index(name)]
            rank = sum(_same(shown[each], shown[name]) for each in earlier)
            matches = [i for i, leaf in enumerate(tree.leaves(message)) if _same(leaf, shown[name])]
            for i in matches[rank : rank + 1]:
                leaves[i] = value.reshape(np.shape(leaves[i])).astype(np.asarray(leaves[i]).dtype)
        return tree.rebuild(message, leaves)

    def edit_again(self, recomputed: Tree, old: Tree, new: Tree, changes: Parts) -> Tree:
        """Return a message that a later pass recomputed, with the edit that took `old` to `new`."""
        return self.edit(recomputed, changes)

    def comparable(self, message: Tree) -> "xr.Dataset":
        """Return a message in the terms that `distances.distance` compares."""
        return self.label(message)

    def improper(self, message: Tree) -> Array:
        """Tell whether a message is flat along some direction, or zero everywhere."""
        flags = map(np.any, _degenerate(message))
        return functools.reduce(np.logical_or, flags, np.False_)

    def surprise(self, message: Tree, send: Send, inputs: Tree) -> Array:
        """Return how many standard deviations a reading missed by, under the closest mode."""
        return 0.0

    def loss(self, message: Tree) -> Array:
        """Return the nats that an approximation gave up in making a message."""
        return 0.0

    def change(self, message: Tree) -> Array:
        """Return how far an iteration has moved the messages that this one reports on."""
        return 0.0

    def members(self, message: Tree) -> tuple[int, ...] | None:
        """Return whose message this is, where one edge serves a graph's members in turn."""
        return None

    def route(self, message: Tree) -> Route | None:
        """Return the graph's edges that a message takes; None if the name of its own edge tells."""
        return None

    def in_run(self, axes: Axes, workspace: Workspace, place: Mapping[str, Any]) -> "Family":
        """Return the family that reads a message at a place, in a run on data with these labels."""
        return self

    def before(self, send: Send, inputs: Tree) -> "xr.Dataset | None":
        """Return, labelled, the mixture that a message approximates; None if there is none."""
        return None

    def given(self, other: Tree) -> "Family":
        """Return the family that reads messages relative to one on the edge `against`."""
        return self

    def restated(self, message: Tree, family: "Family", anchor: Tree) -> Tree:
        """Return a relative message in terms of another `anchor`, which is of `family`."""
        return message


class Arrays(Family):
    """Messages that are just arrays. `parts` names and labels them; by default their fields do."""

    def __init__(self, parts: Callable[[Tree], Mapping[Any, Any]] | None = None) -> None:
        self._parts = parts or _by_field

    def label(self, message: Tree) -> "xr.Dataset":
        """Return the arrays as `parts` gives them."""
        found = self._parts(message)
        return dataset(found) if isinstance(found, dict) else copy.deepcopy(found)  # type: ignore[return-value]


def family_of(edge: Edge, position: Mapping[str, int] | None = None) -> Family:
    """Return the family of an edge's messages, whatever it was given as its ``view``."""
    view = edge.view
    if isinstance(view, Family):
        return view
    return Arrays(view and (lambda message: view(message, position or {})))


def scalar(name: str, kind: Callable[[Any], Any] = float) -> Family:
    """Return the family of one number, shown as the part `name`."""
    return Arrays(lambda value: {name: kind(value)})


def observation(variable: Variable) -> Family:
    """Return the family of one step of a variable's data."""

    def parts(value: Array) -> dict[str, Any]:
        if variable.kind == "discrete":
            return {"value": variable.labels[int(value)] if value >= 0 else None}
        return {"value": labelled(value, (), Axes(), [Axis(variable.name, variable.labels)])}

    return Arrays(parts)


def _by_field(message: Tree) -> dict[str, Any]:
    found = {}
    for path, leaf in tree.named(message):
        name = "_".join(path) or "value"
        found[name] = ([f"{name}_{axis}" for axis in range(np.ndim(leaf))], np.array(leaf))
    return found


def _degenerate(message: Tree) -> Iterator[Array]:
    """Yield flags for the flat directions and the empty tables anywhere in a message."""
    marks: Iterable[Array] = ()
    if isinstance(message, Gaussian | Moments | Rooted):
        marks = [message.free]
    elif isinstance(message, Root):
        marks = [message.flat]
    elif isinstance(message, Potential):
        yield np.all(message.values == -np.inf)
    elif isinstance(message, tuple | list):
        for part in message:
            yield from _degenerate(part)
    yield from (each != 0 for each in marks if each is not None)


def _same(one: Any, other: Any) -> bool:
    return np.array_equal(np.ravel(one), np.ravel(other))
