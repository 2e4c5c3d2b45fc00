"""Folders with a tokenizer whose kind, settings and files are drawn at random."""

import functools
import json
import tempfile
from pathlib import Path

import transformers
from tiny_tokenizers import TEXT, UNSEEN_TEXT, byte_level_tokenizer, sentencepiece_model, tekken
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers, processors

from blockscale.tokenizer.checkpoint.byte_level import SPLITTING_RULES

ADDED = [
    "<|mood|>",
    "<think>",
    "[INST]",
    "sacks",
    "two words",
    "café",
    "<\uff5ca\u2581b\uff5c>",
    "<think>\n",
    "\n\n",
]
ODD = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\u00a0",
    "\u3000",
    "\u0301",
    "cafe\u0301",
    "'s",
    "'LL",
    "007",
    "½",
    "<",
    " quay",
]
RULES_OF_CLASS = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2", "Qwen3_5Tokenizer": "qwen35"}
PLAIN_RULES = [name for name, rules in SPLITTING_RULES.items() if len(rules) == 1 or name == "smollm"]
MODEL_TYPES = ["llama", "mistral", "qwen2", "qwen3", "qwen3_5", "qwen3_5_text", "gemma3_text", "gpt2"]
MODEL_TYPES += ["granite", "glm4_moe", "qwen4_exp"]
IMPOSING_QWEN = ("qwen2", "qwen3_5", "qwen4_exp")
GENERIC = ["PreTrainedTokenizerFast", "TokenizersBackend"]


def random_text(rng, tokens=()):
    plain = TEXT + UNSEEN_TEXT
    starts = rng.choices(range(len(plain)), k=rng.randrange(12))
    pieces = [[plain[i : i + rng.randrange(12)], rng.choice(ODD), rng.choice([*tokens, ""])] for i in starts]
    return "".join(map(rng.choice, pieces))


