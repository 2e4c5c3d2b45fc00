"""The newer families on real weights: perplexity beside llama.cpp's, and what calibration gains.

python benchmarks/real_families.py llama-perplexity eval.txt calibration.txt
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from fork import FOR_CALIBRATED, compared
from measuring import TARGET_HEADER, print_table
from quality import judged, ratio
from synthetic import GRANITE
from variants import Variants

MODELS = (GRANITE,)


def rows(model: str, program: str, text: Path, calibration: Path) -> Iterator[tuple]:
    name, variants = model.partition("/")[2], Variants(calibration, model)
    yield compared(f"{name} in BF16: perplexity", program, variants.base, text, FOR_CALIBRATED, 0.5)
    found = judged(variants, ("calibrated", "weighted"), text)
    yield ratio(f"`--calibrate` / imatrix, {name}: KLD", found["calibrated"], found["weighted"], 0.7)


if __name__ == "__main__":
    program, *texts = sys.argv[1:]
    print_table(TARGET_HEADER, (row for model in MODELS for row in rows(model, program, *map(Path, texts))))
