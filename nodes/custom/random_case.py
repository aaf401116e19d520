"""One random case of a node, and the quadrature that its rules are held against."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.program import Edge, Program, Send
from factorgraph.engine.recording import Recording
from factorgraph.engine.tracing.trace import TraceError
from factorgraph.errors import DataError, UnknownNameError
from factorgraph.expressions import Affine, Coefficient, Varying
from factorgraph.factor import pin
from factorgraph.messages.gaussian import Gaussian
from factorgraph.messages.linear import evaluate
from factorgraph.messages.nonlinear.functions import port_rank
from factorgraph.nodes.quadrature.adaptive import Estimate
from factorgraph.variables import Ref

#: The log2 of the points that find a density, and of those that then integrate it, by dimension.
SEARCH, FINAL = 6, (0, 10, 14, 15)
#: A belief this much narrower than another stands in for a point.
POINT = 1e-5


class RandomCase:
    """One random case: a value for each known port, and a belief about each other."""

    def __init__(
        self, node: Any, known: Mapping[str, Any], beliefs: Mapping[str, Any], number: int, rng: Any
    ) -> None:
        self.node, self.rng, self.given = node, rng, set(known)
        self.untraced: dict[str, str] = {}
        self._states: dict[str, int] = {}
        self._number = number
        self.ports: dict[str, Any] = {}
        for name, port in node.ports.items():
            if name in known:
                self.ports[name] = self._known(name, port, known[name])
            elif isinstance(port, Affine) and any(isinstance(x, Ref) for x in port.atoms()):
                self.ports[name] = self._belief(name, port.size or 1, beliefs.get(name))
            elif isinstance(port, Affine | Varying):
                self.ports[name] = evaluate(port, list(map(self._atom, port.atoms())))
            else:
                self.ports[name] = self._atom(port)
        self.unknown = {k: x for k, x in self.ports.items() if isinstance(x, Gaussian)}
        self.point = self.ports | {
            name: rng.multivariate_normal(x.mean, x.cov) for name, x in self.unknown.items()
        }

    def density(self, ports: Mapping[str, Any]) -> np.ndarray:
        """Return the log of the factor; without a rule for that, its mass under a narrow belief."""
        ports = self.padded(ports)
        if self.node.has.log_density:
            return self.node.log_density(**ports)
        narrow = {
            k: (x - x.mean).scaled(np.array([POINT])) + ports[k] for k, x in self.unknown.items()
        }
        return self.node.tilted(**(ports | narrow))[0]

    def integrated(self, log_density: Callable[[Any], Any], mean: Any, cov: Any) -> tuple[Any, ...]:
        """Integrate by quasi-random points from a heavy-tailed proposal, refitted a few times."""
        from scipy import stats

        n, found = len(mean), (-np.inf, mean, cov)
        for bits in (SEARCH + n,) * 3 + (FINAL[min(n, len(FINAL) - 1)],):
            steps = stats.t.ppf(self._uniform(n, bits), 2)
            root = np.linalg.cholesky(cov)
            points = mean + steps @ root.T
            proposal = stats.t.logpdf(steps, 2).sum(-1) - np.log(np.diag(root)).sum()
            logs = np.nan_to_num(log_density(points), nan=-np.inf, neginf=-np.inf) - proposal
            if logs.max() > -np.inf:
                found = Estimate.of(points.T, logs - math.log(len(points)))
                mean, cov = found[1], found[2] + cov * 2.0 ** (-bits / n)
        return found

    def _uniform(self, n: int, bits: int) -> np.ndarray:
        from scipy.stats import qmc

        if n == 1:
            return (np.arange(2**bits)[:, None] + 0.5) / 2**bits
        return qmc.Sobol(n, rng=self.rng).random_base2(bits).clip(1e-12)

    def noise(self, n: int, bits: int | None = None) -> np.ndarray:
        """Return evenly spread standard normal points, (count, n)."""
        from scipy.special import ndtri

        return ndtri(self._uniform(n, bits or FINAL[min(n, len(FINAL) - 1)] + 1))

    def padded(self, ports: Mapping[str, Any], least: int = 0) -> dict[str, Any]:
        """Give every port as many leading axes as any has, as schedules do."""
        core = {name: port_rank(self.node.ports[name]) for name in ports}
        lead = max(least, *(np.ndim(x) - core[k] for k, x in ports.items()), 0)
        return {k: np.array(x, ndmin=lead + core[k]) for k, x in ports.items()}

    def trace(self, name: str, ports: Mapping[str, Any]) -> None:
        """Note in `untraced` if a rule cannot be compiled."""
        (node,), _ = pin([self.node])
        given, rule = Edge("ports", tree.spec_of(dict(ports))), getattr(node, name)
        send = Send(name, lambda values: rule(**values), [given], Edge("result"))
        program = Program([send])
        try:
            for site in Recording(program).sites:
                if why := site.function.refusal:
                    self.untraced[name] = why.reason
        except TraceError:
            self.untraced[name] = program.untraced[send]

    def _atom(self, atom: Any) -> np.ndarray:
        if isinstance(atom, Coefficient):
            first = (0,) * len(atom.values.dims)
            return np.asarray(atom.values.array[(*first, *map(self._atom, atom.selectors))])
        if atom.variable.kind == "input":
            return self.rng.uniform(0.4, 0.9, atom.variable.size)
        if atom.variable.kind == "random":
            return np.zeros((), int)
        if str(atom) not in self._states:
            at = self._number + len(self._states) * self.rng.integers(atom.variable.size)
            self._states[str(atom)] = at % atom.variable.size
        return np.array(self._states[str(atom)])

    def _known(self, name: str, port: Any, value: Any) -> np.ndarray:
        if isinstance(port, Ref):
            if value not in port.variable.labels:
                raise UnknownNameError("state", value, port.variable.labels, f" of {port}")
            return np.array(port.variable.labels.index(value))
        shape = port.shape if port.is_array else (port.size or 1,)
        try:
            return np.broadcast_to(np.array(value, float), shape)
        except (TypeError, ValueError):
            raise DataError(f"The port {name!r} takes numbers of shape {shape}.") from None

    def _belief(self, name: str, n: int, given: Any) -> Gaussian:
        if given is None:
            root = np.triu(0.2 * self.rng.normal(size=(n, n)), 1)
            root += np.diag(self.rng.uniform(0.5, 1, n))
            return Gaussian.of(0.5 * self.rng.normal(size=n), {name: root})
        try:
            mean, cov = given
            root = np.linalg.cholesky(np.asarray(cov) if np.ndim(cov) == 2 else cov * np.eye(n)).T
            return Gaussian.of(
                np.broadcast_to(np.array(mean, float), n), {name: root.reshape(n, n)}
            )
        except (TypeError, ValueError):
            raise DataError(
                f"The belief about {name!r} is a mean of {n} components and a positive covariance."
            ) from None
