"""The stock types, calibrated, beside llama.cpp's own files with an imatrix. Its llama-perplexity judges all.

python benchmarks/stock_quality.py LLAMA_CPP/build/bin eval.txt calibration.txt
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from judging import CONTEXT, python_code
from measuring import TARGET_HEADER, THREADS, WORK, at_most, print_table, run_process
from synthetic import GRANITE
from variants import TOKENS, Variants

CHUNKS = 12  # of each kind of text
PRESETS = "Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M"
TARGETS = {"`--calibrate`": 0.7, "`--for stock`, that size": 0.5}


class Judged(NamedTuple):
    size: int
    divergences: dict[str, tuple[float, float]]  # the mean and its error, by the kind of text


class LlamaCpp:
    """What it makes and finds is kept, so that an interrupted run goes on."""

    def __init__(self, programs: Path, base: Path) -> None:
        self._programs, self._base, self.folder = programs, base, WORK / f"{base.stem}-llama.cpp"
        self.folder.mkdir(exist_ok=True)

    def imatrix(self, text: Path) -> Path:
        if not (path := self.folder / f"{text.stem}.imatrix.gguf").exists():
            self._read("llama-imatrix", self._base, text, TOKENS // CONTEXT, "--no-ppl", "-o", path)
        return path

    def quantized(self, preset: str, text: Path) -> Path:
        if not (path := self.folder / f"{preset}-{text.stem}.gguf").exists():
            arguments = "--imatrix", self.imatrix(text), self._base, path, preset, THREADS
            run_process(self._programs / "llama-quantize", *arguments)
        return path

    def judged(self, file: Path, texts: dict[str, Path]) -> Judged:
        return Judged(file.stat().st_size, {kind: self._divergence(file, own) for kind, own in texts.items()})

    def _divergence(self, file: Path, text: Path) -> tuple[float, float]:
        logits, log = self.folder / f"{text.stem}.logits", file.with_suffix(f".{text.stem}.log")
        if not logits.exists():
            self._read("llama-perplexity", self._base, text, CHUNKS, "--kl-divergence-base", logits)
        for _ in range(5):  # it can exit before its last lines are written
            if log.exists() and (found := re.search(r"Mean +KLD: +([\d.]+) ± +([\d.]+)", log.read_text())):
                return float(found[1]), float(found[2])
            flags = "--kl-divergence-base", logits, "--kl-divergence"
            log.write_text(self._read("llama-perplexity", file, text, CHUNKS, *flags))
        sys.exit(f"llama-perplexity gave no KL divergence; see {log}")

    def _read(self, program: str, model: Path, text: Path, chunks: int, *flags: object) -> str:
        options = "-m", model, "-f", text, "--chunks", chunks, "-c", CONTEXT, "-b", CONTEXT, "-t", THREADS
        return run_process(self._programs / program, *options, *flags).output


def ratios(found: dict[tuple[str, str], Judged]) -> Iterator[tuple]:
    for (preset, way), own in found.items():
        for kind, (mean, _) in own.divergences.items() if way in TARGETS else ():
            theirs = found[preset, "imatrix"].divergences[kind][0]
            what = f"{preset}: {way} / imatrix, {kind.lower()}"
            row = at_most(what, f"{mean:.4f}", f"{theirs:.4f}", mean / theirs, TARGETS[way])
            yield (*row[:4], "", "") if preset == "Q2_K" else row


def main(programs: Path, prose: Path, calibration: Path) -> None:
    variants = Variants(calibration, GRANITE)
    peer, found = LlamaCpp(programs, variants.base), {}
    texts = {"Prose": prose, "Code": peer.folder / "code.txt"}
    texts["Code"].write_text(python_code(CHUNKS), "utf-8")
    for preset in PRESETS:
        theirs = peer.quantized(preset, calibration)
        ours = variants.calibrated_to(preset), variants.for_stock(theirs.stat().st_size)
        for way, file in zip(("imatrix", *TARGETS), (theirs, *ours), strict=True):
            found[preset, way] = peer.judged(file, texts)
    print_table(
        ("Stock preset", "Made with", "Bytes", *texts),
        (
            (
                *names,
                f"{own.size:,}",
                *(f"{mean:.4f} ± {error:.4f}" for mean, error in own.divergences.values()),
            )
            for names, own in found.items()
        ),
    )
    print_table(TARGET_HEADER, ratios(found))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
