"""The tokenizer built from GGUF metadata gives the original's ids, and llama.cpp's."""

import random
import re
import tracemalloc
import unicodedata

import pytest
import sentencepiece
import transformers
from llama_logits import llama_token_ids
from peers import hub_model
from tiny_tokenizers import TEXT, UNSEEN_TEXT, byte_level_tokenizer, sentencepiece_model
from tokenizer_cases import random_text
from tokenizers import AddedToken, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Original

from blockscale import BlockscaleError
from blockscale.evaluation.chunks import read_chunks
from blockscale.files.gguf.writer import lay_out
from blockscale.files.model import Model, Value, ValueType
from blockscale.progress import Observer
from blockscale.tokenizer.byte_level_codec import RULES
from blockscale.tokenizer.convert import convert_tokenizer
from blockscale.tokenizer.tokenizer import Detokenizer, Tokenizer

PROBE = TEXT + UNSEEN_TEXT


def random_texts(count):
    rng = random.Random(0)
    return (random_text(rng) for _ in range(count))


def converted(folder, size=600, **options):
    metadata, *_ = convert_tokenizer(folder, {}, size=size, **options)
    return Model("tiny", metadata | {"general.architecture": Value(ValueType.STRING, "llama")}, [], [])


def llama_ids(model, folder, text):
    (folder / "vocabulary.gguf").write_bytes(lay_out(model.metadata, []).header)
    return llama_token_ids(folder / "vocabulary.gguf", text)


def decoded(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer, starts_text=True)
    return [*map(detokenizer.push, ids), detokenizer.finish()]


@pytest.fixture
def byte_level(tmp_path):
    original = byte_level_tokenizer(size=540)
    original.add_tokens(["<think>", "sacks of"])
    original.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_vocabularies(name):
    folder = hub_model(name)
    original = Original.from_file(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer(converted(folder, original.get_vocab_size()))
    for text in PROBE, f"a<|endoftext|> {PROBE}", *random_texts(500):
        ids = tokenizer.encode(text, special=True)
        assert ids == original.encode(text).ids, text
        assert "".join(decoded(tokenizer, ids)) == original.decode(ids)


@pytest.mark.parametrize("pre", sorted(RULES.keys() - {"laguna"}))  # which is newer than the peer
def test_every_known_name_splits_as_llama_cpp_does(pre, byte_level):
    model = converted(byte_level, pre=pre)
    model.metadata["tokenizer.ggml.bos_token_id"] = Value(ValueType.UINT32, 540)
    text = f"<think>{PROBE}<|endoftext|>{''.join(random_texts(40))}"
    if RULES[pre] in (RULES["tekken"], RULES["gpt-4o"]):  # llama.cpp only approximates these at marks
        text = "".join(char for char in text if not unicodedata.category(char).startswith("M"))
    if pre == "deepseek-llm":  # and keeps digits together, which the real vocabulary never merges
        text = re.sub(r"\u3000|\d(?=\d)", "", text)
    tokenizer = Tokenizer(model)
    assert tokenizer.prefix + tokenizer.encode(text, special=True) == llama_ids(model, byte_level, text)


@pytest.mark.parametrize(
    "options", [{}, {"add_dummy_prefix": False}, {"split_by_whitespace": False}], ids=str
)
def test_sentencepiece(options, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model(**options))
    original = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model(**options))
    model = converted(tmp_path)
    tokenizer = Tokenizer(model)
    for text in PROBE, "<s> <0x41>", *random_texts(500):
        assert tokenizer.encode(text) == original.encode(text), text
        assert "".join(decoded(tokenizer, original.encode(text))) == text
    text = f"{PROBE}</s>{PROBE}"
    assert tokenizer.prefix + tokenizer.encode(text, special=True) == llama_ids(model, tmp_path, text)


def test_control_tokens_are_text_unless_asked_for_and_user_defined_ones_never(byte_level):
    tokenizer = Tokenizer(converted(byte_level))
    end, think = (tokenizer.tokens.index(text) for text in ("<|endoftext|>", "<think>"))
    assert tokenizer.encode("<think><|endoftext|>", special=True) == [think, end]
    ids = tokenizer.encode("<think><|endoftext|>")
    assert ids[0] == think and end not in ids
    assert "".join(decoded(tokenizer, [*ids, end, 599])) == "<think><|endoftext|>"
    assert tokenizer.stop_tokens == {end}


def test_a_split_character_waits_for_its_last_byte(byte_level):
    tokenizer = Tokenizer(converted(byte_level))
    ids = tokenizer.encode("🦆")
    assert len(ids) > 1
    assert decoded(tokenizer, ids) == [""] * (len(ids) - 1) + ["🦆", ""]
    assert "".join(decoded(tokenizer, ids[:-1])) == "\ufffd"


