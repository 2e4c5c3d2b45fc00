"""Whether calibration in torch is as good as in our own kernels.

python benchmarks/back_ends.py eval.txt calibration.txt
"""

import sys
from pathlib import Path

from measuring import TARGET_HEADER, print_table
from quality import LABELS, judged, ratio
from variants import Variants

NAMES = "calibrated", "91.73MB"

if __name__ == "__main__":
    text, calibration = map(Path, sys.argv[1:])
    found = judged(
        Variants(calibration), [f"{name}{how}" for name in NAMES for how in (" in torch", "")], text
    )
    print_table(
        TARGET_HEADER,
        (
            ratio(f"`--device torch` / `cpu`: {LABELS[own]}", found[f"{own} in torch"], found[own], 1.05)
            for own in NAMES
        ),
    )
