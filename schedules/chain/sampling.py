"""Drawing from a graph: parents first where that is possible, otherwise from the posterior."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Observed, Problem, missing
from factorgraph.data.series import MISSING
from factorgraph.engine.program import Edge, Program, Send, Step, scanned
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Array, Spec
from factorgraph.engine.wiring import wire
from factorgraph.errors import DataError
from factorgraph.layout.sliced import timeline
from factorgraph.layout.sliced.grounding import Grounding, Instance
from factorgraph.layout.sliced.port_inputs import PortInputs
from factorgraph.layout.sliced.slices import changes
from factorgraph.layout.sliced.timeline import Timeline
from factorgraph.layout.walk import parents_first
from factorgraph.options import generator
from factorgraph.results.draws import labelled_draws, with_draws
from factorgraph.schedules.chain import paths
from factorgraph.schedules.chain.beliefs import Pass
from factorgraph.schedules.collapse import Collapse
from factorgraph.variables import TIME

if TYPE_CHECKING:
    import xarray as xr


def posterior_samples(
    problem: Problem, collapse: Collapse, n: int | None, seed: Any
) -> "dict[str, xr.DataArray]":
    """Draw the discrete paths, and then the reals given each path.

    Shifting every linear factor by a draw of its own noise makes the posterior mean an exact
    sample (Papandreou and Yuille 2010). Where factors are approximated, the backward pass draws
    each step from its conditional instead, so the draws have the smoother's own moments.
    """
    rng, many = generator(seed), with_draws(problem, n)
    hidden = problem.unknown
    values: dict[str, Array] = {}
    if any(variable.kind == "discrete" for variable in hidden):
        binding = paths.bind(problem, paths.for_draws(problem, collapse), drawn=True)
        workspace = binding.load(replace(problem, axes=many.axes))
        for edge in binding.chances:
            rng.random(out=workspace[edge])
        binding.runner.run(workspace, problem.compiled)
        binding.step_evidence(problem, workspace)
        values = {k: np.ascontiguousarray(v) for k, v in binding.codes(problem, workspace).items()}
        many = many.with_values(values, many.batch)
    if reals := [variable for variable in hidden if variable.kind == "real"]:
        smoother = Pass(collapse, "ep").bind(many, [[variable] for variable in reals], drawing=True)
        workspace = smoother.load(many)
        for edge in smoother.noise.values():
            rng.standard_normal(out=workspace[edge])
        smoother.runner.run(workspace, problem.compiled)
        posterior = smoother.result(many, workspace)
        values |= {variable.name: np.asarray(posterior[variable]) for variable in reals}
        values = _with_whole_counts(many, values, rng)
    return labelled_draws(many, values, n, rng)


def _with_whole_counts(
    many: Problem, values: dict[str, Array], rng: np.random.Generator
) -> dict[str, Array]:
    """Mend the draws of counts that other factors read, for which the smoother had Gaussians.

    After the last reading all is drawn again, parents first. Earlier gaps are rounded.
    """
    template = many.template
    counts = {f.defines.variable.name for f in template.counting if f.defines} & values.keys()
    if not (counts := counts - template.outputs.keys()):
        return values
    values = values | {name: np.maximum(np.rint(values[name]), 0.0) for name in counts}
    if TIME not in template.dims:
        return values

    def axis(name: str, batch: tuple[str, ...]) -> int:
        return (*batch, *template.variables[name].over).index(TIME)

    timed = {name for name, v in template.variables.items() if TIME in v.over and v.kind != "input"}
    start, inputs = 0, {k: x for k, x in many.observed.items() if k not in {*timed, *values}}
    for name in timed & many.given.keys():
        each = many.given[name]
        seen = np.nonzero(~missing(each.array))[each.dims.index(TIME)]
        start = max(start, seen.max(initial=-1) + 1)
    free = replace(many, observed=inputs)
    rest = timeline.bound(free, "the rest", 0, (), functools.partial(Ancestral, free, partly=True))
    if rest.runner is None or start == many.axes.sizes[TIME]:
        return values
    known = {}
    for name in {*values, *many.values} - inputs.keys():
        array = values.get(name)
        if array is None:
            array = np.expand_dims(many.values[name], many.lacking_axes(name))
        known[name] = array = array.copy()
        if name in timed:
            later = np.moveaxis(array, axis(name, many.batch), 0)[start:]
            later[...] = np.nan if array.dtype == float else MISSING
    drawn = rest.draw(many, rng, known)
    return {name: drawn[name] for name in values}


def samples(
    problem: Problem, collapse: Collapse, n: int | None, seed: Any
) -> "dict[str, xr.DataArray]":
    """Draw every variable that has no data."""
    problem.require_inputs()
    many = with_draws(problem, n)
    ancestral = _ancestral(many)
    if ancestral.runner is None:
        return posterior_samples(problem, collapse, n, seed)
    rng, gaps = generator(seed), problem.template.outputs.keys() & problem.observed
    return labelled_draws(many, ancestral.draw(many, rng), n, rng if gaps else None)


def is_ancestral(problem: Problem, n: int | None) -> bool:
    """Tell whether n true samples come from drawing parents first."""
    problem.require_inputs()
    return _ancestral(with_draws(problem, n)).runner is not None


def _ancestral(many: Problem) -> "Ancestral":
    return timeline.bound(many, "ancestral", 0, (), functools.partial(Ancestral, many))


class Ancestral:
    """Draws each variable from its own factor. `runner` is None unless that gives a true sample.

    If the values are `partly` known, only the gaps are drawn, and a variable needs no factor.
    """

    def __init__(self, problem: Problem, line: Timeline, partly: bool = False) -> None:
        self.runner: Runner | None = None
        self._partly = partly
        hidden = Grounding(problem, line.shape, line.length)
        if any(variable.name in problem.observed for variable in hidden.hidden):
            return
        # Drawn values are written where data would be read from, so every port reads plain arrays.
        self._drawn = {variable.name: Observed(problem.batch, "none") for variable in hidden.hidden}
        self._grounding = Grounding(
            replace(problem, observed={**problem.observed, **self._drawn}), line.shape, line.length
        )
        self._port_inputs, self._noise = PortInputs(self._grounding), dict[Instance, Edge]()
        cuts = changes(hidden.instances, line.length)
        steps: list[Step] = []
        for start, stop in itertools.pairwise(sorted(cut for cut in cuts if cut <= line.length)):
            order = _drawing_order(hidden, start, partly)
            if order is None:
                return
            steps.append(line.scan(range(start, stop), [self._send(each) for each in order]))
        self._slots = {variable.name: hidden.slots(variable)[0] for variable in hidden.hidden}
        self.runner = Runner(Program(scanned(hidden.batch, steps)))

    def draw(
        self, problem: Problem, rng: np.random.Generator, known: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        """Return a draw of each variable, (batch, its own dimensions, components)."""
        assert self.runner is not None
        edges = {name: self._port_inputs.data(slot).edge for name, slot in self._slots.items()}
        given = self._port_inputs.load(problem, without=edges.values())
        workspace = self.runner.workspace({self._grounding.along: 1, **problem.axes.sizes}, given)
        for name, edge in edges.items() if self._partly else ():
            blank = np.nan if workspace[edge].dtype == float else MISSING
            workspace[edge][...] = (known or {}).get(name, blank)
        for edge in self._noise.values():
            rng.standard_normal(out=workspace[edge])
        self.runner.run(workspace, problem.compiled)
        for name, edge in edges.items():
            if not (
                np.isfinite(workspace[edge]).all()
                or (name in problem.template.outputs and self._partly)
            ):
                raise DataError(
                    f"The draws of {name!r} overflow. Shorten the series, or make it stable."
                )
        return {name: workspace[edge] for name, edge in edges.items()}

    def _send(self, instance: Instance) -> Send:
        factor, slot, grounding = instance.factor, instance.defines, self._grounding
        assert slot is not None
        like = Spec((slot.size,) if grounding.is_real(slot) else ())
        dims = (*grounding.batch, *[grounding.along] * (len(instance.steps) > 1))
        noise = self._noise.setdefault(instance, Edge(f"noise of {instance}", like, dims))
        ports = self._port_inputs.ports(instance, (), {}, without=factor.child)
        rule = functools.partial(_draw, factor.rules.draw)
        return wire(
            f"draw from {instance}",
            rule,
            [noise, ports, self._port_inputs.data(slot) if self._partly else None],
            self._port_inputs.data(slot),
            source=factor,
        )


def _draw(
    rule: Callable[..., Array], noise: Array, ports: Mapping[str, Any], known: Array
) -> Array:
    drawn = rule(noise, **ports)
    return drawn if known is None else np.where(missing(known), drawn, known)


def _drawing_order(grounding: Grounding, t: int, partly: bool) -> list[Instance] | None:
    """Return a step's factors with parents first, or None unless each hidden slot has just one."""
    fresh = {
        slot for v in grounding.hidden for slot in grounding.slots(v) if slot.lag == 0 or t == 0
    }
    active = [x for x in grounding.instances if t in x.steps and (x.reals or x.discretes)]
    owners = {each.defines: each for each in active if each.factor.has.draw}
    fresh = fresh & owners.keys() if partly else fresh
    if len(owners) != len(active) or set(owners) != fresh:
        return None
    factors = {}
    for child, each in owners.items():
        slots = [slot.current if slot.pin == t else slot for slot in each.hidden]
        factors[each] = child, [slot for slot in slots if slot != child]
    order = [each for each, _ in parents_first(factors, fresh, "breadth")]
    return None if None in order else [*filter(None, order)]
