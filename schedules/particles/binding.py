"""The particle filter as a program, and its posterior."""

import copy
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from factorgraph import memory
from factorgraph.data.problem import Chunk, Problem
from factorgraph.engine.program import Edge, Loop, Program, Send, Step
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Spec
from factorgraph.engine.wiring import wire
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import DataError, ImpossibleEvidenceError, ScheduleError
from factorgraph.expressions import Affine
from factorgraph.factor import Factor
from factorgraph.families import Arrays, scalar
from factorgraph.families.gaussian import MixtureFamily
from factorgraph.layout.sliced import timeline
from factorgraph.layout.sliced.answers import Answer
from factorgraph.layout.sliced.families import SlotNaming
from factorgraph.layout.sliced.grounding import ONCE, Instance, Slot
from factorgraph.layout.sliced.slices import WORKING_COPIES, Frontier, Slice
from factorgraph.layout.sliced.timeline import Timeline, needed
from factorgraph.results.posterior import Posterior
from factorgraph.results.stepwise import StepwisePosterior
from factorgraph.schedules.chain.binding import ChainBinding
from factorgraph.schedules.chain.sends.work import part
from factorgraph.schedules.collapse import KeepAll
from factorgraph.schedules.particles import random, rules
from factorgraph.schedules.particles.slices import ParticleInputs, ParticleWork, Phases
from factorgraph.schedules.recurrence import sliced
from factorgraph.variables import TIME, Ref

if TYPE_CHECKING:
    import xarray as xr


About = Sequence[Sequence[Ref]] | None


class ParticleRunner(Runner):
    """Compiles sooner, since NumPy calls a user's function for one particle at a time."""

    def __init__(self, program: Program, n: int = 1) -> None:
        super().__init__(program)
        for i, send in enumerate(program.sends):
            if isinstance(send.source, Factor) and send.source.runs_users_code:
                self._efforts[i] *= 1 + n // 10


