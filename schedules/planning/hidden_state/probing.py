"""Dual control by rollout: try larger first inputs, and keep one if what it reveals pays for it.

Each candidate is followed by the certainty-equivalent rule, with the filter in the loop. That is
costly, so it is done only for an input whose effect is in doubt, and which that doubt holds back.
"""

import numpy as np

from factorgraph.engine import linalg
from factorgraph.messages.gaussian import gaussian
from factorgraph.schedules.planning.bellman.rules import Decision
from factorgraph.schedules.planning.bellman.stage_model import Process
from factorgraph.schedules.planning.closed_loop import ClosedLoop
from factorgraph.schedules.planning.formulation.problem import Task
from factorgraph.schedules.planning.formulation.sensors import Sensors
from factorgraph.variables import TIME

#: An input's effect on the readings is in doubt if its variance is this share of its mean square.
DOUBT = 1 / 3
#: An input that may only be weaker than hoped shows its effect in use, so it counts as held back
#: only if doubt loses this many times what it saves.
WEAKENED = 10.0
#: The probes to try, as multiples of how far the modes' own best inputs are from the shared one.
SIZES = np.array([0.03, 0.1, 0.3, 1.0, 2.5])
#: The most steps and runs of a rollout, and about how many numbers all of them may work through.
STEPS, RUNS, WORK = 20, 64, 1e7
#: A saving below this share of the cost to go is not worth a probe.
WORTHWHILE = 0.002


class Prober:
    """Revises one first decision after another, and keeps what their tasks have in common."""

    def __init__(self) -> None:
        self._responses: tuple[list[bytes], np.ndarray] | None = None
        self._loop: ClosedLoop | None = None

    def __call__(self, task: Task, decision: Decision) -> Decision:
        """Return the decision, with a probe added if that lowers the expected cost."""
        sensors = Sensors.of(task)
        start = sensors.start(task).belief if sensors.wider else task.start.belief  # type: ignore[union-attr]
        probs, products = start.probs.ravel(), self._products(task)
        doubtful = products @ probs @ probs < (1 - DOUBT) * (linalg.diagonal(products) @ probs)
        if not doubtful.any():
            return decision
        if self._loop is None or not task.repeats(self._loop.task):
            self._loop = ClosedLoop(task)
        loop, n = self._loop, sensors.stage.n
        belief, (cost, least) = loop.beliefs(start), loop.known[0]
        mean, H = belief.mean[0], cost.hessian[:, 0]
        slope = cost.gradient[:, 0, n:] + np.matvec(H[:, n:, :n], mean)
        with np.errstate(all="ignore"):
            wishes = -linalg.solve(H[:, n:, n:], slope[..., None])[..., 0]
        wishes = np.clip(wishes, *task.limits) if task.limits else wishes
        bends = linalg.diagonal(H)[:, n:]
        regret, bend = probs @ (bends * (wishes - decision.inputs) ** 2) / 2, probs @ bends
        slight = WORTHWHILE * abs(probs @ least.moved(mean).value)
        opposed = np.minimum(products, 0.0) @ probs @ probs < 0
        saved = np.where(opposed, 1.0, WEAKENED) * bend * decision.inputs**2 / 2
        held_back = (regret >= saved) & (regret * loop.steps > 5 * slight)
        if not (chosen := doubtful & held_back).any():
            return decision
        sizes = np.sqrt(2 * np.where(chosen, regret, 0.0) / np.where(chosen, bend, 1.0))
        worst = np.arange(len(sizes)) == np.argmax(regret * chosen)
        ways = np.unique([sizes, -sizes, sizes * worst, -sizes * worst], axis=0)
        tries = decision.inputs + (SIZES[:, None, None] * ways).reshape(-1, len(sizes))
        tries = np.clip(tries, *task.limits) if task.limits else tries
        tries = np.vstack([decision.inputs, tries[allowed(task, tries)]])
        return decision._replace(inputs=tries[_cheapest(loop, task, tries, slight)])

    def _products(self, task: Task) -> np.ndarray:
        """Return the inner products (m, k, k) of the readings' responses to each input, by mode."""
        sensors = Sensors.of(task)
        key = [task.numbers[x].tobytes() for x in sensors.coefficients if x in task.numbers]
        key += [b"%d" % task.now for x in sensors.coefficients if TIME in x.values.dims]
        if self._responses is None or self._responses[0] != key:
            process = Process(task, sensors)
            branches, n = process.branches(0), process.n
            slope = (branches.probs[..., None, None] * branches.slope).sum((1, 2))
            moved, found = slope[:, n:], []
            for _ in range(n + 1):
                found.append(moved[..., n:])
                moved = moved[..., :n] @ slope[:, :n]
            responses = np.stack(found, -2)
            responses /= np.maximum(abs(responses).max((0, 2), keepdims=True), 1e-300)
            self._responses = key, np.einsum("iutp,jutp->uij", responses, responses)
        return self._responses[1]


def _cheapest(loop: ClosedLoop, task: Task, tries: np.ndarray, slight: float) -> int:
    """Return which first inputs cost the least; the first, unless another is clearly better."""
    room = WORK / len(tries) / loop.process.size
    steps = min(loop.steps, int(np.clip(room / RUNS, 8, STEPS)))
    runs = 2 * int(np.clip(room / steps, 16, RUNS) / 2)
    start, first = (
        Sensors.of(task).start(task).belief,
        Decision(tries, np.zeros(len(tries), int), 0),
    )
    with np.errstate(all="ignore"):
        charges = loop.charges(start, first, loop.certainty_equivalent, steps, runs, True)
        totals = np.tensordot(task.discount ** np.arange(steps), charges, 1)
        savings = (totals[0] - totals).reshape(len(tries), 2, -1).mean(1)
        sure = np.nan_to_num(savings.mean(-1) - savings.std(-1) / (runs / 2) ** 0.5)
    return int(sure.argmax()) if sure.max() > slight else 0


def allowed(task: Task, tries: np.ndarray) -> np.ndarray:
    """Return which first inputs keep those constraints that are on the inputs alone."""
    assert task.start is not None
    stage, (probs, mean, _), found = task.stage, task.start.belief, np.ones(len(tries), bool)
    state = np.tensordot(probs, mean, probs.ndim)[None]
    values = {slot: state[:, at] for slot, at in stage.state_parts.items()}
    values |= {slot: tries[:, at] for slot, at in stage.input_parts.items()}
    for each, active in zip(stage.constraints, task.multipliers(stage.constraints)[0], strict=True):
        if active and all(slot in values and slot.name in stage.decided for slot in each.slots):
            ports = Process(task).ports(each, 0, values, 1)
            lower, upper = (ports.pop(side).reshape(1, -1) for side in ("lower", "upper"))
            quantity = gaussian(each.instance.factor.rules.tangent(**ports)).mean
            found &= ((lower <= quantity) & (quantity <= upper)).all(-1)
    return found
