"""The factors that turn a plan into inference: costs as evidence, and the system from a start."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.tree import Array
from factorgraph.expressions import Affine, Coefficient, affine
from factorgraph.factor import Factor
from factorgraph.layout.wrapper import Wrapper, zero_reading
from factorgraph.messages.gaussian import OWN, Gaussian, gaussian, stack
from factorgraph.messages.nonlinear import quadrature
from factorgraph.messages.quadratic import weighed
from factorgraph.ports import port_values
from factorgraph.variables import TIME, Ref

#: The source that stands for a unit change in the inputs.
INPUT = "input"


class Timed(Wrapper):
    """The original at every step after the start, or with no `clock` at the start alone.

    It mentions the clock one step back, which is what keeps it from the first step. The
    covariance of the original's noise is multiplied by `noise`.
    """

    def __init__(
        self, original: Factor, clock: Ref | None, name: str = "", noise: float = 1.0
    ) -> None:
        super().__init__(original)
        self.clock, self.name, self.noise = clock, name or str(original), noise
        self.dims, self.entries, self._pin = (TIME,) * (clock is not None), {}, None
        self.child, self.linear, self.additive = original.child, original.linear, original.additive
        self.has = self.has.shared_with(original.has)

    def atoms(self) -> list[Any]:
        """Return every coefficient and reference, and the clock."""
        return super().atoms() + [self.clock] * (self.clock is not None)

    def log_density(self, **ports: Array) -> Array:
        """The original's."""
        return self.original.rules.log_density(**ports)

    def tilted(self, **ports: Any) -> tuple[Array, Array, Array]:
        """The original's."""
        return self.original.rules.tilted(**ports)

    def draw(self, noise: Array, /, **parents: Array) -> Array:
        """The original's."""
        return self.original.rules.draw(noise, **parents)

    def forward(self, **parents: Any) -> Gaussian:
        """The original's, with its noise scaled."""
        vector = self.original.rules.forward(**parents)
        if self.noise == 1:
            return vector
        roots = {k: x * self.noise**0.5 if k == OWN else x for k, x in vector.roots.items()}
        return Gaussian.of(vector.mean, roots)

    def __repr__(self) -> str:
        return self.name


class Given(Factor):
    """``out = mean + noise @ root``, or ``out = offset``."""

    child, linear = "out", True

    def forward(self, mean: Gaussian | Array, root: Array = None) -> Gaussian:
        """``mean + noise @ root``."""
        n = self.ports["out"].size
        return mean + Gaussian.of(np.zeros(n), {} if root is None else {OWN: root})


class Same(Factor):
    """A discrete ``out`` takes the state ``other``."""

    child = "out"

    def log_density(self, out: Array, other: Array) -> Array:
        """Zero where they agree."""
        return np.where(out == other, 0.0, -np.inf)

    def draw(self, noise: Array, other: Array) -> Array:
        """`other`."""
        return np.where(noise == noise, other, 0).astype(int)


class CostAsEvidence(Wrapper):
    """``exp(-multiplier * cost)``. A quadratic cost reads as a noisy measurement of zero."""

    def __init__(self, cost: Factor, multiplier: Coefficient) -> None:
        super().__init__(cost)
        self.ports = {"multiplier": multiplier, **cost.ports}
        self._reals = [name for name, port in cost.ports.items() if isinstance(port, Affine)]
        self.linear = cost.quadratic and bool(self._reals)
        self.has = self.has._replace(forward=self.linear)
        if self.linear:
            self.child, self.ports["zero"] = "zero", zero_reading()

    def log_density(self, multiplier: Array, zero: Array = None, **ports: Array) -> Array:
        """``-multiplier * cost``."""
        return np.where(multiplier > 0, -multiplier * self.original.rules.value(**ports), 0.0)

    def tilted(self, multiplier: Array, **ports: Any) -> tuple[Array, Array, Array]:
        """The moments of the real ports times the factor, by quadrature."""
        beliefs = {name: x for name, x in ports.items() if isinstance(x, Gaussian)}
        whole, rank = stack(list(beliefs.values())), np.ndim(multiplier)
        parts = linalg.spans({name: x.size for name, x in beliefs.items()})
        others = {k: np.expand_dims(x, rank) for k, x in ports.items() if k not in beliefs}

        def log_factor(at: Array) -> Array:
            moved = {name: at.mT[..., part] for name, part in parts.items()}
            return self.log_density(multiplier[..., None], **others, **moved)

        return quadrature.tilted(whole.mean, whole.cov, log_factor)

    def forward(self, multiplier: Array, **ports: Any) -> Gaussian:
        """The error in units of the weight, plus standard noise."""
        (name,) = self._reals
        error = gaussian(ports[name])
        weight = self.original.rules.expansion(**{**ports, name: error.mean}).hessian
        return weighed(error, weight * multiplier[..., None, None])


class ImpliedInput(Wrapper):
    """The input that best explains a move's noise: ``inv(B' inv(Q) B) B' inv(Q) (out - mean)``."""

    child, linear = "implied", True

    def __init__(self, move: Factor, out: Ref, inputs: Mapping[str, slice]) -> None:
        super().__init__(move)
        atoms = [affine(x) if _is_real(x) else x for x in port_atoms(move)]
        self.ports = {"implied": affine(out), **{f"atom{i}": x for i, x in enumerate(atoms)}}
        self.inputs, self.size = inputs, out.variable.size

    def forward(self, **atoms: Any) -> Gaussian:
        """The projection of the noise on the directions that the inputs push in."""
        ports = ports_with_inputs(self.original, list(atoms.values()), self.inputs, self.size)
        out = ports.pop(self.original.child or "")
        moved = self.original.rules.forward(**ports)
        roots = dict(moved.roots)
        noise, B = roots.pop(OWN), roots.pop(INPUT).mT
        pushed = linalg.solve(noise.mT @ noise, B)
        return (out - Gaussian.of(moved.mean, roots)).times(linalg.solve(B.mT @ pushed, pushed.mT))


def ports_with_inputs(
    factor: Factor, values: list[Any], inputs: Mapping[str, slice], size: int
) -> dict[str, Any]:
    """Return a factor's ports from its atoms' values, with the `inputs` as the source `INPUT`."""
    unit = Gaussian.standard(size, INPUT)
    supply = (
        unit[inputs[atom.variable.name]] if _is_real(atom) and atom.variable.name in inputs else x
        for atom, x in zip(port_atoms(factor), values, strict=True)
    )
    return port_values(factor, lambda _: next(supply))


def port_atoms(factor: Factor) -> list[Any]:
    """Return what a factor's ports are made of, in order, without their selectors."""
    ports = factor.ports.values()
    return [x for port in ports for x in port.atoms()]


def _is_real(atom: Any) -> bool:
    return isinstance(atom, Ref) and atom.variable.kind != "discrete"
