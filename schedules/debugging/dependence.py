"""Which observations a message depends on."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.series import MISSING
from factorgraph.engine.program import Access, Edge, Index, Loop, Program, Scan, Send, Step
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Array, Spec
from factorgraph.results.beliefs import labelled
from factorgraph.stepping.cursor import Cursor, Sent
from factorgraph.stepping.sites import AFTER, Address

if TYPE_CHECKING:
    import xarray as xr

#: Where a schedule folds data into other arrays, up to this many entries are told apart.
MOST_PROBED = 256


class Reachability:
    """A program run backwards on one flag for each message: is it needed for a chosen one?

    It is a program like any other, so that a long one compiles.
    """

    def __init__(self, cursor: Cursor) -> None:
        self._cursor, program = cursor, cursor.program
        self._spans: dict[Loop, range] = {}
        self._given: dict[Edge, Any] = {}
        # Where a position is computed in the run, one flag stands for the whole dimension.
        vague = {
            (access.edge, dim)
            for send in program.sends
            for access in (*send.reads, *send.writes)
            for dim, at in zip(access.edge.dims, access.positions, strict=True)
            if isinstance(at, Access) and not self._is_given(at)
        }
        self.flags: dict[Edge, Edge] = {}
        for edge in program.edges:
            dims = tuple(dim for dim in edge.dims if (edge, dim) not in vague)
            self.flags[edge] = Edge(edge.name, Spec(), dims, ring=edge.ring, fill=0.0)

    def needs(self, address: Address) -> dict[Edge, np.ndarray]:
        """Return, for each stored edge, which of its first contents reach an address."""
        cursor, workspace = self._cursor, self._cursor.workspace
        site = cursor.sites[address]
        self._target = Edge("target", Spec((len(site.loops),), int))
        self._given[self._target] = [abs(int(turn)) for turn in address[1::2]]
        self._site = site
        runner = Runner(Program(self._mirrored(cursor.program.steps, ())))
        mirrored = runner.workspace(workspace.sizes, self._given)
        mirrored.spans.update(self._spans)
        runner.run(mirrored, cursor.compiled)
        return {
            edge: mirrored[flag] > 0
            for edge, flag in self.flags.items()
            if not edge.local and flag in mirrored.arrays
        }

    def _mirrored(self, steps: Sequence[Step], places: tuple[int, ...]) -> list[Step]:
        found: list[Step] = []
        for place, step in reversed(list(enumerate(steps))):
            here = (*places, place)
            if here > self._site.places and places == ():
                continue
            if isinstance(step, Loop):
                loop = Scan(step.dim, self._mirrored(step.body, here), reverse=not step.reverse)
                self._spans[loop] = self._cursor.workspace.span(step)
                found.append(loop)
            else:
                found += self._reflected(step, here == self._site.places)
        return found

    def _reflected(self, send: Send, target: bool) -> list[Send]:
        """Pass a send's flag to its inputs, and clear it, since it overwrote what was there."""
        outputs, needed = [*map(self._flag, send.writes)], Edge("needed")
        at = [[Index(dim) for dim in self._site.dims], self._target] if target else []
        sends = [Send("gather", _needed, [outputs, *at], needed)]
        if not send.add:
            pairs = zip(outputs, send.writes, strict=True)
            sure = [flag for flag, access in pairs if flag.edge.dims == access.edge.dims]
            sends += [Send("clear", lambda flag: 0 * flag, [each], each) for each in sure]
        for each in map(self._flag, send.reads):
            sends.append(Send("pass on", np.maximum, [each, needed], each))
        return sends

    def _flag(self, access: Access) -> Access:
        return self.flags[access.edge].at(
            dict(zip(access.edge.dims, access.positions, strict=True))
        )

    def _is_given(self, lookup: Access) -> bool:
        """Tell whether a lookup reads only what was loaded, and if so keep that for the mirror."""
        inner = (self._is_given(at) for at in lookup.positions if isinstance(at, Access))
        if lookup.edge in self._cursor.program.written or not all(inner):
            return False
        self._given[lookup.edge] = self._cursor.workspace[lookup.edge]
        return True


def _needed(
    outputs: list[Array], indices: Sequence[Array] | None = None, target: Any = None
) -> Any:
    flags = [np.max(each) for each in outputs]
    if indices is not None:
        misses = sum((abs(index - target[k]) for k, index in enumerate(indices)), 0)
        flags.append(np.where(misses == 0, 1.0, 0.0))
    return np.max(np.stack(flags))


def depends_on(cursor: Cursor, sent: Sent) -> "xr.Dataset":
    """Return, for each variable with data, which of its entries reach a message."""
    import xarray as xr

    problem, message = cursor.problem, sent.writes[0]
    needs = Reachability(cursor).needs(sent.address)
    if (other := cursor.sites.against(message.edge)) is not None:
        # A likelihood is the message over this other one, so what they share divides out.
        divisor = cursor.sites.last_write([other], message.place, (AFTER,))
        assert divisor is not None
        shared = Reachability(cursor).needs(divisor[0])
        needs = {edge: flags & ~shared.get(edge, np.False_) for edge, flags in needs.items()}
    found = {}
    for name in problem.values:
        dims, seen = problem.dims_of(name), problem.present(name)
        changed = _changed(cursor, name, ..., needs)
        reached: Any
        if all(edge.dims == dims and x.shape == seen.shape for edge, x in changed.items()):
            reached = np.any(list(changed.values()), 0)
        elif seen.size > MOST_PROBED:
            reached = np.True_
        else:
            probes = [_changed(cursor, name, at, needs) for at in np.ndindex(seen.shape)]
            reached = np.reshape(list(map(bool, probes)), seen.shape)
        found[name] = labelled(reached & seen, dims, problem.axes)
    return xr.Dataset(found)


def _changed(
    cursor: Cursor, name: str, entries: Any, needs: Mapping[Edge, np.ndarray]
) -> dict[Edge, np.ndarray]:
    """Return which needed messages are loaded differently once some data have other values."""
    problem = cursor.problem
    values, variable = problem.values[name].copy(), problem.template.variables[name]
    old = values[entries]
    if variable.kind == "discrete":
        values[entries] = np.where(old == MISSING, old, (old + 1) % variable.size)
    else:
        values[entries] = old + np.maximum(abs(old), 1.0)
    other = cursor.binding.load(
        dataclasses.replace(problem, values={**problem.values, name: values})
    )
    first, found = cursor.loaded().arrays, dict[Edge, np.ndarray]()
    for edge, needed in needs.items():
        pairs = zip(first[edge], other.arrays[edge], strict=True)
        for mine, its in pairs if needed.any() else ():
            differs = (mine != its) & ((mine == mine) | (its == its))
            whole = needed.ndim < len(edge.dims)
            flags = needed & differs.any(None if whole else tuple(range(needed.ndim, mine.ndim)))
            if flags.any():
                found[edge] = flags | found.get(edge, np.False_)
    return found
