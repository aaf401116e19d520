"""Whether the iterations in a user's program ended because their `until` was met."""

import dataclasses
from collections.abc import Collection, Sequence

from factorgraph.engine.program import Edge, Loop, Repeat, Step
from factorgraph.engine.tree import Spec
from factorgraph.engine.wiring import wire
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import warn_unconverged
from factorgraph.families import scalar


def watched(
    steps: Sequence[Step], known: Collection[Edge | None] = (), around: tuple[str, ...] = ()
) -> tuple[list[Step], dict[Edge, Repeat]]:
    """Return steps in which each outermost `Repeat` keeps its `until`, and the edges that hold it.

    Loops with no `until` have a fixed length, and those with a `known` one report for themselves.
    """
    found, edges = [], {}
    for step in steps:
        if isinstance(step, Repeat) and step.until is not None and step.until not in known:
            edge = Edge("converged", Spec((), bool), around, fill=True, view=scalar("converged"))
            note = wire(
                "note convergence", lambda met: met != 0, [step.until], edge, bookkeeping=True
            )
            edges[edge] = step = dataclasses.replace(step, body=[*step.body, note])
        elif isinstance(step, Loop) and not isinstance(step, Repeat):
            body, inner = watched(step.body, known, (*around, step.dim))
            step, edges = dataclasses.replace(step, body=body) if inner else step, edges | inner
        found.append(step)
    return found, edges


def converged(edges: dict[Edge, Repeat], workspace: Workspace) -> bool:
    """Tell whether every watched loop met its `until`, and warn if not."""
    for edge, loop in edges.items():
        if not workspace[edge].all():
            cure = "Raise its stop=, or leave out until= to take just that many turns."
            warn_unconverged(f"The loop {loop.dim!r}", cure)
            return False
    return True
