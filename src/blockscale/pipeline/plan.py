from blockscale.planning.plan import Plan, PlannedTensor, Shard
