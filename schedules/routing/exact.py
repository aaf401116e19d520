"""`Exact`, which is itself a choice: between a pass along a chain and a junction tree."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from factorgraph.data.problem import Problem
from factorgraph.errors import (
    FactorGraphError,
    ImpossibleEvidenceError,
    MissingRuleError,
    ScheduleError,
    TooLargeError,
)
from factorgraph.results.explanation import Explanation
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.base import Binding, Schedule
from factorgraph.schedules.chain.binding import ChainBinding, RoundOffError
from factorgraph.schedules.chain.schedules import ForwardBackward
from factorgraph.schedules.collapse import KeepAll
from factorgraph.schedules.routing.outline import (
    NARROW_SLICE,
    SEVERAL_SLOTS,
    WIDE_SLICE,
    Outline,
    has_exact_rule,
)
from factorgraph.variables import TIME, Ref

if TYPE_CHECKING:
    import xarray as xr

    from factorgraph.schedules.recurrence.base import Recurrence

Result = TypeVar("Result")
#: A plate of this many members is worth a loop; a tree's plan grows with each of them.
LONG_PLATE = 200
#: A graph with reals compiles as one slice, which makes repeated calls quickest, up to this size.
FEW_FACTORS = 8
#: Time is not written out into more factors than this.
MOST_UNROLLED = 10**6
#: Evidence that a chain finds impossible is checked on a tree of up to this many factors.
MOST_RECHECKED = 20_000
#: The chain that keeps every component of a mixture.
EXACT_CHAIN = ForwardBackward(KeepAll())


@dataclass(frozen=True)
class Exact(Schedule):
    """Exact beliefs, keeping every mixture component. What would not fit is refused at once.

    It runs along time or a long plate whose slices are small, and otherwise on a `JunctionTree`.
    """

    smooths = True

    def bind(self, problem: Problem) -> Binding[Posterior]:
        """Return the passes that find every belief."""
        return _require_exact(problem, chain_or_tree(problem, lambda how: how.bind(problem)))

    def bind_joint(self, problem: Problem, refs: Sequence[Ref]) -> Binding[Posterior]:
        """Return the passes that find a joint belief."""
        binding = chain_or_tree(problem, lambda how: how.bind_joint(problem, refs))
        return _require_exact(problem, binding)

    def bind_best(self, problem: Problem) -> Binding[Explanation]:
        """Return the passes that find the most probable states."""
        return chain_or_tree(problem, lambda how: how.bind_best(problem))

    def sample(self, problem: Problem, n: int | None, seed: Any) -> "dict[str, xr.DataArray]":
        """Draw from the exact posterior."""
        return self.infer(problem).sample(n, seed)

    def recurrence(self) -> "Recurrence[Any]":
        """Return the step that keeps every component, for as long as they fit."""
        return EXACT_CHAIN.recurrence()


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
    outline = Outline.of(problem)
    most = MOST_UNROLLED if isinstance(refusal, RoundOffError) else MOST_RECHECKED
    if outline.regular and outline.real and not outline.mixed and outline.unrolled(problem) <= most:
        with contextlib.suppress(FactorGraphError):
            found = _tree().infer(problem)
            found.log_evidence  # noqa: B018  (it raises if a direction is left flat)
            return from_tree(found)
    raise refusal


def chain_or_tree(
    problem: Problem,
    ask: Callable[[Schedule], Result],
    chain: Schedule = EXACT_CHAIN,
    ancestral: bool = False,
) -> Result:
    """Put a query to the route that looks quicker, and to the other if that one cannot serve.

    `ancestral` tells that a chain may need no messages at all, however wide the graph.
    """
    outline, steps = Outline.of(problem), problem.axes.sizes.get(TIME, 0)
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


def _require_exact(problem: Problem, binding: Binding[Posterior]) -> Binding[Posterior]:
    if isinstance(binding, ChainBinding) and not binding.exact:
        inexact = next(f for f in problem.template.factors if not has_exact_rule(f, problem))
        raise ScheduleError(
            f"{inexact} has no exact rule for unknown real variables. Leave the schedule out, "
            "or ask for schedules.ForwardBackward(collapse='all') to approximate only that."
        )
    return binding
