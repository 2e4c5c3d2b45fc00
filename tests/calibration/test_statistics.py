"""Whose statistics a file holds, and what may be in it."""

import hashlib
import json
import math
import random
import shutil
from functools import partial

import pytest
from calibrating import Warnings, calibrate, write_text
from piping import piped
from quantizing import types

from blockscale import BlockscaleError, quantize_model
from blockscale.executor import Threads
from blockscale.files.gguf.reader import read_gguf
from blockscale.files.model import Value, ValueType
from blockscale.planning.gguf.planner import copying_job
from blockscale.planning.job import Destination
from blockscale.progress import Observer
from blockscale.writing.run import run_job

TARGET = {"target_bpw": 6, "types": "q4_0_rocmfp4,q8_0"}
Q = "blk.0.attn_q.weight"


@pytest.fixture(scope="module")
def made(source, text, tmp_path_factory):
    """A statistics file, and the output that was made with it."""
    path = tmp_path_factory.mktemp("made") / "statistics.json"
    result = calibrate(source, path.parent, text, calibration_tokens=256, seed=3, statistics=path, **TARGET)
    return path, result.files[0]


@pytest.fixture
def reuse(source, made, tmp_path):
    def run(model=source, statistics=made[0], **options):
        return quantize_model(
            model, tmp_path / "out.gguf", statistics=statistics, threads=1, **TARGET | options
        )

    return run


def with_metadata(source, path, key, change):
    model = read_gguf(source)
    model.metadata[key] = change(model.metadata.get(key))
    return run_job(copying_job(model, Destination(path)), Threads(1), Observer(), force=True).files[0]


def test_without_the_text_flags_its_own_tokens_are_used(reuse, made, tmp_path):
    result = reuse(report=tmp_path / "report.html")
    assert result.files[0].read_bytes() == made[1].read_bytes()
    assert "--statistics statistics.json" in (tmp_path / "report.html").read_text()


def test_a_checkpoint_shares_the_statistics_of_its_gguf(reuse, source, made):
    result = reuse(source.with_suffix(""), dry_run=True)
    assert {tensor.name: tensor.type.lower() for tensor in result.tensors} == types(made[1])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"seed": 0}, r"--seed \(it has 3\)"),
        ({"calibration_tokens": 16384}, r"--calibration-tokens \(it has 256\)"),
    ],
)
def test_a_flag_that_differs_is_named(reuse, options, named):
    with pytest.raises(BlockscaleError, match=f"differs in {named};"):
        reuse(**options)


def test_the_text_counts_by_its_content(reuse, text, tmp_path):
    with pytest.raises(BlockscaleError, match="differs in --calibration-text;"):
        reuse(calibration_text=write_text(tmp_path, 2999))
    reuse(calibration_text=shutil.copy(text, tmp_path / "copy.txt"), dry_run=True)


@pytest.mark.parametrize(
    ("key", "change", "named"),
    [
        ("merges", lambda old: Value(old.type, list(old.value)[:-1], old.item_type), "the merges"),
        (
            "tokens",
            lambda old: Value(old.type, [*list(old.value)[:-1], "new"], old.item_type),
            "the vocabulary",
        ),
        ("bos_token_id", lambda _: Value(ValueType.UINT32, 7), "the BOS token"),
        ("add_bos_token", lambda old: Value(ValueType.BOOL, not (old and old.value)), "whether BOS is added"),
    ],
)
def test_what_differs_in_the_tokenizer_is_named(reuse, source, key, change, named, tmp_path):
    with pytest.raises(BlockscaleError, match=f"differs in {named};"):
        reuse(with_metadata(source, tmp_path / "other.gguf", f"tokenizer.ggml.{key}", change))


def test_a_pipe_gives_the_statistics_of_a_file(reuse, text, made, tmp_path):
    options = {"statistics": tmp_path / "fresh.json", "calibration_tokens": 256, "seed": 3, "dry_run": True}
    with piped(text.read_bytes()) as pipe:
        reuse(calibration_text=pipe, **options)
    assert options["statistics"].read_bytes() == made[0].read_bytes()


def test_other_metadata_may_differ(reuse, source, tmp_path):
    licence = Value(ValueType.STRING, "mit")
    reuse(with_metadata(source, tmp_path / "other.gguf", "general.license", lambda _: licence), dry_run=True)


def test_warnings_about_the_text_come_with_its_tokens(source, tmp_path):
    run = partial(
        quantize_model, source, tmp_path / "out.gguf", statistics=tmp_path / "kept.json", force=True
    )
    (warning,) = run(calibration_text=write_text(tmp_path, 20)).warnings
    assert run(calibrate=True, observer=(observer := Warnings())).warnings == (warning,)
    assert observer.messages == [warning]


def forged(original, path, place, value):
    """With one value changed, and a checksum to match."""
    content = inner = json.loads(original.read_text())
    del content["checksum"]
    for step in place[:-1]:
        inner = inner[step]
    inner[place[-1]] = value
    checksum = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    path.write_text(json.dumps(content | {"checksum": checksum}))
    return path


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        *(
            (("chunks", 0, 5), token, "no id from 0")
            for token in (-1, 10**6, 2**70, 1.5, True, "7", None, [1])
        ),
        (("held_out", 0, 0), 10**6, "no id from 0"),
        (("chunks",), [], "no chunks"),
        (("chunks",), [1, 2], "no chunks"),
        (("chunks",), [[]], "one length"),
        (("chunks",), [[1] * 100_000], "one length"),
        (("held_out", 0), [1, 2], "one length"),
        *((("costs", Q, "q8_0"), cost, "no number from 0") for cost in (-1, 1e308, math.nan, "1", 10**400)),
        (("costs", Q), {"q8_0": 1.0}, "no cost for"),
        (("costs", "absent"), {}, "no tensor of the model"),
        (("costs",), [], "no table of costs"),
        (("surveyed",), [[]], "no list of types"),
        (("warnings",), [1], "not texts"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_contents_out_of_range_are_refused_whatever_the_checksum(reuse, made, place, value, cause, tmp_path):
    path = forged(made[0], tmp_path / "forged.json", place, value)
    before = path.read_bytes()
    with pytest.raises(BlockscaleError, match=rf"forged\.json is damaged: .*{cause}"):
        reuse(statistics=path)
    assert path.read_bytes() == before


def test_any_forgery_is_refused_or_gives_a_plan(reuse, made, tmp_path):
    choices, refused = random.Random(0), 0
    for _ in range(40):
        inner, place = json.loads(made[0].read_text()), []
        while not place or (isinstance(inner, dict | list) and inner and choices.random() < 0.7):
            place.append(choices.choice(list(inner) if isinstance(inner, dict) else range(len(inner))))
            inner = inner[place[-1]]
        value = choices.choice([None, 0, -1, 1e30, 2**64, "", "q8_0", [], [[]], {}, {"a": {}}])
        try:
            reuse(statistics=forged(made[0], tmp_path / "forged.json", place, value), dry_run=True)
        except BlockscaleError as error:
            refused += 1
            assert "forged.json" in str(error)
    assert refused > 20


def test_other_settings_are_refused(reuse, source, tmp_path):
    changed = with_metadata(
        source, tmp_path / "other.gguf", "llama.rope.freq_base", lambda v: Value(v.type, 9.0)
    )
    with pytest.raises(BlockscaleError, match="the architecture's settings"):
        reuse(changed)
