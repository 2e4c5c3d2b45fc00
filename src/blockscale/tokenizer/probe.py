"""Short texts through the source's tokenizer, run by `tokenizers`, and through the one in the metadata.

Building either whole would take longer than quantizing a small model. But BPE can only make tokens that occur
in its text, so both are built from those alone, and from the merges that make them.
"""

import json
import re
import unicodedata
from dataclasses import asdict, dataclass, replace

import tokenizers

from blockscale.files.model import Metadata, Model, Value
from blockscale.tokenizer.byte_level_codec import token_bytes
from blockscale.tokenizer.checkpoint.byte_level import spelled
from blockscale.tokenizer.checkpoint.sentencepiece import BYTE_TOKEN
from blockscale.tokenizer.checkpoint.source import Added, Source
from blockscale.tokenizer.checkpoint.tokenizer_json import Json, Pairs, merges_by_rank
from blockscale.tokenizer.tokenizer import Tokenizer, pattern_for
from blockscale.tokenizer.vocabulary import PREFIX, SPACE_MARK

_TEXTS = (
    "The cat", " the end ", "a  b   c", "      x", "a\nb\n\nc", " \n \t\r\n", "it's I'LL", "McDonald HTTP",
    "1234567", "a 12  3", "3.50, -7%", "٣½²", "f(x) == y;\n", "a/b//\n/", "<a>...", "$5_a",
    "café naïve", "cafe\u0301", "\u212b ﬁ \uff21", "a\u00a0b\u3000", "ещё Да", "水車を挽く。",
    "물레 \u1112\u1161", "नमस्ते", "ข้าว", "سَلام", "🌾\u200d🙂",
)  # fmt: skip
_SAMPLES = 12  # of the trained tokens, and of the kinds of added ones
_LONGEST_SAMPLE = 48


@dataclass(frozen=True)
class Difference:
    text: str
    ours: list[str]
    theirs: list[str]

    def __str__(self) -> str:
        text = repr(self.text) if unicodedata.is_normalized("NFC", self.text) else ascii(self.text)
        return f"{text} gives {self.ours} where transformers gives {self.theirs}"


class Unreadable(Exception):
    """`tokenizers` rejects the source."""


