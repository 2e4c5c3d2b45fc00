"""A conversation as tokens, by the model's own chat template."""

import json
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from blockscale.errors import BlockscaleError, Refusal
from blockscale.files.model import Metadata
from blockscale.tokenizer.chat_template import KEY
from blockscale.tokenizer.tokenizer import Tokenizer, pattern_for

Message = Mapping[str, str]

_SECONDS = 5
_LONGEST_ADDITION = 2**20  # characters that a template may write, beyond twice the messages
_PRIVATE_USE = range(0xF0000, 0x110000)


class ChatTemplate:
    def __init__(self, metadata: Metadata, tokenizer: Tokenizer) -> None:
        entry = metadata.get(KEY)
        if not entry or not isinstance(entry.value, str) or not entry.value:
            raise Refusal(f"{tokenizer.name} has no chat template", "use `blockscale run` for plain text")
        self._source = entry.value
        self._tokenizer = tokenizer

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """The prompt for the assistant's next turn. Only the template can write control tokens."""
        match messages:
            case [_, *_] if all(map(_is_message, messages)):
                pass
            case _:
                raise BlockscaleError('give a list of messages such as {"role": "user", "content": "Hello"}')
        tokenizer = self._tokenizer
        said = "".join(text for message in messages for text in message.values())
        # In the messages, a spare character stands in for the first one of each control token.
        taken = set(said + self._source)
        spare = (char for char in map(chr, _PRIVATE_USE) if char not in taken)
        hidden = dict(zip({text[0] for text in tokenizer.control if text}, spare, strict=False))
        variables = {
            "messages": [{key: self._hide(text, hidden) for key, text in each.items()} for each in messages],
            "add_generation_prompt": True,
            "tools": None,
            "bos_token": "" if tokenizer.bos is None else tokenizer.tokens[tokenizer.bos],
            "eos_token": "" if tokenizer.eos is None else tokenizer.tokens[tokenizer.eos],
        }
        text = self._render(variables, 2 * len(said) + _LONGEST_ADDITION)
        ids = tokenizer.encode(text, special=True, stand_ins={ord(new): old for old, new in hidden.items()})
        return tokenizer.with_prefix(ids)

    def _hide(self, text: str, hidden: Mapping[str, str]) -> str:
        control = self._tokenizer.control
        starts = {match.start() for match in re.finditer(f"(?={pattern_for(control, text)})", text)}
        # The text that follows could complete a token that this one ends in the middle of.
        end = len(text.rstrip())
        for start in range(max(0, end - max(map(len, control), default=0)), end):
            if text[start] in hidden and any(token.startswith(text[start:end]) for token in control):
                starts.add(start)
        return "".join(hidden.get(char, "") if index in starts else char for index, char in enumerate(text))

    def _render(self, variables: dict[str, Any], longest: int) -> str:
        request = {"template": self._source, "variables": variables, "longest": longest, "seconds": _SECONDS}
        command = [sys.executable, "-P", str(Path(__file__).with_name("template_sandbox.py"))]
        try:
            done = subprocess.run(
                command, input=json.dumps(request).encode(), capture_output=True, timeout=_SECONDS, check=True
            )
            reply = json.loads(done.stdout)
        except subprocess.TimeoutExpired:
            reply = {"error": f"it runs for more than {_SECONDS} seconds"}
        except subprocess.CalledProcessError as error:
            last_line = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            reply = {"error": last_line or f"its process ended with status {error.returncode}"}
        if "error" in reply:
            raise Refusal(
                f"the chat template of {self._tokenizer.name} failed: {reply['error']}",
                "change the messages, or write the prompt yourself for `blockscale run --parse-special`",
            )
        return reply["text"]


def _is_message(message: object) -> bool:
    return (
        isinstance(message, Mapping)
        and message.keys() >= {"role", "content"}
        and all(isinstance(text, str) for text in message.values())
    )
