"""The command line that repeats a call of `quantize_model`."""

import inspect
import shlex
from collections.abc import Callable, Mapping
from typing import Any

_LEAVE_THE_BYTES_ALONE = (
    "statistics",
    "save_mix",
    "report",
    "threads",
    "ray",
    "dry_run",
    "force",
    "observer",
)
_SHORT_FLAGS = {"output": "-o", "preset": "-t"}


def command_line(function: Callable[..., object], arguments: Mapping[str, Any]) -> str:
    """Each of the function's parameters, after the source, is the flag of that name."""
    source = str(arguments["source"])
    words = ["blockscale", "quantize", f"./{source}" if source.startswith("-") else source]
    for name, parameter in list(inspect.signature(function).parameters.items())[1:]:
        value, flag = arguments[name], _SHORT_FLAGS.get(name, f"--{name.replace('_', '-')}")
        if name in _LEAVE_THE_BYTES_ALONE or value == parameter.default:
            continue
        if isinstance(value, Mapping):
            value = [f"{pattern}={type_name}" for pattern, type_name in value.items()]
        if value is True:
            words.append(flag)
        elif not isinstance(value, list | tuple):
            words += flag, str(value)
        elif name == "types":
            words += flag, ",".join(value)
        else:
            words += (word for item in value for word in (flag, item))
    return shlex.join(words)
