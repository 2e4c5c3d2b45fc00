"""What a calibrated run reports. It is small, and outlives the work, so that a repeated command can too."""

from dataclasses import asdict, dataclass
from typing import Any

from blockscale.calibration.sizing.survey import Costs
from blockscale.planning.result import Calibration, Divergence


@dataclass(frozen=True)
class Findings:
    costs: Costs  # from which a size target's plan follows
    errors: dict[str, float]  # under the model's names
    evidence: Calibration
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Findings":
        own = content["evidence"]
        kld, plain_kld = (own[key] and Divergence(**own[key]) for key in ("kld", "plain_kld"))
        evidence = Calibration(own["tokens"], kld, plain_kld, tuple(map(tuple, own["curve"])))
        return cls(content["costs"], content["errors"], evidence, content["warnings"])
