"""A model with its tokenizer: text in, and text or logits out."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.progress import Observer
from blockscale.runtime.decoding import decode
from blockscale.runtime.defaults import model_defaults
from blockscale.runtime.engine import Engine, Session, load_engine
from blockscale.runtime.generation import Generation
from blockscale.runtime.prompts import blocks_of, encode_prompt, too_long
from blockscale.runtime.sampling import Sampling, check_count
from blockscale.runtime.stop_texts import StopTexts
from blockscale.tokenizer.channels import ChannelDetokenizer, channels_of
from blockscale.tokenizer.chat_prompt import ChatTemplate, Message, Tool
from blockscale.tokenizer.tokenizer import Detokenizer, Tokenizer

Prompt = str | Sequence[int] | np.ndarray

_DEFAULT_CONTEXT = 4096
_LEAST_ROOM = 1024  # tokens after a prompt, below which a default context grows


def load(
    source: str | Path,
    *,
    revision: str | None = None,
    context: int | None = None,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> "LanguageModel":
    """Load a GGUF, a checkpoint folder or a hub model. `progress` gets the bytes done and their total.

    `context` bounds a prompt and its continuation together: by default 4096 tokens, and more for a long
    prompt, up to the model's trained length.
    """
    if context is not None:
        check_count("the context", context, 1)
    observer = _Counting(progress) if progress else None
    return LanguageModel(load_engine(source, revision=revision, threads=threads, observer=observer), context)


class _Counting(Observer):
    def __init__(self, report: Callable[[int, int], None]) -> None:
        self._report = report

    def started(self, stage: str, done: int, total: int) -> None:
        self._done, self._total = done, total

    def advanced(self, weights: int) -> None:
        self._done += weights
        self._report(self._done, self._total)


class LanguageModel:
    """`sampling` stands for temperature, top_k, top_p, min_p, repeat_penalty, repeat_last_n and seed.

    Their defaults, and that of `stop`, are the model's own where it has any.
    """

    def __init__(self, engine: Engine, context: int | None = None) -> None:
        trained = engine.network.context_length
        self.context = context or min(trained, _DEFAULT_CONTEXT)
        self._longest, self._defaults = context or trained, model_defaults(engine.model.metadata)
        self.notes = [*engine.model.notes, *engine.model.warnings, *self._defaults.notes]
        if self.context > trained:
            self.notes.append(f"the model was trained on {trained:,} tokens, and gets worse beyond")
        self._engine = engine
        self._tokenizer = Tokenizer(engine.model)
        self._template = ChatTemplate(engine.model.metadata, self._tokenizer)
        # The last generation's cache and the tokens in it. A running generation has taken it out.
        self._idle: list[tuple[Session, list[int]]] = [(engine.session(self.context), [])]

    def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        """With BOS and EOS if the model asks for them. `special` recognises control tokens in the text."""
        return (
            self._tokenizer.with_prefix(self._tokenizer.encode(text, special=special))
            + self._tokenizer.suffix
        )

    def detokenize(self, tokens: Sequence[int] | np.ndarray) -> str:
        """Control tokens give no text."""
        detokenizer = Detokenizer(self._tokenizer, starts_text=True)
        return "".join(map(detokenizer.push, self._checked(tokens))) + detokenizer.finish()

    def logits(self, prompt: Prompt) -> np.ndarray:
        """[tokens, vocabulary] of float32. Row i predicts the token after token i."""
        tokens = self._prompt_tokens(prompt)
        return self._engine.logits(self._engine.session(len(tokens)).feed(tokens))

    def generate(
        self,
        prompt: Prompt,
        *,
        special: bool = False,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        **sampling: Any,
    ) -> Generation:
        """Continue text or token ids. `special` recognises control tokens in the text."""
        sampler = self._defaults.sampling.changed(sampling, ["special", "max_tokens", "stop"])
        return self._generation(self._prompt_tokens(prompt, special), None, max_tokens, stop, sampler)

    def chat(
        self,
        messages: Sequence[Message],
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        tools: Sequence[Tool] | None = None,
        **sampling: Any,
    ) -> Generation:
        """The assistant's reply to messages such as {"role": "user", "content": "Hello"}.

        `tools` are JSON schemas, for the model's template.
        """
        sampler = self._defaults.sampling.changed(sampling, ["max_tokens", "stop", "tools"])
        match messages:
            case [*_, {"content": str(text)}] if len(text) > self._longest:
                self._prompt_tokens(text)  # it refuses a huge message without tokenizing all of it
        tokens = self._prompt_tokens(self._template.encode(messages, tools))
        return self._generation(tokens, self._template.source(tools is not None), max_tokens, stop, sampler)

    def generate_batch(
        self, prompts: Sequence[Prompt], *, max_tokens: int, ignore_end: bool = False, **sampling: Any
    ) -> list[list[int]]:
        """The new tokens for each prompt, made side by side. `ignore_end` writes on past stop tokens.

        All end when the longest prompt's continuation fills the context.
        """
        if isinstance(prompts, str):
            raise BlockscaleError("generate_batch takes a list of prompts; use generate for one")
        check_count("max_tokens", max_tokens)
        sampler = self._defaults.sampling.changed(sampling, ["max_tokens", "ignore_end"])
        starts = [self._prompt_tokens(prompt) for prompt in prompts]
        results: list[list[int]] = [[] for _ in starts]
        longest = max(map(len, starts), default=self.context)
        session = self._engine.session(min(longest + max_tokens, self.context), len(starts))

        def choose(own: Callable[[np.ndarray], int], logits: np.ndarray) -> int | None:
            token = own(logits)
            return token if ignore_end or token not in self._tokenizer.stop_tokens else None

        randoms = np.random.default_rng(sampler.seed).spawn(len(starts))
        chooser = partial(sampler.chooser, suppressed=self._tokenizer.suppressed)
        choosers = [partial(choose, own) for own in map(chooser, starts, randoms)]
        for chosen in decode(session, starts, choosers):
            for row, token in chosen.items():
                results[row].append(token)
        return results

    def _checked(self, tokens: Sequence[int] | np.ndarray) -> list[int]:
        if np.asarray(tokens, object).ndim != 1 or any(map(np.ndim, tokens)):
            raise BlockscaleError("token ids must be a flat list of whole numbers")
        return self._engine.network.checked_tokens(tokens).tolist()

    def _prompt_tokens(self, prompt: Prompt, special: bool = False) -> list[int]:
        tokenizer = self._tokenizer
        longest = max(self._longest, self.context)
        if isinstance(prompt, str):
            tokens = encode_prompt(tokenizer, blocks_of(prompt), special, longest)
        elif len(tokens := self._checked(prompt)) > longest:
            raise too_long("the prompt", f"{len(tokens):,}", longest)
        if len(tokens) + _LEAST_ROOM > self.context:
            self.context = min(longest, len(tokens) + _DEFAULT_CONTEXT)
        if tokens:
            return tokens
        if tokenizer.bos is None:
            raise BlockscaleError(
                f"the prompt is empty, and {tokenizer.name} has no start token; give some text"
            )
        return [tokenizer.bos]

    def _generation(
        self,
        prompt: list[int],
        template: str | None,  # if the prompt is for a reply
        max_tokens: int | None,
        stop: str | Sequence[str],
        sampler: Sampling,
    ) -> Generation:
        if max_tokens is not None:
            check_count("max_tokens", max_tokens)
        detokenizer = Detokenizer(self._tokenizer, starts_text=template is not None)
        if channels := channels_of(template or self._template.source(), self._tokenizer):
            detokenizer = ChannelDetokenizer(self._tokenizer, channels, prompt)
        stop_texts = StopTexts(self._defaults.stop if stop == () else stop, self._tokenizer, prompt)
        ends = self._tokenizer.stop_tokens if template is None else self._tokenizer.reply_ends(template)
        return Generation(self._sampled(prompt, sampler), detokenizer, ends, stop_texts, max_tokens)

    def _sampled(self, prompt: list[int], sampler: Sampling) -> Generator[int, None, None]:
        try:
            session, held = self._idle.pop()
        except IndexError:
            session = None
        if not session or session.context != self.context:
            session, held = self._engine.session(self.context), []
        # Recurrent layers cannot rewind, so the cache serves only a prompt that extends it.
        if len(held) >= len(prompt) or prompt[: len(held)] != held:
            session.reset()
        held = list(prompt)
        choose = sampler.chooser(prompt, np.random.default_rng(sampler.seed), self._tokenizer.suppressed)
        try:
            for chosen in decode(session, [prompt[session.lengths[0] :]], [choose]):
                yield chosen[0]
                held.append(chosen[0])
        except GeneratorExit:  # any other exception may have left the cache half written
            self._idle = [(session, held)]
            raise
