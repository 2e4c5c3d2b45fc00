"""Calibration from start to end: text, survey, the final plan, the fitted tensors, and the evidence."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from threadpoolctl import threadpool_limits

from blockscale.calibration.estimate import describe, estimate
from blockscale.calibration.evidence import compare
from blockscale.calibration.fitting.sequential import Fitted, Fitter
from blockscale.calibration.options import Options
from blockscale.calibration.plain import plainly_rounded
from blockscale.calibration.sizing.survey import Survey
from blockscale.calibration.sizing.target import Sizing
from blockscale.calibration.statistics import Statistics, read_statistics, statistics_key
from blockscale.calibration.store import Store
from blockscale.calibration.text.chunks import calibration_chunks, with_sampler
from blockscale.errors import BlockscaleError
from blockscale.executor import Executor
from blockscale.files.staging.destination import check_destination
from blockscale.files.staging.whole_output import write_whole
from blockscale.models.architecture import UnknownArchitectureError, network_for
from blockscale.planning.fingerprint import fingerprint
from blockscale.planning.gguf.planner import GgufPlanner
from blockscale.planning.job import Job, Planner
from blockscale.planning.result import Calibration
from blockscale.progress import Observer
from blockscale.words import some_of

_CHUNK_LENGTH = 512
_WIDE = 4096  # from here on, factorising a Hessian is worth LAPACK's own threads


class _HoldingWarnings:
    """An Observer that passes all on, and keeps warnings for the result."""

    def __init__(self, caller: Observer, warnings: list[str]) -> None:
        self._caller, self._warnings = caller, warnings

    def warned(self, message: str) -> None:
        self._warnings.append(message)
        if hasattr(self._caller, "warned"):  # one that is no subclass may not have it
            self._caller.warned(message)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._caller, name)


class Calibrator:
    def __init__(
        self, planner: Planner, options: Options, executor: Executor, threads: int, observer: Observer
    ) -> None:
        self.warnings: list[str] = []
        self._observer = cast(Observer, _HoldingWarnings(observer, self.warnings))
        self._model, self._options, self._executor, self._threads = planner.model, options, executor, threads
        self._planner, self._store = planner, Store(planner.destination.path)
        try:
            self._network = network_for(self._model)
        except UnknownArchitectureError as error:
            raise BlockscaleError(
                f"{error.cause}, which calibration needs; use --imatrix with a file from llama-imatrix"
            ) from None
        self._sizing = None
        if options.has_target and isinstance(planner, GgufPlanner):
            self._sizing = Sizing(planner, options)
        self._draft = self._sizing.job({}) if self._sizing else planner.job()  # until the survey is in

    @contextmanager
    def prepared(self, force: bool, dry_run: bool) -> Iterator[Job]:
        """Gives the final job. What `fit` gives can be read until the context ends."""
        options, model, sizing, store = self._options, self._model, self._sizing, self._store
        self._check_outputs(force, dry_run)
        key, path = statistics_key(model, options), options.statistics
        kept = read_statistics(path, key) if path and path.exists() else None
        writes_text, surveys = not (options.text or kept), bool(sizing and not (kept and kept.costs))
        self._observer.noted(describe(*estimate(model, self._threads, options.tokens, writes_text, surveys)))

        asked = key, options.target_size, options.target_bpw, [fmt.name for fmt in options.types]
        identity = hashlib.sha256(fingerprint(self._draft) + repr(asked).encode()).digest()
        widest = max(tensor.columns for tensor in model.tensors)
        # LAPACK's threads spin after each call, and would take the CPUs from the kernels.
        with threadpool_limits(self._threads if widest > _WIDE else 1, "blas"):
            if dry_run:  # it must leave an interrupted run's work alone
                yield sizing.job(self._gather_statistics(key, kept).costs) if sizing else self._draft
                if options.report:
                    self._observer.warned(f"a dry run measures nothing, so {options.report} is not written")
                return
            with store.opened(identity):
                self._observer.working_in(store.folder)
                self._statistics = self._gather_statistics(key, kept, store.path("statistics"))
                job = sizing.job(self._statistics.costs) if sizing else self._draft
                yield replace(job, inputs=[*job.inputs, store.journal])

    def fit(self, job: Job) -> tuple[Fitted, Calibration]:
        """The tensors, under the model's names, and how well they do."""
        choices, sources = self._planner.to_fit(job)
        statistics, executor, observer = self._statistics, self._executor, self._observer
        model, planned = replace(self._model, tensors=list(sources.values())), {t.name: t for t in choices}
        fitted = Fitter(model, planned, self._store, self._threads, executor, observer).fit(statistics.chunks)
        if fitted.unreached:
            observer.warned(
                f"no token reached {some_of(fitted.unreached)}, so plain rounding was used; try more text"
            )
        if fitted.overflowed:
            observer.warned(
                f"activations overflowed, and those tokens were left out, for {some_of(fitted.overflowed)}"
            )

        calibrated = plain = None
        if len(statistics.held_out):
            unfitted = [tensor for tensor in choices if tensor.name not in fitted.tensors]
            variants = [
                plainly_rounded(unfitted, {**sources, **fitted.tensors}, executor),
                plainly_rounded(choices, sources, executor),
            ]
            calibrated, plain = compare(self._model, variants, statistics.held_out, self._threads, observer)
        curve = self._sizing.curve(statistics.costs, job.plan) if self._sizing else ()
        return fitted, Calibration(statistics.chunks.size, calibrated, plain, curve)

    def _check_outputs(self, force: bool, dry_run: bool) -> None:
        options, job = self._options, self._draft
        text = [options.text] if options.text else []
        shards = {shard.path.resolve() for shard in job.plan.shards}
        for path in filter(None, (options.statistics, options.save_mix, options.report)):
            check_destination(path, force=True, inputs=[*job.inputs, *text])
            if path.resolve() in shards:
                raise BlockscaleError(f"{path} is a shard of the output; choose another name")
        if not dry_run:
            job.check_output(force, text)
            self._store.check_space(job.plan.size)

    def _gather_statistics(self, key: str, kept: Statistics | None, own: Path | None = None) -> Statistics:
        """`own` is the copy that an interrupted run resumes from."""
        options, model, observer = self._options, self._model, self._observer
        found = read_statistics(own, key) if own and own.exists() else kept

        def keep(statistics: Statistics) -> None:
            for path in filter(None, (own, options.statistics)):
                write_whole(path, statistics.to_bytes(), force=True)

        if found is None:
            length = min(_CHUNK_LENGTH, self._network.context_length, options.tokens)
            fitting, held_out = calibration_chunks(model, options, length, self._threads, observer)
            found = Statistics(key, with_sampler(model, fitting) if options.text else fitting, held_out)
        for chunks in (found.chunks, found.held_out):
            self._network.checked_tokens(chunks)
        keep(found)
        if options.has_target and not {fmt.name for fmt in options.types} <= set(found.surveyed):
            survey = Survey(model, options.types, self._threads, self._executor, observer)
            found.costs, found.surveyed = survey.measure(found.chunks), [fmt.name for fmt in options.types]
            keep(found)
        return found
