from blockscale.files.staging.output import OutputFile
from blockscale.planning.plan import OutputPlan, PlannedTensor

Plan, Shard = OutputPlan, OutputFile
