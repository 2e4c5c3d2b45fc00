from blockscale.planning.result import Calibration, Divergence, Result, TensorResult
