"""Dual control by rollout: try larger first inputs, and keep one if what it reveals pays for it.

Each candidate is followed by the certainty-equivalent rule, with the filter in the loop. That is
costly, so it is done only for an input whose effect is in doubt, and which that doubt holds back.
"""

from typing import NamedTuple

import numpy as np

from factorgraph.engine import linalg, tree
from factorgraph.engine.tree import Array
from factorgraph.messages.gaussian import gaussian
from factorgraph.messages.quadratic import Quadratic
from factorgraph.schedules.planning.bellman.rules import Decision, Limits, Situation
from factorgraph.schedules.planning.bellman.stage_model import Branches, StageModel
from factorgraph.schedules.planning.closed_loop import steps_followed
from factorgraph.schedules.planning.dynamic_programming import BellmanBinding
from factorgraph.schedules.planning.formulation.problem import Task
from factorgraph.schedules.planning.formulation.sensors import Sensors
from factorgraph.schedules.planning.hidden_state import rollout
from factorgraph.schedules.planning.hidden_state.rollout import Regret, Rollouts
from factorgraph.variables import TIME

#: An input's effect on the readings is in doubt if its variance is this share of its mean square.
DOUBT = 1 / 3
#: An input that may only be weaker than hoped shows its effect in use, so it counts as held back
#: only if doubt loses this many times what it saves.
WEAKENED = 10.0
#: The probes to try, as multiples of how far the modes' own best inputs are from the shared one.
SIZES = np.array([0.03, 0.1, 0.3, 1.0, 2.5])
#: A saving below this share of the cost to go is not worth a probe.
WORTHWHILE = 0.002


class KnownModes(NamedTuple):
    """What a task would do and pay if the mode were known, over the modes of its sensors' stage."""

    task: Task
    plant: Branches
    regret: Regret
    least: Quadratic


