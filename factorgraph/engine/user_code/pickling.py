"""Pickling a user's code by value, with all that it reads, within one process.

Two pickles are equal if nothing that the code reads has changed between them, and loading one gives
a private copy of the code as it stood. Libraries, and whatever cannot be copied, are kept by
reference.
"""

import abc
import builtins
import collections
import dis
import functools
import hashlib
import io
import itertools
import operator
import pickle
import sys
import types
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine.packages import (
    TOOLKIT,
    is_installed,
    is_library,
    is_toolkits,
    module_of,
    package_of,
)
from factorgraph.engine.user_code.watching import ChangeDetector

#: Code that mentions one of these may read any attribute.
_INDIRECT = {"getattr", "vars", "globals", "eval", "__dict__", "asdict", "astuple", "attrgetter"}
_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"}
_CONCURRENT = {
    "threading",
    "queue",
    "_queue",
    "concurrent",
    "multiprocessing",
    "asyncio",
    "subprocess",
    "socket",
}
_LOGS = (list, set, collections.deque)
_FLAT = (int, float, np.generic, np.ndarray, types.FunctionType, types.MethodType, property)
#: How far into lists, tuples and dicts the values of a copy are changed.
_DEEPEST, _LONGEST = 4, 1000


class Pickled(NamedTuple):
    """The bytes of a pickle, and the objects that it refers to."""

    content: bytes
    kept: list[Any]
    watch: ChangeDetector

    def same(self, other: "Pickled") -> bool:
        """Tell whether another pickle holds the same."""
        return self.content == other.content and all(map(operator.is_, self.kept, other.kept))

    def signature(self) -> Hashable:
        """Return what is equal for equal code, while the objects that both refer to are alive.

        Functions that one definition made are equal if they read the same.
        """
        names = [
            (id(x.__globals__), x.__name__, id(x) if vars(x) else None)
            if type(x) is types.FunctionType and following is x.__code__
            else id(x)
            for x, following in itertools.zip_longest(self.kept, self.kept[1:])
        ]
        # Code may write into a list or the like, and its owner then expects to see that.
        changeable = [id(x) for x in self.watch.changeable() if type(x) is not np.ndarray]
        return hashlib.sha256(self.content).digest(), *names, *changeable

    def load(self, change: Callable[[Any], Any] | None = None) -> Any:
        """Return a new copy, whose code finds ``change(value)`` for each value that it reads.

        The built-in names of the user's functions are then ``change(builtins)``.
        """
        kept = self.kept if change is None else [_changing(each, change) for each in self.kept]

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                ours = (module, name) == (__name__, _kept.__name__)
                return kept.__getitem__ if ours else super().find_class(module, name)

        return Unpickler(io.BytesIO(self.content)).load()


class Reach:
    """Pickles some `roots`. Of the user's objects it takes only the attributes that code names.

    `names` are those that callers of the roots read; the rest are found from the code.
    """

    def __init__(self, roots: Sequence[Any], names: Collection[str] = ()) -> None:
        self.roots = list(roots)
        self.read, self.logged = set(names), set[str]()
        #: Whether only numbers, arrays and code are copied, since something else would not pickle.
        self.shallow = False
        #: Whether the code may talk to another thread or process, which a copy could not.
        self.concurrent = False
        #: An installed package is a library, unless it supplies one of the roots.
        callers = [*roots, *(getattr(root, name, None) for root in roots for name in names)]
        self.packages = {package_of(each) for each in callers} - {"numpy", "scipy"}

    def pickled(self, parts: list[Any] | None = None) -> Pickled:
        """Return the roots as they stand, or else some parts of them."""
        while True:
            known, file = len(self.read) + len(self.logged), io.BytesIO()
            pickler = _Pickler(file, self)
            try:
                pickler.dump(self.roots if parts is None else parts)
            except (RecursionError, pickle.PicklingError):
                if self.shallow:
                    raise
                self.shallow = True
                continue
            if known == len(self.read) + len(self.logged):
                return Pickled(file.getvalue(), pickler.kept, pickler.watch)


