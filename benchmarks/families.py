"""Each newer kind of layer beside a native build of llama.cpp, on one Q4_0 file. Needs `llama-cpp-python`.

python benchmarks/families.py [NAME ...]
"""

import sys
from collections.abc import Iterator
from functools import partial

from inference import SHORT, Ours, Theirs, faster, median_rates, prefill_rate, stepping_rate
from measuring import TARGET_HEADER, print_table
from synthetic import FAMILIES, PURE, gguf

PROMPT, PROMPTS = 512, 3
# Decoding is bound by memory, whose speed drifts on a shared machine: so the two take many short turns.
STEPS, TURNS = 8, 25


def rows(name: str) -> Iterator[tuple]:
    runners = [kind(gguf(name, "Q4_0", **PURE)) for kind in (Ours, Theirs)]
    for runner in runners:
        prefill_rate(runner, SHORT)
    decoding = [partial(stepping_rate, runner, STEPS) for runner in runners]
    yield faster(f"{name}, decode", *median_rates(decoding, TURNS), 1.0)
    prefilling = [partial(prefill_rate, runner, PROMPT) for runner in runners]
    yield faster(f"{name}, prefill {PROMPT}", *median_rates(prefilling, PROMPTS), 1.0)


if __name__ == "__main__":
    print_table(TARGET_HEADER, (row for name in sys.argv[1:] or FAMILIES for row in rows(name)))
