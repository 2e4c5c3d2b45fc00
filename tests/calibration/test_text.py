import itertools
import json
import re
import subprocess
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from calibrating import Warnings, prose
from hypothesis import given, settings
from hypothesis import strategies as st
from piping import piped
from quantizing import add_byte_tokenizer, runnable_parts, write_model
from tiny_tokenizers import byte_level_tokenizer

from blockscale.backends.cpu.device import Cpu
from blockscale.calibration.options import Options
from blockscale.calibration.text.chunks import _Encoder, calibration_chunks, with_sampler
from blockscale.calibration.text.documents import read_passages
from blockscale.calibration.text.prompts import openings
from blockscale.calibration.text.records import Conversation
from blockscale.errors import BlockscaleError
from blockscale.files.gguf.reader import read_gguf
from blockscale.files.model import Value, ValueType
from blockscale.models.source import open_model
from blockscale.progress import Observer
from blockscale.tokenizer import template_worker
from blockscale.tokenizer.tokenizer import Tokenizer

BOS, EOS, FIRST_BYTE = 1, 2, 3
CHAT = [{"role": "user", "content": "Hi?"}, {"role": "assistant", "content": "Hello."}]
TOOLS = [{"type": "function", "function": {"name": "weigh"}}]
CALL = {"function": {"name": "weigh", "arguments": '{"sacks": 3}'}}
CALLING = [
    CHAT[0],
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": {"kg": 90}, "tool_call_id": "a"},
    CHAT[1] | {"reasoning_content": "Hm."},
]


def byte_model(path, edit=lambda tensors: None):
    keys, tensors = runnable_parts(layers=1)
    edit(tensors)
    return read_gguf(write_model(path, tensors, "llama", keys, add_byte_tokenizer))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return byte_model(tmp_path_factory.mktemp("bytes") / "model.gguf")


def chunks_of(model, length=64, **options):
    heard = Warnings()
    return *calibration_chunks(model, Options(**options), length, Cpu(1), heard), heard.messages


def spelled(chunk):
    return bytes(token - FIRST_BYTE for token in np.ravel(chunk) if token > EOS).decode(errors="ignore")


def documents(path, warn=pytest.fail):
    found = []
    for content, starts_document in read_passages(path, SimpleNamespace(warned=warn)):
        found.append(content if starts_document else found.pop() + content)
    return found


def saved(folder, content, name="text.jsonl", encoding="utf-8"):
    (folder / name).write_bytes(content.encode(encoding))
    return folder / name


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"id": 1, "text": "Hi"}, "Hi"),
        ({"Content": "Hi"}, "Hi"),
        ("Hi", "Hi"),
        ({"prompt": "Hi"}, "Hi"),
        ({"data": [{"text": "Hi"}]}, "Hi"),
        ({"text": "half \ud83d"}, "half \ufffd"),
        ({"messages": CHAT}, CHAT),
        (CHAT, CHAT),
        ({"messages": json.dumps(CHAT)}, CHAT),
        ({"messages": list(map(json.dumps, CHAT))}, CHAT),
        ({"Messages": [{key.title(): own for key, own in turn.items()} for turn in CHAT]}, CHAT),
        ({"system": "Be", "conversations": CHAT}, [{"role": "system", "content": "Be"}, *CHAT]),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi?"}]}, CHAT[1]]}, CHAT),
        ({"messages": [CHAT[0], {"role": "assistant", "content": None, "tool_calls": []}, CHAT[1]]}, CHAT),
        ({"conversations": [{"from": "human", "value": "Hi?"}, {"from": "gpt", "value": "Hello."}]}, CHAT),
        ({"instruction": "Hi?", "input": "", "output": "Hello."}, CHAT),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, CHAT),
        ({"question": "Hi?", "answer": "Hello."}, CHAT),
    ],
)
def test_shapes_of_record(record, expected, tmp_path):
    expected = Conversation(expected) if isinstance(expected, list) else expected
    assert documents(saved(tmp_path, f"{json.dumps(record)}\n" * 2)) == [expected] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", ["lines", "array", "indented"])
def test_ways_of_saving_json(layout, encoding, tmp_path):
    texts = [prose(words, words).strip() for words in (5, 30_000, 700, 9)]
    records = [{"text": text} for text in texts]
    lines = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    content = lines if layout == "lines" else json.dumps(records, indent=2 if layout == "indented" else None)
    assert documents(saved(tmp_path, content, "no-telling.txt", encoding)) == texts


@pytest.mark.parametrize(
    "content",
    [
        "[1] A footnote",
        "{{Infobox}}",
        '"Quoted," she said.',
        "x" * 5000,
        '{"title": "The mill", "text": "A long summary of all that follows"}\nIt stood.',
        '{"text": "a"}\n\n# The mill\n\nIt stood by the river.\n"Still," she said.',
        '{"a": 1} is how an object is written.',
        json.dumps(dict.fromkeys("abcdef", 1), indent=2) + "\n" + "It stood by the river. " * 9,
    ],
    ids=lambda content: content[:20],
)
def test_plain_text_is_not_taken_for_json(content, tmp_path):
    assert documents(saved(tmp_path, content, "text.txt")) == [content]


