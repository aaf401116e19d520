"""What a stream returns: beliefs about one step, or about a run of steps."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic

import numpy as np

from factorgraph.data.problem import Problem, missing
from factorgraph.errors import GraphError, ScheduleError
from factorgraph.indexes.axes import Axes
from factorgraph.layout.flat.linear import true_evidence
from factorgraph.layout.sliced.messages import Joint
from factorgraph.messages.discrete import Weights
from factorgraph.messages.gaussian import Moments
from factorgraph.results.beliefs import Belief, GaussianBelief
from factorgraph.results.posterior import PerProblem, Posterior, at_members, joint_axes
from factorgraph.schedules.recurrence import buffered_beliefs, readings
from factorgraph.schedules.recurrence.program import P
from factorgraph.schedules.recurrence.stepper import Stepper
from factorgraph.variables import GAP, TIME, Ref, Variable


class Snapshot(Posterior, Generic[P]):
    """The beliefs about one step of a stream, given all its data up to step `newest`.

    They have no axis of time, and later updates do not change them. A belief that the program does
    not read out, such as a joint one, is found on first access by running the step again.
    `buffer` and `before` are copies of the stepper's buffer, after and before the newest step.
    """

    converged = True
    #: The stream's time stamps up to then, where an `SDE` reads them.
    dates: Any = None

    def __init__(
        self, stepper: Stepper[P], newest: int, buffer: np.ndarray, before: np.ndarray
    ) -> None:
        # An update makes one of these, so everything else waits until it is asked for.
        self.stepper, self.newest, self.buffer = stepper, newest, buffer
        self.before = before

    def __getitem__(self, key: str | Ref) -> Belief:
        reader = self.stepper.readers.get(key)  # type: ignore[arg-type]
        if reader is not None:
            return reader(self.buffer, self.newest)
        belief = self._belief([self._ref(key)])
        if isinstance(key, str):
            self.stepper.readers[key] = self._reader(key, belief)
        return belief

    def __iter__(self) -> Iterator[str]:
        variables = self.problem.template.variables.items()
        return (n for n, v in variables if n != GAP and self.has(v, self.time))

    def __reduce__(self) -> Any:
        recurrence, problem = self.stepper.recurrence, self.problem
        how = problem.template, problem.parameters, self.stepper.compiled
        return recurrence.resumed, (*how, {"past": recurrence.saved(self)})

    @property
    def problem(self) -> Problem:  # type: ignore[override]
        """The graph and the parameters. A stream keeps no series of data."""
        return self.stepper.problem

    @property
    def exact(self) -> bool:  # type: ignore[override]
        """False if the stream approximates anything."""
        return self.stepper.program.exact

    @property
    def time(self) -> int:
        """The step that the beliefs are about: `newest` less the lag, or the first."""
        return max(self.newest - self.stepper.recurrence.lag, 0)

    @property
    def window(self) -> "Steps":
        """The beliefs about every step from `time` to `newest`, with an axis of time."""
        return Steps([(self, t) for t in range(self.time, self.newest + 1)])

    @property
    def log_evidence(self) -> PerProblem:
        """The log probability of all the data so far: a float, or a DataArray over a batch."""
        return self._summed(self._total(self.buffer))

    @property
    def step_log_evidence(self) -> PerProblem:
        """The log probability of the newest step's data, given the earlier ones."""
        if (edge := self.stepper.program.evidence) is None:
            return self._summed(self._total(self.buffer) - self._total(self.before))
        return self._summed(self.stepper.read(self.buffer, edge, self.newest))

    def value(self, name: str) -> np.ndarray:
        """Return a variable's data at the newest step as an array: say, an input just decided."""
        program = self.stepper.program
        at, shape, kind = self.stepper.packing.places[program.rows[name]][0]
        return np.ndarray(shape, kind, self.buffer, 8 * at)[self.newest % program.depth, ...].copy()

    def has(self, variable: Variable, t: int) -> bool:
        """Tell whether there is a belief about a variable at a step of the window."""
        return self._believes(variable) or self._data(variable, t) is not None

    def joint_at(self, refs: Sequence[Ref], t: int) -> tuple[tuple[str, ...], Joint]:
        """Return the dimensions and plain arrays of a joint belief about a step of the window."""
        stepper, buffer, ref, then = self.stepper, self.buffer, refs[0], t - refs[0].delay
        if (
            len(refs) == 1
            and ref is ref.variable
            and (read := stepper.readers.get(ref.variable.name))
        ):
            return buffered_beliefs.joint(read(buffer, t + stepper.recurrence.lag))
        held = max(self.newest - stepper.program.depth + 2, 0) <= then
        plain = len(refs) == 1 and ref.step is None and not ref.picks
        if plain and held and (found := self._data(ref.variable, then)):
            return found
        if t < (start := max(ref.delay for ref in refs)):
            about = ", ".join(map(str, refs))
            raise GraphError(f"There is no belief about {about} until time {start}.")
        if t < self.newest and not stepper.program.smooths:
            refs, t = [_older(ref, self.newest - t) for ref in refs], self.newest
        if (name := ", ".join(map(str, refs))) not in stepper.program.readouts:
            stepper, buffer = self._rerun(name, refs)
        readout = stepper.program.readouts[name]
        return readout.dims, readout.gather([stepper.read(buffer, x, t) for x in readout.edges])

    def _believes(self, variable: Variable) -> bool:
        """Tell whether there is a belief about a variable where it has no data."""
        return variable.kind != "input"

    def _belief(self, refs: Sequence[Ref]) -> Belief:
        return belief_of(refs, *self.joint_at(refs, self.time), self.problem.axes)

    @functools.cached_property
    def _reruns(self) -> dict[str, tuple[Stepper[P], np.ndarray]]:
        return {}

    def _rerun(self, name: str, refs: Sequence[Ref]) -> tuple[Stepper[P], np.ndarray]:
        if name not in self._reruns:
            self.require_unedited("A joint belief")
            if inputs := [ref for ref in refs if ref.variable.kind == "input"]:
                raise GraphError(f"{inputs[0]} is an input, so there is no belief about it.")
            own, t = self.stepper, self.newest
            problem = readings.with_gaps(own.problem, [ref.variable.name for ref in refs])
            asking = replace(own.recurrence, about=(tuple(refs),))
            key, stepper = own.borrow(asking, problem, t)
            stepper.aim(asking.take_over(stepper, self, redo=True), t)
            stepper.run()
            self._reruns[name] = stepper, stepper.buffer.copy()
            own.idle[key] = stepper
        return self._reruns[name]

    def row(self, variable: Variable, t: int) -> tuple[tuple[str, ...], np.ndarray] | None:
        """Return the dimensions and values of a variable's data at a step, if it has any."""
        program, name = self.stepper.program, variable.name
        edge = program.rows.get(name) or program.fixed.get((name, None))
        if edge is None:
            return None
        dims = tuple(dim for dim in edge.dims if dim != TIME)
        return dims, self.stepper.packing.at(self.buffer, edge, t)

    def _data(self, variable: Variable, t: int) -> tuple[tuple[str, ...], Joint] | None:
        """Return a variable's data at a step as a certain belief; None if any is missing."""
        row = self.row(variable, t)
        if row is None or missing(row[1]).any():
            return None
        dims, values = row
        if variable.kind == "discrete":
            certain = (values[..., None] == np.arange(variable.size)).astype(float)
            return dims, Joint(Weights((), certain), None)
        return dims, Joint(None, Moments(values.copy(), np.zeros((*values.shape, variable.size))))

    def _reader(self, name: str, belief: Any) -> Callable[[np.ndarray, int], Any] | None:
        """Return a quick way to read a belief that lies in the buffer just as it is shown."""
        program, lag = self.stepper.program, self.stepper.recurrence.lag
        readout = program.readouts.get(name)
        # A real's data are shown exactly, where the program's belief has round-off.
        shows_data = name in self.problem.observed and isinstance(belief, GaussianBelief)
        if readout is None or shows_data or (lag and not program.smooths):
            return None
        edge = program.rings[readout.edges[0]]
        if belief.dims != program.batch or TIME not in edge.dims:
            return None
        places = [
            [(at + i * math.prod(shape[1:]), shape[1:]) for i in range(shape[0])]
            for at, shape, _ in self.stepper.packing.places[edge]
        ]
        return buffered_beliefs.reader(belief, places, lag)

    def _total(self, buffer: np.ndarray) -> np.ndarray:
        if (edge := self.stepper.program.total) is None:
            raise ScheduleError("The schedule of this stream finds no evidence.")
        return self.stepper.read(buffer, edge, self.newest)

    def _summed(self, values: np.ndarray) -> Any:
        plates = tuple(range(len(self.problem.batch), values.ndim))
        return self._over_batch(true_evidence(self.problem, values).sum(plates), "log_evidence")


