"""The Gaussian factor. With `fg.select` in its mean or covariance it is the mixed factor too."""

import contextlib
from typing import Any, ClassVar, Self

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.tree import Array
from factorgraph.errors import GraphError
from factorgraph.expressions import Coefficient, affine, coefficient
from factorgraph.expressions.matrices import is_semidefinite
from factorgraph.factor import Factor
from factorgraph.learning import Cells, Residuals, Surrogate
from factorgraph.messages.elimination import condition
from factorgraph.messages.gaussian import OWN, Gaussian
from factorgraph.messages.independent_readings import SURPLUS
from factorgraph.variables import Ref

#: How far from symmetric, or below zero, a correlation matrix may be. Single precision passes.
TOLERANCE = 1e-6


class Normal(Factor):
    """``out = mean + noise``, with ``noise ~ N(0, cov)``.

    Any array here may be a `Parameter`, vary with time, or be picked by `fg.select`.

    Parameters
    ----------
    out
        A real variable, or any affine expression of several.
    mean
        An array, or an affine expression of real variables and inputs.
    cov
        A covariance (n, n) of any rank, variances (n,), or a scalar for that multiple of the
        identity. Zero makes the relation exact.
    """

    child = "out"
    linear = True
    mean_port = "mean"
    cov_port = "cov"
    port_axes: ClassVar = {"mean": ("out",), "cov": ("out", "out")}
    #: The rank of a fixed covariance that is singular: the number of sources that the noise needs.
    _sources: int | None = None

    def __init__(self, out: Any, mean: Any = 0.0, cov: Any = None) -> None:
        if cov is None:
            raise GraphError(f"Normal({out}) needs cov=. For a flat prior, leave the factor out.")
        noise = coefficient(cov, f"the covariance of {out}")
        super().__init__(out=affine(out), mean=affine(mean), cov=noise)

    @property
    def scheduling(self) -> list[Ref]:
        """Only the inputs of computed arrays: the mean is affine in all its variables together."""
        return [atom for each in self.varying for atom in each.atoms() if isinstance(atom, Ref)]

    @property
    def effort(self) -> int:
        """One, and more for so many components that factorising takes most of the time."""
        return 1 + self.size**2 // 1000

    def check(self) -> None:
        """Require the variable, its mean and its covariance to agree in size."""
        out, mean = self.ports["out"], self.ports["mean"]
        self.refuse_input_child()
        self.size = n = out.size or mean.size
        if mean.size not in (None, n):
            raise GraphError(f"{out} has {n} components, but its mean has {mean.size}.")
        require_square(self.ports["cov"].shape, n)

    def resolved(self, implied: dict[str, tuple[Any, ...]] | None = None) -> Self:
        """Return the checked copy, with the rank and the form of its noise noted."""
        clone = super().resolved(implied)
        cov = clone.ports["cov"]
        full = max(cov.shape, default=1)
        rank = _rank(cov.values.array, cov.shape) if _fixed(cov) else full
        clone._sources = rank if rank < full else None
        # Small matrices are not looked at, so that their graphs share kernels whatever the values.
        large = full > SURPLUS and _fixed(cov) and len(cov.shape) == 2
        diagonal = large and not (cov.values.array * (1 - np.eye(full))).any()
        clone.diagonal_noise = len(cov.shape) < 2 or full == 1 or diagonal
        return clone

    def clean(self, port: str, values: np.ndarray) -> np.ndarray:
        """Require a symmetric, positive semidefinite covariance."""
        cov = self.ports[port]
        return values if is_semidefinite(cov) else covariance(values, len(cov.shape))

    def forward(self, mean: Gaussian | Array, cov: Array) -> Gaussian:
        """``mean + noise``."""
        sources = self._sources if self._sources is not None and _fixed(self.ports["cov"]) else None
        return mean + Gaussian.of(np.zeros(self.size), {OWN: self._root(cov, sources)})

    def log_density(self, out: Array, mean: Array, cov: Array) -> Array:
        """``log N(out; mean, cov)``; for a singular `cov`, that of its independent components."""
        return condition(self.forward(mean, cov) - out).log_likelihood

    def draw(self, noise: Array, mean: Array, cov: Array) -> Array:
        """``mean + noise @ root(cov)``."""
        return mean + np.vecmat(noise, self._root(cov))

    def statistics(
        self, regressors: Gaussian, out: Gaussian | Array, mean: Gaussian | Array, cov: Array
    ) -> Residuals:
        """The second moments of ``out - mean`` and the regressors."""
        return Residuals.of(out, mean, regressors, self.ports["cov"])

    def surrogates(self, total: Residuals, cells: Cells) -> list[Surrogate]:
        """Weighted least squares for the mean, and the scatter about it for the covariance."""
        return total.surrogates(**self.ports, cells=cells)

    def _root(self, cov: Array, sources: int | None = None) -> Array:
        axes = len(self.ports["cov"].shape)
        if axes == 2:
            return linalg.root(cov, sources)
        variances = (cov if axes else cov[..., None])[..., None]
        if sources is None:
            return np.sqrt(variances) * np.eye(self.size)
        return linalg.root(variances * np.eye(self.size), sources)


def _fixed(cov: object) -> bool:
    return isinstance(cov, Coefficient) and not (cov.parameters or cov.functions)


def _rank(values: np.ndarray, shape: tuple[int, ...]) -> int:
    """Return the largest rank among covariances of a shape. A scalar counts as one variance."""
    if len(shape) < 2:
        return int(np.count_nonzero(values.reshape(-1, *shape or (1,)), -1).max(initial=0))
    scale = np.sqrt(linalg.diagonal(values))
    scale = np.where(scale > 0, scale, 1.0)
    correlation = values / scale[..., None] / scale[..., None, :]
    return int(np.linalg.matrix_rank(correlation, hermitian=True).max(initial=0))


def require_square(
    shape: tuple[int, ...], n: int, noun: str = "covariance", diagonal: str = "variances"
) -> None:
    """Raise unless a shape is that of a scalar, a diagonal or a matrix over n components."""
    if shape not in ((), (n,), (n, n)):
        raise GraphError(
            f"the {noun} has shape {shape}, but must be a scalar, {n} {diagonal} or {n} by {n}. "
            "For one per state use fg.select; for one per step, a DataArray with a 'time' axis."
        )


def covariance(values: np.ndarray, rank: int, noun: str = "covariance") -> np.ndarray:
    """Check scalars, diagonals or matrices (`rank` 0, 1, 2), and return them exactly symmetric."""
    variances = linalg.diagonal(values) if rank == 2 else values
    if np.count_nonzero(variances < 0):
        raise GraphError(f"the {noun} has a negative diagonal entry ({variances.min():g}).")
    if rank < 2:
        return values
    if not np.count_nonzero(values != values.mT):
        with contextlib.suppress(np.linalg.LinAlgError):
            np.linalg.cholesky(values)
            return values.copy()
    scale = linalg.outer(np.sqrt(variances), np.sqrt(variances))
    if (abs(values - values.mT) > TOLERANCE * scale).any():
        raise GraphError(f"the {noun} is not symmetric. If it is a root L, pass L @ L.T.")
    values = (values + values.mT) / 2
    least = np.linalg.eigvalsh(values / np.where(scale > 0, scale, 1.0)).min()
    if least < -TOLERANCE or values[scale == 0].any():
        raise GraphError(
            f"the {noun} is not positive semidefinite: some combination of its components would "
            "have a negative variance. Check its off-diagonal entries."
        )
    return values
