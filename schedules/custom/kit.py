"""The edges that a written schedule is built from."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.program import Edge, Send
from factorgraph.engine.tree import Spec, Tree
from factorgraph.errors import DataError, ScheduleError, UnknownNameError
from factorgraph.families import Arrays, observation, scalar
from factorgraph.layout.sliced.families import SlotNaming
from factorgraph.messages.gaussian import Moments
from factorgraph.results.beliefs import Axis
from factorgraph.schedules import routing
from factorgraph.variables import Ref


class SendList(list[Send]):
    """Several sends from one call of `Kit.send`."""


class Kit:
    """The edges through which a written schedule gets its data and gives its results.

    The steps are written for one problem; a batch is looped over around them.

    Attributes
    ----------
    evidence
        One number, starting at zero. Add each term of the log evidence to it, with ``add=True``.
    """

    def __init__(self, problem: Problem, order: Any = None) -> None:
        #: What makes the sends of `send`, once there are any.
        self.order, self._problem = order, problem
        self._template, self._observed = problem.template, problem.observed
        self.batch, self._labels = problem.batch, SlotNaming(problem.template)
        self.loaders: dict[Edge, Callable[[Problem], Any]] = {}
        self.parameters: dict[str, Edge] = {}
        self._data: dict[str, Edge] = {}
        self.beliefs: dict[str, Edge] = {}
        self.evidence = self.edge("log evidence", Spec(), fill=0.0, view=scalar("log_evidence"))

    def edge(self, name: str, like: Tree, over: str | Sequence[str] = (), **options: Any) -> Edge:
        """Return a new stored edge, with a message for each position `over` some dimensions."""
        dims = (over,) if isinstance(over, str) else tuple(over)
        return Edge(name, like, (*self.batch, *dims), **options)

    def send(self, sender: Any, receiver: Any, **position: int) -> Send | SendList:
        """Return the sum-product message from a factor to a variable, or the other way, as a send.

        The two ends and the position are as for `Run.message`. Where several edges join the ends,
        as over time, this is a list of sends, which may stand wherever one may. They come in order
        of position, or to a lagged variable such as ``x.prev`` in reverse.

        A factor reads the messages to it that the schedule sends anywhere, and multiplies out any
        others itself. A prior or a reading whose message the schedule leaves out is sent first.
        """
        self.order = self.order or routing.for_written_order(self._problem)
        for dim, at in position.items():
            if not isinstance(at, int | np.integer):
                raise ScheduleError(f"kit.send takes an index for {dim}, not {at!r}.")
        sizes = self._problem.axes.sizes
        place = {dim: at + sizes.get(dim, 0) * (at < 0) for dim, at in position.items()}
        sends = self.order.sends(sender, receiver, place)
        return sends[0] if len(sends) == 1 else SendList(sends)

    def data(self, variable: str | Ref) -> Edge:
        """Return a variable's data: components with NaN in gaps, or a state number, -1 in gaps."""
        own = self._template.variable(variable)
        if own.name not in self._observed:
            raise DataError(f"The schedule reads the data for {own.name!r}. Give them.")
        like = Spec((), int) if own.kind == "discrete" else Spec((own.size,))
        edge = Edge(
            f"data {own.name}", like, self._problem.dims_of(own.name), view=observation(own)
        )
        edge = self._data.setdefault(own.name, edge)
        self.loaders[edge] = lambda problem: problem.values[own.name]
        return edge

    def parameter(self, name: str) -> Edge:
        """Return the whole array of a named `Parameter`, with the value that each call gives it."""
        if name not in self._template.parameters:
            raise UnknownNameError("parameter", name, self._template.parameters)
        value = self._template.parameters[name].value
        edge = self.parameters.setdefault(name, Edge(name, Spec(value.shape)))
        self.loaders[edge] = lambda problem: problem.template.laid_out(
            name, problem.parameters.get(name, value), f"Parameter {name!r}"
        )
        return edge

    def belief(self, variable: str | Ref) -> Edge:
        """Return the edge for the result about a variable: ``(mean, cov)``, or probabilities."""
        own = self._template.variable(variable)
        axis, n, labels = Axis(own.name, own.labels), own.size, self._labels

        def parts(message: Tree) -> dict[str, Any]:
            if own.kind == "discrete":
                return {"probs": labels.array(message, (), axis)}
            return labels.moments(Moments(*message), (), axis)

        like = Spec((n,)) if own.kind == "discrete" else (Spec((n,)), Spec((n, n)))
        edge = self.edge(f"belief({own.name})", like, own.over, view=Arrays(parts))
        return self.beliefs.setdefault(own.name, edge)


def refuse_belief(refs: Sequence[Ref], sent: Iterable[str]) -> NoReturn:
    """Raise the error for a belief that is not among those that a written schedule has `sent`."""
    raise ScheduleError(
        f"The schedule finds no belief about {', '.join(map(str, refs))}. It has those from "
        f"kit.belief: {', '.join(sent) or 'none'}."
    )
