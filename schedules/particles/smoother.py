"""Particle smoothing by backward simulation, with the Gaussian part kept exact.

1. The filter keeps every step's particles, with their ancestors and what chance chose for them.
2. Going back, each path draws the reals that cross into its step, and then looks for another
   ancestor by a few Metropolis steps from its own (Bunch and Godsill 2013). So the work is linear
   in the particles, and a step without noise just keeps its ancestor.
3. Given its choices a path is linear and Gaussian, so a Kalman filter runs along each,
4. and a smoother back. Its Gaussians are averaged, or drawn from.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.engine.program import Access, Edge, Index, Scan, Send, Shift, Step
from factorgraph.engine.tree import Array, Spec
from factorgraph.engine.wiring import Derived, wire
from factorgraph.engine.workspace import Workspace
from factorgraph.factor import Factor
from factorgraph.layout.sliced.slices import Frontier, Query, Slice
from factorgraph.layout.sliced.timeline import needed
from factorgraph.messages.gaussian import Gaussian
from factorgraph.messages.nonlinear.angles import wrapped
from factorgraph.options import generator
from factorgraph.results.beliefs import Belief
from factorgraph.results.draws import labelled_draws, with_draws
from factorgraph.schedules.chain.sends.work import part
from factorgraph.schedules.particles import random, rules
from factorgraph.schedules.particles.binding import ParticleBinding, ParticlePosterior
from factorgraph.schedules.particles.rules import Cloud
from factorgraph.schedules.particles.slices import ParticleWork, Replay
from factorgraph.variables import Ref

if TYPE_CHECKING:
    import xarray as xr

#: The loop over the ancestors that a path tries, and their number. The first is its own.
PROPOSAL, PROPOSALS = "proposal", 8
#: What is certain must agree to these shares of its size and of its spread.
SAME_VALUE, SAME_SPREAD = 1e-11, 1e-7
FUTURE = "future"


class Lineage(NamedTuple):
    """For each particle: its ancestor, and the `ParticleWork.choices` that led from there to it."""

    ancestor: Array
    choices: tuple[Array, ...]


class PathEnd(NamedTuple):
    """Where each path stands: at a particle, whose states and drawn reals these are."""

    particle: Array
    codes: tuple[Array, ...]
    value: Array


class BackwardSimulation(ParticleBinding):
    """The filter, and then the three passes that smooth."""

    def cloud(self, frontier: Frontier) -> Edge:
        """Return the edge that holds every step's particles, for one member of a batch."""
        return self.clouds.setdefault(
            frontier, self._cloud(frontier, "particles", (self.grounding.along,))
        )

    def result(self, problem: Problem, workspace: Workspace) -> "PathPosterior":
        """Return the posterior."""
        return PathPosterior(problem, self, workspace)

    def _passes(self) -> list[Step]:
        self._edges: dict[Any, Edge] = {}
        self._forms: dict[range, tuple[Spec, ...]] = {}
        self.sizes[PROPOSAL] = PROPOSALS
        line, final = self.timeline, self.phases[-1].after
        both = list(zip(self.phases, self.earlier, strict=True))

        def sweep(sends: Any, reverse: bool = False) -> list[Step]:
            bodies = [(each[0].steps, sends(*each)) for each in both[:: -1 if reverse else 1]]
            return [line.scan(steps, body, reverse) for steps, body in bodies if body]

        steps = sweep(self._filter)
        steps.append(line.scan(range(line.length - 1, line.length), self._ends(final)))
        steps += [*sweep(self._simulate, reverse=True), *sweep(self._filter_again)]
        if final.reals:
            steps.append(self.at_end(_copy("start back", self.cloud(final), self._smoothed(final))))
        return steps + sweep(self._smooth, reverse=True)

    def _before(self, frontier: Frontier) -> Access:
        return self.cloud(frontier).at({self.grounding.along: Shift(-1)})

    def _edge(self, name: str, like: Any, timed: bool, key: Any = None) -> Edge:
        edge = Edge(name, like, (self.grounding.along,) * timed)
        return self._edges.setdefault((name, like if key is None else key), edge)

    def _lineage(self, phase: Slice) -> Edge:
        like = Lineage(Spec((self.particles.size,), int), self._forms[phase.steps])
        return self._edge("lineage", like, True)

    def _path(self, phase: Slice) -> Any:
        forms = self._forms[phase.steps]
        return self._edge("paths", forms, True) if forms else ()

    def _end(self, frontier: Frontier, name: str = "path ends") -> Edge:
        codes, mean, _ = self.cloud(frontier).like
        like = PathEnd(Spec((self.particles.size,), int), codes, mean)
        return self._edge(name, like, False, frontier)

    def _smoothed(self, frontier: Frontier) -> Edge:
        return self._edges.setdefault(frontier, self._cloud(frontier, "smoothed", ()))

    def _filter(self, phase: Slice, earlier: Frontier) -> list[Send]:
        work, weighed = self._weighed(phase, self._before(earlier))
        count, after = self.particles.size, phase.after
        self._forms[phase.steps] = tuple(Spec((count, *x.shape), x.dtype) for _, x in work.choices)
        rule = functools.partial(_resample, [len(x.shape) for _, x in work.choices])
        args = [part(weighed, "shares"), work.random(random.uniform, ["resample"])]
        args += [[value for value, _ in work.choices], *work.gathered(after.discretes, after.reals)]
        resample = wire("resample", rule, args, (self.cloud(after), self._lineage(phase)))
        return needed([*work.sends, self._record(weighed), resample])

    def _ends(self, final: Frontier) -> list[Send]:
        """Start a path at each of the last particles."""
        work = self._replay("end ", self.phases[-1], self._before(self.earlier[-1]))
        work.sends.clear()
        args = [self.cloud(final), self._noise(work, final.size)]
        work.sends.append(wire("start the paths", _start, args, self._end(final)))
        return work.sends

    def _simulate(self, phase: Slice, earlier: Frontier) -> list[Step]:
        count, after, before = self.particles.size, phase.after, phase.before
        lineage = self._lineage(phase)
        here, steps = self._end(after), list[Step]()
        if path := self._path(phase):
            steps.append(wire("follow", _followed, [lineage, here], path))
        if earlier == Frontier():
            return steps
        found, like = self._end(earlier, "ancestors"), (Spec((count,)), Spec((count,)))
        held, proposed = self._edge("ancestors' weights", like, False), Edge("proposed")
        cloud = Derived(functools.partial(rules.among, (count,)), proposed, self._before(earlier))
        work = self._replay("back ", phase, cloud)
        moves, work.sends = work.sends, []
        chances = work.random(random.uniform, ["propose", "accept"], 2, count)
        args = [Index(PROPOSAL), chances, lineage, here]
        work.sends += [wire("propose ancestors", _proposed, args, proposed), *moves]
        codes, vector = work.gathered(after.discretes, after.reals)
        logs = [*work.log_weights, Derived(_agreeing, codes, here)]
        if after.reals:
            args = [[vector], [part(here, "value")]]
            met = work.moved("meeting", "meet the later path", rules.impose, args)
            logs += [part(met, "log_weight"), Derived(_reaching, vector, met, here)]
            work.supports.append(part(met, "support"))
        own = Derived(
            _drawn,
            proposed,
            *work.gathered(before.discretes, before.reals),
            self._noise(work, before.size),
        )
        args = [Index(PROPOSAL), chances, logs, work.supports, own, found, held]
        work.sends.append(wire("accept or refuse", _accepted, args, (found, held)))
        steps.append(Scan(PROPOSAL, needed(work.sends)))
        return [*steps, _copy("step back", found, self._end(earlier))]

    def _filter_again(self, phase: Slice, earlier: Frontier) -> list[Send]:
        if phase.after == Frontier():
            return []
        work = self._replay("again ", phase, self._before(earlier))
        args = work.gathered(phase.after.discretes, phase.after.reals)
        return needed(
            [*work.sends, wire("filter each path", rules.packed, args, self.cloud(phase.after))]
        )

    def _smooth(self, phase: Slice, earlier: Frontier) -> list[Send]:
        work, after = self._replay("smooth ", phase, self._before(earlier)), phase.after
        if after.reals:
            args = [work.gathered((), after.reals)[1], Derived(_gaussian, self._smoothed(after))]
            work.moved("smoothing", "smooth each path", rules.steer, args)
        self._read_out(work)
        if earlier.reals:
            args = work.gathered(phase.before.discretes, phase.before.reals)
            work.sends.append(wire("pass back", rules.packed, args, self._smoothed(earlier)))
        return needed(work.sends)

    def _read_out(self, work: Replay) -> None:
        self._answer(work, Derived(_equal_shares, self._end(self.phases[-1].after)))

    def _replay(self, tag: str, phase: Slice, arriving: Any) -> Replay:
        return Replay(tag, self._path(phase), self.port_inputs, phase, self.particles, arriving)

    def _noise(self, work: ParticleWork, size: int) -> Any:
        if not size:
            return None
        rows = [f"crossing {i}" for i in range(size)]
        return Derived(np.transpose, work.random(random.normal, rows, size, self.particles.size))


