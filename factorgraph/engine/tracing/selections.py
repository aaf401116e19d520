"""The elements that a traced mask picks, whose number is not known."""

from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from factorgraph.engine.tracing.trace import TraceError
from factorgraph.engine.tree import Array


class Selection(NDArrayOperatorsMixin):
    """``whole[mask]``, which is computed with in full, and then summed or assigned under the mask.

    Both are traced arrays of one shape, which nothing else writes into.
    """

    def __init__(self, whole: Array, mask: Array) -> None:
        self._whole, self._mask = whole, mask

    def under(self, mask: Array) -> Array:
        """Return the whole array, if a mask is the one that picks from it."""
        if getattr(mask, "node", None) is not self._mask.node:
            self._refuse()
        return self._whole

    def sum(self) -> Array:
        """See `np.sum`."""
        return np.where(self._mask, self._whole, False).sum()

    def mean(self) -> Array:
        """See `np.mean`."""
        return self.sum() / self._mask.sum()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        out = options.pop("out", (None,))[0]
        if method != "__call__" or options or ufunc.signature or ufunc.nout > 1:
            self._refuse()
        if any(type(x) is not Selection and np.ndim(x) for x in args):
            self._refuse()
        whole = ufunc(*(x.under(self._mask) if type(x) is Selection else x for x in args))
        if out is None:
            return Selection(whole, self._mask)
        if type(out) is not Selection or out.under(self._mask).dtype != whole.dtype:
            self._refuse()
        out._whole = whole
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Array:
        if function not in (np.sum, np.mean) or options or args[1:]:
            self._refuse()
        return getattr(self, function.__name__)()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TraceError("it indexes by a mask, so a shape depends on values; use np.where")

    __array__ = __len__ = __iter__ = __bool__ = __getitem__ = __getattr__ = _refuse
