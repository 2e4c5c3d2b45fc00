"""The rules of which presets are made: a type for a role, in the layers that meet a condition."""

from collections.abc import Callable
from typing import NamedTuple

from blockscale.formats import Format
from blockscale.planning.roles import Role


class LayerContext(NamedTuple):
    """What a rule may depend on."""

    i: int  # the layer
    n: int  # the number of layers
    has_imatrix: bool
    is_calibrated: bool
    queries_per_key: int


def _more_bits(p: LayerContext) -> bool:
    """llama.cpp's favoured layers: the first and last eighths, and every third between them."""
    return p.i < p.n // 8 or p.i >= 7 * p.n // 8 or (p.i - p.n // 8) % 3 == 2


CONDITIONS: dict[str, Callable[[LayerContext], bool]] = {
    "always": lambda p: True,
    "favoured": _more_bits,
    "favoured+quarter": lambda p: _more_bits(p) or p.i >= 3 * p.n // 4,
    "favoured+third": lambda p: _more_bits(p) or p.i >= 2 * p.n // 3,
    "favoured+half": lambda p: _more_bits(p) or p.i >= p.n // 2,
    "first": lambda p: p.i < p.n // 16,
    "first+eighth": lambda p: p.i < p.n // 16 or p.i >= 7 * p.n // 8,
    "first+sixteenth": lambda p: p.i < p.n // 16 or p.i >= 15 * p.n // 16,
    "early": lambda p: p.i < p.n // 2,
    "late": lambda p: p.i >= 2 * p.n // 3,
    "middle": lambda p: p.n // 8 <= p.i < 7 * p.n // 8,
    "first two": lambda p: p.i < 2,
    "first four": lambda p: p.i < 4,
    "opening": lambda p: p.i < p.n // 8,
    "weighted opening": lambda p: p.i < p.n // 8 and p.has_imatrix,
    "unweighted opening": lambda p: p.i < p.n // 8 and not (p.has_imatrix or p.is_calibrated),
    "grouped": lambda p: p.queries_per_key >= 4,
}


class TypeRule(NamedTuple):
    format: Format
    when: str = "always"
    otherwise: "TypeRule | Format | None" = None  # None is the base type

    def choose(self, place: LayerContext) -> Format | None:
        if CONDITIONS[self.when](place):
            return self.format
        return self.otherwise.choose(place) if isinstance(self.otherwise, TypeRule) else self.otherwise


def rules_for(**by_roles: TypeRule | Format) -> dict[Role, TypeRule]:
    """A keyword lists roles, joined by underscores: `k_v=Q5_K`."""
    return {
        Role(role): rule if isinstance(rule, TypeRule) else TypeRule(rule)
        for roles, rule in by_roles.items()
        for role in roles.split("_")
    }