@functools.cache
def _from_pieces(class_name, **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.model").write_bytes(sentencepiece_model(**options))
        kind = getattr(transformers, class_name)
        names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": None, "mask_token": None}
        return kind.from_pretrained(folder, **names).backend_tokenizer.to_str()


class Case:
    """`causes` has a word for each drawn setting that may give other ids, which a message must then hold."""

    def __init__(self, rng, folder):
        self.rng, self.folder, self.causes, self._fitting = rng, folder, set(), []
        self.settings, self.tokens = {}, ["<s>", "</s>", "<|endoftext|>"]
        self.config = {"model_type": rng.choice(MODEL_TYPES)}
        rng.choice([self._byte_level, self._byte_level, self._pieces, self._pieces, self._tekken])()
        self._name_tokens()
        for key, values in (
            ("add_bos_token", 2),
            ("add_eos_token", 2),
            ("legacy", 2),
            ("add_prefix_space", 3),
        ):
            if self._chance(0.3):
                self.settings[key] = rng.choice([True, False, None][:values])
        if self.settings.get("add_prefix_space", True) is None and "GPT2" in self.settings.get(
            "tokenizer_class", ""
        ):
            del self.settings["add_prefix_space"]  # transformers fails on it
        if self.settings.get("add_prefix_space"):
            self.causes.add("add_prefix_space")
        if self._chance(0.03):
            self.settings["split_special_tokens"] = True
            self.causes.add("split_special_tokens")
        self._write("config.json", self.config)
        self._write("tokenizer_config.json", self.settings)

    def save_again(self, loaded):
        """As a fine-tuning script does: over the older files. A class of the wrong kind would spoil them."""
        if type(loaded).__name__ not in self._fitting + GENERIC:
            return
        loaded.add_tokens(["<later>"])
        loaded.save_pretrained(self.folder)
        self.tokens.append("<later>")
        self.causes.add("normalized")

    def _chance(self, probability):
        return self.rng.random() < probability

    def _write(self, name, content):
        (self.folder / name).write_text(json.dumps(content))

    def _choose_class(self, fitting):
        """Mostly one for this kind of vocabulary."""
        classes = [*RULES_OF_CLASS, "LlamaTokenizer", "GemmaTokenizer"] if self._chance(0.1) else fitting
        self._fitting = fitting
        name = self.rng.choice(classes + GENERIC)
        self.settings["tokenizer_class"] = name + "Fast" * (name not in GENERIC and self._chance(0.2))
        if name not in fitting + GENERIC or self.config["model_type"] in IMPOSING_QWEN:
            self.causes.add("another kind of vocabulary")

    def _byte_level(self):
        rules = self.rng.choice([*PLAIN_RULES, *3 * ["gpt-2", "qwen2"]])
        is_plain = rules in ("gpt-2", "smollm")
        tokenizer = byte_level_tokenizer(None if is_plain else SPLITTING_RULES[rules][0], size=540)
        self._choose_class(list(RULES_OF_CLASS))
        if rules == "smollm":
            stages = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)]
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence(stages)
            self.settings["tokenizer_class"] = self.rng.choice(GENERIC)  # the manual has this exception
        self.causes.add("as in transformers 4")
        if self._chance(0.3):
            tokenizer.normalizer = normalizers.NFC()
        if self._chance(0.3):
            definition = json.loads(tokenizer.to_str())
            definition["model"]["ignore_merges"] = self._chance(0.7)
            definition["model"]["vocab"] |= {"<|endoftext|>": 540, "\u0120quay": 541}
            tokenizer = Tokenizer.from_str(json.dumps(definition))
        self.causes.add("ignore_merges")
        self._add_tokens(tokenizer)
        if self._chance(0.3):
            tokenizer.model.save(str(self.folder))
            if (
                self._chance(0.5)
                and "Qwen2" in self.settings["tokenizer_class"]
                and self.config["model_type"] in ("llama", "qwen2", "qwen3")
            ):
                return
        self._save(tokenizer)
        if self._chance(0.2):
            (self.folder / "tokenizer.model").write_bytes(sentencepiece_model())

    def _pieces(self):
        rng = self.rng
        options = rng.choice([{}, {}, {"add_dummy_prefix": False}, {"user_defined_symbols": "<b>,sack"}])
        self.tokens += ["<b>", "<unk>"]
        self.causes |= (
            {"user-defined", "pre-tokenizer Split", "overlapping"}
            if "user_defined_symbols" in options
            else set()
        )
        if self._chance(0.8):
            self.config["model_type"] = rng.choice(["llama", "mistral", "gemma3_text"])
        self._choose_class(["LlamaTokenizer", "GemmaTokenizer"])
        if self._chance(0.3):
            if self.config["model_type"] in IMPOSING_QWEN:
                self.config["model_type"] = "llama"
            self.settings["tokenizer_class"] = rng.choice(["LlamaTokenizer", "GemmaTokenizer", *GENERIC])
            (self.folder / "tokenizer.model").write_bytes(sentencepiece_model(**options))
            added = {text: 470 + i for i, text in enumerate(rng.sample(ADDED[:4], rng.randrange(3)))}
            self.tokens += added
            self._write("added_tokens.json", added)
            return
        tokenizer = Tokenizer.from_str(
            _from_pieces(rng.choice(["LlamaTokenizer", "GemmaTokenizer"]), **options)
        )
        if self._chance(0.3):
            marking = [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
            tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(marking), None
        elif self._chance(0.4):
            scheme, splits = rng.choice(["first", "always", "never"]), self._chance(0.2)
            tokenizer.normalizer = None
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=splits)
            self.causes |= {"Metaspace"} if splits else set()
        self._add_tokens(tokenizer)
        self._save(tokenizer)
        if self._chance(0.5):
            stale = {"vocab_size": 450} if self._chance(0.5) else options
            (self.folder / "tokenizer.model").write_bytes(sentencepiece_model(**stale))

    def _tekken(self):
        self.config["model_type"] = "mistral"
        self.tokens += ["[INST]", "<SPECIAL_7>"]
        self._write("tekken.json", tekken(SPLITTING_RULES["tekken"][0]))
        # Without mistral-common, transformers has no names for these tokens, and no default.
        self.settings = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": self._chance(0.5)}

    def _add_tokens(self, tokenizer):
        tokenizer.add_special_tokens(["<s>", "</s>"])
        for text in self.rng.sample(ADDED, self.rng.randrange(4)):
            flags = {flag: self._chance(0.04) for flag in ("lstrip", "rstrip", "single_word")}
            flags |= {"special": self._chance(0.4), "normalized": self._chance(0.4)}
            self.causes |= {"overlapping"} if "<think>" in text or "\n" in text else set()
            self.causes |= {"normalized"} if not text.isascii() or text[-1].isalpha() else set()
            self.causes |= {flag for flag, is_set in flags.items() if is_set} - {"special"}
            tokenizer.add_tokens([AddedToken(text, **flags)])
            self.tokens.append(text)
        added = tokenizer.get_added_tokens_decoder()
        if self._chance(0.5):
            listed = {i: token.__getstate__() for i, token in added.items()}
            if self._chance(0.15):  # from an older or a newer save
                del listed[self.rng.choice(list(listed))]
            if self._chance(0.15):
                listed[max(added) + self.rng.randrange(3)] = {"content": "<other>", "special": True}
                self.tokens.append("<other>")
            self.settings["added_tokens_decoder"] = listed
        if self._chance(0.3):
            self._write(
                "added_tokens.json", {t.content: i for i, t in added.items()} | {"<old>": max(added) + 1}
            )
            self.tokens.append("<old>")
            self.causes.add("normalized")

    def _save(self, tokenizer):
        if self._chance(0.05):
            tokenizer.normalizer = self.rng.choice([normalizers.NFKC(), normalizers.Lowercase()])
            self.causes.add("normalizer")
        if self._chance(0.6):
            single = self.rng.choice(["<s> $A", "<s> $A", "<s> $A </s>", "$A </s>", "</s> $A", "<s> <s> $A"])
            known = [(text, tokenizer.token_to_id(text)) for text in ("<s>", "</s>")]
            framing = processors.TemplateProcessing(single=single, special_tokens=known)
            is_nested = self._chance(0.5) and tokenizer.token_to_id("<0x00>") is None
            tokenizer.post_processor = (
                processors.Sequence([processors.ByteLevel(), framing]) if is_nested else framing
            )
            self.causes |= {"of every text"} if single.count("<s>") > 1 else set()
        tokenizer.save(str(self.folder / "tokenizer.json"))

    def _name_tokens(self):
        older = {}
        for key in ("bos_token", "eos_token", "pad_token", "image_token"):
            for names in (self.settings, older):
                if self._chance(0.3):
                    text = self.rng.choice([*self.tokens[:3], "<new>", *self.tokens[-1:]])
                    entry = {"content": text, "normalized": False}
                    whole = entry if names is older else entry | {"__type": "AddedToken"}
                    names[key] = self.rng.choice([text, text, whole, None])
        for names in (self.settings, older):
            if self._chance(0.2):
                key = self.rng.choice(["additional_special_tokens", "extra_special_tokens"])
                names[key] = self.rng.sample(
                    ["<extra>", "<|mood|>", "<think>", "</s>"], self.rng.randrange(3)
                )
        self.tokens += ["<new>", "<extra>"]
        if older:
            self._write("special_tokens_map.json", older)
