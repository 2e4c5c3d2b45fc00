"""The main job: a hub id, a checkpoint folder or a GGUF in, and a quantized model out."""

from dataclasses import replace

from blockscale.calibration.options import Options
from blockscale.executor import Executor
from blockscale.files.staging.whole_output import write_whole
from blockscale.jobs.orders import checked_order
from blockscale.planning.gguf.routing import mix_as_overrides
from blockscale.planning.job import Planner
from blockscale.planning.request import Request, takes_fields_of
from blockscale.planning.result import Result, summarize
from blockscale.progress import Observer
from blockscale.simd.threads import thread_count
from blockscale.writing.run import opened_executor, run_job, write


@takes_fields_of(Request)
def quantize_model(request: Request) -> Result:
    """Quantize `source` and write the result. Each keyword is the flag of `blockscale quantize`.

    `output` is a file or a folder; by default the file is NAME-PRESET.gguf in the current folder.
    With `container="safetensors"` it is the folder to create, by default NAME-PRESET.
    `tensor_type` holds "REGEX=TYPE" items, or maps REGEX to TYPE. Nothing is printed: notes and
    warnings are in the result, and an `observer` hears of them, and of progress, as the run goes.
    Bad input raises BlockscaleError.
    """
    threads, order = thread_count(request.threads), checked_order(request)
    observer = request.observer or Observer()
    folder = None if request.dry_run else order.destination.path.parent
    with opened_executor(request.ray, threads, folder, observer) as executor:
        planner = order.open_source(executor)
        if order.calibration:
            return _calibrate_and_write(request, order.calibration, planner, executor, threads, observer)
        return run_job(planner.job(), executor, observer, force=request.force, dry_run=request.dry_run)


def _calibrate_and_write(
    request: Request, options: Options, planner: Planner, executor: Executor, threads: int, observer: Observer
) -> Result:
    # These bring SciPy and the runtime.
    from blockscale.calibration.report.page import render_report
    from blockscale.calibration.run import Calibrator

    calibrator, errors, evidence = Calibrator(planner, options, executor, threads, observer), None, None
    with calibrator.prepared(request.force, request.dry_run) as job:
        observer.planned(job.plan)
        if not request.dry_run:
            fitted, evidence = calibrator.fit(job)
            job = planner.with_fitted(job, fitted.tensors, fitted.errors)
            job.check_output(request.force)
            errors = write(job, executor, observer, force=request.force)

    # These files come last, or they would be in the way of a command that is repeated to resume.
    if options.save_mix:
        write_whole(options.save_mix, mix_as_overrides(job.plan.tensors).encode(), force=True)
    if options.report and evidence:
        choices, _ = planner.to_fit(job)  # the model's names tell the layers
        plan = replace(job.plan, tensors=tuple(choices))
        shown = summarize(plan, (errors or {}) | fitted.errors, calibrator.warnings)
        write_whole(options.report, render_report(shown, evidence, request.command_line()), force=True)
    return replace(summarize(job.plan, errors, calibrator.warnings), calibration=evidence)
