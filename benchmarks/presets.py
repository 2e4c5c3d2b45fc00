"""Each preset's size and KL divergence from BF16, as `blockscale eval` measures it.

python benchmarks/presets.py eval.txt calibration.txt
"""

import sys
import tempfile
from pathlib import Path

from judging import judge
from measuring import print_table
from variants import Variants

import blockscale

PRESETS = """Q3_0_ROCMFPX Q4_0_ROCMFP4_FAST Q4_0_ROCMFP4_STRIX Q4_0_ROCMFP4_COHERENT Q4_0_ROCMFP4
Q6_0_ROCMFPX Q8_0_ROCMFPX MXFP4 NVFP4 Q4_0""".split()  # noqa: SIM905


def main(text: Path, variants: Variants, scratch: Path) -> None:
    results = [
        blockscale.quantize_model(variants.base, scratch / f"{preset}-{n}.gguf", preset, imatrix=imatrix)
        for preset in PRESETS
        for n, imatrix in enumerate((None, variants.made("imatrix")))
    ]
    files = {result.files[0].stem: result.files[0] for result in results}
    divergences = list(judge(variants.base, files, text).values())
    print_table(
        ("Preset", "Bytes", "Bits per weight", "Mean KLD", "With an imatrix"),
        (
            (f"`{preset}`", f"{result.size:,}", f"{result.bits_per_weight:.2f}", plain, weighted)
            for preset, result, plain, weighted in zip(
                PRESETS, results[1::2], divergences[::2], divergences[1::2], strict=True
            )
        ),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Variants(Path(sys.argv[2])), Path(folder))
