"""Tiny models as GGUF files that llama.cpp runs too, and a text for them."""

import json
import random

from tiny_models import save_tiny_model
from tiny_tokenizers import TEXT

from blockscale import quantize_model

CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|endoftext|>{% endfor %}assistant:"


def save_tiny_gguf(name, folder, **tokenizer_settings):
    """Gives transformers' model. The checkpoint is folder/source, and its F32 GGUF folder/model.gguf."""
    model = save_tiny_model(name, folder / "source")
    settings = {"chat_template": CHAT_TEMPLATE} | tokenizer_settings
    (folder / "source" / "tokenizer_config.json").write_text(json.dumps(settings))
    quantize_model(folder / "source", folder / "model.gguf", preset="F32")
    return model


def save_text(path, words=200):
    path.write_text(" ".join(random.Random(0).choices(TEXT.split(), k=words)) + "\n", "utf-8")
    return path
