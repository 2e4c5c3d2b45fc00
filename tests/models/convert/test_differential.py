"""Random checkpoints give transformers' logits, or a message that names the cause.

BLOCKSCALE_TEST_CASES=3000 runs the long form.
"""

import os
import re

import numpy as np
import pytest
import torch
from eager_ops import EagerOps
from random_checkpoints import RandomCheckpoint
from tiny_models import TOKENS, reference_logits, values_of

from blockscale import BlockscaleError
from blockscale.models.architecture import network_for
from blockscale.models.source import open_model

CASES = int(os.environ.get("BLOCKSCALE_TEST_CASES", 150))
BATCH = 50
# Both sides are float32. The widest honest gap is GELU's: GGUF has only its tanh form.
TOLERANCE = 5e-3
UNUSED_OR_ZERO = re.compile(r"\.bias$|vis(ual|ion)|projector|cross")


def outcome(seed, folder):
    """A word for a case that is in order, or else what is wrong."""
    case = RandomCheckpoint(seed, folder)
    try:
        case.save()
    except Exception:
        return "unbuildable"
    try:
        reference, made_up = case.load()
        expected = reference_logits(reference)
        made_up = [name for name in made_up if not UNUSED_OR_ZERO.search(name)]
    except Exception:
        expected, made_up = None, ()
    try:
        model = open_model(folder)
        said = " ".join([*model.notes, *model.warnings])
        tensors = {name: torch.tensor(values) for name, values in values_of(model).items()}
        found = None if expected is None else EagerOps(tensors, TOKENS).run(network_for(model)).numpy()
    except BlockscaleError as error:
        found, said = None, str(error).replace(str(folder), "")
    if expected is None or not np.isfinite(expected).all():
        return "unloadable"

    # The runtime's limits go by the GGUF's names.
    if "must be even" in said and case.causes & {"hidden_size", "num_attention_heads"}:
        return "named"
    if "but running the model needs" in said or ("attention.causal" in said and "is_causal" in case.causes):
        return "named"
    if made_up:
        if found is None and ("is missing" in said or any(cause in said for cause in case.causes)):
            return "named"
    elif found is not None:
        wanted = expected[:, : found.shape[1]]
        if np.abs(found - wanted).max() < TOLERANCE * wanted.std():
            return "equal"
        # Saying that a key was ignored is not enough where transformers obeys it.
        said = " ".join(m for m in [*model.notes, *model.warnings] if not m.startswith("ignored"))
    if any(cause in said for cause in case.causes) and not (made_up and found is not None):
        return "named"
    return f"seed {seed}, {case.name}, {case.story}: {'refused' if found is None else 'differs'}: {said}"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", range(0, CASES, BATCH))
def test_random_checkpoints(first, tmp_path_factory):
    outcomes = [outcome(seed, tmp_path_factory.mktemp("case")) for seed in range(first, first + BATCH)]
    assert "\n".join(text for text in outcomes if text.startswith("seed")) == ""
    assert outcomes.count("equal") > BATCH / 4  # about half are; the rest must not be all refusals
