"""Wherever a run is killed, repeating it gives what an unbroken run gives, and nothing else.

A calibrated run has hundreds of points, of which a sample is tried unless EVERY_KILL=1.
"""

import itertools
import os
import shutil
from functools import partial

import pytest
import torch
from calibrating import Stages, prose
from killing import killed_at
from tiny_models import tiny_model
from tiny_tokenizers import byte_level_tokenizer

from blockscale import BlockscaleError, quantize_model
from blockscale.jobs.export import export_model
from blockscale.progress import Observer

CALIBRATED = {"calibration_tokens": 32, "report": "side/report.html", "statistics": "statistics.json"}
CASES = {
    "plain": {"preset": "NVFP4"},
    "split": {"split_max_size": "30kB"},
    "split over old files": {"split_max_size": "30kB", "force": True},
    "safetensors": {"container": "safetensors", "preset": "MXFP4"},
    "size target": {
        "target_bpw": 6,
        "types": "q4_0_rocmfp4,q8_0",
        "split_max_size": "30kB",
        "save_mix": "mix.txt",
    }
    | CALIBRATED,
    "calibrated safetensors": {"container": "safetensors", "preset": "MXFP4"} | CALIBRATED,
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    tiny_model("llama", num_hidden_layers=1).to(torch.bfloat16).save_pretrained(folder)
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "text.txt").write_text(prose(200))
    return folder


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("blockscale.calibration.estimate._flops_per_second", lambda _: 1e9)
    monkeypatch.setattr("os.fsync", lambda _: None)  # which a kill does not need
    monkeypatch.chdir(tmp_path)
    (tmp_path / "side").mkdir()
    return tmp_path


def command(source, case, **more):
    options = CASES[case] | ({"calibration_text": source / "text.txt"} if "report" in CASES[case] else {})
    return partial(quantize_model, source, "out", threads=1, **options | more)


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def empty(folder):
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    (folder / "side").mkdir()


def kills(folder, run, old_files=(), stride=1):
    """Gives each point in turn, once the folder is as a kill there leaves it."""
    for point in itertools.count(0, stride):
        empty(folder)
        for path in old_files:
            path.write_bytes(b"old")
        if not killed_at(point, folder, run):
            assert point > 10
            return
        yield point


def kill_once_named(folder, run, name):
    assert killed_at(0, folder, run, once=name.exists)


@pytest.mark.parametrize("case", CASES)
def test_the_repeat_completes_the_run(source, folder, case):
    run = command(source, case)
    result, expected = run(), contents(folder)
    assert (len(result.files) > 1) == ("split_max_size" in CASES[case])
    stride = 9 if result.calibration and not os.environ.get("EVERY_KILL") else 1
    for point in kills(folder, run, result.files if "force" in CASES[case] else (), stride):
        assert run() == result, point
        assert contents(folder) == expected, point
    if "force" not in CASES[case]:
        with pytest.raises(BlockscaleError, match="already exists"):
            run()


def test_export_is_completed_too(source, folder, tmp_path_factory):
    (model,) = quantize_model(source, tmp_path_factory.mktemp("model")).files
    run = partial(export_model, model, folder / "stock.gguf", threads=1)
    result, expected = run(), contents(folder)
    for point in kills(folder, run):
        assert (run(), contents(folder)) == (result, expected), point


@pytest.mark.parametrize("case", ["split", "safetensors"])
def test_another_command_does_not_take_over_the_files(source, folder, case):
    name = command(source, case, dry_run=True)().files[-1]
    kill_once_named(folder, command(source, case), name)
    before = contents(folder)
    other = {"preset": "MXFP8"} if case == "safetensors" else {"tensor_type": "attn_k=q4_0"}
    with pytest.raises(BlockscaleError, match="already exists"):
        command(source, case, **other)()
    assert contents(folder) == before
    command(source, case)()


@pytest.mark.parametrize("case", ["size target", "calibrated safetensors"])
def test_a_run_that_was_only_tidying_up_fits_nothing_again(source, folder, case):
    run = command(source, case)
    result, expected = run(), contents(folder)
    empty(folder)
    report, store = folder / "side/report.html", folder / "out.calibration"
    assert killed_at(0, folder, run, once=lambda: report.exists() and not store.exists())
    assert (run(observer=(stages := Stages())), contents(folder)) == (result, expected)
    assert not stages.seen


@pytest.mark.parametrize("victim", [0, -1], ids=["still to be named", "named"])
def test_a_shard_s_name_that_someone_takes_after_the_kill_is_theirs(source, folder, victim):
    run = command(source, "split")
    files = run(dry_run=True).files
    kill_once_named(folder, run, files[-1])
    files[victim].unlink(missing_ok=True)
    files[victim].write_bytes(b"precious")
    with pytest.raises(BlockscaleError, match=f"{files[victim].name} already exists"):
        run()
    assert files[victim].read_bytes() == b"precious"
    files[victim].unlink()
    run()
    assert set(contents(folder)) == {"side", *map(str, files)}


@pytest.mark.parametrize("name", ["side/report.html", "mix.txt", "statistics.json"])
def test_a_side_file_that_appears_meanwhile_is_kept(source, folder, name):
    class Rival(Observer):
        def noted(self, message):
            (folder / name).write_bytes(b"precious")

    run = command(source, "size target")
    for attempt in (partial(run, observer=Rival()), run):
        with pytest.raises(BlockscaleError, match=f"{name} (already exists|is damaged)"):
            attempt()
        assert (folder / name).read_bytes() == b"precious"
    (folder / name).unlink()
    files = run().files
    assert set(contents(folder)) == {
        "side",
        "side/report.html",
        "mix.txt",
        "statistics.json",
        *map(str, files),
    }
