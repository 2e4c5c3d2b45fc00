"""Sublayers that no model has: seeded programs over the Ops, whose values are used again in any order."""

import random

import numpy as np
import torch
from eager_ops import EagerOps

from blockscale.models.ops import History, KeyValues, Parameter, Rotation, Sublayer
from blockscale.models.tracer import Node, trace_of

WIDTH, TOKENS = 32, list(range(9))
ROTATION = Rotation(np.array([1.0, 0.1]))


class RandomModel:
    """Two sublayers over two streams. Every value is WIDTH wide, so any may be given to any operation."""

    def __init__(self, seed):
        self.tensors, self.random = {}, np.random.default_rng(seed)
        self.streams = [self.random.normal(size=(len(TOKENS), WIDTH)).astype(np.float32) for _ in range(2)]
        self.traces, streams = [], (Node("input", (), (WIDTH,)),) * 2
        for layer in range(2):
            caches = KeyValues(2, 16, 8), History(WIDTH, 3)
            self.traces.append(trace_of(Sublayer(self.program, 2 * seed + layer, caches), streams))

    def eager(self, tensors):
        ops = EagerOps({name: torch.tensor(values).double() for name, values in tensors.items()}, TOKENS)
        streams = [torch.tensor(stream).double() for stream in self.streams]
        for trace in self.traces:
            streams = trace.sublayer(ops, *streams)
        return np.stack(streams)

    def program(self, ops, at, *streams):
        choose, values, made = random.Random(at.layer), list(streams), []

        def value():
            return choose.choice(values[-2:] if choose.random() < 0.7 else values)

        def tensor(*shape):
            made.append(name := f"{at.layer}.{len(made)}.weight")
            size = shape[-1] ** -0.5 if len(shape) > 1 else 1
            self.tensors.setdefault(name, self.random.normal(0, size, shape).astype(np.float32))
            return Parameter(name, shape)

        def linear(x, rows=WIDTH):
            return ops.linear(x, tensor(rows, x.shape[-1]), tensor(rows) if choose.random() < 0.5 else None)

        def mixture():
            routing = ops.route(linear(streams[0], 3), 2)
            hidden = ops.experts(ops.spread(value(), routing), routing, tensor(3, 16, WIDTH))
            return ops.mix(ops.experts(ops.scale(hidden, 0.5), routing, tensor(3, WIDTH, 16)), routing)

        def attention():
            v = ops.take(value(), 4, 8, 2) if choose.random() < 0.5 else linear(value(), 16)
            return ops.attend(linear(value(), 64), value(), v, at.caches[0], ROTATION, 0.1, 5)

        heads = (1, 2, 4)
        steps = [
            lambda: linear(value()),
            lambda: ops.add(value(), linear(value())),
            lambda: ops.add(value(), value()),
            lambda: ops.norm(value(), 0.1, tensor(choose.choice((8, WIDTH))), None, False),
            lambda: ops.norm(value(), 0.1, tensor(WIDTH), tensor(WIDTH), True),
            lambda: ops.scale(value(), 0.7),
            lambda: ops.cap(value(), 2.0),
            lambda: ops.activate(value(), choose.choice(("gelu", "silu", "sigmoid"))),
            lambda: ops.gate(value(), value(), choose.choice(("gelu", "silu", "sigmoid"))),
            lambda: ops.gate(value(), ops.take(value(), 3, 1), "sigmoid"),
            lambda: ops.take(linear(value(), 2 * WIDTH), 4, WIDTH // (count := choose.choice(heads)), count),
            lambda: ops.take(value(), 0, WIDTH),
            lambda: ops.join(ops.take(value(), 1, 4, 4), linear(value(), 16), choose.choice(heads)),
            mixture,
            lambda: ops.add(value(), mixture()),
        ]
        chosen = [
            *choose.choices(steps, k=10),
            attention,
            lambda: ops.convolve(value(), tensor(WIDTH, 3), at.caches[1]),
        ]
        for step in choose.sample(chosen, len(chosen)):
            values.append(step())
        return values[-1], value()
