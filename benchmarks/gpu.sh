#!/bin/sh
# Tests the Triton kernels on this machine's GPU, then times them. Arguments go to the benchmark.
set -eu
cd "$(dirname "$0")/.."
unset TRITON_INTERPRET
python -c 'import sys, torch, triton; sys.exit(0 if torch.cuda.is_available() else "error: torch sees no GPU")'
python -m pytest tests/gpu/test_kernels.py tests/gpu/test_on_a_gpu.py
python benchmarks/gpu.py "$@"
