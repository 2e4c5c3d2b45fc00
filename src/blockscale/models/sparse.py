"""The function of a mixture whose file describes its router, and whose first layers may be dense."""

from typing import ClassVar

from blockscale.models.network import Network
from blockscale.models.ops import Ops, Parameter, Router, Routing, Scoring, Sublayer, Value
from blockscale.models.parameters import Parameters
from blockscale.models.settings import Settings

GATING_FUNCTIONS: dict[Scoring, int] = {"softmax": 1, "sigmoid": 2}  # llama.cpp's numbers


class SparseNetwork(Network):
    always_normalizes: ClassVar[bool] = False

    def __init__(self, settings: Settings, parameters: Parameters) -> None:
        super().__init__(settings, parameters)
        self.dense_layers = settings.count("leading_dense_block_count", 0, least=0)
        settings.get("expert_shared_count")  # the tensors show their size
        self.has_shared_expert = any(".ffn_up_shexp." in name for name in parameters.tensors)
        scorings = {0: self.usual_scoring(), **{number: own for own, number in GATING_FUNCTIONS.items()}}
        if (number := settings.count("expert_gating_func", 0, least=0)) not in scorings:
            raise settings.invalid("expert_gating_func", "1 (softmax) or 2 (sigmoid)")
        groups = settings.count("expert_group_count", 0, least=0) or 1
        groups_used = settings.count("expert_group_used_count") if groups > 1 else 1
        if (
            self.experts % groups
            or groups_used > groups
            or self.experts // groups * groups_used < self.router.used
        ):
            raise settings.invalid(
                "expert_group_count", "equal groups, of which those used hold enough experts"
            )
        self.router = Router(
            self.router.used,
            scorings[number],
            self.always_normalizes or settings.flag("expert_weights_norm", False),
            settings.real("expert_weights_scale", 1.0) or 1.0,
            groups,
            groups_used,
        )

    def usual_scoring(self) -> Scoring:
        return "sigmoid"

    def route(self, ops: Ops, at: Sublayer, x: Value, bias: Parameter | None = None) -> Routing:
        return super().route(
            ops, at, x, self.parameters.optional(f"{at.block}.exp_probs_b.bias", self.experts)
        )
