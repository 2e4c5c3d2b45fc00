"""Tiny checkpoints with a few random changes to the config, and to the way that the folder was saved.

The config's keys come from transformers: its config classes, and what its model code reads.
"""

import copy
import dataclasses
import inspect
import json
import random
import re
import sys
import typing

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import MODELS, edit_json, edit_weights, randomize, tiny_model
from tiny_tokenizers import byte_level_tokenizer
from transformers import masking_utils, modeling_rope_utils
from transformers.activations import ACT2CLS

ROPE_FIELDS = modeling_rope_utils.RopeParameters.__annotations__
ROPE_TYPES = ["default", *modeling_rope_utils.ROPE_INIT_FUNCTIONS]
NOT_THE_MODELS = {"dtype", "transformers_version", "architectures", "return_dict"}  # they say how to call it
LAYER_KINDS = ["full_attention", "sliding_attention", "linear_attention"]


def config_keys(model):
    """Each key's declared type, or None if the code reads it without the class declaring it."""
    config = model.config.get_text_config()
    code = inspect.getsource(sys.modules[type(model).__module__]) + inspect.getsource(masking_utils)
    code += inspect.getsource(type(config))
    read = re.findall(r'(?:getattr\((?:self\.)?config, |kwargs\.(?:get|pop|setdefault)\()"([a-z]\w+)"', code)
    keys = dict.fromkeys([*read, *config.attribute_map])
    keys |= {field.name: field.type for field in dataclasses.fields(config)}
    return {key: kind for key, kind in keys.items() if key not in NOT_THE_MODELS}