def test_damaged_records_are_not_taken_for_prose(tmp_path):
    with pytest.raises(BlockscaleError, match="line 3 is not valid JSON"):
        documents(saved(tmp_path, '{"text": "a"}\n{"text": "b"}\nDone.', "text.txt"))


def test_comments_and_fences_are_passed_over(tmp_path):
    assert documents(saved(tmp_path, '```jsonl\n// exported\n{"text": "a"}\n# more\n{"text": "b"}\n```')) == [
        "a",
        "b",
    ]


@pytest.mark.parametrize(
    "content",
    [
        '{"text": "a\\tb", "score": NaN}\n{"text": "c", "score": -Infinity}',
        '[{"text": "a\tb"}, {"text": "c"},]',
        '{"text": "a\tb", "tags": [",]", 2, ],}\n{"text": "c",\n}',
        '{"text": "a\\tb"},\n\ufeff{"text": "c"},',
    ],
)
def test_json_that_a_strict_parser_refuses(content, tmp_path):
    assert documents(saved(tmp_path, content)) == ["a\tb", "c"]


def test_records_without_text_are_counted(tmp_path):
    warnings = []
    assert documents(saved(tmp_path, '{"text": "a"}\n{"id": 2}\n{"text": null}'), warnings.append) == ["a"]
    assert warnings[0].endswith("left out: 2")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no text"),
        (" \r\n\n", "holds no text"),
        ("[]", "holds no text"),
        ('{"id": 1}', "no record with text"),
        ('{"text": "a"}\n\n{"text": "b\n{"text": "c"}', "line 3 is not valid JSON"),
        ("PK\3\4\0\0\xff" * 9, "not plain text"),
    ],
)
def test_refusals(model, content, message, tmp_path):
    with pytest.raises(BlockscaleError, match=message):
        chunks_of(model, text=saved(tmp_path, content))


FIELDS = st.sampled_from(
    ["text", "messages", "role", "content", "prompt", "completion", "data", "from", "tools", "tool_calls"]
)
VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=4),
    lambda v: st.lists(v) | st.dictionaries(FIELDS, v),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(VALUES, max_size=3), st.integers(0, 200))
def test_any_json_gives_text_or_a_refusal(tmp_path_factory, records, cut):
    path = saved(tmp_path_factory.getbasetemp(), "\n".join(map(json.dumps, records))[:cut])
    try:
        assert all(passage.characters for passage in read_passages(path, Observer()))
    except BlockscaleError as error:
        assert str(path) in str(error)


def test_chats_go_through_the_template_or_else_are_plain(model, tmp_path):
    path = saved(tmp_path, json.dumps({"messages": CHAT}))
    assert spelled(chunks_of(model, text=path)[0]).replace("▁", "") == "<<Hi?>>Hello."
    metadata = {key: value for key, value in model.metadata.items() if "chat_template" not in key}
    chunks, _, warnings = chunks_of(replace(model, metadata=metadata), text=path)
    assert spelled(chunks).replace("▁", "") == "Hi?\n\nHello."
    assert "no chat template" in warnings[0]


def with_template(model, source):
    return replace(
        model, metadata=model.metadata | {"tokenizer.chat_template": Value(ValueType.STRING, source)}
    )


def rendered(model, source, records, folder):
    """All the text that calibration makes of them, and its warnings about the template."""
    path = saved(folder, "\n".join(map(json.dumps, records)))
    encoder = _Encoder(with_template(model, source), heard := Warnings())
    ids = [token for passage in read_passages(path, heard) for token in encoder.encode(passage, True)]
    return spelled(ids).replace("▁", " ").strip(), heard.messages


@pytest.mark.parametrize("packed", [lambda value: value, json.dumps], ids=["plain", "as strings"])
def test_tools_calls_and_reasoning_reach_the_template(model, packed, tmp_path):
    source = "{{ tools | tojson }}{{ messages | tojson(sort_keys=true) }}{{ add_generation_prompt }}"
    original = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level_tokenizer())
    as_text = [turn | {"content": '{"kg": 90}'} if turn["role"] == "tool" else turn for turn in CALLING]
    expected = original.apply_chat_template(as_text, TOOLS, chat_template=source, tokenize=False)
    record = {"messages": packed(CALLING), "tools": packed(TOOLS)}
    assert rendered(model, source, [record], tmp_path) == (expected, [])


def test_a_template_that_needs_content_and_real_arguments_gets_them(model, tmp_path):
    source = """{% for m in messages %}{{ m.content + ';' }}{% for call in m.tool_calls %}
        {{- call.function.arguments | items | list }}{% endfor %}{% endfor %}"""
    assert rendered(model, source, [CALLING[:2]], tmp_path) == ("Hi?;;[('sacks', 3)]", [])


def test_without_a_template_nothing_that_is_said_is_lost(model, tmp_path):
    text, _ = rendered(model, "", [{"messages": CALLING, "tools": TOOLS}], tmp_path)
    assert re.search(r"function.*Hi\?.*sacks.*kg.*Hm\..*Hello\.", text, re.DOTALL)


