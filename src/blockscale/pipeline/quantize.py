from blockscale.jobs.quantize import quantize_model
