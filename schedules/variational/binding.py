"""The program of variational message passing: sweeps over the parameters and the blocks."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.engine.program import Edge, Index, Program, Repeat, Shift, Step, scanned
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.engine.wiring import wire
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import DataError, ImproperError, ScheduleError
from factorgraph.families import scalar
from factorgraph.layout.sliced import timeline
from factorgraph.layout.sliced.timeline import Timeline
from factorgraph.messages.conjugate import Conjugate
from factorgraph.schedules.collapse import KeepLast
from factorgraph.schedules.variational import starts
from factorgraph.schedules.variational.blocks import MeanFieldBlocks, partition
from factorgraph.schedules.variational.expected_factors import (
    SWEEP,
    BeliefInputs,
    Evidence,
    ExpectedDensity,
    ExpectedGaussian,
    with_expected_factors,
)
from factorgraph.schedules.variational.learning import Learner
from factorgraph.schedules.variational.parameters import RandomParameter, parameters_of
from factorgraph.variables import Ref


@dataclass(frozen=True)
class SweepTask:
    """What sweeps are for. Those that do not `learn` hold the parameters' beliefs fixed."""

    apart: tuple[str, ...] = ()
    learn: bool = True
    started: tuple[str, ...] = ()
    evidence: Evidence = "expected"

    def bind(self, problem: Problem, about: Sequence[Ref] = ()) -> "Sweeps":
        """Return the program, which records the joint belief `about` some references."""
        problem.require_inputs()
        template = problem.template
        # A member that known states pick is tallied as one that hidden states pick.
        problem = problem.uncertain([*starts.selectors(problem), *(r.variable.name for r in about)])
        plates = [problem.axes.shape(template.variables[name].over) for name in template.random]

        def reduce() -> tuple[dict[str, RandomParameter], Any]:
            parameters = parameters_of(problem)
            return parameters, with_expected_factors(problem, parameters, self.evidence).template

        parameters, reduced = template.bound(
            (SweepTask, self.evidence, problem.form, *plates), reduce
        )
        return timeline.bound(
            replace(problem, template=reduced),
            (self, str(about)),
            KeepLast().settling,
            about,
            functools.partial(Sweeps, problem, parameters, self, about),
        )


class Sweeps:
    """The program of a `SweepTask`, and the edges through which it is loaded and read."""

    def __init__(
        self,
        problem: Problem,
        parameters: Mapping[str, RandomParameter],
        task: SweepTask,
        about: Sequence[Ref],
        line: Timeline,
    ) -> None:
        self.task, batch, variables = task, problem.batch, problem.template.variables
        self.learners = {name: Learner(each, batch) for name, each in parameters.items()}
        self.starts = {
            name: Edge(
                f"start({name})", Spec((variables[name].size,)), batch + variables[name].over
            )
            for name in task.started
        }
        self.total = Edge("lower bound", Spec(), fill=0.0, view=scalar("log_evidence"))
        self.free_energy = Edge(
            "free energy", Spec(), (*batch, SWEEP), fill=np.nan, view=scalar("free_energy")
        )
        self.settled = Edge("settled", Spec((), bool), batch, view=scalar("settled"))
        self.tolerance = Edge("tolerance", Spec())
        groups = partition(
            with_expected_factors(problem, parameters, task.evidence), line, task.apart
        )
        reduced = with_expected_factors(
            problem, parameters, task.evidence, len(groups) == 1, task.started
        )
        uses: dict[Any, Any] = {
            factor: self.learners[factor.parameter.name].tally
            for factor in reduced.template.factors
            if task.learn and isinstance(factor, ExpectedDensity | ExpectedGaussian)
        }
        beliefs = {name: each.belief for name, each in self.learners.items()}
        port_inputs = functools.partial(BeliefInputs, beliefs=beliefs, starts=self.starts)
        self.blocks = MeanFieldBlocks(reduced, line, groups, port_inputs, self.total, uses, about)
        sweeps = Repeat(SWEEP, self._sweep(), until=self.settled)
        self.runner = Runner(Program(scanned(batch, [sweeps])))

    def load(
        self,
        problem: Problem,
        beliefs: Mapping[str, Conjugate],
        sweeps: int,
        tol: float,
        more: Mapping[Edge, Tree],
    ) -> Workspace:
        """Return a workspace that starts from some beliefs about the parameters."""
        sizes = {self.blocks.grounding.along: 1, **problem.axes.sizes, SWEEP: sweeps}
        variables = problem.template.variables.values()
        points = max(math.prod(sizes[dim] for dim in v.over) for v in variables)
        given = {**self.blocks.port_inputs.load(problem), self.tolerance: tol * points, **more}
        for name, learner in self.learners.items():
            given[learner.kept] = tree.apply(
                lambda x, spec: np.array(np.broadcast_to(x, problem.batch_shape + spec.shape)),
                beliefs[name],
                learner.kept.like,
            )
        return self.runner.workspace(sizes, given)

    def copied(self, marginals: Mapping[str, Tree]) -> dict[Edge, Tree]:
        """Return copies of an earlier run's messages between blocks, on this program's edges."""
        edges = (edge for edge in self.blocks.marginals.values() if edge.name in marginals)
        return {edge: tree.apply(np.copy, marginals[edge.name]) for edge in edges}

    def checked(self, problem: Problem, workspace: Workspace) -> tuple[np.ndarray, np.ndarray]:
        """Return the free energy by (batch, sweep) and at the end, or raise if there is none."""
        for block in self.blocks.passes:
            if len(self.blocks.passes) > 1 and np.isnan(workspace[block.evidence]).any():
                raise ScheduleError(
                    "Mean field between modes and reals needs noise of full rank in each factor "
                    "that the modes pick. Give it a small positive variance."
                )
            if block.improper(problem, workspace):
                names = [v.name for v in block.grounding.hidden if v.kind == "real"]
                raise ImproperError(
                    f"Nothing pins down some direction of {', '.join(names)}, so there is no free "
                    "energy. Give it a prior or more data."
                )
            block.step_evidence(problem, workspace)
        history = workspace[self.free_energy]
        counts = (~np.isnan(history)).sum(-1, keepdims=True)
        final = np.take_along_axis(history, counts - 1, -1)[..., 0]
        if not np.isfinite(final).all():
            raise DataError(
                f"The beliefs about {', '.join(self.learners)} overflow. Rescale the data."
            )
        return history[..., : counts.max()], final

    def _sweep(self) -> list[Step]:
        learners, learn = self.learners.values(), self.task.learn
        steps: list[Step] = [each.update() if learn else each.recall() for each in learners]
        for block in self.blocks.passes:
            steps += block.steps
        for each in learners if learn else ():
            steps += [*each.collect(self.blocks.port_inputs), each.divergence(self.total)]
        args = [self.total, self.free_energy.at({SWEEP: Shift(-1)}), Index(SWEEP), self.tolerance]
        return [*steps, wire("negate", _close, args, (self.free_energy, self.settled, self.total))]


def _close(total: Array, before: Array, sweep: Array, tolerance: Array) -> tuple[Array, ...]:
    # The first sweep is under the start, so its value compares with no other.
    settled = (sweep > 1) & (abs(total + before) < tolerance)
    return np.where(np.isnan(total), np.inf, -total), settled | ~np.isfinite(total), 0.0
