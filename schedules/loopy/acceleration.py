"""Running the iterations in spans, and extrapolating Gaussian messages that settle slowly.

Where readings tell only differences, as matches do of skills, the common level is held by the prior
alone, and each iteration corrects a tiny share of its error. Anderson acceleration removes such
slow modes and has the same fixed points. It is tried only where plain iterations are already
closing in on one, and never on states' weights, whose unstable fixed points it would find too.
"""

import functools
from collections.abc import Callable

import numpy as np

from factorgraph import memory
from factorgraph.engine.workspace import Workspace
from factorgraph.schedules.anderson import Anderson
from factorgraph.schedules.loopy.orders import Order

#: After each span of so many iterations, problems that another would not settle are accelerated.
SPAN = 24
#: How many of the latest steps are mixed.
MEMORY = 16
#: An extrapolation is taken back if the beliefs then move this many times as far as at best.
SETBACK = 10.0
#: No extrapolation changes a belief's precision by more than this share.
MOST_PRECISION = 0.5


class AcceleratedRun:
    """The iterations on one workspace. Each problem of a batch goes as it would alone.

    Parameters
    ----------
    advance
        Makes a range of iterations, in which each problem stops once it has settled.
    means
        Returns the beliefs' present means, as `NetworkState.means` does.
    """

    def __init__(
        self,
        order: Order,
        workspace: Workspace,
        advance: Callable[[range], None],
        means: Callable[[], np.ndarray],
    ) -> None:
        self._order, self._advance, self._means = order, advance, means
        shared, count = order.shared, workspace[order.shared.settled].size
        watched = shared.settled, shared.change, shared.skipped, shared.restricted
        others = shared.stalled, shared.iterations, *(blocks.log_mass for blocks in order.weighed)
        flags = [workspace[edge].reshape(count) for edge in watched]
        self._settled, self._change, self._skipped, self._restricted = flags
        self._beliefs = workspace[shared.beliefs].reshape(count, -1)
        self._held = [workspace[blocks.held].reshape(count, -1) for blocks in order.blocks]
        #: All that an iteration changes, with a row for each problem.
        self._state = [self._beliefs, *self._held, *flags]
        self._state += [workspace[edge].reshape(count, -1) for edge in others]
        #: The problems that are being accelerated, and for how many steps each has been.
        self._slow, self._steps = np.zeros(count, bool), np.zeros(count, int)
        #: The least that a step has moved each one's beliefs in that time.
        self._least = np.full(count, np.inf)
        self._anderson = Anderson(MEMORY)

    def run(self, iterations: int, tol: float) -> None:
        """Iterate until every problem has settled, or `iterations` are spent."""
        self._settled[:], before, stride = False, 1.0, self._order.stride
        room = memory.fits((MEMORY + 4) * sum(array.nbytes for array in self._state))
        for first in range(0, iterations, SPAN):
            span = range(first, min(first + SPAN, iterations))
            if self._slow.any():
                self._take_units()
                for start in range(0, len(span), stride):
                    self._accelerate(span[start : start + stride])
            else:
                self._iterate(span)
            if self._settled.all():
                return
            with np.errstate(all="ignore"):
                rate, before = self._change / before, self._change.copy()
                closing = (rate < 1) & (before < 1) & self._sending
                self._slow |= closing & (before * rate > tol) & room

    @property
    def _sending(self) -> np.ndarray:
        """Which problems go on, with every factor sending its true message."""
        return ~self._settled & (self._skipped == 0) & (self._restricted == 0)

    def _iterate(self, span: range) -> None:
        """Make plain iterations, and leave the problems that had settled as they were."""
        if not self._settled.all():
            done = np.flatnonzero(self._settled)
            kept = [array[done] for array in self._state]
            self._advance(span)
            for array, rows in zip(self._state, kept, strict=True):
                array[done] = rows

    def _accelerate(self, span: range) -> None:
        """Extrapolate the slow problems and iterate. Any that this sets back is restored."""
        if not self._slow.any():
            return self._iterate(span)
        kept, moved = [array.copy() for array in self._state], self._steps > 1
        if self._steps.any():
            self._extrapolate(moved)
        start = self._beliefs.copy()
        self._iterate(span)
        with np.errstate(all="ignore"):
            residual = np.hstack(self._in_units(self._beliefs - start))
            size = np.linalg.norm(residual, axis=1)
        sound = self._sending & (size < np.where(moved, SETBACK * self._least, np.inf))
        failed = moved & ~sound & (self._skipped.astype(bool) | ~self._settled)
        for array, old in zip(self._state, kept, strict=True):
            array[failed] = old[failed]
        self._slow &= sound
        self._steps = np.where(self._slow, self._steps + 1, 0)
        self._least = np.where(self._slow, np.minimum(self._least, size), np.inf)
        self._residual: np.ndarray = np.where(self._slow[:, None], residual, 0.0)

    def _extrapolate(self, moved: np.ndarray) -> None:
        """Add Anderson's correction to the messages of some problems, and to their beliefs."""
        places, entries = self._gaussian_entries
        messages = np.hstack([held[:, own] for held, own in zip(self._held, places, strict=True)])
        step = self._anderson.correction(messages, self._residual, fresh=~moved)
        total = np.zeros(self._beliefs.shape)
        rows = np.arange(0, total.size, total.shape[1])[:, None]
        np.add.at(total.reshape(-1), (rows + entries).ravel(), step.ravel())
        largest = abs(self._in_units(total)[0]).max(1, keepdims=True)
        share = MOST_PRECISION / np.maximum(largest, MOST_PRECISION)
        self._beliefs += share * total
        parts = np.split(share * step, np.cumsum([len(own) for own in places[:-1]]), 1)
        for held, own, part in zip(self._held, places, parts, strict=True):
            held[:, own] += part

    @functools.cached_property
    def _forms(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each family with reals, where its forms and its means lie. Pins are left out."""
        layout = self._order.network.layout
        return [
            (port.form(layout.entries(own, port))[:, :, 0, 0], layout.components(own, port))
            for port, own in layout.families
            if port.size
        ]

    @functools.cached_property
    def _gaussian_entries(self) -> tuple[list[np.ndarray], np.ndarray]:
        """Where each rule group's messages add to those forms, and the entries that they add to."""
        inside = np.zeros(self._beliefs.shape[1], bool)
        for form, _ in self._forms:
            inside[form] = True
        entries = [blocks.held_entries.ravel() for blocks in self._order.blocks]
        places = [np.flatnonzero(inside[each]) for each in entries]
        return places, np.concatenate(list(map(np.take, entries, places)))

    def _take_units(self) -> None:
        """Note each belief's mean, and its standard deviations given its other components."""
        means, self._units = np.nan_to_num(self._means()), []
        for form, components in self._forms:
            precision = abs(self._beliefs[:, np.diagonal(form).T])
            spread = np.where(precision > 0, precision, np.inf) ** -0.5
            self._units.append((means[:, components], spread))

    def _in_units(self, change: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how a change in the beliefs moves the precisions and the means, free of units."""
        precisions, means, count = [], [], len(change)
        for (form, _), (mean, spread) in zip(self._forms, self._units, strict=True):
            matrix, shift = change[:, form[:, :-1]], change[:, form[:, -1]]
            precisions.append((matrix * spread[:, None] * spread[:, :, None]).reshape(count, -1))
            means.append(((shift - (matrix * mean[:, None]).sum(2)) * spread).reshape(count, -1))
        return np.hstack(precisions), np.hstack(means)
