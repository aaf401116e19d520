"""What the recurrences on the sliced layout share: their timeline, data and read-outs."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.engine.program import Access
from factorgraph.errors import GraphError
from factorgraph.indexes.axes import untimed
from factorgraph.layout.sliced.answers import Answer, Arrangement
from factorgraph.layout.sliced.grounding import Shape
from factorgraph.layout.sliced.messages import Joint
from factorgraph.layout.sliced.port_inputs import PortInputs
from factorgraph.layout.sliced.slices import Query
from factorgraph.layout.sliced.timeline import CannotStretchError, Timeline, ends
from factorgraph.schedules.recurrence.program import (
    FOREVER,
    P,
    Phase,
    Readout,
    Repeated,
    StepProgram,
)
from factorgraph.schedules.recurrence.readings import coefficients
from factorgraph.template import Template
from factorgraph.variables import TIME, Ref, Variable

#: Some joint beliefs, each as its references.
Questions = Sequence[Sequence[Ref]]


class SlicedProgram(StepProgram):
    """A step whose data and coefficients come through `PortInputs`, and beliefs through `Answer`.

    `varying` names the parameters that take a value at each step. Options are as for `StepProgram`.
    """

    def __init__(
        self,
        problem: Problem,
        phases: Sequence[Phase | Repeated],
        port_inputs: PortInputs,
        answers: Mapping[str, Answer],
        varying: frozenset[str],
        **options: Any,
    ) -> None:
        grounding, template = port_inputs.grounding, problem.template
        data = {
            port_inputs.data(grounding.slots(template.variables[name])[0]).edge: name
            for name in problem.observed
        }
        numbered = {
            edge: i
            for i, which in enumerate(coefficients(template))
            if (edge := port_inputs.kept(which))
            and any(each.name in varying for each in which.parameters)
        }
        super().__init__(
            problem,
            phases,
            data,
            functools.partial(port_inputs.load, without=data),
            {name: _readout(problem, answer) for name, answer in answers.items()},
            batch=grounding.batch,
            varying=numbered,
            **options,
        )


def bound(
    problem: Problem,
    key: Hashable,
    about: Questions,
    settling: int,
    t: int,
    bind: Callable[[Timeline], P],
) -> P:
    """Return a kept ``bind(timeline)`` that reaches step `t`, and all steps if the slices settle.

    `settling` is the most steps that the frontier takes to reach its size.
    """
    template, shape = problem.template, Shape.of(problem)
    head = ends(mentions(template, about))[0]
    pivot = 2 * head + settling + 1

    def endless() -> P | None:
        try:
            return bind(Timeline(shape, pivot + 2, pivot))
        except CannotStretchError:
            return None

    line = Timeline(shape, max(t + 1, head + 2))
    return template.bound((key, shape), endless) or template.bound(
        (key, shape, line.length), lambda: bind(line)
    )


def extended(steps: range, line: Timeline) -> range:
    """Return the steps of a stream that some steps of a timeline stand for."""
    return range(steps.start, FOREVER) if line.pivot and steps.stop == line.length else steps


def mentions(template: Template, about: Questions | None) -> list[Ref]:
    """Return every mention of a variable, in the factors and in some questions."""
    return [ref for refs in (*template.refs.values(), *(about or ())) for ref in refs]


def lagged(template: Template, variables: Iterable[Variable], lag: int) -> list[tuple[Ref]]:
    """Return the questions that make a filter carry some variables through a window of `lag`.

    Its belief about ``x.lag(lag)`` is then the smoother's. The second question about each variable
    keeps what the window's first step has in common with the steps that its factors read.
    """
    found = []
    for variable in (
        v for v in variables if lag and TIME in v.over and v.name not in template.skippable
    ):
        reach = max([0, *(ref.delay for ref in template.refs[variable.name])])
        found += [(variable.lag(k),) for k in sorted({lag, lag + reach})]
    return found


def answers(arrangement: Arrangement, about: Questions) -> dict[str, Answer]:
    """Return the answers to some questions by name, recorded at every step."""
    found = {}
    for refs in about:
        if fixed := [ref for ref in refs if ref.step is not None]:
            raise GraphError(f"A stream does not keep {fixed[0]}. Use fg.infer on the series.")
        found[", ".join(map(str, refs))] = answer = Answer(arrangement, refs, False)
        answer.timed = True  # even what does not move is asked about at every step
    return found


def queries(answers: Mapping[str, Answer], line: Timeline) -> list[Query]:
    """Return the queries behind some answers, each asked at every step from its first."""
    return [
        replace(query, steps=range(answer.steps.start, line.length))
        for answer in answers.values()
        for query in answer.queries
    ]


def real_readings(port_inputs: PortInputs) -> tuple[list[Access], list[Access]]:
    """Return a step's real data: the readings that must be whole, and those that may have gaps."""
    grounding, whole, gappy = port_inputs.grounding, list[Access](), list[Access]()
    for name, observed in grounding.observed.items():
        variable = grounding.template.variables[name]
        if variable.kind != "discrete":
            complete = observed.gaps == "none" and variable.kind == "real"
            (whole if complete else gappy).extend(map(port_inputs.data, grounding.slots(variable)))
    return whole, gappy


def _readout(problem: Problem, answer: Answer) -> Readout:
    batch, own = answer.grounding.batch, untimed(answer.over)
    dims = tuple(dict.fromkeys((*problem.batch, *own, *batch)))
    edges = [answer.edges[query] for query in answer.queries]
    return Readout(dims, edges, functools.partial(_gather, answer, dims))


def _gather(answer: Answer, dims: Sequence[str], members: Sequence[Joint]) -> Joint:
    arranged, batch = answer.arrangement.arranged, answer.grounding.batch
    return tree.apply(lambda *xs: arranged(xs, batch, answer.plates, dims), *members)
