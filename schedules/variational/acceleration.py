"""Quasi-Newton steps on the parameters' beliefs, for sweeps that converge slowly.

A sweep moves the beliefs along the natural gradient of the free energy. Where the hidden variables
can make up for such a move, as when a latent space turns or stretches, that takes thousands of
sweeps. L-BFGS learns those directions, with the sweep's own move as its preconditioner (compare
Jamshidian and Jennrich 1997, for EM). A step is kept only if it lowers the free energy.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from factorgraph import memory
from factorgraph.data.problem import Problem
from factorgraph.engine import linalg, tree
from factorgraph.engine.program import Edge
from factorgraph.engine.tree import Spec, Tree
from factorgraph.engine.workspace import Workspace
from factorgraph.messages.conjugate import Conjugate
from factorgraph.schedules.variational.binding import Sweeps

#: How many of the latest steps the curvature is estimated from.
REMEMBERED = 30
#: What a step is multiplied by after it fails, and the share of it at which to start afresh.
SHRINK, SHORTEST = 0.3, 1e-3


class Swept(NamedTuple):
    """What one sweep finds from some `beliefs`. Every array leads with the batch.

    `updated` are the beliefs that the next would start from, and `marginals` the blocks' own.
    The vectors are in the beliefs' coordinates: the `position`, the `move` from there to the
    updated beliefs, and minus the gradient of the free `energy`.
    """

    beliefs: dict[str, Conjugate]
    updated: dict[str, Conjugate]
    marginals: dict[Edge, Tree]
    energy: np.ndarray
    position: np.ndarray
    move: np.ndarray
    downhill: np.ndarray


def accelerate(
    sweeps: Sweeps, problem: Problem, workspace: Workspace, active: np.ndarray, count: int
) -> np.ndarray:
    """Improve the beliefs in a workspace that holds one sweep, for the `active` members of a batch.

    Return the free energy after each of fewer than `count` sweeps: (batch, sweep), NaN once done.
    """
    rows: Any = ...
    part = workspace
    if problem.batch:
        rows = np.nonzero(active.reshape(len(active), -1).any(1))
        part = _taken(sweeps, workspace, problem.batch[0], *rows)
    best, energies = _Descent(sweeps, part, problem.compiled).descend(active[rows], count)
    for whole, new in zip(
        tree.leaves(_state(sweeps, workspace)),
        tree.leaves((best.beliefs, best.marginals)),
        strict=True,
    ):
        whole[rows] = new
    found = np.full((*active.shape, energies.shape[-1]), np.nan)
    found[rows] = energies
    return found[..., 1:]


class _Descent:
    """A search for each member of a batch. They take their sweeps together."""

    def __init__(self, sweeps: Sweeps, workspace: Workspace, compiled: bool | None) -> None:
        self._sweeps, self._workspace, self._compiled = sweeps, workspace, compiled
        self._state, self._batch = _state(sweeps, workspace), workspace[sweeps.settled].shape
        self._like = _coordinates(self._state[0])
        sizes = [math.prod(x.shape[len(self._batch) :]) for x in tree.leaves(self._like)]
        self._spans = linalg.spans(dict(enumerate(sizes))).values()
        workspace.faults = []  # a step may go where a user's function is not finite

    @np.errstate(all="ignore")
    def descend(self, active: np.ndarray, count: int) -> tuple[Swept, np.ndarray]:
        """Take up to `count` sweeps. Return the best, and its free energy after each."""
        best = self._sweep(*tree.apply(np.copy, self._state))
        moving = best.move.reshape(active.size, -1).any(0)
        curvature = _SecantMemory(active.shape, int(moving.sum()))
        tol, length = self._workspace[self._sweeps.tolerance], np.ones(active.shape)
        energies = [best.energy]
        while active.any() and len(energies) < count:
            step = best.move.copy()
            step[..., moving] = curvature.step(best.move[..., moving], best.downhill[..., moving])
            beyond = self._split(length[..., None] * step - best.move)
            beliefs = {name: each.moved(beyond[name]) for name, each in best.updated.items()}
            trial = self._sweep(beliefs, best.marginals)
            gain, promised = best.energy - trial.energy, np.vecdot(step, best.downhill)
            better = active & (gain > 0) & np.isfinite(gain + trial.downhill.sum(-1))
            changes = [trial.position - best.position, best.downhill - trial.downhill]
            changes.append(best.move - trial.move)
            convex = curvature.learn(better, np.stack(changes, -2)[..., moving])
            stuck = ~better & curvature.empty & (length <= 1)  # even a plain sweep gains nothing
            finished = stuck | (~(gain >= tol) & ~(promised >= 2 * tol))
            best = trial if better.all() else tree.where(better, trial, best)
            energies.append(np.where(active, best.energy, np.nan))
            # Where the slope steepens there is no curvature to learn, so the steps just grow.
            length = np.where(better, length / SHRINK, length * SHRINK)
            length = np.where(convex, np.minimum(length, 1.0), length)
            curvature.forget(length < SHORTEST)
            length, active = np.where(length < SHORTEST, 1.0, length), active & ~finished
        return best, np.stack(energies, -1)

    def _sweep(self, beliefs: dict[str, Conjugate], marginals: dict[Edge, Tree]) -> Swept:
        sweeps, workspace = self._sweeps, self._workspace
        tree.apply(np.copyto, self._state, (beliefs, marginals))
        sweeps.runner.run(workspace, self._compiled)
        updated = {
            name: workspace[each.prior].updated(workspace[each.statistics], beliefs[name])
            for name, each in sweeps.learners.items()
        }
        position = self._joined(_coordinates(beliefs))
        move = self._joined(_coordinates(updated)) - position
        parts = self._split(move)
        downhill = self._joined({name: x.information(parts[name]) for name, x in beliefs.items()})
        marginals = tree.apply(np.copy, self._state[1])
        energy = workspace[sweeps.free_energy][..., 0].copy()
        return Swept(beliefs, updated, marginals, energy, position, move, downhill)

    def _joined(self, coordinates: Tree) -> np.ndarray:
        parts = [x.reshape(*self._batch, -1) for x in tree.leaves(coordinates)]
        return np.concatenate([np.zeros((*self._batch, 0)), *parts], -1)

    def _split(self, vector: np.ndarray) -> Tree:
        spans = iter(self._spans)
        return tree.apply(lambda like: vector[..., next(spans)].reshape(like.shape), self._like)


class _SecantMemory:
    """The latest steps S, with the changes Y in the gradient and Z in the preconditioned one."""

    def __init__(self, batch: tuple[int, ...], size: int) -> None:
        shape = (*batch, 3, REMEMBERED, size)
        cure = "Split the batch, or pass tol=0 for plain sweeps."
        memory.require(16 * math.prod(shape), "Speeding up the sweeps", cure)
        self._rows = np.zeros(shape)

    @property
    def empty(self) -> np.ndarray:
        """Whether nothing is remembered, so that a step is the sweep's own move."""
        return np.asarray(~self._rows[..., 0, -1, :].any(-1))

    def learn(self, taken: np.ndarray, changes: np.ndarray) -> np.ndarray:
        """Remember the steps that were `taken` and met a convex slope, and tell which those are."""
        convex = np.asarray(taken & (np.vecdot(changes[..., 0, :], changes[..., 1, :]) > 0))
        rows = self._rows[convex][..., 1:, :], changes[convex][..., None, :]
        self._rows[convex] = np.concatenate(rows, -2)
        return convex

    def forget(self, where: np.ndarray) -> None:
        """Start afresh for some members."""
        self._rows[where] = 0.0

    def step(self, move: np.ndarray, downhill: np.ndarray) -> np.ndarray:
        """Return the step of L-BFGS, with each of its two loops as a triangular solve."""
        S, Y, Z = np.moveaxis(self._rows, -3, 0)
        R = np.triu(S @ Y.mT)
        D = np.diagonal(R, 0, -2, -1)
        inverse = np.linalg.inv(R + (D == 0)[..., None] * np.eye(REMEMBERED))
        alpha = np.matvec(inverse, np.matvec(S, downhill))
        step = move - np.vecmat(alpha, Z)
        step = step + np.vecmat(np.vecmat(D * alpha - np.matvec(Y, step), inverse), S)
        uphill = ~(np.vecdot(step, downhill) > 0)
        self.forget(uphill)
        return np.where(uphill[..., None], move, step)


def _state(sweeps: Sweeps, workspace: Workspace) -> tuple[dict[str, Conjugate], dict[Edge, Tree]]:
    """Return what a sweep starts from: the parameters' beliefs and the blocks' own, as views."""
    beliefs = {name: workspace[each.kept] for name, each in sweeps.learners.items()}
    return beliefs, {edge: workspace[edge] for edge in sweeps.blocks.marginals.values()}


def _taken(sweeps: Sweeps, workspace: Workspace, dim: str, rows: np.ndarray) -> Workspace:
    """Return a workspace with only some positions along a dimension of the batch."""

    def part(edge: Edge) -> Tree:
        def own(array: np.ndarray, spec: Spec) -> np.ndarray:
            along = dim in edge.dims and dim not in spec.shared
            return array.take(rows, edge.dims.index(dim)) if along else array

        return tree.apply(own, workspace[edge], edge.like)

    given = {edge: part(edge) for edge in workspace.arrays}
    return sweeps.runner.workspace({**workspace.sizes, dim: len(rows)}, given)


def _coordinates(beliefs: Mapping[str, Conjugate]) -> Tree:
    return {name: each.coordinates() for name, each in beliefs.items()}
