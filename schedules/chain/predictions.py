"""One-step predictions: a filter in which each slice is first worked out without its readings."""

import copy
import functools
from dataclasses import replace
from typing import Any

from factorgraph.data.problem import Problem
from factorgraph.engine.program import Send
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import ScheduleError
from factorgraph.factor import Factor
from factorgraph.layout.sliced import timeline
from factorgraph.layout.sliced.answers import Answer, Arrangement
from factorgraph.layout.sliced.cliques import cliques
from factorgraph.layout.sliced.grounding import Instance, Slot
from factorgraph.layout.sliced.slices import Frontier, Slice
from factorgraph.layout.sliced.timeline import Timeline
from factorgraph.messages.discrete import union
from factorgraph.results.beliefs import Belief
from factorgraph.schedules.chain.binding import ChainBinding
from factorgraph.schedules.chain.sends import backward
from factorgraph.schedules.chain.sends.forward import ForwardWork
from factorgraph.schedules.collapse import Collapse
from factorgraph.skeleton import shared
from factorgraph.template import Template
from factorgraph.variables import TIME, Variable


def predictions(collapse: Collapse, problem: Problem, variable: Variable) -> Belief:
    """Return the belief about a variable at each step, given the readings before that step."""
    problem.require_inputs()
    twin = shared(problem)
    bind = functools.partial(PredictionBinding, twin, collapse, variable.name)
    key = (PredictionBinding, collapse, variable.name)
    binding = timeline.bound(twin, key, collapse.settling, [], bind)
    return binding.result(problem, binding.run(twin, problem.compiled))


class PredictionBinding(ChainBinding):
    """The forward pass, with a branch at each step on which that step's readings are missing."""

    def __init__(self, problem: Problem, collapse: Collapse, name: str, line: Timeline) -> None:
        template = problem.template
        # A mixture's covariance, or one that an input sets, differs between members of a batch.
        plain = all(factor.linear and not factor.varying for factor in template.factors)
        super().__init__(problem, line, in_step=plain)
        self.plan(collapse, [], 2)
        self.count_votes()
        self._name, self._withheld = name, _readings(template, problem) | {name}
        self._blind = blind = copy.copy(self.grounding)
        blind.observed = {k: x for k, x in blind.observed.items() if k not in self._withheld}
        blind.known = blind.known - self._withheld
        # Lags of a reading still come from its data.
        inputs: Any = copy.copy(self.port_inputs)
        inputs.grounding, inputs.data = blind, self.port_inputs.data
        self._context = replace(self.context, port_inputs=inputs, voters=())
        self.answer = Answer(Arrangement(blind, self.shared), [template.variables[name]], False)
        self._slices = {phase.steps: self._without_readings(phase) for phase in self.phases}
        self.answer.flat = any(x.flat for each in self._slices.values() for x in each.cliques)
        self.assemble(self.sweep(self._sends), threaded=True)

    def result(self, problem: Problem, workspace: Workspace) -> Belief:
        """Return the predictions."""
        self.step_evidence(problem, workspace)
        return self.answer.belief(problem, workspace)

    def _sends(self, phase: Slice) -> list[Send]:
        blind = self._slices[phase.steps]
        work = ForwardWork(self._context, blind)
        backward.add_scopes(work)
        for clique in blind.cliques:
            work.condition(clique, backward.queried(blind, clique))
        work.steps, work.rest = work.sum_out(work.tables, work.final_axes)
        backward.filtered(work)
        return [*work.sends, *self.forward(phase).sends]

    def _without_readings(self, phase: Slice) -> Slice:
        grounding, queries = self._blind, tuple(self.answer.queries)
        active = [x for x in grounding.instances if phase.steps.start in x.steps]
        active = [x for x in map(self._unread, active) if x is not None]
        wanted = union(*(query.reals + query.discretes for query in queries))
        wanted += tuple(alias.current for alias in phase.aliases)
        while barren := _barren(active, wanted, self._withheld):
            active = [each for each in active if each not in barren]
        mentioned = union(wanted, *(each.hidden for each in active))
        fresh = [slot for slot in phase.fresh if not self._is_withheld(slot)]
        fresh += filter(self._is_withheld, mentioned)
        gaussian = [each for each in active if each.reals or not each.factor.has.log_density]
        return replace(
            phase,
            after=Frontier(),
            fresh=tuple(fresh),
            tables=tuple(each for each in active if each not in gaussian),
            cliques=cliques(grounding, gaussian, queries, fresh, phase.aliases, phase.before, ()),
            queries=queries,
        )

    def _is_withheld(self, slot: Slot) -> bool:
        return slot.lag == 0 and slot.name in self._withheld

    def _unread(self, instance: Instance) -> Instance | None:
        """Return an instance with this step's readings hidden; None if it only weighs them."""
        slots = (option.slot for each in instance.options.values() for option in each)
        own = [*filter(self._is_withheld, slots)]
        reals = [slot for slot in own if self.grounding.is_real(slot)]
        factor, skipped = instance.factor, self.grounding.template.skippable
        weighed = [x.name for x in reals if x.name in skipped and x.name in self.grounding.observed]
        if weighed and not (instance.defines and factor.has.forward):
            if self._name in weighed and self._name in self.grounding.template.split:
                raise ScheduleError(
                    f"{self._name} is split among factors, so it has no one-step predictions. "
                    "Give each of them a variable of its own."
                )
            if self._name in weighed:
                raise ScheduleError(
                    f"{factor} only weighs the readings of {self._name}, and does not predict "
                    "them. Name the port that it is the distribution of as its `child`."
                )
            return None
        discretes = union(instance.discretes, (slot for slot in own if slot not in reals))
        return replace(instance, reals=union(instance.reals, reals), discretes=discretes)


def _readings(template: Template, problem: Problem) -> set[str]:
    """Return the variables with data over time, less those that factors only take as given."""

    def described(factor: Factor) -> list[Any]:
        return [*factor.ports[factor.child].atoms()] if factor.child else factor.refs

    atoms = (atom for factor in template.factors for atom in described(factor))
    variables = {atom.variable for atom in atoms if not atom.is_array}
    timed = (each for each in variables if TIME in each.over and each.kind != "input")
    return {each.name for each in timed if each.name in problem.observed}


def _barren(active: list[Instance], wanted: Any, names: set[str]) -> list[Instance]:
    """Return the distributions of readings that nothing else in the slice mentions."""
    read = {slot for each in active for slot in each.hidden if slot != each.defines} | {*wanted}
    defined = [each.defines for each in active]
    return [
        each
        for each, slot in zip(active, defined, strict=True)
        if slot and slot.name in names and slot.lag == 0 and slot not in read
        if defined.count(slot) == 1
    ]
