"""Given our metadata, llama.cpp gives the original tokenizer's ids."""

import json
import random
import unicodedata

import pytest
import sentencepiece
import transformers
from llama_logits import llama_token_ids
from peers import hub_model
from tiny_models import edit_json
from tiny_tokenizers import TEXT, UNSEEN_TEXT, byte_level_tokenizer, sentencepiece_model
from tokenizers import Tokenizer, processors
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5

from blockscale import BlockscaleError
from blockscale.files.gguf.writer import lay_out
from blockscale.files.model import Value, ValueType
from blockscale.tokenizer.checkpoint.byte_level import SPLITTING_RULES
from blockscale.tokenizer.convert import convert_tokenizer

PROBE = TEXT + UNSEEN_TEXT
PATTERNS = {
    "gpt-2": None,
    "llama-bpe": TikTokenConverter().pattern,
    "qwen2": tokenization_qwen2.PRETOKENIZE_REGEX,
    "qwen35": tokenization_qwen3_5.PRETOKENIZE_REGEX,
    "tekken": SPLITTING_RULES["tekken"][0],
    "gpt-4o": SPLITTING_RULES["gpt-4o"][0],
}


def converted(folder, config=None, size=600, **options):
    """The metadata as plain values, under short keys."""
    metadata, *_ = convert_tokenizer(folder, config or {}, size=size, **options)
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): v.value for key, v in metadata.items()}


@pytest.fixture
def llama_ids(tmp_path):
    def llama_ids(folder, text=PROBE, size=600, **options):
        metadata, *_ = convert_tokenizer(folder, {}, size=size, **options)
        metadata["general.architecture"] = Value(ValueType.STRING, "llama")
        (tmp_path / "vocabulary.gguf").write_bytes(lay_out(metadata, []).header)
        return llama_token_ids(tmp_path / "vocabulary.gguf", text)

    return llama_ids


def save(tokenizer, folder, **settings):
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("pre", PATTERNS)
def test_splitting_rules_are_recognised_whatever_the_added_tokens(pre, tmp_path, llama_ids):
    tokenizer = byte_level_tokenizer(PATTERNS[pre], size=540)
    tokenizer.add_tokens(["<think>", "sacks", "<|tool|>"])
    save(tokenizer, tmp_path)
    text = f"<think>{PROBE}<|tool|> <|endoftext|>"
    if pre in ("tekken", "gpt-4o"):  # llama.cpp's stand-ins for these patterns end a word at a combining mark
        text = "".join(char for char in text if not unicodedata.category(char).startswith("M"))
    assert converted(tmp_path)["pre"] == pre
    assert llama_ids(tmp_path, text) == tokenizer.encode(text).ids


def test_the_probe_tells_the_rules_apart():
    ids = {tuple(byte_level_tokenizer(pattern, size=540).encode(PROBE).ids) for pattern in PATTERNS.values()}
    assert len(ids) == len(PATTERNS)


def test_smollm2(llama_ids):
    folder = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    text = f"<|im_start|>user\n{PROBE}<|im_end|>"
    assert (
        llama_ids(folder, text, 49152) == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    )


def test_unknown_rules_need_the_override(tmp_path):
    save(byte_level_tokenizer(PATTERNS["qwen2"].replace(r"|\p{N}|", r"|\p{N}{1,2}|")), tmp_path)
    with pytest.raises(BlockscaleError, match=r"tokenizer.json.*--tokenizer-pre"):
        converted(tmp_path)
    assert converted(tmp_path, pre="deepseek-v3")["pre"] == "deepseek-v3"


