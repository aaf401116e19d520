"""The cost to go over an infinite horizon: the fixed point of one backward step.

Value iteration runs until its law is stable. Policy iteration, which for Riccati's equation is
Newton's method (Kleinman's), then ends in a few steps.
"""

import contextlib
import itertools
from typing import NamedTuple

import numpy as np

from factorgraph.engine.linalg import diagonal
from factorgraph.errors import ScheduleError
from factorgraph.messages.quadratic import Quadratic
from factorgraph.schedules.planning.bellman.families import StageNaming
from factorgraph.schedules.planning.bellman.stage_model import Branches, StageModel

MOST_STEPS = 2**15
#: The most unknowns that policy iteration solves for at once.
MOST_UNKNOWNS = 3000
#: With fewer moves than this from each state, it solves by a sparse factorisation.
FEW_MOVES = 8
#: A change of this share is round-off. So is one up to its root that has stopped shrinking.
SETTLED = 1e-13


class Steady(NamedTuple):
    """The cost to go in each mode, and the cost that each step adds for ever without a discount.

    Where that is not zero, the cost to go is relative to its least value.
    """

    cost_to_go: Quadratic
    rate: float


def solve(process: StageModel) -> Steady:
    """Return the least cost to go, or raise if it grows without bound."""
    branches = process.branches(0)
    with np.errstate(all="ignore"):
        if not process.n:
            return Steady(_values(process, branches), 0.0)
        return _offsets(process, branches, _hessians(process, branches))


def _values(process: StageModel, branches: Branches) -> Quadratic:
    """Solve a process without a real state."""
    from scipy import sparse
    from scipy.sparse.linalg import spsolve

    discount, k, rows = process.task.discount, process.k, process.k * process.c
    entries = branches.probs.flatten(), branches.mode.flatten(), process.d * np.arange(rows + 1)
    moves, value = sparse.csr_array(entries, (rows, k)), np.zeros(k)
    moves.eliminate_zeros()
    for _ in range(MOST_STEPS):
        costs = branches.cost.value + discount * (moves @ value).reshape(k, -1)
        new = costs.min(-1)
        change = new - value
        if abs(change).max() <= 10 * SETTLED * abs(new).max():
            return process.nothing()._replace(value=new)
        if discount < 1 and k <= MOST_UNKNOWNS:
            chosen = moves[process.c * np.arange(k) + costs.argmin(-1)]
            loop = sparse.eye_array(k, format="csr") - discount * chosen
            few = loop.nnz < FEW_MOVES * k
            change = spsolve(loop, change) if few else np.linalg.solve(loop.toarray(), change)
        elif discount < 1 and np.ptp(change) <= 10 * SETTLED * abs(new).max():
            change = change + change.mean() * discount / (1 - discount)
        elif np.ptp(change) <= 1e-9 * abs(change).max() and discount == 1:
            break
        value = value + change
    raise ScheduleError(
        f"The cost of {', '.join(process.stage.decided)} over an infinite horizon has no limit. "
        "Pass a smaller discount=, or give the graph a free state in which it ends."
    )


def _hessians(process: StageModel, branches: Branches) -> Quadratic:
    """Solve the coupled Riccati equations."""
    k, n = process.k, process.n
    value, newton, last, earlier = _first(process, branches), False, np.inf, np.nan
    for step in itertools.count(1):
        new, law = process.minimise(process.backup(branches, value))
        change, size = new.hessian - value.hessian, np.sqrt(abs(diagonal(new.hessian)))
        gap = np.nan_to_num(abs(change) / size[..., None] / size[..., None, :], posinf=0).max()
        if step > MOST_STEPS or not size.max() < 1e60:
            break
        if gap <= SETTLED or (last <= gap <= SETTLED**0.5 and (newton or step < 4)):
            return value._replace(hessian=new.hessian)
        last, doubled = gap, not step & (step - 1)
        if doubled and step > 8 * n and np.allclose(change, earlier, 1e-10, 0):
            break  # it grows by as much at every step
        earlier = change if doubled else earlier
        if (newton or doubled) and k * n * n <= MOST_UNKNOWNS:
            G = _closed(process, branches, law.gain)
            squares = np.einsum("...ac,...bd->...abcd", G, G).reshape(k, -1, n * n, n * n)
            wanted = np.stack([change.ravel(), np.tile(np.eye(n).ravel(), k)], -1)
            with contextlib.suppress(np.linalg.LinAlgError):
                found = np.linalg.solve(_loop(process, branches, squares), wanted)
                jump, test = found.T.reshape(2, k, n, n)
                # The law is stable in mean square if a unit cost has a positive sum under it.
                if newton := np.linalg.eigvalsh(test).min() > 0.5 and test.max() < 1e13:
                    change = (jump + jump.mT) / 2
        value = value._replace(hessian=value.hessian + change)
    growth = np.nan_to_num(diagonal(change)).max(0)
    names = zip(StageNaming(process.stage).state.labels, growth, strict=True)
    worst = [name for name, x in names if x >= 1e-6 * growth.max()]
    raise ScheduleError(
        f"The plant is not stabilisable: no law for {', '.join(process.stage.decided)} keeps the "
        f"cost of {worst} in {', '.join(map(str, process.stage.reals))} finite"
        f"{' as the modes switch' * (k > 1)}. Give it an input that reaches them, or plan over a "
        "finite horizon."
    )


