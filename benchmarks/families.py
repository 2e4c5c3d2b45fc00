"""Each newer kind of layer beside a native build of llama.cpp, on one Q4_0 file. Needs `llama-cpp-python`.

python benchmarks/families.py [NAME ...]
"""

import sys
from collections.abc import Iterator
from functools import partial

from inference import PURE, Ours, Theirs, decode_rate, faster, median_rates, prefill_rate
from measuring import TARGET_HEADER, print_table
from synthetic import FAMILIES, gguf

PROMPT, ROUNDS = 512, 5


def rows(name: str) -> Iterator[tuple]:
    runners = [kind(gguf(name, "Q4_0", **PURE)) for kind in (Ours, Theirs)]
    for what, measure in (
        ("decode", decode_rate),
        (f"prefill {PROMPT}", partial(prefill_rate, count=PROMPT)),
    ):
        for runner in runners:
            measure(runner)
        yield faster(
            f"{name}, {what}", *median_rates([partial(measure, own) for own in runners], ROUNDS), 1.0
        )


if __name__ == "__main__":
    print_table(TARGET_HEADER, (row for name in sys.argv[1:] or FAMILIES for row in rows(name)))
