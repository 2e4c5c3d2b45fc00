"""What is said about a tokenizer: nothing for an ordinary one, and the cause and a text for a difference."""

import json

import pytest
import transformers
from peers import hub_model
from tiny_tokenizers import TEXT, byte_level_tokenizer, sentencepiece_model, tekken
from tokenizers import AddedToken, Tokenizer, normalizers, processors

from blockscale import BlockscaleError
from blockscale.files.model import Model
from blockscale.runtime.defaults import model_defaults
from blockscale.tokenizer import tokenizer as ours
from blockscale.tokenizer.chat_prompt import ChatTemplate
from blockscale.tokenizer.checkpoint.byte_level import SPLITTING_RULES
from blockscale.tokenizer.convert import convert_tokenizer

SENTENCEPIECE_KEYS = {
    "add_bos_token": True,
    "add_eos_token": False,
    "clean_up_tokenization_spaces": False,
    "model_max_length": 10**30,
    "sp_model_kwargs": {},
    "spaces_between_special_tokens": False,
    "use_default_system_prompt": False,
}
QWEN_KEYS = {
    "add_bos_token": False,
    "add_prefix_space": False,
    "additional_special_tokens": ["<|endoftext|>"],
    "bos_token": None,
    "errors": "replace",
    "split_special_tokens": False,
    "tokenizer_class": "Qwen2Tokenizer",
    "unk_token": None,
}
FAMILIES = {
    "llama": SENTENCEPIECE_KEYS | {"legacy": False, "tokenizer_class": "LlamaTokenizer"},
    "mistral": SENTENCEPIECE_KEYS | {"add_prefix_space": None, "tokenizer_class": "LlamaTokenizer"},
    "gemma3": SENTENCEPIECE_KEYS | {
        "boi_token": "<s>",
        "extra_special_tokens": {"boi_token": "<s>"},
        "processor_class": "Gemma3Processor",
        "tokenizer_class": "GemmaTokenizer",
    },
    "qwen2": QWEN_KEYS,
    "qwen3": QWEN_KEYS,
    "qwen3_5": QWEN_KEYS | {"pretokenize_regex": SPLITTING_RULES["qwen35"][0], "extra_special_tokens": {}},
}  # fmt: skip


def write(folder, tokenizer=None, **files):
    if tokenizer:
        tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def convert(folder, **config):
    """A working tokenizer, the notes and the warnings."""
    metadata, notes, warnings = convert_tokenizer(folder, config, size=600)
    return ours.Tokenizer(Model("tiny", metadata, [], [])), " ".join(notes), " ".join(warnings)


def edited(tokenizer, **model):
    definition = json.loads(tokenizer.to_str())
    definition["model"]["vocab"] |= model.pop("vocab", {})
    definition["model"] |= model
    return definition


def save_llama(folder, **settings):
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True, **settings)
    write(folder, tokenizer.backend_tokenizer)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_checkpoints_need_no_word(name):
    assert convert_tokenizer(hub_model(name), {})[1:] == ([], [])


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_familys_settings_give_no_warning(model_type, tmp_path):
    if "qwen" in model_type:
        tokenizer = byte_level_tokenizer(SPLITTING_RULES["qwen35" if "5" in model_type else "qwen2"][0])
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "<|fim_pad|>")])
        tokenizer.model.save(str(tmp_path))
        write(tmp_path, tokenizer)
    else:
        save_llama(tmp_path)
    write(tmp_path, tokenizer_config=FAMILIES[model_type], config={"model_type": model_type})
    _, notes, warnings = convert(tmp_path)
    assert warnings == "" and "ignored" not in notes


