"""Scans that keep a matrix of memory for each head, a chunk of tokens at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from blockscale.backends.torch.batch import Batch
from blockscale.backends.torch.memory import scan_chunk
from blockscale.models.ops import L2_NORM_EPSILON, Memory

_LEAST_LOG_DECAY = -40.0  # all is forgotten by then, and lower ones would cost their sums precision


class _Chunks:
    """Values are [runs, heads, chunks, size, width]. The padding's tokens neither decay nor write."""

    def __init__(self, b: Batch, decays: Tensor, cache: Memory) -> None:
        self._b, self._cache, count = b, cache, decays.shape[1] // cache.heads
        self.size = min(b.places.shape[1], scan_chunk(count))
        logs = self.of(decays.clamp(_LEAST_LOG_DECAY, 0), count).cumsum(3)
        self.since_start, self._until_end = logs.exp(), (logs[..., -1:, :] - logs).exp()
        # [later token, earlier token, key entry]
        is_earlier = torch.ones(self.size, self.size, dtype=torch.bool, device=logs.device).tril()[..., None]
        self._between = torch.where(is_earlier, logs[..., None, :] - logs[..., None, :, :], -torch.inf).exp()

    def of(self, x: Tensor, width: int) -> Tensor:
        by_head, missing = self._b.by_run(x, -1, width).transpose(1, 2), -self._b.places.shape[1] % self.size
        return F.pad(by_head, (0, 0, 0, missing)).unflatten(2, (-1, self.size))

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        """Each token's product with what is left of the keys up to its own."""
        if self._between.shape[-1] == 1:
            return (q @ k.mT) * self._between[..., 0]
        return ((k[..., None, :, :] * self._between) @ q[..., None])[..., 0]

    def answers(self, q: Tensor, k: Tensor, v: Tensor, recalling: Tensor | None = None) -> Tensor:
        """A token writes `v`, less `recalling` times the memory at its chunk's start."""
        b, cache = self._b, self._cache
        scores, q, k = self.scores(q, k), q * self.since_start, k * self._until_end
        memory, answers = b.recalled(cache, v, cache.heads, cache.key_size, cache.value_size), []
        for chunk in range(v.shape[2]):
            written = (
                v[:, :, chunk] if recalling is None else v[:, :, chunk] - recalling[:, :, chunk] @ memory
            )
            answers.append(q[:, :, chunk] @ memory + scores[:, :, chunk] @ written)
            memory = memory * self.since_start[:, :, chunk, -1:].mT + k[:, :, chunk].mT @ written
        b.keep(cache, memory)
        return torch.cat(answers, 2)[:, :, : b.places.shape[1]].transpose(1, 2).reshape(b.places.size, -1)


def scan(b: Batch, qk: Tensor, v: Tensor, decays: Tensor, betas: Tensor, cache: Memory) -> Tensor:
    """After Yang, Kautz and Hatamizadeh, "Gated Delta Networks", 2025.

    A token adds its key times a correction to the memory, and its correction depends linearly on the
    earlier ones. So one triangular system gives a chunk's, as a function of the memory at its start.
    """
    chunks = _Chunks(b, decays, cache)
    qk = chunks.of(qk, cache.key_size)
    q, k = (qk * (qk.square().sum(-1, keepdim=True) + L2_NORM_EPSILON).rsqrt()).chunk(2, 1)
    q, k = (own.repeat(1, cache.heads // own.shape[1], 1, 1, 1) for own in (q * cache.key_size**-0.5, k))
    betas = chunks.of(betas.sigmoid(), 1)
    wanted = betas * torch.cat([chunks.of(v, cache.value_size), k * chunks.since_start], -1)
    if chunks.size > 1:
        wanted = torch.linalg.solve_triangular(
            betas * chunks.scores(k, k), wanted, upper=False, unitriangular=True
        )
    return chunks.answers(q, k, *wanted.split([cache.value_size, cache.key_size], -1))


def accumulate(b: Batch, q: Tensor, k: Tensor, v: Tensor, decays: Tensor, cache: Memory) -> Tensor:
    chunks, sharing = _Chunks(b, decays, cache), cache.heads * cache.key_size // k.shape[1]
    q, k = (chunks.of(own, cache.key_size).repeat_interleave(sharing, 1) for own in (q, k))
    return chunks.answers(q, k, chunks.of(v, cache.value_size))
