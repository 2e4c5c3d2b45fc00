"""The statistics file: what a second preset or size of the same model need not find out again.

It is JSON: a version, a key, the token ids of the calibration text, the survey's costs, and a checksum.
"""

import hashlib
import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from blockscale.calibration.options import Options
from blockscale.calibration.sizing.survey import Costs
from blockscale.errors import BlockscaleError
from blockscale.files.gguf.cursor import open_input
from blockscale.files.model import Model

_KIND, _VERSION = "blockscale calibration statistics", 1
_LARGEST_FILE = 2**27
_TOKENIZER_KEYS = ("tokenizer.ggml.pre", "tokenizer.chat_template")  # they can change while the weights stay


@dataclass
class Statistics:
    key: str
    chunks: np.ndarray  # to fit on
    held_out: np.ndarray  # to judge on; may be empty
    costs: Costs = field(default_factory=dict)
    surveyed: list[str] = field(default_factory=list)  # type names

    def to_bytes(self) -> bytes:
        arrays = {"chunks": self.chunks.tolist(), "held_out": self.held_out.tolist()}
        content = {"kind": _KIND, "version": _VERSION, **vars(self), **arrays}
        return json.dumps(content | {"checksum": _checksum(content)}).encode()


def _checksum(content: dict[str, object]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def statistics_key(model: Model, options: Options) -> str:
    """From a row of every tensor, so that a copy of the model in another place has the same key."""
    digest = hashlib.sha256(repr((options.tokens, options.seed)).encode())
    for name in _TOKENIZER_KEYS:
        digest.update(ascii(name in model.metadata and model.metadata[name].value).encode())
    for tensor in sorted(model.tensors, key=lambda tensor: tensor.name):
        digest.update(ascii((tensor.name, tensor.rows, tensor.columns)).encode())
        digest.update(tensor.read(tensor.rows // 2, tensor.rows // 2 + 1).tobytes())
    if options.text:
        with open_input(options.text) as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def read_statistics(path: Path, key: str) -> Statistics:
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(_LARGEST_FILE))
        if (content.pop("checksum"), content["kind"], content["version"]) != (
            _checksum(content),
            _KIND,
            _VERSION,
        ):
            raise ValueError
        chunks = np.array(content["chunks"], np.int64, ndmin=2)
        held_out = np.array(content["held_out"], np.int64).reshape(-1, chunks.shape[1])
        costs = {name: {t: float(cost) for t, cost in own.items()} for name, own in content["costs"].items()}
        if chunks.ndim != 2 or not all(
            0 <= cost < math.inf for own in costs.values() for cost in own.values()
        ):
            raise ValueError
        found = Statistics(content["key"], chunks, held_out, costs, list(content["surveyed"]))
    except OSError as error:
        raise BlockscaleError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise BlockscaleError(
            f"{path} is damaged, or is not a statistics file that this version reads; name a new file"
        ) from None
    if found.key != key:
        raise BlockscaleError(
            f"{path} is for another model, text, token count or seed; repeat those, or name a new file"
        )
    return found
