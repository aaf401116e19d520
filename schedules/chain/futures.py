"""Draws of the steps after a series, whose cost does not depend on the series' length.

What those steps read of the past is drawn from its joint belief. The rest is drawn parents first.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.data.series import MISSING
from factorgraph.engine import linalg
from factorgraph.errors import ScheduleError
from factorgraph.layout.sliced import timeline
from factorgraph.options import generator
from factorgraph.results.beliefs import pointwise
from factorgraph.results.draws import labelled_draws, with_draws
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.chain.sampling import Ancestral
from factorgraph.variables import TIME, Ref

if TYPE_CHECKING:
    import xarray as xr


def futures(ahead: Posterior, start: int, n: int | None, seed: Any) -> "dict[str, xr.DataArray]":
    """Draw the steps from `start` on, given a belief that is no mixture of paths before it.

    The values of earlier steps mean nothing. Raises `ScheduleError` if there are later readings,
    or if the graph cannot be drawn parents first.
    """
    problem, template = ahead.problem, ahead.problem.template
    timed = [v for v in template.variables.values() if v.over and v.kind != "input"]
    read = any(
        problem.present(v.name)[..., start:].any() for v in timed if v.name in problem.values
    )
    pinned = any(ref.step is not None for f in template.factors if f.dims for ref in f.refs)
    if read or pinned or template.dims != (TIME,):
        raise ScheduleError("The steps to come depend on more than the last few.")
    many, names = with_draws(problem, n), {v.name for v in timed}
    given = {k: x for k, x in many.observed.items() if k not in names and many.complete(k)}
    free = many.replaced(observed=given)
    rest = timeline.bound(free, "the rest", 0, (), functools.partial(Ancestral, free, partly=True))
    if rest.runner is None:
        raise ScheduleError("The graph cannot be drawn parents first.")

    known: dict[str, np.ndarray] = {}
    refs: list[Ref] = []
    for name, v in template.variables.items():
        if name in names:
            own = () if v.kind == "discrete" else (v.size,)
            shape = (problem.axes.sizes[TIME], *many.batch_shape, *own)
            known[name] = np.full(shape, np.nan if own else MISSING)
            known[name][:start] = 0
            deepest = max((ref.delay for ref in template.refs[name]), default=0)
            refs += [v.lag(k + 1) for k in range(deepest)]
        elif v.kind != "input" and name not in given:
            refs.append(v)
    rng = generator(seed)
    for ref, value in _drawn(ahead, refs, start, many, rng).items() if refs else ():
        if ref.delay:
            known[ref.variable.name][start - ref.delay] = value
        else:
            known[ref.variable.name] = value
    known |= {name: np.moveaxis(known[name], 0, len(many.batch)) for name in names}
    return labelled_draws(many, rest.draw(many, rng, known), n)


def _drawn(
    ahead: Posterior, refs: Sequence[Ref], step: int, many: Problem, rng: np.random.Generator
) -> dict[Ref, np.ndarray]:
    """Return a joint draw of some references at one step, for each member of a batch."""
    belief: Any = ahead.joint(*refs)
    belief = pointwise(belief, {TIME: step - max(ref.delay for ref in refs)})
    modes = {ref: ref.variable.size for ref in refs if ref.variable.kind == "discrete"}
    reals = {ref: ref.variable.size for ref in refs if ref not in modes}
    batch, found = many.batch_shape, dict[Ref, np.ndarray]()
    if modes:
        below = np.cumsum(belief._probs.reshape(*belief._probs.shape[: -len(modes)], -1), -1)
        codes = (below[..., :-1] <= below[..., -1:] * rng.random((*batch, 1))).sum(-1)
        found |= zip(modes, np.unravel_index(codes, [*modes.values()]), strict=True)
    if reals:
        lead, size = (*batch, *modes.values()), sum(reals.values())
        with np.errstate(all="ignore"):
            noise = np.vecmat(rng.standard_normal((*lead, size)), linalg.root(belief._cov))
        values = (belief.values + noise)[(*np.indices(batch, sparse=True), *found.values())]
        found |= {ref: values[..., at] for ref, at in linalg.spans(reals).items()}
    return found
