"""What calibration gains, in KL divergence from BF16.

python benchmarks/quality.py eval.txt calibration.txt
"""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from judging import KINDS, Divergences, judge
from measuring import TARGET_HEADER, at_most, print_table
from synthetic import MEDIUM
from variants import Variants

LABELS = {
    "MXFP4": "MXFP4, imatrix",
    "weighted": "ROCmFP4, imatrix",
    "self-written": "ROCmFP4, `--calibrate` on its own text",
    "calibrated": "ROCmFP4, `--calibrate`",
    "91.73MB": "`--target-size 91.73MB`",
    "102.2MB": "`--target-size 102.2MB`",
}
# On the first chunks of the prose, where other tools' files were measured.
REFERENCE_CHUNKS = 12
TARGETS = {"MXFP4": 0.29, "calibrated": 0.053, "91.73MB": 0.041, "102.2MB": 0.022}


def judged(variants: Variants, names: Iterable[str], text: Path) -> dict[str, Divergences]:
    return judge(variants.base, {name: variants.made(name) for name in names}, text)


def ratio(what: str, own: Divergences, other: Divergences, target: float) -> tuple:
    return at_most(what, str(own), str(other), own.mean / other.mean, target)


def target_rows(found: dict[str, Divergences], calibration: Path, text: Path) -> Iterator[tuple]:
    for name, target in TARGETS.items():
        yield at_most(LABELS[name], "", "", found[name].chunks[:REFERENCE_CHUNKS].mean(), target, "")
    yield ratio("Its own text / the given text", found["self-written"], found["calibrated"], 1.15)
    medium = judged(Variants(calibration, MEDIUM), ("calibrated", "weighted"), text)
    for model, files in (("135M", found), ("360M", medium)):
        yield ratio(f"`--calibrate` / imatrix, {model}: KLD", files["calibrated"], files["weighted"], 0.75)


def main(text: Path, calibration: Path) -> None:
    small = Variants(calibration)
    found = judged(small, LABELS, text)
    print_table(
        ("File", "Bytes", "Mean KLD", *KINDS, "99.9 % KLD", f"First {REFERENCE_CHUNKS} chunks"),
        (
            (
                *(LABELS[name], f"{small.path(name).stat().st_size:,}", kld),
                *(f"{kind.mean:.4f}" for kind in kld.by_kind()),
                *(f"{kld.tail:.2f}", Divergences(kld.chunks[:REFERENCE_CHUNKS])),
            )
            for name, kld in found.items()
        ),
    )
    print_table(TARGET_HEADER, target_rows(found, calibration, text))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
