"""How a model's author wants it sampled and stopped, from its metadata."""

from typing import NamedTuple

from blockscale.errors import BlockscaleError
from blockscale.files.model import Metadata, ValueType
from blockscale.runtime.sampling import Sampling
from blockscale.tokenizer.vocabulary import STOP_TEXTS_KEY

_PREFIX = "general.sampling."
_KEYWORDS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}
_IDLE = ("xtc_threshold", "mirostat_tau", "mirostat_eta")  # unless another key switches their sampler on


class Defaults(NamedTuple):
    sampling: Sampling
    stop: list[str]
    notes: list[str]  # on what is not obeyed


def model_defaults(metadata: Metadata) -> Defaults:
    sampling, notes = Sampling(), []
    given = {key.removeprefix(_PREFIX): own for key, own in metadata.items() if key.startswith(_PREFIX)}
    for name, entry in given.items():
        value = entry.value
        is_number = isinstance(value, int | float)
        if name in _KEYWORDS:
            if is_number and name in ("temp", "top_k"):
                value = max(value, 0)  # llama.cpp takes a negative one so
            try:
                sampling = sampling.changed({_KEYWORDS[name]: value})
            except BlockscaleError as error:
                notes.append(f"{_PREFIX}{name} is ignored: {error}")
        elif name not in _IDLE and not (is_number and value == 0):
            notes.append(f"{_PREFIX}{name} is ignored: only llama.cpp has that setting")
    stop = metadata.get(STOP_TEXTS_KEY)
    texts = stop.value if stop and stop.item_type == ValueType.STRING else ()
    return Defaults(sampling, list(filter(None, texts)), notes)
