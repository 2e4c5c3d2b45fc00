import numpy as np
import pytest
from tiny_ggufs import save_tiny_gguf
from tiny_models import reference_logits
from tiny_tokenizers import UNSEEN_TEXT, byte_level_tokenizer

from blockscale import BlockscaleError
from blockscale.runtime import language_model
from blockscale.runtime.engine import Session
from blockscale.runtime.language_model import load
from blockscale.tokenizer.byte_level_codec import ByteLevelCodec

PROMPT = "The miller's daughter"
END = 300


@pytest.fixture(scope="module", params=["llama", "qwen35"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return save_tiny_gguf(request.param, folder), folder / "model.gguf"


@pytest.fixture
def model(saved):
    return load(saved[1])


def greedy(reference, prompt, count):
    tokens = byte_level_tokenizer().encode(prompt).ids
    for _ in range(count):
        tokens.append(int(reference_logits(reference, tokens)[-1].argmax()))
    new = [*tokens[-count:], END]
    return new[: new.index(END)]


def test_tokens_and_logits(saved, model):
    tokens = model.tokenize(UNSEEN_TEXT)
    assert tokens == byte_level_tokenizer().encode(UNSEEN_TEXT).ids
    assert model.detokenize(np.array(tokens)) == UNSEEN_TEXT
    np.testing.assert_allclose(model.logits(UNSEEN_TEXT), reference_logits(saved[0], tokens), atol=0.03)


def test_greedy_text_is_transformers(saved, model):
    generation = model.generate(PROMPT, max_tokens=8, temperature=0)
    assert "".join(generation) == generation.text == byte_level_tokenizer().decode(generation.tokens)
    assert (generation.tokens, generation.stop_reason) == (greedy(saved[0], PROMPT, 8), "max_tokens")


def test_chat_follows_the_template(saved, model):
    reply = model.chat([{"role": "user", "content": "Hi"}], max_tokens=5, temperature=0)
    list(reply)
    assert reply.tokens == greedy(saved[0], "user:Hi<|endoftext|>assistant:", 5)


def test_a_batch_equals_its_prompts_alone(saved, model):
    prompts = [PROMPT, "x", "89 of them"]
    assert model.generate_batch(prompts, max_tokens=5, temperature=0) == [
        greedy(saved[0], p, 5) for p in prompts
    ]
    first, second = model.generate_batch(["x", "x"], max_tokens=20, ignore_end=True, seed=1)
    assert first != second and len(first) == len(second) == 20


def test_a_seed_repeats_even_when_generations_interleave(model):
    alone = [model.generate(PROMPT, max_tokens=30, seed=seed).text for seed in (1, 2)]
    both = [model.generate(PROMPT, max_tokens=30, seed=seed) for seed in (1, 2)]
    list(zip(*both, strict=False))
    assert [each.text for each in both] == alone and alone[0] != alone[1]


def test_a_longer_prompt_reuses_the_cache(saved, model, monkeypatch):
    first = model.generate(PROMPT, max_tokens=3, temperature=0)
    list(first)
    longer, fed, feed = [*model.tokenize(PROMPT), *first.tokens, 70], [], Session.prefill
    monkeypatch.setattr(
        Session, "prefill", lambda self, ids, row: fed.append(len(ids)) or feed(self, ids, row)
    )
    second = model.generate(longer, max_tokens=1, temperature=0)
    list(second)
    assert fed == [2]
    assert second.tokens == [reference_logits(saved[0], longer)[-1].argmax()]


def test_the_context_is_a_limit(saved):
    model = load(saved[1], context=8)
    generation = model.generate([5, 6, 7], temperature=0)
    list(generation)
    assert (len(generation.tokens), generation.stop_reason) == (5, "context")
    with pytest.raises(BlockscaleError, match="9 tokens, and the context holds 8"):
        model.generate([5] * 9)


def test_the_default_context_grows_for_a_long_prompt_up_to_the_trained_length(saved, monkeypatch):
    monkeypatch.setattr(language_model, "_DEFAULT_CONTEXT", 32)
    monkeypatch.setattr(language_model, "_LEAST_ROOM", 8)
    model = load(saved[1])
    assert model.generate("x", max_tokens=1).text is not None and model.context == 32
    generation = model.generate(PROMPT * 5, max_tokens=8, temperature=0)
    list(generation)
    assert generation.tokens == greedy(saved[0], PROMPT * 5, 8) and 32 < model.context < 256
    with pytest.raises(BlockscaleError, match="257 tokens, and the context holds 256"):
        model.generate([5] * 257)


def test_a_huge_prompt_is_refused_from_its_start(model, monkeypatch):
    lengths, encode, text = [], ByteLevelCodec.encode, "The miller weighs sacks. " * 200_000

    def counted(self, own, **options):
        lengths.append(len(own))
        return encode(self, own, **options)

    monkeypatch.setattr(ByteLevelCodec, "encode", counted)
    for ask, prompt in (model.generate, text), (model.chat, [{"role": "user", "content": text}]):
        with pytest.raises(BlockscaleError, match="the context holds 256"):
            ask(prompt)
    assert 0 < sum(lengths) < len(text) / 20


def test_tools_reach_the_template(tmp_path):
    template = "{{ tools[0].function.name }}:{{ messages[0].content }}"
    reference = save_tiny_gguf("llama", tmp_path, chat_template=template)
    tools = [{"type": "function", "function": {"name": "weigh"}}]
    model = load(tmp_path / "model.gguf")
    reply = model.chat([{"role": "user", "content": "Hi"}], tools=tools, max_tokens=5, temperature=0)
    list(reply)
    assert reply.tokens == greedy(reference, "weigh:Hi", 5)


@pytest.mark.parametrize("tokens", [[-1], [512], [1.5], [[1]], [[1], [1, 2]]])
def test_bad_ids(model, tokens):
    with pytest.raises(BlockscaleError, match="token ids must be"):
        model.detokenize(tokens)