class ParticleDraws(BackwardSimulation):
    """The same passes, of which the last draws each path's reals in place of averaging them."""

    @classmethod
    def drawn(
        cls, problem: Problem, particles: int, own_seed: Any, n: int | None, seed: Any
    ) -> "dict[str, xr.DataArray]":
        """Return `n` draws, from at least as many particles."""
        many, rng = with_draws(problem, n), generator(seed)
        about = [[v] for v in problem.unknown]
        seeds = np.random.SeedSequence(own_seed).entropy, int(rng.integers(2**63))
        self = cls.of(problem, count := max(particles, n or 1), about, seeds)
        workspace, values = self.run(problem, problem.compiled), {}
        self.step_evidence(problem, workspace)
        chosen = rng.choice(count, n or 1, replace=False)
        for name, answer in self.answers.items():
            each = [workspace[self._edges["draws", query.name]] for query in answer.queries]
            dims, stored = (*problem.batch, *answer.over), self.arrangement.dims(answer.timed)
            array = self.arrangement.arranged(each, stored, answer.plates, dims)
            values[name] = np.moveaxis(array.take(chosen, len(dims)), len(dims), 0)
            if name in problem.template.periods:
                values[name] = wrapped(values[name], problem.template.periods[name])
        return labelled_draws(many, values, n, rng)

    def _read_out(self, work: Replay) -> None:
        if slots := list(work.vectors):
            args = [list(work.vectors.values()), self._noise(work, sum(x.size for x in slots))]
            work.moved("drawing", "draw each path's reals", rules.sample, args)
        timed = {query.name: x.timed for x in self.answers.values() for query in x.queries}
        for query in work.phase.queries:
            edge = Edge(
                f"draws({query.name})", self._like(query), self.arrangement.dims(timed[query.name])
            )
            edge = self._edges.setdefault(("draws", query.name), edge)
            args = work.gathered(query.discretes, query.reals)
            work.sends.append(wire("record", _value, args, edge, bookkeeping=True))

    def _like(self, query: Query) -> Spec:
        count = self.particles.size
        return Spec((count, query.reals[0].size)) if query.reals else Spec((count,), int)


