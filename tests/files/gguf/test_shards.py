import shutil

import gguf
import pytest
from gguf_bytes import gguf_file, saved, u32_key
from peers import GOLDEN, run_llama

from blockscale.errors import BlockscaleError
from blockscale.files.gguf.reader import read_gguf
from blockscale.files.gguf.shards import shard_metadata, shard_path
from blockscale.files.gguf.writer import TensorEntry, lay_out
from blockscale.files.model import Value, ValueType

WHOLE = GOLDEN / "moe.gguf"


@pytest.fixture
def shards(tmp_path):
    per_shard = len(gguf.GGUFReader(WHOLE).tensors) // 3 + 1
    run_llama("llama-gguf-split", "--split-max-tensors", per_shard, WHOLE, tmp_path / "my model.v1")
    return sorted(tmp_path.iterdir())


def contents(model):
    return model.metadata, [(t.name, t.shape, t.format, t.read(0, t.rows).tobytes()) for t in model.tensors]


def test_any_shard_leads_to_the_whole_model(shards):
    assert len(shards) == 3
    for shard in shards:
        model = read_gguf(shard)
        assert (model.name, model.files) == ("my model.v1", shards)
        assert contents(model) == contents(read_gguf(WHOLE))


def test_a_first_shard_without_tensors(tmp_path):
    run_llama("llama-gguf-split", "--no-tensor-first-split", WHOLE, tmp_path / "m")
    assert contents(read_gguf(min(tmp_path.iterdir()))) == contents(read_gguf(WHOLE))


def test_a_merged_file_is_whole_although_it_keeps_the_split_keys(shards, tmp_path):
    run_llama("llama-gguf-split", "--merge", shards[0], tmp_path / "merged.gguf")
    assert contents(read_gguf(tmp_path / "merged.gguf")) == contents(read_gguf(WHOLE))


def test_our_shards_have_the_names_and_headers_of_llama_gguf_splits(shards, tmp_path):
    model = read_gguf(shards[0])
    for index, expected in enumerate(shards):
        entries = [TensorEntry(t.name, t.shape, t.format) for t in model.tensors if t.shard == index]
        metadata = shard_metadata(model.metadata, index, 3, len(model.tensors))
        layout = lay_out(metadata, entries)
        assert shard_path(tmp_path / "my model.v1.gguf", index, 3) == expected
        assert metadata == model.headers[index].metadata
        assert layout.offsets == [tensor.data_offset for tensor in gguf.GGUFReader(expected).tensors]
        assert layout.size == expected.stat().st_size


def test_every_shard_states_its_alignment_and_a_lone_one_is_not_split():
    metadata = {
        "general.name": Value(ValueType.STRING, "m"),
        "general.alignment": Value(ValueType.UINT32, 64),
    }
    assert metadata.keys() & shard_metadata(metadata, 1, 2, 9).keys() == {"general.alignment"}
    assert shard_metadata(metadata, 0, 1, 9) == metadata


def test_a_missing_shard_is_named(shards):
    shards[1].unlink()
    with pytest.raises(BlockscaleError, match=r"00002-of-00003\.gguf is missing"):
        read_gguf(shards[0])


def test_an_unfinished_shard_is_named(shards):
    shards[2].write_bytes(shards[2].read_bytes()[:-100])
    with pytest.raises(BlockscaleError, match=r"00003-of-00003\.gguf is cut short"):
        read_gguf(shards[0])


def test_a_renamed_shard_is_told_its_name(shards, tmp_path):
    with pytest.raises(BlockscaleError, match=r"rename it to NAME-00002-of-00003\.gguf"):
        read_gguf(shards[1].rename(tmp_path / "model.gguf"))


def test_a_shard_in_the_wrong_place(shards):
    shutil.copy(shards[1], shards[2])
    with pytest.raises(BlockscaleError, match="not shard 3 of 3"):
        read_gguf(shards[0])


@pytest.mark.parametrize(("names", "total", "message"), [("aa", 2, "a is in"), ("ab", 3, "of 3 tensors")])
def test_shards_of_different_models(tmp_path, names, total, message):
    for index, name in enumerate(names):
        keys = [u32_key("split.no", index), u32_key("split.count", 2), u32_key("split.tensors.count", total)]
        path = saved(
            tmp_path, gguf_file(keys, [(name, [1], 0, bytes(4))]), f"m-0000{index + 1}-of-00002.gguf"
        )
    with pytest.raises(BlockscaleError, match=message):
        read_gguf(path)