def test_vocab_and_merges_files_saved_on_windows(tmp_path, llama_ids):
    tokenizer = byte_level_tokenizer(PATTERNS["qwen2"], size=540)
    tokenizer.model.save(str(tmp_path))
    merges = tmp_path / "merges.txt"
    merges.write_text(merges.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    (tmp_path / "added_tokens.json").write_text(
        json.dumps({"<|endoftext|>": tokenizer.token_to_id("<|endoftext|>")})
    )
    with pytest.raises(BlockscaleError, match="--tokenizer-pre"):
        converted(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    assert llama_ids(tmp_path, PROBE + "<|endoftext|>") == tokenizer.encode(PROBE + "<|endoftext|>").ids
    merges.write_text("z q\n")
    with pytest.raises(BlockscaleError, match="merge 1 makes 'zq', which is not in the vocabulary"):
        converted(tmp_path)


def test_token_types_and_fillers(tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<|forgot|>", "<unused0>", "\u2581\u2581", "<think>"])
    save(tokenizer, tmp_path, added_tokens_decoder={"305": {"content": "<late>", "special": True}})
    metadata = converted(tmp_path, size=307)
    assert metadata["tokens"][300:] == [
        "<|endoftext|>",
        "<|forgot|>",
        "<unused0>",
        "\u2581\u2581",
        "<think>",
        "<late>",
        "[PAD306]",
    ]
    assert metadata["token_type"][299:] == [1, 3, 4, 4, 4, 4, 3, 5]
    assert "<late>" in convert_tokenizer(tmp_path, {}, size=305)[1][0]
    with pytest.raises(BlockscaleError, match="ids up to 299, but the model has only 256"):
        converted(tmp_path, size=256)


def test_a_token_added_twice_does_not_abort_llama_cpp(tmp_path, llama_ids):
    save(byte_level_tokenizer(), tmp_path, added_tokens_decoder={"400": {"content": "<|endoftext|>"}})
    assert llama_ids(tmp_path, "<|endoftext|>") == [300]


def test_special_ids_and_the_start_token(tmp_path, llama_ids):
    tokenizer = byte_level_tokenizer(PATTERNS["llama-bpe"])
    tokenizer.add_special_tokens(["<s>", "<pad>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 301)])
    save(tokenizer, tmp_path, pad_token={"content": "<pad>"}, unk_token=None)
    metadata = converted(tmp_path, {"eos_token_id": [300, 302], "pad_token_id": 0, "unk_token_id": -1})
    ids = {key: value for key, value in metadata.items() if key.endswith("_id")}
    assert ids == {"bos_token_id": 301, "eos_token_id": 300, "eot_token_id": 302, "padding_token_id": 302}
    assert llama_ids(tmp_path) == tokenizer.encode(PROBE).ids


@pytest.mark.parametrize(
    "options", [{}, {"add_dummy_prefix": False, "user_defined_symbols": "<b>,\u2581\u2581\u2581"}]
)
def test_sentencepiece_model(options, tmp_path, llama_ids):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model(**options))
    (tmp_path / "tokenizer_config.json").write_text('{"add_bos_token": true}')
    original = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model(**options))
    assert llama_ids(tmp_path, PROBE + "<b>") == original.encode(PROBE + "<b>", add_bos=True)
    metadata = converted(tmp_path)
    assert metadata["scores"][10:] == [*map(original.get_score, range(10, 470)), *[-10000] * 130]
    assert convert_tokenizer(tmp_path, {})[1:] == ([], [])


def test_a_unigram_model_is_announced(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(
        sentencepiece_model(model_type="unigram", hard_vocab_limit=False)
    )
    assert "an algorithm other than BPE" in convert_tokenizer(tmp_path, {})[2][0]


@pytest.mark.parametrize("kind", [transformers.LlamaTokenizer, transformers.GemmaTokenizer])
def test_byte_fallback_tokenizer_json(kind, tmp_path, llama_ids):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model())
    tokenizer = kind.from_pretrained(tmp_path, add_bos_token=True, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(tmp_path / "fast")
    (tmp_path / "fast/tokenizer.model").unlink(missing_ok=True)
    assert llama_ids(tmp_path / "fast") == tokenizer.encode(PROBE)


def test_chat_templates_in_every_place(tmp_path):
    def templates():
        return {key: value for key, value in converted(tmp_path).items() if key.startswith("chat")}

    save(byte_level_tokenizer(), tmp_path)
    assert templates() == {}
    (tmp_path / "chat_template.json").write_text('{"chat_template": "processor"}')
    assert templates() == {"chat_template": "processor"}
    named = [{"name": "default", "template": "plain"}, {"name": "tool-use", "template": "tools"}]
    edit_json(tmp_path / "tokenizer_config.json", chat_template=named)
    assert templates() == {
        "chat_template": "plain",
        "chat_template.tool_use": "tools",
        "chat_templates": ["tool_use"],
    }
    (tmp_path / "chat_template.jinja").write_text("jinja\n")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/rag.jinja").write_text("rag")
    assert templates() == {"chat_template": "jinja\n", "chat_template.rag": "rag", "chat_templates": ["rag"]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("README.md", "", "has no tokenizer"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "git-lfs pointer"),
        ("tokenizer.json", '{"model": {"vocab"', "not valid JSON"),
        ("tokenizer.json", '{"model": {"type": "WordPiece"}}', "convert_hf_to_gguf.py"),
        ("tekken.json", '{"config": {}, "vocab": [{"token_bytes": 1}]}', "tekken.json: the vocabulary"),
        ("tokenizer.model", "IQ== 0\nIg== 1\n", "not a whole SentencePiece model"),
    ],
)
def test_unusable_files(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(BlockscaleError, match=message):
        converted(tmp_path)


def is_refused(folder):
    try:
        metadata, *_ = convert_tokenizer(folder, {}, size=600)
    except BlockscaleError:
        return True
    lay_out(metadata, [])
    return False


def test_a_damaged_sentencepiece_model_is_writable_or_refused(tmp_path):
    rng, whole, path = random.Random(0), sentencepiece_model(), tmp_path / "tokenizer.model"
    refused = 0
    for _ in range(200):
        path.write_bytes(whole[: rng.randrange(len(whole))])
        assert is_refused(tmp_path)
        content = bytearray(whole)
        content[rng.randrange(len(whole))] = rng.randrange(256)
        path.write_bytes(content)
        refused += is_refused(tmp_path)
    assert 20 < refused < 200


def test_damaged_json_is_writable_or_refused(tmp_path):
    tokenizer = byte_level_tokenizer(PATTERNS["qwen2"])
    tokenizer.post_processor = processors.TemplateProcessing(single="a $A", special_tokens=[("a", 64)])
    settings = {
        "bos_token": {"content": "a"},
        "chat_template": "x",
        "added_tokens_decoder": {"301": {"content": "<b>"}},
    }
    junk = [None, True, -1, 2**40, 0.5, "", "\ud800", [], [[]], [1, 2], {}, {"a": None}]
    rng = random.Random(0)
    refused = 0
    for _ in range(500):
        files = {
            "tokenizer.json": json.loads(tokenizer.to_str()),
            "tokenizer_config.json": json.loads(json.dumps(settings)),
        }
        node = rng.choice(list(files.values()))
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.7):
                break
            node = node[key]
        node[key] = rng.choice(junk)
        for name, content in files.items():
            (tmp_path / name).write_text(json.dumps(content))
        refused += is_refused(tmp_path)
    assert 50 < refused < 450


@pytest.mark.parametrize(("pre", "noted"), [("qwen3", True), ("qwen2", False), (None, False)])
def test_an_override_that_contradicts_known_rules_is_announced(tmp_path, pre, noted):
    save(byte_level_tokenizer(PATTERNS["qwen2"]), tmp_path)
    _, notes, _ = convert_tokenizer(tmp_path, {}, size=600, pre=pre)
    assert any("splitting rules of qwen2" in note for note in notes) == noted
