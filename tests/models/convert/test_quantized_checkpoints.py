"""FP8, MXFP8, MXFP4 and NVFP4 checkpoints, judged by torch, torchao and compressed-tensors."""

import re

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from safetensors.torch import load_file, save_file
from tiny_models import edit_weights, save_tiny_model, tiny_model, values_of
from tiny_tokenizers import byte_level_tokenizer
from torchao.prototype.mx_formats.mx_tensor import MXTensor

from blockscale import BlockscaleError
from blockscale.files.safetensors.quantized import dequantize
from blockscale.files.safetensors.reader import read_safetensors
from blockscale.models.conversion import convert_checkpoint

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def decode(tmp_path):
    """One module's tensors to its weight and encoding, having checked that slabs agree with the whole."""

    def decode(tensors, config=None):
        save_file({f"m.{name}": tensor for name, tensor in tensors.items()}, tmp_path / "m.safetensors")
        arrays, _ = dequantize("source", read_safetensors(tmp_path / "m.safetensors"), config or {})
        (array,) = arrays.values()
        slabs = [array.read(start, min(start + 50, array.rows)) for start in range(0, array.rows, 50)]
        assert np.array_equal(np.concatenate(slabs).reshape(array.shape), array.read_all(), equal_nan=True)
        return array.read_all(), array.quantized_as

    return decode


def fp8(*shape, dtype=FP8):
    return (40 * torch.randn(shape)).to(dtype)


def tiled(scales, tile, shape):
    return (
        scales.float()
        .repeat_interleave(tile[0], -2)
        .repeat_interleave(tile[1], -1)[..., : shape[-2], : shape[-1]]
    )


