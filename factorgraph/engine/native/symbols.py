"""The functions of the C library that kernels call, bound by address.

LLVM would otherwise look for them among the process's global symbols, and crash where the platform
keeps them elsewhere.
"""

import ctypes
import sys

import llvmlite.binding as llvm
import numpy._core._multiarray_umath as umath

#: For each ufunc that is a call: its name in C.
LIBM = {
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "hypot", "cbrt")},
    **{name: name for name in ("expm1", "log2", "log10", "erf", "erfc")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "tanh")},
    **{"float_power": "pow", "gammaln": "lgamma"},
}
#: What LLVM calls in place of an instruction that the processor lacks.
IMPLIED = ("fmod", "floor", "ceil", "rint", "fma", "memcpy", "memmove", "memset")


def addresses() -> dict[str, int]:
    """Return where each function that a kernel may call lies in this process."""
    windows = sys.platform == "win32"
    # A lookup in NumPy's extension goes on to the libraries that it is linked with.
    library = ctypes.CDLL("ucrtbase" if windows else umath.__file__)
    functions = {name: library[name] for name in (*LIBM.values(), *IMPLIED)}
    if windows:  # a frame of more than a page is probed first
        functions["__chkstk"] = ctypes.CDLL("ntdll")["__chkstk"]
    return {name: ctypes.cast(f, ctypes.c_void_p).value or 0 for name, f in functions.items()}


def bind() -> None:
    """Tell LLVM the `addresses`."""
    for name, address in addresses().items():
        llvm.add_symbol(name, address)
