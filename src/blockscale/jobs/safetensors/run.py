"""A run with --container safetensors, from start to end."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from blockscale.calibration.options import Options, calibration_options
from blockscale.errors import BlockscaleError
from blockscale.files.staging.output import work_folder
from blockscale.files.staging.output_folder import check_folder
from blockscale.formats import BlockFormat
from blockscale.jobs.safetensors.layouts import Layout
from blockscale.jobs.safetensors.planning import plan_folder
from blockscale.jobs.safetensors.source import open_source
from blockscale.jobs.safetensors.writing import write_folder
from blockscale.models.convert.checkpoint import convert_checkpoint
from blockscale.planning.job import Destination
from blockscale.planning.presets import Preset
from blockscale.planning.recipe import Recipe
from blockscale.planning.result import Result, summarize
from blockscale.progress import Observer
from blockscale.writing.run import opened_executor


@dataclass(frozen=True)
class FolderRun:
    layout: Layout
    folder: Path
    split_max_size: int | None
    calibrate: bool
    asked: Mapping[str, Any]  # of calibration, as `calibration_options` takes it
    tokenizer_pre: str | None
    threads: int
    force: bool  # for a report
    command: str

    def run(
        self, name: str | Path, revision: str | None, ray: str | None, dry_run: bool, observer: Observer
    ) -> Result:
        if not dry_run:
            check_folder(self.folder)
        recipe = Recipe(Preset(self.layout.format.label, None, self.layout.format))
        calibration = self._calibration(recipe)
        with opened_executor(
            ray, self.threads, None if dry_run else self.folder.parent, observer
        ) as executor:
            source = open_source(name, revision)
            executor.check_inputs(source.files)
            planned = plan_folder(
                source, self.layout, self.folder, self.split_max_size, calibration is not None
            )
            if calibration:
                from blockscale.jobs.safetensors.calibrated import CalibratedFolder  # it brings SciPy

                model = convert_checkpoint(source.folder, mtp="drop", tokenizer_pre=self.tokenizer_pre)
                run = CalibratedFolder(source, planned, model, calibration, executor, self.threads, observer)
                return replace(run.calibrate(recipe, dry_run, self.command), files=(self.folder,))
            if not dry_run:
                observer.working_in(work_folder(self.folder))
            observer.planned(planned.plan)
            errors = (
                None if dry_run else write_folder(planned, source.arrays, source.files, executor, observer)
            )
        return replace(summarize(planned.plan, errors), files=(self.folder,))

    def _calibration(self, recipe: Recipe) -> Options | None:
        wanted = self.calibrate or self.asked["text"]
        if wanted and not isinstance(self.layout.format, BlockFormat):
            raise BlockscaleError(
                f"{self.layout.format.label} cannot be calibrated; leave out --calibrate and "
                "--calibration-text, or choose MXFP4 or NVFP4"
            )
        if self.tokenizer_pre is not None and not wanted:
            raise BlockscaleError(
                "--container safetensors copies the tokenizer, and only --calibrate has a use for "
                "--tokenizer-pre; leave it out"
            )
        for path in filter(None, (self.asked["statistics"], self.asked["report"])):
            if path.resolve().parent == self.folder.resolve():
                raise BlockscaleError(f"{path} is in the output, which must start empty; put it elsewhere")
        destination = Destination(self.folder.absolute())
        return calibration_options(self.calibrate, self.asked, recipe, destination, None, self.force)
