"""What calibration gains, in KL divergence from BF16 as stock llama.cpp measures it.

    python benchmarks/quality.py eval.txt calibration.txt

A file with ROCm types is exported first, which changes no weight. Its size is that before the export.
"""

import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from measuring import TARGET_HEADER, at_most, llama_tool, print_table, run_process
from synthetic import MEDIUM
from variants import Variants

from blockscale.jobs.export import export_model

CONTEXT, CHUNKS = 512, 12


class Verdict(NamedTuple):
    size: int
    mean: float
    error: float
    tail: float

    def __str__(self) -> str:
        return f"{self.mean:.4f} ± {self.error:.4f}"


class Judge:
    def __init__(self, variants: Variants, text: Path, scratch: Path) -> None:
        self.variants, self.stock, self.logits = variants, scratch / "stock.gguf", scratch / "logits"
        self._perplexity("-m", variants.base, "-f", text, "--chunks", CHUNKS)

    def __call__(self, name: str) -> Verdict:
        file = self.variants.made(name)
        export_model(file, self.stock, force=True)
        report = self._perplexity("-m", self.stock, "--kl-divergence")
        found = re.search(r"Mean\s+KLD:\s+(\S+)\s+±\s+(\S+).*?99\.9%\s+KLD:\s+(\S+)", report, re.DOTALL)
        if found is None:
            sys.exit(f"llama-perplexity gave no KLD; is the text long enough?\n{report[-2000:]}")
        verdict = Verdict(file.stat().st_size, *map(float, found.groups()))
        print(file, repr(verdict), file=sys.stderr, flush=True)
        return verdict

    def _perplexity(self, *arguments: object) -> str:
        common = "-c", CONTEXT, "--kl-divergence-base", self.logits
        return run_process(llama_tool("llama-perplexity"), *common, *arguments).output


LABELS = {
    "MXFP4": "MXFP4, imatrix",
    "weighted": "ROCmFP4, imatrix",
    "self-written": "ROCmFP4, `--calibrate` on its own text",
    "calibrated": "ROCmFP4, `--calibrate`",
    "91.73MB": "`--target-size 91.73MB`",
    "102.2MB": "`--target-size 102.2MB`",
}
TARGETS = {"MXFP4": 0.29, "calibrated": 0.053, "91.73MB": 0.041, "102.2MB": 0.022}


def ratio(what: str, own: Verdict, other: Verdict, target: float) -> tuple:
    return at_most(what, str(own), str(other), own.mean / other.mean, target)


def target_rows(found: dict[str, Verdict], small: Variants, text: Path, scratch: Path) -> Iterator[tuple]:
    for name, target in TARGETS.items():
        yield at_most(LABELS[name], "", "", found[name].mean, target, "")
    yield ratio("Its own text / the given text", found["self-written"], found["calibrated"], 1.15)
    documentation = scratch / "python.txt"
    documentation.write_text("\n\n".join(dict.fromkeys(topics.values())), encoding="utf-8")
    for what, variants, judged in (
        ("Python's documentation", small, documentation),
        ("SmolLM2-360M", Variants(small.text, MEDIUM), text),
    ):
        judge = Judge(variants, judged, scratch)
        yield ratio(f"`--calibrate` / imatrix, {what}", judge("calibrated"), judge("weighted"), 0.75)


def main(text: Path, calibration: Path, scratch: Path) -> None:
    small = Variants(calibration)
    found = dict(zip(LABELS, map(Judge(small, text, scratch), LABELS), strict=True))
    print_table(
        ("File", "Bytes", "Mean KLD", "99.9 % KLD"),
        ((LABELS[name], f"{v.size:,}", v, f"{v.tail:.2f}") for name, v in found.items()),
    )
    print_table(TARGET_HEADER, target_rows(found, small, text, scratch))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(folder))