def drawn_value(rng, key, kind, now, layers):
    kinds = str(kind or (type(now) if now is not None else rng.choice([bool, int, float])))
    if key == "layer_types":
        return rng.choices(rng.sample(LAYER_KINDS, 2), k=layers)
    if "None" in kinds and rng.random() < 0.2:
        return None
    if isinstance(now, list | tuple) and now:
        return [drawn_value(rng, "", None, own, layers) if rng.random() < 0.5 else own for own in now]
    if "bool" in kinds:
        return rng.random() < 0.5 if now is None else not now
    if "float" in kinds:
        return rng.choice([0.25, 0.5, 2.0, 8.0]) * (now or 1)
    if "int" in kinds and "dict" not in kinds:
        value = rng.choice(
            [1, 2, 4, 16, 32] + ([now * 2, now // 2] if type(now) is int and now < 999 else [])
        )
        return [value] if kinds.startswith("list") else value
    return (
        rng.choice(["gelu", "gelu_new", "swish", *rng.sample(sorted(ACT2CLS), 2)]) if "str" in kinds else None
    )


def drawn_rope(rng):
    kind = rng.choice([*ROPE_TYPES, "yarn", "yarn", "llama3"])
    rope = {"rope_type": kind} | ({} if kind == "default" else {"factor": rng.choice([2.0, 4.0])})
    if kind == "llama3":
        rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    for key in rng.sample(sorted(ROPE_FIELDS.keys() - {"rope_type"}), rng.randrange(4)):
        rope[key] = drawn_value(rng, key, ROPE_FIELDS[key], None, 0)
    return rope


class RandomCheckpoint:
    """`causes` holds what a message may name: the keys, values, tensors and files that were changed."""

    def __init__(self, seed, folder):
        self.rng, self.folder, self.causes, self.story = random.Random(seed), folder, set(), []
        self.name = self.rng.choice(sorted(MODELS))
        model = tiny_model(self.name)
        self.auto = getattr(
            transformers, "AutoModelForImageTextToText" if "vision" in self.name else "AutoModelForCausalLM"
        )
        self.keys, self.layers = config_keys(model), model.config.get_text_config().num_hidden_layers
        if "vision" in self.name:  # transformers reads it at either level, depending on the class
            del self.keys["tie_word_embeddings"]
        settings = copy.deepcopy(MODELS[self.name][1])
        for _ in range(self.rng.randrange(3)):
            self.change(settings.get("text_config", settings), model.config.get_text_config().to_dict())
        self.settings = settings

    def save(self):
        """Raises whatever transformers does, if it cannot build such a model."""
        config = transformers.AutoConfig.for_model(MODELS[self.name][0], **self.settings)
        with torch.device("meta"):
            assert self.auto.from_config(config).num_parameters() < 10**7
        self.model = randomize(self.auto.from_config(config))
        self.model.save_pretrained(self.folder, save_original_format=self.rng.random() < 0.5)
        byte_level_tokenizer().save(str(self.folder / "tokenizer.json"))
        edits = [self.edit_config, self.edit_config, self.add_rope_scaling, self.save_again]
        edits += [self.lose_a_tensor, self.add_a_tensor, self.keep_only_the_head]
        for edit in sorted(self.rng.sample(edits, self.rng.randrange(3)), key=lambda e: e == self.save_again):
            self.story.append(edit.__name__)
            edit()

    def load(self):
        """transformers' model, and the tensors that it had to make up."""
        config = transformers.AutoConfig.from_pretrained(self.folder)
        with torch.device("meta"):
            assert self.auto.from_config(config).num_parameters() < 10**7
        model, report = self.auto.from_pretrained(
            self.folder, output_loading_info=True, attn_implementation="eager"
        )
        return model, report["missing_keys"]

    def change(self, section, current):
        key = self.rng.choice([*self.keys, "rope_parameters", "rope_parameters"])
        if key == "rope_parameters" and isinstance(rope := section.get(key), dict):
            value = drawn_rope(self.rng)
            rope.get(self.rng.choice(LAYER_KINDS[:2]), rope).update(value)
            self.causes |= {*value, value["rope_type"]}
        elif key in section and self.rng.random() < 0.3:
            del section[key]
            value = "absent"
        else:
            kind = self.keys.get(key, typing.Any)
            value = section[key] = drawn_value(self.rng, key, kind, current.get(key), self.layers)
        self.causes.add(key)
        self.story.append(f"{key}={value}")

    def edit_config(self):
        config = json.loads((self.folder / "config.json").read_text())
        section = config.get("text_config", config)
        self.change(section, section)
        (self.folder / "config.json").write_text(json.dumps(config))

    def add_rope_scaling(self):
        """By hand, and perhaps to a config of transformers 4."""
        config, rope = json.loads((self.folder / "config.json").read_text()), drawn_rope(self.rng)
        section = self.rng.choice([config, config.get("text_config", config)])
        if self.rng.random() < 0.6:
            section["rope_theta"] = (section.pop("rope_parameters", None) or {}).get("rope_theta", 300.0)
        self.causes |= {*rope, rope["rope_type"], "rope_scaling"}
        rope[self.rng.choice(["type", "rope_type"])] = rope.pop("rope_type")
        section["rope_scaling"] = rope
        self.story.append(f"{rope}, rope_theta={section.get('rope_theta')}")
        (self.folder / "config.json").write_text(json.dumps(config))

    def save_again(self):
        """Other weights in shards, with the single file still beside them."""
        single = load_file(self.folder / "model.safetensors")
        places = {name: f"model-0000{self.rng.randint(1, 2)}-of-00002.safetensors" for name in single}
        for file in set(places.values()):
            held = (name for name in single if places[name] == file or self.rng.random() < 0.02)
            factor = self.rng.uniform(0.8, 1.2)
            save_file({name: single[name] * factor for name in held}, self.folder / file, {"format": "pt"})
        index = self.folder / "model.safetensors.index.json"
        index.write_text(json.dumps({"metadata": {}, "weight_map": places}))
        if (choice := self.rng.randrange(3)) == 1:
            (self.folder / "model.safetensors").unlink()
        elif choice == 2:
            edit_json(self.folder / "config.json", transformers_weights=index.name)

    def lose_a_tensor(self):
        name = self.rng.choice(sorted(load_file(self.folder / "model.safetensors")))
        edit_weights(self.folder, {name: None})
        self.causes.add(".".join(name.split(".")[-2:]))
        self.story.append(name)

    def add_a_tensor(self):
        name, weight = self.rng.choice(sorted(load_file(self.folder / "model.safetensors").items()))
        name = f"{name.rpartition('.')[0]}.{self.rng.choice(['bias', 'bias', '_extra_state', 'gain'])}"
        edit_weights(self.folder, {name: torch.ones(len(weight))})
        self.story.append(name)

    def keep_only_the_head(self):
        tensors = load_file(self.folder / "model.safetensors")
        for name in tensors:
            if re.search(r"(embed_tokens|wte)\.weight", name):
                head = "language_model." * name.startswith("language_model") + "lm_head.weight"
                edit_weights(self.folder, {name: None, head: tensors[name]})
                self.causes.add("embed_tokens")
