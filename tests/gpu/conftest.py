from types import SimpleNamespace

import pytest
from triton_runs import INTERPRETED, TARGETS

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


@pytest.fixture(autouse=True)
def loops_in_an_older_interpreter(monkeypatch):
    """Triton 3.6 takes a loop's bound by `int` of a one-element array, which recent NumPy refuses."""
    if not (INTERPRETED and pytest.importorskip("triton").__version__.startswith("3.6.")):
        return
    from triton.runtime import interpreter

    def patch(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)


@pytest.fixture
def compile_for(monkeypatch):
    """A function after which each launch is compiled for a target, and not run. Its list gets the kernels."""
    import triton

    def pretend(name):
        (triple, shared_kib), kernels = TARGETS[name], []
        target = triton.backends.compiler.GPUTarget(*triple)

        def compile_only(kernel, grid):
            def launch(*arguments, **options):
                kernels.append(compiled := kernel.warmup(*arguments, grid=grid, **options))
                assert compiled.asm["cubin" if target.backend == "cuda" else "hsaco"].startswith(b"\x7fELF")
                assert compiled.metadata.shared <= shared_kib * 1024

            return launch

        driver = SimpleNamespace(
            get_current_device=lambda: name, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(triton.JITFunction, "__getitem__", compile_only)
        return kernels

    return pretend
