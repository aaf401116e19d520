"""Which approximation suits a graph whose unknown reals meet factors that are not linear."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.errors import (
    ScheduleError,
)
from factorgraph.factor import Factor
from factorgraph.layout.walk import has_loop
from factorgraph.schedules.base import Schedule
from factorgraph.schedules.chain.schedules import ForwardBackward
from factorgraph.schedules.routing.outline import MANY_SLOTS, SEVERAL_SLOTS, Outline, has_exact_rule
from factorgraph.variables import TIME, Variable

if TYPE_CHECKING:
    pass

#: Without time, heavy tails run as a chain in a graph of up to this many factors.
FEW_READINGS = 40


def approximation(problem: Problem) -> Schedule:
    """Return expectation propagation or one pass, for a graph without time that is not linear.

    One pass wins where only functions need approximating, and propagation would lose what one joint
    belief keeps: an unknown angle, or the correlation around a loop through a function's value.
    """
    from factorgraph.schedules.loopy.schedules import ExpectationPropagation

    template, propagation = problem.template, ExpectationPropagation()
    if problem.needs_moment_matching:
        curved = [f for f in template.factors if not has_exact_rule(f, problem)]
        if all(factor.has.stand_in for factor in curved):
            return _for_counts_and_tails(problem, curved) or propagation
        return propagation
    hidden = [
        (factor, out.variable)
        for factor in template.factors
        if not factor.linear and (out := factor.defines) and out.variable.kind == "real"
        if not problem.complete(out.variable.name)
    ]
    if any(np.any(factor.periods) for factor, _ in hidden):
        return ForwardBackward()
    leaves = all(variable.over or len(template.refs[variable.name]) == 1 for _, variable in hidden)
    return propagation if leaves or propagation.bind(problem).network.tree else ForwardBackward()


def needs_a_search(problem: Problem) -> bool:
    """Tell whether functions of unknown reals meet a flat prior, or lie on loops.

    Matching moments needs proper beliefs, and around loops it counts readings twice. A mode with
    Laplace's approximation does neither.
    """
    template, hidden = problem.template, set(problem.unknown)
    factors = [f for f in template.factors if any(ref.variable in hidden for ref in f.refs)]
    curved = [f for f in factors if not f.linear and not f.has.second_order]
    if not (curved and all(f.has.tangent for f in curved)):
        return False
    if any(v.kind == "discrete" for v in hidden):
        return False
    if TIME not in template.dims:
        return _flat_or_loopy(problem, hidden)
    pins = ({ref.step for ref in f.refs if ref.variable in hidden} - {None} for f in curved)
    if any(len(steps) > 1 for steps in pins):
        return True
    first = [f.defines for f in factors if f.defines and not any(ref.delay for ref in f.refs)]
    if {ref.variable for ref in first} >= hidden:
        return False
    try:
        ForwardBackward().bind(problem)
    except ScheduleError:
        return True
    return False


def _flat_or_loopy(problem: Problem, hidden: set[Variable]) -> bool:
    """Tell whether only functions read some site, or they close loops that one pass cannot take."""
    from factorgraph.layout.flat import Flat

    flat, template = Flat.of(problem), problem.template
    leaves = {f.defines.variable.name for f in template.factors if f.defines}
    leaves = {name for name in leaves if len(template.refs[name]) == 1}
    inner = flat.sites.mask({v.name for v in hidden} - leaves)
    read, held = np.zeros((2, flat.sites.count), bool)
    for group in flat.groups:
        read[group.sites] = True
        own = slice(None) if group.linear or group.factor.has.second_order else group.child
        held[group.sites[:, own if own is not None else []]] = True
    if (inner & read & ~held).any():
        return True
    curved = [g for g in flat.split(inner) if not g.linear and inner[g.sites[0]].sum() > 1]
    defining = all(g.child is not None and inner[g.sites[0, g.child]] for g in curved)
    if not curved or (
        defining
        and inner.sum() <= SEVERAL_SLOTS
        and not any(r.picks for g in curved for r in g.factor.refs)
    ):
        return False
    rows = (g.sites[:, inner[g.sites[0]]].tolist() for g in flat.split(inner))
    return has_loop(row for each in rows for row in each)


def _for_counts_and_tails(problem: Problem, factors: Sequence[Factor]) -> Schedule | None:
    """Return a schedule that keeps one joint belief, if some factors without time need one.

    A tree is quickest. A chain holds modes too, and a reading whose heavy tail widens the belief,
    which matters among a few.
    """
    from factorgraph.schedules.gauss_newton.propagation import JointPropagation
    from factorgraph.schedules.loopy.schedules import ExpectationPropagation

    outline, heavy = Outline.of(problem), any(factor.heavy_tailed for factor in factors)
    counts = [x.part[0].variable.name for x in factors if x.counts and x.part]
    if not all(problem.complete(name) or name in problem.template.outputs for name in counts):
        return ForwardBackward()
    if not outline.mixed:
        few = outline.unrolled(problem) <= FEW_READINGS and outline.slots <= SEVERAL_SLOTS
        # A chain weighs only readings, so one hidden child among several could mislead it.
        read = all(x.part and x.part[0].variable.name in problem.values for x in factors)
        alone = len(factors) == 1 and not factors[0].dims
        return ForwardBackward() if heavy and few and (read or alone) else JointPropagation()
    if any(name not in problem.values for name in counts):  # loopy rules only weigh counts
        return ForwardBackward()
    if not any(factor.entries for factor in factors):
        return ForwardBackward() if heavy and outline.slots <= MANY_SLOTS else None
    if ExpectationPropagation().bind(problem).network.tree:
        return None
    if outline.slots > MANY_SLOTS:
        raise ScheduleError(
            f"{factors[0]} ties {outline.slots} unknown reals together under hidden modes, and no "
            "schedule is both quick and right for that. Ask for schedules.ForwardBackward(), which "
            "takes minutes to compile, or ExpectationPropagation(), whose variances are too small."
        )
    return ForwardBackward()
