"""LLVM's part: from assembly text to object code, on several cores, and from that to a function."""

import collections
import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from factorgraph.engine import sharing
from factorgraph.engine.native import symbols
from factorgraph.errors import ScheduleError

if TYPE_CHECKING:
    from factorgraph.engine.native.ir import Builder, Subroutine

#: For each value of ``$FACTORGRAPH_ISA``, the feature of x86 processors that kernels go without.
#: LLVM then drops all that builds on it. No value asks for more than the processor has.
WITHHELD = {"native": None, "avx512": None, "avx2": "avx512f", "sse4": "avx"}
#: Subroutines are compiled in modules of about this much text, which the cores share out.
MODULE_CHARACTERS = 150_000
#: A kernel with more of them than this counts as long.
MANY_SUBROUTINES = 200
#: The latest modules of them, as names and object code. The kernels of one job have much in common.
_RECENT: collections.deque[tuple[set[str], bytes]] = collections.deque(maxlen=64)
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
_LLVM = threading.RLock()  # for its options and its global context


@functools.cache
def host() -> tuple[str, str]:
    """Start LLVM, and return this processor's name and those of its features that may be used."""
    isa = os.environ.get("FACTORGRAPH_ISA", "").strip().lower() or "native"
    if isa not in WITHHELD:
        raise ScheduleError(f"FACTORGRAPH_ISA must be one of {', '.join(WITHHELD)}, not {isa!r}.")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    symbols.bind()
    features = llvm.get_host_cpu_features()
    limit = f",-{WITHHELD[isa]}" if features.pop(WITHHELD[isa], False) else ""
    return llvm.get_host_cpu_name(), features.flatten() + limit


def platform() -> tuple[str, ...]:
    """Return all that decides what object code comes of a text."""
    return llvmlite.__version__, llvm.get_process_triple(), *host()


def width() -> int:
    """Return how many floats the vectors of a kernel hold."""
    features = host()[1].split(",")
    return 2 if "+avx" not in features else 8 if "+avx512f" in features else 4


def objects(builder: "Builder") -> list[bytes]:
    """Return the object code of a kernel and of its subroutines."""
    with _LLVM:
        wanted, reused, defined = builder.subroutines, [], set[str]()
        for names, code in reversed(_RECENT):
            if 4 * len(names & wanted.keys()) >= len(names) and defined.isdisjoint(names):
                reused.append(code)
                defined |= names
        groups = [*_groups({name: x for name, x in wanted.items() if name not in defined})]
        modules = [(builder.module(group), wanted[group[0]].section) for group in groups]
        _skip_passes(True, long=len(wanted) > MANY_SUBROUTINES)
        try:
            main, *made = _side_by_side([(builder.main_module(), True), *modules])
        finally:
            _skip_passes(False)
        _RECENT.extend(zip(map(set, groups), made, strict=True))
        return [main, *reused, *made]


def linked(codes: Sequence[bytes]) -> Callable[..., None]:
    """Load object code, and return its function ``kernel``, which keeps it in memory."""
    with _LLVM:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target())
        for code in codes:
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        function: Any = _SIGNATURE(engine.get_function_address("kernel"))
        function.engine = engine
        return function


def _skip_passes(skip: bool, long: bool = False) -> None:
    """Turn off or on the passes that take half of LLVM's time, and gain nothing here.

    Addresses come out hoisted already, and processors reorder instructions themselves. A `long`
    kernel, whose time goes on loops in subroutines, does without any scheduling.
    """
    for name in ("lsr", "post-ra"):
        llvm.set_option("", f"--disable-{name}={str(skip).lower()}")
    llvm.set_option("", f"--enable-misched={str(not long).lower()}")


def _target() -> Any:
    cpu, features = host()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu, features, opt=2, codemodel="jitdefault", jit=True)


def _groups(routines: "dict[str, Subroutine]") -> Iterator[list[str]]:
    """Yield the names for each module. A section has one to itself."""
    group, size = [], 0
    for name, routine in routines.items():
        if routine.section:
            yield [name]
            continue
        group.append(name)
        if (size := size + len(routine.body)) > MODULE_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _side_by_side(texts: Sequence[tuple[str, bool]]) -> list[bytes]:
    """Compile modules, the longest first. No thread outlives the call."""
    pending = collections.deque(sorted(enumerate(texts), key=lambda pair: -len(pair[1][0])))
    codes: dict[int, bytes] = {}

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                i, text = pending.popleft()
                codes[i] = _object(*text)

    others = [threading.Thread(target=work) for _ in texts[1 : sharing.threads()]]
    try:
        for thread in others:
            thread.start()
        work()
    finally:
        pending.clear()
        for thread in others:
            if thread.ident is not None:
                thread.join()
    return [codes.get(i) or _object(*text) for i, text in enumerate(texts)]


def _object(text: str, tidy: bool) -> bytes:
    target = _target()
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(target.target_data)
        module.verify()
        # The loops come out vectorised and unrolled already, so a few clean-up passes suffice.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        if tidy:
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(target, llvm.PipelineTuningOptions()))
        return _emitted(target, module)


def _emitted(target: Any, module: Any) -> bytes:
    """Do as ``target.emit_object``, but without llvmlite's lock.

    LLVM needs none for a module that has a context and a target of its own.
    """
    with ffi.OutputString() as error:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(target, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        start = ffi.lib.LLVMPY_GetBufferStart(buffer)
        return ctypes.string_at(start, ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
