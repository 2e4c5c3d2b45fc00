"""The presets: for each, a base type and the rules that give some tensors another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import NamedTuple

from blockscale.errors import BlockscaleError
from blockscale.formats import (
    BF16,
    F16,
    F32,
    FORK_FORMATS,
    MXFP4,
    NVFP4,
    Q4_0,
    Q4_1,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    Format,
)
from blockscale.formats import Q2_0_ROCMFPX as R2
from blockscale.formats import Q3_0_ROCMFPX as R3
from blockscale.formats import Q4_0_ROCMFP4 as R4
from blockscale.formats import Q4_0_ROCMFP4_FAST as R4F
from blockscale.formats import Q6_0_ROCMFPX as R6
from blockscale.formats import Q8_0_ROCMFPX as R8
from blockscale.planning.roles import Role


class LayerContext(NamedTuple):
    """What a rule may depend on."""

    i: int  # the layer
    n: int  # the number of layers
    has_imatrix: bool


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
    "opening": lambda p: p.has_imatrix and p.i < p.n // 8,
}


class TypeRule(NamedTuple):
    format: Format
    when: str = "always"
    otherwise: Format | None = None  # None is the base type

    def choose(self, place: LayerContext) -> Format | None:
        return self.format if CONDITIONS[self.when](place) else self.otherwise


@dataclass(frozen=True)
class Preset:
    name: str
    file_type: int | None  # general.file_type, and the preset's number on a command line
    base: Format | None  # None changes no tensor
    rules: Mapping[Role, TypeRule] = field(default_factory=dict)
    # These take Q8_0 in a model with exactly eight experts, where they are a tiny share of the file.
    with_eight_experts: tuple[Role, ...] = ()
    falcon_head: Format | None = None
    outside_experts: Format | None = None  # for every tensor that is not a stack of experts
    pure: bool = False  # implies --pure
    needs_pure: bool = False  # its mix is llama.cpp's business; only the base type is ours
    search: bool = True  # may use our scale search for MXFP4 and NVFP4

    @property
    def is_stock(self) -> bool:
        return self.base is not None and self.base not in FORK_FORMATS


def _rules(**by_roles: TypeRule | Format) -> dict[Role, TypeRule]:
    """A keyword lists roles, joined by underscores: `k_v=Q5_K`."""
    return {
        Role(role): rule if isinstance(rule, TypeRule) else TypeRule(rule)
        for roles, rule in by_roles.items()
        for role in roles.split("_")
    }


_V, _KV = (Role.V,), (Role.K, Role.V)


def _with_q6_k_head(name: str, file_type: int, base: Format, **more: TypeRule | Format) -> Preset:
    """What llama.cpp does for a quantized preset that says nothing else."""
    return Preset(name, file_type, base, _rules(output_tied=Q6_K, **more), _KV, falcon_head=Q8_0)


_ROCMFP4 = _with_q6_k_head(
    "Q4_0_ROCMFP4", 100, R4, v_o=Q5_K, down=TypeRule(Q5_K, "late", Q6_K), gate=TypeRule(Q5_K, "favoured")
)
_ROCMFP4_FAST = Preset("Q4_0_ROCMFP4_FAST", 103, R4F, {}, _KV)

# fmt: off
_TABLE = (
    _ROCMFP4,
    Preset("Q4_0_ROCMFP4_LEAN", 101, R4, _rules(embedding_tied=Q5_K), _KV),
    Preset("Q4_0_ROCMFP4_COHERENT", 102, R4, _rules(embedding_tied=Q6_K), _KV),
    _ROCMFP4_FAST,
    Preset("Q4_0_ROCMFP4_FAST_COHERENT", 104, R4F, _rules(embedding_tied=Q6_K), _KV),
    Preset("Q4_0_ROCMFP4_STRIX", 105, R4F, _rules(embedding_tied=Q6_K, k_v=R4), _V),
    Preset("Q4_0_ROCMFP4_STRIX_LEAN", 106, R4F, _rules(embedding_tied=Q5_K, k_v=R4), _V),
    replace(_ROCMFP4, name="Q4_0_ROCMFP4_EVEN", pure=True),
    replace(_ROCMFP4_FAST, name="Q4_0_ROCMFP4_FAST_EVEN", pure=True),

    Preset("Q6_0_ROCMFPX", 110, R6, _rules(q_k_v_o=TypeRule(R8, "first"), down=TypeRule(R8, "first+eighth"))),
    Preset("Q8_0_ROCMFPX", 111, R8),
    Preset("Q3_0_ROCMFPX", 112, R3, _rules(
        embedding_tied_output=R4F, q_o=Q5_K, k_v=TypeRule(Q5_K, "early", Q4_K),
        down=TypeRule(Q5_K, "favoured+third"), gate=TypeRule(R6, "favoured"))),
    Preset("Q3_0_ROCMFPX_AGENT", 113, R3, _rules(
        embedding_tied_output_gate=R6, q_o=Q6_K, k_v=TypeRule(Q6_K, "early", Q5_K),
        down=TypeRule(Q6_K, "favoured+half"), up=TypeRule(R6, "favoured+quarter"))),
    Preset("Q6_0_ROCMFPX_AGENT", 114, R6, _rules(
        embedding_tied_output=R8, q_k_v_o_gate_up=TypeRule(R8, "favoured"),
        down=TypeRule(R8, "favoured+quarter"))),
    Preset("Q8_0_ROCMFPX_AGENT", 115, R8, _rules(
        embedding_tied_output=Q8_0, q_k_v_o=TypeRule(Q8_0, "favoured+half"),
        down=TypeRule(Q8_0, "favoured+quarter"), gate_up=TypeRule(Q8_0, "favoured"))),
    Preset("Q6_0_ROCMFPX_STRIX_LEAN", 116, R4F, _rules(
        embedding_tied_output_q_k_v_o=R6, down_gate=TypeRule(R6, "favoured")), _V),
    Preset("Q6_0_ROCMFPX_STRIX_SPEED", 117, R4F, _rules(embedding_tied_output_q_k_v_o=R6), _V),
    Preset("Q6_0_ROCMFPX_STRIX_QUALITY", 118, R6, _rules(
        embedding_tied_output_q_k_v_o=R8, down_gate=TypeRule(R8, "favoured+quarter")), _V),
    Preset("Q6_0_ROCMFPX_LEAN", 116, R6),
    Preset("Q6_0_ROCMFPX_AGENT_LEAN", 117, R6, _rules(
        embedding_tied_output=Q6_K, q_k_v_o=TypeRule(Q6_K, "first"),
        down=TypeRule(Q6_K, "first+sixteenth"), gate_up=TypeRule(Q6_K, "favoured"))),
    _with_q6_k_head("Q2_0_ROCMFPX", 119, R2),

    Preset("MXFP4_MOE", 38, MXFP4, outside_experts=Q8_0, search=False),
    _with_q6_k_head("MXFP4", 38, MXFP4, embedding=Q6_K, mtp=Q8_0),
    _with_q6_k_head("NVFP4", 39, NVFP4, embedding=Q6_K, mtp=Q8_0),

    _with_q6_k_head("Q4_0", 2, Q4_0, down=TypeRule(Q4_1, "opening")),
    _with_q6_k_head("Q4_1", 3, Q4_1),
    _with_q6_k_head("Q5_0", 8, Q5_0, down=TypeRule(Q5_1, "opening")),
    _with_q6_k_head("Q5_1", 9, Q5_1),
    _with_q6_k_head("Q5_K_S", 16, Q5_K),
    _with_q6_k_head("Q6_K", 18, Q6_K),
    Preset("Q8_0", 7, Q8_0),
    Preset("Q4_K_S", 14, Q4_K, needs_pure=True),
    Preset("Q4_K_M", 15, Q4_K, needs_pure=True),
    Preset("Q5_K_M", 17, Q5_K, needs_pure=True),

    Preset("BF16", 32, BF16),
    Preset("F16", 1, F16),
    Preset("F32", 0, F32),
    Preset("COPY", None, None),
)

# llama.cpp's presets whose base type we do not encode.
_FOREIGN = {
    "Q2_K": 10, "Q3_K_S": 11, "Q3_K_M": 12, "Q3_K_L": 13, "IQ2_XXS": 19, "IQ2_XS": 20, "Q2_K_S": 21,
    "IQ3_XS": 22, "IQ3_XXS": 23, "IQ1_S": 24, "IQ4_NL": 25, "IQ3_S": 26, "IQ3_M": 27, "IQ2_S": 28,
    "IQ2_M": 29, "IQ4_XS": 30, "IQ1_M": 31, "TQ1_0": 36, "TQ2_0": 37, "Q1_0": 40,
}
# fmt: on

PRESETS = {preset.name: preset for preset in _TABLE}

# Where presets share a number, the first in the table has it, unless the forks disagree.
_SYNONYMS = {
    **{str(preset.file_type): preset.name for preset in reversed(_TABLE) if preset.file_type is not None},
    **{str(number): name for name, number in _FOREIGN.items()},
    **{name: f"{name}_M" for name in ("Q3_K", "Q4_K", "Q5_K")},
}
_DISPUTED_NUMBERS = ("116", "117")


def is_preset_word(word: str) -> bool:
    """Would llama-quantize take this for a preset, whether or not we make it?"""
    return any(word.upper() in names for names in (PRESETS, _SYNONYMS, _FOREIGN))


def find_preset(word: str | int, pure: bool = False) -> Preset:
    """A preset by its number, or by its name in any case."""
    key = str(word).upper()
    if key in _DISPUTED_NUMBERS:
        meanings = " or ".join(preset.name for preset in _TABLE if preset.file_type == int(key))
        raise BlockscaleError(f"preset number {key} is ambiguous between forks; give the name: {meanings}")
    name = _SYNONYMS.get(key, key)
    if name in _FOREIGN:
        raise BlockscaleError(f"blockscale does not encode {name}; make it with llama.cpp's llama-quantize")
    if name not in PRESETS:
        guesses = get_close_matches(name, PRESETS, n=1)
        hint = f"did you mean {guesses[0]}? " if guesses else ""
        choices = ", ".join(preset.name for preset in _TABLE if not preset.needs_pure)
        raise BlockscaleError(f"unknown preset {word!r}; {hint}choose one of {choices}")
    if PRESETS[name].needs_pure and not pure:
        raise BlockscaleError(
            f"blockscale does not have the mixing rules of {name}; "
            "make it with llama.cpp's llama-quantize, or add --pure to use its base type throughout"
        )
    return PRESETS[name]
