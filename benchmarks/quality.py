"""Mean KL divergence of quantized files from the 16-bit model, as stock llama.cpp measures it.

    python benchmarks/quality.py MODEL eval.txt -- "-t MXFP4 --imatrix i.gguf" "--target-size 90MB"

A file with ROCm types is exported first, which changes no weight. Its size is that before the export.
"""

import argparse
import re
import shlex
import sys
import tempfile
from pathlib import Path

from measuring import llama_tool, print_table, run_blockscale, run_process

import blockscale
from blockscale.pipeline.export import export_model

CONTEXT = 512


def run_llama(tool: str, *args: object) -> str:
    return run_process(llama_tool(tool), "-c", CONTEXT, *args).output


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
    parser.add_argument("cases", nargs="+", help="a GGUF, or flags for `blockscale quantize` in one string")
    parser.add_argument("--chunks", type=int, default=12, help=f"of {CONTEXT} tokens each (default: 12)")
    return parser.parse_args()


def measure(arguments: argparse.Namespace, folder: Path) -> None:
    base, stock, logits = (folder / name for name in ("base.gguf", "stock.gguf", "logits"))
    blockscale.quantize_model(arguments.model, base, "BF16")
    with_logits = ("--kl-divergence-base", logits)
    run_llama(
        "llama-perplexity", "-m", base, "-f", arguments.text, "--chunks", arguments.chunks, *with_logits
    )

    def row(case: str) -> tuple[str, ...]:
        quantized = (
            Path(case) if case.endswith(".gguf") and Path(case).is_file() else folder / "quantized.gguf"
        )
        if quantized.parent == folder:
            run_blockscale("quantize", base, "-o", quantized, "--force", *shlex.split(case))
        export_model(quantized, stock, force=True)
        report = run_llama("llama-perplexity", "-m", stock, "--kl-divergence", *with_logits)
        return case, f"{quantized.stat().st_size:,}", figure(report, "Mean"), figure(report, "99.9%")

    print_table(("Case", "Bytes", "Mean KLD", "99.9 % KLD"), map(row, arguments.cases))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(parse_arguments(), Path(scratch))
