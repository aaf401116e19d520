"""The forward message that leaves a series' last step, which a forecast starts from."""

from typing import NamedTuple

from factorgraph.data.problem import Problem
from factorgraph.engine.program import Edge, Send, Step
from factorgraph.engine.tree import Array
from factorgraph.engine.workspace import Workspace
from factorgraph.layout.sliced.messages import Forward
from factorgraph.layout.sliced.slices import Frontier
from factorgraph.schedules.chain.binding import ChainBinding
from factorgraph.variables import TIME


class LastMessage(NamedTuple):
    """A message about a frontier, as the `arrays` of a tree `like`. They lead with the `batch`.

    `shared` tells whether the batch has one covariance, and `compiled` whether a kernel ran.
    """

    frontier: Frontier
    like: Forward
    arrays: list[Array]
    batch: tuple[str, ...]
    shared: bool
    compiled: bool


class Ending:
    """Where a pass leaves its last forward message, and any `steps` that it takes to keep it.

    `overwritten` says that the backward pass may reuse the room of the forward messages.
    """

    def __init__(self, chain: ChainBinding, overwritten: bool) -> None:
        self._chain, self._frontier = chain, chain.phases[-1].after
        message, batch = chain.context.store.forward(self._frontier), chain.grounding.batch
        self._edge, self.steps = message.edge, list[Step]()
        in_turn = batch and not chain.shared  # the members use one room
        if (in_turn or overwritten) and any(message.edge.like):
            self._edge = Edge(
                f"last {self._edge.name}", self._edge.like, batch, view=self._edge.view
            )
            keep = Send("keep", lambda x: x, [message], self._edge, bookkeeping=True)
            self.steps = [chain.at_end(keep)]
        self._timed = TIME in self._edge.dims

    def read(self, problem: Problem, workspace: Workspace) -> LastMessage:
        """Return the message from a finished run."""
        chain, arrays = self._chain, workspace.arrays.get(self._edge, [])
        if self._timed:
            last = problem.axes.sizes[TIME] - 1
            arrays = [each[last % len(each)].copy() for each in arrays]
        batch, compiled = chain.grounding.batch, chain.runner.compiled
        shared = chain.shared == batch
        return LastMessage(self._frontier, self._edge.like, arrays, batch, shared, compiled)
