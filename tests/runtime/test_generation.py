import random
from types import SimpleNamespace

import pytest

from blockscale.runtime.generation import Generation


def generation(pieces, stop=(), stop_tokens=(), max_tokens=None):
    detokenizer = SimpleNamespace(push=pieces.__getitem__, finish=str)
    return Generation((i for i in range(len(pieces))), detokenizer, stop_tokens, stop, max_tokens)


def test_a_stop_string_is_found_however_the_text_is_split():
    rng = random.Random(0)
    for _ in range(500):
        pieces = ["".join(rng.choices("ab", k=rng.randrange(4))) for _ in range(6)]
        stop = "".join(rng.choices("ab", k=rng.randrange(1, 5)))
        before, found, _ = "".join(pieces).partition(stop)
        stream = generation(pieces, stop)
        assert ("".join(stream), stream.stop_reason) == (before, "stop" if found else "context")


def test_only_a_possible_stop_string_is_held_back():
    assert list(generation(["one E", "N", "d", "END"], ["END"])) == ["one ", "ENd"]


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop_tokens": {2}}, "ab", "end"),
        ({"max_tokens": 1}, "a", "max_tokens"),
        ({"max_tokens": 0}, "", "max_tokens"),
    ],
)
def test_other_ends(options, text, reason):
    stream = generation("abcd", **options)
    assert (stream.text, stream.stop_reason) == (text, reason)
