"""Small GGUF models written by the gguf package, and ways to quantize them and look at the result."""

import hashlib

import gguf
import numpy as np
import pytest
from peers import run_llama

from blockscale.cli import main
from blockscale.files.gguf.reader import read_gguf
from blockscale.kernels.codec import decode_rows

WIDTH, HEAD, VOCABULARY = 256, 64, 259
CHAT_TEMPLATE = "{% for message in messages %}<<{{ message['content'] }}>>{% endfor %}"


def exit_code(*args):
    """Run a command line in this process."""
    with pytest.raises(SystemExit) as stopped:
        main([str(arg) for arg in args])
    return stopped.value.code


def gaussian(*shape, seed=0, sigma=0.05):
    return np.random.default_rng(seed).normal(0, sigma, shape).astype(np.float32)


def write_model(path, tensors, architecture="llama", keys=None, prepare=None, **writer_options):
    """A tensor is an array or (bytes, type). `keys` go under the architecture's prefix."""
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in (keys or {}).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{architecture}.{key}", value)
    if prepare:
        prepare(writer)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_imatrix(path, entries):
    def describe(writer):
        writer.add_type("imatrix")
        writer.add_array("imatrix.datasets", ["text.txt"])
        writer.add_uint32("imatrix.chunk_count", 3)
        writer.add_uint32("imatrix.chunk_size", 512)

    tensors = {}
    for name, values in entries.items():
        tensors[f"{name}.in_sum2"] = sums = np.atleast_2d(values).astype(np.float32)
        tensors[f"{name}.counts"] = np.ones((len(sums), 1), np.float32)
    return write_model(path, tensors, prepare=describe)


def stored(path):
    """Each tensor's bytes, in file order."""
    return {tensor.name: tensor.read(0, tensor.rows).view(np.uint8) for tensor in read_gguf(path).tensors}


def types(path):
    return {tensor.name: tensor.format.name for tensor in read_gguf(path).tensors}


def digests(path):
    ids = {tensor.name: tensor.type_id for tensor in read_gguf(path).headers[0].tensors}
    return {
        name: f"{ids[name]}:{hashlib.sha256(data).hexdigest()[:16]}" for name, data in stored(path).items()
    }


def true_weights(path):
    """Decoded, and multiplied by their NAME.scale, which is then left out."""
    values = {
        t.name: decode_rows(t.read(0, t.rows), t.format).reshape(t.shape) for t in read_gguf(path).tensors
    }
    for name in [name for name in values if name.endswith(".scale")]:
        weight = values[name.replace(".scale", ".weight")]
        weight *= values.pop(name).reshape(-1, *[1] * (weight.ndim - 1))
    return values


def add_byte_tokenizer(writer):
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_scores([0.0] * VOCABULARY)
    writer.add_token_types([2, 3, 3] + [6] * 256)
    writer.add_chat_template(CHAT_TEMPLATE)


