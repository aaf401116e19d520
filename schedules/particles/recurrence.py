"""The particle filter as a recurrence: the resampled particles are its state."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.engine.program import Edge
from factorgraph.engine.tree import Spec
from factorgraph.engine.wiring import wire
from factorgraph.errors import DataError, FactorGraphError, GraphError, ImpossibleEvidenceError
from factorgraph.families import scalar
from factorgraph.layout.sliced.messages import Joint
from factorgraph.layout.sliced.slices import Frontier
from factorgraph.layout.sliced.timeline import Timeline
from factorgraph.schedules.particles.binding import ParticleBinding, require_finite
from factorgraph.schedules.recurrence import readings, sliced
from factorgraph.schedules.recurrence.base import Recurrence
from factorgraph.schedules.recurrence.program import Phase
from factorgraph.schedules.recurrence.snapshot import Snapshot
from factorgraph.schedules.recurrence.stepper import Stepper
from factorgraph.template import Template
from factorgraph.variables import Ref


class ParticleStep(sliced.SlicedProgram):
    """One step of the `filter`: move, weigh, read out and resample."""

    def __init__(
        self,
        recurrence: "ParticleRecurrence",
        problem: Problem,
        about: sliced.Questions,
        line: Timeline,
    ) -> None:
        self.filter = binding = ParticleBinding(problem, recurrence.n, about, True, line)
        total = Edge("total log evidence", Spec(), view=scalar("log_evidence"))
        tally = wire("add", np.add, [total, binding.evidence], total, bookkeeping=True)
        phases, (_, gappy) = [], sliced.real_readings(binding.port_inputs)
        for phase in binding.phases:
            body = [*binding.loops[phase.steps].body, tally]
            finite = [total] if phase.after == Frontier() else [total, binding.clouds[phase.after]]
            phases.append(Phase(sliced.extended(phase.steps, line), body, finite, gappy))
        delays = (ref.delay for ref in sliced.mentions(problem.template, about))
        super().__init__(
            problem,
            phases,
            binding.port_inputs,
            binding.answers,
            recurrence.varying,
            total=total,
            evidence=binding.evidence,
            depth=2 + max([recurrence.lag, *delays]),
            window=1,
        )

    def cloud(self, t: int) -> Edge | None:
        """Return the edge of the particles that leave a step; None if they hold nothing."""
        phases = self.filter.phases
        after = next((each for each in phases if t in each.steps), phases[-1]).after
        return None if t < 0 or after == Frontier() else self.filter.clouds[after]


class ParticleSnapshot(Snapshot[ParticleStep]):
    """The beliefs from particles. Their `log_evidence` is the log of an unbiased estimate."""

    @property
    def effective(self) -> Any:  # type: ignore[override]
        """The effective number of particles at the newest step."""
        return self.stepper.read(self.buffer, self.stepper.program.filter.effective, self.newest)

    def joint_at(self, refs: Sequence[Ref], t: int) -> tuple[tuple[str, ...], Joint]:
        """Refuse a mean that is not finite, as in a gap that no factor reads."""
        dims, joint = super().joint_at(refs, t)
        if joint.moments:
            require_finite(", ".join(map(str, refs)), joint.moments.mean)
        return dims, joint


@dataclass(frozen=True)
class ParticleRecurrence(Recurrence[ParticleStep]):
    """`n` particles, whose draws follow from the seed and the step.

    With a lag, each particle carries its ancestors' values through the window.
    """

    n: int
    seed: int | None

    snapshot = ParticleSnapshot
    random = True

    def program(self, problem: Problem, t: int) -> ParticleStep:
        """Return the step, which all seeds share."""
        template = problem.template
        hidden = [v for name, v in template.variables.items() if not problem.settled(name)]
        usual = [(v,) for v in hidden if v.name not in problem.observed]
        about = [*(self.about or usual), *sliced.lagged(template, hidden, self.lag)]
        key = replace(self, seed=None, predicting=False).key(problem)
        bind = functools.partial(ParticleStep, self, problem, about)
        return sliced.bound(problem, key, about, 0, t, bind)

    def draw(self, stepper: Stepper[ParticleStep], t: int) -> None:
        """Seed the generators."""
        binding, rings = stepper.program.filter, stepper.program.rings
        arrays = stepper.workspace.arrays
        edges = (edge for edge in binding.port_inputs.generators if rings[edge] in arrays)
        states = {edge: arrays[rings[edge]][0] for edge in edges}
        binding.seed_generators(stepper.problem, states, (self.seed, t))

    def take_over(
        self, stepper: Stepper[ParticleStep], last: Snapshot[ParticleStep], redo: bool
    ) -> int:
        """Hand the particles on, or refuse if the new step needs values that they lack."""
        old, new = (each.program.filter.phases[-1].after for each in (last.stepper, stepper))
        if self.about and old != new:
            raise GraphError(
                f"The particles do not carry {list(self.about[0])}. Ask about a later step, or "
                "open the stream with a longer lag."
            )
        first = super().take_over(stepper, last, redo)
        if edge := stepper.program.cloud(first - 1):
            own = stepper.read(stepper.buffer, edge, 0)
            source = last.stepper.program.cloud(first - 1)
            assert source is not None
            theirs = last.stepper.read(last.before if redo else last.buffer, source, 0)
            if old != new or theirs.root.size > own.root.size:
                raise DataError(
                    f"Time {first} has data for a variable that the particles have drawn until "
                    "now. Name it in the first update, if only as None."
                )
            tree.apply(np.copyto, own, theirs)  # a shared covariance goes to every particle
        return first

    def fault(self, stepper: Stepper[ParticleStep], t: int) -> FactorGraphError:
        """Tell data that no particle explains from particles that overflow."""
        evidence = stepper.read(stepper.buffer, stepper.program.filter.evidence, t)
        if np.isfinite(evidence).all():
            return DataError(
                f"At time {t}: the beliefs are not finite: some particle overflowed, or reached a "
                "point where a function is undefined. Make the functions finite everywhere."
            )
        kind = ImpossibleEvidenceError if (evidence == -np.inf).any() else DataError
        return kind(
            f"At time {t}: no particle explains the data, or one is not finite. Check the data and "
            "the graph's functions, or use more particles."
        )

    def state(self, last: Snapshot[ParticleStep]) -> dict[str, Any]:
        """Leave out the generators, which each step seeds afresh."""
        states = super().state(last)["states"]
        return {
            "states": [
                {k: x for k, x in each.items() if "generators #" not in k} for each in states
            ]
        }

    def resumed(
        self,
        template: Template,
        parameters: Mapping[str, Any],
        compiled: bool | None,
        saved: Mapping[str, Any],
    ) -> Snapshot[ParticleStep] | None:
        """Also read format 1, which kept what it takes to run the last step again."""
        if "step" not in saved:
            return super().resumed(template, parameters, compiled, saved)
        (batch, sizes, coords, observed), step = saved["form"], saved["step"]
        plates, t = {dim: sizes[dim] for dim in template.dims}, step["time"]
        problem = readings.first_problem(template, {}, plates, parameters, saved.get("order"))
        problem.axes.sizes, problem.axes.coords = {**sizes, **problem.sizes}, dict(coords)
        problem = self.admitting(replace(problem, batch=batch), {}, observed, True)
        stepper = Stepper(
            replace(self, varying=frozenset(step["parameters"])), problem, t, compiled
        )
        for time, row in sorted(step["rows"].items()):
            stepper.write(time, row, True)
        stepper.write(t, stepper.varied(readings.overridden(problem, step["parameters"])), False)
        program, read = stepper.program, functools.partial(stepper.read, stepper.buffer)
        if cloud := program.cloud(t - 1):
            tree.apply(np.copyto, tree.leaves(read(cloud, t)), list(step["arriving"]))
        assert program.total is not None
        read(program.total, t)[...] = step["earlier"]
        stepper.aim(t, t)
        before = stepper.buffer.copy()
        stepper.run()
        return stepper.snapshot(t, before)
