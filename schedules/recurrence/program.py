"""The step of a recurrence, as a program that is run once for each update."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.engine.program import Access, Edge, Program, Repeat, Scan, Send, Step, scanned
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.engine.wiring import wire
from factorgraph.families import scalar
from factorgraph.layout.sliced.messages import Joint
from factorgraph.schedules.recurrence.rings import Rings
from factorgraph.variables import TIME

#: Stands for the end of a phase that has none.
FOREVER = 2**62
P = TypeVar("P", bound="StepProgram")


class Phase(NamedTuple):
    """What is sent at each of some steps. The last phase of a recurrence ends at `FOREVER`.

    A new step fails unless all of `finite` is finite, and none of `gappy` is infinite. Both list
    arguments as `wire` takes them. Checking within the program spares an update any look at values.

    An update visits its new steps or, given a `reach`, the newest and so many before it.
    """

    steps: range
    body: Sequence[Step]
    finite: Sequence[Any] = ()
    gappy: Sequence[Any] = ()
    reach: int | None = None
    reverse: bool = False


class Repeated(NamedTuple):
    """Phases that an update runs again and again, along `dim`, until an edge is true.

    If it never is, the stream calls `warn`.
    """

    dim: str
    phases: Sequence[Phase]
    until: Edge
    warn: Callable[[], None]


class Readout(NamedTuple):
    """Where a belief lies: ``gather(one message of each edge)`` gives its arrays over `dims`."""

    dims: tuple[str, ...]
    edges: Sequence[Edge]
    gather: Callable[[Sequence[Tree]], Joint]


class StepProgram:
    """Phases of sends, moved onto rings. It holds no numbers, so streams of one graph share it.

    An edge over time keeps only its latest steps. Any other that is written carries its message
    from step to step.

    Parameters
    ----------
    problem
        The form of the data.
    phases
        In the order in which an update runs them.
    data
        The edge of each variable that may have data, with its name.
    load
        Returns the message of every other edge that is read and never written.
    readouts
        By the name of a variable, or those of several references joined with commas.
    total, evidence
        The edges of the log evidence so far, and of each step's. Either may be None.
    batch
        The dimensions of independent problems, which are looped over; by default the problem's.
    depth, window
        How many steps to keep of the data, and of the other edges over time.
    varying
        The edges from `load` that take a value at each step, each with a number as its key.
    constants
        Any edges besides those from `load` that `Recurrence.numbers` gives.
    sizes
        The lengths of any dimensions that the problem lacks, such as iterations.
    exact
        Whether nothing is approximated.
    needs_inputs
        Whether a step fails unless every input that it reads has been given.

    Attributes
    ----------
    rows
        The ring that takes each step's data, by name, or a varying edge's message, by number.
    fixed
        The edges of data that do not move with time, by name and step (None if it has no steps).
    faults
        Nonzero after a run in which a step failed.
    loops
        The phase of each loop over time.
    repeated
        The phases that are `Repeated`.
    inputs
        For the steps of each phase, the inputs that it needs.
    deferred
        The inputs that no step reads until the next, so that giving one changes no belief.
    smooths
        Whether a backward pass revises the window. If not, a lagged belief is read out at the
        newest step, as the belief about ``x.lag(k)``.
    horizon, settled
        The first step that the program does not reach, and the first from which runs are all alike.
    interpreted
        How many updates have run in NumPy, in any stream.
    """

    def __init__(
        self,
        problem: Problem,
        phases: Sequence[Phase | Repeated],
        data: Mapping[Edge, str],
        load: Callable[[Problem], dict[Edge, Tree]],
        readouts: Mapping[str, Readout],
        *,
        total: Edge | None = None,
        evidence: Edge | None = None,
        batch: Sequence[str] | None = None,
        depth: int = 3,
        window: int = 3,
        varying: Mapping[Edge, int] | None = None,
        constants: Iterable[Edge] = (),
        sizes: Mapping[str, int] | None = None,
        exact: bool = False,
        needs_inputs: bool = True,
    ) -> None:
        self.data, self.load, self.readouts, self.exact = data, load, readouts, exact
        self.total, self.evidence, self.depth = total, evidence, depth
        self.batch = tuple(problem.batch if batch is None else batch)
        self.varying, self.sizes = varying or {}, sizes or {}
        self.faults = Edge("faults", Spec(), view=scalar("count"))
        rows: dict[Edge, Any] = {edge: name for edge, name in data.items() if TIME in edge.dims}
        rows |= self.varying
        unmoved = {*load(problem), *constants, *data, self.faults} - set(rows)
        self.rings = rings = Rings(rows, unmoved, self.batch, depth, window)
        variables = problem.template.variables
        inputs = {e: n for e, n in data.items() if needs_inputs and variables[n].kind == "input"}
        self.inputs: dict[range, list[tuple[str, Access]]] = {}
        self.loops: dict[Scan, Phase] = {}
        steps = scanned(self.batch, self._loops(phases, inputs))
        self.runner = Runner(Program(steps, recurring=True))
        self.rows = {key: rings[edge] for edge, key in rows.items()}
        self.fixed: dict[Any, Edge] = dict(rings.pinned)
        self.fixed |= {(name, None): edge for edge, name in data.items() if edge not in rows}
        refs = problem.template.refs
        self.deferred = {
            name
            for edge, name in inputs.items()
            if edge in rows and all(ref.delay or ref.step is not None for ref in refs[name])
        }
        self.repeated = [phase for phase in phases if isinstance(phase, Repeated)]
        once = [phase for phase in phases if isinstance(phase, Phase)]
        self.smooths = any(phase.reverse for phase in once)
        self.horizon = max(phase.steps.stop for phase in once)
        ends = [phase.steps.stop for phase in once if phase.steps.stop < self.horizon]
        starts = [phase.steps.start for phase in once]
        self.settled = max([*starts, *ends, *(step + 1 for _, step in rings.pinned)])
        self.settled += max(phase.reach or 0 for phase in once)
        self.interpreted = 0

    def __repr__(self) -> str:
        return str(self.runner.program)

    def _loops(self, phases: Sequence[Phase | Repeated], inputs: Mapping[Edge, str]) -> list[Step]:
        found: list[Step] = []
        for each in phases:
            if isinstance(each, Repeated):
                body = self._loops(each.phases, inputs)
                found.append(Repeat(each.dim, body, until=self.rings[each.until]))
                continue
            checks = [self._check(each, inputs)] if each.reach is None or each.finite else []
            if body := [*map(self.rings.moved, [*each.body, *checks])]:
                loop = Scan(TIME, body, reverse=each.reverse, rare=len(each.steps) == 1)
                found.append(loop)
                self.loops[loop] = each
        return found

    def _check(self, phase: Phase, inputs: Mapping[Edge, str]) -> Send:
        reads = dict.fromkeys(x for send in Program(phase.body).sends for x in send.reads)
        needed = [(inputs[access.edge], access) for access in reads if access.edge in inputs]
        self.inputs.setdefault(phase.steps, []).extend(needed)
        finite = [*phase.finite, *(access for _, access in needed)]
        return wire(
            "check", _faults, [finite, list(phase.gappy)], self.faults, add=True, bookkeeping=True
        )


def _faults(finite: Tree, gappy: Tree) -> Array:
    tests = [*(~np.isfinite(x) for x in _floats(finite)), *map(np.isinf, _floats(gappy))]
    return sum((np.where(test, 1.0, 0.0).sum() for test in tests), 0.0)


def _floats(messages: Tree) -> Iterable[Array]:
    return (leaf for leaf in tree.leaves(messages) if leaf.dtype == float)
