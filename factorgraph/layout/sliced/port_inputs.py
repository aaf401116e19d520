"""The edges that carry data and coefficients into a chain, and the values of a factor's ports."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.program import Access, Edge, Shift
from factorgraph.engine.tree import Array, Spec
from factorgraph.engine.wiring import Derived
from factorgraph.expressions import Coefficient
from factorgraph.families import observation
from factorgraph.layout.sliced.grounding import Grounding, Instance, Option, Slot
from factorgraph.messages.discrete import Axes, align
from factorgraph.messages.gaussian import Gaussian
from factorgraph.ports import one_of, port_values
from factorgraph.variables import Ref


class PortInputs:
    """Makes each input edge on first use, and remembers how to fill it from a problem."""

    def __init__(self, grounding: Grounding) -> None:
        self.grounding = grounding
        self._looped = (*grounding.batch, grounding.along)
        self._edges: dict[Any, Edge] = {}
        self._loaders: dict[Edge, Callable[[Problem], Array]] = {}

    def load(self, problem: Problem, without: Collection[Edge] = ()) -> dict[Edge, Array]:
        """Return the array of every input edge."""
        return {
            edge: loader(problem) for edge, loader in self._loaders.items() if edge not in without
        }

    def edge(self, key: Any, make: Callable[[], Edge], loader: Callable[[Problem], Array]) -> Edge:
        """Return the input edge kept under `key`, making it if there is none."""
        if key not in self._edges:
            self._edges[key] = make()
            self._loaders[self._edges[key]] = loader
        return self._edges[key]

    def kept(self, key: Any) -> Edge | None:
        """Return the input edge of a coefficient or other key; None if nothing reads it."""
        return self._edges.get(key)

    def data(self, slot: Slot) -> Access:
        """Return a slot's data: components with NaN in the gaps, or a state code."""
        name = slot.name
        variable = self.grounding.template.variables[name]
        dims = (*self.grounding.observed[name].batch, *variable.over)
        like = Spec((), int) if variable.kind == "discrete" else Spec((variable.size,))
        view = observation(variable)
        edge = self.edge(
            name, lambda: Edge(f"data {name}", like, dims, view=view), lambda p: p.values[name]
        )
        return self._at(edge, slot)

    def seen(self, slot: Slot) -> Derived | Access:
        """Return which components of a real slot have data."""
        name, (batch, gaps) = slot.name, self.grounding.observed[slot.name]
        if gaps == "any" or not batch:
            return Derived(lambda reading: ~np.isnan(reading), self.data(slot))
        over = self.grounding.template.variables[name].over
        edge = self.edge(
            ("seen", name),
            lambda: Edge(f"seen {name}", Spec((slot.size,), bool), over),
            lambda problem: ~np.isnan(problem.values[name][(0,) * len(batch)]),
        )
        return self._at(edge, slot)

    def states(self, slot: Slot, modes: Axes) -> Any:
        """Return a discrete slot's states as integers, along its own axis if it is a mode."""
        if slot in modes:
            return align(np.arange(slot.size), (slot,), modes)
        return Derived(lambda code: np.reshape(code, (1,) * len(modes)), self.data(slot))

    def ports(
        self,
        instance: Instance,
        modes: Axes,
        beliefs: Mapping[Slot, Any],
        without: str | None = None,
    ) -> dict[str, Any]:
        """Return an instance's ports as its rules take them, given the hidden reals' Gaussians."""
        atom = functools.partial(self.value, instance, modes, beliefs)
        return port_values(instance.factor, atom, without, Derived)

    def stacked(
        self,
        members: Sequence[Instance],
        modes: Axes,
        beliefs: Mapping[Slot, Any],
        without: str | None = None,
    ) -> dict[str, Any]:
        """Return the `ports` of several instances of one factor, along a new first axis."""

        def atom(which: Any) -> Any:
            if isinstance(which, Coefficient):
                refs, own = which.selectors, set(which.values.dims) - set(self._looped)
            else:
                refs, own = (which,), set()
            same = not own and all(
                each.options[r] == members[0].options[r] for each in members for r in refs
            )
            values = [
                self.value(each, modes, beliefs, which) for each in members[: 1 if same else None]
            ]
            return Derived(_stack, values)

        return port_values(members[0].factor, atom, without, Derived)

    def value(self, instance: Instance, modes: Axes, beliefs: Mapping[Slot, Any], atom: Any) -> Any:
        """Return the value of one of an instance's coefficients or references."""
        if isinstance(atom, Coefficient):
            return self._coefficient(instance, atom, modes)
        options = instance.options[atom]
        if atom.variable.kind == "discrete":
            return self.states(options[0].slot, modes)
        padded = functools.partial(_padded, len(modes))
        if instance.factor.counts and atom.variable.name in self.grounding.observed:
            beliefs = {} if atom is instance.factor.defines else beliefs  # it skips its own gaps
        values = [beliefs.get(slot) or Derived(padded, self.data(slot)) for slot, _ in options]
        if not options[0].conditions:
            return values[0]
        return Derived(
            _either, values, [self._holds(instance, atom, each, modes) for each in options]
        )

    def _at(self, edge: Edge, slot: Slot) -> Access:
        grounding = self.grounding
        plates = grounding.spelled(grounding.template.variables[slot.name])
        step = Shift(-(slot.lag or 0)) if slot.pin is None else slot.pin
        return edge.at({**dict(zip(plates, slot.member, strict=True)), grounding.along: step})

    def _holds(self, instance: Instance, ref: Ref, option: Option, modes: Axes) -> list[Derived]:
        found = []
        for by, member in option.conditions:
            if isinstance(by, Ref):
                picked = self.states(instance.options[by][0].slot, modes)
            else:
                picked = self._index(instance, ref, by)
            found.append(Derived(np.equal, picked, member))
        return found

    def _index(self, instance: Instance, ref: Ref, index: Any) -> Edge:
        plate = next(dim for dim, at in ref.picks.items() if at is index)
        wrapped = np.asarray(index) % self.grounding.sizes[plate]
        edge = Edge(f"index of {ref}", Spec((), int), (instance.factor.index_dim(index),))
        return self.edge((ref, plate), lambda: edge, lambda _: wrapped)

    def _coefficient(self, instance: Instance, which: Coefficient, modes: Axes) -> Derived:
        dims = which.values.dims
        looped = [i for i, dim in enumerate(dims) if dim in self._looped]
        like = Spec(tuple(n for i, n in enumerate(which.values.array.shape) if i not in looped))

        def loader(problem: Problem) -> Array:
            array = problem.number(which)
            return np.moveaxis(array, looped, range(len(looped))) if looped else array

        name = f"{which} of {instance.factor}"
        edge = self.edge(which, lambda: Edge(name, like, tuple(dims[i] for i in looped)), loader)
        member = tuple(instance.member[dim] for dim in dims if dim not in self._looped)
        picks = tuple(self.states(instance.options[ref][0].slot, modes) for ref in which.selectors)
        if picks:
            return Derived(lambda array, states: array[(*member, ...)][states], edge, picks)
        return Derived(lambda array: _padded(len(modes), array[(*member, ...)]), edge)


def _stack(values: list[Any]) -> Any:
    return values[0] if isinstance(values[0], Gaussian) else np.stack(values)


def _padded(rank: int, array: Array) -> Array:
    return np.reshape(array, (1,) * rank + array.shape)


def _either(values: list[Any], conditions: list[list[Array]]) -> Any:
    """Return the value whose conditions all hold."""
    return one_of(values, [functools.reduce(np.logical_and, tests) for tests in conditions])