@pytest.mark.parametrize(
    "kind",
    [
        "gpt-2",
        "smollm",
        "llama-bpe",
        "qwen35",
        "tekken",
        "default",
        "deepseek-llm",
        "deepseek-v3",
        "laguna",
        True,
        False,
    ],
)
def test_blocks_give_the_ids_of_the_whole_text(kind, byte_level):
    if isinstance(kind, bool):
        (byte_level / "tokenizer.json").unlink()
        (byte_level / "tokenizer.model").write_bytes(sentencepiece_model(split_by_whitespace=kind))
    tokenizer = Tokenizer(converted(byte_level, pre=kind if isinstance(kind, str) else None))
    text = "".join([PROBE, *random_texts(300)])
    parts = list(tokenizer.encode_blocks(text[i : i + 7] for i in range(0, len(text), 7)))
    assert len(parts) > 10
    assert [token for part in parts for token in part] == tokenizer.encode(text)


@pytest.fixture(params=["qwen2", "tekken", "first", "always", "legacy"])
def with_original(request, tmp_path):
    """Our tokenizer and that of `tokenizers`, with added tokens, and NFC or a space before the text."""
    if request.param in RULES:
        original = byte_level_tokenizer(RULES[request.param][0], size=540)
        original.normalizer = normalizers.NFC()
    else:
        (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
        original = transformers.TokenizersBackend.from_pretrained(tmp_path).backend_tokenizer
        if request.param != "legacy":
            original.normalizer = None
            original.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=request.param, split=False)
    original.add_special_tokens(["<|a|>", "<|a|>b"])
    original.add_tokens([AddedToken("sacks of", normalized=request.param in RULES)])
    original.save(str(tmp_path / "tokenizer.json"))
    return Tokenizer(converted(tmp_path)), original


def test_blocks_may_end_anywhere(with_original):
    tokenizer, original = with_original
    rng = random.Random(0)
    for _ in range(60):
        text = "".join(random_text(rng, ["<|a|>", "<|a|>b", "sacks of"]) for _ in range(4))
        step = rng.randrange(1, 30)
        parts = tokenizer.encode_blocks((text[i : i + step] for i in range(0, len(text), step)), special=True)
        assert [token for part in parts for token in part] == original.encode(text).ids, (text, step)


@pytest.mark.parametrize(
    "pieces", [["weigh", "miller", "e", "s"], ["水車", "小屋", "で"], ["水車小屋。" * 9, "\n\n"], [" "]]
)
def test_text_with_no_spaces_is_streamed(with_original, pieces):
    tokenizer, original = with_original
    text = "".join(random.Random(0).choices(pieces, k=9000))[:9000]
    blocks = iter([text[i : i + 1000] for i in range(0, len(text), 1000)])
    stream = tokenizer.encode_blocks(blocks)
    first = next(filter(None, stream))
    assert blocks.__length_hint__() > 1
    ids = first + [token for part in stream for token in part]
    assert ids == tokenizer.encode(text) == original.encode(text).ids


def test_the_first_chunks_of_a_huge_word_take_little_memory(byte_level):
    (byte_level / "text").write_text("weigh" * 200_000)
    tokenizer = Tokenizer(converted(byte_level))
    tracemalloc.start()
    chunks = read_chunks(tokenizer, byte_level / "text", 64, 2, Observer())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert chunks.ravel().tolist() == byte_level_tokenizer(size=540).encode("weigh" * 1000).ids[:128]
    assert peak < 20e6  # merging the whole word takes over 200 MB


@pytest.mark.parametrize(("others", "ends"), [([], True), (["<|return|>", "<|call|>"], False)])
def test_a_file_with_no_list_of_end_tokens_goes_by_names(others, ends, tmp_path):
    original = byte_level_tokenizer()
    original.add_special_tokens(["<|end|>", *others])
    original.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(converted(tmp_path))
    stops = {tokenizer.tokens[token] for token in tokenizer.stop_tokens}
    assert stops == {"<|endoftext|>", *others, *["<|end|>"] * ends}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model", None, "holds no tokenizer"),
        ("model", Value(ValueType.STRING, "bert"), "kind 'bert'"),
        ("pre", Value(ValueType.STRING, "novel"), "rules 'novel'"),
        ("merges", None, "merges is missing"),
        ("tokens", Value(ValueType.UINT32, 3), "tokens has the wrong type"),
        ("eos_token_id", Value(ValueType.STRING, "3"), "eos_token_id has the wrong type"),
        ("token_type", Value(ValueType.ARRAY, [1], ValueType.INT32), "1 items for 600 tokens"),
    ],
)
def test_unusable_metadata_is_named(key, value, message, byte_level):
    model = converted(byte_level)
    model.metadata.pop(f"tokenizer.ggml.{key}", None)
    model.metadata |= {f"tokenizer.ggml.{key}": value} if value else {}
    with pytest.raises(BlockscaleError, match=f"tiny.*{message}"):
        Tokenizer(model)


@pytest.mark.parametrize("control", [False, True])
def test_an_html_tag_does_not_end_the_turn(control, tmp_path):
    original = byte_level_tokenizer(size=540)
    (original.add_special_tokens if control else original.add_tokens)(["</s>"])
    original.save(str(tmp_path / "tokenizer.json"))
    assert (original.token_to_id("</s>") in Tokenizer(converted(tmp_path)).stop_tokens) == control
