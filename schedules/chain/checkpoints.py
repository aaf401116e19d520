"""The belief that leaves a step of a chain, in a form that does not depend on its program."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from factorgraph.engine.program import Edge
from factorgraph.engine.tree import Array
from factorgraph.errors import ScheduleError
from factorgraph.layout.sliced.grounding import Slot
from factorgraph.layout.sliced.messages import Forward, shape
from factorgraph.layout.sliced.slices import COMPONENT, Frontier
from factorgraph.messages.discrete import Axes, Potential, align
from factorgraph.messages.gaussian import Root
from factorgraph.messages.votes import Votes
from factorgraph.schedules.chain.binding import ChainBinding


@dataclass(frozen=True)
class Checkpoint:
    """The belief that leaves step `time`, and the sums up to it. Arrays lead with the batch."""

    time: int
    frontier: Frontier
    message: Forward
    log_evidence: Array
    unresolved: Array
    #: As in `RunningChain`.
    waiting: Array = 0.0

    def to_saved(self) -> dict[str, Any]:
        """Return the belief as plain arrays, with each of their slots as a tuple."""
        weights, state, votes = self.message
        groups = ("discretes", "reals", "modes")
        return {
            **{
                name: getattr(self, name)
                for name in ("time", "log_evidence", "unresolved", "waiting")
            },
            **{name: [*map(tuple, getattr(self.frontier, name))] for name in groups},
            "weights": weights
            and {"log": weights.values, "log_scale": weights.scale, "plain": weights.plain},
            "gaussian": state and {"mean": state.mean, "root": state.root, "flat": state.flat},
            **({"votes": votes._asdict()} if votes else {}),
        }

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        """Return the checkpoint that `to_saved` describes."""
        discretes, reals, modes = (
            tuple(Slot(*slot) for slot in saved[name]) for name in ("discretes", "reals", "modes")
        )
        weights, state = saved["weights"], saved["gaussian"] and Root(**saved["gaussian"])
        message = Forward(
            weights
            and Potential(discretes, weights["log"], weights["log_scale"], weights["plain"]),
            state,
            Votes(**saved["votes"]) if "votes" in saved else None,
        )
        frontier = Frontier(discretes, reals, modes, bool(state) and state.flat is not None)
        sums = saved["log_evidence"], saved["unresolved"], saved.get("waiting", 0.0)
        return cls(saved["time"], frontier, message, *sums)


def leaving(chain: ChainBinding, t: int) -> tuple[Frontier, Edge]:
    """Return the frontier that leaves step `t` of a stream, and the edge of its forward message."""
    phase = next((each for each in chain.phases if t in each.steps), chain.phases[-1])
    return phase.after, chain.context.store.forward(phase.after).edge


def widened(
    checkpoint: Checkpoint, new: Frontier, lead: int, value: Callable[[Slot], Array]
) -> Forward:
    """Return a checkpoint's message over a frontier with more slots, each certain at its `value`.

    This is how a variable that was always given becomes one that may be missing. `lead` is the
    number of the batch's axes.
    """
    old, (weights, state, votes) = checkpoint.frontier, checkpoint.message
    if old == new:
        return checkpoint.message
    batch = tuple(range(lead))
    spare = tuple(slot for slot in old.discretes if slot not in new.discretes)
    component = tuple(s for s in new.modes if s.name == COMPONENT and s not in old.modes)
    if math.prod(shape(spare)) > math.prod(shape(component)):
        raise ScheduleError(
            f"The stream's mixture over {', '.join(map(str, spare))} does not fit the collapse "
            "policy. Allow it more components."
        )

    def moved(array: Array, axes: Axes, onto: Axes, filler: float | None = None) -> Array:
        """Align an array; histories that a new component axis takes over are laid along it."""
        if component:
            rest = tuple(axis for axis in axes if axis not in spare)
            array = align(array, batch + axes, spare + batch + rest)
            array = np.broadcast_to(array, shape(spare) + array.shape[len(spare) :])
            array = array.reshape(-1, *array.shape[len(spare) :])
            extra = np.repeat(array[:1], component[0].size - len(array), 0)
            array = np.concatenate(
                [array, extra if filler is None else np.full_like(extra, filler)]
            )
            return align(array, component + batch + rest, batch + onto)
        return align(array, batch + axes, batch + onto)

    if new.discretes:
        values = weights.values if weights else np.zeros_like(checkpoint.log_evidence)
        values = moved(values, old.discretes, new.discretes, -np.inf)
        for slot in new.discretes:
            if slot not in old.discretes + component:
                certain = np.where(np.arange(slot.size) == value(slot)[..., None], 0.0, -np.inf)
                values = values + align(certain, (*batch, slot), batch + new.discretes)
        weights = Potential(
            new.discretes, values, weights.scale if weights else 0.0, np.exp(values)
        )
    if not new.reals:
        return Forward(weights, None, votes)
    front = (*np.shape(checkpoint.log_evidence), *shape(new.modes))
    mean, root = np.zeros((*front, new.size)), np.zeros((*front, new.size, new.size))
    flat = np.zeros(mean.shape, bool) if new.flat else None
    places = {slot: np.arange(new.size)[span] for slot, span in new.spans.items()}
    for slot in new.reals:
        if slot not in old.reals:
            mean[..., places[slot]] = align(value(slot), batch, batch + new.modes)
    if state is not None:
        kept = np.concatenate([places[slot] for slot in old.reals])
        mean[..., kept] = moved(state.mean, old.modes, new.modes)
        root[..., kept[:, None], kept] = moved(state.root, old.modes, new.modes)
        if flat is not None and state.flat is not None:
            flat[..., kept] = moved(state.flat, old.modes, new.modes)
    return Forward(weights, Root(mean, root, flat), votes)
