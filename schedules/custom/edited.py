"""A built-in schedule with some of its sends changed, added, dropped or reordered."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.engine.program import Edge, Loop, Program, Repeat, Send, Step
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Tree
from factorgraph.engine.user_code.auditing import guarded
from factorgraph.engine.user_code.pinning import Pin, Session
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import ScheduleError
from factorgraph.results.beliefs import Belief
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.base import Binding, QueryName, Rerun, Schedule
from factorgraph.schedules.custom.convergence import converged, watched
from factorgraph.schedules.custom.soundness import (
    DryRun,
    checked,
    iterations,
    program_of,
    shortened,
)
from factorgraph.variables import Ref, Variable

if TYPE_CHECKING:
    from factorgraph.stepping.cursor import Cursor


@dataclass(frozen=True)
class Edited(Schedule):
    """Another schedule, with its program passed through a function.

    Parameters
    ----------
    base
        The schedule to start from. It still loads the data and labels the result.
    edit
        Takes the list of its sends and loops, and returns another; see `rewrite`.
    exact
        Whether the edit leaves an exact schedule exact.
    """

    base: Schedule
    edit: Callable[[list[Step]], Sequence[Step]]
    exact: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.base, Schedule) or not callable(self.edit):
            raise ScheduleError("Edited takes a schedule, and a function of its list of steps.")
        object.__setattr__(self, "bayesian", self.base.bayesian)
        object.__setattr__(self, "stochastic", self.base.stochastic)
        # An edit that changes the answers may leave beliefs that no longer go with the evidence.
        object.__setattr__(self, "smooths", self.base.smooths and self.exact)

    def answers(self, query: QueryName) -> bool:
        """Tell whether the base answers a query, with a program that can be edited."""
        return super().answers(query) and self.base.answers(query)

    def bind(self, problem: Problem) -> Binding:
        """Return the edited program, or refuse one that reads a message before it exists."""
        return EditedBinding(self, self.base.bind(problem), problem)

    def seeded(self) -> "Edited":
        """Return the same edit of the base, with its seed fixed."""
        return dataclasses.replace(self, base=self.base.seeded())

    def bind_joint(self, problem: Problem, refs: Sequence[Ref]) -> Binding:
        """Return the edited program that finds a joint belief."""
        return EditedBinding(self, self.base.bind_joint(problem, refs), problem)

    def bind_best(self, problem: Problem) -> Binding:
        """Return the edited program that finds the most probable states."""
        return EditedBinding(self, self.base.bind_best(problem), problem)


class EditedBinding(Binding):
    """Runs another program on the edges of the binding `base`."""

    def __init__(
        self, schedule: Edited, base: Binding, problem: Problem, pin: Pin | None = None
    ) -> None:
        self.schedule, self.base = schedule, base
        self.pin = pin or problem.template.pinned(schedule.edit)
        with Session():
            (self._edit,) = self.pin.roots()
            bound, key = problem.template.bound, (self.pin, self._edit, base.program)
            self.runner, self.watched = bound(key, self._edited)
        sizes = tuple(problem.axes.sizes.items())
        bound((key, sizes), lambda: self._check(base.load(problem)))

    def load(self, problem: Problem) -> Workspace:
        """Return the base's workspace, with room for any new edges."""
        old = self.base.load(problem)
        sizes = iterations(self.program) | old.sizes
        workspace = self.runner.workspace(sizes, {edge: old[edge] for edge in old.arrays})
        workspace.arrays = {**old.arrays, **workspace.arrays}
        return workspace

    def result(self, problem: Problem, workspace: Workspace) -> Any:
        """Return the base's result. Where it runs again for a new question, that is edited too."""
        result = self.base.result(problem, workspace)
        if not converged(self.watched, workspace):
            object.__setattr__(result, "converged", False)
        elif self.schedule.exact:
            return result
        return marked(result, self._rerun)

    def belief_so_far(
        self, cursor: "Cursor", variable: Variable, position: Mapping[str, int], rerun: Rerun
    ) -> Belief | None:
        """Return what the base makes of the messages on its edges."""
        return self.base.belief_so_far(cursor, variable, position, rerun)

    def message_between(
        self, cursor: "Cursor", sender: Any, receiver: Any, position: Mapping[str, int]
    ) -> Any:
        """Return what the base finds on an edge of the graph."""
        return self.base.message_between(cursor, sender, receiver, position)

    def edited_alike(self, other: Binding, problem: Problem) -> Binding:
        """Return another binding with the base's edits, and then this one."""
        return EditedBinding(
            self.schedule, self.base.edited_alike(other, problem), problem, self.pin
        )

    def reseed(self, entropy: int) -> None:
        """Mix a number into the base's seed."""
        self.base.reseed(entropy)

    def _edited(self) -> tuple[Runner, dict[Edge, Repeat]]:
        old = self.base.program
        steps = program_of(self._edit(list(old.steps)), "The edit").steps
        known = [loop.until for loop in old.loops if isinstance(loop, Repeat)]
        found, edges = watched(rewrite(steps, lambda s: s if s in old.sends else checked(s)), known)
        return Runner(Program(found)), edges

    def _rerun(self, binding: Binding, problem: Problem) -> Workspace:
        return self.edited_alike(binding, problem).run(problem, problem.compiled)

    def _check(self, loaded: Workspace) -> None:
        old = self.base.program
        sizes = shortened(iterations(self.program) | loaded.sizes, old, self.program)
        inputs = {*old.edges} - old.written
        before, after = DryRun(old, sizes, inputs), DryRun(self.program, sizes, inputs)
        after.require_sound(excused=before.faults)  # the base loads those itself
        read = {access.edge for send in old.sends for access in send.reads}
        for edge, places in before.sent.items():
            if edge not in read:
                after.require_sent(edge, places or ())


def marked(result: Any, edits: Rerun) -> Any:
    """Return the result of an edited run, marked as approximate; see `Posterior.edits`."""
    if "exact" in vars(result):
        object.__setattr__(result, "exact", False)  # a policy is frozen
    if isinstance(result, Posterior):
        result.edits = edits
    return result


def rewrite(steps: Sequence[Step], change: Callable[[Send], Any]) -> list[Step]:
    """Return steps with each send, however deep in loops, replaced by ``change(send)``.

    That is a send, a loop, or a list of them; an empty list drops the send, and None keeps it.
    """
    found: list[Step] = []
    for step in steps:
        if isinstance(step, Loop):
            body = rewrite(step.body, change)
            found.append(step if body == list(step.body) else dataclasses.replace(step, body=body))
        else:
            new = change(step)
            found += [step] if new is None else new if isinstance(new, list | tuple) else [new]
    return found


def amended(send: Send, change: Callable[[Tree], Tree]) -> Send:
    """Return a send whose message is passed through `change`, a rule like any other."""

    @functools.wraps(send.rule)
    def rule(*inputs: Tree) -> Tree:
        return tree.apply(
            lambda access, message: change(message) if access is first else message,
            *(send.output, send.rule(*inputs)),
        )

    first, change = send.writes[0], guarded(change, f"amendment of {send.label!r}")
    return dataclasses.replace(send, label=f"{send.label}, amended", rule=rule)
