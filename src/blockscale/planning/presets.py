"""The presets: for each, a base type and the rules that give some tensors another."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

from blockscale.errors import BlockscaleError
from blockscale.formats import (
    BF16,
    F16,
    F32,
    FORK_FORMATS,
    IQ3_S,
    IQ3_XXS,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    NVFP4,
    Q2_K,
    Q3_K,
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
from blockscale.planning.rules import TypeRule, rules_for


@dataclass(frozen=True)
class Preset:
    name: str
    file_type: int | None  # general.file_type, and the preset's number on a command line
    base: Format | None  # None changes no tensor
    rules: Mapping[Role, TypeRule] = field(default_factory=dict)
    # In place of those rules. With exactly eight experts, attention is a tiny share of the file.
    with_eight_experts: Mapping[Role, TypeRule] = field(default_factory=dict)
    in_falcon: Mapping[Role, TypeRule] = field(default_factory=dict)
    is_upstreams_mix: bool = False  # which counts V matrices, not layers, and spares some small ones
    outside_experts: Format | None = None  # for every tensor that is not a stack of experts
    pure: bool = False  # implies --pure
    needs_importance: Format | None = None  # for the matrices of this type
    search: bool = True  # may use our scale search for MXFP4 and NVFP4

    @property
    def is_stock(self) -> bool:
        return self.base is not None and self.base not in FORK_FORMATS

    @property
    def runtime(self) -> str:
        """As `--for` names it."""
        return "stock" if self.is_stock else "fork"


_V, _KV = rules_for(v=Q8_0), rules_for(k_v=Q8_0)


def _with_q6_k_head(name: str, file_type: int, base: Format, **more: TypeRule | Format) -> Preset:
    """What llama.cpp does for a quantized preset that says nothing else."""
    return Preset(
        name, file_type, base, rules_for(output_tied=Q6_K, **more), _KV, rules_for(output_tied=Q8_0)
    )


def _mix(
    name: str,
    file_type: int,
    base: Format,
    falcon: Mapping[Role, TypeRule] = {},
    eight: Mapping[Role, TypeRule] = {},
    **more: TypeRule | Format,
) -> Preset:
    preset = _with_q6_k_head(name, file_type, base, **more)
    return replace(
        preset,
        with_eight_experts={**_KV, **rules_for(o=Q5_K), **eight},
        in_falcon={**preset.in_falcon, **rules_for(o=base), **falcon},
        is_upstreams_mix=True,
    )


_ROCMFP4 = _with_q6_k_head(
    "Q4_0_ROCMFP4", 100, R4, v_o=Q5_K, down=TypeRule(Q5_K, "late", Q6_K), gate=TypeRule(Q5_K, "favoured")
)
_ROCMFP4_FAST = Preset("Q4_0_ROCMFP4_FAST", 103, R4F, {}, _KV)

# fmt: off
_TABLE = (
    _ROCMFP4,
    Preset("Q4_0_ROCMFP4_LEAN", 101, R4, rules_for(embedding_tied=Q5_K), _KV),
    Preset("Q4_0_ROCMFP4_COHERENT", 102, R4, rules_for(embedding_tied=Q6_K), _KV),
    _ROCMFP4_FAST,
    Preset("Q4_0_ROCMFP4_FAST_COHERENT", 104, R4F, rules_for(embedding_tied=Q6_K), _KV),
    Preset("Q4_0_ROCMFP4_STRIX", 105, R4F, rules_for(embedding_tied=Q6_K, k_v=R4), _V),
    Preset("Q4_0_ROCMFP4_STRIX_LEAN", 106, R4F, rules_for(embedding_tied=Q5_K, k_v=R4), _V),
    replace(_ROCMFP4, name="Q4_0_ROCMFP4_EVEN", pure=True),
    replace(_ROCMFP4_FAST, name="Q4_0_ROCMFP4_FAST_EVEN", pure=True),

    Preset("Q6_0_ROCMFPX", 110, R6, rules_for(
        q_k_v_o=TypeRule(R8, "first"), down=TypeRule(R8, "first+eighth"))),
    Preset("Q8_0_ROCMFPX", 111, R8),
    Preset("Q3_0_ROCMFPX", 112, R3, rules_for(
        embedding_tied_output=R4F, q_o=Q5_K, k_v=TypeRule(Q5_K, "early", Q4_K),
        down=TypeRule(Q5_K, "favoured+third"), gate=TypeRule(R6, "favoured"))),
    Preset("Q3_0_ROCMFPX_AGENT", 113, R3, rules_for(
        embedding_tied_output_gate=R6, q_o=Q6_K, k_v=TypeRule(Q6_K, "early", Q5_K),
        down=TypeRule(Q6_K, "favoured+half"), up=TypeRule(R6, "favoured+quarter"))),
    Preset("Q6_0_ROCMFPX_AGENT", 114, R6, rules_for(
        embedding_tied_output=R8, q_k_v_o_gate_up=TypeRule(R8, "favoured"),
        down=TypeRule(R8, "favoured+quarter"))),
    Preset("Q8_0_ROCMFPX_AGENT", 115, R8, rules_for(
        embedding_tied_output=Q8_0, q_k_v_o=TypeRule(Q8_0, "favoured+half"),
        down=TypeRule(Q8_0, "favoured+quarter"), gate_up=TypeRule(Q8_0, "favoured"))),
    Preset("Q6_0_ROCMFPX_STRIX_LEAN", 116, R4F, rules_for(
        embedding_tied_output_q_k_v_o=R6, down_gate=TypeRule(R6, "favoured")), _V),
    Preset("Q6_0_ROCMFPX_STRIX_SPEED", 117, R4F, rules_for(embedding_tied_output_q_k_v_o=R6), _V),
    Preset("Q6_0_ROCMFPX_STRIX_QUALITY", 118, R6, rules_for(
        embedding_tied_output_q_k_v_o=R8, down_gate=TypeRule(R8, "favoured+quarter")), _V),
    Preset("Q6_0_ROCMFPX_LEAN", 116, R6),
    Preset("Q6_0_ROCMFPX_AGENT_LEAN", 117, R6, rules_for(
        embedding_tied_output=Q6_K, q_k_v_o=TypeRule(Q6_K, "first"),
        down=TypeRule(Q6_K, "first+sixteenth"), gate_up=TypeRule(Q6_K, "favoured"))),
    _with_q6_k_head("Q2_0_ROCMFPX", 119, R2),

    Preset("MXFP4_MOE", 38, MXFP4, outside_experts=Q8_0, search=False),
    _with_q6_k_head("MXFP4", 38, MXFP4, embedding=Q6_K, mtp=Q8_0),
    _with_q6_k_head("NVFP4", 39, NVFP4, embedding=Q6_K, mtp=Q8_0),

    _with_q6_k_head("Q4_0", 2, Q4_0, down=TypeRule(Q4_1, "weighted opening")),
    _with_q6_k_head("Q4_1", 3, Q4_1),
    _with_q6_k_head("Q5_0", 8, Q5_0, down=TypeRule(Q5_1, "weighted opening")),
    _with_q6_k_head("Q5_1", 9, Q5_1),
    Preset("Q8_0", 7, Q8_0),

    _mix("Q2_K", 10, Q2_K, v=TypeRule(Q4_K, "grouped", Q3_K), o_down=Q3_K),
    replace(_mix("Q2_K_S", 21, Q2_K, eight=rules_for(o=Q2_K), v=TypeRule(Q4_K, "grouped"),
                 down=TypeRule(Q4_K, "opening")), needs_importance=Q2_K),
    replace(_mix("IQ3_XS", 22, IQ3_S, v=TypeRule(Q4_K, "grouped"), q_k=IQ3_XXS,
                 gate_up=TypeRule(IQ3_XXS, "middle")), needs_importance=IQ3_XXS),
    _mix("IQ3_S", 26, IQ3_S, v=TypeRule(Q4_K, "grouped")),
    _mix("IQ3_M", 27, IQ3_S, eight=rules_for(down=TypeRule(Q4_K, "favoured")), v_o=Q4_K,
         down=TypeRule(Q4_K, "opening")),
    _mix("Q3_K_S", 11, Q3_K),
    _mix("Q3_K_M", 12, Q3_K, v=TypeRule(Q5_K, "first two", Q4_K), o=Q4_K, down=TypeRule(Q5_K, "first", Q4_K),
         falcon=rules_for(down=TypeRule(Q5_K, "first", TypeRule(Q4_K, "favoured")))),
    _mix("Q3_K_L", 13, Q3_K, eight=rules_for(o=Q3_K), v_o_down=Q5_K, falcon=rules_for(o_down=Q4_K)),
    *(_mix(fmt.label, number, fmt, v=TypeRule(Q5_K, "grouped"), down=TypeRule(Q5_K, "unweighted opening"))
      for fmt, number in ((IQ4_XS, 30), (IQ4_NL, 25))),
    _mix("Q4_K_S", 14, Q4_K, v=TypeRule(Q5_K, "first four"), down=TypeRule(Q5_K, "opening"),
         falcon=rules_for(down=Q4_K)),
    _mix("Q4_K_M", 15, Q4_K, v_down=TypeRule(Q6_K, "favoured"),
         falcon=rules_for(down=TypeRule(Q6_K, "first", TypeRule(Q5_K, "favoured")))),
    _with_q6_k_head("Q5_K_S", 16, Q5_K),
    _mix("Q5_K_M", 17, Q5_K, v_down=TypeRule(Q6_K, "favoured")),
    _with_q6_k_head("Q6_K", 18, Q6_K),

    Preset("BF16", 32, BF16),
    Preset("F16", 1, F16),
    Preset("F32", 0, F32),
    Preset("COPY", None, None),
)

# llama.cpp's presets that hold a type which we do not encode.
FOREIGN_PRESETS = {
    "IQ2_XXS": 19, "IQ2_XS": 20, "IQ3_XXS": 23, "IQ1_S": 24, "IQ2_S": 28, "IQ2_M": 29, "IQ1_M": 31,
    "TQ1_0": 36, "TQ2_0": 37, "Q1_0": 40,
}
# fmt: on

PRESETS = {preset.name: preset for preset in _TABLE}

# Where presets share a number, the first in the table has it, unless the forks disagree.
_SYNONYMS = {
    **{str(preset.file_type): preset.name for preset in reversed(_TABLE) if preset.file_type is not None},
    **{str(number): name for name, number in FOREIGN_PRESETS.items()},
    **{name: f"{name}_M" for name in ("Q3_K", "Q4_K", "Q5_K")},
}
_DISPUTED_NUMBERS = ("116", "117")


def is_preset_word(word: str) -> bool:
    """Would llama-quantize take this for a preset, whether or not we make it?"""
    return any(word.upper() in names for names in (PRESETS, _SYNONYMS, FOREIGN_PRESETS))


def find_preset(word: str | int) -> Preset:
    """A preset by its number, or by its name in any case."""
    key = str(word).upper()
    if key in _DISPUTED_NUMBERS:
        meanings = " or ".join(preset.name for preset in _TABLE if preset.file_type == int(key))
        raise BlockscaleError(f"preset number {key} is ambiguous between forks; give the name: {meanings}")
    name = _SYNONYMS.get(key, key)
    if name in FOREIGN_PRESETS:
        raise BlockscaleError(
            f"blockscale does not make the preset {name}; make it with llama.cpp's llama-quantize, "
            "or mix the types that blockscale has with `blockscale quantize --for stock --target-size SIZE`"
        )
    if name not in PRESETS:
        guesses = get_close_matches(name, PRESETS, n=1)
        hint = f"did you mean {guesses[0]}? " if guesses else ""
        raise BlockscaleError(f"unknown preset {word!r}; {hint}choose one of {', '.join(PRESETS)}")
    return PRESETS[name]