def runnable_parts(architecture="llama", experts=0, biases=(), layers=2):
    """The keys and random tensors of a model that llama.cpp runs. In qwen35, even layers are recurrent."""
    hybrid = architecture.startswith("qwen35")
    keys = {
        "block_count": layers,
        "context_length": 128,
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
        "attention.head_count": WIDTH // HEAD,
        "attention.head_count_kv": 2,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    square = (WIDTH, WIDTH)
    attention = {"attn_q": (WIDTH * (1 + hybrid), WIDTH), "attn_output": square}
    attention |= dict.fromkeys(("attn_k", "attn_v"), (2 * HEAD, WIDTH))
    if architecture not in ("llama", "qwen2"):
        attention |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (HEAD,))
    recurrent = {"attn_qkv": (2 * WIDTH, WIDTH), "attn_gate": square, "ssm_out": square, "ssm_norm": (HEAD,)}
    recurrent |= {"ssm_alpha": (4, WIDTH), "ssm_beta": (4, WIDTH), "ssm_conv1d": (2 * WIDTH, 4)}
    norms = ["attn_norm", "post_attention_norm" if hybrid else "ffn_norm"]
    norms += ["post_attention_norm", "post_ffw_norm"] if architecture == "gemma3" else []
    rest = dict.fromkeys(norms, (WIDTH,))
    for name in ("ffn_gate", "ffn_up", "ffn_down"):
        rest |= {f"{name}_exps": (experts, *square)} if experts else {name: square}
        if experts and hybrid:
            rest |= {f"{name}_shexp": square, "ffn_gate_inp_shexp": (WIDTH,)}
    if experts:
        rest["ffn_gate_inp"] = (experts, WIDTH)
        # With every expert in use, rounding cannot flip a routing decision.
        keys |= {"expert_count": experts, "expert_used_count": experts, "expert_feed_forward_length": WIDTH}
    if hybrid:
        keys |= {"ssm.conv_kernel": 4, "ssm.state_size": HEAD, "ssm.group_count": 2, "ssm.time_step_rank": 4}
        keys |= {"ssm.inner_size": WIDTH, "full_attention_interval": 2}
        keys |= {"rope.dimension_count": 16, "rope.dimension_sections": [3, 3, 2, 0]}

    shapes = {"token_embd.weight": (VOCABULARY, WIDTH), "output.weight": (VOCABULARY, WIDTH)}
    shapes["output_norm.weight"] = (WIDTH,)
    for layer in range(layers):
        is_recurrent = hybrid and layer % 2 == 0
        block = rest | (recurrent if is_recurrent else attention)
        shapes |= {f"blk.{layer}.{name}.weight": shape for name, shape in block.items()}
        shapes |= {f"blk.{layer}.{name}.bias": block[name][:1] for name in biases}
        shapes |= {f"blk.{layer}.{name}": (4,) for name in ("ssm_a", "ssm_dt.bias") if is_recurrent}
    tensors = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        sigma = 0.5 if name.endswith(("bias", "conv1d.weight", "embd.weight")) else 0.08
        tensors[name] = gaussian(*shape, seed=seed, sigma=sigma) + ("norm" in name) - name.endswith("ssm_a")
        if len(shape) == 3:  # each expert needs a scale of its own
            tensors[name] *= np.linspace(0.5, 1.5, experts, dtype=np.float32)[:, None, None]
    if architecture == "gemma3":  # its graph multiplies the embedding by this much, drowning the blocks
        tensors["token_embd.weight"] /= WIDTH**0.5
    return keys, tensors


def runnable_model(path, architecture="llama", **options):
    keys, tensors = runnable_parts(architecture, **options)
    return write_model(path, tensors, architecture, keys, add_byte_tokenizer)


def log_probabilities(model):
    """[positions, vocabulary] from stock llama.cpp, through a file: its log can lose its last lines."""
    text, saved = model.with_suffix(".txt"), model.with_suffix(".logits")
    context, chunks = 64, 2
    if not saved.exists():
        text.write_text("Pack my box with five dozen liquor jugs, said 3 quick zebras. " * 3)
        options = ("-c", context, "-b", context, "--chunks", chunks, "-t", 1, "--no-warmup")
        run_llama("llama-perplexity", "-m", model, "-f", text, "--kl-divergence-base", saved, *options)
    position = np.dtype(
        [("step", "f4", (1,)), ("floor", "f4", (1,)), ("codes", "u2", VOCABULARY + VOCABULARY % 2)]
    )
    rows = np.fromfile(saved, position, offset=20 + 4 * context * chunks)
    assert len(rows) == chunks * (context // 2 - 1)
    return rows["step"] * rows["codes"][:, :VOCABULARY].astype(np.float64) + rows["floor"]


def divergence(base, model):
    """Mean KLD."""
    p, q = log_probabilities(base), log_probabilities(model)
    return (np.exp(p) * (p - q)).sum(axis=1).mean()
