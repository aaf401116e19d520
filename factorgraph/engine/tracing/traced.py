"""The NumPy interface of a traced array, so that a rule in plain NumPy needs no rewriting."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from factorgraph.engine import tree
from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.paths import PATH
from factorgraph.engine.tracing.selections import Selection
from factorgraph.engine.tracing.trace import RECORDER, TraceError, TraceNode
from factorgraph.engine.tree import Array, Tree, kind

#: Stand-ins for NumPy's and SciPy's functions, by name. The package `functions` fills it.
FUNCTIONS: dict[str, Callable[..., Array]] = {}
#: The modules whose functions have stand-ins, each with the prefix of its names in `FUNCTIONS`.
LIBRARIES = {"numpy": "", "scipy.special": "", "numpy.linalg": "linalg_", "scipy.linalg": "scipy_"}

_METHODS = {
    *("sum", "prod", "max", "min", "any", "all", "mean", "argmax", "argmin", "argsort", "cumsum"),
    *("squeeze", "swapaxes", "ravel", "clip", "dot", "diagonal", "trace", "take", "cumprod"),
    *("var", "std", "round", "repeat", "searchsorted", "conj"),
}
#: The functions whose result may share memory with their first argument.
_VIEWS = {
    *("reshape", "ravel", "transpose", "swapaxes", "moveaxis", "matrix_transpose", "squeeze"),
    *("diagonal", "diag", "expand_dims", "atleast_1d", "atleast_2d", "broadcast_to", "getitem"),
    *("flip", "flipud", "fliplr", "split", "array_split", "hsplit", "vsplit", "real", "rot90"),
    "linalg_matrix_transpose",
}
_TYPES = (np.dtype(float), np.dtype(int), np.dtype(bool))


class Traced(NDArrayOperatorsMixin):
    """An array of which only the shape and type are known.

    A user's code may write into it. That gives the array that owns the memory a new `node`, from
    which its views are taken again when they are next read.
    """

    #: Whether NumPy would have an array here even without axes, and not a scalar.
    boxed = False
    #: Whether NumPy would surely keep it in row-major order, which decides what a reshape shares.
    ordered = False
    #: The arrays that may share memory with this one, if any do. The first owns the memory.
    family: list["Traced"] | None = None
    #: Which of the owner's elements it holds; None if that is not known.
    cells: np.ndarray | None = None
    #: The numbers of an array that a user's code has made, until a traced value is written into it.
    value: np.ndarray | None = None

    def __init__(self, node: TraceNode) -> None:
        self.node = node
        self.shape = node.shape
        self.ndim = len(node.shape)
        self.size = math.prod(node.shape)
        self.dtype = np.dtype(node.kind)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Array:
        if method == "__call__":
            return call(ufunc, args, options)
        return _call(f"{_name(ufunc)}_{method}", getattr(ufunc, method), args, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Array:
        return call(function, args, options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.value is not None:
            return np.array(self.value, dtype, copy=copy)
        # Python's arithmetic on the elements would add truth values as `or` does.
        if dtype not in (None, object) or (self.node.kind is bool and _direct()):
            raise TraceError("it needs the numbers in an array")
        elements = np.empty(self.shape, object)
        for index in np.ndindex(self.shape):
            elements[index] = self[index]
        if self.shape and not copy:  # NumPy would share the memory, which this cannot
            elements.flags.writeable = False
            self.share(_Exported(self.node), None)
        return elements

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """To a user's `isinstance`, the class that NumPy would have here."""
        if not _direct():
            return Traced
        return np.ndarray if self.ndim or self.boxed else self.dtype.type

    def __getattr__(self, name: str) -> Any:
        if name == "node":
            return self._renewed()
        # NumPy applies a ufunc to an array of objects by calling the method of that name.
        if name in _METHODS or (
            name in FUNCTIONS and isinstance(getattr(np, name, None), np.ufunc)
        ):
            return lambda *args, **options: call(getattr(np, name), (self, *args), options)
        if _direct() and name[0] != "_" and hasattr(np.ndarray, name):
            if self.value is not None:
                return getattr(self.value, name)
            raise TraceError(f"an array's {name} cannot be compiled")
        raise AttributeError(f"a traced array has no {name!r}")

    def __bool__(self) -> bool:
        if self.value is not None:
            return bool(self.value)
        if not _direct() or (path := PATH.get()) is None or self.size != 1:
            raise TraceError("it needs an array's value; use np.where or cond in place of a branch")
        return path.decide(trace.cast(trace.reshape(self.node, ()), bool))

    def __index__(self) -> int:
        if self.value is not None:
            return operator.index(self.value)
        if not _direct() or (path := PATH.get()) is None or self.ndim or self.dtype != int:
            raise TraceError("it needs a value as a Python integer")
        return path.choose(lambda number: (self == number).node)

    def __float__(self) -> float:
        if self.value is None:
            raise TraceError("it needs a value as a Python number")
        return float(self.value)

    def __int__(self) -> int:
        return int(float(self) if self.value is None else self.value)

    def __hash__(self) -> int:
        if self.ndim or self.boxed or self.dtype != int or not _direct():
            raise TypeError("a traced array cannot be the key of a dict or the member of a set")
        return hash(self.__index__())

    def __round__(self, digits: int | None = None) -> Array:
        if self.ndim or self.boxed:
            raise TypeError("round() takes one number")
        return np.round(self).astype(int) if digits is None else np.round(self, digits)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator["Traced"]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Array:
        if _is_mask(key) and key.shape == self.shape and _direct():
            return Selection(self.copy(), key.copy())
        return _call("getitem", operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        if not (_direct() and (self.ndim or self.boxed)):
            raise TraceError("it assigns into an array; use np.where or np.stack")
        if type(value) is Selection:
            value = np.where(key, value.under(key).astype(self.dtype), self)
            key = ...
        if _known((self, key, value)):
            self.value[_values(key)] = _values(value)  # type: ignore[index]
            return
        if any(x is not None and not x.flags.writeable for x in (self.value, self.cells)):
            raise TraceError("it writes into an array that is read-only, or outlives the call")
        self._overwrite(_quietly(FUNCTIONS["setitem"], self, _values(key), value).node)

    def __repr__(self) -> str:
        return f"Traced({self.node.op}, shape={self.shape})"

    @property
    def T(self) -> Array:  # noqa: N802
        """The array with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> "Traced":  # noqa: N802
        """The array with its last two axes exchanged."""
        return call(np.matrix_transpose, (self,), {})

    @property
    def real(self) -> "Traced":
        """The array itself."""
        return self

    def transpose(self, *axes: Any) -> Array:
        """See `np.transpose`."""
        return call(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})

    def reshape(self, *shape: Any, **options: Any) -> Array:
        """See `np.reshape`."""
        return call(np.reshape, (self, shape[0] if len(shape) == 1 else shape), options)

    def copy(self) -> "Traced":
        """Return an array with memory of its own. A scalar stays one."""
        twin = Traced(self.node) if self.value is None else writable(self.value.copy())
        twin.boxed, twin.ordered = self.boxed, True
        return twin

    def __deepcopy__(self, memo: Any = None) -> "Traced":
        return self.astype(self.dtype)

    __copy__ = __deepcopy__

    def flatten(self, order: str = "C") -> "Traced":
        """Return a copy with one axis."""
        return self.reshape(-1, order=order).copy()

    def item(self) -> Any:
        """Return the only element."""
        return self.reshape(())[()]

    def tolist(self) -> Any:
        """Return the elements in nested lists."""
        return [row.tolist() if self.ndim > 1 else row for row in self] if self.ndim else self[()]

    def sort(self, *args: Any, **options: Any) -> None:
        """Sort in place."""
        self[...] = call(np.sort, (self, *args), options)

    def fill(self, value: Any) -> None:
        """Set every element."""
        self[...] = value

    def astype(self, dtype: Any, copy: bool = True) -> "Traced":
        """Return the array as float, int or bool."""
        if not copy and self.dtype == dtype:
            return self
        if self.value is not None and _direct():
            return writable(self.value.astype(dtype))
        if np.dtype(dtype) not in _TYPES:
            raise TraceError(f"this conversion to {np.dtype(dtype)} cannot be compiled")
        if (self.node.kind, kind(dtype)) == (float, int) and trace.recorder().strict:
            trace.recorder().doubt(~(abs(self) < 2.0**63))  # the result depends on the processor
        converted = Traced(trace.cast(self.node, kind(dtype)))
        converted.boxed = self.boxed
        return converted

    def share(self, view: "Traced", cells: np.ndarray | None) -> None:
        """Note that another array holds some `cells` of this one's memory; with None, it may."""
        self.family = view.family = self.family or [self]
        self.family.append(view)
        view.cells = cells

    def _renewed(self) -> TraceNode:
        """Return the node of an array that has none: it is known, or its memory has changed."""
        if self.value is not None:
            return trace.constant(self.value)
        if self.family is None or self.cells is None or self.family[0] is self:
            raise TraceError("it reads an array after updating another view of it in place")
        self.node = _quietly(lambda owner: owner.reshape(-1)[self.cells], self.family[0]).node
        return self.node

    def _overwrite(self, node: TraceNode) -> None:
        family = self.family or [self]
        if any(type(member) is _Exported for member in family):
            raise TraceError("it updates an array in place after np.asarray of it")
        owner, renewed = family[0], [(self, node)]
        if self is not owner and self.cells is not None:
            flat = Traced(trace.reshape(owner.node, (owner.size,)))
            whole = _quietly(FUNCTIONS["setitem"], flat, self.cells, Traced(node))
            renewed.append((owner, trace.reshape(whole.node, owner.shape)))
        for member in family:
            vars(member).pop("node", None)
            member.value = None
        for member, new in renewed:
            member.node = new

    def _updated(self, new: Array) -> Array:
        """Return the outcome of an update in place, such as ``self += other``."""
        if not (_direct() and (self.ndim or self.boxed)):
            return new
        if new.shape != self.shape or not np.can_cast(new.dtype, self.dtype, "same_kind"):
            raise TraceError("it updates an array in place with another shape or type")
        self[...] = new
        return self


class _Exported(Traced):
    """Stands in a family for the array of objects that `np.asarray` made of a member."""


def _in_place(name: str) -> Callable[[Traced, Any], Traced]:
    return lambda self, other: self._updated(getattr(self, f"__{name}__")(other))


for _each in ("add", "sub", "mul", "truediv", "floordiv", "mod", "matmul", "pow", "and", "or"):
    setattr(Traced, f"__i{_each}__", _in_place(_each))


def writable(value: Any) -> Any:
    """Return a plain array as one that traced values may be written into, and the rest as it is."""
    if type(value) is not np.ndarray or value.dtype not in _TYPES:
        return value
    array = object.__new__(Traced)
    array.value, array.boxed, array.ordered = value, True, value.flags.c_contiguous
    array.shape, array.ndim, array.size = value.shape, value.ndim, value.size
    array.dtype = value.dtype
    return array


def node_of(value: Any) -> TraceNode:
    """Return the recorded form of a traced array, a plain one, or a nest of either."""
    if isinstance(value, Traced):
        return value.node
    if isinstance(value, np.ndarray) and value.dtype == object:
        return node_of(value.tolist())
    if isinstance(value, list | tuple) and not _known(value):
        return _quietly(FUNCTIONS["stack"], value).node
    return trace.constant(value)


def call(function: Any, args: Any, options: Any) -> Array:
    """Apply a function of NumPy or SciPy to arguments that may be traced."""
    return _call(_name(function), function, args, options)


def supports(function: Any) -> bool:
    """Tell whether a function of NumPy or SciPy has a stand-in."""
    return _name(function) in FUNCTIONS


@functools.lru_cache(1024)
def _name(function: Any) -> str:
    """Return the name that a function's stand-in would have."""
    name = function.__name__
    for library, prefix in LIBRARIES.items():
        if vars(sys.modules.get(library, sys)).get(name) is function:
            return prefix + name
    return f"{name} of another library"


def _direct() -> bool:
    current = RECORDER.get()
    return current is not None and current.direct


def _quietly(stand_in: Callable[..., Array], *args: Any, **options: Any) -> Array:
    """Run the toolkit's own code, which needs none of the checks that a user's does."""
    current = trace.recorder()
    before, current.direct = current.direct, False
    try:
        return stand_in(*args, **options)
    finally:
        current.direct = before


def _known(values: Tree) -> bool:
    """Tell whether a nest holds nothing that is traced."""
    if type(values) in (tuple, list):
        return all(map(_known, values))
    if isinstance(values, Traced):
        return values.value is not None
    return not (type(values) is np.ndarray and values.dtype == object)


def _values(values: Tree) -> Tree:
    """Return a nest with the numbers of each array whose numbers are known."""
    return tree.apply(lambda x: x.value if isinstance(x, Traced) and _known(x) else x, values)


def _is_mask(key: Any) -> bool:
    return type(key) is Traced and key.dtype == bool and key.ndim > 0 and key.value is None


def _call(name: str, original: Any, args: Any, options: Any) -> Array:
    direct = _direct()
    if direct and _known((args, [*options.values()])):
        plain, named = _values((args, options))
        return _linked(name, original, args, options, original(*plain, **named))
    if name not in FUNCTIONS:
        raise TraceError(f"the function {original.__name__} cannot be compiled")
    if not direct:
        return FUNCTIONS[name](*args, **options)
    if (path := PATH.get()) is not None:
        path.locate()
    for arg in args:
        if type(arg) is Selection and isinstance(original, np.ufunc):
            return arg.__array_ufunc__(original, "__call__", *args, **options)
    if (out := options.pop("out", None)) is not None:
        out = out[0] if isinstance(out, tuple) else out
        if not isinstance(out, Traced):
            raise TraceError("it writes into an array that is not traced")
        return out._updated(_call(name, original, args, options))
    found = _quietly(_as_numpy, name, original, _values(args), _values(options))
    return _linked(name, original, args, options, found)


def _as_numpy(name: str, original: Any, args: Any, options: Any) -> Array:
    """Run a stand-in for a user's code, unless NumPy would give another shape or type."""
    try:
        blank = functools.partial(_blank, name.startswith(("linalg_", "scipy_")))
        blanks, named = tree.apply(blank, (args, options))
        expected = original(*blanks, **named)
        if isinstance(original, np.ufunc):
            kept, real = (int, float), tree.leaves(expected)[0].dtype == float
            args = [x if type(x) in kept else Traced(node_of(x)) for x in args]
            args = [x.astype(float) if real and type(x) not in kept else x for x in args]
        found = FUNCTIONS[name](*args, **options)
    except TraceError:
        raise
    except Exception as error:
        raise TraceError(f"{original.__name__} cannot be compiled here: {error}") from error

    def checked(wanted: Any, array: Any) -> Any:
        if not isinstance(array, Traced):
            return array
        forms = (np.ndarray, array.dtype.type)
        if type(wanted) not in forms or (array.shape, array.dtype) != (wanted.shape, wanted.dtype):
            raise TraceError(f"{original.__name__} cannot be compiled to give this type or shape")
        array = Traced(array.node)
        array.boxed = type(wanted) is np.ndarray
        return array

    return tree.apply(checked, expected, found)


def _blank(invertible: bool, value: Any) -> Any:
    """Return numbers that NumPy will take in place of a traced array: as weights, or an index."""
    if type(value) is np.ndarray and value.dtype == object:
        value = Traced(node_of(value))
    if not isinstance(value, Traced):
        return value
    blank = (np.ones if value.dtype == float else np.zeros)(value.shape, value.dtype)
    if invertible and value.ndim > 1:
        blank[...] = np.eye(value.shape[-2], value.shape[-1])
    return blank if value.boxed else blank[()]


def _linked(name: str, original: Any, args: Any, options: Any, result: Tree) -> Tree:
    """Return a call's result, with each array tied to the argument whose memory it shares."""
    source, rest = (args[0], args[1:]) if args else (None, ())
    if name == "einsum" and len(args) == 2 and isinstance(args[1], Traced):  # it may be a view
        if isinstance(result := writable(result), Traced) and result.boxed:
            args[1].share(result, None)
        return result
    if not (isinstance(source, Traced) and (source.ndim or source.boxed)):
        return tree.apply(writable, result)
    if result is source.value:
        return source
    result = tree.apply(writable, result)
    views = [x for x in tree.leaves(result) if isinstance(x, Traced) and x.boxed]
    if name not in _VIEWS:
        for view in views if source.value is not None else ():
            if np.may_share_memory(view.value, source.value):
                source.share(view, None)
        return result
    if views and source.family is None:
        source.cells = np.arange(source.size).reshape(source.shape)
    owner = source.family[0] if source.family else source
    unsure = name in ("reshape", "ravel") and not owner.ordered and owner.ndim > 1
    if source.cells is None or unsure or not _known(rest):
        for view in views:
            source.share(view, None)
    elif views:
        places = tree.leaves(original(source.cells, *_values(rest), **_values(options)))
        for view, cells in zip(views, places, strict=True):
            if np.may_share_memory(cells, source.cells):
                source.share(view, cells)
    return result
