"""The sum-product algorithm as the textbook has it, and orders of its messages that users write."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.program import Edge, Program, Send, Step, scanned
from factorgraph.engine.tree import Tree
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import ScheduleError, inner_iterations
from factorgraph.families import listed
from factorgraph.results.beliefs import Belief
from factorgraph.results.posterior import PerProblem
from factorgraph.schedules.base import Binding, Rerun, Schedule
from factorgraph.schedules.loopy import inspection, naming
from factorgraph.schedules.loopy.binding import explanation
from factorgraph.schedules.loopy.edge_sends import EdgeSends, UnrolledRunner, layout_key
from factorgraph.schedules.loopy.edges import NetworkEdge, ends
from factorgraph.schedules.loopy.results.posterior import LoopyPosterior, Termination, check
from factorgraph.schedules.loopy.results.state import NetworkState
from factorgraph.schedules.loopy.rules.matching import Mixed
from factorgraph.variables import Ref, Variable

if TYPE_CHECKING:
    import xarray as xr

    from factorgraph.stepping.cursor import Cursor


@dataclass(frozen=True)
class SumProduct(Schedule):
    """Exact beliefs on a tree, by one message each way along every edge: inward, then outward.

    It takes discrete and linear Gaussian factors, and writes time and plates out. An observed
    variable cuts any loop through it; another loop is refused. Under `factorgraph.most_probable`
    it is max-product. It is made for reading, and the other exact schedules are far faster.
    """

    smooths = True

    def bind(self, problem: Problem) -> "SumProductBinding":
        """Return sum-product."""
        return self._bind(problem, by_max=False)

    def bind_joint(self, problem: Problem, refs: Sequence[Ref]) -> "SumProductBinding":
        """Return sum-product, whose messages give the joint beliefs within each factor."""
        return self.bind(problem)

    def bind_best(self, problem: Problem) -> "SumProductBinding":
        """Return max-product, with reals integrated out."""
        return self._bind(problem, by_max=True)

    def _bind(self, problem: Problem, by_max: bool) -> "SumProductBinding":
        problem.require_inputs()
        key = (SumProduct, by_max, *layout_key(problem))
        return problem.template.bound(key, lambda: SumProductBinding(self, problem, by_max))


class EdgePosterior(LoopyPosterior):
    """Beliefs from the messages on single edges. `unsent` names any that the evidence lacks."""

    def __init__(self, state: NetworkState, exact: bool, unsent: Sequence[str] = ()) -> None:
        super().__init__(Termination(state, np.ones(1), *np.zeros((3, 1))), exact, True)
        self._unsent = unsent

    @functools.cached_property
    def log_evidence(self) -> PerProblem:
        """The log probability of the data: a float, or a DataArray over a batch."""
        if self._unsent:
            raise ScheduleError(
                f"The evidence needs every factor's messages. Send {listed(self._unsent)} too."
            )
        return super().log_evidence


class EdgeBinding(Binding):
    """A program of the sends of some `edges`."""

    edges: EdgeSends

    def belief_so_far(
        self, cursor: "Cursor", variable: Variable, position: Mapping[str, int], rerun: Rerun
    ) -> Belief:
        """Return the product of the messages that have reached a variable."""
        state = self.edges.state(cursor.problem, cursor.workspace)
        return EdgePosterior(state, exact=False)[variable.name]

    def message_between(
        self, cursor: "Cursor", sender: Any, receiver: Any, position: Mapping[str, int]
    ) -> "xr.Dataset":
        """Return the message that was last sent along an edge of the graph."""
        problem, edges, arrays = cursor.problem, self.edges, cursor.workspace.arrays
        member, place = inspection.split(problem, position)
        named, to_variable = edges.index.one(sender, receiver, place)
        edge, at = edges.index.in_network(named), np.unravel_index(member, problem.batch_shape)
        held = edge and edges.held(edge, to_variable)

        def read(own: Edge) -> np.ndarray | None:
            return arrays[own][0][at] if own in arrays else None

        if edge is None or held is None:
            state = edges.state(problem, cursor.workspace)
            return inspection.at_observed(state, edges.index, named, to_variable, member)
        if not to_variable and held not in self.program.written:
            return inspection.shown(held.view, edges.product(edge, read))
        batch = dict(zip(problem.batch, map(int, at), strict=True))
        if not cursor.sites.last_write([held], batch, cursor.at):
            raise ScheduleError(f"No message has been sent on {held.name} yet. Go on with until().")
        return inspection.shown(held.view, read(held))


class SumProductBinding(EdgeBinding):
    """The two passes over a tree."""

    def __init__(self, schedule: SumProduct, problem: Problem, by_max: bool) -> None:
        self.schedule, self.edges = schedule, (edges := EdgeSends(problem, by_max))
        edges.require_room()
        _require_exact(edges)
        inward = _inward(edges)
        outward = [(edge, not to_variable) for edge, to_variable in reversed(inward)]
        steps = [
            (edges.to_variable if to_variable else edges.to_factor)(edge, pass_name=name)
            for name, order in (("inward", inward), ("outward", outward))
            for edge, to_variable in order
        ]
        self.runner = UnrolledRunner(Program(scanned(problem.batch, steps + edges.beliefs())))

    def load(self, problem: Problem) -> Workspace:
        """Return a workspace that holds the data and the factors' numbers."""
        return self.edges.workspace(self.runner, problem, problem.axes.sizes, {})

    def result(self, problem: Problem, workspace: Workspace) -> Any:
        """Return the posterior, or for max-product the explanation."""
        state = self.edges.state(problem, workspace)
        check(state, True)
        if not state.network.by_max:
            return EdgePosterior(state, exact=True)
        with inner_iterations():
            return explanation(state, self.schedule.infer, True, True)


