"""What a schedule supplies so that it can run one step at a time."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Self

import numpy as np

from factorgraph.data.problem import Observed, Problem
from factorgraph.engine.program import Edge
from factorgraph.engine.tree import Tree
from factorgraph.errors import DataError, FactorGraphError
from factorgraph.schedules.recurrence import readings
from factorgraph.schedules.recurrence.program import P
from factorgraph.schedules.recurrence.snapshot import Snapshot
from factorgraph.schedules.recurrence.stepper import Stepper
from factorgraph.template import Template
from factorgraph.variables import Ref


@dataclass(frozen=True, kw_only=True)
class Recurrence(ABC, Generic[P]):
    """A first state, a step and a read-out. Subclasses are frozen dataclasses of options.

    Only `program` is required. The fields here are the driver's requests, which it changes with
    `dataclasses.replace`. `program` raises, with the reason, for any that it cannot meet.

    Attributes
    ----------
    lag
        The beliefs are about the step this far behind the newest.
    varying
        The parameters that have been given values for single steps.
    about
        The joint beliefs to find, in place of the usual ones about single variables.
    predicting
        Whether the steps lie in the future, so that nothing is learned or decided in them.
    """

    lag: int = 0
    varying: frozenset[str] = frozenset()
    about: tuple[tuple[Ref, ...], ...] | None = None
    predicting: bool = False

    #: The class of the beliefs that an update returns.
    snapshot: ClassVar[type[Snapshot[Any]]] = Snapshot
    #: Whether `draw` must be called before each step.
    random: ClassVar[bool] = False
    #: Whether the newest step reads all the window's data afresh, and so any that came late.
    rereads: ClassVar[bool] = False
    #: The fields that a file keeps, since a later version's schedule may give them other values.
    stored: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def program(self, problem: Problem, t: int) -> P:
        """Return the program for this form of problem that reaches step `t`; see `key`."""

    def key(self, problem: Problem) -> tuple[Any, ...]:
        """Return the key under which `Template.bound` can keep a program for later streams."""
        return replace(self, about=None), str(self.about), problem.form

    def numbers(self, program: P, problem: Problem) -> dict[Edge, Tree]:
        """Return the message of each edge that the program reads, other than data."""
        return program.load(problem)

    def first_state(
        self, program: P, problem: Problem, numbers: Mapping[Edge, Tree]
    ) -> dict[Edge, Tree]:
        """Return what edges hold before any step, where that is not their `fill` or zero."""
        return {}

    def draw(self, stepper: Stepper[P], t: int) -> None:
        """Put in the random numbers for step `t`, the same ones however often it is run."""

    def admitting(
        self,
        problem: Problem,
        values: Mapping[str, np.ndarray],
        named: Collection[str] | None,
        fresh: bool,
    ) -> Problem:
        """Return the problem in a form that admits a step's data: itself, if it does already.

        At the first step, `named` has the variables that the data name, if only as None. Otherwise
        it is None. The step is `fresh` unless the values are added to those that it holds.
        By default a variable may have gaps from the step at which it is first given.
        """
        if named is not None:
            problem = readings.with_known(problem, ())
        given = [name for name in (*values, *(named or ())) if name not in problem.observed]
        return readings.with_gaps(problem, given, given)

    def ahead(self, problem: Problem | None) -> tuple[Self, Problem | None]:
        """Return the recurrence that predicts, and the form in which it goes on from a problem."""
        return replace(self, predicting=True), problem

    def take_over(self, stepper: Stepper[P], last: Snapshot[P], redo: bool) -> int:
        """Give a stepper the state of another's snapshot, and return the first step to run.

        The two differ in their form or their requests. With `redo`, the snapshot's own step is to
        be run again. By default each edge takes the messages of the one with its name and shape.
        """
        buffer = last.buffer.copy()
        if redo:
            buffer[last.stepper.carried] = last.before[last.stepper.carried]
        theirs = last.stepper.named(buffer)
        for name, arrays in stepper.named(stepper.buffer).items():
            if [x.shape for x in arrays] == [x.shape for x in theirs.get(name, ())]:
                for own, other in zip(arrays, theirs[name], strict=True):
                    own[...] = other
        stepper.put_data(last.stepper.data(buffer, last.newest))
        return last.newest + (not redo)

    def fault(self, stepper: Stepper[P], t: int) -> FactorGraphError:
        """Return the error that says why step `t`, which has just run, did not come out finite."""
        return DataError(
            f"The step at time {t} gave NaN or infinity. A gap in the data reaches a rule as NaN; "
            "step through with fg.start to find where it enters."
        )

    def state(self, last: Snapshot[P]) -> dict[str, Any]:
        """Return a snapshot's state as plain named arrays, for a file."""
        return {"states": [last.stepper.named(x) for x in (last.before, last.buffer)]}

    def restore(self, stepper: Stepper[P], past: Mapping[str, Any]) -> np.ndarray:
        """Put a saved `state` into a new stepper. Return its buffer from before the last step."""
        before, stepper.buffer[:] = map(stepper.filled, past["states"])
        return before

    def saved(self, last: Snapshot[P]) -> dict[str, Any]:
        """Return all that a stream keeps of its past: the form of its problem, and its `state`."""
        stepper, problem = last.stepper, last.problem
        return self.state(last) | {
            "time": last.newest,
            "axes": problem.axes,
            "batch": problem.batch,
            "always given": {name: problem.complete(name) for name in problem.observed},
            "partial": problem.partial,
            "varying": sorted(self.varying),
            "compiled": stepper.call is not None,
            "updates until compiled": stepper.patience,
        }

    def resumed(
        self,
        template: Template,
        parameters: Mapping[str, Any],
        compiled: bool | None,
        saved: Mapping[str, Any],
    ) -> Snapshot[P] | None:
        """Return the snapshot whose `saved` is ``saved["past"]``; None if there is no past."""
        if (past := saved.get("past")) is None:
            return None
        axes, batch, t = past["axes"], past["batch"], past["time"]
        observed = {
            name: Observed(batch, "none" if whole else "any")
            for name, whole in past["always given"].items()
        }
        sizes, partial = {dim: axes.sizes[dim] for dim in template.dims}, past.get("partial", ())
        problem = readings.first_problem(template, {}, sizes, parameters)
        problem = replace(
            problem, axes=axes, batch=batch, observed=observed, partial=frozenset(partial)
        )
        stepper = Stepper(replace(self, varying=frozenset(past["varying"])), problem, t, compiled)
        before = stepper.recurrence.restore(stepper, past)
        # The executors differ by round-off, so compiled code must take over at the same update.
        stepper.patience = past["updates until compiled"]
        return stepper.snapshot(t, before)
