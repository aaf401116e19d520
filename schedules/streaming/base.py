"""What every stream provides."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from factorgraph.data.problem import Problem
from factorgraph.errors import ScheduleError
from factorgraph.graph import Graph
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.base import Binding, Schedule
from factorgraph.template import Template


@dataclass(frozen=True)
class Opening:
    """Private copies of the arguments of `stream`."""

    template: Template
    schedule: Schedule
    lag: int
    sizes: Mapping[str, int]
    parameters: Mapping[str, Any]
    compiled: bool | None


class Stream(ABC):
    """A graph that takes its data one step at a time. A call that raises changes nothing.

    A schedule that has no recurrence may return its own subclass from `Schedule.bind_stream`.
    """

    def __init__(self, opening: Opening) -> None:
        self.opening = opening

    @property
    def graph(self) -> Graph:
        """The graph, as it stood when the stream was opened."""
        return Graph.of(self.opening.template)

    @abstractmethod
    def update(self, data: Any = None) -> Posterior:
        """Open the next slice of time with its readings, and return the beliefs."""

    def observe(self, data: Any, time: Any = None) -> Posterior:
        """Add data to the newest slice, or to that at some `time`, and return the beliefs."""
        raise self._lacks("add to a slice. Give all its data to update()")

    def predict(self, steps: int = 1, data: Any = None) -> Posterior:
        """Return the beliefs about the next `steps` slices, changing nothing."""
        raise self._lacks("look ahead")

    def stage(self, data: Any = None) -> tuple[Binding, Problem]:
        """Return the next update as a binding and its problem, to run a message at a time.

        The stream moves on only when the binding's `result` is taken.
        """
        raise self._lacks("be stepped")

    def influence(self, about: Any, most: int = 30, **position: Any) -> Any:
        """Return how far each reading within the lag moved a belief, the farthest first."""
        raise self._lacks("leave a reading out")

    def rewind(self, beliefs: Any) -> None:
        """Go back to where the stream stood when it returned `beliefs`; None is its start."""
        raise self._lacks("go back")

    def expect(self, gaps: Collection[str] = (), parameters: Collection[str] = ()) -> None:
        """Name the variables that may have gaps, and the parameters that may take other values.

        Told before its first update, a stream needs no new program when either happens.
        """
        return

    def _lacks(self, ability: str) -> ScheduleError:
        return ScheduleError(f"A stream under {self.opening.schedule} cannot {ability}.")
