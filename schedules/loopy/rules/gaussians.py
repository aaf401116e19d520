"""Rules for factors of real variables: their common base, and the linear one."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.linalg import logsumexp
from factorgraph.engine.tree import Array, Tree
from factorgraph.messages import information, point_masses
from factorgraph.messages.information import WeightedRows, diagonal, integrate
from factorgraph.schedules.loopy.rules.base import (
    LARGE,
    Port,
    Proposal,
    Rule,
    TiltedJoint,
    centred,
    leave_one_out,
    moved,
)

#: A message whose mean is this many standard deviations from zero has diverged, and is not sent.
DIVERGED = 1e100


class Equations(NamedTuple):
    """A linear factor for each state of its ports: `rows` over all the reals, and a log scale."""

    rows: WeightedRows
    log_scale: Array


def rows_of(port: Port, message: Array, held: Array) -> WeightedRows:
    """Return a message's Gaussians, (..., states or 1, lanes). It was divided by `held`."""
    form = port.form(message)
    extent = abs(diagonal(form)) + abs(diagonal(port.form(held)))
    return information.split(form, extent, port.slopes)


class Real(Rule):
    """Base of the rules with reals. Their arrays end in an axis for each port with states."""

    def __init__(self, ports: Sequence[Port], by_max: bool = False) -> None:
        super().__init__(ports)
        self.by_max = by_max
        #: The ports that have states.
        self.modes = [i for i, port in enumerate(ports) if port.states]
        self.starts = [0, *itertools.accumulate(port.size for port in ports)]
        self.size = self.starts[-1]

    @property
    def work(self) -> int:
        """The size of the matrices, for all the states."""
        return 16 * self.size**2 * math.prod(self.ports[i].states for i in self.modes)

    def log_mass(self, cavities: Array, held: Array, numbers: Tree) -> Array:
        """Sum and integrate. A cavity without states counts as one at its own peak."""
        logs = self.joint(cavities, held, numbers).log_mass
        return logsumexp(logs.reshape(len(logs), -1), 1)

    @abstractmethod
    def shifted(self, numbers: Any, origin: np.ndarray) -> Tree:
        """Return the numbers for reals measured from `origin`, (reals, batch, factors)."""

    def first(self, array: Array) -> Array:
        """Move the lanes, which follow the modes, to the front, as a `TiltedJoint` has them."""
        return np.moveaxis(array, len(self.modes), 0)

    def incoming(self, cavities: Array, held: Array) -> tuple[dict[int, WeightedRows], Array]:
        """Return the rows of each port that has reals, and the product of the ports' weights."""
        rows, log_weight = {}, np.zeros((1,) * len(self.modes) + cavities.shape[-1:])
        parts = zip(self.ports, self.parts(cavities), self.parts(held), strict=True)
        for i, (port, message, old) in enumerate(parts):
            if port.size:
                rows[i] = tree.apply(lambda x, i=i: self._spread(x, i), rows_of(port, message, old))
            if port.states:
                log_weight = log_weight + self._spread(port.log_weights(message), i)
            if port.states and port.size:
                log_weight = log_weight - rows[i].log_value()
        return rows, log_weight

    def proposal(self, parts: list[Tree], cavities: Array, held: Array, valid: Array) -> Proposal:
        """Pack each port's log weights and form, and measure how far they have moved."""
        entries, changes, lanes = [], [], cavities.shape[-1]
        olds = zip(self.parts(cavities), self.parts(held), strict=True)
        for port, (weights, form), (message, old) in zip(self.ports, parts, olds, strict=True):
            change = np.zeros(lanes)
            if port.states:
                entries.append(np.broadcast_to(centred(weights), (port.states, lanes)))
                change = moved(entries[-1], port.log_weights(old), port.log_weights(message))
            if port.size:
                form = np.broadcast_to(form, port.form(old).shape)
                entries.append(form.reshape(-1, lanes))
                gap, bounded = _form_moved(form, port.form(old), port.form(message))
                change, valid = np.maximum(change, gap), valid & bounded
            changes.append(change)
        return Proposal(np.concatenate(entries), np.stack(changes), valid)

    def _spread(self, array: Array, port: int) -> Array:
        """Move the axis of a port's states, last but one, to its place among the modes."""
        *core, states, lanes = array.shape
        return array.reshape(*core, *(states if i == port else 1 for i in self.modes), lanes)


