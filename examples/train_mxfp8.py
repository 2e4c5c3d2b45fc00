"""Train one small character-level transformer twice, in bf16 and in MXFP8, and plot both loss curves.

    python examples/train_mxfp8.py [--text FILE] [--steps 300] [--plot loss.png] [--device cuda]

Both runs start from the same weights and see the same batches. The exit status is 1 if their final
losses on held-out text differ by more than 2 %. Needs torch and matplotlib.
"""

import argparse
import copy
import random
import sys
from pathlib import Path

import torch
from torch import nn

from blockscale.torch import swap_linear_layers

WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 128, 4, 2, 64, 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each next byte."""
        with torch.autocast(windows.device.type, torch.bfloat16):
            logits = self.head(self.blocks(self.embedding(windows[:, :-1]) + self.positions))
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())


def generated_text() -> bytes:
    """Sentences whose ends repeat words from their starts, so that attention has work to do."""
    pick = random.Random(0).choice
    animals = ["otter", "heron", "badger", "lynx", "marten", "plover", "newt", "stoat", "wren", "hare"]
    verbs = ["follows", "greets", "avoids", "watches", "feeds", "startles"]
    places = ["mill", "ford", "orchard", "quarry", "harbour", "old bridge", "north gate"]
    pairs = ((pick(animals), pick(animals)) for _ in range(10_000))
    return "".join(
        f"The {a} {pick(verbs)} the {b} by the {pick(places)}, so the {b} {pick(verbs)} the {a}. "
        for a, b in pairs
    ).encode()


def train(model: nn.Module, batches: torch.Tensor) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=len(batches))
    losses = []
    for batch in batches:
        loss = model(batch.long())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def plot(curves: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for (label, losses), width in zip(curves.items(), (2.5, 1.0), strict=True):
        axes.plot(losses, label=label, linewidth=width)
    axes.set(xlabel="step", ylabel="training loss (nats per byte)", yscale="log")
    axes.set_yticks([0.25, 0.5, 1, 2, 4], ["0.25", "0.5", "1", "2", "4"])
    axes.minorticks_off()
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a file to learn (default: generated sentences)")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", type=Path, default=Path("loss.png"))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if options.text and not (options.text.is_file() and options.text.stat().st_size >= 1000):
        parser.error(f"{options.text} must be a file of at least 1000 bytes")
    if options.steps < 1 or not options.plot.parent.is_dir():
        parser.error("give a positive --steps, and a --plot in a folder that exists")

    torch.manual_seed(0)
    content = options.text.read_bytes() if options.text else generated_text()
    text = torch.frombuffer(bytearray(content), dtype=torch.uint8).to(options.device)
    training, held_out = (part.unfold(0, CONTEXT + 1, 1) for part in text.tensor_split([len(text) * 9 // 10]))
    batches = training[torch.randint(len(training), (options.steps, BATCH))]
    held_out = held_out[torch.randint(len(held_out), (256,))].long()

    models = {"bf16": Transformer().to(options.device)}
    models["MXFP8"] = copy.deepcopy(models["bf16"])
    swap_linear_layers(models["MXFP8"].blocks)

    curves, finals = {}, {}
    for name, model in models.items():
        losses = train(model, batches)
        with torch.no_grad():
            finals[name] = model(held_out).item()
        label = f"{name}: held-out loss {finals[name]:.4f}"
        curves[label] = losses
        print(label)
    plot(curves, options.plot)
    gap = finals["MXFP8"] / finals["bf16"] - 1
    print(f"MXFP8 against bf16: {gap:+.2%}. Wrote {options.plot}")
    return 0 if abs(gap) <= 0.02 else 1


if __name__ == "__main__":
    sys.exit(main())
