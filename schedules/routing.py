"""Which schedule runs when none is named: every default, and every limit behind one.

`Exact` is here because it is such a choice, between a chain and a junction tree. A schedule other
than the chain is imported when a problem first needs it, which keeps a first answer quick.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.errors import (
    FactorGraphError,
    ImpossibleEvidenceError,
    MissingRuleError,
    ScheduleError,
    TooLargeError,
)
from factorgraph.factor import Factor
from factorgraph.layout.sliced.grounding import ONCE, Shape
from factorgraph.layout.walk import has_loop
from factorgraph.results.beliefs import Belief
from factorgraph.results.explanation import Explanation
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.base import Binding, Schedule
from factorgraph.schedules.chain import paths, sampling
from factorgraph.schedules.chain.binding import ChainBinding, RoundOffError
from factorgraph.schedules.chain.schedules import Filter, ForwardBackward
from factorgraph.schedules.collapse import KeepAll, KeepLast, policy
from factorgraph.template import Template
from factorgraph.variables import TIME, Ref, Variable

if TYPE_CHECKING:
    import xarray as xr

    from factorgraph.schedules.loopy.sum_product import WrittenOrder
    from factorgraph.schedules.planning.base import Planner
    from factorgraph.schedules.planning.formulation.problem import Task
    from factorgraph.schedules.recurrence.base import Recurrence

Result = TypeVar("Result")
#: A chain compiles a slice of about this many factors. Over a plate it is used only for fewer.
WIDE_SLICE, NARROW_SLICE = 500, 64
#: An exact fit loops over cases or time while a slice has this many factors, so compiles quickly.
NARROW_FIT = 40
#: A chain's compile time grows with its hidden real slots. Beyond these, over time and over a
#: plate, a tree gives the first answer far sooner.
MANY_SLOTS, SEVERAL_SLOTS = 24, 8
#: Without time, heavy tails run as a chain in a graph of up to this many factors.
FEW_READINGS = 40
#: A step that a factor is pinned to adds loops, which take as long to compile as this many slots.
SLOTS_PER_PIN = 3
#: A chain whose message has more states than two to this power may lose to a tree.
WIDE_FRONTIER_BITS = 14
#: A plate of this many members is worth a loop; a tree's plan grows with each of them.
LONG_PLATE = 200
#: A graph with reals compiles as one slice, which makes repeated calls quickest, up to this size.
FEW_FACTORS = 8
#: Time is not written out into more factors than this.
MOST_UNROLLED = 10**6
#: Evidence that a chain finds impossible is checked on a tree of up to this many factors.
MOST_RECHECKED = 20_000
#: The best path and draws try every path of a switching chain, up to this many.
FEW_PATHS = 2**14


@dataclass(frozen=True)
class Exact(Schedule):
    """Exact beliefs, keeping every mixture component. What would not fit is refused at once.

    It runs along time or a long plate whose slices are small, and otherwise on a `JunctionTree`.
    """

    smooths = True

    def bind(self, problem: Problem) -> Binding[Posterior]:
        """Return the passes that find every belief."""
        return _require_exact(problem, _chain_or_tree(problem, lambda how: how.bind(problem)))

    def bind_joint(self, problem: Problem, refs: Sequence[Ref]) -> Binding[Posterior]:
        """Return the passes that find a joint belief."""
        binding = _chain_or_tree(problem, lambda how: how.bind_joint(problem, refs))
        return _require_exact(problem, binding)

    def bind_best(self, problem: Problem) -> Binding[Explanation]:
        """Return the passes that find the most probable states."""
        return _chain_or_tree(problem, lambda how: how.bind_best(problem))

    def sample(self, problem: Problem, n: int | None, seed: Any) -> "dict[str, xr.DataArray]":
        """Draw from the exact posterior."""
        return self.infer(problem).sample(n, seed)

    def recurrence(self) -> "Recurrence[Any]":
        """Return the step that keeps every component, for as long as they fit."""
        return _EXACT_CHAIN.recurrence()


_CHAIN, _EXACT_CHAIN = ForwardBackward(), ForwardBackward(KeepAll())


def for_marginals(problem: Problem, schedule: Schedule | None = None) -> Schedule:
    """Return the schedule that was asked for, if it can take the problem, or else the default."""
    _require_feasible(problem)
    if schedule is not None:
        if not _checked(schedule).bayesian:
            problem.template.require_fixed_parameters(schedule)
        return schedule
    if problem.template.random:
        from factorgraph.schedules.variational.schedule import Variational

        return Variational()
    if problem.template.nonlinear and _needs_a_search(problem):
        from factorgraph.schedules.gauss_newton.schedule import GaussNewton

        return GaussNewton()
    if _static_and_nonlinear(problem):
        return _approximation(problem)
    if TIME in problem.template.dims:
        outline = _Outline.of(problem)
        if outline.mixed or not outline.wide:
            return _CHAIN
    return Exact()


def for_best(problem: Problem, schedule: Schedule | None = None) -> Schedule:
    """Return the schedule for the most probable states: by default exact, if paths are few."""
    linear = not (problem.needs_moment_matching or _static_and_nonlinear(problem))
    exact = schedule is None and linear and _few_paths(problem)
    how = for_marginals(problem, Exact() if exact else schedule)
    if schedule is None and isinstance(how, ForwardBackward):
        return ForwardBackward(paths.for_best(problem))
    return how


def for_statistics(problem: Problem, schedule: Schedule | None = None) -> Schedule:
    """Return the schedule of a fit's E step. An exact one runs as a chain if slices are narrow."""
    how = for_marginals(problem, schedule)
    if isinstance(how, Exact) and _Outline.of(problem).factors <= NARROW_FIT:
        with contextlib.suppress(ScheduleError, TooLargeError):  # a tree may still serve
            _EXACT_CHAIN.bind_statistics(problem)
            return _EXACT_CHAIN
    return how


