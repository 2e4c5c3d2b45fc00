"""The job that llama.cpp's llama-quantize does: a GGUF in, with its options and its metadata order."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from blockscale.executor import Threads
from blockscale.files.gguf.reader import read_gguf
from blockscale.files.model import Value
from blockscale.files.staging.destination import check_destination
from blockscale.models.gguf.merged import UNKNOWN_TO_FORKS, unmerged
from blockscale.models.gguf.pruning import prune, renumbered
from blockscale.planning.gguf.importance import Importance, load_importance
from blockscale.planning.gguf.planner import GgufPlanner
from blockscale.planning.gguf.routing import Traits
from blockscale.planning.job import Destination
from blockscale.planning.recipe import Recipe
from blockscale.planning.result import Result
from blockscale.progress import Observer
from blockscale.simd.threads import thread_count
from blockscale.writing.run import run_job


@dataclass(frozen=True)
class LlamaRequest:
    source: Path
    destination: Destination
    recipe: Recipe
    imatrix: str | None = None
    include_weights: Sequence[str] = ()
    exclude_weights: Sequence[str] = ()
    prune_layers: Collection[int] = ()
    metadata_overrides: Sequence[tuple[str, Value]] = ()
    threads: int | None = None
    dry_run: bool = False


@dataclass(frozen=True)
class LlamaResult(Result):
    source_bytes: int  # of the tensors that were not pruned


def llama_quantize(request: LlamaRequest, observer: Observer | None = None) -> LlamaResult:
    executor = Threads(thread_count(request.threads))
    if not request.dry_run:
        check_destination(request.destination.path, force=True)
    importance = None
    if request.imatrix is not None:
        importance = load_importance(request.imatrix, request.include_weights, request.exclude_weights)

    whole = unmerged(read_gguf(request.source), UNKNOWN_TO_FORKS)
    traits = Traits.of(whole)  # the presets go on counting the layers that are pruned
    pruned = request.prune_layers
    model = prune(whole, pruned) if pruned else whole
    count_key = f"{traits.architecture}.block_count"
    planner = GgufPlanner(
        model,
        traits,
        request.recipe,
        request.destination,
        importance and _after_pruning(importance, pruned),
        first_edits=request.metadata_overrides,
        last_edits=[(count_key, model.metadata[count_key])] if pruned else [],
        is_dry_run=request.dry_run,
    )
    result = run_job(planner.job(), executor, observer or Observer(), force=True, dry_run=request.dry_run)
    return LlamaResult(**vars(result), source_bytes=sum(tensor.nbytes for tensor in model.tensors))


def _after_pruning(importance: Importance, pruned: Collection[int]) -> Importance:
    return replace(
        importance,
        entries={
            new: values for old, values in importance.entries.items() if (new := renumbered(old, pruned))
        },
        set_aside=frozenset(new for old in importance.set_aside if (new := renumbered(old, pruned))),
    )
