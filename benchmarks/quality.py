"""Mean KL divergence of presets from the 16-bit model, as stock llama.cpp measures it.

    python benchmarks/quality.py MODEL eval.txt -t Q4_0_ROCMFP4 -t MXFP4 --calibration-text other.txt

A file with ROCm types is exported first, which changes no weight. Its size is that before the export.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import blockscale
from blockscale.formats import ROCM_FORMATS
from blockscale.pipeline.export import export_model

CONTEXT = 512
CALIBRATION_CHUNKS = 32


def run_llama(tool: str, *args: object) -> str:
    prefix = os.environ.get("LLAMA_CPP_PREFIX")
    program = shutil.which(tool, path=prefix and Path(prefix, "bin"))
    if program is None:
        sys.exit(f"{tool} is not installed; put it on the PATH, or set LLAMA_CPP_PREFIX")
    command = [program, "-c", str(CONTEXT), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    if done.returncode:
        sys.exit(f"{tool} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def figure(report: str, label: str) -> str:
    match = re.search(rf"{re.escape(label)}\s+KLD:\s+(.+)", report)
    if match is None:
        sys.exit(f"llama-perplexity gave no {label} KLD; is the text long enough?\n{report[-2000:]}")
    return " ".join(match[1].split())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a hub id, a checkpoint folder or a GGUF")
    parser.add_argument("text", type=Path, help="the text to evaluate on")
    parser.add_argument("-t", "--type", dest="presets", metavar="PRESET", action="append", required=True)
    parser.add_argument("--pure", action="store_true", help="the base type throughout, the embedding in Q8_0")
    parser.add_argument("--chunks", type=int, default=12, help=f"of {CONTEXT} tokens each (default: 12)")
    weighting = parser.add_mutually_exclusive_group()
    weighting.add_argument("--imatrix", type=Path)
    weighting.add_argument("--calibration-text", type=Path, help="collect an imatrix from this text")
    return parser.parse_args()


def measure(arguments: argparse.Namespace, folder: Path) -> None:
    base, quantized, stock, logits = (folder / name for name in ("base", "quantized", "stock", "logits"))
    blockscale.quantize_model(arguments.model, base, "BF16")
    imatrix = arguments.imatrix
    if text := arguments.calibration_text:
        imatrix = folder / "imatrix.gguf"
        run_llama("llama-imatrix", "-m", base, "-f", text, "-o", imatrix, "--chunks", CALIBRATION_CHUNKS)
    with_logits = ("--kl-divergence-base", logits)
    run_llama(
        "llama-perplexity", "-m", base, "-f", arguments.text, "--chunks", arguments.chunks, *with_logits
    )

    print("| Preset | Bytes | Mean KLD | 99.9 % KLD |\n|---|---|---|---|", flush=True)
    for preset in arguments.presets:
        result = blockscale.quantize_model(
            base,
            quantized,
            preset,
            pure=arguments.pure,
            token_embedding_type="q8_0" if arguments.pure else None,
            imatrix=imatrix,
            force=True,
        )
        judged = quantized
        if {tensor.type for tensor in result.tensors} & {fmt.label for fmt in ROCM_FORMATS}:
            export_model(quantized, stock, force=True)
            judged = stock
        report = run_llama("llama-perplexity", "-m", judged, "--kl-divergence", *with_logits)
        mean, tail = figure(report, "Mean"), figure(report, "99.9%")
        print(f"| {preset} | {result.size:,} | {mean} | {tail} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(parse_arguments(), Path(scratch))