def for_reference(problem: Problem, schedule: Schedule | None = None) -> Schedule:
    """Return the schedule that `factorgraph.compare` holds another against."""
    return for_marginals(problem, schedule or Exact())


def for_written_order(problem: Problem) -> "WrittenOrder":
    """Return what makes the sends of `Kit.send`: those of the sum-product algorithm."""
    from factorgraph.schedules.loopy.sum_product import WrittenOrder

    return WrittenOrder(problem)


def for_stream(template: Template, schedule: Schedule | None = None) -> Schedule:
    """Return the schedule that was asked for, or else the default for a stream."""
    if schedule is not None:
        return _checked(schedule)
    if template.random:
        from factorgraph.schedules.variational.online.schedules import Online

        return Online()
    return ForwardBackward()


def for_plan(
    task: "Task", schedule: "Planner[Any] | None" = None, repeated: bool = False
) -> "Planner[Any]":
    """Return the planner that was asked for, or the exact one if it serves, or else `Iterated`.

    Hidden modes call for one that plans over beliefs.
    A plan that is `repeated` at every step, as a controller's is, takes only a few passes.
    """
    from factorgraph.schedules.planning.base import Planner
    from factorgraph.schedules.planning.dynamic_programming import DynamicProgramming
    from factorgraph.schedules.planning.formulation.sensors import Sensors
    from factorgraph.schedules.planning.ilqr.iterated import IN_THE_LOOP, Iterated

    if not isinstance(schedule, Planner | None):
        raise ScheduleError(f"{schedule!r} does not plan. Pass one such as schedules.Iterated().")
    if schedule is not None:
        return schedule
    found: Planner[Any] = DynamicProgramming()
    if task.beyond_riccati:
        found = IN_THE_LOOP if repeated else Iterated()
    if not task.stage.modes or Sensors.of(task).complete:
        return found
    from factorgraph.schedules.planning.hidden_state.planners import DualControl, PointBased

    if not PointBased.obstacle(task):
        return PointBased()
    return found if DualControl.obstacle(task) else DualControl(found)


def for_paths() -> Schedule:
    """Return the default inference of `PathIntegral`."""
    return ForwardBackward()


def posterior(problem: Problem, schedule: Schedule | None = None) -> Posterior:
    """Return a problem's posterior, under the schedule that was asked for or else the default."""
    how = for_marginals(problem, schedule)
    found = retried(how, problem, lambda: how.infer(problem), lambda found: found)
    found.predictor = functools.partial(_predictions, how)
    return found


def _predictions(how: Schedule, problem: Problem, variable: Variable) -> Belief:
    """Return one-step predictions, by the schedule's own filter or else by the default one."""
    from factorgraph.schedules.chain.predictions import predictions

    if not isinstance(how, Filter | ForwardBackward):
        how = Filter(KeepAll() if _few_paths(problem) else KeepLast())
    return predictions(policy(how.collapse), problem, variable)


def samples(problem: Problem, n: int | None, seed: Any) -> "dict[str, xr.DataArray]":
    """Draw every variable that has no data: parents first wherever that gives true samples."""
    _require_feasible(problem)
    variables = problem.template.variables
    if (
        _static_and_nonlinear(problem)
        and all(problem.complete(name) for name, v in variables.items() if v.kind == "discrete")
        and not sampling.is_ancestral(problem, n)
    ):
        return posterior(problem).sample(n, seed)
    chain = ForwardBackward(KeepAll() if _few_paths(problem) else KeepLast())
    ancestral = all(variables[name].kind == "input" for name in problem.values)
    return retried(
        chain,
        problem,
        lambda: _chain_or_tree(problem, lambda how: how.sample(problem, n, seed), chain, ancestral),
        lambda found: found.sample(n, seed),
    )


