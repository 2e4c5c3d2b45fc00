"""Counts the scalar instructions that one call of a kernel executes, by single-stepping it (x86-64 Linux)."""

import ctypes
import os
import re
import signal
import subprocess
import tempfile

from blockscale.simd.loader import Kernel

_TRACE_ME, _PEEK_USER, _SINGLE_STEP = 0, 3, 9
_INSTRUCTION_POINTER = 16 * 8

_ptrace = ctypes.CDLL(None).ptrace
_ptrace.argtypes, _ptrace.restype = [ctypes.c_long] * 4, ctypes.c_long


def is_scalar_by_offset(kernel: Kernel) -> dict[int, bool]:
    """For the kernel's own function. Scalar means that it names no vector or mask register."""
    with tempfile.NamedTemporaryFile() as image:
        image.write(kernel.code.image)
        image.flush()
        command = ["objdump", "--disassemble=kernel", "--no-show-raw-insn", image.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.findall(r"^\s*([0-9a-f]+):\t(.+)$", listing, re.MULTILINE)
    return {int(at, 16) - int(found[0][0], 16): not re.search(r"%([xyz]mm|k)\d", text) for at, text in found}


def scalar_instructions(kernel: Kernel, arguments: tuple[int, ...]) -> int:
    is_scalar = is_scalar_by_offset(kernel)
    child = os.fork()
    if child == 0:
        _ptrace(_TRACE_ME, 0, 0, 0)
        os.kill(os.getpid(), signal.SIGSTOP)
        kernel.function(*arguments)
        os._exit(0)
    count = 0
    while os.WIFSTOPPED(os.waitpid(child, 0)[1]):
        count += is_scalar.get(_ptrace(_PEEK_USER, child, _INSTRUCTION_POINTER, 0) - kernel.address, False)
        _ptrace(_SINGLE_STEP, child, 0, 0)
    return count
