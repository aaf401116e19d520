"""Digests of all that an object holds, by which equal graphs and programs know each other.

Equal digests mean equal contents, in any process. The converse may fail, which only costs time.
A user's code has no digest, since it may read anything.
"""

import contextlib
import functools
import hashlib
import marshal
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from factorgraph.engine.packages import TOOLKIT, is_toolkits

#: What holds more than this many objects, or bytes of arrays, is quicker to work out again.
MOST_OBJECTS, MOST_BYTES = 200_000, 2**24

Parts = Mapping[type, Callable[[Any], Any]]

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, type(...)})
_LIBRARIES = frozenset({TOOLKIT, "numpy", "scipy", "pandas", *sys.stdlib_module_names})


class _NoDigestError(Exception):
    """An object's behaviour cannot be told from its contents."""


def digest(root: Any, parts: Parts | None = None, most_bytes: int = MOST_BYTES) -> str | None:
    """Return a digest of an object and all that it leads to; None if that has none.

    `parts` tells, for some classes and their subclasses, what to take in place of an object.
    """
    readers: dict[type, tuple[str, Callable[[Any], Any]]] = {}
    tokens: list[Any] = []
    pending, seen, alive = [root], dict[int, int](), []
    try:
        while pending:
            value = pending.pop()
            of = type(value)
            if of in _ATOMS:
                tokens.append(value)
            elif of is tuple:
                tokens.append((len(value),))
                pending += value
            elif id(value) in seen:
                tokens.append([seen[id(value)]])
            else:
                name, read = readers.get(of) or readers.setdefault(of, _reader(of, parts or {}))
                if not isinstance(value, tuple):  # which of those are one object means nothing
                    seen[id(value)] = len(seen)
                    alive.append(value)
                most_bytes -= value.nbytes if of is np.ndarray and any(value.strides) else 0
                if most_bytes < 0 or len(tokens) > MOST_OBJECTS:
                    return None
                tokens.append((name,))
                pending.append(read(value))
    except _NoDigestError:
        return None
    return hashlib.sha256(marshal.dumps(tokens, 2)).hexdigest()  # later versions mark sharing


def _reader(of: type, parts: Parts) -> tuple[str, Callable[[Any], Any]]:
    """Return the name of a class, and the function that takes its objects apart."""
    name = _name(of)
    for base in of.__mro__:
        if read := parts.get(base) or _BUILT_IN.get(base):
            return name, read
    if of is np.ndarray:
        return name, _array
    if issubclass(of, tuple) or of is list:
        return name, tuple
    if issubclass(of, dict):
        return name, lambda x: (*x, *x.values())
    if is_toolkits(of):
        slots = [slot for base in of.__mro__ for slot in vars(base).get("__slots__", ())]
        if slots:
            return name, lambda x: (getattr(x, "__dict__", 0), [getattr(x, s, 0) for s in slots])
        return name, lambda x: (*vars(x), *vars(x).values())
    return name, _reduced


def _name(code: Any) -> str:
    """Return the name by which a function or class of the toolkit or of a library is found."""
    module, name = getattr(code, "__module__", None) or "", getattr(code, "__qualname__", "<")
    if "<" in name or module.partition(".")[0] not in _LIBRARIES:
        raise _NoDigestError
    return f"{module}:{name}"


def _reduced(value: Any) -> Any:
    """Return what `pickle` would keep of a library's object."""
    with contextlib.suppress(Exception):  # a lock, a file or the like, in whatever way it refuses
        parts = value.__reduce_ex__(4)
        return _name(value) if isinstance(parts, str) else parts
    raise _NoDigestError


def _function(function: types.FunctionType) -> Any:
    if not is_toolkits(function):
        if function.__closure__ or function.__globals__.get("__name__") != function.__module__:
            raise _NoDigestError
        return _name(function)
    try:
        held = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # not yet assigned
        raise _NoDigestError from None
    defaults = function.__defaults__, function.__kwdefaults__
    return function.__globals__["__name__"], _code(function.__code__), defaults, *held


@functools.lru_cache(4096)
def _code(code: types.CodeType) -> bytes:
    return hashlib.sha256(marshal.dumps(code, 2)).digest()


def _array(array: np.ndarray) -> Any:
    if array.size > 1 and not any(array.strides):
        return array.shape, array.flat[:1]
    return (
        array.dtype.str,
        array.shape,
        array.tolist() if array.dtype.kind in "OVT" else array.tobytes(),
    )


def _ufunc(ufunc: np.ufunc) -> str:
    for home in ("numpy", "scipy.special"):
        if getattr(sys.modules.get(home), ufunc.__name__, None) is ufunc:
            return f"{home}:{ufunc.__name__}"
    raise _NoDigestError


def _set(members: set[Any]) -> Any:
    return tuple(sorted(members, key=repr))


_BUILT_IN: Parts = {
    type: _name,
    types.FunctionType: _function,
    types.MethodType: lambda x: (x.__func__, x.__self__),
    functools.partial: lambda x: (x.func, x.args, x.keywords),
    range: lambda x: (x.start, x.stop, x.step),
    np.ufunc: _ufunc,
    set: _set,
    frozenset: _set,
}