class ParticleBinding(ChainBinding):
    """A forward pass of particles. They are overwritten at each step, so memory does not grow.

    `online` finds the beliefs at every step, even about variables that do not move with time.
    """

    #: What the next run draws from, and the seed that the schedule was given.
    seed: Any = 0
    named_seed: int | None = 0

    def __init__(
        self, problem: Problem, n: int, about: About, online: bool, line: Timeline
    ) -> None:
        super().__init__(problem, line, in_step=False)
        grounding, self.particles = self.grounding, Slot("particle", n)
        if grounding.along not in (TIME, ONCE):
            raise ScheduleError(f"Particles run along time, not the plate {grounding.along!r}.")
        self.port_inputs: ParticleInputs = ParticleInputs(grounding)
        if about is None:
            about = [[v] for v in grounding.hidden if v.name not in problem.observed]
        if online:
            self.answers = sliced.answers(self.arrangement, about)
        else:
            self.answers = {
                ", ".join(map(str, x)): Answer(self.arrangement, x, True) for x in about
            }
        # Online, no question starts a phase of its own, so none changes the draws.
        queries = [
            replace(query, steps=range(line.length)) if online else query
            for answer in self.answers.values()
            for query in answer.queries
        ]
        self.phases = Phases(grounding, KeepAll(), queries).phases()
        line.require_steady([phase.steps for phase in self.phases])
        self.effective = Edge("effective", Spec(), self.evidence.dims, view=scalar("count"))
        self.clouds: dict[Frontier, Edge] = {}
        self.loops: dict[range, Loop] = {}
        #: For each phase, the frontier that the step before it leaves.
        self.earlier = [Frontier(), *(phase.after for phase in self.phases[:-1])]
        self.assemble(self._passes())
        self.runner = ParticleRunner(self.runner.program, n)

    @classmethod
    def of(cls, problem: Problem, n: int, about: About, seed: Any) -> Self:
        """Return the binding that the graph keeps, with a seed of its own."""
        problem.require_inputs()
        refs = [ref for group in about or () for ref in group]
        bind = functools.partial(cls, problem, n, about, False)
        binding = copy.copy(timeline.bound(problem, (cls, n, str(about)), 0, refs, bind))
        binding.seed, binding.named_seed = np.random.SeedSequence(seed).entropy, seed
        return binding

    def cloud(self, frontier: Frontier) -> Edge:
        """Return the edge that holds the particles of a frontier."""
        return self.clouds.setdefault(
            frontier, self._cloud(frontier, "particles", self.grounding.batch)
        )

    def _cloud(self, frontier: Frontier, kind: str, dims: tuple[str, ...]) -> Edge:
        count, n = self.particles.size, frontier.size
        labels, along = SlotNaming(self.grounding.template), (self.particles,)

        def parts(cloud: rules.Cloud) -> dict[str, Any]:
            found = {
                str(slot): labels.array(code, along)
                for slot, code in zip(frontier.discretes, cloud.codes, strict=True)
            }
            if n:
                axis = labels.components(frontier.reals)
                found["mean"] = labels.array(cloud.mean, along, axis)
                found["cov"] = labels.array(cloud.root.mT @ cloud.root, along, axis, axis.twin)
            return found

        codes = tuple(Spec((count,), int) for _ in frontier.discretes)
        like = rules.Cloud(codes, Spec((count, n)), Spec((1 if self._alike else count, n, n)))
        name = f"{kind}({', '.join(map(str, (*frontier.discretes, *frontier.reals)))})"
        return Edge(name, like, dims, view=Arrays(parts))

    def load(self, problem: Problem) -> Workspace:
        """Return a workspace that holds a problem's data and numbers, and fresh generators."""
        workspace = super().load(problem)
        used = (edge for edge in self.port_inputs.generators if edge in workspace.arrays)
        self.seed_generators(problem, {edge: workspace[edge] for edge in used}, self.seed)
        return workspace

    def seed_generators(self, problem: Problem, states: dict[Edge, np.ndarray], seed: Any) -> None:
        """Fill the arrays of the generators' edges."""
        if not (batch := self.grounding.batch):
            rng = np.random.default_rng(seed)
            for state in states.values():
                random.seed(state, rng)
            return
        grid = np.indices(problem.axes.shape(batch), sparse=True)
        offsets = problem.offsets if isinstance(problem, Chunk) else {}
        positions = [grid[batch.index(x)] + offsets.get(x, 0) for x in sorted(batch, key=str)]
        keys = random.member_keys(seed, positions)
        for edge, state in states.items():
            random.seed_members(state, keys, self.port_inputs.generators[edge])

    def reseed(self, entropy: int) -> None:
        """Mix a number into the seed of later runs."""
        self.seed = (self.named_seed or 0, entropy)

    def result(self, problem: Problem, workspace: Workspace) -> "ParticlePosterior":
        """Return the posterior."""
        return ParticlePosterior(problem, self, workspace)

    def step_evidence(self, problem: Problem, workspace: Workspace) -> tuple[Any, Any]:
        """Return the log evidence by (batch, step) and in total, or raise if there is none."""
        try:
            return super().step_evidence(problem, workspace)
        except ImpossibleEvidenceError as error:
            raise ImpossibleEvidenceError(
                f"{error} Or no particle came near it: use more."
            ) from None
        except DataError as error:
            raise DataError(
                f"{error} Or a function is undefined at some particle, or there is a gap in the "
                "data of a variable that has no factor of its own."
            ) from None

    @functools.cached_property
    def _alike(self) -> bool:
        """Whether all particles have one covariance, which is then worked out once."""
        return all(
            not each.discretes and (each.factor.linear or each.factor.additive)
            for each in self.grounding.instances
            if each.reals and (each.factor.has.forward or _selects(each))
        )

    def _passes(self) -> list[Step]:
        for phase, earlier in zip(self.phases, self.earlier, strict=True):
            work, weighed = self._weighed(phase, self.cloud(earlier))
            self._answer(work, shares := part(weighed, "shares"))
            work.sends.append(self._record(weighed))
            if phase.after != Frontier():
                args = [
                    shares,
                    work.random(random.uniform, ["resample"]),
                    *work.gathered(phase.after.discretes, phase.after.reals),
                ]
                work.sends.append(wire("resample", rules.resample, args, self.cloud(phase.after)))
            self.loops[phase.steps] = self.timeline.scan(phase.steps, needed(work.sends))
        return list(self.loops.values())

    def _weighed(self, phase: Slice, arriving: Any) -> tuple[ParticleWork, Edge]:
        work = ParticleWork(self.port_inputs, phase, self.particles, arriving)
        width = 1 + sum(slot.size for slot in work.vectors) ** (1 if self._alike else 2)
        memory.require(
            8 * WORKING_COPIES * width * math.prod(axis.size for axis in work.axes),
            f"{self.particles.size:,} particles, each with every state of {list(work.axes[:-1])}",
            "Use fewer particles, and give each discrete variable a Categorical of its own.",
        )
        return work, work.weigh()

    def _answer(self, work: ParticleWork, shares: Any) -> None:
        known = self.grounding.template.periods
        for query in work.phase.queries:
            periods = np.hstack([[], *(known.get(x.name, np.zeros(x.size)) for x in query.reals)])
            edge = work.send(
                f"belief({query.name})",
                "average over the particles",
                functools.partial(rules.belief, query.discretes, periods),
                [shares, *work.gathered(query.discretes, query.reals)],
                MixtureFamily(work.labels, query.discretes, query.reals),
            )
            work.sends += query.then(edge, None)

    def _record(self, weighed: Edge) -> Send:
        outputs = self.evidence, self.effective
        return wire("record", lambda x: x[1:], [weighed], outputs, bookkeeping=True)


def _selects(instance: Instance) -> bool:
    """Tell whether a mode changes which combination of the reals a factor reads."""
    ports = [port for port in instance.factor.ports.values() if isinstance(port, Affine)]
    atoms = [atom for port in ports for atom in port.atoms()]
    return any(atom.picks if isinstance(atom, Ref) else atom.selectors for atom in atoms)


class ParticlePosterior(StepwisePosterior):
    """The beliefs from `Particles`. `log_evidence` is the log of an unbiased estimate."""

    def __init__(self, problem: Problem, binding: ParticleBinding, workspace: Workspace) -> None:
        evidence, grounding = binding.step_evidence(problem, workspace), binding.grounding
        found = {name: x.belief(problem, workspace) for name, x in binding.answers.items()}
        super().__init__(problem, False, found, (*grounding.batch, grounding.along), evidence)
        self._n, self._seed, self._kind = binding.particles.size, binding.seed, type(binding)
        self._effective = workspace[binding.effective]
        for name, belief in found.items():
            require_finite(name, belief.values)

    @functools.cached_property
    def effective(self) -> "xr.DataArray":  # type: ignore[override]
        """The effective number of particles at each step. Where it is small, use more."""
        return self._by_step(self._effective, "effective")

    def _recording(self, problem: Problem, *about: Sequence[Ref]) -> Posterior:
        self.require_unedited("A joint belief")
        return self._kind.of(problem, self._n, about, self._seed).solve(problem, problem.compiled)


def require_finite(name: str, values: np.ndarray) -> None:
    """Raise unless a belief's mean or probabilities are finite."""
    if not np.isfinite(values).all():
        raise DataError(
            f"The belief about {name!r} is not finite. Either its data have a gap that no factor "
            "describes, or some particle overflowed or reached a point where a function is "
            "undefined. Give it a prior, or make the functions finite everywhere."
        )
