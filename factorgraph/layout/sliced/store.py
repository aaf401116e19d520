"""The edges that keep the messages between slices."""

from collections import Counter
from collections.abc import Sequence

from factorgraph.engine.program import Access, Edge, Shift
from factorgraph.engine.tree import Spec, Tree
from factorgraph.families import Family
from factorgraph.layout.sliced.families import BackwardFamily, ForwardFamily, SlotNaming
from factorgraph.layout.sliced.grounding import Grounding
from factorgraph.layout.sliced.messages import Backward, Forward, shape
from factorgraph.layout.sliced.slices import Frontier, Slice
from factorgraph.messages.discrete import Potential, Weights
from factorgraph.messages.gaussian import Moments, Root, Rooted


class Store:
    """The stored edges of a chain.

    Parameters
    ----------
    grounding, phases
        The chain and its slices.
    shared
        The batch dimensions, where the batch runs in step and shares its covariances. Otherwise
        its members run one after another and reuse the same messages' room.
    history
        How many forward messages to keep; None for all.
    """

    def __init__(
        self,
        grounding: Grounding,
        phases: Sequence[Slice],
        shared: tuple[str, ...],
        history: int | None,
    ) -> None:
        self.along, self.shared, self.history = grounding.along, shared, history
        #: Whether the forward pass maximises, and so needs no plain weights.
        self.by_max = False
        #: The shapes of any votes in a forward message.
        self.votes: Tree = None
        self.labels = SlotNaming(grounding.template)
        self._steps: Counter[Frontier] = Counter()
        self._earlier: dict[range, Frontier] = {}
        for phase, previous in zip(phases, [None, *phases], strict=False):
            self._steps[phase.after] += len(phase.steps)
            self._earlier[phase.steps] = previous.after if previous else Frontier()
        self._edges: dict[tuple[str, Frontier], Edge] = {}

    def earlier(self, phase: Slice) -> Frontier:
        """Return the frontier that reaches a phase, in the names of the slice that it left."""
        return self._earlier[phase.steps]

    def forward(self, frontier: Frontier, shift: int = 0) -> Access:
        """Return the forward message that leaves the current step, or one `shift` from it."""
        if edge := self._edges.get(("forward", frontier)):
            return edge.at({self.along: Shift(shift)})
        lead, n = shape(frontier.modes), frontier.size
        table = Spec(shape(frontier.discretes))
        weights = Potential(frontier.discretes, table, Spec(), None if self.by_max else table)
        flat = Spec((*lead, n), bool, self.shared) if frontier.flat else None
        state = Root(Spec((*lead, n)), Spec((*lead, n, n), float, self.shared), flat)
        like = Forward(weights if frontier.discretes else None, state if n else None, self.votes)
        view = ForwardFamily(self.labels, frontier)
        return self.edge("forward", frontier, like, self.history, view).at(
            {self.along: Shift(shift)}
        )

    def backward(self, frontier: Frontier, shift: int = 0) -> Access:
        """Return the backward message that reaches the current step, or one `shift` from it."""
        lead, n = shape(frontier.modes), frontier.size
        weights = Weights(frontier.discretes, Spec(shape(frontier.discretes)))
        form, matrix = Moments if lead else Rooted, Spec((*lead, n, n), float, self.shared)
        source = form(Spec((*lead, n)), matrix, matrix if frontier.flat else None)
        like = Backward(weights if frontier.discretes else None, source if n else None)
        view = BackwardFamily(self.labels, frontier, self.forward(frontier).edge)
        return self.edge("backward", frontier, like, 2, view).at({self.along: Shift(shift)})

    def edge(
        self, name: str, frontier: Frontier, like: Tree, ring: int | None, view: Family
    ) -> Edge:
        """Return the edge for one kind of message about a frontier."""
        if (name, frontier) not in self._edges:
            timed = self._steps[frontier] > 1
            slots = ", ".join(map(str, (*frontier.discretes, *frontier.reals)))
            self._edges[name, frontier] = Edge(
                f"{name}({slots})",
                like,
                (*([self.along] if timed else []), *self.shared),
                ring={self.along: ring} if ring else {},
                view=view,
            )
        return self._edges[name, frontier]
