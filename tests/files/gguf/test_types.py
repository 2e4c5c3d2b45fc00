"""Types that are only read, and the two ids of the 2-bit ROCm type."""

import json
import struct

import numpy as np
import pytest
import torch
from gguf_bytes import STRING, gguf_file, key, saved, string
from peers import GOLDEN
from quantizing import exit_code, stored, true_weights, types

from blockscale import BlockscaleError, quantize_model
from blockscale.files.gguf.reader import read_gguf

LLAMA = key("general.architecture", STRING, string("llama"))
NAME = "blk.0.ffn_up.weight"


def one_matrix(folder, type_id, data, columns=64, more=()):
    return saved(folder, gguf_file([LLAMA], [(NAME, [columns, 2], type_id, data), *more]))


def ids_in(path):
    return {tensor.type_id for tensor in read_gguf(path).headers[0].tensors}


@pytest.mark.parametrize(
    ("type_id", "name", "bits", "ids"),
    [
        (42, "q2_0", 2.25, "stock"),
        (43, "f8_e4m3", 8, "stock"),
        (108, "q4_0_rocmi4", 4.25, "rocmfpx"),
        (109, "q5_0_rocmfpx", 5.5, "rocmfpx"),
        (110, "q7_0_rocmfpx", 7.5, "rocmfpx"),
        (111, "q2_0_rocmfpx", 2.5, "rocmfpx111"),
    ],
)
def test_they_are_named_sized_checked_and_copied(tmp_path, capsys, type_id, name, bits, ids):
    data = bytes(index % 50 for index in range(int(bits * 128)))
    path = one_matrix(tmp_path, type_id, data, 512)
    assert exit_code("inspect", path, "--check", "--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["types"][name]["bits_per_weight"], found["ids"]) == (bits, ids)
    assert stored(quantize_model(path, tmp_path, "COPY").files[0])[NAME].tobytes() == data
    assert exit_code("inspect", one_matrix(tmp_path, type_id, b"\xff" * len(data), 512), "--check") == 1


def test_q2_0_by_hand(tmp_path):
    block = struct.pack("<e", 0.5) + bytes([0b11100100, 0b00000011]) + b"\x55" * 14
    assert true_weights(one_matrix(tmp_path, 42, block * 2))[NAME][1].tolist() == [
        *(-0.5, 0, 0.5, 1, 1, -0.5, -0.5, -0.5),
        *[0] * 56,
    ]


def test_f8_is_torchs_and_its_scale_is_folded_in(tmp_path):
    codes = np.arange(256, dtype=np.uint8)
    codes[[127, 255]] = 0  # NaN
    scale = "blk.0.ffn_up.scale", [1], 0, struct.pack("<f", 0.25)
    path = one_matrix(tmp_path, 43, codes, 128, [scale])
    with pytest.raises(BlockscaleError, match="already quantized"):
        quantize_model(path, tmp_path, "F32")
    output = quantize_model(path, tmp_path, "F32", allow_requantize=True).files[0]
    assert types(output) == {NAME: "f32"}
    expected = torch.from_numpy(codes).view(torch.float8_e4m3fn).float().numpy() / 4
    np.testing.assert_array_equal(true_weights(output)[NAME].ravel(), expected)


@pytest.mark.parametrize("words", [["export"], ["quantize", "--allow-requantize"]])
def test_a_type_that_is_not_decoded_is_refused_by_name(tmp_path, capsys, words):
    path = one_matrix(tmp_path, 108, bytes(68))
    assert exit_code(*words, path, "-o", tmp_path) == 1
    assert "cannot decode the type Q4_0_ROCMI4" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [path]


def test_111_is_107_under_another_number(tmp_path, capsys):
    old, new = (
        quantize_model(GOLDEN / "moe.gguf", tmp_path / ids, 119, tensor_type="attn_q=q4_0_rocmfp4", ids=ids)
        for ids in ("rocmfpx", "rocmfpx111")
    )
    assert ids_in(new.files[0]) == ids_in(old.files[0]) - {107} | {111} >= {100}
    assert ("rocmfpx111" in old.warnings[0], new.warnings) == (True, ())
    for source, target, says_layout in ((old, new, True), (new, old, False)):
        assert exit_code("inspect", source.files[0]) == 0
        assert ("affine" in capsys.readouterr().err) == says_layout
        output = tmp_path / "exported.gguf"
        assert exit_code("export", *source.files, "-o", output, "--to", target.files[0].name, "--force") == 0
        assert ("affine" in capsys.readouterr().err) == says_layout
        assert output.read_bytes() == target.files[0].read_bytes()


def test_107_beside_111_is_some_other_type(tmp_path):
    with pytest.raises(BlockscaleError, match=r"mixes the type ids 107.* 111"):
        read_gguf(one_matrix(tmp_path, 107, bytes(40), more=[("b", [64, 2], 111, bytes(40))]))