class Prober:
    """Revises one first decision after another, and keeps what their tasks have in common.

    `riccati` finds the law for a known state, without any limits.
    """

    def __init__(self, riccati: BellmanBinding) -> None:
        self._riccati = riccati
        self._responses: tuple[list[bytes], np.ndarray] | None = None
        self._known: KnownModes | None = None

    def prepare(self, task: Task) -> None:
        """Compile the rollouts, unless no belief can ever put an input's effect in doubt."""
        products, arrays = self._products(task), Sensors.of(task).coefficients
        own = linalg.diagonal(products)
        agreed = (products >= (1 - DOUBT) * (own[..., None] + own[:, None]) / 2).all()
        moving = any(x.parameters or x.values.dims or x in task.numbers for x in arrays)
        if not agreed or moving or Sensors.of(task).timetables(task):
            self._riccati.runner.hurry()
            _rollouts(task).runner.hurry()

    def __call__(self, task: Task, decision: Decision) -> Decision:
        """Return the decision, with a probe added if that lowers the expected cost."""
        sensors, inputs = Sensors.of(task), decision.inputs
        start = sensors.start(task) if sensors.wider else task.start
        assert start is not None
        probs, products = start.belief.probs.ravel(), self._products(task)
        doubtful = products @ probs @ probs < (1 - DOUBT) * (linalg.diagonal(products) @ probs)
        if not doubtful.any():
            return decision
        _, plant, law, least = self._known_modes(task)
        mean = start.belief.mean.reshape(len(probs), -1)
        wishes = task.clipped(law.step[0] + np.matvec(law.gain[0], mean))
        bends = linalg.diagonal(law.hessian)
        regret, bend = probs @ (bends * (wishes - inputs) ** 2) / 2, probs @ bends
        slight = WORTHWHILE * abs(probs @ least.moved(mean[:, sensors.own_reals]).value)
        opposed = np.minimum(products, 0.0) @ probs @ probs < 0
        saved = np.where(opposed, 1.0, WEAKENED) * bend * inputs**2 / 2
        held_back = (regret >= saved) & (regret * steps_followed(task) > 5 * slight)
        if not (chosen := doubtful & held_back).any():
            return decision
        sizes = np.sqrt(2 * np.where(chosen, regret, 0.0) / np.where(chosen, bend, 1.0))
        tries = task.clipped(inputs + _probes(sizes, np.argmax(regret * chosen)))
        tries = np.vstack([inputs, np.where(allowed(task, tries)[:, None], tries, inputs)])
        cov = (start if sensors.wider else sensors.start(task)).belief.cov
        belief = Situation(probs, mean, cov.reshape(*mean.shape, mean.shape[-1]))
        limits = task.limits or Limits(*np.outer([-np.inf, np.inf], np.ones(len(inputs))))
        given = tries, belief, plant, law, limits, task.discount
        paid = _rollouts(task)(*given, compiled=task.compiled)
        with np.errstate(all="ignore"):  # a saving counts less its standard error
            savings = (paid[0] - paid).reshape(len(tries), 2, -1).mean(1)
            sure = np.nan_to_num(savings.mean(-1) - savings.std(-1) / savings.shape[-1] ** 0.5)
        return decision._replace(inputs=tries[sure.argmax()]) if sure.max() > slight else decision

    def _known_modes(self, task: Task) -> KnownModes:
        if self._known is None or not task.repeats(self._known.task):
            sensors, riccati, stage = Sensors.of(task), self._riccati, task.stage
            workspace = riccati.filled(task)
            riccati.runner.run(workspace, task.compiled)

            def by_mode(array: Array) -> Array:
                return array[:, *sensors.own_modes]

            law = tree.apply(by_mode, riccati.rows(workspace, riccati.law))
            steps = np.arange(_rollouts(task).steps).clip(max=task.horizon - 1)
            gain = law.gain[steps] @ np.eye(sensors.stage.n)[sensors.own_reals]
            hessian = by_mode(workspace[riccati.first].hessian[None, ..., stage.n :, stage.n :])
            least = tree.apply(lambda x: by_mode(x[:1])[0], riccati.rows(workspace, riccati.value))
            plant = rollout.plant_of(StageModel(task, sensors))
            self._known = KnownModes(task, plant, Regret(law.step[steps], gain, hessian[0]), least)
        return self._known

    def _products(self, task: Task) -> np.ndarray:
        """Return the inner products (m, k, k) of the readings' responses to each input, by mode."""
        sensors = Sensors.of(task)
        key = [task.numbers[x].tobytes() for x in sensors.coefficients if x in task.numbers]
        key += [b"%d" % task.now for x in sensors.coefficients if TIME in x.values.dims]
        key += [x.tobytes() + b"%d" % task.now for x in sensors.timetables(task)]
        if self._responses is None or self._responses[0] != key:
            process = StageModel(task, sensors)
            branches, n = process.dynamics(0), process.n
            slope = (branches.probs[..., None, None] * branches.slope).sum((1, 2))
            moved, found = slope[:, n:], []
            for _ in range(n + 1):
                found.append(moved[..., n:])
                moved = moved[..., :n] @ slope[:, :n]
            responses = np.stack(found, -2)
            responses /= np.maximum(abs(responses).max((0, 2), keepdims=True), 1e-300)
            self._responses = key, np.einsum("iutp,jutp->uij", responses, responses)
        return self._responses[1]


def _probes(sizes: np.ndarray, worst: np.intp | int) -> np.ndarray:
    """Return the changes to try: in all the inputs by their `sizes`, and in the `worst` alone."""
    ways = [sizes, sizes * (np.arange(len(sizes)) == worst)][: len(sizes)]
    return np.multiply.outer(np.append(SIZES, -SIZES), ways).reshape(-1, len(sizes))


def _rollouts(task: Task) -> Rollouts:
    def make() -> Rollouts:
        tries = 1 + len(_probes(np.ones(task.stage.m), 0))
        return Rollouts(StageModel(task, Sensors.of(task)), tries, steps)

    steps = min(steps_followed(task), rollout.STEPS)
    return task.template.bound(("rollouts", task.stage, task.measured, steps), make)


def allowed(task: Task, tries: np.ndarray) -> np.ndarray:
    """Return which first inputs keep those constraints that are on the inputs alone."""
    assert task.start is not None
    stage, found = task.stage, np.ones(len(tries), bool)
    if not stage.constraints:
        return found
    state = task.start.belief.overall_mean[None]
    values = {slot: state[:, at] for slot, at in stage.state_parts.items()}
    values |= {slot: tries[:, at] for slot, at in stage.input_parts.items()}
    for each, active in zip(stage.constraints, task.multipliers(stage.constraints)[0], strict=True):
        if active and all(slot in values and slot.name in stage.decided for slot in each.slots):
            ports = StageModel(task).ports(each, 0, values, 1)
            lower, upper = (ports.pop(side).reshape(1, -1) for side in ("lower", "upper"))
            quantity = gaussian(each.instance.factor.rules.tangent(**ports)).mean
            found &= ((lower <= quantity) & (quantity <= upper)).all(-1)
    return found
