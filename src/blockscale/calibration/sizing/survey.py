"""What each tensor would cost the model's output in each type, in time linear in the depth.

Each tensor is rounded once, to a probe type. The tensors of one kind in one span of layers share a
stream, in which they alone are rounded; its KL divergence at the end is their joint cost. That is
shared out by how much each disturbs the residual stream. Other types cost more or less in proportion
to their Hessian-weighted error on a sample of rows.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing

import numpy as np

from blockscale.calibration.divergence import divergences
from blockscale.calibration.fitting.problems import Original, Problem, head_problem, run_and_fold, stages
from blockscale.calibration.fitting.rounding import Factor, plain_factor, round_rows
from blockscale.calibration.fitting.solving import solve
from blockscale.calibration.fitting.sublayer import Sublayer
from blockscale.calibration.tensors import HeldTensor, matrices_of, read_floats
from blockscale.evaluation.layerwise import block_recorder, embed_chunks, run_chunks
from blockscale.executor import Executor
from blockscale.files.model import LazyTensor, Model
from blockscale.formats import Q4_0_ROCMFP4, BlockFormat, Format
from blockscale.models.architecture import network_for
from blockscale.models.forward.network import EMBEDDING
from blockscale.models.forward.weights import Weights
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
        network = network_for(model, Weights(model, threads))
        self.network, self.weights, self.executor, self.observer = (
            network,
            network.weights,
            executor,
            observer,
        )
        self.types = list(dict.fromkeys([PROBE, *(fmt for fmt in types if isinstance(fmt, BlockFormat))]))
        self._losses: dict[str, dict[str, float]] = {}
        self._streams: dict[str, np.ndarray] = {}  # by kind and span
        self._disturbances: dict[str, dict[str, float]] = defaultdict(dict)  # by stream, then tensor

    def measure(self, chunks: np.ndarray) -> Costs:
        network, length = self.network, min(chunks.shape[1], _PROBE_LENGTH)
        fitting = chunks[_spread(len(chunks), SURVEY_TOKENS // chunks.shape[1])]
        # Between the chunks that are fitted on, where there are enough.
        probing = np.roll(chunks, -1, axis=0)[_spread(len(chunks), PROBE_TOKENS // length), :length]
        self.observer.started("Surveying", 0, 2 * network.layers + 2)
        stream, clean = embed_chunks(network, fitting), embed_chunks(network, probing)
        for index in range(network.layers):
            for half in (0, 1):
                stream, clean = self._sublayer(Sublayer(network, index, half), stream, clean)
                self.weights.unload()
                self.observer.advanced(1)
        joint = self._joint_costs(probing, stream, clean)
        self.observer.advanced(2)

        costs = {}
        for key, members in self._disturbances.items():
            for name, disturbance in members.items():
                losses = self._losses[name]
                own = joint[key] * disturbance / (sum(members.values()) or 1) / (losses[PROBE.name] or 1)
                costs[name] = {type_name: own * loss for type_name, loss in losses.items()}
        return costs

    def _sublayer(
        self, sublayer: Sublayer, stream: np.ndarray, clean: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        around = Original(stream, np.empty_like(stream))
        unfolded = dict(self.weights.tensors)
        run_and_fold(sublayer, around)
        probes = self._probes(stages(sublayer, stream))
        keys = {name: f"{name.split('.')[2]} {self._span(sublayer.index)}" for name in probes}

        def advanced(*streams: np.ndarray) -> list[np.ndarray]:
            together = np.concatenate(streams)
            run_chunks(self.network, sublayer.record, together, out=together)
            return np.split(together, len(streams))

        bystanders = [key for key in self._streams if key not in keys.values()]
        after, *moved = advanced(clean, *(self._streams[key] for key in bystanders))
        self._streams |= dict(zip(bystanders, moved, strict=True))
        for name, probe in probes.items():
            key, exact = keys[name], self.weights.tensors[name]
            self.weights.replace(probe)
            results = advanced(clean, *([self._streams[key]] if key in self._streams else []))
            self.weights.replace(exact)
            self._streams[key] = results[-1]
            with np.errstate(all="ignore"):
                relative = np.square(results[0] - after).sum(axis=2) / np.square(after).sum(axis=2)
            self._disturbances[key][name] = float(np.nan_to_num(relative, posinf=0).mean())
        self.weights.tensors = unfolded
        return around.after, after

    def _span(self, index: int) -> int:
        middle = self.network.layers - 2
        return -1 if index == 0 else MIDDLE_SPANS if index > middle else (index - 1) * MIDDLE_SPANS // middle

    def _joint_costs(self, probing: np.ndarray, stream: np.ndarray, clean: np.ndarray) -> dict[str, float]:
        network = self.network
        tables = [head_problem(network, stream), *[Problem(EMBEDDING)] * (network.head_name != EMBEDDING)]
        heads = dict.fromkeys(self._streams, network)
        for name, probe in self._probes([tables]).items():
            heads[name] = other = copy.copy(network)
            other.weights = network.weights.with_tensor(probe)
            self._disturbances[name][name] = 1.0
            self._streams[name] = embed_chunks(other, probing) if name == EMBEDDING else clean.copy()
        if EMBEDDING in heads:
            for index in range(network.layers):
                run_chunks(
                    network,
                    block_recorder(network, index),
                    self._streams[EMBEDDING],
                    out=self._streams[EMBEDDING],
                )
                self.weights.unload()
        for own in (clean, *self._streams.values()):
            run_chunks(network, network.final_norm, own, out=own)
        others = [(heads[key], own.reshape(-1, network.width)) for key, own in self._streams.items()]
        found = np.nan_to_num(
            divergences(network, clean.reshape(-1, network.width), others), nan=10, posinf=10
        )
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
            tensor, self.network.settings.architecture
        )

    def _sample_losses(self, problem: Problem) -> dict[str, float]:
        tensor = self.weights.tensors[problem.name]
        height = tensor.rows // matrices_of(tensor)
        picked = (problem.matrix * height + _spread(height, _SAMPLE_ROWS)).tolist()
        rows = np.concatenate([read_floats(tensor, row, row + 1) for row in picked])
        types = [fmt for fmt in self.types if tensor.columns % fmt.block_size == 0]
        factor = problem.hessian.common_factor() if problem.hessian else plain_factor(tensor.columns)
        with closing(self.executor.map(_loss, ((rows, fmt, factor) for fmt in types))) as losses:
            return {fmt.name: loss for fmt, loss in zip(types, losses, strict=True)}


def _loss(task: tuple[np.ndarray, BlockFormat, Factor]) -> float:
    return round_rows(*task).loss


def _spread(size: int, count: int) -> np.ndarray:
    count = min(max(count, 1), size)
    return np.arange(count) * size // count