@functools.lru_cache(4096)
def _mentions(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the names that code reads, and those that it only appends to.

    A name that it only counts in, as by ``calls += 1`` or ``calls[0] += 1``, is in neither.
    """
    read, logged = {each for each in code.co_consts if isinstance(each, str)}, set()
    read.add("__class__")  # which `super` reads without a word
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for step, first, second in zip(steps, steps[1:], [*steps[2:], steps[-1]], strict=False):
        if step.opname not in _LOADS:
            continue
        constant = first.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        if first.opname in _LOADS and first.argval in ("append", "add"):
            logged.add(step.argval)
        elif not (constant and (second.argrepr == "+=" or (second.opname, second.arg) == _ITEM)):
            read.add(step.argval)
    for inner in (_mentions(each) for each in code.co_consts if isinstance(each, types.CodeType)):
        read, logged = read | inner[0], logged | inner[1]
    return frozenset(read), frozenset(logged)


#: The instruction with which an update of an item begins.
_ITEM = ("COPY", 2)


class _Reference:
    """Has the pickler keep an object that it would otherwise copy."""

    def __init__(self, target: Any) -> None:
        self.target = target


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, reach: Reach) -> None:
        super().__init__(file, 5)
        self.reach, self.kept = reach, list[Any]()
        self._roots, self.watch = set(map(id, reach.roots)), ChangeDetector()
        self.watch.values += reach.roots

    def reducer_override(self, value: Any) -> Any:
        of = type(value)
        if value is _kept or of is np.ndarray:
            return NotImplemented
        if of is _Reference:
            self.kept.append(value.target)
            return _kept, (len(self.kept) - 1,)
        if of is types.FunctionType:
            return self._function(value)
        if of is types.CellType:
            return _cell, (), [*map(self._held, _contents(value))], None, None, _fill
        if of is types.MethodType:
            return of, (value.__func__, value.__self__)
        if of in (staticmethod, classmethod):
            return of, (value.__func__,)
        if of is property:
            return of, (value.fget, value.fset, value.fdel)
        if isinstance(value, type | types.ModuleType):
            return self._namespace(value) if self._users(value) else self._keep(value)
        return self._object(value)

    def _held(self, value: Any) -> Any:
        if self.reach.shallow and not isinstance(value, _FLAT):
            return _Reference(value)
        self.watch.values.append(value)
        return value

    def _keep(self, value: Any) -> Any:
        self.watch.covered.add(id(value))
        return self.reducer_override(_Reference(value))

    def _users(self, code: Any) -> bool:
        package = module_of(code).partition(".")[0]
        if package == TOOLKIT or package in sys.stdlib_module_names:
            return False
        if package.startswith("_cython_"):  # the home of the types of Cython's functions
            return False
        return package in self.reach.packages or not is_installed(package)

    def _function(self, function: types.FunctionType) -> Any:
        code, users = function.__code__, self._users(function)
        home = sys.modules.get(function.__module__, sys)
        published = is_library(vars(home)) and vars(home).get(function.__name__) is function
        if not users and (published or not function.__closure__):
            return self._keep(function)
        read, logged = _mentions(code)
        cells = [
            cell if _matters(name, [*_contents(cell), None][0], read, logged) else _Reference(cell)
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        ]
        self.watch.attributes(function, "__code__", "__defaults__", "__kwdefaults__", "__dict__")
        self.watch.values += [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            self.watch.attributes(cell, "cell_contents", "__class__")
        scope, own = {}, {}
        if users:
            self.reach.read |= read
            self.reach.logged |= logged
            every = function.__globals__
            self.watch.items(every, read | logged)
            named = (name for name in sorted(read | logged) if name in every)
            scope = {
                name: self._held(every[name])
                for name in named
                if _matters(name, every[name], read, logged)
            }
            own = self._attributes(vars(function))
        state = (scope, own, function.__defaults__, function.__kwdefaults__)
        origin = (_Reference(function), _Reference(code), *cells)
        return _function, origin, state, None, None, _set_function

    def _namespace(self, original: Any) -> Any:
        if isinstance(original, types.ModuleType):
            self.watch.covered.add(id(original))
            state = self._attributes(vars(original))
            return _instance, (types.ModuleType, _Reference(original)), state, None, None, _set
        special = {
            name: each
            for name, each in vars(original).items()
            if name.startswith("__") and name != "__init__" and type(each) is types.FunctionType
        }
        self.watch.attributes(original, "__bases__", "__class__")
        self.watch.items(vars(original), [name for name in vars(original) if name[:2] == "__"])
        state = self._attributes(vars(original)) | special
        origin = (_Reference(original), original.__bases__)
        return _class, origin, (_Reference(original), state), None, None, _set_class

    def _object(self, value: Any) -> Any:
        of, module = type(value), module_of(value)
        # Variables, graphs and results are known by identity. A model's numbers may be changed.
        known = is_toolkits(of) and not module.startswith(f"{TOOLKIT}.models")
        self.reach.concurrent |= module.partition(".")[0] in _CONCURRENT
        shared = isinstance(value, np.memmap) or module.partition(".")[0] in _CONCURRENT
        if (known and id(value) not in self._roots) or shared:
            return self._keep(value)
        if (known or self._users(of)) and all(map(self._plain, of.__mro__)):
            self.watch.attributes(value, "__class__", "__dict__")
            state = self._attributes(vars(value))
            return _instance, (of, _Reference(value)), state, None, None, _set
        try:
            reduced = value.__reduce_ex__(5)
        except Exception:  # a file, a lock or the like, in whatever way it refuses
            return self._keep(value)
        return self._keep(value) if isinstance(reduced, str) else reduced

    def _plain(self, of: type) -> bool:
        """Tell whether only code that is being read gets at a class's part of an object."""
        if of in (object, abc.ABC):
            return True
        return (self._users(of) or is_toolkits(of)) and "__slots__" not in vars(of)

    def _attributes(self, every: Mapping[str, Any]) -> dict[str, Any]:
        read, logged = self.reach.read, self.reach.logged
        indirect = not _INDIRECT.isdisjoint(read)
        self.watch.items(every, every if indirect else every.keys() & (read | logged), keys=True)
        return {
            name: self._held(value)
            for name, value in every.items()
            if not name.startswith(("__", "_abc_"))
            and (indirect or _matters(name, value, read, logged))
        }


def _matters(name: str, value: Any, read: Collection[str], logged: Collection[str]) -> bool:
    return name in read or (name in logged and not isinstance(value, _LOGS))


def _contents(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # not yet assigned
        return []


def _kept(index: int) -> Any:
    """Stands, in a pickle, for looking up an object that was kept by reference."""


def _cell() -> types.CellType:
    return types.CellType()


def _fill(cell: types.CellType, contents: list[Any]) -> None:
    for each in contents:
        cell.cell_contents = each


def _function(
    original: Any, code: types.CodeType, *cells: types.CellType, built_in: Any = None
) -> types.FunctionType:
    scope = dict(original.__globals__)
    if built_in is not None and not is_library(scope):
        scope["__builtins__"] = built_in
    clone = types.FunctionType(code, scope, original.__name__, None, cells)
    clone.__qualname__ = original.__qualname__
    vars(clone).update(vars(original))
    return clone


def _set_function(clone: types.FunctionType, state: tuple[Any, ...]) -> None:
    scope, own, clone.__defaults__, clone.__kwdefaults__ = state
    clone.__globals__.update(scope)
    vars(clone).update(own)


def _instance(of: type, original: Any) -> Any:
    clone = of("") if of is types.ModuleType else object.__new__(of)
    vars(clone).update(vars(original))
    return clone


def _set(clone: Any, state: Mapping[str, Any]) -> None:
    vars(clone).update(state)


def _class(original: type, bases: tuple[type, ...]) -> type:
    if type(original) not in (type, abc.ABCMeta):
        return original  # such as an enumeration, whose members are known by identity
    made = (types.GetSetDescriptorType, types.MemberDescriptorType)
    body = {name: each for name, each in vars(original).items() if not isinstance(each, made)}
    clone = type(original)(
        original.__name__, bases, {**body, "__qualname__": original.__qualname__}
    )
    _set_class(clone, (original, body))  # undoes whatever `__init_subclass__` did a second time
    return clone


def _set_class(clone: type, state: tuple[type, Mapping[str, Any]]) -> None:
    original, attributes = state
    for name, value in attributes.items() if clone is not original else ():
        if not isinstance(value, types.MemberDescriptorType):
            # A copy shares the files and handles of its original, and must not close them.
            setattr(clone, name, _kept_open if name == "__del__" else value)


def _kept_open(_: Any) -> None:
    """Stands for `__del__` in the copy of a class."""


def _changing(step: Any, change: Callable[[Any], Any]) -> Any:
    """Return a step of loading as one that changes the values that it sets."""
    if step is _function:
        return functools.partial(_function, built_in=change(builtins))
    if any(step is setter for setter in (_fill, _set, _set_function, _set_class)):
        return lambda clone, state: step(clone, _changed(state, change, _DEEPEST))
    return step


def _changed(value: Any, change: Callable[[Any], Any], depth: int) -> Any:
    of = type(value)
    named = issubclass(of, tuple) and hasattr(of, "_make")
    if not named and of not in (tuple, list, dict):
        return change(value)
    if not depth or len(value) > _LONGEST:
        return value
    before = [*(value.values() if of is dict else value)]
    after = [_changed(item, change, depth - 1) for item in before]
    if all(map(operator.is_, before, after)):
        return value
    if named:
        return of._make(after)
    return dict(zip(value, after, strict=True)) if of is dict else of(after)