def test_a_template_sees_neither_the_clock_nor_chance(model, tmp_path):
    source = "{{ strftime_now('%d %b %Y %H:%M') }} {{ range(99999) | random }};"
    first, second = rendered(model, source, [CHAT[:1]] * 2, tmp_path)[0].split(";")[:2]
    assert first == second.strip() and first.startswith("15 Jan 2025 12:00")


@pytest.mark.parametrize("has_text", [True, False])
@pytest.mark.parametrize(
    "source", ["<<>>", "{% for i in range(99999) %}{{ range(99999) | max > 0 or 1 }}{% endfor %}"]
)
def test_one_process_serves_all_chats_even_if_the_template_loops(
    model, source, has_text, tmp_path, monkeypatch
):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **kw: started.append(args) or start(*args, **kw))
    monkeypatch.setattr(template_worker, "_SECONDS", 0.3)
    path = saved(tmp_path, f"{json.dumps(CHAT)}\n" * 30) if has_text else None
    chunks_of(with_template(model, source), 4, text=path, tokens=200)
    assert len(started) == 1


def test_a_chat_that_the_template_rejects_does_not_spoil_the_next(model, tmp_path):
    source = "{{ raise_exception('no system') if messages[0].role == 'system' }}<<>>"
    text, (warning,) = rendered(model, source, [[{"role": "system", "content": "Be"}], CHAT[:1]], tmp_path)
    assert text.split() == ["Be", "<<>>"] and "no system" in warning


@pytest.mark.parametrize("content", [prose(20_000), f"{json.dumps(CHAT)}\n" * 99], ids=["prose", "records"])
def test_a_pipe_gives_the_chunks_of_a_file(model, content, tmp_path):
    expected = chunks_of(model, text=saved(tmp_path, content, "text"), tokens=512)[0]
    with piped(content.encode()) as path:
        np.testing.assert_array_equal(chunks_of(model, text=path, tokens=512)[0], expected)


@pytest.mark.parametrize("words", [200, 3000, 400_000])
def test_chunks_span_the_file_and_share_nothing_with_those_held_out(model, words, tmp_path):
    path = saved(tmp_path, " ".join(f"{number:06}" for number in range(words)), "numbers.txt")
    tracemalloc.start()
    fitting, held_out, warnings = chunks_of(model, text=path, tokens=1024)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5e6
    assert (fitting.shape, held_out.shape, warnings) == ((16, 64), (4, 64), [])
    assert {*fitting[:, 0], *held_out[:, 0]} == {BOS}
    ours, theirs = (
        {int(word) for chunk in chunks for word in spelled(chunk).split("▁") if len(word) == 6}
        for chunks in (fitting, held_out)
    )
    assert theirs and not ours & theirs
    if words > 200:
        assert np.histogram(list(ours), 4, (0, words))[0].all()


@pytest.mark.parametrize("letters", [1, 4, 60, 300, 700, 1030])
def test_a_short_text_is_mostly_used_and_gets_a_warning(model, letters, tmp_path):
    fitting, held_out, (warning,) = chunks_of(
        model, text=saved(tmp_path, "a" * letters, "a.txt"), tokens=1024
    )
    assert 0.75 * (letters + 4) <= fitting.size <= letters + 4 - held_out.size
    assert bool(len(held_out)) == (letters >= 300) == ("none to check" not in warning)


def test_the_model_writes_the_same_tokens_for_the_same_seed(model):
    (first, held_out, warnings), again, other = (chunks_of(model, 128, tokens=512, seed=s) for s in (0, 0, 1))
    assert (first.shape, held_out.shape, warnings) == ((4, 128), (4, 128), [])
    np.testing.assert_array_equal(first, again[0])
    assert len({chunk.tobytes() for chunk in (*first, *held_out, *other[0])}) == 12


@pytest.mark.parametrize("favourite", [EOS, FIRST_BYTE + ord("~")])
def test_a_model_that_stops_or_loops_is_prompted_again(favourite, tmp_path):
    def obsess(tensors):
        tensors["token_embd.weight"][:, 0] = tensors["output.weight"][favourite, 0] = 100

    chunks = chunks_of(byte_model(tmp_path / "model.gguf", obsess), 128, tokens=512)[0]
    assert 0 < (chunks == favourite).mean() < 0.3


def test_openings_are_varied():
    found = list(itertools.islice(openings(np.random.default_rng(0)), 200))
    assert len({opening.text for opening in found}) > 190
    assert 0 < sum(opening.is_request for opening in found) < 30


def test_the_sampler_takes_one_chunk_in_eight(smollm):
    model = open_model(smollm)
    chunks = np.full((24, 512), 1000)
    changed = (with_sampler(model, chunks) != chunks).any(axis=1)
    assert changed.sum() == 3
    assert "SELECT" in b"".join(
        map(Tokenizer(model).token_bytes, with_sampler(model, np.tile(chunks, (2, 1))).ravel())
    ).decode(errors="replace")
    np.testing.assert_array_equal(with_sampler(model, chunks[:7]), chunks[:7])
