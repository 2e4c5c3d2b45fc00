"""The tokenizers of families that have rules or conventions of their own."""

import json
import random

import pytest
import transformers
from llama_logits import llama_token_ids
from tiny_tokenizers import TEXT, UNSEEN_TEXT, byte_level_tokenizer, sentencepiece_model
from tokenizer_cases import random_text
from tokenizers import Regex, pre_tokenizers

from blockscale.files.gguf.writer import lay_out
from blockscale.files.model import Model, Value, ValueType
from blockscale.tokenizer.checkpoint.byte_level import SPLITTING_RULES
from blockscale.tokenizer.convert import convert_tokenizer
from blockscale.tokenizer.tokenizer import Detokenizer, Tokenizer
from blockscale.tokenizer.vocabulary import PREFIX

LLAMA3 = SPLITTING_RULES["llama-bpe"][0]


def split(pattern, behavior="isolated"):
    """Published files hold line breaks themselves, not their escapes."""
    return pre_tokenizers.Split(Regex(pattern.replace(r"[\r\n]", "[\r\n]")), behavior)


STAGES = {
    "deepseek-llm": [*map(split, SPLITTING_RULES["deepseek-llm"][:-1]), pre_tokenizers.Digits(True)],
    "deepseek-v3": [*map(split, SPLITTING_RULES["deepseek-v3"])],
    "laguna": [split(r"(?:\r?\n)+(?!\r?\n)", "merged_with_next"), split(SPLITTING_RULES["qwen2"][0])],
    "bailingmoe2": [split(SPLITTING_RULES["bailingmoe2"][0].replace("]?", "]?+").replace(r"}]+[", r"}]++["))],
}


def texts(tokens=()):
    rng = random.Random(0)
    return [TEXT + UNSEEN_TEXT, "a \r\n\r \n\n b.\n", *(random_text(rng, tokens) for _ in range(300))]


def save(original, folder, **settings):
    original.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def converted(folder, **config):
    metadata, notes, warnings = convert_tokenizer(folder, config, size=600)
    assert warnings == []
    values = {key.removeprefix(PREFIX): entry.value for key, entry in metadata.items()}
    return Tokenizer(Model("tiny", metadata, [], [])), values, notes


@pytest.mark.parametrize("pre", STAGES)
def test_published_stages_are_recognised_and_give_their_ids(pre, tmp_path):
    original = byte_level_tokenizer(size=540)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    original.pre_tokenizer = pre_tokenizers.Sequence([*STAGES[pre], to_bytes])
    save(original, tmp_path)
    tokenizer, values, _ = converted(tmp_path)
    assert values["pre"] == pre
    for text in texts():
        assert tokenizer.encode(text) == original.encode(text).ids, text


@pytest.mark.parametrize(
    ("model_type", "ignore_merges", "has_unmerged_token", "pre"),
    [
        ("granitemoehybrid", False, True, "dbrx"),
        ("granitemoehybrid", True, True, "llama-bpe"),
        ("glm4_moe_lite", True, True, "glm4"),
        ("lfm2_moe", False, False, "lfm2"),
        ("lfm2_moe", False, True, "smaug-bpe"),
    ],
)
def test_the_converters_name_is_used_unless_it_changes_ids(
    model_type, ignore_merges, has_unmerged_token, pre, tmp_path
):
    original = byte_level_tokenizer(LLAMA3, size=540)
    definition = json.loads(original.to_str())
    definition["model"]["ignore_merges"] = ignore_merges
    definition["model"]["vocab"] |= {"<|endoftext|>": 540, "quay": 541} if has_unmerged_token else {}
    original = original.from_str(json.dumps(definition))
    save(original, tmp_path)
    tokenizer, values, _ = converted(tmp_path, model_type=model_type)
    assert values["pre"] == pre
    assert tokenizer.encode("quay") == original.encode("quay").ids


def test_gemma_4(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model(add_dummy_prefix=False))
    marks = ["<|turn>", "<turn|>", "<|channel>", "<|tool_response>"]
    original = transformers.GemmaTokenizer.from_pretrained(tmp_path, extra_special_tokens=marks)
    original.save_pretrained(tmp_path)
    start, *_ = ids = original.convert_tokens_to_ids(marks)
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": [start, 600]}))
    tokenizer, values, notes = converted(tmp_path, model_type="gemma4_unified_text")

    assert (values["model"], values["suppress_tokens"]) == ("gemma4", [start])
    assert tokenizer.prefix == [original.bos_token_id] and "transformers adds none" in notes[0]
    assert tokenizer.stop_tokens >= {original.eos_token_id, ids[1], ids[3]}
    assert "".join(map(Detokenizer(tokenizer, starts_text=True).push, ids)) == "".join(marks[2:])
    for text in texts(marks):
        assert tokenizer.encode(text, special=True) == original.encode(text, add_special_tokens=False), text

    metadata, *_ = convert_tokenizer(tmp_path, {"model_type": "gemma4_text"}, size=600)
    metadata["general.architecture"] = Value(ValueType.STRING, "llama")
    (tmp_path / "vocabulary.gguf").write_bytes(lay_out(metadata, []).header)
    text = "".join(texts(marks))
    expected = llama_token_ids(tmp_path / "vocabulary.gguf", text)
    assert tokenizer.prefix + tokenizer.encode(text, special=True) == expected
    assert converted(tmp_path, model_type="gemma3_text")[1]["model"] == "llama"


@pytest.mark.parametrize(
    ("model_type", "asked", "adds"),
    [("deepseek_v2", True, True), ("deepseek_v3", False, False), ("llama", True, False)],
)
def test_deepseek_gets_the_start_token_that_its_settings_ask_for(model_type, asked, adds, tmp_path):
    save(byte_level_tokenizer(), tmp_path, bos_token="<|endoftext|>", add_bos_token=asked)
    assert converted(tmp_path, model_type=model_type)[1]["add_bos_token"] == adds


@pytest.mark.parametrize(
    ("model_type", "roles"),
    [
        ("glm4_moe", {"bos": "[gMASK]", "eot": "<|user|>", "eom": "<|observation|>"}),
        ("muse_glimmer_text", {"eot": "<|eot|>"}),
    ],
)
def test_roles_that_the_files_leave_open(model_type, roles, tmp_path):
    original = byte_level_tokenizer()
    original.add_special_tokens([*roles.values(), "<|eom|>"])
    save(original, tmp_path, eos_token="<|endoftext|>")
    tokenizer, values, _ = converted(tmp_path, model_type=model_type)
    assert {role: tokenizer.tokens[values[f"{role}_token_id"]] for role in roles} == roles
    assert original.token_to_id("<|eom|>") not in tokenizer.stop_tokens


def test_lagunas_closing_tag_and_included_template(tmp_path):
    original = byte_level_tokenizer()
    original.add_tokens(["</assistant>"])
    save(original, tmp_path, eos_token="<|endoftext|>", chat_template="{% include 'chat_template.jinja' %}")
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    tokenizer, values, notes = converted(tmp_path, eos_token_id=[300, 301])
    assert values["eot_token_id"] == tokenizer.control["</assistant>"] == 301
    assert (values["tokenizer.chat_template"], notes) == ("{{ messages }}", [])
