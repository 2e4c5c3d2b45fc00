"""Small tokenizers trained by the real libraries, on a text with every awkward kind of character."""

import base64
import functools
import io

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

TEXT = (
    "The miller's daughter didn't weigh 1234567 sacks; she'LL weigh 89 of them at 3.50 each.\n"
    "Größere Mühlen mahlen schön, déjà vu, naïve façade. Съешь ещё этих булок.\n\n"
    "水車小屋で粉を挽く。물레방아 नमस्ते दुनिया ข้าวเหนียว 🌾🙂\r\n"
    "def weighSacks(HTTPServer, weighSacks=weighSacks):\n"
    "\tif a/b >= 10:   \n        return {'x': [1, 22, 333]}//\n/  \n"
    "  two  spaces,   three, and a last word"
)
UNSEEN_TEXT = "Millers weighed 20482048 façades, ñandú 🦆 मसाले\t\t  THEY'RE   done?!\n\n\n x"


@functools.cache
def _trained(pattern, size):
    tokenizer = Tokenizer(models.BPE())
    # Trained on whole lines, so that merges cross every boundary and wrong splitting rules show.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern is None)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer.to_str()


def byte_level_tokenizer(pattern=None, size=300):
    """`size` tokens and <|endoftext|>, split by `pattern` or else as GPT-2 does."""
    return Tokenizer.from_str(_trained(pattern, size))


@functools.cache
def sentencepiece_model(**options):
    """The bytes of a tokenizer.model with Llama 2's settings."""
    settings = {
        "model_type": "bpe",
        "vocab_size": 470,
        "byte_fallback": True,
        "character_coverage": 1.0,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "minloglevel": 2,
        "num_threads": 1,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()), model_writer=model, **settings | options
    )
    return model.getvalue()


def tekken(pattern, special=("<unk>", "<s>", "</s>", "[INST]", "[/INST]"), size=500):
    """The content of a tekken.json with 24 special tokens, and more trained ones than its model uses."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    vocab = byte_level_tokenizer(size=540).get_vocab(with_added_tokens=False)
    trained = [bytes(map(byte_of.get, text)) for text in sorted(vocab, key=vocab.get) if len(text) > 1]
    tokens = [*(bytes([byte]) for byte in range(256)), b" quay", *trained]  # no merge builds " quay"
    return {
        "config": {"pattern": pattern, "default_vocab_size": size, "default_num_special_tokens": 24},
        "vocab": [{"rank": i, "token_bytes": base64.b64encode(t).decode()} for i, t in enumerate(tokens)],
        "special_tokens": [{"rank": i, "token_str": t, "is_control": True} for i, t in enumerate(special)],
    }