class WrittenOrder(EdgeBinding):
    """The sends that a user's schedule asks for, by their two ends.

    The schedule is written twice. The first time shows which messages to factors it sends, so that
    the second time the factors can read just those.
    """

    key = staticmethod(layout_key)

    def __init__(self, problem: Problem) -> None:
        problem.require_inputs()
        self.edges, self._template = EdgeSends(problem), problem.template
        self._stored: set[NetworkEdge] = set()
        self._exact = False

    def sends(self, sender: Any, receiver: Any, position: Mapping[str, int]) -> list[Send]:
        """Return the sends along the edges between two ends. Those to the past go last first."""
        edges, (_, ref, _) = self.edges, ends(self._template, sender, receiver)
        named, to_variable = edges.index.named(sender, receiver, position)
        found = [edge for each in named if (edge := edges.index.in_network(each))]
        if to_variable:
            order = reversed(found) if ref.delay else found
            return [edges.to_variable(edge, self._stored) for edge in order]
        return [edges.to_factor(edge) for edge in found]

    def rehearsed(self) -> None:
        """Note that the schedule has been written once."""
        self._stored = {edge for edge, to_variable in self.edges.sent.values() if not to_variable}

    def completed(self, steps: Sequence[Step], sizes: Mapping[str, int]) -> list[Step]:
        """Return the steps, after the messages of any priors and readings that they leave out."""
        edges, written = self.edges, Program(steps).written
        leaves = [
            edges.to_variable(edge, (), bookkeeping=True)
            for k, around in enumerate(edges.around)
            for edge in around
            if not edges.observed[k] and edges.held(edge, True) not in written
            if edge.rule_group.rule.exact and all(edges.observed[x.cluster] for x in edge.others)
        ]
        steps = [*leaves, *steps]
        self._exact = not edges.network.matches and edges.complete(steps, sizes)
        return steps + edges.beliefs()

    def running(self, program: Program) -> UnrolledRunner:
        """Take the finished program, and return its runner."""
        self.runner = UnrolledRunner(program)
        return self.runner

    def load(
        self,
        problem: Problem,
        sizes: Mapping[str, int] | None = None,
        given: Mapping[Edge, Tree] | None = None,
    ) -> Workspace:
        """Return a workspace for the program, whose other dimensions and inputs are given."""
        return self.edges.workspace(self.runner, problem, sizes or problem.axes.sizes, given or {})

    def result(self, problem: Problem, workspace: Workspace) -> EdgePosterior:
        """Return the products of the messages. They are exact if the order was complete."""
        state = self.edges.state(problem, workspace)
        unsent = [edge.name for edge in self.edges.needed if edge not in self.program.written]
        check(state, not unsent)
        return EdgePosterior(state, self._exact, unsent)


def _require_exact(edges: EdgeSends) -> None:
    """Raise unless every message is a table or a Gaussian, or goes to a reading that is missing."""
    layout = edges.layout
    for rule_group in edges.network.changing:
        reals = [k for k in rule_group.clusters.ravel().tolist() if k >= 0 and layout.size[k]]
        ends = all(len(edges.around[k]) == 1 for k in reals)
        if not rule_group.rule.exact and not (isinstance(rule_group.rule, Mixed) and ends):
            raise ScheduleError(
                f"The messages of {rule_group} are neither tables nor Gaussians, which "
                "SumProduct needs. Use schedules.Exact() for mixtures, or "
                "schedules.ExpectationPropagation(), which matches their moments."
            )


def _inward(edges: EdgeSends) -> list[tuple[NetworkEdge, bool]]:
    """Return each edge, and whether its factor sends, from the leaves to a tree's last variable.

    An observed variable is a leaf of each of its factors.
    """
    layout, order = edges.layout, list[tuple[NetworkEdge, bool]]()
    times = layout.sites.steps[layout.leaders]
    roots = np.lexsort((np.arange(layout.count), times, ~edges.observed))[::-1].tolist()
    reached: dict[tuple[Any, int], NetworkEdge] = {}
    for root in roots:
        for first in reversed(edges.around[root]):
            # Going down from the root, last things first, lists the messages in reverse.
            pending = [] if first[:2] in reached else [(first, True)]
            while pending:
                order.append(pending.pop())
                edge, to_variable = order[-1]
                if to_variable:
                    if edge[:2] in reached:
                        raise _loop(edges, edge, reached[edge[:2]])
                    reached[edge[:2]] = edge
                    pending += [(other, False) for other in edge.others]
                elif not edges.observed[edge.cluster]:
                    pending += [(x, True) for x in edges.around[edge.cluster] if x != edge]
    return order[::-1]


def _loop(edges: EdgeSends, one: NetworkEdge, other: NetworkEdge) -> ScheduleError:
    name = naming.factor_name(one.rule_group, one.factor, edges.index.names)
    through = listed(edges.layout.name(edge.cluster) for edge in (other, one))
    return ScheduleError(
        f"SumProduct needs a tree, and this graph has a loop through {name} and {through}. Use "
        "schedules.JunctionTree() for exact beliefs, or schedules.Loopy() to iterate messages."
    )