def _first(process: StageModel, branches: Branches) -> Quadratic:
    """Return where to start: without modes, from SciPy's solution if it finds one."""
    from scipy.linalg import solve_discrete_are

    n, value = process.n, process.nothing()
    if branches.probs.size == 1 and process.m:
        F, H = process.task.discount**0.5 * branches.slope[0, 0, 0, :, :n].T, branches.cost.hessian
        H = (H + H.mT)[0, 0] / 2
        with contextlib.suppress(np.linalg.LinAlgError, ValueError):
            P = solve_discrete_are(F[:, :n], F[:, n:], H[:n, :n], H[n:, n:], s=H[:n, n:])
            found = value._replace(hessian=P[None])
            gain = process.minimise(process.backup(branches, found))[1].gain[0]
            if abs(np.linalg.eigvals(F[:, :n] + F[:, n:] @ gain)).max() < 1:
                return found
    return value


def _offsets(process: StageModel, branches: Branches, value: Quadratic) -> Steady:
    """Add the gradient and the value to a Hessian. Each solves a linear equation."""
    k, n = process.k, process.n
    new, law = process.minimise(process.backup(branches, value))
    loop = _loop(process, branches, _closed(process, branches, law.gain))
    value = value._replace(gradient=np.linalg.lstsq(loop, new.gradient.ravel())[0].reshape(k, n))
    each = process.minimise(process.backup(branches, value))[0].value
    loop = _loop(process, branches, np.ones((k, process.d, 1, 1)))
    if process.task.discount < 1:
        return Steady(value._replace(value=np.linalg.solve(loop, each)), 0.0)
    # What the equation cannot meet is paid at every step, in the modes' long-run shares.
    moves = (2 * np.eye(k) - loop) / 2
    for _ in range(60):
        moves = moves @ moves
        moves /= moves.sum(-1, keepdims=True)
    rates = moves @ each
    relative = np.linalg.solve(loop + moves, each - rates)
    dip = 0.5 * np.vecdot(value.gradient, np.matvec(np.linalg.pinv(value.hessian), value.gradient))
    rate = rates.max() if abs(rates).max() > 1e-11 * abs(branches.cost.value).max() else 0.0
    return Steady(value._replace(value=relative - moves @ (relative - dip)), float(rate))


def _closed(process: StageModel, branches: Branches, gain: np.ndarray) -> np.ndarray:
    """Return G (k, d, n, n), by which the next state is ``x @ G`` under a law."""
    slope = branches.slope[:, 0, :, :, : process.n]
    return slope[..., : process.n, :] + gain.mT[:, None] @ slope[..., process.n :, :]


def _loop(process: StageModel, branches: Branches, blocks: np.ndarray) -> np.ndarray:
    """Return the identity less the discounted mean of `blocks` (k, d, ., .), from mode to mode."""
    k, size = process.k, blocks.shape[-1]
    found, weights = np.zeros((k, k, size, size)), process.task.discount * branches.probs[:, 0]
    np.add.at(
        found, (np.arange(k)[:, None], branches.mode[:, 0]), weights[..., None, None] * blocks
    )
    return np.eye(k * size) - found.swapaxes(1, 2).reshape(k * size, -1)
