"""A run with --container safetensors, from start to end."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from blockscale.errors import BlockscaleError
from blockscale.files.output import work_folder
from blockscale.files.output_folder import check_folder
from blockscale.formats import BlockFormat
from blockscale.models.convert import convert_checkpoint
from blockscale.pipeline.calibration.options import Options, calibration_options
from blockscale.pipeline.job import Destination
from blockscale.pipeline.observer import Observer
from blockscale.pipeline.presets import Preset
from blockscale.pipeline.recipe import Recipe
from blockscale.pipeline.result import Result, summarize
from blockscale.pipeline.run import opened_executor
from blockscale.pipeline.safetensors.layouts import Layout
from blockscale.pipeline.safetensors.planning import plan_folder
from blockscale.pipeline.safetensors.source import open_source
from blockscale.pipeline.safetensors.writing import write_folder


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
                from blockscale.pipeline.safetensors.calibrated import CalibratedFolder  # it brings SciPy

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
