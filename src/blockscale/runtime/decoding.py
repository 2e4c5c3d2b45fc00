"""The loop that makes tokens, for any number of sequences side by side."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from blockscale.array_api import Array, beside, namespace
from blockscale.runtime.engine import Session

# From a sequence's logits to its next token. None ends that sequence.
Chooser = Callable[[Array], int | None]


def decode(
    session: Session, prompts: Sequence[Sequence[int]], choosers: Sequence[Chooser]
) -> Iterator[dict[int, int]]:
    """Each step's new tokens, by sequence, until all have ended or the longest fills the context."""
    new, running = list(prompts), list(range(len(prompts)))
    while (
        running
        and max(held + len(own) for held, own in zip(session.lengths, new, strict=True)) < session.context
    ):
        if all(len(own) == 1 for own in new):
            hidden = session.step([own[0] for own in new])
        else:
            lasts = [session.prefill(own, sequence) for sequence, own in enumerate(new)]
            hidden = namespace(lasts[0]).concat(lasts)
        chosen = {}
        if len(running) < len(hidden):
            hidden = hidden[beside(hidden, np.array(running))]
        for sequence, logits in zip(running, session.engine.logits(hidden), strict=True):
            if (token := choosers[sequence](logits)) is not None:
                chosen[sequence] = token
        new, running = [[chosen.get(sequence, 0)] for sequence in range(len(new))], list(chosen)
        yield chosen
