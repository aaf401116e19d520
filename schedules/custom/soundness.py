"""Checks on a user's program: its form, its results, and a dry run that finds unsent messages."""

import dataclasses
import functools
import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.program import Access, Edge, Index, Loop, Program, Repeat, Send, Shift, Step
from factorgraph.engine.tree import Tree, leaves
from factorgraph.engine.user_code.auditing import unguarded
from factorgraph.errors import ScheduleError, UnknownNameError

Place = tuple[int, ...]


def program_of(steps: Any, author: object) -> Program:
    """Return what a user's function gave as a program, or say what is wrong with it."""
    steps = steps.steps if isinstance(steps, Program) else steps
    pending = [steps]
    for body in pending:
        if not isinstance(body, list | tuple):
            raise ScheduleError(f"{author} must give a list of sends and loops, not {body!r}.")
        for step in body:
            if isinstance(step, Loop):
                pending.append(step.body)
            elif not isinstance(step, Send):
                raise ScheduleError(f"{author} gave {step!r}, which is neither a Send nor a loop.")
            elif not step.writes or not all(
                isinstance(leaf, Access | Index) for leaf in leaves((step.inputs, step.output))
            ):
                raise ScheduleError(
                    f"The send {step.label!r} must read edges and write at least one. Put "
                    "constants in its rule."
                )
    return Program(steps)


def iterations(program: Program) -> dict[str, int]:
    """Return the sizes of the dimensions that only `Repeat` loops bring, from their `stop`."""
    found: dict[str, int] = {}
    for loop in program.loops:
        if isinstance(loop, Repeat) and loop.stop is not None and loop.stop > 0:
            found[loop.dim] = max(found.get(loop.dim, 0), loop.stop)
    return found


def checked(send: Send) -> Send:
    """Return a user's send, refusing a rule that does not fit its inputs or its output."""
    try:
        inspect.signature(unguarded(send.rule), follow_wrapped=False).bind(*send.inputs)
    except TypeError as error:
        raise ScheduleError(
            f"The rule of {send.label!r} must take its {len(send.inputs)} inputs: {error}."
        ) from None
    except ValueError:  # a built-in function may have no signature
        pass

    @functools.wraps(send.rule)
    def rule(*inputs: Tree) -> Tree:
        result = send.rule(*inputs)
        try:
            tree.apply(_fit, send.output, result)
        except (TypeError, ValueError, KeyError):
            wanted = ", ".join(f"{a.edge.name} takes {_form(a.edge.like)}" for a in send.writes)
            raise ScheduleError(
                f"The rule of {send.label!r} gave {_form(result) if result is not None else None}, "
                f"but {wanted}."
            ) from None
        return result

    return dataclasses.replace(send, rule=rule)


def _fit(access: Access, message: Tree) -> None:
    """Raise `TypeError` or `ValueError` unless a message broadcasts to the form of its edge."""
    like = access.edge.like
    if message is None:
        raise TypeError
    if like is not None and not any(isinstance(at, Access) for at in access.positions):
        for spec, leaf in zip(leaves(like), leaves(message, like), strict=True):
            if leaf is None or np.broadcast_shapes(spec.shape, np.shape(leaf)) != spec.shape:
                raise ValueError


def _form(message: Tree) -> str:
    shapes = [str(np.shape(leaf)) for leaf in leaves(message)]
    return f"arrays of shape {' and '.join(shapes)}" if shapes else "any message"


def shortened(sizes: Mapping[str, int], *programs: Program) -> dict[str, int]:
    """Return sizes that are small, yet keep the two ends of each loop as far apart as matters."""
    reach = dict.fromkeys(sizes, 1)
    for program in programs:
        marks = [(x.dim, at or 0) for x in program.loops for at in (x.start, x.stop)]
        for access in (a for send in program.sends for a in (*send.reads, *send.writes)):
            marks += access.edge.ring.items()
            for dim, at in zip(access.edge.dims, access.positions, strict=True):
                offset = at.by if isinstance(at, Shift) else at
                marks.append((dim, offset if isinstance(offset, int) else 0))
        for dim, at in marks:
            if dim not in sizes:
                raise UnknownNameError("dimension", dim, sizes, " for a loop or an edge")
            reach[dim] = max(reach[dim], abs(at))
    return {dim: min(size, 4 * reach[dim]) for dim, size in sizes.items()}


