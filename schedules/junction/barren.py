"""Leaving out what no reading depends on, where the tree of the whole graph would not fit.

A variable is *barren* if neither it nor any descendant has data. Its distribution then sums to one
whatever its parents are, so it matters only to beliefs about itself and its descendants.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from factorgraph.data.problem import Problem
from factorgraph.engine.runner import Runner
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import TooLargeError
from factorgraph.factor import Factor
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.base import Binding
from factorgraph.schedules.junction.posterior import UnrolledPosterior
from factorgraph.template import Template
from factorgraph.variables import Ref


class Pruned(Binding):
    """The tree without the barren variables. A belief about one of those takes a tree of its own.

    Parameters
    ----------
    bind
        Gives the tree for all of a problem's graph.
    refusal
        Why that cannot serve. It stands unless the deepest barren variable's tree fits too.
    """

    def __init__(
        self, problem: Problem, bind: Callable[[Problem], Binding], refusal: TooLargeError
    ) -> None:
        self.barren, self._bind, self._refusal = barren(problem), bind, str(refusal)
        if not self.barren:
            raise refusal
        depth: dict[str, int] = {}
        for name, factor in self.barren.items():
            depth[name] = 1 + max(depth.get(ref.variable.name, 0) for ref in factor.refs)
        try:
            bind(self._keeping(problem, [max(depth, key=depth.__getitem__)]))
        except TooLargeError:
            raise refusal from None
        self._template = self._keeping(problem, []).template
        self._tree = bind(self._pruned(problem))

    @property
    def runner(self) -> Runner:  # type: ignore[override]
        """The runner of the tree without any barren variable."""
        return self._tree.runner

    def load(self, problem: Problem) -> Workspace:
        """Return that tree's workspace."""
        return self._tree.load(self._pruned(problem))

    def result(self, problem: Problem, workspace: Workspace) -> Posterior:
        """Return the posterior of a run that was stepped."""
        return PrunedPosterior(problem, self, self._tree.result(self._pruned(problem), workspace))

    def solve(self, problem: Problem, compiled: bool | None = None) -> Posterior:
        """Run that tree."""
        return PrunedPosterior(problem, self, self._tree.solve(self._pruned(problem), compiled))

    def about(self, problem: Problem, names: Iterable[str]) -> Posterior:
        """Return the posterior of the graph that has some barren variables back."""
        larger = self._keeping(problem, names)
        return self._bind(larger).solve(larger, larger.compiled)

    @property
    def best(self) -> NoReturn:
        """Refuse: a distribution's largest term is not one, so here barren variables count."""
        raise TooLargeError(self._refusal)

    def samples(self, *_: Any) -> NoReturn:
        """Refuse: a draw is of all the variables together."""
        raise TooLargeError(self._refusal)

    def _pruned(self, problem: Problem) -> Problem:
        return dataclasses.replace(problem, template=self._template)

    def _keeping(self, problem: Problem, names: Iterable[str]) -> Problem:
        """Return the problem with no barren variable but some, and their ancestors."""
        template, gone, pending = problem.template, dict(self.barren), list(names)
        for name in pending:
            if name in gone:
                pending += [ref.variable.name for ref in gone.pop(name).refs]
        variables = {name: each for name, each in template.variables.items() if name not in gone}
        unused = set(gone.values())
        factors = tuple(factor for factor in template.factors if factor not in unused)
        kept = Template(variables, factors, template.parameters, template.step, template.implied)
        return dataclasses.replace(problem, template=kept)


class PrunedPosterior(UnrolledPosterior):
    """Exact beliefs. Those about barren variables are found on first access."""

    def __init__(self, problem: Problem, binding: Pruned, pruned: Posterior) -> None:
        super().__init__(problem, exact=True)
        self._binding, self._pruned = binding, pruned

    @property
    def log_evidence(self) -> Any:
        """The log probability of the data: a float, or a DataArray over a batch."""
        return self._pruned.log_evidence

    def sample(self, n: int | None = None, seed: Any = None) -> NoReturn:
        """Raise `TooLargeError`: draws take the tree of the whole graph."""
        self._binding.samples()

    def _belief(self, refs: Sequence[Ref]) -> Any:
        names = [ref.variable.name for ref in refs if ref.variable.name in self._binding.barren]
        if names:
            self.require_unedited(f"A belief about {names[0]!r}")
        self._pruned.edits = self.edits
        return (self._binding.about(self.problem, names) if names else self._pruned)._belief(refs)


def barren(problem: Problem) -> dict[str, Factor]:
    """Return the single variables that are barren, parents first, each with its distribution."""
    template, found = problem.template, dict[str, Factor]()
    own = {f.defines.variable.name: f for f in template.factors if f.defines and not f.dims}
    mentions = {name: len(refs) for name, refs in template.refs.items()}
    pending = list(own)
    for name in pending:
        unread = mentions[name] == 1 and name not in problem.values
        if unread and name in own and not template.variables[name].over:
            found[name] = own[name]
            for ref in own[name].refs:
                mentions[ref.variable.name] -= 1
                pending.append(ref.variable.name)
    return dict(reversed(found.items()))
