import json
import struct

import gguf
import numpy as np
import pytest
from gguf_bytes import ARRAY, STRING, U32, array, gguf_file, key, saved, string, u32_key
from peers import GOLDEN, run_llama

from blockscale.cli import main


@pytest.fixture
def inspect(capsys):
    def run(*args):
        with pytest.raises(SystemExit) as exit_:
            main(["inspect", *map(str, args)])
        return exit_.value.code, *capsys.readouterr()

    return run


def test_json_agrees_with_the_gguf_package(inspect):
    status, out, _ = inspect(GOLDEN / "moe.gguf", "--json")
    report, reference = json.loads(out), gguf.GGUFReader(GOLDEN / "moe.gguf")
    assert (status, report["ids"], report["size"]) == (0, "stock", len(reference.data))
    assert report["metadata"] == {
        name: field.contents() for name, field in list(reference.fields.items())[3:]
    }
    assert [(t["name"], t["type_id"], t["shape"], t["bytes"], t["offset"]) for t in report["tensors"]] == [
        (t.name, t.tensor_type, t.shape.tolist(), t.n_bytes, t.data_offset) for t in reference.tensors
    ]


def test_true_bits_per_weight_and_the_files_own_numbers(inspect, tmp_path):
    tensors = [("a", [64, 3], 47, bytes(108)), ("b", [64], 0, bytes(256))]
    path = saved(tmp_path, gguf_file([u32_key("general.file_type", 41)], tensors))
    report = json.loads(inspect(path, "--json")[1])
    assert report["bits_per_weight"] == (3 * 4.5 + 32) / 4
    assert report["types"]["q4_0_rocmfp4"]["bits_per_weight"] == 4.5
    assert (report["ids"], report["metadata"]["general.file_type"]) == ("turboquant", 41)
    lines = [" ".join(line.split()) for line in inspect(path)[1].splitlines()]
    assert {"a Q4_0_ROCMFP4 64 x 3 108 B", "All 2 256 364 B 11.38"} <= set(lines)


def test_shards_are_shown_as_one_model(inspect, tmp_path):
    run_llama("llama-gguf-split", "--split-max-tensors", 20, GOLDEN / "moe.gguf", tmp_path / "m")
    report = json.loads(inspect(tmp_path / "m-00002-of-00003.gguf", "--json", "--check")[1])
    assert [tensor["shard"] for tensor in report["tensors"]] == [0] * 20 + [1] * 20 + [2] * 11
    assert report["check"] == {"valid": True, "faults": []}


def test_odd_metadata_stays_text_and_valid_json(inspect, tmp_path):
    keys = [
        key("title\x1b]0;x\x07", STRING, string(b"[bold]\x1b[2J\r\xff" + b"x" * 1000)),
        key("nan", 6, struct.pack("<f", np.nan)),
        key("nested", ARRAY, array(ARRAY, 1, array(U32, 100, bytes(400)))),
    ]
    path = saved(tmp_path, gguf_file(keys))
    status, out, _ = inspect(path)
    assert status == 0
    assert r'"[bold]\x1b[2J\r\xffxxx' in out
    assert all(line.isprintable() and len(line) < 300 for line in out.split("\n"))
    metadata = json.loads(inspect(path, "--json")[1], parse_constant=pytest.fail)["metadata"]
    assert (metadata["nan"], metadata["nested"]) == ("nan", [[0] * 100])


@pytest.mark.parametrize(
    ("type_id", "row_bytes", "at", "poison"),
    [
        (0, 1024, 8, struct.pack("<f", np.nan)),
        (1, 512, 510, b"\x00\x7c"),
        (30, 512, 0, b"\x80\xff"),
        (28, 2048, 8, struct.pack("<d", np.inf)),
        (100, 144, 17, b"\x7f"),
        (48, 136, 16, b"\x80"),
        (39, 136, 17, b"\xff"),
        (14, 210, 208, b"\x00\x7e"),
        (10, 84, 82, b"\x00\x7c"),
    ],
    ids=["f32", "f16", "bf16", "f64", "rocmfp4", "rocmfp4 fast", "mxfp4", "q6_k", "q2_k"],
)
def test_check_names_the_tensor_and_row(inspect, tmp_path, type_id, row_bytes, at, poison):
    sound = bytes(2100 * row_bytes)  # three slabs
    spoiled = bytearray(sound)
    for row in (1030, 2099):
        spoiled[row * row_bytes + at : row * row_bytes + at + len(poison)] = poison
    tensors = [(name, [256, 700, 3], type_id, data) for name, data in [("good", sound), ("bad", spoiled)]]
    path = saved(tmp_path, gguf_file(tensors=tensors))
    assert inspect(path)[0] == 0
    status, out, err = inspect(path, "--check", "--json")
    assert status == 1
    assert "bad has " in err
    assert "row 1030 and 1 more" in err
    assert [(f["tensor"], f["row"], f["rows"]) for f in json.loads(out)["check"]["faults"]] == [
        ("bad", 1030, 2)
    ]


def test_check_covers_rare_types(inspect, tmp_path):
    tensors = [("ints", [4], 26, b"\xff" * 16), ("rare", [256], 15, b"\xff" * 292)]
    status, _, err = inspect(saved(tmp_path, gguf_file(tensors=tensors)), "--check")
    assert status == 1
    assert "rare has an invalid Q8_K scale" in err


def test_a_bad_file_gets_one_line(inspect, tmp_path):
    status, out, err = inspect(saved(tmp_path, gguf_file(tensors=[("a\x1b\n", [1], 0, b"1234")] * 2)))
    assert (status, out) == (1, "")
    assert err[:-1].isprintable()
    assert r"a\x1b\n appears twice" in err
