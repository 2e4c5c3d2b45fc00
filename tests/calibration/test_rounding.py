"""The rounding kernel against its reference, and the factorisation against LAPACK in float64."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
from calibrating import correlated
from feedback_reference import HEADROOM, expected_groups

from blockscale.array_api import on_host
from blockscale.backends.choice import open_device
from blockscale.backends.cpu.cholesky import cholesky, solve
from blockscale.calibration.fitting import units
from blockscale.calibration.fitting.rounding import Hessian, round_rows
from blockscale.formats import BLOCK_FORMATS, IQ3_S, IQ3_XXS, IQ4_XS, Q2_K, Q4_0_ROCMFP4
from blockscale.progress import Observer


@pytest.fixture
def one_guess(monkeypatch, without_refitting):
    monkeypatch.setattr(units, "HEADROOMS", [(HEADROOM, HEADROOM)])


def assert_follows_the_reference(fmt, device_name="cpu"):
    device = open_device(device_name, 1, Observer())
    weights = np.random.default_rng(1).normal(0, 0.1, (19, 512)).astype(np.float32)
    factor = Hessian(device.put(correlated(512)), 1024, device.algebra).factor(fmt)
    rounded = round_rows(device.put(weights), fmt, factor, device.algebra)
    found, factor = (
        fmt.decode(on_host(rounded.data))[:, factor.order],
        replace(factor, feedback=on_host(factor.feedback)),
    )
    expected = expected_groups(weights[:, factor.order], fmt, factor, found)
    agrees = np.isclose(found, expected, rtol=0, atol=1e-6).reshape(-1, fmt.group_size).all(axis=1)
    assert (~agrees).sum() <= 3  # of 304 or more: float32 may settle a near tie the other way


@pytest.mark.parametrize("fmt", [fmt for fmt in BLOCK_FORMATS if fmt.run_size == 1], ids=lambda fmt: fmt.name)
@pytest.mark.parametrize("device", ["cpu", "torch"])
def test_the_kernel_follows_the_reference(fmt, device, one_guess):
    assert_follows_the_reference(fmt, device)


@pytest.mark.parametrize("fmt", [Q4_0_ROCMFP4, Q2_K, IQ4_XS], ids=lambda fmt: fmt.name)
def test_so_it_does_on_every_instruction_set(fmt, isa, one_guess):
    assert_follows_the_reference(fmt)


@pytest.mark.parametrize("fmt", [IQ3_S, IQ3_XXS], ids=lambda fmt: fmt.name)
@pytest.mark.parametrize("device_name", ["cpu", "torch"])
def test_quads_are_within_a_hundredth_of_a_search_of_the_whole_grid(fmt, device_name, one_guess):
    """Under the scale that was chosen, and with the sign that is cheapest to change where one must."""
    device = open_device(device_name, 1, Observer())
    weights = np.random.default_rng(1).normal(0, 0.1, (19, 512)).astype(np.float32)
    factor = Hessian(device.put(correlated(512)), 1024, device.algebra).factor(fmt)
    data = on_host(round_rows(device.put(weights), fmt, factor, device.algebra).data)
    found = gguf.dequantize(data, gguf.GGMLQuantizationType(fmt.ggml_id))[:, factor.order]
    scales = fmt.split(fmt.blocks(data))[1].reshape(19, -1).repeat(32, axis=1)[:, factor.order]
    feedback, weights, errors = on_host(factor.feedback), weights[:, factor.order], np.zeros(2)
    for first in range(0, 512, 8):
        run, costs = slice(first, first + 8), factor.costs[first:][:8]
        carried = (weights - found)[:, :first] @ feedback[:first, run]
        targets = weights[:, run] + carried @ np.linalg.inv(feedback[run, run])
        magnitudes, is_odd = abs(targets), (targets < 0).sum(axis=1) % 2 == 1
        if fmt.has_parity:
            magnitudes[is_odd, (magnitudes * costs).argmin(axis=1)[is_odd]] *= -1
        misses = fmt.entries[:, None, None] * scales[:, first, None, None] - magnitudes.reshape(-1, 2, 4)
        least = (misses**2 * costs.reshape(2, 4)).sum(axis=3).min(axis=0).sum()
        errors += least, ((found[:, run] - targets) ** 2 * costs).sum()
    assert 0.9999 * errors[0] < errors[1] < 1.01 * errors[0]


@pytest.mark.parametrize("fmt", [fmt for fmt in BLOCK_FORMATS if fmt.scale_bits], ids=lambda fmt: fmt.name)
@pytest.mark.parametrize("device_name", ["cpu", "torch"])
def test_a_row_takes_its_best_guess_at_the_units_and_then_those_of_least_squares(
    fmt, device_name, monkeypatch
):
    device = open_device(device_name, 1, Observer())
    weights = np.random.default_rng(1).normal(0, 0.1, (32, 256)).astype(np.float32)
    factor = Hessian(device.put(correlated(256)), 1024, device.algebra).factor(fmt)
    root = (on_host(factor.feedback) * np.sqrt(factor.costs, dtype=np.float64))[np.argsort(factor.order)]

    def rounded():
        data = on_host(round_rows(device.put(weights), fmt, factor, device.algebra).data)
        return data, (((weights - fmt.decode(data)) @ root) ** 2).sum(axis=1)

    data, final = rounded()
    monkeypatch.setattr(units, "_refitted", lambda outcome, *_: outcome)
    best, guessed = rounded()[1], []
    for guess in units.HEADROOMS:
        monkeypatch.setattr(units, "HEADROOMS", [guess])
        guessed.append(rounded()[1])
    np.testing.assert_allclose(best, np.min(guessed, axis=0), rtol=1e-5)
    assert (final <= best * (1 + 1e-5)).all() and final.sum() < best.sum()

    levels, scales, offsets = fmt.split(fmt.blocks(data))
    parts = [
        levels * scales.repeat(fmt.group_size, 1),
        *([offsets.repeat(fmt.group_size, 1)] if fmt.has_offsets else []),
    ]
    fits = [
        np.linalg.lstsq(own.T, aim)[1][0]
        for own, aim in zip(np.stack(parts, 1) @ root, weights @ root, strict=True)
    ]
    assert final.sum() < 1.002 * sum(fits)  # the units are rounded to fp16


@pytest.mark.parametrize("size", [1, 255, 256, 257, 700])
def test_the_factor_and_the_solution_are_lapack_s(size):
    matrix, right = correlated(size), np.random.default_rng(1).normal(size=(size, 33)).astype(np.float32)
    sizes = np.sqrt(matrix.diagonal())
    matrix = matrix / sizes / sizes[:, None] + np.eye(size, dtype=np.float32) / 10
    upper, exact = cholesky(matrix.copy(), 2), matrix.astype(np.float64)
    bound = 4 * np.linalg.cond(exact) * 2.0**-23
    for found, expected in (
        (upper, np.linalg.cholesky(exact).T),
        (solve(upper, right.copy(), 2), np.linalg.solve(exact, right)),
    ):
        assert np.linalg.norm(found - expected) < bound * np.linalg.norm(expected)
