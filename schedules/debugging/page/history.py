"""What has been said of each variable so far, so that a belief can stand beside the last one."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from factorgraph.families.gaussian import PredictionFamily
from factorgraph.plots.parts import ROWS, Part, is_block
from factorgraph.schedules.debugging.page import marginals
from factorgraph.schedules.debugging.page.graph import End, PageGraph
from factorgraph.schedules.debugging.page.marginals import Marginal
from factorgraph.schedules.debugging.steps import Step
from factorgraph.stepping.sites import stem
from factorgraph.variables import TIME

#: The kinds of edge, other than predictions, whose messages are beliefs.
BELIEFS = ("belief", "beliefs", "forward", "update", "collapsed", "posterior")


class Earlier(NamedTuple):
    """A marginal, and `where` it is: the number of its step, and its place among that step's."""

    marginal: Marginal
    where: tuple[int, int]


class StepMarginal(NamedTuple):
    """A belief about the variable at an `end`, or if not `believed`, the message along that."""

    marginal: Marginal
    end: End
    believed: bool
    before: Earlier | None


class History:
    """Reads the steps of a run in order."""

    def __init__(self, graph: PageGraph) -> None:
        self._graph, self._unbroken = graph, True
        self._held: dict[Hashable, Earlier] = {}
        self._heard: dict[Hashable, dict[End, Mapping[str, Part]]] = defaultdict(dict)

    def forget(self) -> None:
        """Note that some steps were left out."""
        self._held.clear()
        self._unbroken = False

    def add(
        self,
        number: int,
        step: Step,
        parts: Mapping[str, Part],
        ends: Sequence[Sequence[End]],
        at: Mapping[str, int],
    ) -> list[StepMarginal]:
        """Return what a step says, given the edges of each of its links and its position."""
        family, block = step.sent.writes[0].family, is_block(step.message)
        believed = stem(step.edge) in BELIEFS or isinstance(family, PredictionFamily)
        place = tuple(at.get(dim) for dim in self._graph.problem.axes.sizes if dim != TIME)
        every = [end for own in ends for end in own]
        if block:
            found = self._of_block(parts, [own[0] for own in ends if own], believed)
        elif believed:
            found = self._of_joint(parts, every)
        else:
            found, believed = self._of_product(step, parts, every, place), True
        said, time = [], at.get(TIME, 0)
        for k, (own, end) in enumerate(found):
            key = own.name, place, believed, believed or end.to_variable
            options = [(*key, time, own.cases), (*key, time, ("",))]
            if self._graph.variables[end.variable].subject.name not in self._graph.readings:
                options.append((*key, time - 1, ("",) if own.real else own.cases))
            held = (self._held[each] for each in options if each in self._held)
            said.append(
                StepMarginal(own, end, believed, max(held, key=lambda x: x.where, default=None))
            )
            self._held[options[0]] = Earlier(own, (number, k))
        return said

    def _of_joint(
        self, parts: Mapping[str, Part], ends: Sequence[End]
    ) -> list[tuple[Marginal, End]]:
        found, members = [], self._graph.variables
        for own in marginals.of_joint(parts):
            alike = [end for end in ends if _is_about(own.name, members[end.variable].subject.name)]
            found += [(own, end) for end in alike[:1]]
        return found

    def _of_block(
        self, parts: Mapping[str, Part], rows: list[End], believed: bool
    ) -> list[tuple[Marginal, End]]:
        count = next(len(x.values) for x in parts.values() if x.axes[0].name == ROWS)
        if believed:  # it has a row for each variable, however many links lead to that
            rows = list({(end.variable, end.time): end for end in rows}.values())
        if len({end.variable for end in rows}) == 1 and len(rows) != count:
            rows = rows[:1] * count  # the members of one plate, which is not written out
        labels = [tuple(map(str, self._graph.variables[x.variable].subject.labels)) for x in rows]
        return [
            (own, end)
            for row, end in enumerate(rows if len(rows) == count else [])
            for own in marginals.of_row(parts, row, labels[row])
        ]

    def _of_product(
        self, step: Step, parts: Mapping[str, Part], ends: Sequence[End], place: Hashable
    ) -> list[tuple[Marginal, End]]:
        """Where each message takes one edge, multiply those that a variable has had so far."""
        message = step.sent.writes[0]
        single = len(ends) == 1 and ends[0].to_variable and ends[0].factor is not None
        if not (single and self._unbroken and message.family.route(message.value)):
            return []
        end, (variable, at, _) = ends[0], self._graph.variables[ends[0].variable]
        read = self._graph.readings.has(variable.name, {**at, TIME: end.time or 0})
        if read or set(variable.over) - {TIME, *at}:
            return []
        heard = self._heard[end.variable, end.time, place]
        heard[end] = parts
        return [(own, end) for own in marginals.of_product(list(heard.values()), step.receiver)]


def _is_about(name: str, variable: str) -> bool:
    """Tell whether an axis or a component is a variable's own, and not that of an earlier step."""
    rest = name.removeprefix(variable)
    return rest != name and (not rest or rest.startswith(("[", ".at(", ".first", ".last")))