def nvfp4(rows, columns):
    """Packed codes, scales, and their product."""
    packed = torch.randint(0, 256, (rows, columns // 2), dtype=torch.uint8)
    scales = fp8(rows, columns // 16).float().abs().to(FP8)
    values = unpack_fp4_from_uint8(packed, rows, columns, dtype=torch.float32)
    return packed, scales, values * tiled(scales, (1, 16), values.shape)


@pytest.mark.parametrize(
    ("grid", "tile", "config"),
    [
        ((2, 3), (128, 128), {}),
        ((2, 3), (128, 128), {"weight_block_size": [128, 128]}),
        ((2, 3), (100, 110), {"weight_block_size": [100, 110]}),
        ((2, 3), (100, 110), {"config_groups": {"g": {"weights": {"block_structure": [100, 110]}}}}),
        ((3, 5), (64, 64), {}),
        ((192, 1), (1, 320), {}),
        ((1, 1), (192, 320), {"weight_block_size": [128, 128]}),
    ],
)
def test_fp8_tiles_partial_ones_included(decode, grid, tile, config):
    codes, scales = fp8(192, 320), torch.rand(grid)
    values, encoding = decode(
        {"weight": codes, "weight_scale_inv": scales, "input_scale": torch.ones(1)}, config
    )
    assert encoding == "FP8"
    assert np.array_equal(values, codes.float() * tiled(scales, tile, codes.shape))


@pytest.mark.parametrize("shape", [(), (1,), (96,), (96, 1)])
@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2])
def test_fp8_per_tensor_and_per_channel(decode, shape, dtype):
    codes, scales = fp8(96, 64, dtype=dtype), torch.rand(shape).bfloat16()
    values, _ = decode({"weight": codes, "weight_scale": scales})
    assert np.array_equal(values, codes.float() * scales.float().reshape(-1, 1))


@pytest.mark.parametrize(
    ("shape", "tile"), [((3, 2, 3), (128, 128)), ((3,), (192, 320)), ((3, 2, 1, 3, 1), (128, 128))]
)
def test_fp8_fused_experts(decode, shape, tile):
    codes, scales = fp8(3, 192, 320), torch.rand(shape)
    values, _ = decode({"gate_up_proj": codes, "gate_up_proj_scale_inv": scales})
    grid = scales.reshape(3, -(-192 // tile[0]), -1)
    assert np.array_equal(values, codes.float() * tiled(grid, tile, codes.shape))


@pytest.mark.parametrize(
    ("element", "weight", "scale", "scale_dtype", "encoding"),
    [
        (FP8, "weight", "weight_scale", torch.uint8, "MXFP8"),
        (FP8, "weight", "weight_scale_inv", torch.uint8, "MXFP8"),
        (FP8, "weight", "scale", torch.float8_e8m0fnu, "MXFP8"),
        (torch.float4_e2m1fn_x2, "weight_packed", "weight_scale", torch.uint8, "MXFP4"),
    ],
)
def test_mx_equals_torchao(decode, element, weight, scale, scale_dtype, encoding):
    mx = MXTensor.to_mx(torch.randn(70, 96) * torch.logspace(-20, 20, 70)[:, None], element, 32)
    values, found = decode({weight: mx.qdata, scale: mx.scale.view(scale_dtype).reshape(70, 3)})
    assert found == encoding
    assert np.array_equal(values, mx.dequantize(torch.float32))


def test_extreme_mx_scale_bytes(decode):
    scales = torch.tensor([[0], [254], [255]], dtype=torch.uint8)
    values, _ = decode({"weight": torch.ones(3, 32).to(FP8), "weight_scale": scales})
    np.testing.assert_array_equal(values[:, 0], [2.0**-127, 2.0**127, np.nan])


def test_nvfp4_in_both_conventions(decode):
    packed, scales, product = nvfp4(70, 96)
    divided = decode(
        {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": torch.tensor([512.0])}
    )
    multiplied = decode({"weight": packed, "weight_scale": scales, "weight_scale_2": torch.tensor(1 / 512)})
    for values, encoding in (divided, multiplied):
        assert encoding == "NVFP4"
        assert np.array_equal(values, product / 512)


def test_the_encoding_is_decided_per_tensor_and_per_expert(tmp_path):
    plain, mixed = tmp_path / "plain", tmp_path / "mixed"
    for folder in (plain, mixed):
        save_tiny_model("mixtral", folder, torch.bfloat16)
    query, expert = "model.layers.0.self_attn.q_proj", "model.layers.1.block_sparse_moe.experts.{}.w1"
    assert f"{expert.format(0)}.weight" in load_file(plain / "model.safetensors")

    codes = fp8(64, 64)
    quantized = {
        f"{query}.weight": codes,
        f"{query}.weight_scale": torch.tensor(0.25),
        f"{query}.input_scale": torch.ones(()),
    }
    decoded = {f"{query}.weight": codes.float() / 4}
    for number in (1, 2, 4):
        packed, scales, product = nvfp4(32, 64)
        weight = f"{expert.format(number)}.weight"
        quantized |= {
            weight: packed,
            f"{weight}_scale": scales,
            f"{weight}_scale_2": torch.tensor(2.0**-number),
        }
        decoded[weight] = product / 2**number
    edit_weights(mixed, quantized)
    edit_weights(plain, decoded)

    model = convert_checkpoint(mixed)
    np.testing.assert_equal(values_of(model), values_of(convert_checkpoint(plain)))
    encodings = {tensor.name: tensor.quantized_as for tensor in model.tensors if tensor.quantized_as}
    assert encodings == {"blk.0.attn_q.weight": "FP8", "blk.1.ffn_gate_exps.weight": "NVFP4"}
    assert "q_proj.input_scale" in model.notes[0]


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8A16", "MXFP4A16", "NVFP4"])
def test_checkpoints_written_by_compressed_tensors(scheme, tmp_path):
    source = tiny_model("llama", hidden_size=128, intermediate_size=256).bfloat16()
    groups = {"all": preset_name_to_scheme(scheme, ["Linear"])}
    apply_quantization_config(source, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    # Powers of two, since the library decodes in BF16.
    for name, parameter in source.named_parameters():
        if name.endswith("_scale"):
            parameter.data.copy_(
                2.0 ** torch.randint(-5, -2, parameter.shape) * (512 if "global" in name else 1)
            )
        elif name.endswith("zero_point"):
            parameter.data.zero_()
    compressor = ModelCompressor.from_pretrained_model(source)
    compressor.compress_model(source)
    source.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    byte_level_tokenizer().save(str(tmp_path / "tokenizer.json"))

    model = convert_checkpoint(tmp_path)
    compressor.decompress_model(source)
    assert {tensor.quantized_as for tensor in model.tensors} == {None, re.split("_|A16", scheme)[0]}
    assert np.array_equal(
        values_of(model)["blk.1.ffn_up.weight"], source.model.layers[1].mlp.up_proj.weight.detach().float()
    )


BYTES = torch.zeros(4, 16, dtype=torch.uint8)
CODES = torch.zeros(192, 320).to(FP8)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"qweight": BYTES.int(), "scales": torch.ones(4)}, "GPTQ"),
        ({"weight": BYTES, "weight.absmax": torch.ones(4)}, "bitsandbytes"),
        ({"weight_packed": BYTES.int(), "weight_scale": torch.ones(4, 1)}, "int32"),
        ({"weight": BYTES.char(), "weight_scale": torch.ones(4, 1)}, "int8"),
        ({"weight": CODES}, "scales are missing"),
        ({"weight": CODES, "weight_scale_inv": torch.ones(5, 3)}, "do not fit"),
        ({"weight_packed": BYTES, "weight_scale": torch.ones(4, 2)}, "do not fit"),
        ({"weight": BYTES, "weight_scale": torch.ones(4, 2).to(FP8)}, "tensor scale is missing"),
        (
            {"weight": BYTES, "weight_scale": torch.ones(4, 2).to(FP8), "weight_scale_2": torch.ones(2)},
            "one number",
        ),
    ],
)
def test_other_layouts_are_refused(decode, tensors, message):
    with pytest.raises(BlockscaleError, match=message):
        decode(tensors)
