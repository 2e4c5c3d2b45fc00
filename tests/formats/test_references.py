"""The NumPy references against the forks' golden bytes, llama.cpp's own library and the gguf package."""

import ctypes

import gguf
import numpy as np
import pytest
from peers import GOLDEN, llama_cpp_prefix
from weights import awkward_rows, importances

from blockscale import formats
from blockscale.formats import BLOCK_FORMATS, FORMATS, ROCM_FORMATS
from blockscale.formats.foreign import decode_foreign

BLOCKS = dict(np.load(GOLDEN / "blocks.npz"))
STOCK = [fmt for fmt in BLOCK_FORMATS if fmt not in ROCM_FORMATS]


@pytest.mark.parametrize("key", [key for key in BLOCKS if "." in key])
def test_golden_bytes(key):
    name, source, *vector = key.split(".")
    data = FORMATS[name].encode(BLOCKS[source], BLOCKS[vector[0]] if vector else None)
    np.testing.assert_array_equal(data.ravel(), BLOCKS[key])


@pytest.mark.parametrize("fmt", STOCK, ids=lambda fmt: fmt.name)
def test_stock_encoders_equal_ggml(fmt):
    quantize = ctypes.CDLL(str(next((llama_cpp_prefix() / "lib").glob("libggml-base.*")))).ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    x = awkward_rows(1, 512)
    for importance in importances(1, 512):
        expected = np.zeros((len(x), fmt.row_bytes(512)), np.uint8)
        weights = None if importance is None else importance.ctypes.data
        quantize(fmt.ggml_id, x.ctypes.data, expected.ctypes.data, 0, *x.shape, weights)
        np.testing.assert_array_equal(fmt.encode(x, importance), expected)


def test_iq3_s_keeps_the_groups_after_one_of_zeros_in_their_places():
    """ggml's encoder does not."""
    x = np.random.default_rng(0).standard_normal((1, 256), np.float32)
    x[:, 32:64] = 0
    decoded = gguf.dequantize(formats.IQ3_S.encode(x), gguf.GGMLQuantizationType.IQ3_S)
    assert np.linalg.norm(decoded - x) < 0.25 * np.linalg.norm(x)  # other groups' values would give over 1


@pytest.mark.parametrize("fmt", STOCK, ids=lambda fmt: fmt.name)
def test_stock_decoders_equal_the_gguf_package(fmt):
    data = np.random.default_rng(2).integers(0, 256, (500, fmt.block_bytes), np.uint8)
    data = data[~fmt.invalid_blocks(data)]
    if fmt is formats.NVFP4:
        data[:, :4] &= 0x7F
    with np.errstate(over="ignore"):
        expected = gguf.dequantize(data, gguf.GGMLQuantizationType(fmt.ggml_id))
    np.testing.assert_array_equal(fmt.decode(data), expected)


@pytest.mark.parametrize(
    ("name", "codes", "scales", "expected"),
    [
        ("q4_0_rocmfp4", [0x97, 0x5E], [64, 72], {0: 10, 1: -8, 16: -2, 17: 12}),
        ("q4_0_rocmfp4_fast", [0xF1], [1], {0: 2**-10, 16: -10 * 2**-10}),
        ("q2_0_rocmfpx", [0b11100100], [126, 0], {0: -896, 1: -224, 2: 224, 3: 896, 4: -896}),
        ("q3_0_rocmfpx", [0b10111011, 0b1], [68, 0], {0: 6, 1: -6, 2: -3}),
        ("q6_0_rocmfpx", [0b01100000, 0b1000], [64, 0], {0: -32, 1: -1}),
        ("q8_0_rocmfpx", [0x7F, 0x81], [56], {0: 63.5, 1: -63.5}),
    ],
)
def test_rocm_blocks_worked_out_on_paper(name, codes, scales, expected):
    fmt = FORMATS[name]
    block = codes + [0] * (fmt.block_bytes - len(codes) - len(scales)) + scales
    values = fmt.decode(np.array([block], np.uint8))[0]
    assert {i: values[i] for i in expected} == expected


@pytest.mark.parametrize("fmt", ROCM_FORMATS, ids=lambda fmt: fmt.name)
def test_rocm_scale_bytes_end_at_126(fmt):
    data = np.full((256, fmt.block_bytes), 0x11, np.uint8)
    data[:, -1] = np.arange(256)
    np.testing.assert_array_equal(fmt.invalid_blocks(data), np.arange(256) > 126)
    assert not fmt.decode(data)[127:, -16:].any()


def test_stock_validation():
    data = np.zeros((3, 210), np.uint8)
    data[1:, -1] = 0x7C, 0x7B  # d is Inf, then merely large
    assert formats.Q6_K.invalid_blocks(data).tolist() == [False, True, False]
    assert formats.MXFP4.invalid_blocks(np.array([[254] * 17, [255] * 17], np.uint8)).tolist() == [
        False,
        True,
    ]
    assert not formats.NVFP4.invalid_blocks(np.full((1, 36), 255, np.uint8)).any()


@pytest.mark.parametrize(("name", "suffix"), [("Q1_0", "q1_0"), ("Q8_K", "q8_K"), ("Q8_1", "q8_1")])
def test_types_that_the_gguf_package_cannot_decode(name, suffix):
    library = ctypes.CDLL(str(next((llama_cpp_prefix() / "lib").glob("libggml-base.*"))))
    fmt = formats.format_with_id(int(gguf.GGMLQuantizationType[name]))
    assert fmt.block_bytes == library.ggml_type_size(fmt.ggml_id)
    x = np.random.default_rng(3).standard_normal((2, 256), np.float32)
    data, expected = np.zeros((2, fmt.row_bytes(256)), np.uint8), np.zeros_like(x)
    getattr(library, f"quantize_row_{suffix}_ref")(x.ctypes, data.ctypes, ctypes.c_int64(x.size))
    if name == "Q8_1":  # ggml has no decoder for it, but it holds Q8_0's values
        expected = formats.Q8_0.decode(formats.Q8_0.encode(x))
    else:
        getattr(library, f"dequantize_row_{suffix}")(data.ctypes, expected.ctypes, ctypes.c_int64(x.size))
    np.testing.assert_array_equal(decode_foreign(data, fmt), expected)