class PathPosterior(ParticlePosterior):
    """The beliefs from `Particles` that smooth. The evidence and `effective` are the filter's."""

    def sample(self, n: int | None = None, seed: Any = None) -> "dict[str, xr.DataArray]":
        """Draw whole paths given all the data, in another run; see `factorgraph.sample`."""
        self.require_unedited("Sampling")
        return ParticleDraws.drawn(self.problem, self._n, self._seed, n, seed)

    def within(self, asked: Mapping[Factor, Sequence[Ref]]) -> dict[Factor, Belief]:
        """As for any posterior, but from one run."""
        plain = (
            x
            for x in asked.values()
            if all(isinstance(at, int) for ref in x for at in ref.picks.values())
        )
        about = {", ".join(map(str, refs)): refs for refs in plain}
        if about.keys() - self._found.keys():
            problem = self.problem.uncertain(ref.variable.name for x in about.values() for ref in x)
            found = self._recording(problem, *about.values())
            self._found = {name: found._belief(refs) for name, refs in about.items()} | self._found
        return super().within(asked)


def _copy(label: str, source: Edge, target: Edge) -> Send:
    return Send(label, lambda message: message, [source], target, bookkeeping=True)


def _resample(
    ranks: Sequence[int], shares: Array, chance: Array, choices: Sequence[Array], *frontier: Any
) -> tuple[Cloud, Lineage]:
    chosen, lead = rules.survivors(shares, chance), shares.shape
    kept = (rules.taken(lead, chosen, x, rank) for x, rank in zip(choices, ranks, strict=True))
    lineage = Lineage(chosen % lead[-1], tuple(kept))
    return rules.among(lead, chosen, rules.packed(*frontier)), lineage


