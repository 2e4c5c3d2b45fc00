"""The tokens to calibrate on."""

from collections.abc import Callable

import numpy as np

from blockscale.files.model import Model
from blockscale.pipeline.calibration.options import Options
from blockscale.pipeline.observer import Observer
from blockscale.runtime.chunks import read_chunks
from blockscale.tokenizer.tokenizer import Tokenizer

_HELD_OUT_CHUNKS = 4


def calibration_chunks(
    model: Model, options: Options, length: int, threads: int, observer: Observer, warn: Callable[[str], None]
) -> tuple[np.ndarray, np.ndarray]:
    """[chunks, at most `length`] token ids to fit on, and other chunks to judge on."""
    assert options.text
    chunks = read_chunks(Tokenizer(model), options.text, length, None, warn)
    rest, held_out = chunks[:-_HELD_OUT_CHUNKS], chunks[-_HELD_OUT_CHUNKS:]
    count = min(len(rest), -(-options.tokens // length))
    return rest[np.arange(count) * len(rest) // count], held_out
