import random

import pytest
import torch
import transformers
from tiny_ggufs import save_tiny_gguf
from tiny_tokenizers import byte_level_tokenizer

from blockscale.files.gguf.reader import read_gguf
from blockscale.runtime.generation import Generation
from blockscale.runtime.stop_texts import StopTexts
from blockscale.tokenizer.tokenizer import Detokenizer, Tokenizer

CONTROL = "<|endoftext|>"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    save_tiny_gguf("llama", folder := tmp_path_factory.mktemp("llama"))
    return Tokenizer(read_gguf(folder / "model.gguf"))


def generation(tokenizer, ids, stop=(), stop_tokens=(), max_tokens=None, prompt=()):
    detokenizer, stop_texts = Detokenizer(tokenizer, starts_text=False), StopTexts(stop, tokenizer, prompt)
    return Generation((token for token in ids), detokenizer, stop_tokens, stop_texts, max_tokens)


def test_stop_texts_end_it_at_the_token_where_transformers_stops(tokenizer):
    original = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level_tokenizer())
    rng, parts = random.Random(0), ["a", " ", "\n", "weigh", " sacks", "é", "🦆", CONTROL]
    for _ in range(40):
        texts = ["".join(rng.choices(parts, k=count)) for count in (2, 8, 8, 8)]
        whole = "".join(texts[:2])
        stop = [whole[(start := rng.randrange(len(whole))) : start + rng.randint(1, 14)] for _ in range(2)]
        criteria = transformers.StopStringCriteria(original, stop)
        prompt, *continuations = (original.encode(text) for text in texts)
        for ids in continuations:
            counts = range(1, len(ids) + 1)
            count = next((n for n in counts if criteria(torch.tensor([prompt + ids[:n]]), None)), None)
            stream = generation(tokenizer, ids, stop, prompt=prompt)
            text = "".join(stream)
            assert (stream.tokens, stream.stop_reason) == (ids[:count], "stop" if count else "context")
            shown = original.decode(stream.tokens, skip_special_tokens=True)
            assert shown.startswith(text) if count else shown == text


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("igh", "we"),
        (CONTROL, "weigh "),
        (" <|end", "weigh"),
        ("|>sa", "weigh "),
        (": we", ""),
        ("h s", None),
    ],
)
def test_the_text_ends_before_the_stop_text(tokenizer, stop, text):
    prompt, ids = tokenizer.encode("h s: "), tokenizer.encode(f"weigh {CONTROL}sacks", special=True)
    assert generation(tokenizer, ids, stop, prompt=prompt).text == ("weigh sacks" if text is None else text)


def test_only_a_possible_stop_text_is_held_back(tokenizer):
    ids = [token for char in "xENdEND" for token in tokenizer.encode(char)]
    assert list(generation(tokenizer, ids, ["END"])) == ["x", "ENd"]


def test_other_ends(tokenizer):
    ids = [token for char in "abcd" for token in tokenizer.encode(char)]
    for options, text, reason in [
        ({"stop_tokens": {ids[2]}, "stop": "bc"}, "ab", "end"),
        ({"max_tokens": 1}, "a", "max_tokens"),
        ({"max_tokens": 0}, "", "max_tokens"),
    ]:
        stream = generation(tokenizer, ids, **options)
        assert (stream.text, stream.stop_reason) == (text, reason)