def _equal_shares(paths: PathEnd) -> Array:
    return 0.0 * paths.particle + 1 / len(paths.particle)


def _gaussian(cloud: Cloud) -> Gaussian:
    return Gaussian.of(cloud.mean, {FUTURE: cloud.root})


def _drawn(particle: Array, codes: Sequence[Array], vector: Gaussian, noise: Array) -> PathEnd:
    value = vector.mean if noise is None else rules.sample([vector], noise, {}).value[0]
    return PathEnd(particle, tuple(codes), value)


def _start(cloud: Cloud, noise: Array) -> PathEnd:
    every = np.arange(len(cloud.mean))
    return _drawn(every, cloud.codes, _gaussian(cloud), noise)


def _followed(lineage: Lineage, here: PathEnd) -> tuple[Array, ...]:
    return tuple(np.take(x, here.particle, 0) for x in lineage.choices)


def _proposed(turn: Array, chances: Array, lineage: Lineage, here: PathEnd) -> Array:
    count = len(here.particle)
    other = np.minimum((chances[0] * count).astype(int), count - 1)
    return np.where(turn == 0, np.take(lineage.ancestor, here.particle, 0), other)


def _agreeing(codes: Sequence[Array], here: PathEnd) -> Array:
    """Rule out the ancestors that would hand on other states than the path has."""
    pairs = zip(codes, here.codes, strict=True)
    return sum((np.where(own == wanted, 0.0, -np.inf) for own, wanted in pairs), np.zeros(()))


def _reaching(vector: Gaussian, met: rules.Moved, here: PathEnd) -> Array:
    """Rule out the ancestors from which a component without noise would miss the path."""
    slack = SAME_VALUE * (vector.extent.mean + abs(here.value)) + SAME_SPREAD * vector.extent.spread
    return np.where((abs(met.value[0] - here.value) <= slack).all(-1), 0.0, -np.inf)


def _accepted(
    turn: Array,
    chances: Array,
    logs: Sequence[Array],
    supports: Sequence[Array],
    proposal: PathEnd,
    old: PathEnd,
    held: tuple[Array, Array],
) -> tuple[PathEnd, tuple[Array, Array]]:
    """Take a Metropolis step. Densities on different supports cannot be compared, so never swap."""
    log_weight = sum(logs, np.zeros(()))
    support = sum((np.log(3.0 + i) * x for i, x in enumerate(supports)), np.zeros(()))
    better = (
        (np.log(chances[1]) < log_weight - held[0]) & (support == held[1]) & (held[0] > -np.inf)
    )
    return tree.where((turn == 0) | better, (proposal, (log_weight, support)), (old, held))


def _value(codes: Sequence[Array], vector: Gaussian) -> Array:
    return codes[0] if codes else vector.mean
