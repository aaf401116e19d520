"""Kernels on small stacks, with only the C functions that were bound, and for one target."""

import platform
import subprocess
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest

import factorgraph as fg
from factorgraph.engine.native import codegen, kernel, symbols
from factorgraph.engine.native.lowering import Lowering
from factorgraph.engine.program import Edge, Program, Send
from factorgraph.engine.recording import Recording
from factorgraph.engine.tracing.functions import elementwise
from factorgraph.engine.tree import Spec

MANY_ARRAYS = """
import threading
import numpy as np
from factorgraph.engine.program import Edge, Program, Scan, Send
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Spec

def rule(x):
    for _ in range(300):
        x = x[::-1] + 1
    return x

x = Edge("x", Spec((256,)), fill=0.0)
runner = Runner(Program([Scan("time", [Send("grow", rule, [x], x)], rare=True)]))
call = runner.kernel().prepare(workspace := runner.workspace({"time": 2}))
threading.stack_size(256 * 1024)
(thread := threading.Thread(target=call.run)).start()
thread.join()
assert (workspace[x] == 600).all()
"""


def test_a_kernel_with_600_kib_of_small_arrays_runs_on_a_small_stack():
    assert subprocess.run([sys.executable, "-c", MANY_ARRAYS]).returncode == 0


def test_every_function_that_a_kernel_calls_is_bound_by_address():
    ufuncs = [getattr(np, name) for name in elementwise.REAL if hasattr(np, name)]
    x = Edge("x", Spec())
    send = Send("all", lambda x: sum(f(*[x] * f.nin) for f in ufuncs), [x], x)
    declared = Lowering(Recording(Program([send])), 2).builder.declared
    called = {name for name in declared if "llvm." not in name}
    assert "atan2" in called
    assert called <= {name for name, address in symbols.addresses().items() if address}


def test_kernels_for_another_system_on_the_same_processor_have_other_keys(monkeypatch):
    own = kernel._compiler.__wrapped__()
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "x86_64-pc-windows-msvc")
    assert kernel._compiler.__wrapped__() != own


@pytest.fixture
def isa(monkeypatch):
    def choose(name):
        monkeypatch.setenv("FACTORGRAPH_ISA", name)
        codegen.host.cache_clear()

    yield choose
    codegen.host.cache_clear()


def assembly():
    """Return what LLVM makes of a sum of long vectors, which it cuts to the widest registers."""
    text = """define void @twice(ptr %p) {
        %x = load <32 x double>, ptr %p
        %y = fadd <32 x double> %x, %x
        store <32 x double> %y, ptr %p
        ret void }"""
    target = codegen._target()
    return target.emit_assembly(llvm.parse_assembly(text))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the limits are those of x86")
@pytest.mark.parametrize(("name", "most", "banned"), [("AVX2", 4, "zmm"), ("sse4", 2, "vadd")])
def test_a_limit_on_the_instruction_set_keeps_wider_registers_out(isa, name, most, banned):
    isa("native")
    widest, key = codegen.width(), kernel._compiler.__wrapped__()
    isa(name)
    assert codegen.width() == min(widest, most)
    assert "addpd" in assembly()
    assert banned not in assembly()
    assert (kernel._compiler.__wrapped__() != key) == (widest > most)


def test_an_unknown_instruction_set_is_refused_with_the_known_ones(isa):
    isa("avx3")
    with pytest.raises(fg.ScheduleError, match="avx2, sse4, not 'avx3'"):
        codegen.width()
