"""Anderson acceleration of a fixed-point iteration (Anderson 1965; Walker and Ni 2011)."""

import numpy as np

#: Keeps the least-squares problem regular where the latest steps are nearly parallel.
RIDGE = 1e-12


class Anderson:
    """Extrapolates ``x = f(x)`` from its last `memory` steps, for each member of a batch.

    The next point is the mixture of the latest ``f(x)`` whose residuals ``f(x) - x`` cancel best.
    On a linear map that is GMRES. It has no safeguard: the caller judges each point that it tries.
    """

    def __init__(self, memory: int) -> None:
        self.memory, self._steps = memory, 0

    def correction(self, image: np.ndarray, residual: np.ndarray, fresh: np.ndarray) -> np.ndarray:
        """Take in one step, and return what to add to its `image`, ``f(x)`` as (batch, n).

        `residual` (batch, k) is any measure of ``f(x) - x`` that is nearly linear in it. Members
        that are `fresh` (batch,) forget their earlier steps, and get no correction.
        """
        if not self._steps:
            batch, m = len(image), self.memory
            self._images, self._residuals = (
                np.zeros((batch, m, x.shape[1])) for x in (image, residual)
            )
            self._gram, self._last = np.zeros((batch, m, m)), (image, residual)
        slot, self._steps = self._steps % self.memory, self._steps + 1
        moved, change = image - self._last[0], residual - self._last[1]
        length = np.linalg.norm(change, axis=1, keepdims=True)
        scale = np.divide(1.0, length, np.zeros(length.shape), where=length > 0)
        self._images[:, slot], self._residuals[:, slot] = scale * moved, scale * change
        self._residuals[fresh] = self._gram[fresh] = 0.0
        self._last = image, residual
        products = np.matvec(self._residuals, self._residuals[:, slot])
        self._gram[:, slot] = self._gram[:, :, slot] = products
        right = np.matvec(self._residuals, residual)[..., None]
        weights = np.linalg.solve(self._gram + RIDGE * np.eye(self.memory), right)
        return -(weights.mT @ self._images)[:, 0]
