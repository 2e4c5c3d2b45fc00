#!/bin/sh
# Tests all GPU code on this machine's GPU, then times it. It needs no network, and a step that fails does
# not stop the next. Arguments go to the MXFP8 benchmark.
set -eu
cd "$(dirname "$0")/.."
unset TRITON_INTERPRET
python -c 'import sys, torch, triton; sys.exit(0 if torch.cuda.is_available() else "error: torch sees no GPU")'
status=0
python -m pytest --quiet tests/gpu tests/backends/test_torch.py --ignore-glob '*without_a_gpu.py' || status=1
python benchmarks/gpu_calibration.py || status=1
python benchmarks/gpu.py "$@" || status=1
exit $status