class DryRun:
    """Follows a program without computing anything.

    Attributes
    ----------
    faults
        For each edge that is misused, what is wrong the first time.
    sent
        For each stored edge, the places that have been written; None if they are looked up.
    """

    def __init__(self, program: Program, sizes: Mapping[str, int], given: Collection[Edge]) -> None:
        self._sizes, self._given = sizes, given
        self.faults: dict[Edge, str] = {}
        self.sent: dict[Edge, dict[Place, Place] | None] = {}
        self._run(program.steps, {}, set())

    def require_sound(self, excused: Collection[Edge] = ()) -> None:
        """Raise the first fault."""
        for edge, fault in self.faults.items():
            if edge not in excused:
                raise ScheduleError(fault)

    def require_sent(self, edge: Edge, places: Collection[Place]) -> None:
        """Raise unless an edge that the result is read from was written at some places."""
        sent = self.sent.get(edge, {})
        for place in places if sent is not None else ():
            if place not in (sent or ()):
                raise ScheduleError(
                    f"The schedule never sends {edge.name}{self._where(edge.dims, place)}, which "
                    "the result is read from. Add a send that writes it."
                )

    def _run(self, steps: Sequence[Step], position: dict[str, int], held: set[Edge]) -> None:
        for step in steps:
            if isinstance(step, Send):
                for leaf in leaves(step.inputs):
                    self._read(step.label, leaf, position, held)
                for access in step.writes:
                    if step.add:
                        self._read(step.label, access, position, held)
                    self._write(step.label, access, position, held)
                continue
            for i in step.span(self._sizes)[:: -1 if step.reverse else 1]:
                inner, own = {**position, step.dim: i}, set(held)
                self._run(step.body, inner, own)
                if isinstance(step, Repeat) and step.until is not None:
                    self._read("until", step.until.at(), inner, own)

    def _read(self, label: str, access: Any, position: dict[str, int], held: set[Edge]) -> None:
        if isinstance(access, Index):
            self._index(label, f"the index of {access.dim!r}", access.dim, position)
            return
        edge, place = access.edge, self._place(label, access, position, held)
        if edge.local:
            exists = edge in held
        elif edge in self._given or edge.fill is not None:
            exists = True
        else:
            sent = self.sent.get(edge, {})
            exists = sent is None or (
                bool(sent) if place is None else sent.get(_slot(edge, place)) == place
            )
        if not exists:
            cure = "within the same turn of the loop" if edge.local else "or give the edge a fill"
            self.faults.setdefault(
                edge,
                f"The send {label!r} reads {edge.name}{self._where(edge.dims, place or ())} "
                f"before that message exists. Send it first, {cure}.",
            )

    def _write(self, label: str, access: Access, position: dict[str, int], held: set[Edge]) -> None:
        edge, place = access.edge, self._place(label, access, position, held)
        if edge.local:
            held.add(edge)
        elif place is None:
            self.sent[edge] = None
        elif (sent := self.sent.setdefault(edge, {})) is not None:
            sent[_slot(edge, place)] = place

    def _place(
        self, label: str, access: Access, position: dict[str, int], held: set[Edge]
    ) -> Place | None:
        found, edge = [], access.edge
        for dim, at in zip(edge.dims, access.positions, strict=True):
            if isinstance(at, Access):
                self._read(label, at, position, held)
                continue
            size = self._sizes[dim]
            if isinstance(at, Shift):
                found.append(self._index(label, edge.name, at.of or dim, position) + at.by)
            else:
                found.append(at + size * (at < 0))
            if not 0 <= found[-1] < size and dim not in edge.ring:
                self.faults.setdefault(
                    edge,
                    f"The send {label!r} reaches {access}, which does not exist at the "
                    f"{'start' if found[-1] < 0 else 'end'} of {dim!r}. Give that step a loop of "
                    "its own, with start= and stop=.",
                )
        return tuple(found) if len(found) == len(edge.dims) else None

    def _index(self, label: str, what: str, dim: str, position: Mapping[str, int]) -> int:
        if dim not in position:
            raise ScheduleError(
                f"The send {label!r} uses {what} outside any loop over {dim!r}. Put it in one, or "
                f"give a position with .at({dim}=0)."
            )
        return position[dim]

    def _where(self, dims: Sequence[str], place: Place) -> str:
        # The sizes are stand-ins, so a place in the later half is counted from the end.
        places = ((dim, i, self._sizes[dim]) for dim, i in zip(dims, place, strict=False))
        return "".join(f" at {dim}={i - n if n / 2 < i < n else i}" for dim, i, n in places)


def _slot(edge: Edge, place: Place) -> Place:
    pairs = zip(edge.dims, place, strict=True)
    return tuple(i % edge.ring[dim] if dim in edge.ring else i for dim, i in pairs)
