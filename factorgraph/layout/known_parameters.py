"""The readers of a random parameter as ordinary factors, once it is given a value.

A sampler gives it a draw, and a controller what it believes.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from factorgraph.engine.linalg import pick
from factorgraph.engine.tree import Array
from factorgraph.expressions import Coefficient
from factorgraph.factor import Factor, random_port
from factorgraph.layout.wrapper import Wrapper
from factorgraph.messages.conjugate_regression import times
from factorgraph.messages.discrete import draw_by_normal
from factorgraph.messages.elimination import condition
from factorgraph.messages.gaussian import OWN, Gaussian

#: The ports of the probabilities or weights, and of the root of a regression's noise. The space
#: keeps them apart from the reader's own.
MEAN, ROOT = " mean", " root"


class KnownCategorical(Wrapper):
    """A reader of random probabilities, given their values."""

    child = "out"

    def log_density(self, out: Array, **ports: Array) -> Array:
        """``log probs[out]``."""
        return pick(np.log(ports[MEAN]), out, -1)

    def draw(self, noise: Array, **ports: Array) -> Array:
        """Invert the cumulative probabilities."""
        return draw_by_normal(ports[MEAN], noise)


class KnownRegression(Wrapper):
    """A regression, given its weights and the root of its noise."""

    child = "out"
    linear = True

    def forward(self, **ports: Any) -> Gaussian:
        """``offset + W z + noise``."""
        root = ports[ROOT]
        return self._mean(ports) + Gaussian.of(np.zeros(root.shape[-1]), {OWN: root})

    def log_density(self, out: Array, **ports: Array) -> Array:
        """The Gaussian density."""
        return condition(self.forward(**ports) - out).log_likelihood

    def draw(self, noise: Array, **ports: Array) -> Array:
        """As `forward`, for one value of the noise."""
        return self._mean(ports) + np.vecmat(noise, ports[ROOT])

    def _mean(self, ports: Mapping[str, Any]) -> Any:
        own = {name: port for name, port in ports.items() if name in self.original.ports}
        regressors, offset = self.original.rules.design(**own)
        return times(ports[MEAN], regressors) + offset if self.original.regressors else offset


def with_known_parameter(reader: Factor, values: Mapping[str, Coefficient]) -> Factor:
    """Return a reader with `values`, under `MEAN` and any `ROOT`, in place of its parameter."""
    known = (KnownRegression if ROOT in values else KnownCategorical)(reader, **values)
    known.ports.pop(random_port(reader) or "", None)
    return known
