"""Telling whose code a function or class is: the toolkit's, a library's or the user's."""

import functools
import sys
import types
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

TOOLKIT = "factorgraph"


def is_toolkits(code: Any) -> bool:
    """Tell whether a function or a class is the toolkit's own."""
    return package_of(code) == TOOLKIT


def is_library(scope: Mapping[str, Any]) -> bool:
    """Tell whether some globals are those of the toolkit, NumPy, SciPy or Python itself."""
    package = str(scope.get("__name__")).partition(".")[0]
    return package in (TOOLKIT, "numpy", "scipy") or package in sys.stdlib_module_names


@functools.cache
def is_installed(package: str) -> bool:
    """Tell whether an imported package lies among the installed ones."""
    folders = PurePath(getattr(sys.modules.get(package), "__file__", None) or "").parts
    return "site-packages" in folders or "dist-packages" in folders


def package_of(code: Any) -> str:
    """Return the top-level package that defines something, seen through partials and methods."""
    while isinstance(code, functools.partial | types.MethodType | staticmethod):
        code = code.func if isinstance(code, functools.partial) else code.__func__
    return module_of(code).partition(".")[0]


def module_of(code: Any) -> str:
    """Return the name of the module that defines a function, a class or an object's class."""
    if isinstance(code, types.FunctionType):  # its `__module__` may be that of what it wraps
        return str(code.__globals__.get("__name__"))
    if isinstance(code, types.ModuleType):
        return code.__name__
    return str((code if isinstance(code, type) else type(code)).__module__)