class Linear(Real):
    """A linear Gaussian factor with no states to sum over. Its numbers are `Equations`."""

    label = "integrate out the other variables"

    def propose(self, cavities: Array, held: Array, numbers: Equations) -> Proposal:
        """Integrate the other ports out, for each port."""
        if self.modes:
            rows = numbers.rows
            weights = numbers.log_scale + rows.log_value()
            return self.proposal([(weights, rows.form())], cavities, held, True)
        forms = self.forms(numbers.rows, self.incoming(cavities, held)[0])
        parts = [(None, form[..., None, :]) for form in forms.values()]
        return self.proposal(parts, cavities, held, True)

    def guess(self, numbers: Equations, scores: np.ndarray) -> np.ndarray:
        """Return messages as precise as if all other reals were known.

        Their means are `scores` (reals, batch, factors) standard deviations from zero.
        """
        precision, lanes = diagonal(numbers.rows.form())[:, 0], scores.shape[1:]
        shift, messages = np.sqrt(precision) * scores, np.zeros((self.width, *lanes))
        for port, start, part in zip(self.ports, self.starts, self.parts(messages), strict=False):
            form, k = part.reshape(port.size, -1, port.forms, *lanes), np.arange(port.size)
            form[k, k, 0], form[k, -1, 0] = precision[start + k], shift[start + k]
        return messages

    def forms(self, rows: WeightedRows, incoming: dict[int, WeightedRows]) -> dict[int, Array]:
        """Return, for each port with reals, what is left of `rows` without the other ports."""
        cavities, starts = list(incoming.values()), [*(self.starts[i] for i in incoming), self.size]

        def absorb(rows: WeightedRows, gone: range, kept: range) -> WeightedRows:
            first, n = starts[min(gone.start, kept.start)], rows.matrix.shape[1] - 1
            whole = information.product(
                [rows, *(cavities[k].placed(starts[k] - first, n) for k in gone)]
            )
            return integrate(whole, starts[gone.start] - first, starts[gone.stop] - first)[1]

        found = leave_one_out(rows, range(len(cavities)), absorb)
        return {i: rest.form() for i, rest in zip(incoming, found, strict=True)}

    def joint(self, cavities: Array, held: Array, numbers: Equations) -> TiltedJoint:
        """Integrate all the reals out of the factor times the cavities."""
        incoming, log_weight = self.incoming(cavities, held)
        placed = [rows.placed(self.starts[i], self.size) for i, rows in incoming.items()]
        found, rest = integrate(information.product([numbers.rows, *placed]))
        log_mass = log_weight + numbers.log_scale + found.log_volume + rest.log_residue()
        if rest.exact is not None and self.modes:
            certain = (rest.exact & (rest.weight != 0)).sum(0) - found.exact.sum(0)
            log_mass = point_masses.ranked(log_mass, certain, tuple(range(len(self.modes))))
        bounded = (found.precision >= 0).all(0)
        return tree.apply(self.first, TiltedJoint(log_mass, found.moments(), bounded))

    def shifted(self, numbers: Equations, origin: np.ndarray) -> Tree:
        """Take the rows' values at the origin from their targets."""
        rows, origin = numbers.rows, np.expand_dims(origin, tuple(range(1, 1 + len(self.modes))))
        target = rows.matrix[:, -1:] - (rows.matrix[:, :-1] * origin).sum(1, keepdims=True)
        a = np.broadcast_to(rows.matrix[:, :-1], (len(target), self.size, *target.shape[2:]))
        return numbers._replace(rows=rows._replace(matrix=np.concatenate([a, target], 1)))


def _form_moved(new: Array, held: Array, cavities: Array) -> tuple[Array, Array]:
    """Return the largest change in a form, in the belief's units, and whether it is in bounds."""
    unit = np.sqrt(abs(diagonal(cavities)) + np.maximum(abs(diagonal(new)), abs(diagonal(held))))
    shift = unit + LARGE * (abs(new[:, -1]) + abs(cavities[:, -1]))
    scale = np.concatenate([unit[:, None] * unit, shift[:, None]], 1)
    gap = np.where(new == held, 0.0, abs(new - held) / scale)
    return gap.max((0, 1, 2, 3)), (abs(new[:, -1]) <= DIVERGED * unit).all((0, 1, 2))
