import pytest

import blockscale
from blockscale.jobs.naming import output_file
from blockscale.planning.request import Request


def test_the_command_line_has_only_what_decides_the_bytes():
    request = Request("-odd", "a b", tensor_type={"up": "q8_0"}, seed=0, types=["q4_0", "q8_0"], force=True)
    expected = "blockscale quantize ./-odd -o 'a b' --tensor-type up=q8_0 --seed 0 --types q4_0,q8_0"
    assert request.command_line() == expected


def test_a_misspelt_keyword_names_the_function():
    with pytest.raises(TypeError, match=r"^quantize_model\(\) got an unexpected keyword argument 'pur'"):
        blockscale.quantize_model("model", pur=True)


def test_a_hub_files_type_stays_out_of_the_default_name():
    assert ":" not in output_file("org/Model-GGUF:Q8_0", None, "Q4_0").name
