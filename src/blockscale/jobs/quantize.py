"""The main job: a hub id, a checkpoint folder or a GGUF in, and a quantized model out."""

import inspect
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from blockscale.calibration.options import calibration_options
from blockscale.errors import BlockscaleError
from blockscale.files.gguf.dialects import dialect_named
from blockscale.files.gguf.reader import GgufModel
from blockscale.files.hub import HUB_URL
from blockscale.files.model import Model, Value, ValueType
from blockscale.files.staging.destination import check_destination
from blockscale.jobs.command import command_line
from blockscale.models.source import MTP_MODES, open_model
from blockscale.planning.importance import for_blocks_of, load_importance
from blockscale.planning.job import Destination, Job, quantizing_job
from blockscale.planning.layers import select_mtp
from blockscale.planning.presets import Preset, find_preset
from blockscale.planning.recipe import Recipe, optional_format, parse_overrides, parse_size, read_overrides
from blockscale.planning.result import Result
from blockscale.progress import Observer
from blockscale.simd.threads import thread_count
from blockscale.writing.run import opened_executor, run_job

_CONTAINERS = ("gguf", "safetensors")
_GGUF_ONLY = (
    *("pure", "imatrix", "tensor_type", "tensor_type_file", "token_embedding_type", "output_tensor_type"),
    *("allow_requantize", "ids", "mtp", "target_size", "target_bpw", "types", "save_mix"),
)
_SOURCE_SUFFIXES = re.compile(
    r"([-._](b?f16|f32|fp16|fp32))?(-[0-9]{5}-of-[0-9]{5})?(\.gguf)?$", re.IGNORECASE
)


def quantize_model(
    source: str | Path,
    output: str | Path | None = None,
    preset: str | int = "Q4_0_ROCMFP4",
    *,
    container: str = "gguf",
    pure: bool = False,
    imatrix: str | Path | None = None,
    tensor_type: str | Sequence[str] | Mapping[str, str] = (),
    tensor_type_file: str | Path | None = None,
    token_embedding_type: str | None = None,
    output_tensor_type: str | None = None,
    allow_requantize: bool = False,
    ids: str = "rocmfpx",
    split_max_size: str | int | None = None,
    revision: str | None = None,
    mtp: str = "keep",
    tokenizer_pre: str | None = None,
    calibrate: bool = False,
    calibration_text: str | Path | None = None,
    calibration_tokens: int | None = None,
    seed: int | None = None,
    statistics: str | Path | None = None,
    target_size: str | int | None = None,
    target_bpw: float | None = None,
    types: str | Sequence[str] | None = None,
    save_mix: str | Path | None = None,
    report: str | Path | None = None,
    threads: int | None = None,
    ray: str | None = None,
    dry_run: bool = False,
    force: bool = False,
    observer: Observer | None = None,
) -> Result:
    """Quantize `source` and write the result. Each keyword is the flag of `blockscale quantize`.

    `output` is a file or a folder; by default the file is NAME-PRESET.gguf in the current folder.
    With `container="safetensors"` it is the folder to create, by default NAME-PRESET.
    `tensor_type` holds "REGEX=TYPE" items, or maps REGEX to TYPE. Nothing is printed: notes and
    warnings are in the result, and an `observer` hears of them, and of progress, as the run goes.
    Bad input raises BlockscaleError.
    """
    arguments = dict(locals())
    observer, threads = observer or Observer(), thread_count(threads)
    output, imatrix, tensor_type_file = map(_expand_home, (output, imatrix, tensor_type_file))
    limit = None if split_max_size is None else parse_size(split_max_size)
    asked = {
        "text": _optional_path(calibration_text),
        "tokens": calibration_tokens,
        "seed": seed,
        "statistics": _optional_path(statistics),
        "target_size": None if target_size is None else parse_size(target_size),
        "target_bpw": target_bpw,
        "types": types,
        "save_mix": _optional_path(save_mix),
        "report": _optional_path(report),
    }
    if container not in _CONTAINERS:
        raise BlockscaleError(f"unknown --container {container!r}; choose one of {', '.join(_CONTAINERS)}")
    if container == "safetensors":
        from blockscale.jobs.safetensors.layouts import layout_named  # a GGUF needs none of these
        from blockscale.jobs.safetensors.run import FolderRun

        _refuse_gguf_flags(arguments)
        layout, command = layout_named(preset), command_line(quantize_model, arguments)
        folder = _output_folder(source, output, layout.format.label)
        writer = FolderRun(layout, folder, limit, calibrate, asked, tokenizer_pre, threads, force, command)
        return writer.run(source, revision, ray, dry_run, observer)

    recipe = Recipe(
        preset=find_preset(preset, pure),
        pure=pure,
        overrides=parse_overrides(tensor_type)
        + (read_overrides(tensor_type_file) if tensor_type_file else ()),
        token_embedding_type=optional_format(token_embedding_type),
        output_tensor_type=optional_format(output_tensor_type),
        allow_requantize=allow_requantize,
    )
    if mtp not in MTP_MODES:
        raise BlockscaleError(f"unknown --mtp {mtp!r}; choose one of {', '.join(MTP_MODES)}")
    dialect = dialect_named(ids)
    if recipe.preset.base:
        dialect.tensor_id(recipe.preset.base, f"the preset {recipe.preset.name}")
    destination = Destination(_output_path(source, output, recipe.preset, mtp), ids, limit)
    if not dry_run:
        # Shards have other names, which only the plan will tell.
        check_destination(destination.path, force=force or limit is not None, inputs=[Path(source)])
    calibration = calibration_options(calibrate, asked, recipe, destination, imatrix, force)
    if calibration and mtp == "only":
        raise BlockscaleError(
            "calibration runs the whole model, and --mtp only leaves most of it out; drop one of them"
        )
    importance = None if imatrix is None else load_importance(imatrix)

    with opened_executor(ray, threads, None if dry_run else destination.path.parent, observer) as executor:
        model = _open_model(source, revision, mtp, tokenizer_pre)
        executor.check_inputs(model.files)
        if importance and mtp == "only":
            importance = for_blocks_of(importance, model)

        def make_job(recipe: Recipe) -> Job:
            job = quantizing_job(model, recipe, destination, importance)
            return replace(job, inputs=[*job.inputs, Path(tensor_type_file)]) if tensor_type_file else job

        if calibration is None:
            return run_job(make_job(recipe), executor, force=force, dry_run=dry_run, observer=observer)
        from blockscale.calibration.run import CalibratedRun  # it brings SciPy and the runtime

        run = CalibratedRun(model, calibration, executor, threads, force, observer)
        return run.run(recipe, make_job, destination.path, dry_run, command_line(quantize_model, arguments))


