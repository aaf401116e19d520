"""What the rules of all factors share: the layout of a message, and how far one has moved.

A factor's messages to all its ports lie end to end, as (entries, lanes), with one factor a lane.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine.linalg import peak
from factorgraph.engine.tree import Array, Tree
from factorgraph.messages.gaussian import Moments

#: A state this many nats behind the best one has no probability that a float could show.
NEGLIGIBLE = 40.0
#: An entry is compared with this share of its own size too, so that its round-off never counts.
LARGE = 1e-4


class Port(NamedTuple):
    """The family of a cluster's messages: weights for `states`, and for each a Gaussian of `size`.

    Either may be zero. `forms` is two where the Gaussians carry pins, and otherwise one. `slopes`
    tells whether they may have a shift without precision, which only a `tilted` rule can give.
    """

    states: int
    size: int = 0
    forms: int = 1
    slopes: bool = False

    @property
    def width(self) -> int:
        """The number of entries in a message."""
        return self.states + self.size * (self.size + 1) * self.forms * max(self.states, 1)

    def log_weights(self, message: Array) -> Array:
        """Return the log weights in a message, (states, lanes)."""
        return message[: self.states]

    def form(self, message: Array) -> Array:
        """Return the Gaussians in a message, (size, size + 1, forms, states or 1, lanes)."""
        shape = (self.size, self.size + 1, self.forms, max(self.states, 1), message.shape[-1])
        return message[self.states :].reshape(shape)


class Proposal(NamedTuple):
    """New `messages`, and each port's `change`, (ports, lanes).

    Those that are not `valid` are not sent. A `provisional` one stands in for the true message.
    """

    messages: Array
    change: Array
    valid: Array = True
    provisional: Array = False


class TiltedJoint(NamedTuple):
    """A factor times its cavities, for each lane and each state of the ports that have states.

    `log_mass` is (lanes, states...). `moments` follow those axes with all the reals end to end,
    and mean something only where it is `bounded`: where no precision is negative.
    """

    log_mass: Array
    moments: Moments | None = None
    bounded: Array = True


class Rule(ABC):
    """The arithmetic of one kind of factor. Its methods take the same three arguments:

    the `cavities` (entries, lanes), the messages `held` from before, and the factors' `numbers`,
    whose last axis is the lanes or has length one.
    """

    label: str
    #: Whether the messages are the true sums or integrals, not projections of them.
    exact = True

    def __init__(self, ports: Sequence[Port]) -> None:
        self.ports = tuple(ports)
        self.ends = [0, *itertools.accumulate(port.width for port in ports)]
        self.width = self.ends[-1]

    @property
    def work(self) -> int:
        """Roughly how many numbers the largest array holds for each lane."""
        return self.width

    def parts(self, messages: Array) -> list[Array]:
        """Return each port's message."""
        return [messages[start:stop] for start, stop in itertools.pairwise(self.ends)]

    @abstractmethod
    def propose(self, cavities: Array, held: Array, numbers: Tree) -> Proposal:
        """Return the factors' messages."""

    @abstractmethod
    def log_mass(self, cavities: Array, held: Array, numbers: Tree) -> Array:
        """Return the log of the sum or integral of each factor times its cavities, (lanes,)."""

    @abstractmethod
    def joint(self, cavities: Array, held: Array, numbers: Tree) -> TiltedJoint:
        """Return the factors' own beliefs."""


def cavity(belief: Array, held: Array) -> Array:
    """Divide a belief by a message.

    A state that the message rules out stays ruled out. That changes no belief: it only removes
    terms from the factor's other messages at states that are ruled out as well.
    """
    return np.where(belief == -np.inf, belief, belief - held)


def centred(log_weights: Array) -> Array:
    """Return log weights (..., states, lanes) whose largest is zero."""
    return log_weights - peak(log_weights, -2)


def moved(new: Array, held: Array, cavities: Array) -> Array:
    """Return the largest change among log weights (..., states, lanes).

    Around a loop of hard constraints a losing state falls behind for ever. That does not count.
    """
    fading = (centred(cavities + held) < -NEGLIGIBLE) & (new < held)
    gap = abs(new - held) / (1.0 + LARGE * abs(held))
    return np.where((new == held) | fading, 0.0, gap).max(-2)


def leave_one_out(
    whole: Any, ports: range, absorb: Callable[[Any, range, range], Any]
) -> list[Any]:
    """Return, for each port, `whole` once all the other ports are absorbed into it.

    ``absorb(whole, gone, kept)`` takes two runs of ports, side by side. Halving shares the work.
    """
    if len(ports) == 1:
        return [whole]
    first, second = ports[: len(ports) // 2], ports[len(ports) // 2 :]
    return [
        each
        for kept, gone in ((first, second), (second, first))
        for each in leave_one_out(absorb(whole, gone, kept), kept, absorb)
    ]
