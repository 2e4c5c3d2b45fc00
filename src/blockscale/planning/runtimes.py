"""What is known of the runtimes that load an architecture."""

THE_FORK = "charlie12345/ROCmFPX"
# Of those that blockscale converts. llama.cpp has them all.
UNKNOWN_TO_THE_FORK = ("bailingmoe3", "laguna", "muse-glimmer", "qwen4exp")
WITHOUT_MTP_IN_THE_FORK = ("deepseek2",)
APPLIED_TWICE_BY_THE_FORK = ".ffn_down_exps.scale"