def retried(
    schedule: Schedule,
    problem: Problem,
    run: Callable[[], Result],
    from_tree: Callable[[Posterior], Result],
) -> Result:
    """Return ``run()``, or if round-off may have stopped a smoother's chain, a tree's answer.

    A chain settles each flat direction and each exact reading as it comes. A tree weighs all the
    readings together, so it keeps the digits of a slow sine or of a long run without noise.
    `from_tree` takes the result from that tree's posterior.
    """
    try:
        return run()
    except (RoundOffError, ImpossibleEvidenceError) as error:
        if not isinstance(schedule, ForwardBackward | Exact):
            raise
        refusal = error
    outline = _Outline.of(problem)
    most = MOST_UNROLLED if isinstance(refusal, RoundOffError) else MOST_RECHECKED
    if outline.regular and outline.real and not outline.mixed and outline.unrolled(problem) <= most:
        with contextlib.suppress(FactorGraphError):
            found = _tree().infer(problem)
            found.log_evidence  # noqa: B018  (it raises if a direction is left flat)
            return from_tree(found)
    raise refusal


def _chain_or_tree(
    problem: Problem,
    ask: Callable[[Schedule], Result],
    chain: Schedule = _EXACT_CHAIN,
    ancestral: bool = False,
) -> Result:
    """Put a query to the route that looks quicker, and to the other if that one cannot serve.

    `ancestral` tells that a chain may need no messages at all, however wide the graph.
    """
    outline, steps = _Outline.of(problem), problem.axes.sizes.get(TIME, 0)
    unrolled = outline.unrolled(problem)
    if not outline.regular or (steps and unrolled > MOST_UNROLLED):
        return ask(chain)
    if steps:
        narrow = not outline.wide or (ancestral and outline.factors <= WIDE_SLICE)
    else:
        small = outline.factors <= NARROW_SLICE and outline.slots <= SEVERAL_SLOTS
        long = small and outline.repeated >= LONG_PLATE
        narrow = (long and not outline.wide) or (outline.real and unrolled <= FEW_FACTORS)
    if narrow:
        try:
            return ask(chain)
        except (TooLargeError, ScheduleError) as error:
            too_many_paths = steps and outline.mixed and isinstance(error, TooLargeError)
            if too_many_paths or isinstance(error, MissingRuleError):
                raise
        return ask(_tree())
    try:
        return ask(_tree())
    except TooLargeError:
        if not (ancestral or (steps and outline.factors <= WIDE_SLICE)):
            raise
    return ask(chain)


@functools.cache
def _tree() -> Schedule:
    from factorgraph.schedules.junction.schedule import JunctionTree

    return JunctionTree()


def _approximation(problem: Problem) -> Schedule:
    """Return expectation propagation or one pass, for a graph without time that is not linear.

    One pass wins where only functions need approximating, and propagation would lose what one joint
    belief keeps: an unknown angle, or the correlation around a loop through a function's value.
    """
    from factorgraph.schedules.loopy.schedules import ExpectationPropagation

    template, propagation = problem.template, ExpectationPropagation()
    if problem.needs_moment_matching:
        curved = [f for f in template.factors if not _has_exact_rule(f, problem)]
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


def _needs_a_search(problem: Problem) -> bool:
    """Tell whether functions of unknown reals meet a flat prior, or lie on loops.

    Matching moments needs proper beliefs, and around loops it counts readings twice. A mode with
    Laplace's approximation does neither.
    """
    template = problem.template
    plates = (problem.axes.sizes[dim] for dim in template.dims if dim != TIME)

    def decide() -> bool:
        hidden = {
            v for k, v in template.variables.items() if v.kind != "input" and not problem.settled(k)
        }
        factors = [f for f in template.factors if any(r.variable in hidden for r in f.refs)]
        curved = [f for f in factors if not f.linear and not f.has.second_order]
        if not curved or not all(f.has.tangent for f in curved):
            return False
        if any(v.kind == "discrete" for v in hidden):
            return False
        if TIME not in template.dims:
            return _flat_or_loopy(problem, hidden)
        if any(
            len({ref.step for ref in f.refs if ref.variable in hidden} - {None}) > 1 for f in curved
        ):
            return True
        first = [f.defines for f in factors if f.defines and not any(ref.delay for ref in f.refs)]
        if {ref.variable for ref in first} >= hidden:
            return False
        try:
            ForwardBackward().bind(problem)
        except ScheduleError:
            return True
        return False

    return template.bound(("needs a search", problem.form, *plates), decide)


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

    outline, heavy = _Outline.of(problem), any(factor.heavy_tailed for factor in factors)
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


