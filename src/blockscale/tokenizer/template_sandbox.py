"""A program that renders one chat template: a JSON request on stdin, a JSON reply on stdout.

jinja2's sandbox keeps a template away from Python, but not from endless loops or huge strings.
A process of its own can be limited in both.
"""

import json
import resource
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MEMORY_LIMIT = 2**29


class _GenerationBlock(Extension):
    """transformers' mark around the assistant's text, which only matters in training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _render(template: str, variables: dict[str, Any], longest: int) -> str:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationBlock]
    )
    environment.filters["tojson"] = _to_json
    helpers = {
        "raise_exception": _raise_exception,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    parts = []
    for part in environment.from_string(template).generate(variables | helpers):
        parts.append(part)
        longest -= len(part)
        if longest < 0:
            raise TemplateError("it writes too much text")
    return "".join(parts)


def _main() -> None:
    request = json.load(sys.stdin)
    # The limit on CPU time ends this process even if its parent is killed.
    for kind, limit in (resource.RLIMIT_AS, _MEMORY_LIMIT), (resource.RLIMIT_CPU, 2 * request.pop("seconds")):
        with suppress(ValueError, OSError):  # a lower limit is in force, or the system has none
            resource.setrlimit(kind, (limit, limit))
    try:
        reply = {"text": _render(**request)}
    except MemoryError:
        reply = {"error": "it needs too much memory"}
    except Exception as error:
        reply = {"error": str(error)[:300]}
    json.dump(reply, sys.stdout)


if __name__ == "__main__":
    _main()
