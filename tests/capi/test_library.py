"""Builds the C library with its command, and runs a C program against it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from mx_data import KNOWN_CRCS
from peers import GOLDEN

from blockscale.formats import Q4_0_ROCMFP4, Q4_0_ROCMFP4_FAST
from blockscale.simd.isa import host_isas

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def build(folder, **environment):
    command = [sys.executable, "-m", "blockscale", "build-c-library", "-o", folder]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c library")
    done = build(folder, CC="cc -Wall -Wextra -Werror")
    assert done.returncode == 0, done.stderr
    assert len(list(folder.iterdir())) == 2
    options = ["-std=c99", "-Wall", "-Werror", "-I", folder, "-L", folder, f"-Wl,-rpath,{folder}"]
    source = Path(__file__).with_name("user.c")
    subprocess.run(["cc", *options, source, "-lblockscale", "-lm", "-o", folder / "user"], check=True)
    return folder / "user"


def test_mxfp8_checksums(program, isa):
    name, *crcs = subprocess.check_output([program, "mxfp8"], text=True).split()
    expected = [
        known[i]
        for fp8 in KNOWN_CRCS.values()
        for scales in (1, 2)
        for known in fp8.values()
        for i in (0, scales)
    ]
    assert (name, crcs) == (isa.name, expected * 3)


@pytest.mark.parametrize("fmt", [Q4_0_ROCMFP4, Q4_0_ROCMFP4_FAST], ids=lambda fmt: fmt.name)
@pytest.mark.parametrize("inputs", [["x"], ["x", "importance"], ["edge"]], ids="+".join)
def test_rocmfp4_golden_bytes(program, fmt, inputs, isa):
    golden = np.load(GOLDEN / "blocks.npz")
    shape, blocks = golden[inputs[0]].shape, golden[".".join([fmt.name, *inputs])]
    command = [program, "rocmfp4", *map(str, (fmt.ggml_id, *shape, len(inputs) - 1))]
    output = subprocess.check_output(command, input=b"".join(golden[name].tobytes() for name in inputs))
    assert output[: blocks.size] == blocks.tobytes()
    values = np.frombuffer(output[blocks.size :], np.float32).reshape(shape)
    np.testing.assert_array_equal(values, fmt.decode(blocks.reshape(shape[0], -1)))


def test_bad_calls_return_a_status_and_write_nothing(program):
    subprocess.run([program, "refusals"], check=True)


def test_the_callers_float_mode_changes_no_byte(program, isa):
    subprocess.run([program, "float-mode"], check=True)


def test_picks_the_fastest_path_and_refuses_an_unknown_one(program):
    assert subprocess.check_output([program, "mxfp8"], env={}, text=True).split()[0] == next(
        iter(host_isas())
    )
    done = subprocess.run([program, "mxfp8"], env={"BLOCKSCALE_ISA": "mmx"}, capture_output=True, text=True)
    assert done.returncode == 1 and "BLOCKSCALE_ISA" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF symbols")
def test_exports_the_header_alone_and_needs_no_python(program):
    symbols = subprocess.check_output(["nm", "-D", program.with_name("libblockscale.so")], text=True)
    exported = [line.split()[-1] for line in symbols.splitlines() if " T " in line]
    header = program.with_name("blockscale.h").read_text()
    assert exported and all(f"{name}(" in header for name in exported)
    assert "Py" not in symbols and "numba" not in symbols


def test_refuses_to_overwrite_or_to_start_without_a_compiler(tmp_path):
    done = build(tmp_path / "new", CC="no-such-compiler")
    assert done.returncode == 1 and "no C compiler" in done.stderr and not (tmp_path / "new").exists()
    (tmp_path / "blockscale.h").write_text("mine")
    done = build(tmp_path)
    assert done.returncode == 1 and "--force" in done.stderr
    assert (tmp_path / "blockscale.h").read_text() == "mine"
