"""What takes the place of NumPy in a private copy of a user's code, while that is traced.

NumPy tells a traced array about most calls, but not about ``np.array([a, b], float)``, an
assignment into ``np.zeros(3)`` or a call into SciPy. A copy of the code can be given other objects
under the same names, and no module or other thread sees a change.
"""

import builtins
import functools
import types
from typing import Any

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.packages import is_library
from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.functions import lift
from factorgraph.engine.tracing.traced import LIBRARIES, Traced, call, supports, writable
from factorgraph.engine.user_code.branching import self_contained


def substitute(value: Any) -> Any:
    """Return what a copy of the code is to find in place of a value that it reads."""
    if type(value) is np.ndarray:
        lasting = value.view()
        lasting.flags.writeable = False  # a write would be seen by the next call
        return value if (array := writable(lasting)) is lasting else array
    if value is builtins:
        return vars(builtins) | _BUILTINS
    if isinstance(value, types.ModuleType):
        return _Library(value) if value.__name__ in (*LIBRARIES, "scipy") else value
    if value is np.r_ or value is np.c_:
        return _Joiner(value)
    if value is np.float64:
        return _FLOAT64
    if value is np.empty:  # whose numbers would be recorded
        return _Routine(np.zeros)
    if isinstance(value, _ROUTINES):
        home = getattr(value, "__module__", None) or ""
        ours = isinstance(value, np.ufunc) or home == "numpy" or supports(value)
        return _Routine(value) if ours else value
    return value


def substitute_and_join(value: Any) -> Any:
    """As `substitute`, and with the paths of each of the user's functions joined as it returns."""
    users = type(value) is types.FunctionType and not is_library(value.__globals__)
    return self_contained(value) if users else substitute(value)


_ROUTINES = (np.ufunc, type(np.sum), types.FunctionType, types.BuiltinFunctionType)


class _Library:
    """A module, all of whose attributes are substituted."""

    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return substitute(getattr(self._module, name))


class _Routine:
    """A function of NumPy or SciPy, which looks for traced arrays in lists too."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __call__(self, *args: Any, **options: Any) -> Any:
        args, options = tree.apply(_real_type, (args, options))
        if self._function in (np.asarray, np.asanyarray) and args and isinstance(args[0], Traced):
            dtype = args[1] if args[1:] else options.get("dtype")
            if args[0].boxed or args[0].ndim:
                return args[0].astype(dtype or args[0].dtype, copy=False)
        if self._function is np.fill_diagonal and isinstance(args[0], Traced) and args[0].ndim == 2:
            return args[0].__setitem__((np.arange(min(args[0].shape)),) * 2, *args[1:], **options)
        if self._function in (np.isscalar, np.iterable):
            return self._function(*args, **options)
        return call(self._function, args, options)


class _Joiner:
    """``np.r_`` or ``np.c_``."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if not any(isinstance(leaf, Traced) for leaf in tree.leaves(items)):
            return writable(self._original[key])
        parts = [np.r_[item] if isinstance(item, slice) else item for item in items]
        if self._original is np.c_:
            return call(np.column_stack, (parts,), {})
        return call(np.concatenate, ([call(np.atleast_1d, (x,), {}) for x in parts],), {})


class _Conversion(type):
    """The type of ``float`` and ``int``, which convert a traced scalar and are otherwise alike."""

    original: Any
    dtype: np.dtype

    def __call__(cls, *args: Any, **options: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Traced) and args[0].value is None:
            if args[0].ndim:
                raise trace.TraceError("it converts an array to one number")
            return args[0][()].astype(cls.dtype)
        return cls.original(*args, **options)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.original)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.original, name)


def _conversion(original: type) -> type:
    return _Conversion(original.__name__, (), {"original": original, "dtype": np.dtype(original)})


def _real_type(value: Any) -> Any:
    return value.original if type(value) is _Conversion else value


def _extreme(original: Any, *args: Any, **options: Any) -> Any:
    """Python's `min` or `max`, with no branch. Either keeps the first value beside a NaN."""
    values = list(args[0] if len(args) == 1 else args)
    traced = any(isinstance(x, Traced) for x in values)
    if options or not traced or not all(map(np.isscalar, values)):
        return original(values, **options)
    pick = np.minimum if original is min else np.maximum
    first, *others = map(lift, values)
    for other in others:
        first = np.where(np.isnan(other), first, pick(first, other))[()]
    return first


def _import(*args: Any, **options: Any) -> Any:
    return substitute(__import__(*args, **options))


_FLOAT64 = _conversion(np.float64)
_BUILTINS = {
    **{of.__name__: _conversion(of) for of in (float, int)},
    **{each.__name__: functools.partial(_extreme, each) for each in (min, max)},
    "__import__": _import,
}
