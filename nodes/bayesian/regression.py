"""Gaussian factors whose weights or noise are random parameters."""

from collections.abc import Callable
from typing import Any, ClassVar

from factorgraph.errors import GraphError
from factorgraph.expressions import affine
from factorgraph.factor import Factor
from factorgraph.indexes.matching import Along
from factorgraph.messages.conjugate_regression import Pair
from factorgraph.messages.gaussian import end_to_end
from factorgraph.variables import Ref, is_random


class Regression(Factor):
    """``out = offset + W z + noise``, where W and the noise's precision are unknown.

    Parameters
    ----------
    out
        A real variable, or any affine expression of several.
    parameters
        A random parameter with a `MatrixNormalWishart`, `NormalWishart` or `NormalGamma` prior, or
        `fg.select` of one over a plate.
    on
        The regressors z, end to end: a list of variables, affine expressions and constants. Add
        ``1.0`` for an intercept. By default there is only that, so `out` is a plain Gaussian.
    offset
        A known part of the mean.
    """

    child = "out"
    port_axes: ClassVar = {"offset": ("out",)}

    def __init__(self, out: Any, parameters: Any, on: Any = (1.0,), offset: Any = 0.0) -> None:
        if not is_random(parameters):
            raise GraphError(
                f"{type(self).__name__}({out}) takes a random parameter, made by g.random, not "
                f"{parameters!r}. For known numbers use Normal."
            )
        listed = on if isinstance(on, list | tuple) else [on]
        regressors = {f"on{i}": affine(each) for i, each in enumerate(listed)}
        super().__init__(
            out=affine(out), parameters=parameters, offset=affine(offset), **regressors
        )
        self.regressors = tuple(regressors)

    def check(self) -> None:
        """Require the variable and its offset to agree in size."""
        out, offset = self.ports["out"], self.ports["offset"]
        self.refuse_input_child()
        n = out.size or offset.size or 1
        if offset.size not in (None, n):
            raise GraphError(f"{out} has {n} components, but {offset} has {offset.size}.")
        self.parameter_shape = (n, sum(self.ports[name].size or 1 for name in self.regressors))

    def parameter_axes(self, along: Callable[[str], Along]) -> tuple[Along, ...]:
        """The weights run along the response and the regressors, which go by two sets of names."""
        full = [label for port in self.regressors for label in self._labels(port)]
        short = [
            label
            for port in self.regressors
            for names in [[x for x in along(port).known if not isinstance(x, range)]]
            for label in (names[0] if names else self._labels(port))
        ]
        known = [tuple(x) for x in (full, short) if len(set(x)) == len(x)]
        return along("out"), Along("regressor", (*known, range(len(full))))

    def _labels(self, port: str) -> list[str]:
        expression = self.ports[port]
        (operations, source), *others = expression.terms
        if isinstance(source, Ref) and not operations and not others:
            labels = source.variable.labels
            return [f"{source}[{k}]" for k in labels] if len(labels) > 1 else [str(source)]
        if expression.size is None:
            return ["constant"]
        return [f"{port}[{k}]" for k in range(expression.size)]

    def design(self, offset: Any, **on: Any) -> tuple[Any, Any]:
        """Return the regressors, end to end, and the offset."""
        return end_to_end([on[name] for name in self.regressors]), offset

    def outcome(self, out: Any, **others: Any) -> Pair:
        """What the belief about the parameters scores and counts."""
        regressors, offset = self.design(**others)
        return Pair(regressors, out - offset)


class NormalPrecision(Regression):
    """``out = mean + noise``, where the noise's precision is unknown.

    Parameters
    ----------
    out, mean
        As for `Normal`.
    precision
        A random parameter with a `Gamma` or `Wishart` prior, or `fg.select` of one over a plate.
    """

    def __init__(self, out: Any, mean: Any, precision: Any) -> None:
        super().__init__(out, precision, on=(), offset=mean)
