"""A calibrated run from start to end: text, survey, plan, fit, evidence, output."""

import hashlib
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from blockscale.calibration.estimate import describe, estimate
from blockscale.calibration.evidence import compare
from blockscale.calibration.fitting.sequential import Fitted, Fitter
from blockscale.calibration.options import Options
from blockscale.calibration.plain import plainly_rounded
from blockscale.calibration.report.page import render_report
from blockscale.calibration.sizing.survey import Survey
from blockscale.calibration.sizing.target import Sizing, mix_as_overrides
from blockscale.calibration.statistics import Statistics, read_statistics, statistics_key
from blockscale.calibration.store import Store, opened_store, store_folder
from blockscale.calibration.text.chunks import calibration_chunks, with_sampler
from blockscale.errors import BlockscaleError
from blockscale.executor import Executor
from blockscale.files.checkpoint_text import some_of
from blockscale.files.model import Model
from blockscale.files.staging.destination import check_destination
from blockscale.files.staging.whole_output import write_whole
from blockscale.models.architecture import UnknownArchitectureError, network_for
from blockscale.models.network import Network
from blockscale.planning.fingerprint import fingerprint
from blockscale.planning.job import Job
from blockscale.planning.recipe import Recipe
from blockscale.planning.result import Calibration, Result, summarize
from blockscale.progress import Observer
from blockscale.writing.run import run_job

_CHUNK_LENGTH = 512
_WIDE = 4096  # from here on, factorising a Hessian is worth LAPACK's own threads


