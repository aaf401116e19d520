"""The NumPy executor: a cursor that moves through a program one send at a time."""

import operator
from typing import NamedTuple

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.program import Access, Edge, Index, Loop, Program, Repeat, Send, Shift
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.engine.user_code.pinning import Session
from factorgraph.engine.workspace import Workspace


class Frame(NamedTuple):
    """Where the cursor stands in one loop (None for the program): the iteration and the step."""

    loop: Loop | None
    iteration: int
    step: int


class Interpreter:
    """Runs a program on a workspace. `frames` and `held` are its whole state besides the arrays."""

    def __init__(self, program: Program, workspace: Workspace) -> None:
        self.program = program
        self.workspace = workspace
        self.frames = [Frame(None, 0, 0)]
        #: The messages on local edges.
        self.held: dict[Edge, Tree] = {}

    @property
    def position(self) -> dict[str, int]:
        """The index of each loop around the cursor, by dimension."""
        return {frame.loop.dim: frame.iteration for frame in self.frames if frame.loop}

    def upcoming(self) -> Send | None:
        """Move the cursor up to the next send and return it, or None at the end."""
        frames = self.frames
        while True:
            loop, iteration, place = frames[-1]
            steps = loop.body if loop else self.program.steps
            if place < len(steps):
                step = steps[place]
                if isinstance(step, Send):
                    return step
                frames[-1] = Frame(loop, iteration, place + 1)
                if span := self.workspace.span(step):
                    frames.append(Frame(step, span[-1 if step.reverse else 0], 0))
            elif loop is None:
                return None
            else:
                iteration += -1 if loop.reverse else 1
                if iteration in self.workspace.span(loop) and not self._finished(loop):
                    frames[-1] = Frame(loop, iteration, 0)
                else:
                    frames.pop()

    def execute(self, send: Send) -> tuple[Tree, Tree]:
        """Run the upcoming send and move past it. Return its inputs and its result."""
        # Infinities are ordinary values here, and both arms of a `where` are always computed.
        with Session(self.workspace.faults), np.errstate(all="ignore"):
            return self._execute(send)

    def _execute(self, send: Send) -> tuple[Tree, Tree]:
        inputs = tree.apply(self.read, send.inputs)
        result = send.rule(*inputs)
        for access, message in zip(send.writes, tree.leaves(result, send.output), strict=True):
            self.write(access, message, send.add)
        loop, iteration, place = self.frames[-1]
        self.frames[-1] = Frame(loop, iteration, place + 1)
        return inputs, result

    def run(self) -> None:
        """Run every remaining send."""
        with Session(self.workspace.faults), np.errstate(all="ignore"):
            while send := self.upcoming():
                self._execute(send)

    def read(self, access: Access | Index) -> Tree:
        """Return a message as the cursor sees it. Later sends do not change it."""
        if isinstance(access, Index):
            return np.int64(self.position[access.dim])
        edge = access.edge
        if edge.local:
            return self.held[edge]
        found, changes = [], edge in self.program.written
        for array, index in self._cells(access):
            found.append(array[index].copy() if changes else array[index])
        return found[0] if type(edge.like) is Spec else tree.rebuild(edge.like, found)

    def write(self, access: Access, message: Tree, add: bool = False) -> None:
        """Put a message on an edge."""
        edge = access.edge
        if edge.local:
            self.held[edge] = message
            return
        values = tree.leaves(message, edge.like)
        for (array, index), value in zip(self._cells(access), values, strict=True):
            if add:
                # Some versions of NumPy read past a value that only broadcasts to the index.
                np.add.at(array, index, np.broadcast_to(value, np.shape(array[index])))
            else:
                array[index] = value

    def locate(self, access: Access) -> tuple[int, ...]:
        """Return the position of a message along each dimension of its edge."""
        position, index = self.position, []
        for dim, at in zip(access.edge.dims, access.positions, strict=True):
            if isinstance(at, Shift):
                index.append(position[at.of or dim] + at.by)
            elif isinstance(at, Access):
                found = self.read(at)
                index.append(found if np.ndim(found) else int(found))
            else:
                index.append(at if at >= 0 else self.workspace.sizes[dim] + at)
        return tuple(index)

    def _cells(self, access: Access) -> list[tuple[Array, tuple[int, ...]]]:
        """Return each array of an edge with the message's index in it; rings and shares wrap."""
        position = self.locate(access) if access.positions else ()
        arrays = self.workspace.arrays[access.edge]
        return [(array, tuple(map(operator.mod, position, array.shape))) for array in arrays]

    def _finished(self, loop: Loop) -> bool:
        return isinstance(loop, Repeat) and loop.until is not None and self.read(loop.until.at())