def _static_and_nonlinear(problem: Problem) -> bool:
    """Tell whether a graph without time has an unknown real in a factor that is not linear."""
    template = problem.template
    return TIME not in template.dims and not all(map(problem.settled, template.nonlinear))


def _few_paths(problem: Problem) -> bool:
    variables, sizes = problem.template.variables, problem.axes.sizes
    bits = sum(
        math.log2(variable.size) * math.prod(sizes[dim] for dim in variable.over)
        for name, variable in variables.items()
        if variable.kind == "discrete" and not problem.complete(name)
    )
    return TIME not in sizes or bits <= math.log2(FEW_PATHS)


def _checked(schedule: Schedule) -> Schedule:
    if not isinstance(schedule, Schedule):
        raise ScheduleError(f"{schedule!r} is not a schedule. Pass one such as schedules.Filter().")
    return schedule


def _require_feasible(problem: Problem) -> None:
    if problem.template.constrained:
        from factorgraph.layout.flat.constraints import require_feasible

        require_feasible(problem)


def _require_exact(problem: Problem, binding: Binding[Posterior]) -> Binding[Posterior]:
    if isinstance(binding, ChainBinding) and not binding.exact:
        inexact = next(f for f in problem.template.factors if not _has_exact_rule(f, problem))
        raise ScheduleError(
            f"{inexact} has no exact rule for unknown real variables. Leave the schedule out, "
            "or ask for schedules.ForwardBackward(collapse='all') to approximate only that."
        )
    return binding


class _Outline(NamedTuple):
    """A problem as a chain would see it, apart from the length of time.

    A slice has `factors` and hidden real `slots`, and is `repeated` over plates. A message has
    `bits`. The problem is `regular` unless some factor has no exact rule, and `mixed` if it hides
    both kinds of variable.
    """

    factors: int
    slots: int
    repeated: int
    bits: float
    regular: bool
    real: bool
    mixed: bool

    @classmethod
    def of(cls, problem: Problem) -> "_Outline":
        template = problem.template
        plates = (problem.axes.sizes[dim] for dim in template.dims if dim != TIME)
        # The outline of a plain discrete network is the same whatever is observed.
        plain = not template.dims and template.bound("discrete", lambda: _is_discrete(template))
        key = ("outline", plain or problem.form, *plates)
        return template.bound(key, lambda: cls._of(problem))

    def unrolled(self, problem: Problem) -> int:
        return self.factors * self.repeated * problem.axes.sizes.get(TIME, 1)

    @property
    def wide(self) -> bool:
        large = self.factors > WIDE_SLICE or self.slots > MANY_SLOTS
        return self.regular and (large or self.bits > WIDE_FRONTIER_BITS)

    @classmethod
    def _of(cls, problem: Problem) -> "_Outline":
        template, shape, sizes = problem.template, Shape.of(problem), problem.sizes
        looped, variables = {shape.along, *shape.batch}, template.variables.values()
        hidden = [v for v in variables if v.kind != "input" and not problem.complete(v.name)]
        reals = {v for v in hidden if v.kind == "real"}

        def count(dims: tuple[str, ...], entries: dict[str, int]) -> int:
            return math.prod(entries.get(dim) or sizes[dim] for dim in dims if dim not in looped)

        pins = {ref.step for refs in template.refs.values() for ref in refs} - {None, 0}
        bits, slots = 0.0, SLOTS_PER_PIN * len(pins)
        for v in hidden if shape.along != ONCE else ():
            lags = [ref.delay for ref in template.refs[v.name]]
            held = max([0, *lags]) if shape.along in v.over else 1
            if v not in reals:
                bits += held * count(v.over, {}) * math.log2(v.size)
            elif held or v.name not in problem.observed:  # readings with gaps share one slot
                slots += max(held, 1) * count(v.over, {})
        return cls(
            sum(count(factor.dims, factor.entries) for factor in template.factors),
            slots,
            math.prod(size for dim, size in sizes.items() if dim in looped and dim != TIME),
            bits,
            all(_has_exact_rule(factor, problem) for factor in template.factors),
            bool(reals),
            0 < len(reals) < len(hidden),
        )


def _has_exact_rule(factor: Factor, problem: Problem) -> bool:
    reals = (ref.variable.name for ref in factor.refs if ref.variable.kind == "real")
    if not all(map(problem.complete, reals)):
        return factor.linear
    return factor.has.log_density


def _is_discrete(template: Template) -> bool:
    return all(variable.kind == "discrete" for variable in template.variables.values())
