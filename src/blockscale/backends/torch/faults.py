"""What a device's errors mean. torch gives most of them no class, so their words have to tell."""

import re

import torch

# cuSOLVER reports a handle that it could not allocate as an internal error.
_OUT_OF_MEMORY = re.compile(
    r"out.of.(\w+.)?(memory|resources)|(can't|not enough|failed to) (allocate )?memory|_ALLOC_FAILED"
    r"|invalid buffer size|solverDnCreate",
    re.IGNORECASE,
)
_OF_THE_DEVICE = re.compile(r"(CUDA|HIP) error|_STATUS_|UR_RESULT_|\bMPS\b|Triton Error")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
    )


def is_of_the_device(error: RuntimeError) -> bool:
    """Of its driver or its libraries, rather than of our code."""
    return bool(_OF_THE_DEVICE.search(str(error)))
