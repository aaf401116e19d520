"""What all priors over random parameters share."""

from typing import Any

import numpy as np

from factorgraph.errors import GraphError
from factorgraph.expressions import coefficient
from factorgraph.factor import Factor
from factorgraph.variables import Ref, is_random


class Prior(Factor):
    """The distribution of a random parameter, the same for every member unless an array says so."""

    child = "out"

    def __init__(self, out: Ref, **hyperparameters: Any) -> None:
        node = type(self).__name__
        if not is_random(out) or out is not out.variable:
            raise GraphError(
                f"{node} is the prior of a whole random parameter, made by g.random; {out!r} is "
                "not one."
            )
        ports = {k: coefficient(v, f"the {k} of {out}") for k, v in hyperparameters.items()}
        if any(port.selectors for port in ports.values()):
            raise GraphError(
                f"{node}({out}) cannot depend on a discrete variable. For one prior a member, give "
                "a DataArray with an axis named after the plate."
            )
        super().__init__(out=out, **ports)
        if self.varying:
            raise GraphError(f"{node}({out}) is a prior, so it cannot depend on an input.")

    def require_rank(self, port: str, most: int, by_member: bool = False) -> None:
        """Limit a port's axes. With `by_member`, one more runs along the parameter's one plate."""
        which, plates = self.ports[port], self.ports["out"].variable.over
        if by_member and len(which.shape) == most + 1 and len(plates) == 1:
            which.values = which.values if which.values.dims else which.values.along(*plates)
        if len(which.shape) > most:
            raise GraphError(
                f"the {port} has shape {which.shape}, but takes at most {most} axes. For one a "
                "member, give a DataArray with an axis named after the plate."
            )

    def fitted(self, port: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Return a port's values (members, ...) as (members, *shape); a scalar fills the shape."""
        if values.shape[1:] not in ((), shape):
            raise GraphError(
                f"In {self}: the {port} has shape {values.shape[1:]}, but the factors that read "
                f"{self.ports['out']} need {shape}."
            )
        spread = values.reshape(len(values), *(values.shape[1:] or (1,) * len(shape)))
        return np.broadcast_to(spread, (len(values), *shape))

    def require_reader(self, shape: tuple[int, ...], rank: int, readers: str) -> None:
        """Raise unless the factors that read the parameter are of the right kind."""
        if len(shape) != rank:
            raise GraphError(
                f"{self} is a prior for {readers}, which is not what reads {self.ports['out']}."
            )


def require_positive(port: str, values: np.ndarray) -> np.ndarray:
    """Return values that are all above zero."""
    if (values <= 0).any():
        raise GraphError(f"the {port} must be positive, not {values.min():g}.")
    return values
