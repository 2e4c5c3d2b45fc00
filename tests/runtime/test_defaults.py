"""A file's own sampling settings."""

import pytest
import torch
from tiny_ggufs import save_tiny_gguf

from blockscale import BlockscaleError, LanguageModel
from blockscale.backends.cpu.device import Cpu
from blockscale.files.gguf.reader import read_gguf
from blockscale.files.model import Value, ValueType
from blockscale.runtime.engine import Engine

PROMPT = "The miller's daughter"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return save_tiny_gguf("llama", folder), folder / "model.gguf"


def labelled(saved, stop=None, **settings):
    model, types = (
        read_gguf(saved[1]),
        {int: ValueType.INT32, float: ValueType.FLOAT32, str: ValueType.STRING},
    )
    model.metadata |= {f"general.sampling.{key}": Value(types[type(v)], v) for key, v in settings.items()}
    if stop:
        model.metadata["tokenizer.blockscale.stop_strings"] = Value(ValueType.ARRAY, stop, ValueType.STRING)
    return LanguageModel(Engine(model, Cpu(2)))


def everything_written(model, **options):
    options |= {"max_tokens": 20, "seed": 1}
    chat = model.chat([{"role": "user", "content": PROMPT}], **options)
    return model.generate(PROMPT, **options).text, chat.text, model.generate_batch([PROMPT], **options)


@pytest.mark.parametrize(
    ("key", "keyword", "value", "usual"),
    [
        ("temp", "temperature", 0.1, 0.8),
        ("top_k", "top_k", 2, 40),
        ("top_p", "top_p", 0.3, 0.95),
        ("min_p", "min_p", 0.7, 0.05),
        ("penalty_repeat", "repeat_penalty", 0.5, 1),
    ],
)
def test_a_key_is_the_default_of_its_keyword(saved, key, keyword, value, usual):
    plain, model = labelled(saved), labelled(saved, **{key: value})
    assert everything_written(model) == everything_written(plain, **{keyword: value})
    assert (
        everything_written(model)
        != everything_written(plain)
        == everything_written(model, **{keyword: usual})
    )
    assert model.notes == []


def test_the_repeat_penalty_is_transformers(saved):
    model = labelled(saved, temp=0.0, penalty_repeat=1.3, penalty_last_n=-1)
    prompt = model.tokenize(PROMPT * 8)
    options = {"do_sample": False, "repetition_penalty": 1.3, "max_new_tokens": 30, "eos_token_id": None}
    expected = saved[0].generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
    whole, short = (
        model.generate_batch([prompt], max_tokens=30, ignore_end=True, **own)
        for own in ({}, {"repeat_last_n": 1})
    )
    assert whole == [expected] != short


def test_what_cannot_be_obeyed_is_named(saved):
    model = labelled(
        saved, top_p=95.0, temp="hot", mirostat=2, mirostat_tau=5.0, xtc_probability=0.0, top_k=-1
    )
    assert [note.split()[0].rpartition(".")[2] for note in model.notes] == ["top_p", "temp", "mirostat"]
    assert everything_written(model) == everything_written(labelled(saved), top_k=0)


def test_the_files_stop_texts_hold_unless_others_are_given(saved):
    options = {"max_tokens": 30, "temperature": 0}
    text = labelled(saved).generate(PROMPT, **options).text
    letter = next(filter(str.isalpha, text[3:]))
    model = labelled(saved, stop=[letter])
    assert model.generate(PROMPT, **options).text == text.partition(letter)[0]
    assert model.generate(PROMPT, stop=[], **options).text == text


def test_a_misspelt_keyword_gets_a_list_of_the_right_ones(saved):
    model = labelled(saved)
    with pytest.raises(BlockscaleError, match=r"'temprature'; choose from special, .*temperature, .*seed"):
        model.generate("x", temprature=0)
    with pytest.raises(TypeError, match=r"'tool'; choose from max_tokens, stop, tools, "):
        model.chat([{"role": "user", "content": "x"}], tool=[])
    with pytest.raises(BlockscaleError, match="ignore_end"):
        model.generate_batch(["x"], max_tokens=1, stop="x")


def test_chat_stops_at_an_end_token_that_the_list_lacks(saved):
    model, chat = read_gguf(saved[1]), [{"role": "user", "content": PROMPT}]
    prompt = LanguageModel(Engine(model, Cpu(2))).tokenize(
        f"user:{PROMPT}<|endoftext|>assistant:", special=True
    )
    first = int(LanguageModel(Engine(model, Cpu(2))).logits(prompt)[-1].argmax())
    model.metadata["tokenizer.ggml.eos_token_id"] = Value(ValueType.UINT32, first)
    changed = LanguageModel(Engine(model, Cpu(2)))
    written, reply = (
        changed.generate(prompt, max_tokens=1, top_k=1),
        changed.chat(chat, max_tokens=1, top_k=1),
    )
    list(written), list(reply)
    assert (written.stop_reason, reply.stop_reason) == ("max_tokens", "end")


def test_suppressed_tokens_are_never_written(saved):
    reference, file = saved[0], read_gguf(saved[1])
    prompt, options = labelled(saved).tokenize(PROMPT), {"max_tokens": 6, "temperature": 0}
    never = labelled(saved).generate_batch([prompt], **options)[0][:2]
    file.metadata["tokenizer.ggml.suppress_tokens"] = Value(ValueType.ARRAY, [*never, 10**6], ValueType.INT32)
    model = LanguageModel(Engine(file, Cpu(2)))
    expected = reference.generate(
        torch.tensor([prompt]), max_new_tokens=6, do_sample=False, suppress_tokens=never
    )[0, len(prompt) :].tolist()
    list(written := model.generate(prompt, **options))
    assert written.tokens == model.generate_batch([prompt], **options)[0] == expected