class CalibratedRun:
    def __init__(
        self,
        model: Model,
        options: Options,
        executor: Executor,
        threads: int,
        force: bool,
        observer: Observer,
    ) -> None:
        self.model, self.options, self.executor = model, options, executor
        self.threads, self.force, self.observer = threads, force, observer
        self.warnings: list[str] = []

    def run(
        self, recipe: Recipe, make_job: Callable[[Recipe], Job], output: Path, dry_run: bool, command: str
    ) -> Result:
        """`command` is for the report."""
        options, network = self.options, self._network(self.model)
        sizing = Sizing(recipe, make_job, options) if options.has_target else None
        job = sizing.job({}) if sizing else make_job(recipe)
        self._check_side_files(job)
        if not dry_run:
            self._check_room(job)
        key = statistics_key(self.model, options)
        kept = options.statistics and options.statistics.exists() and read_statistics(options.statistics, key)
        needs = estimate(
            self.model,
            self.threads,
            options.tokens,
            not (options.text or kept),
            bool(sizing and not (kept and kept.costs)),
        )
        self.observer.noted(describe(*needs))

        asked = key, options.target_size, options.target_bpw, [fmt.name for fmt in options.types]
        identity = hashlib.sha256(fingerprint(job) + repr(asked).encode()).digest()
        widest = max(tensor.columns for tensor in self.model.tensors)
        # LAPACK's threads spin after each call, and would take the CPUs from the kernels.
        with threadpool_limits(self.threads if widest > _WIDE else 1, "blas"):
            if dry_run:  # it must leave an interrupted run's work alone
                job = sizing.job(self._statistics(network, key, kept or None).costs) if sizing else job
                result = run_job(job, self.executor, dry_run=True, observer=self.observer)
            else:
                with opened_store(output, identity) as store:
                    self.observer.working_in(store.folder)
                    statistics = self._statistics(network, key, kept or None, store.path("statistics"))
                    job = sizing.job(statistics.costs) if sizing else job
                    self.observer.planned(job.plan)
                    curve = sizing.curve(statistics.costs, job.plan) if sizing else ()
                    result = self._fit_and_write(job, statistics, store, curve)
        return self._finish(result, job, command)

    def _finish(self, result: Result, job: Job, command: str) -> Result:
        """These files come last, or they would be in the way of a command that is repeated to resume."""
        options = self.options
        if options.report and result.dry_run:
            self.warnings.append(f"a dry run measures nothing, so {options.report} is not written")
        result = replace(result, warnings=(*result.warnings, *self.warnings))
        if options.save_mix:
            write_whole(options.save_mix, mix_as_overrides(job.plan.tensors).encode(), force=True)
        if options.report and result.calibration:
            write_whole(options.report, render_report(result, result.calibration, command), force=True)
        return result

    def _network(self, model: Model) -> Network:
        try:
            return network_for(model)
        except UnknownArchitectureError as error:
            raise BlockscaleError(
                f"{error.cause}, which calibration needs; use --imatrix with a file from llama-imatrix"
            ) from None

    def _inputs(self, job: Job) -> list[Path]:
        return [*job.inputs, *filter(None, [self.options.text])]

    def _check_side_files(self, job: Job) -> None:
        options, shards = self.options, {shard.path.resolve() for shard in job.plan.shards}
        for path in filter(None, (options.statistics, options.save_mix, options.report)):
            check_destination(path, force=True, inputs=self._inputs(job))
            if path.resolve() in shards:
                raise BlockscaleError(f"{path} is a shard of the output; choose another name")

    def check_output(self, job: Job) -> None:
        """Another container overrides this and `write`."""
        for shard in job.plan.shards:
            check_destination(shard.path, force=self.force, inputs=self._inputs(job))

    def write(self, job: Job) -> Result:
        return run_job(job, self.executor, force=self.force, observer=self.observer, announce=False)

    def _check_room(self, job: Job) -> None:
        self.check_output(job)
        path = job.plan.shards[0].path
        stored = sum(file.stat().st_size for file in store_folder(path).glob("*"))
        needed, free = 2 * job.plan.size - stored, shutil.disk_usage(path.parent).free
        if needed > free:
            raise BlockscaleError(
                f"cannot write {path}: calibration needs {needed / 1e9:.2f} GB, twice the output, and "
                f"{free / 1e9:.2f} GB are free; make room, or choose another disk"
            )

    def _statistics(
        self, network: Network, key: str, kept: Statistics | None, own: Path | None = None
    ) -> Statistics:
        """`own` is the copy that an interrupted run resumes from."""
        options = self.options
        found = read_statistics(own, key) if own and own.exists() else kept

        def keep(statistics: Statistics) -> None:
            for path in filter(None, (own, options.statistics)):
                write_whole(path, statistics.to_bytes(), force=True)

        if found is None:
            length = min(_CHUNK_LENGTH, network.context_length, options.tokens)
            fitting, held_out = calibration_chunks(self.model, options, length, self.threads, self.observer)
            found = Statistics(key, with_sampler(self.model, fitting) if options.text else fitting, held_out)
        for chunks in (found.chunks, found.held_out):
            network.checked_tokens(chunks)
        keep(found)
        if options.has_target and not {fmt.name for fmt in options.types} <= set(found.surveyed):
            found.costs = Survey(
                self.model, options.types, self.threads, self.executor, self.observer
            ).measure(found.chunks)
            found.surveyed = [fmt.name for fmt in options.types]
            keep(found)
        return found

    def _fit_and_write(
        self, job: Job, statistics: Statistics, store: Store, curve: tuple[tuple[int, float], ...]
    ) -> Result:
        planned = {tensor.name: tensor for tensor in job.plan.tensors}
        model = replace(self.model, tensors=list(job.sources.values()))
        fitted = Fitter(model, planned, store, self.threads, self.executor, self.observer).fit(
            statistics.chunks
        )
        self._warn_of_fallbacks(fitted)
        ready = [
            replace(t, source=t.format, scale=None) if t.name in fitted.tensors else t
            for t in job.plan.tensors
        ]
        writing = Job(
            replace(job.plan, tensors=tuple(ready)),
            {**job.sources, **fitted.tensors},
            [*job.inputs, store.mark],
        )

        calibrated = plain = None
        if len(statistics.held_out):
            variants = [plainly_rounded(writing, self.executor), plainly_rounded(job, self.executor)]
            calibrated, plain = compare(
                self.model, variants, statistics.held_out, self.threads, self.observer
            )
        written = self.write(writing)
        errors = {tensor.name: tensor.error or 0.0 for tensor in written.tensors} | fitted.errors
        return replace(
            summarize(job.plan, errors),
            calibration=Calibration(statistics.chunks.size, calibrated, plain, curve),
        )

    def _warn_of_fallbacks(self, fitted: Fitted) -> None:
        if fitted.unreached:
            self.warnings.append(
                f"no token reached {some_of(fitted.unreached)}, so plain rounding was used; try more text"
            )
        if fitted.overflowed:
            self.warnings.append(
                f"activations overflowed, and those tokens were left out, for {some_of(fitted.overflowed)}"
            )
