"""Sublayers that no model has: seeded programs over the Ops, whose values are used again in any order."""

import random

import numpy as np
import torch
from eager_ops import EagerOps

from blockscale.models.ops import BlockKeys, History, KeyValues, Memory, Parameter, Rotation, Router, Sublayer
from blockscale.models.tracer import Node, trace_of

WIDTH, TOKENS = 32, list(range(9))
ROTATION = Rotation(np.array([1.0, 0.1]))
FUNCTIONS = "identity", "gelu", "silu", "sigmoid", "softplus"
ROUTERS = Router(2), Router(2, "softmax", False, 1.5, 3, 2), Router(3, "sigmoid", True, 0.5, 3, 2)


class RandomModel:
    """Two sublayers over two streams. Every value is WIDTH wide, so any may be given to any operation."""

    def __init__(self, seed):
        self.tensors, self.random = {}, np.random.default_rng(seed)
        self.streams = [self.random.normal(size=(len(TOKENS), WIDTH)).astype(np.float32) for _ in range(2)]
        self.traces, streams = [], (Node("input", (), (WIDTH,)),) * 2
        for layer in range(2):
            caches = KeyValues(2, 16, 8), History(WIDTH, 3, 1 + layer), Memory(4, 8, 8), BlockKeys(8, 2)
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

        def perhaps(*shape):
            return tensor(*shape) if choose.random() < 0.5 else None

        def linear(x, rows=WIDTH):
            return ops.linear(x, tensor(rows, x.shape[-1]), perhaps(rows))

        def mixture():
            routing = ops.route(linear(streams[0], 6), choose.choice(ROUTERS), perhaps(6))
            hidden = ops.experts(ops.spread(value(), routing), routing, tensor(6, 16, WIDTH), perhaps(6, 16))
            return ops.mix(ops.experts(ops.scale(hidden, 0.5), routing, tensor(6, WIDTH, 16)), routing)

        def by_head():
            routing = ops.route_to_heads(4)
            return ops.gather(ops.experts(ops.split(value(), routing), routing, tensor(4, 8, 8)), routing)

        def scan():
            count = choose.choice((4, 4, WIDTH))
            decays = ops.scale(ops.activate(ops.take(value(), 0, count), "softplus"), -0.5)
            if count == 4 and choose.random() < 0.5:
                q, k = (ops.scale(ops.take(value(), 8, 16), 0.2) for _ in "qk")
                return ops.accumulate(q, ops.activate(k, "sigmoid"), value(), decays, at.caches[2])
            return ops.scan(value(), value(), decays, ops.take(value(), 1, 1, 4), at.caches[2])

        def attention():
            v = ops.take(value(), 4, 8, 2) if choose.random() < 0.5 else linear(value(), 16)
            selection = ops.select(linear(streams[0], 96), linear(streams[1], 8), at.caches[3], ROTATION, 2)
            options = ROTATION, 0.1, choose.choice((5, None)), perhaps(4), choose.choice((selection, None))
            return ops.attend(linear(value(), 64), value(), v, at.caches[0], *options)

        heads = (1, 2, 4)
        steps = [
            lambda: linear(value()),
            lambda: ops.add(value(), linear(value())),
            lambda: ops.add(value(), value()),
            lambda: ops.norm(value(), 0.1, tensor(choose.choice((8, WIDTH))), None, False),
            lambda: ops.norm(value(), 0.1, tensor(WIDTH), tensor(WIDTH), True),
            lambda: ops.scale(value(), 0.7),
            lambda: ops.cap(value(), 2.0),
            lambda: ops.normalize(value(), 0.1, choose.choice((8, WIDTH))),
            lambda: ops.weigh(value(), tensor(choose.choice((1, 4, WIDTH)))),
            lambda: ops.shift(value(), tensor(WIDTH)),
            lambda: ops.clamp(value(), choose.choice((-np.inf, -0.5)), 1.0, choose.choice((0.0, 1.0))),
            lambda: ops.repeat(ops.total(value(), 4), 4),
            lambda: ops.activate(value(), choose.choice(FUNCTIONS)),
            lambda: ops.gate(value(), ops.cap(value(), 2.0), choose.choice(FUNCTIONS)),
            lambda: ops.gate(value(), value(), "sigmoid"),
            lambda: ops.gate(value(), ops.take(value(), 3, 1, choose.choice(heads)), "sigmoid"),
            by_head,
            lambda: ops.take(linear(value(), 2 * WIDTH), 4, WIDTH // (count := choose.choice(heads)), count),
            lambda: ops.take(value(), 0, WIDTH),
            lambda: ops.join(ops.take(value(), 1, 4, 4), linear(value(), 16), choose.choice(heads)),
            mixture,
            lambda: ops.add(value(), mixture()),
        ]
        chosen = [
            *choose.choices(steps, k=10),
            attention,
            scan,
            lambda: ops.convolve(
                value(), perhaps(WIDTH, 3), at.caches[1], choose.choice(FUNCTIONS), perhaps(WIDTH)
            ),
        ]
        for step in choose.sample(chosen, len(chosen)):
            values.append(step())
        return values[-1], value()