@pytest.mark.parametrize(
    ("flag", "text"), [("lstrip", "'a <x>'"), ("rstrip", "'<x> go'"), ("single_word", "'<x>go'")]
)
def test_an_added_tokens_flag_is_named_and_shown(flag, text, tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens([*(f"<{i}>" for i in range(99)), AddedToken("<x>", **{flag: True})])
    write(tmp_path, tokenizer)
    warning = convert(tmp_path)[2]
    assert f"{flag} (on '<x>')" in warning and text in warning


def test_the_probe_sees_a_fault_of_ours(tmp_path, monkeypatch):
    tokenizer = byte_level_tokenizer(size=540)
    write(tmp_path, tokenizer)
    monkeypatch.setitem(ours.RULES, "gpt-2", ours.RULES["qwen2"])
    assert "where transformers gives" in convert(tmp_path)[2]


def test_a_normalizer_that_the_probe_misses_is_named(tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.normalizer = normalizers.Replace("colour", "color")
    write(tmp_path, tokenizer)
    assert (
        "may differ from those of tokenizer.json: a GGUF cannot express the normalizer"
        in convert(tmp_path)[2]
    )


@pytest.mark.parametrize(
    ("rules", "ignores", "is_obeyed"),
    [("qwen2", True, False), ("tekken", False, False), ("llama-bpe", True, True), ("llama-bpe", False, True)],
)
def test_a_word_that_no_merge_builds(rules, ignores, is_obeyed, tmp_path):
    vocab = {"<|endoftext|>": 300, "quay": 301}
    definition = edited(byte_level_tokenizer(SPLITTING_RULES[rules][0]), vocab=vocab, ignore_merges=ignores)
    write(tmp_path, Tokenizer.from_str(json.dumps(definition)))
    tokenizer, _, warning = convert(tmp_path)
    assert (
        tokenizer.encode("quay") == Tokenizer.from_str(json.dumps(definition)).encode("quay").ids
    ) == is_obeyed
    assert ("ignore_merges" in warning and "'quay'" in warning) != is_obeyed


def test_unknown_keys_are_named_and_affixes_refused(tmp_path):
    definition = edited(byte_level_tokenizer(), novel=1) | {"decoder": {"type": "CTC"}}
    settings = {"do_lower_case": True, "switched_off": False, "tokenizer_class": "NovelTokenizer"}
    settings["auto_map"] = {"AutoTokenizer": ["code.NovelTokenizer", None]}
    write(tmp_path, tokenizer_config=settings)
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    warnings = convert(tmp_path)[2]
    for name in ("model.novel", "decoder CTC", "do_lower_case", "NovelTokenizer", "auto_map"):
        assert name in warnings
    assert "switched_off" not in warnings
    (tmp_path / "tokenizer.json").write_text(
        json.dumps(edited(byte_level_tokenizer(), end_of_word_suffix="</w>"))
    )
    with pytest.raises(BlockscaleError, match="end_of_word_suffix"):
        convert(tmp_path)


def test_llama_cpps_extra_space_is_noted(tmp_path):
    save_llama(tmp_path, legacy=False)
    tokenizer, notes, warnings = convert(tmp_path)
    theirs = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert tokenizer.prefix + tokenizer.encode("a</s>go", special=True) == theirs.encode("a</s>go").ids
    assert "llama.cpp" in notes and "go'" in notes and not warnings


@pytest.mark.parametrize(
    "name",
    [
        "tokenizer.model",
        "tekken.json",
        "vocab.json",
        "merges.txt",
        "added_tokens.json",
        "special_tokens_map.json",
    ],
)
def test_a_stale_file_is_ignored_and_named(name, tmp_path):
    save_llama(tmp_path)
    write(tmp_path, tokenizer_config={"added_tokens_decoder": {}, "eos_token": "</s>"})
    fresh, notes, _ = convert(tmp_path)
    assert "ignored" not in notes
    stale = {
        "tokenizer.model": sentencepiece_model(vocab_size=450),
        "tekken.json": json.dumps(tekken("")).encode(),
        "merges.txt": b"a b",
        "special_tokens_map.json": b'{"eos_token": "<s>"}',
    }
    (tmp_path / name).write_bytes(stale.get(name, b'{"<old>": 5}'))
    tokenizer, notes, _ = convert(tmp_path)
    assert f"ignored {name}" in notes
    assert (tokenizer.tokens, tokenizer.eos) == (fresh.tokens, fresh.eos)


def test_the_post_processor_decides_the_start_token(tmp_path):
    original = byte_level_tokenizer()
    original.add_special_tokens(["<s>"])
    original.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 301)])
    settings = {"add_bos_token": False, "bos_token": "<|endoftext|>", "chat_template": "{{ bos_token }}"}
    write(tmp_path, original, tokenizer_config=settings)
    tokenizer, notes, warnings = convert(tmp_path)
    assert tokenizer.prefix == [301]
    assert "ignored add_bos_token" in notes and not warnings
    prompt = ChatTemplate(convert_tokenizer(tmp_path, {}, size=600)[0], tokenizer).encode(
        [{"role": "user", "content": ""}]
    )
    assert prompt == [300]


def test_end_tokens_are_those_that_transformers_generates_by(tmp_path):
    original = byte_level_tokenizer()
    original.add_special_tokens(["<|end|>", "<a>", "<b>", "<c>"])
    write(tmp_path, original, tokenizer_config={"eos_token": "<|endoftext|>"})
    assert convert(tmp_path, eos_token_id=[300, 302])[0].stop_tokens == {300, 302}
    write(tmp_path, generation_config={"eos_token_id": [302, 300, 65, 304], "stop_strings": "\nUser:"})
    metadata, notes, _ = convert_tokenizer(tmp_path, {"eos_token_id": 303}, size=600)
    assert [metadata[f"tokenizer.ggml.{role}_token_id"].value for role in ("eos", "eot", "eom")] == [
        300,
        302,
        65,
    ]
    assert "may write on past '<c>'" in notes[0]
    assert convert(tmp_path)[0].stop_tokens == {300, 302, 65, 304}
    assert model_defaults(metadata).stop == ["\nUser:"]
    write(tmp_path, generation_config={"eos_token_id": 302})
    tokenizer, notes, _ = convert(tmp_path)
    assert tokenizer.stop_tokens == {302} and "goes on past" in notes


def test_tekken_alone(tmp_path):
    content = tekken(SPLITTING_RULES["tekken"][0])
    write(tmp_path, tekken=content, config={"model_type": "mistral"})
    tokenizer, _, warnings = convert(tmp_path)
    text = f"[INST]{TEXT} quay<SPECIAL_23></s>"
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text, add_special_tokens=False)
    assert tokenizer.encode(text, special=True) == theirs
    assert (tokenizer.prefix, tokenizer.eos, warnings) == ([1], 2, "")
    del content["special_tokens"]
    write(tmp_path, tekken=content)
    assert convert(tmp_path)[0].encode("[SYSTEM_PROMPT]<SPECIAL_20>", special=True) == [17, 20]


def test_a_reply_also_ends_where_the_template_closes_a_turn(tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(["<|im_end|>", "<|end|>", "<|eot_id|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, generation_config={"eos_token_id": [300.0, -1]})
    ours, notes, _ = convert(tmp_path)
    assert ours.stop_tokens == {300} and "left out -1" in notes
    assert ours.reply_ends("{{ thought }}<|end|>{{ answer }}<|im_end|>") == {300, 301}


def test_an_unreadable_generation_config_counts_as_absent(tmp_path):
    byte_level_tokenizer().save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, config={"eos_token_id": 7})
    (tmp_path / "generation_config.json").write_text("{,}")
    ours, _, warnings = convert(tmp_path)
    assert ours.stop_tokens == {7} and "generation_config.json is not valid JSON" in warnings
