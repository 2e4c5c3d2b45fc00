import pytest

from blockscale import arrays


@pytest.fixture
def use_tuning(monkeypatch):
    """A function that forces a tuning. With `all_tensors`, torch's CPU tensors go to Triton too."""
    from blockscale.gpu import launch
    from blockscale.mx import operations
    from blockscale.torch import gemm

    def forget_plans():
        for plan in vars(launch).values():
            if hasattr(plan, "cache_clear"):
                plan.cache_clear()

    def pretend(tuning, all_tensors):
        forget_plans()
        monkeypatch.setattr(launch, "tuning_for", lambda device: tuning)
        if all_tensors:
            monkeypatch.setattr(gemm, "_has_block_scaled_cores", lambda device: False)
            for module in (arrays, operations, gemm):
                monkeypatch.setattr(module, "on_gpu", arrays.is_tensor)

    yield pretend
    forget_plans()