def _refuse_gguf_flags(arguments: Mapping[str, Any]) -> None:
    parameters = inspect.signature(quantize_model).parameters
    given = [name for name in _GGUF_ONLY if arguments[name] not in (parameters[name].default, [], {})]
    if given:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in given)
        raise BlockscaleError(f"only a GGUF has a use for {flags}; leave out that or --container safetensors")


def _optional_path(path: str | Path | None) -> Path | None:
    return None if path is None else Path(_expand_home(path) or "")


def _expand_home(path: str | Path | None) -> str | None:
    """Python leaves a ~ as it is, and so does a shell in --imatrix=~/FILE."""
    return None if path is None else os.path.expanduser(path)  # noqa: PTH111  (keeps a trailing slash)


def _source_name(source: str | Path) -> str:
    """Known before anything is downloaded, so that an output which exists is refused at once."""
    if url := HUB_URL.fullmatch(str(source)):
        source = unquote(url["file"] or url["repo"])
    path = Path(os.path.normpath(Path(source).absolute()))
    if path.suffix in (".safetensors", ".json"):
        path = path.parent
    if path.parent.name == "snapshots":  # the hub's cache: models--ORG--NAME/snapshots/COMMIT
        return path.parent.parent.name.rpartition("--")[2]
    return path.name


def _output_path(source: str | Path, output: str | Path | None, preset: Preset, mtp: str) -> Path:
    if output is not None and not (os.fspath(output).endswith(os.sep) or os.path.isdir(output)):  # noqa: PTH112
        return Path(output)
    return Path(output or "") / f"{_stem(source)}{'-MTP' if mtp == 'only' else ''}-{preset.name}.gguf"


def _output_folder(source: str | Path, output: str | Path | None, type_name: str) -> Path:
    folder = Path(f"{_stem(source)}-{type_name}" if output is None else output)
    if folder.suffix.lower() in (".gguf", ".safetensors"):
        raise BlockscaleError(
            f"--container safetensors writes a folder, and {folder} reads as a file; drop its suffix"
        )
    return folder if folder.name else folder.absolute()


def _stem(source: str | Path) -> str:
    return _SOURCE_SUFFIXES.sub("", _source_name(source), count=1) or "model"


def _open_model(source: str | Path, revision: str | None, mtp: str, tokenizer_pre: str | None) -> Model:
    model = open_model(source, revision, mtp, tokenizer_pre)
    if isinstance(model, GgufModel):
        model = select_mtp(model, mtp)
        if tokenizer_pre is not None:
            model.metadata["tokenizer.ggml.pre"] = Value(ValueType.STRING, tokenizer_pre)
    kinds = {kind for tensor in model.tensors if (kind := getattr(tensor, "quantized_as", None))}
    if kinds:
        model.notes.append(
            f"the checkpoint is already quantized ({', '.join(sorted(kinds))}); "
            "its 16-bit original, if there is one, would give a better result"
        )
    return model
