import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import save

from blockscale import BlockscaleError
from blockscale.files.safetensors.checkpoint import INDEX, open_checkpoint
from blockscale.files.safetensors.reader import read_safetensors

VALUES = torch.arange(24.0).reshape(2, 3, 4)
WHOLE = save(
    {"a": VALUES, "b": VALUES.bfloat16(), "empty": torch.ones(0, 3), "one": torch.tensor(7)}, {"format": "pt"}
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def with_header(table, data=bytes(16)):
    header = json.dumps(table).encode()
    return len(header).to_bytes(8, "little") + header + data


def entry(shape, begin, end, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    "dtype",
    [
        "float64",
        "float32",
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e8m0fnu",
        "int64",
        "uint8",
        "bool",
    ],
)
def test_rows_equal_what_torch_saved(path, dtype):
    values = VALUES.to(getattr(torch, dtype))
    path.write_bytes(save({"before": torch.ones(3), "x": values}))
    array = read_safetensors(path)["x"]
    assert array.shape == (2, 3, 4)
    assert np.array_equal(array.read(2, 5).astype(np.float32), values.float().reshape(6, 4)[2:5])


def test_a_file_cut_anywhere_is_called_truncated(path):
    for size in range(len(WHOLE)):
        path.write_bytes(WHOLE[:size])
        with pytest.raises(BlockscaleError, match="truncated"):
            read_safetensors(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>403</title>", "web page"),
        (bytes(100), "not a safetensors file"),
        (b"\xff" * 8 + b"{}", "not a safetensors file"),
        (with_header({"a": entry([8], 0, 8), "b": entry([8], 4, 12)}), "b overlaps"),
        (with_header({"a": entry([2**40, 2**40], 0, 8)}), "do not fit the shape"),
        (with_header({"a": entry([2**40], 0, 2**40)}), "truncated"),
        (with_header({"a": entry([-2, -4], 0, 8)}), "impossible shape"),
        (with_header({"a": entry([1], 0, 8, "C64")}), "unsupported type C64"),
        (with_header({"a": 1}), "malformed"),
    ],
)
def test_foreign_and_damaged_files(path, content, message):
    path.write_bytes(content)
    with pytest.raises(BlockscaleError, match=f"model.safetensors.*{message}"):
        read_safetensors(path)


def test_a_damaged_header_gives_readable_tensors_or_a_clean_error(path):
    rng = random.Random(0)
    header_end = 8 + int.from_bytes(WHOLE[:8], "little")
    refused = 0
    for _ in range(1500):
        content = bytearray(WHOLE)
        for _ in range(rng.randint(1, 2)):
            content[rng.randrange(header_end)] = rng.choice(b'0123456789-.e[]{}", \xff')
        path.write_bytes(content)
        try:
            arrays = read_safetensors(path)
        except BlockscaleError:
            refused += 1
        else:
            assert sum(array.read_all().nbytes for array in arrays.values()) <= len(WHOLE) - header_end
    assert 1000 < refused < 1500


def test_a_file_that_shrinks_or_vanishes_while_in_use(path):
    path.write_bytes(WHOLE)
    array = read_safetensors(path)["b"]
    path.write_bytes(WHOLE[: array.offset + 10])
    with pytest.raises(BlockscaleError, match="changed while it was being read"):
        array.read_all()
    path.unlink()
    with pytest.raises(BlockscaleError, match="cannot read"):
        array.read_all()


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"a": "../model.safetensors"}, "outside the checkpoint's folder"),
        ({"c": "other.safetensors"}, "the shard other.safetensors is missing"),
        (["a"], "no weight_map"),
    ],
)
def test_a_wrong_index(path, weight_map, message):
    (path.parent / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(BlockscaleError, match=message):
        open_checkpoint(path.parent)


def test_unrelated_files_without_an_index_are_not_guessed_at(tmp_path):
    for name in ("first", "second"):
        (tmp_path / f"{name}.safetensors").write_bytes(WHOLE)
    with pytest.raises(BlockscaleError, match=r"first.safetensors, second.safetensors"):
        open_checkpoint(tmp_path)
