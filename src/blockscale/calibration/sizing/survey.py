"""What each tensor would cost the model's output in each type, in time linear in the depth.

Each tensor is rounded once, to a probe type. The tensors of one kind in one span of layers share a
stream, in which they alone are rounded; its KL divergence at the end is their joint cost. That is
shared out by how much each disturbs the residual stream. Other types cost more or less in proportion
to their Hessian-weighted error on a sample of rows.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from blockscale.backends.cpu.runner import Runner
from blockscale.calibration.fitting.folding import run_and_fold
from blockscale.calibration.fitting.problems import Problem, head_problem, stages
from blockscale.calibration.fitting.rounding import Factor, plain_factor, round_rows
from blockscale.calibration.fitting.solving import solve
from blockscale.calibration.tensors import HeldTensor, read_floats
from blockscale.evaluation.divergence import divergences
from blockscale.evaluation.layerwise import Streams, through_body, walk
from blockscale.executor import Executor
from blockscale.files.model import LazyTensor, Model
from blockscale.formats import Q4_0_ROCMFP4, BlockFormat, Format
from blockscale.models.tracer import Trace
from blockscale.planning.roles import is_eligible
from blockscale.progress import Observer

Costs = dict[str, dict[str, float]]  # mean KL divergence, by tensor and type name

PROBE = Q4_0_ROCMFP4
SURVEY_TOKENS, PROBE_TOKENS, _PROBE_LENGTH = 4096, 1024, 256
MIDDLE_SPANS = 4  # the first layer and the last, which are unlike the rest, have a span each
_SAMPLE_ROWS = 32


class Survey:
    def __init__(
        self, model: Model, types: Sequence[Format], threads: int, executor: Executor, observer: Observer
    ) -> None:
        self.runner, self.executor, self.observer = Runner(model, threads), executor, observer
        self.weights = self.runner.weights
        self.types = list(dict.fromkeys([PROBE, *(fmt for fmt in types if isinstance(fmt, BlockFormat))]))
        self._losses: dict[str, dict[str, float]] = {}
        self._streams: dict[Hashable, Streams] = {}  # by kind and span
        self._disturbances: dict[Hashable, dict[str, float]] = defaultdict(dict)  # by stream, then tensor

    def measure(self, chunks: np.ndarray) -> Costs:
        length = min(chunks.shape[1], _PROBE_LENGTH)
        fitting = chunks[_spread(len(chunks), SURVEY_TOKENS // chunks.shape[1])]
        # Between the chunks that are fitted on, where there are enough.
        probing = np.roll(chunks, -1, axis=0)[_spread(len(chunks), PROBE_TOKENS // length), :length]
        self.observer.started("Surveying", 0, len(self.runner.structure.body) + 2)
        streams, clean = (Streams.embedded(self.runner, own) for own in (fitting, probing))
        for trace, _ in walk(streams, clean):
            self._sublayer(trace, streams, clean)
            self.observer.advanced(1)
        joint = self._joint_costs(streams, clean)
        self.observer.advanced(2)

        costs = {}
        for key, members in self._disturbances.items():
            for name, disturbance in members.items():
                losses = self._losses[name]
                own = joint[key] * disturbance / (sum(members.values()) or 1) / (losses[PROBE.name] or 1)
                costs[name] = {type_name: own * loss for type_name, loss in losses.items()}
        return costs

    def _sublayer(self, trace: Trace, streams: Streams, clean: Streams) -> None:
        unfolded = dict(self.weights.tensors)
        after, _ = run_and_fold(trace, streams)
        probes, sublayer = self._probes(stages(trace, streams)), trace.sublayer
        # A matrix's kind is its place in a sublayer's function.
        keys = {
            matrix.name: (sublayer.function, place, self._span(sublayer.layer))
            for place, matrix in enumerate(trace.matrices)
            if matrix.name in probes
        }
        exact = clean.after(trace)
        for key in self._streams.keys() - keys.values():
            self._streams[key].advance(trace)
        for name, key in keys.items():
            unrounded = self.weights.tensors[name]
            self.weights.replace(probes[name])
            disturbed = clean.after(trace)
            self._streams[key] = self._streams[key].after(trace) if key in self._streams else disturbed
            self.weights.replace(unrounded)
            self._disturbances[key][name] = _relative_change(disturbed, exact)
        self.weights.tensors, streams.arrays, clean.arrays = unfolded, after.arrays, exact.arrays

    def _span(self, index: int) -> int:
        middle = self.runner.network.layers - 2
        return -1 if index == 0 else MIDDLE_SPANS if index > middle else (index - 1) * MIDDLE_SPANS // middle

    def _joint_costs(self, streams: Streams, clean: Streams) -> dict[Hashable, float]:
        model, head = self.runner.model, head_problem(streams)
        tables = [table.name for table in self.runner.structure.tables]
        for name, probe in self._probes(
            [[head, *(Problem(own) for own in tables if own != head.name)]]
        ).items():
            other = Runner(model, self.runner.threads)
            other.weights.replace(probe)
            self._disturbances[name][name] = 1.0
            self._streams[name] = (
                through_body(other, clean.chunks) if name in tables else replace(clean.copy(), runner=other)
            )
        found = np.nan_to_num(divergences(clean, list(self._streams.values())), nan=10, posinf=10)
        return dict(zip(self._streams, (found.sum(axis=1) / max(found.shape[1], 1)).tolist(), strict=True))

    def _probes(self, all_stages: Iterable[list[Problem]]) -> dict[str, LazyTensor]:
        """Each matrix in the probe type. Every type's loss is noted on the way."""
        sources = self.weights.tensors
        parts: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        for stage in all_stages:
            problems = [problem for problem in stage if self._has_a_choice(sources[problem.name])]
            for part in solve(
                problems, sources, {problem.name: PROBE for problem in problems}, self.executor
            ):
                parts[part.name][part.start] = part.data
            for problem in problems:
                if problem.name not in self._losses:
                    self._losses[problem.name] = self._sample_losses(problem)
        joined = {
            name: np.concatenate([data for _, data in sorted(own.items())]) for name, own in parts.items()
        }
        return {name: HeldTensor(name, sources[name].shape, PROBE, data) for name, data in joined.items()}

    def _has_a_choice(self, tensor: LazyTensor) -> bool:
        return tensor.columns % PROBE.block_size == 0 and is_eligible(
            tensor, self.runner.network.settings.architecture
        )

    def _sample_losses(self, problem: Problem) -> dict[str, float]:
        tensor = self.weights.tensors[problem.name]
        height = tensor.rows // tensor.matrices
        picked = (problem.matrix * height + _spread(height, _SAMPLE_ROWS)).tolist()
        rows = np.concatenate([read_floats(tensor, row, row + 1) for row in picked])
        types = [fmt for fmt in self.types if tensor.columns % fmt.block_size == 0]
        factor = problem.hessian.common_factor() if problem.hessian else plain_factor(tensor.columns)
        with closing(self.executor.map(_loss, ((rows, fmt, factor) for fmt in types))) as losses:
            return {fmt.name: loss for fmt, loss in zip(types, losses, strict=True)}


def _relative_change(streams: Streams, exact: Streams) -> float:
    with np.errstate(all="ignore"):
        change = sum(np.square(x - y).sum(axis=2) for x, y in zip(streams.arrays, exact.arrays, strict=True))
        relative = change / sum(np.square(y).sum(axis=2) for y in exact.arrays)
    return float(np.nan_to_num(relative, posinf=0).mean())


def _loss(task: tuple[np.ndarray, BlockFormat, Factor]) -> float:
    return round_rows(*task).loss


def _spread(size: int, count: int) -> np.ndarray:
    count = min(max(count, 1), size)
    return np.arange(count) * size // count
