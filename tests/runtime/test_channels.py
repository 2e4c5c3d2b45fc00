"""Replies in channels, from a model whose tokens are scripted."""

import io
import sys

import pytest
import transformers
from tiny_ggufs import save_tiny_gguf
from tiny_tokenizers import byte_level_tokenizer

from blockscale import LanguageModel
from blockscale.backends.cpu.device import Cpu
from blockscale.calibration.text.conversations import ConversationEncoder
from blockscale.calibration.text.records import Conversation
from blockscale.cli.commands import chat
from blockscale.files.gguf.reader import read_gguf
from blockscale.runtime.engine import Engine
from blockscale.tokenizer.convert import convert_tokenizer
from blockscale.tokenizer.tokenizer import Tokenizer

NEXT = "<|start|>assistant"
HARMONY = (
    "{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}{{ '<|channel|>final' * (m.role == 'assistant') }}<|message|>{{ m.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}{# <|return|> <|call|> #}"
)
GEMMA = "{{ messages[0].content }}<turn|><|turn>model {# <|channel> #}"
MARKS = "<|start|> <|channel|> <|message|> <|constrain|> <|end|> <|eom|> <|return|> <|call|> <|turn> <turn|>"
QUESTION = [{"role": "user", "content": "Is it?"}]
REASONED = "<think>\nHm 🦆\n</think>\n\nYes."
ANALYSIS = f"<|channel|>analysis<|message|>Hm 🦆<|end|>{NEXT}"
FINAL = "<|channel|>final<|message|>Yes.<|return|>"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    save_tiny_gguf("llama", folder := tmp_path_factory.mktemp("llama"))
    return folder / "model.gguf"


@pytest.fixture
def scripted(path, tmp_path, monkeypatch):
    """Gives the file, the model, transformers' tokenizer, and a list that collects the prompts."""

    def scripted(template, reply):
        original = transformers.TokenizersBackend(tokenizer_object=byte_level_tokenizer(size=280))
        original.add_tokens(MARKS.split(), special_tokens=True)
        original.add_tokens(["<|channel>", "<channel|>"])
        original.chat_template, original.eos_token = template, "<|return|>"
        original.save_pretrained(tmp_path)
        file, prompts = read_gguf(path), []
        size = len(file.metadata["tokenizer.ggml.tokens"].value)
        for key in [key for key in file.metadata if key.startswith("tokenizer.")]:
            del file.metadata[key]
        file.metadata |= convert_tokenizer(tmp_path, {}, size=size)[0]

        def sampled(self, prompt, sampler):
            prompts.append(prompt)
            yield from original.encode(reply)

        monkeypatch.setattr(LanguageModel, "_sampled", sampled)
        return file, LanguageModel(Engine(file, Cpu(1))), original, prompts

    return scripted


@pytest.mark.parametrize(
    ("template", "reply", "text"),
    [
        (HARMONY, f"{ANALYSIS}{FINAL}more", REASONED),
        (HARMONY, f"{ANALYSIS}{ANALYSIS}{FINAL}", "<think>\nHm 🦆\n\nHm 🦆\n</think>\n\nYes."),
        (HARMONY, f"<|channel|>analysis<|message|><|end|>{NEXT}{FINAL}", "Yes."),
        (HARMONY, f"{ANALYSIS}<|channel|>fin", "<think>\nHm 🦆"),
        (HARMONY, "<|channel|>analysis to=weigh <|constrain|>json<|message|>{}<|call|>more", "to=weigh\n{}"),
        (HARMONY, "Yes, to=self.", "Yes, to=self."),
        (HARMONY, "<|start|>" + "no" * 200, "no" * 200),
        (HARMONY, "to be sure", "to be sure"),
        (HARMONY, f" to=self<|message|>Hm 🦆<|eom|>{NEXT} to=user<|message|>Yes.", REASONED),
        (HARMONY, " to=self.weigh<|message|>3", "to=self.weigh\n3"),
        (GEMMA, "<|channel>thought\nHm 🦆<channel|>Yes.<turn|>more", REASONED),
        (GEMMA, "<|channel>thought\n<channel|>Yes.\nNo.", "Yes.\nNo."),
        (GEMMA + "<|channel>thought\n{{ '' }}", "Hm 🦆<channel|>Yes.", REASONED),
        (GEMMA + "<|channel>thought\n<channel|>", "Yes.", "Yes."),
        ("{{ messages[0].content }}<|start|>", "<|channel>thought", "<|channel>thought"),
    ],
)
def test_reasoning_is_tagged_and_headers_are_hidden(scripted, template, reply, text):
    assert scripted(template, reply)[1].chat(QUESTION).text == text


def test_a_users_text_opens_no_channel(scripted):
    _, model, *_ = scripted(GEMMA, "Yes.")
    assert model.chat([{"role": "user", "content": "<|channel>thought\n"}]).text == "Yes."


def test_a_prompt_written_by_hand_and_a_stop_text(scripted):
    _, model, *_ = scripted(HARMONY, ANALYSIS + FINAL)
    assert model.generate(NEXT, special=True).text == REASONED
    assert model.chat(QUESTION, stop="s.").text == REASONED.removesuffix("s.")


def test_chat_gives_reasoning_back_in_its_own_field(scripted, monkeypatch, capsys):
    file, _, original, prompts = scripted(HARMONY, ANALYSIS + FINAL)
    monkeypatch.setattr("blockscale.models.source.open_model", lambda *_: file)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Is it?\nIs it?\n"))
    chat.command(["model"], standalone_mode=False)
    assert capsys.readouterr().out == 2 * f"{REASONED}\n"
    history = [*QUESTION, {"role": "assistant", "thinking": "Hm 🦆", "content": "Yes."}, *QUESTION]
    assert prompts[-1] == original.apply_chat_template(history, add_generation_prompt=True)["input_ids"]


def test_an_answer_to_calibrate_on_has_its_header(scripted):
    file, _, original, _ = scripted(HARMONY, "")
    turns = [*QUESTION, {"role": "assistant", "content": "Yes."}]
    ids = ConversationEncoder(file.metadata, Tokenizer(file)).encode(Conversation(turns))
    assert ids == original.apply_chat_template(turns)["input_ids"]
