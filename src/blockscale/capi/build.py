"""Compiles the kernels for every instruction set of this architecture, and links them with blockscale.c."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from blockscale.errors import BlockscaleError
from blockscale.formats import FLOAT_FORMATS, Q4_0_ROCMFP4, Q4_0_ROCMFP4_FAST
from blockscale.formats.microscaling import MXFP8_E4M3, MXFP8_E5M2, e8m0_rule
from blockscale.kernels.codecs.decode import decoder
from blockscale.kernels.codecs.encode import encoder
from blockscale.kernels.mx import SMALL_TILE
from blockscale.kernels.mx.quantize import quantizer
from blockscale.kernels.mx.scales import scale_mover
from blockscale.kernels.mx.transpose import transposer
from blockscale.simd.compiler import Builder, optimized_module
from blockscale.simd.isa import AVX512, Isa, host_isas, isas_with, target_machine
from blockscale.simd.loader import ENTRY, RANGE_ENTRY

HEADER = "blockscale.h"
LIBRARY = "libblockscale.dylib" if sys.platform == "darwin" else "libblockscale.so"

_SOURCES = Path(__file__).parent
_MXFP8, _ROCMFP4 = (MXFP8_E4M3, MXFP8_E5M2), (Q4_0_ROCMFP4, Q4_0_ROCMFP4_FAST)
# A builder's name is also its C type and its field of `path`, which holds these variants in this order.
_VARIANTS: dict[Callable[..., Any], list[tuple[Any, ...]]] = {
    quantizer: list(product(FLOAT_FORMATS, _MXFP8)),
    transposer: list(product(FLOAT_FORMATS, _MXFP8)),
    scale_mover: [()],
    encoder: list(product(_ROCMFP4, (False, True), (False,))),
    decoder: list(product(_ROCMFP4)),
}


def build_library(
    folder: Path, *, force: bool = False, starting: Callable[[str], None] | None = None
) -> list[Path]:
    """Write the header and the library into `folder`. `starting` hears each instruction set's name."""
    outputs = [folder / HEADER, folder / LIBRARY]
    for output in outputs:
        if output.is_dir():
            raise BlockscaleError(f"{output} is a folder; choose another place for the library")
        if output.exists() and not force:
            raise BlockscaleError(f"{output} already exists; choose another folder, or add --force")
    compiler = _c_compiler()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".blockscale-", dir=folder) as name:
        scratch, isas = Path(name), _library_isas()
        for isa in isas:
            if starting:
                starting(isa.name)
            for builder, variants in _VARIANTS.items():
                for symbol, constants in zip(_symbols(builder, isa), variants, strict=True):
                    (scratch / f"{symbol}.o").write_bytes(
                        _object_file(partial(builder, *constants), isa, symbol)
                    )
        (scratch / "kernels.inc").write_text(_kernel_table(isas))
        shutil.copyfile(_SOURCES / HEADER, scratch / HEADER)
        _link(compiler, scratch)
        for output in outputs:
            (scratch / output.name).replace(output)
    return outputs


def _c_compiler() -> list[str]:
    try:
        command = shlex.split(os.environ.get("CC", "")) or ["cc"]
    except ValueError as error:
        raise BlockscaleError(f"CC is not a command ({error}); mend it or unset it") from None
    if not shutil.which(command[0]):
        raise BlockscaleError(f"found no C compiler called {command[0]!r}; install one, or name one in CC")
    return command


def _library_isas() -> list[Isa]:
    """Each with only the features that it requires, so that the library runs on other CPUs than this one."""
    portable = host_isas()["portable"]
    features = {"neon"} if portable.is_arm else set(AVX512) if portable.triple.startswith("x86_64") else set()
    return list(isas_with(portable.triple, features).values())


def _symbols(builder: Callable[..., Any], isa: Isa) -> list[str]:
    return [f"{isa.name}_{builder.__name__}_{index}" for index in range(len(_VARIANTS[builder]))]


def _object_file(build: Builder, isa: Isa, symbol: str) -> bytes:
    _, module = optimized_module(build, isa)
    for function in module.functions:
        if function.name == ENTRY:
            function.name, function.visibility = symbol, "hidden"
        elif function.name == RANGE_ENTRY:
            function.linkage = "internal"
    return target_machine(isa).emit_object(module)


def _kernel_table(isas: list[Isa]) -> str:
    rules = ", ".join(_braced(*e8m0_rule("rceil", fmt.element)) for fmt in _MXFP8)
    lines = [
        f"enum {{ TILE_ROWS = {SMALL_TILE.rows}, STRIP = {SMALL_TILE.columns} }};",
        f"static const scale_rule SCALE_RULES[] = {_braced(rules)};",
        f"static const int ROCMFP4_BLOCK_BYTES[] = {_braced(*(fmt.block_bytes for fmt in _ROCMFP4))};",
    ]
    paths = []
    for isa in isas:
        # NEON is always there. F16C came before AVX2, and older compilers cannot ask for it.
        tests = [f'__builtin_cpu_supports("{name}")' for name in isa.features if name not in ("neon", "f16c")]
        lines.append(f"static bool runs_{isa.name}(void) {{ return {' && '.join(tests) or 'true'}; }}")
        lines += [f"extern {builder.__name__} {', '.join(_symbols(builder, isa))};" for builder in _VARIANTS]
        fields = (f".{builder.__name__} = {_braced(*_symbols(builder, isa))}" for builder in _VARIANTS)
        paths.append(_braced(f'"{isa.name}"', f"runs_{isa.name}", *fields))
    return "\n".join([*lines, f"static const path PATHS[] = {_braced(*paths)};", ""])


def _braced(*items: object) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _link(compiler: list[str], scratch: Path) -> None:
    if sys.platform == "darwin":
        options = [f"-Wl,-install_name,@rpath/{LIBRARY}"]
    else:
        options = [f"-Wl,-soname,{LIBRARY},--no-undefined,-z,noexecstack"]
    inputs = [_SOURCES / "blockscale.c", *sorted(scratch.glob("*.o"))]
    flags = ["-O2", "-fPIC", "-shared", "-I", scratch]
    command = [*compiler, *flags, *inputs, *options, "-lm", "-o", scratch / LIBRARY]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise BlockscaleError(
            f"{compiler[0]} could not link the library; name another in CC. {done.stderr.strip()}"
        )
