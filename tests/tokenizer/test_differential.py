"""Any folder gives transformers' ids and text, or a message that names the cause.

BLOCKSCALE_TEST_CASES=N draws more folders.
"""

import os
import random

import pytest
import transformers
from tokenizer_cases import Case, random_text

from blockscale.files.model import Model
from blockscale.tokenizer.convert import convert_tokenizer
from blockscale.tokenizer.tokenizer import Detokenizer, Tokenizer

CASES = int(os.environ.get("BLOCKSCALE_TEST_CASES", 80))
BATCH = 40


@pytest.mark.parametrize("first", range(0, CASES, BATCH))
def test_drawn_folders(first, tmp_path_factory):
    compared = [is_compared(seed, tmp_path_factory.mktemp("case")) for seed in range(first, first + BATCH)]
    assert sum(compared) > BATCH / 4  # over half are; a message must not excuse them all


def is_compared(seed, tmp_path):
    rng = random.Random(seed)
    case = Case(rng, tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    if rng.random() < 0.25:
        case.save_again(theirs)
        theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    metadata, notes, warnings = convert_tokenizer(tmp_path, case.config, size=600)
    ours = Tokenizer(Model("drawn", metadata, [], []))
    said = " ".join(notes + warnings)
    is_explained = any(cause in said for cause in case.causes)
    if not is_explained:
        assert all("disagree about added tokens" in warning for warning in warnings), warnings

    for _ in range(0 if is_explained else 40):
        text = random_text(rng, case.tokens)
        ids = ours.prefix + ours.encode(text, special=True) + ours.suffix
        spell = theirs.convert_ids_to_tokens
        assert ids == theirs(text).input_ids, (seed, text, spell(ids), spell(theirs(text).input_ids), said)
    for token_id, token in theirs.added_tokens_decoder.items():
        has_role = token.content in theirs.all_special_tokens
        if (
            not is_explained
            and token.content.isascii()
            and not has_role
            and not (token.special and token.normalized)
        ):
            text = Detokenizer(ours, starts_text=False).push(token_id)
            assert text == theirs.decode([token_id], skip_special_tokens=True), token
    return not is_explained
