"""Telling whether the toolkit's own code is still what it was, in memory and on disk.

A `digest` names the toolkit's functions and does not look behind them. So what is found by one
holds only until a module is patched or a source file is edited.
"""

import contextlib
import functools
import hashlib
import operator
import sys
import threading
import time
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from factorgraph.engine.packages import TOOLKIT, is_installed, package_of

#: For each module: its file, a digest of that, and a digest of what its names stand for.
Manifest = dict[str, tuple[str, bytes, bytes]]

_CONSTANTS = (type(None), bool, int, float, str)
_WRAPPERS = {property: "fget", classmethod: "__func__", functools.cached_property: "func"}
_LOCK = threading.Lock()


class _Module:
    """The names of a module and of its classes, as they were when it was last looked at."""

    def __init__(self, module: types.ModuleType) -> None:
        own = [x for x in vars(module).copy().values() if isinstance(x, type)]
        self.module, self.patched = module, False
        self.live: list[Any] = [
            vars(module),
            *(vars(x) for x in own if x.__module__ == module.__name__),
        ]
        self.held = [names.copy() for names in self.live]
        lines = [self._line(name, x) for names in self.held for name, x in names.items()]
        self.digest = hashlib.sha256("".join(lines).encode(errors="replace")).digest()

    def unchanged(self) -> bool:
        try:
            return self.live == self.held
        except Exception:  # something that does not compare, such as an array, has been replaced
            return False

    def extends(self, old: "_Module") -> bool:
        """Tell whether only names that mean nothing have been added since an earlier look."""
        pairs = zip(old.held, self.held, strict=False)
        kept = all(new.get(name) is x for held, new in pairs for name, x in held.items())
        return kept and self.digest == old.digest

    def _line(self, name: str, value: Any) -> str:
        if type(value) is types.FunctionType:  # as most are
            self.patched |= _is_users(str(value.__globals__.get("__name__")))
            return f"{name} {value.__module__} {value.__qualname__}\n"
        if isinstance(value, types.ModuleType) or (name[:2] == "__" and not callable(value)):
            return ""  # Python adds some of these as it goes
        if isinstance(value, _CONSTANTS):
            return f"{name} {value!r}\n"
        if isinstance(value, np.ndarray | np.generic):
            return f"{name} {value.tolist()}\n"
        if isinstance(value, tuple) and all(isinstance(x, _CONSTANTS) for x in value):
            return f"{name} {value!r}\n"
        if inner := _WRAPPERS.get(type(value)):
            value = getattr(value, inner)
        self.patched |= _is_users(package_of(value))
        return f"{name} {getattr(value, '__qualname__', '')}\n"


class _Toolkit:
    def __init__(self) -> None:
        self.modules: dict[str, _Module] = {}
        self.changes = self.imported = 0
        self.started = time.time()
        #: Live views of what all their names stand for, and that in one list as it last was.
        self._views: list[Any] = []
        self._held: list[Any] = []

    def look(self) -> None:
        with contextlib.suppress(Exception):  # as in `_Module.unchanged`
            if self.imported == len(sys.modules) and self._values() == self._held:
                return
        for name, old in self.modules.items():
            if not old.unchanged():
                new = self.modules[name] = _Module(old.module)
                self.changes += not new.extends(old)
        if self.imported != len(sys.modules):
            self.imported = len(sys.modules)
            for name, module in sys.modules.copy().items():
                # A face only hands on the names of other modules, as they are asked for.
                ours = name.startswith(TOOLKIT + ".") and name not in self.modules
                if ours and "__getattr__" not in vars(module):
                    self.modules[name] = _Module(module)
        self._views = [names.values() for each in self.modules.values() for names in each.live]
        self._held = [x for each in self.modules.values() for y in each.held for x in y.values()]

    def _values(self) -> list[Any]:
        return functools.reduce(operator.iadd, self._views, [])


_TOOLKIT = _Toolkit()
_SOURCES: dict[str, bytes] = {}


def current() -> int | None:
    """Return a number that rises with any change in memory; None if users' code has been put in."""
    with _LOCK:
        _TOOLKIT.look()
        patched = any(each.patched for each in _TOOLKIT.modules.values())
        return None if patched else _TOOLKIT.changes


def manifest() -> Manifest | None:
    """Describe the modules that are loaded; None if some file is no longer what was loaded."""
    with _LOCK:
        _TOOLKIT.look()
        found = {
            name: (each.module.__file__ or "", each) for name, each in _TOOLKIT.modules.items()
        }
    with contextlib.suppress(OSError):
        return {name: (path, _source(path), each.digest) for name, (path, each) in found.items()}
    return None


def matches(other: Mapping[str, tuple[str, bytes, bytes]]) -> bool:
    """Tell whether another process's `manifest` describes this one's code as of `current`."""
    with contextlib.suppress(OSError):
        for name, (path, source, names) in other.items():
            own = _TOOLKIT.modules.get(name)
            if source != _source(path) or (
                own and (own.module.__file__, own.digest) != (path, names)
            ):
                return False
        return True
    return False


@functools.cache
def _is_users(module: str) -> bool:
    package = module.partition(".")[0]
    if package == TOOLKIT or package.startswith(("namedtuple_", "_cython_")):
        return False
    return package == "unittest" or not (
        package in sys.stdlib_module_names or is_installed(package)
    )


def _source(path: str) -> bytes:
    status = Path(path).stat()
    if max(status.st_mtime, status.st_ctime) > _TOOLKIT.started:
        raise OSError(f"{path} may have changed since it was imported")
    if path not in _SOURCES:
        _SOURCES[path] = hashlib.sha256(Path(path).read_bytes()).digest()
    return _SOURCES[path]