def _older(ref: Ref, steps: int) -> Ref:
    """Return a reference as it reads from some steps later."""
    moves = TIME in ref.variable.over and ref.step is None
    return Ref(ref.variable, ref.delay + steps, None, ref.picks) if moves else ref


class Steps(Posterior):
    """The beliefs about consecutive steps of a stream, labelled by `times` or by position."""

    def __init__(
        self, steps: Sequence[tuple[Snapshot[Any], int]], ahead: bool = False, times: Any = None
    ) -> None:
        self._steps, self._ahead, self._times, last = steps, ahead, times, steps[-1][0]
        super().__init__(last.problem, last.exact)

    def __getitem__(self, key: str | Ref) -> Belief:
        belief, last = self._belief([self._ref(key)]), self._steps[-1][0]
        if isinstance(key, str) and key not in last.stepper.readers:
            last[key]  # which leaves a quick way to read each step, if there is one
        return belief

    def __iter__(self) -> Iterator[str]:
        for name, variable in self.problem.template.variables.items():
            held = all(each.has(variable, t) for each, t in self._steps)
            if held and variable.kind in ("real", "discrete"):
                yield name

    @property
    def log_evidence(self) -> PerProblem:
        """The log probability of all the data, or in a prediction, of those given for its steps."""
        if not self._ahead:
            return self._steps[-1][0].log_evidence
        return sum(each.step_log_evidence for each, _ in self._steps)

    def _belief(self, refs: Sequence[Ref]) -> Belief:
        over = dict.fromkeys(dim for ref in refs for dim in ref.free)
        start = min(max(ref.delay for ref in refs), self._steps[-1][1])
        steps = [(each, t) for each, t in self._steps if t >= start]
        if TIME not in over:
            return belief_of(refs, *steps[-1][0].joint_at(refs, steps[-1][1]), self.problem.axes)
        (dims, *_), parts = zip(*(each.joint_at(refs, t) for each, t in steps), strict=True)
        axis = len(self.problem.batch) + list(over).index(TIME)

        def stacked(*arrays: Any) -> Any:
            like = next((array for array in arrays if array is not None), None)
            if like is None:
                return None
            whole = np.array([np.zeros_like(like) if x is None else x for x in arrays])
            return np.moveaxis(whole, 0, axis) if axis else whole

        weights, moments = parts[0]
        joint = Joint(
            weights and Weights((), stacked(*(part.weights.values for part in parts))),
            moments and Moments(*map(stacked, *(part.moments for part in parts))),
        )
        labels = range(steps[0][1], steps[-1][1] + 1) if self._times is None else self._times
        axes = self.problem.axes.replaced(TIME, len(steps), labels[-len(steps) :])
        return belief_of(refs, (*dims[:axis], TIME, *dims[axis:]), joint, axes)


def belief_of(refs: Sequence[Ref], dims: Sequence[str], joint: Joint, axes: Axes) -> Belief:
    """Return the belief about some references, given its plain arrays."""
    probs = joint.weights and joint.weights.values
    return at_members(joint_axes(refs).belief(dims, axes, probs, *(joint.moments or ())), refs)
