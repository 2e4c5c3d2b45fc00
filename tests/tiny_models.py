"""Tiny random models of every architecture, built and saved by transformers.

No two sizes that could be confused are equal, and every weight is large enough to change the logits.
"""

import copy
import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_tokenizers import byte_level_tokenizer

VOCABULARY = 512
TOKENS = np.random.default_rng(0).integers(3, 300, 40).tolist()

DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "bos_token_id": 300,
    "eos_token_id": 300,
}
# Twice the expert's width is the hidden size, so a fused gate and up is square, and shapes cannot guide.
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN35 = DECODER | {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": DECODER["rope_parameters"]
    | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2], "mrope_interleaved": True},
}
QWEN35_MOE = QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 160}
GEMMA3 = DECODER | {
    "num_hidden_layers": 7,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 8,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
TOWER = {"hidden_size": 16, "intermediate_size": 16}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 4}
GEMMA_TOWER = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}


def _rope(kind, **settings):
    return DECODER | {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **settings}}


# Name: transformers' model type, and the config.
MODELS = {
    "llama": ("llama", DECODER),
    "llama-biased-tied": (
        "llama",
        DECODER | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama3": (
        "llama",
        _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    ),
    "llama-linear": ("llama", _rope("linear")),
    "mistral": ("mistral", DECODER | {"head_dim": 32, "sliding_window": None}),
    "mixtral": ("mixtral", DECODER | {"num_local_experts": 5, "intermediate_size": 32}),
    "qwen2": ("qwen2", DECODER),
    "qwen2-yarn": ("qwen2", _rope("yarn", original_max_position_embeddings=64)),
    "qwen3": ("qwen3", DECODER | {"head_dim": 32}),
    "qwen3moe": ("qwen3_moe", DECODER | EXPERTS | {"head_dim": 32, "norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", QWEN35),
    "qwen35-vision": ("qwen3_5", {"text_config": QWEN35, "vision_config": QWEN_TOWER}),
    "qwen35moe": ("qwen3_5_moe_text", QWEN35_MOE),
    "qwen35moe-vision": ("qwen3_5_moe", {"text_config": QWEN35_MOE, "vision_config": QWEN_TOWER}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3-unusual": (
        "gemma3_text",
        GEMMA3
        | {
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            "query_pre_attn_scalar": 90,
            "final_logit_softcapping": 3.0,
        },
    ),
    "gemma3-vision": (
        "gemma3",
        {"text_config": GEMMA3, "vision_config": GEMMA_TOWER, "mm_tokens_per_image": 4},
    ),
    "gpt2": (
        "gpt2",
        {"vocab_size": VOCABULARY, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_inner": 96, "n_positions": 256}
        | {"bos_token_id": 300, "eos_token_id": 300},
    ),
}


def randomize(module, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if "norm" in name or "ln_" in name:
                parameter.add_(0.3 * noise)
            else:
                parameter.copy_(noise * (0.5 if parameter.ndim == 1 else parameter.shape[-1] ** -0.5))
    return module.eval()


def tiny_model(name, **changes):
    model_type, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings | changes))
    auto = (
        transformers.AutoModelForImageTextToText
        if "vision_config" in settings
        else transformers.AutoModelForCausalLM
    )
    return randomize(auto.from_config(config, attn_implementation="eager"))


def save_tiny_model(name, folder, dtype=torch.float32, **options):
    """Gives the model. `options` go to save_pretrained."""
    model = tiny_model(name).to(dtype)
    model.save_pretrained(folder, **options)
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    return model


def reference_logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].float().numpy()


def edit_json(path, *, without=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in without}))


def edit_weights(folder, changes):
    """Add or replace tensors in model.safetensors. None removes one."""
    path = folder / "model.safetensors"
    tensors = load_file(path) | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path)


def values_of(model):
    """A converted model's tensors by name, as float32."""
    return {t.name: t.read(0, t.rows).astype(np.float32).reshape(t.shape) for t in model.tensors}


def assert_same_tensors(actual, expected):
    actual, expected = values_of(actual), values_of(expected)
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name, strict=True)


class MtpHead(torch.nn.Module):
    """A Qwen3.5 text model's MTP head under the checkpoints' names. transformers has only its parts."""

    def __init__(self, model):
        super().__init__()
        body, config = model.model, model.config
        full_attention = config.layer_types.index("full_attention")
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.layers = torch.nn.ModuleList([copy.deepcopy(body.layers[full_attention])])
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            copy.deepcopy(body.norm) for _ in range(3)
        )
        randomize(self, seed=1)

    def tensors(self):
        return {f"mtp.{name}": tensor for name, tensor in self.state_dict().items()}

    @torch.no_grad()
    def logits(self, model, tokens, hidden):
        embedded = model.model.embed_tokens(torch.tensor([tokens]))
        x = self.fc(
            torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden[None])], -1)
        )
        rotations = model.model.rotary_emb(x, torch.arange(len(tokens)).expand(3, 1, -1))
        causal = torch.full((1, 1, len(tokens), len(tokens)), -torch.inf).triu(1)
        x = self.layers[0](x, position_embeddings=rotations, attention_mask=causal)
        return model.lm_head(self.norm(x))[0].numpy()
