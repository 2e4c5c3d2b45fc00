"""The forward pass against transformers."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from calibrating import Warnings
from llama_logits import llama_logits
from peers import hub_model, run_llama
from quantizing import runnable_model
from tiny_models import MODELS, TOKENS, MtpHead, edit_json, edit_weights, reference_logits, save_tiny_model

import blockscale
from blockscale import BlockscaleError
from blockscale.backends.cpu.device import Cpu
from blockscale.backends.runner import Runner
from blockscale.evaluation.layerwise import Streams, walk
from blockscale.evaluation.squares import collect_squares
from blockscale.files.gguf.reader import read_gguf
from blockscale.files.model import Value, ValueType
from blockscale.models.source import open_model
from blockscale.progress import Observer
from blockscale.runtime.engine import Engine, load_engine

LONG = np.random.default_rng(1).integers(3, 300, 600).tolist()


def logits_of(engine, tokens):
    return engine.logits(engine.session(len(tokens)).feed(tokens))


def misses(logits, expected, share=0.01):
    """The positions that are off by more than the fp16 cache of keys and values explains."""
    return np.flatnonzero(~(np.abs(logits - expected).max(axis=1) < share * expected.std()))


def assert_close(logits, expected, share=0.01):
    assert not len(misses(logits, expected, share))


def assert_as_transformers(logits, model, tokens):
    """At every position. Where two experts all but tie, transformers may be made to take the other."""
    if not len(misses(logits, reference_logits(model, tokens))):
        return
    swapped, top_k = set(), torch.topk

    def choose(shares, count, dim):
        ranked, experts = top_k(shares, count + 1, dim)
        for layer, position in swapped:
            if layer == len(leads):
                experts[position, -2] = experts[position, -1]
        leads.append((ranked[:, -2] / ranked[:, -1]).log().numpy())
        return shares.gather(-1, experts[:, :-1]), experts[:, :-1]

    while True:
        leads = []  # by layer and position: in logits, of the last expert taken over the first one left
        with patch("torch.topk", choose):
            wrong = misses(logits, reference_logits(model, tokens))
        if not len(wrong):
            return
        ties = [(own[wrong[0]], (layer, wrong[0])) for layer, own in enumerate(leads)]
        ties = [place for lead, place in sorted(ties) if lead < 0.01 and place not in swapped]
        assert ties, f"the logits differ at position {wrong[0]}"
        swapped.add(ties[0])


@pytest.mark.parametrize("name", MODELS)
def test_every_architecture(name, tmp_path):
    model = save_tiny_model(name, tmp_path)
    engine = load_engine(tmp_path)
    whole = logits_of(engine, TOKENS)
    assert_as_transformers(whole, model, TOKENS)
    session = engine.session(64)
    session.feed(TOKENS[::-1])
    session.reset()
    parts = [session.feed(TOKENS[:13]), *(session.feed([token]) for token in TOKENS[13:])]
    assert_close(engine.logits(np.concatenate(parts)), whole, 1e-3)
    session.reset()
    lasts = [session.prefill(TOKENS[:30]), session.prefill(TOKENS[30:])]
    assert_close(engine.logits(np.concatenate(lasts)), whole[[29, -1]], 1e-3)


@pytest.mark.parametrize("name", ["gemma3-unusual", "qwen35moe"])
def test_long_sequences_on_every_path(name, tmp_path, isa):
    model = save_tiny_model(name, tmp_path)
    assert_as_transformers(logits_of(load_engine(tmp_path), LONG), model, LONG)


@pytest.mark.parametrize("name", ["granitehybrid", "qwen4exp", "gpt-oss", "bailing-flash"])
def test_long_sequences_of_the_other_layers_on_every_path(name, tmp_path, isa):
    """A near tie between experts or blocks may go the other way, in the last layer and so at one position."""
    expected = reference_logits(save_tiny_model(name, tmp_path), LONG)
    assert len(misses(logits_of(load_engine(tmp_path), LONG), expected)) <= 3


def test_batched_sequences_and_threads_change_nothing(tmp_path):
    save_tiny_model("qwen35moe", tmp_path)
    prompts = [LONG[:70], LONG[100:103], LONG[200:240]]
    alone = [logits_of(load_engine(tmp_path, threads=1), prompt)[-2:] for prompt in prompts]
    engine = load_engine(tmp_path, threads=3)
    session = engine.session(70, sequences=3)
    for sequence, prompt in enumerate(prompts):
        session.feed(prompt[:-2], sequence)
    together = [engine.logits(session.step([prompt[i] for prompt in prompts])) for i in (-2, -1)]
    np.testing.assert_array_equal(np.stack(together, axis=1), alone)
    with pytest.raises(BlockscaleError, match="context of 70"):
        session.step([1, 1, 1])
    with pytest.raises(BlockscaleError, match="0 to 511"):
        session.feed([512], 1)


def test_single_tokens_logits_stay_their_own_on_any_thread(tmp_path):
    save_tiny_model("qwen35moe", tmp_path)
    engine = load_engine(tmp_path, threads=1)
    hidden = engine.session(200).feed(LONG[:200])
    with ThreadPoolExecutor(3) as pool:
        singly = list(pool.map(engine.logits, hidden[:, None]))
    np.testing.assert_array_equal(np.concatenate(singly), engine.logits(hidden))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models(name):
    folder = hub_model(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        "Rain fell on the harbour, and by 9:45 the boats"
    ).input_ids
    np.testing.assert_allclose(
        logits_of(load_engine(name), tokens), reference_logits(model, tokens), atol=0.05
    )


@pytest.mark.parametrize(
    ("name", "preset"),
    [("qwen35moe", "Q8_0_ROCMFPX"), ("llama", "NVFP4"), ("mixtral", "IQ4_NL")],
)
def test_a_quantized_file_runs_as_its_decoded_weights_do(name, preset, tmp_path):
    save_tiny_model(name, tmp_path)
    if name != "llama":  # all five experts, or rounding would change which are chosen
        edit_json(tmp_path / "config.json", num_experts_per_tok=5)
    quantized, decoded = tmp_path / "quantized.gguf", tmp_path / "decoded.gguf"
    blockscale.quantize_model(tmp_path, quantized, preset)
    blockscale.quantize_model(quantized, decoded, "F32", allow_requantize=True, force=True)
    # From 32 tokens on, llama.cpp with BLAS would multiply in float32.
    texts = np.reshape(LONG[:120], (5, 24)).tolist()
    engines = map(load_engine, (quantized, decoded))
    logits, expected = (np.array([logits_of(engine, text) for text in texts]) for engine in engines)
    # The yardstick is what 8-bit activations cost llama.cpp on the same model.
    blockscale.quantize_model(tmp_path, quantized, "Q8_0", force=True)
    blockscale.quantize_model(quantized, decoded, "F32", allow_requantize=True, force=True)
    noise = np.array([llama_logits(quantized, text) - llama_logits(decoded, text) for text in texts])
    ours, theirs = (np.sqrt(np.square(own).mean(axis=2)) for own in (logits - expected, noise))  # by position
    # Both round the same values to 8 bits, but other ways. The worst position varies more than the mean.
    assert ours.mean() < 1.5 * theirs.mean() and ours.max() < 2 * theirs.max()


def test_a_type_that_has_no_kernel_runs_as_its_decoded_weights_do(tmp_path):
    source, quantized = runnable_model(tmp_path / "source.gguf"), tmp_path / "quantized.gguf"
    run_llama("llama-quantize", "--pure", source, quantized, "TQ2_0")
    [decoded] = blockscale.quantize_model(
        quantized, tmp_path / "f32.gguf", "F32", allow_requantize=True
    ).files
    found, expected = (logits_of(load_engine(file), [1, 40, 200]) for file in (quantized, decoded))
    np.testing.assert_allclose(found, expected, atol=1e-4)  # F16 holds its values exactly


def with_mtp_head(name, folder):
    model = save_tiny_model(name, folder)
    head = MtpHead(model)
    edit_weights(folder, head.tensors())
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    return model, head


def test_the_mtp_head(tmp_path):
    model, head = with_mtp_head("qwen35", tmp_path)
    engine = load_engine(tmp_path)
    hidden = engine.session(64).feed(TOKENS)
    for trace, (streams,) in walk(Streams.embedded(engine, np.array([TOKENS])), mtp=True):
        streams.advance(trace)
    gains = engine.weights.read(engine.weights.find("blk.4.nextn.shared_head_norm.weight", 64))
    out = blockscale.rms_norm(streams.arrays[0], (64,), gains, engine.network.epsilon)
    assert_close(engine.logits(out), head.logits(model, TOKENS[1:], torch.from_numpy(hidden[:-1])))
    counts = collect_squares(engine, np.array([TOKENS]), Observer()).counts
    assert counts["blk.4.nextn.eh_proj.weight"] == counts["blk.4.ffn_down.weight"] == len(TOKENS) - 1


def test_an_overflow_in_a_late_chunk_keeps_the_statistics_so_far(tmp_path):
    model = save_tiny_model("llama", tmp_path)
    embedding = model.model.embed_tokens.weight.detach().clone()
    gains = model.model.layers[0].input_layernorm.weight.detach().clone()
    embedding[:, 0], embedding[400, 0], gains[0] = 0, 1, 3e38
    edit_weights(
        tmp_path, {"model.embed_tokens.weight": embedding, "model.layers.0.input_layernorm.weight": gains}
    )
    runner, heard = Runner(open_model(tmp_path), Cpu(2)), Warnings()
    clean = collect_squares(runner, np.array([TOKENS]), heard)
    assert not heard.messages
    spoiled = collect_squares(runner, np.array([TOKENS, [400] * len(TOKENS)]), heard)
    assert "overflowed" in heard.messages[0]
    for name in clean.sums:
        np.testing.assert_array_equal(spoiled.sums[name], clean.sums[name])


def test_damaged_models_are_refused(tmp_path):
    save_tiny_model("llama", tmp_path)
    path = tmp_path / "model.gguf"
    blockscale.quantize_model(tmp_path, path, "Q4_0_ROCMFP4_FAST")
    for key, value, message in [
        ("llama.attention.head_count", 8, "has shape"),
        ("llama.attention.head_count_kv", 3, "divisor"),
        ("llama.block_count", 3, "no tensor blk.2"),
        ("llama.embedding_length", "wide", "whole number"),
        ("general.architecture", "rwkv7", "cannot run"),
    ]:
        model = read_gguf(path)
        model.metadata[key] = Value(ValueType.UINT32, value)
        with pytest.raises(BlockscaleError, match=message):
            Engine(model, Cpu(2))
    tensor = next(tensor for tensor in read_gguf(path).tensors if tensor.name == "blk.1.ffn_up.weight")
    with path.open("r+b") as file:
        file.seek(tensor.offset + tensor.nbytes - 1)
        file.write(b"\x7f")
    with pytest.raises(BlockscaleError, match=r"blk\.1\.ffn_up\.weight holds"):
        load_engine(path)
