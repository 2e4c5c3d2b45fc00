import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from peers import GOLDEN

from blockscale import BlockscaleError, quantize_model
from blockscale.formats import Q8_0
from blockscale.planning.recipe import exact_override, read_overrides


def read(folder, data):
    (folder / "types.txt").write_bytes(data)
    return read_overrides(folder / "types.txt")


@pytest.mark.parametrize(
    "data",
    [
        b"# the mix\nup=q8_0  # a=b\n\n  #x=q9\ndown=f16",
        b"up = q8_0\tdown =F16\r\n",
        "# größer\rup=q8_0\rdown=f16".encode("cp1252"),
        "up=q8_0\N{NO-BREAK SPACE}down=f16 #".encode("utf-16"),
    ],
)
def test_files_as_people_type_them(tmp_path, data):
    found = [(item.pattern.pattern, item.format.name) for item in read(tmp_path, data)]
    assert found == [("up", "q8_0"), ("down", "f16")]


def test_an_error_names_its_line(tmp_path):
    with pytest.raises(BlockscaleError, match=r"types\.txt, line 3: .*'down'"):
        read(tmp_path, b"# x\nup=q8_0\ndown q8_0\n")


def test_a_file_without_items_gets_a_warning(tmp_path):
    assert read(tmp_path, b"# up=q8_0") == ()
    result = quantize_model(GOLDEN / "dense.gguf", tensor_type_file=tmp_path / "types.txt", dry_run=True)
    assert "types.txt has no effect" in result.warnings[0]


def test_a_space_may_be_escaped(tmp_path):
    assert read(tmp_path, rb"^my\ \#1$=q8_0")[0].pattern.search("my #1")


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text("ab .#=\\[:]$\n\t\0é\N{LINE SEPARATOR}", min_size=1, max_size=8))
@example("\udcff [:digit:]")
def test_any_name_in_a_saved_mix_reads_back(tmp_path_factory, name):
    (override,) = read(tmp_path_factory.getbasetemp(), f"{exact_override(name, Q8_0)}\n".encode())
    assert override.pattern.search(name) and not override.pattern.search(f"{name}a")
