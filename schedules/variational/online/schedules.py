"""The schedules that learn random parameters a step at a time."""

import numbers
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from factorgraph.data.problem import Problem
from factorgraph.errors import ScheduleError, UnknownNameError
from factorgraph.layout.sliced.timeline import CannotStretchError
from factorgraph.options import require_count
from factorgraph.schedules.base import Binding, Schedule
from factorgraph.schedules.collapse import Prune
from factorgraph.schedules.recurrence.sliced import Questions
from factorgraph.schedules.variational.expected_factors import EVIDENCE
from factorgraph.schedules.variational.online.hypotheses import BranchingUpdates
from factorgraph.schedules.variational.online.hypothesis_rules import Distinct
from factorgraph.schedules.variational.online.recurrence import OnlineRecurrence
from factorgraph.schedules.variational.online.series import SeriesBinding
from factorgraph.schedules.variational.online.soft import SoftUpdates
from factorgraph.schedules.variational.online.updates import Updates
from factorgraph.variables import Ref


@dataclass(frozen=True)
class Online(Schedule):
    """Online variational Bayes: weigh each step's states, then update the parameters once.

    A parameter's statistics follow ``S <- f S + r s``, with r the responsibility and s the step's
    own. The prior is never forgotten. Runs in `factorgraph.stream`, or over a series in `infer`.

    Parameters
    ----------
    forgetting
        The share f that each step keeps, above 0 and at most 1: one for all random parameters, or
        one by name. Those not named never forget. The memory is about ``1 / (1 - f)`` steps.
    weighted
        Forget by ``f ** r``, so that an idle member keeps what it knows: True, or some names.
    evidence
        How a member's belief scores a reading: ``"predictive"``, its Student-t; ``"expected"``, the
        variational ``E log p``; or ``"plug-in"``, the density at a point estimate (MAP).
    passive
        Parameters that learn from the responsibilities without having a say in them.
    """

    forgetting: float | Mapping[str, float] = field(default=1.0, hash=False)
    weighted: bool | Collection[str] = False
    evidence: Literal["predictive", "expected", "plug-in"] = "predictive"
    passive: Collection[str] = ()

    bayesian = True
    #: Whether a prediction can treat the leaves as hidden.
    predicts_leaves = True

    def __post_init__(self) -> None:
        shares = [self.forgetting]
        if isinstance(self.forgetting, Mapping):
            shares = list(self.forgetting.values())
            object.__setattr__(
                self, "forgetting", dict(zip(_names(self.forgetting), shares, strict=True))
            )
        for share in shares:
            if not isinstance(share, numbers.Real) or not 0 < float(share) <= 1:
                raise ScheduleError(
                    f"forgetting is the share kept at each step, above 0 and at most 1, not "
                    f"{share!r}. For a memory of n steps give 1 - 1/n."
                )
        if self.evidence not in EVIDENCE:
            raise UnknownNameError("kind of evidence", self.evidence, EVIDENCE)
        if not isinstance(self.weighted, bool):
            object.__setattr__(self, "weighted", _names(self.weighted))
        object.__setattr__(self, "passive", _names(self.passive))

    def kept(self, name: str) -> float:
        """Return the share of a parameter's statistics that a step keeps."""
        shares = self.forgetting
        return float(shares.get(name, 1.0) if isinstance(shares, Mapping) else shares)

    def weighs(self, name: str) -> bool:
        """Tell whether a parameter's members forget only as they learn."""
        chosen = self.weighted if isinstance(self.weighted, bool) else name in self.weighted
        return chosen or self.kept(name) == 1

    def divisible(self, problem: Problem) -> list[str]:
        """Return the variables whose readings, if partial, call for another form of the steps."""
        reals = (v for v in problem.template.variables.values() if v.kind == "real")
        return [variable.name for variable in reals if variable.size > 1]

    def updates(self, problem: Problem, role: str, asked: Questions = ()) -> Updates:
        """Return the sends of a step, for a ``"series"``, a ``"stream"`` or a ``"prediction"``.

        They find the beliefs that are `asked` for, besides that about each hidden variable.
        """
        template = problem.template
        for option in (self.forgetting, self.weighted, self.passive):
            for name in option if isinstance(option, Collection) else ():
                if name not in template.random:
                    raise UnknownNameError("random parameter", name, template.random)
        structure = self._structure(template.random)
        try:
            key = (structure, role, str(asked), problem.form, *problem.plates.values())
            return template.bound(key, lambda: structure._updates(problem, role, asked))
        except CannotStretchError:
            raise ScheduleError(f"The steps of this graph never settle under {self}.") from None

    def bind(self, problem: Problem) -> Binding:
        """Return one pass through a recorded series."""
        return SeriesBinding(self, problem)

    def recurrence(self) -> OnlineRecurrence:
        """Return the step that a stream runs."""
        return OnlineRecurrence(self)

    def _structure(self, random: Iterable[str]) -> Self:
        """Return the schedule without its run-time numbers, so that others share its program."""
        return replace(self, forgetting=0.5, weighted=[*filter(self.weighs, random)])

    def _updates(self, problem: Problem, role: str, asked: Questions) -> Updates:
        return SoftUpdates(problem, self, role, asked)


@dataclass(frozen=True)
class Hypotheses(Online):
    """Keep several paths of one switching chain, each with its own beliefs about the parameters.

    Each step continues every hypothesis into every state, weighs the branches, and prunes. In each
    survivor the current state's members learn the whole reading, so none is ever blurred by another
    state's data. With room for every path the result is exact. Other options are as for `Online`.

    Each path filters any hidden reals while it learns, and chooses at each step the states of any
    other discrete variables, such as one that marks outliers.

    Parameters
    ----------
    keep
        The pruning policy, `Distinct` or `Prune`; a number stands for `Distinct` with that many.
    on_demand
        Open states in order, as the data ask for them. The graph must treat them all alike.
        By default they open so if their priors are the same and the chain is `Sticky`.
    merge
        After this many steps in one state, pool it with any other if one set of parameters explains
        the data of both better than two. By default states never merge.
    retire
        Forget a state that was used for fewer steps than this, once it has been idle ten times as
        long. A state that merges or retires is free to open again.
    """

    keep: Any = 8
    on_demand: bool | None = None
    merge: int | None = None
    retire: int | None = None

    predicts_leaves = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.keep, Prune):
            object.__setattr__(self, "keep", Distinct(self.keep))
        for name in ("merge", "retire"):
            if getattr(self, name) is not None:
                require_count(getattr(self, name), name, 1)

    def divisible(self, problem: Problem) -> list[str]:
        """Leave out those that only the filter of hidden reals reads, which takes any gaps."""
        template = problem.template
        reals = {name for name, variable in template.variables.items() if variable.kind == "real"}
        hidden = reals - problem.observed.keys()
        reads = [{ref.variable.name for ref in factor.refs} for factor in template.factors]
        unfiltered = {name for names in reads if hidden.isdisjoint(names) for name in names}
        return [name for name in super().divisible(problem) if name in unfiltered]

    def _structure(self, random: Iterable[str]) -> Self:
        return replace(super()._structure(random), merge=self.merge and 1, retire=self.retire and 1)

    def _updates(self, problem: Problem, role: str, asked: Questions) -> Updates:
        return BranchingUpdates(problem, self, role, asked)


def _names(given: Any) -> tuple[str, ...]:
    keys = [given] if isinstance(given, str | Ref) else given
    if not isinstance(keys, Iterable):
        raise ScheduleError(f"Expected the names of random parameters, not {given!r}.")
    return tuple(key.variable.name if isinstance(key, Ref) else key for key in keys)