class Probe:
    def __init__(self, source: Source, words: list[str], size: int) -> None:
        """`words` are trained tokens that the texts should hold."""
        self._source = source
        added = {token.content: token for token_id, token in source.added.items() if token_id < size}
        added |= {text: Added(text) for text in sorted(source.unbroken - added.keys())}
        self._texts = [*self._word_texts(words), *self._added_texts(added), *_TEXTS]
        self._texts += self._word_texts(self._sample_words())
        try:
            self._reach = self._reachable()
            self._expected = self._source_ids(size)
        except BaseException as error:
            # A panic in Rust is no Exception, and its class cannot be imported.
            if isinstance(error, Exception) or type(error).__name__ == "PanicException":
                raise Unreadable(str(error)) from error
            raise

    def differences(self, metadata: Metadata) -> list[Difference]:
        tokens = metadata[PREFIX + "tokens"].value
        kept = [token_id for token_id, text in enumerate(tokens) if text in self._reach]
        ours = Tokenizer(Model(self._source.path.name, self._reduced(metadata, kept), [], []))
        found = []
        for text, theirs in zip(self._texts, self._expected, strict=True):
            if (ids := [kept[token] for token in ours.encode(text, special=True)]) != theirs:
                found.append(Difference(text, *([tokens[i] for i in each] for each in (ids, theirs))))
        return found

    def _sample_words(self) -> list[str]:
        source = self._source
        texts = list(source.ids)
        words = texts[:: -max(1, len(texts) // _SAMPLES)]
        if not source.is_byte_level:
            # Merging by score may reach these where merging by a list, or word by word, does not.
            made = set(map("".join, source.merges)) if source.scores is None else source.ids
            trained = [t for t, i in source.ids.items() if len(t) > 1 and i not in source.added]
            words += [text for text in trained if text not in made and not BYTE_TOKEN.fullmatch(text)][
                -_SAMPLES:
            ]
            words += [text for text in trained if SPACE_MARK in text[1:]][:_SAMPLES]
        return [
            word for word in words if source.ids[word] not in source.added and not BYTE_TOKEN.fullmatch(word)
        ]

    def _word_texts(self, words: list[str]) -> list[str]:
        if self._source.is_byte_level:
            return [token_bytes(word).decode(errors="ignore")[:_LONGEST_SAMPLE] for word in words]
        return [word.replace(SPACE_MARK, " ")[:_LONGEST_SAMPLE] for word in words]

    def _added_texts(self, added: dict[str, Added]) -> list[str]:
        """One token of each kind, in several surroundings."""
        source = self._source
        special = [text for text, token in added.items() if token.special]
        plain = "\0".join(text for text, token in added.items() if not token.special)
        holds_special = re.compile(pattern_for(special, plain))
        kinds: dict[object, str] = {}
        for text, token in added.items():
            overlaps = not token.special and bool(holds_special.search(text))
            traits = text in source.ids, text in source.unbroken, SPACE_MARK in text, " " in text, overlaps
            flags = token.special, token.normalized, token.lstrip, token.rstrip, token.single_word
            if text in source.ids and not token.special and not source.is_byte_level:
                text = text.replace(SPACE_MARK, " ")
            if len(text) <= _LONGEST_SAMPLE:
                kinds.setdefault(
                    (
                        flags,
                        traits,
                        text[-1].isalpha(),
                        text.isascii(),
                        unicodedata.is_normalized("NFC", text),
                    ),
                    text,
                )
        texts = []
        for text in list(kinds.values())[: 4 * _SAMPLES]:
            texts += [f"{text}go", f"{text} go", f"a {text}", f"a{text}\n"]
            texts += [f"{text}\u0301"] * text[-1].isalpha()
            if not unicodedata.is_normalized("NFD", text):
                texts.append(unicodedata.normalize("NFD", text))
        return texts

    def _reachable(self) -> set[str]:
        """Every string that either side could make a token of."""
        source = self._source
        normalizer = self._built({}, []).normalizer
        forms = {*self._texts, *(unicodedata.normalize("NFC", text) for text in self._texts)}
        forms |= {normalizer.normalize_str(text) for text in self._texts} if normalizer else set()
        # Text that follows an added token may gain a space, and text before one may lose some.
        if source.is_byte_level:
            space, words = spelled(b" "), {spelled(form.encode()) for form in forms}
        else:
            space, words = SPACE_MARK, {form.replace(" ", SPACE_MARK) for form in forms}
        parts = {word[i:j] for word in words for i in range(len(word)) for j in range(i, len(word) + 1)}
        reach = parts | {space + part for part in parts} | {f"<0x{byte:02X}>" for byte in range(256)}
        everything = "\0".join(forms)
        for text in (*source.unbroken, *(token.content for token in source.added.values())):
            if (spaced := text.replace(SPACE_MARK, " ")) in everything or text in everything:
                reach |= {text, spaced}
        return reach

    def _source_ids(self, size: int) -> list[list[int]]:
        source = self._source
        unknown = source.options.get("unk_token")
        ids = {text: source.ids[text] for text in (*self._reach, unknown) if text in source.ids}
        ids = {text: token_id for text, token_id in ids.items() if token_id < size}
        merges: Pairs = [(a, b) for a, b in source.merges if a + b in ids and a in ids and b in ids]
        if source.scores is not None:
            pieces = sorted(ids.keys() - {token.content for token in source.symbols}, key=ids.__getitem__)
            merges = merges_by_rank({text: -source.scores[ids[text]] for text in pieces})
        theirs = self._built({text: place for place, text in enumerate(ids)}, merges)
        for token_id, token in source.added.items():
            if token.content in self._reach and token_id < size:
                theirs.add_tokens([tokenizers.AddedToken(**asdict(token))])
                ids[token.content] = token_id
        id_of = {theirs.token_to_id(text): token_id for text, token_id in ids.items()}
        return [[id_of[token] for token in theirs.encode(text).ids] for text in self._texts]

    def _built(self, vocab: dict[str, int], merges: Pairs) -> tokenizers.Tokenizer:
        source = self._source
        model: Json = source.options | {
            "type": "BPE",
            "vocab": vocab,
            "merges": merges,
            "dropout": None,
        }
        splitters = source.splitters
        if unbroken := sorted(source.unbroken & vocab.keys(), key=len, reverse=True):
            pattern = {"Regex": "|".join(map(re.escape, unbroken))}
            splitters = [
                *splitters,
                {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False},
            ]
            model["ignore_merges"] = True
        definition = {
            "normalizer": {"type": "Sequence", "normalizers": source.normalizers},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
            "model": model,
        }
        return tokenizers.Tokenizer.from_str(json.dumps(definition))

    def _reduced(self, metadata: Metadata, kept: list[int]) -> Metadata:
        reduced = {key: entry for key, entry in metadata.items() if not key.endswith(("_id", "_ids"))}
        for key in (PREFIX + "tokens", PREFIX + "token_type", PREFIX + "scores"):
            if entry := metadata.get(key):
                reduced[key] = replace(entry, value=[entry.value[token_id] for token_id in kept])
        if entry := metadata.get(PREFIX + "merges"):
            merges = [merge for merge in entry.value if merge.replace(" ", "") in self._reach]
            reduced[PREFIX + "merges"] = replace(entry, value=merges)
        if (entry := metadata.get(PREFIX + "unknown_token_id")) and entry.value in kept:
            reduced[PREFIX + "unknown_token_id"] = Value(entry.type, kept.index(entry.value))
        return reduced
