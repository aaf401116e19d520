"""Refusing, before any allocation, what would not fit; and pausing the garbage collector."""

import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path

from factorgraph.errors import TooLargeError

#: The share of the process's memory that one run may ask for.
SHARE = 0.5
#: Requests below this many bytes are granted without asking the machine.
TRIVIAL = 2**27
#: Where Linux lists the process's control groups, and where it shows their limits.
MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def limit() -> int:
    """Return the most bytes that one run may allocate, given the machine, container and ulimit."""
    import psutil

    return int(SHARE * min([psutil.virtual_memory().total, *_group_limits(), *_process_limits()]))


def _group_limits() -> Iterator[int]:
    """Yield the limits of the process's control group and of those above it, in version 1 or 2."""
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text("utf-8", "surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            name, group = "memory.limit_in_bytes" if controllers else "memory.max", Path(path[1:])
            for folder in (group, *group.parents):  # a container may show only the last of them
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    yield int((GROUPS / controllers / folder / name).read_text())


def _process_limits() -> Iterator[int]:
    """Yield what is left under ``ulimit -v`` and ``ulimit -d``, where the system has them."""
    import psutil

    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (most := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield max(most - taken, 0)


def readable(nbytes: int) -> str:
    """Return a size for a message, such as ``3.2 GB``."""
    if nbytes >= 2**70:
        return f"2^{int(nbytes).bit_length() - 1} bytes"
    return f"{nbytes / 1e9:,.1f} GB"


def fits(nbytes: int) -> bool:
    """Tell whether one run may allocate this many bytes."""
    return nbytes < TRIVIAL or nbytes <= limit()


def require(nbytes: int, what: str, cure: str) -> None:
    """Raise `TooLargeError` unless `nbytes` fit."""
    if not fits(nbytes):
        raise TooLargeError(
            f"{what} would need {readable(nbytes)} of memory, "
            f"and the limit on this machine is {readable(limit())}. {cure}"
        )


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Pause the garbage collector, which would search a growing plan or kernel over and over."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()
