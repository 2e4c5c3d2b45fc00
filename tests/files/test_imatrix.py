import struct

import gguf
import numpy as np
import pytest
from gguf_bytes import STRING, gguf_file, key, saved, string
from peers import GOLDEN, run_llama

from blockscale.errors import BlockscaleError
from blockscale.files.imatrix import read_imatrix


def floats(*values):
    return struct.pack(f"<{len(values)}f", *values)


def legacy(*entries):
    parts = [struct.pack("<i1sii", 1, name, calls, len(v)) + floats(*v) for name, calls, v in entries]
    return struct.pack("<i", len(entries)) + b"".join(parts)


SUMS = ("w.in_sum2", [2, 2], 0, floats(2, 6, 0, 0))


def counts(*values):
    return ("w.counts", [1, len(values)], 0, floats(*values))


def test_each_expert_has_its_own_count_and_an_unseen_one_gets_ones(tmp_path):
    imatrix = read_imatrix(saved(tmp_path, gguf_file(tensors=[SUMS, counts(4, 0)]), "named.dat"))
    assert imatrix.entries["w"].tolist() == [0.5, 1.5, 1, 1]


def test_a_file_from_llama_imatrix():
    path = GOLDEN / "smollm2-135m.imatrix.gguf"
    imatrix, reference = read_imatrix(path), gguf.GGUFReader(path)
    tensors = {tensor.name: tensor.data for tensor in reference.tensors}
    assert (len(imatrix.entries), imatrix.chunk_count) == (30 * 7, 32)
    assert imatrix.datasets == reference.fields["imatrix.datasets"].contents()
    for name, values in imatrix.entries.items():
        np.testing.assert_array_equal(values, tensors[f"{name}.in_sum2"].reshape(-1) / np.float32(32 * 512))


@pytest.mark.parametrize("name", ["moe", "smollm2-135m"])
def test_llama_imatrixs_legacy_file_holds_the_same_means(tmp_path, name):
    source, output = GOLDEN / f"{name}.imatrix.gguf", tmp_path / "imatrix.dat"
    run_llama("llama-imatrix", "-m", "unused", "--in-file", source, "--output-format", "dat", "-o", output)
    assert not output.read_bytes().startswith(b"GGUF")
    old, new = read_imatrix(output), read_imatrix(source)
    assert old.entries.keys() == new.entries.keys()
    for entry, values in new.entries.items():
        np.testing.assert_allclose(old.entries[entry], values, rtol=2**-22)  # times ncall, and back


@pytest.mark.parametrize(
    ("trailer", "chunks", "datasets"),
    [(b"", 0, []), (struct.pack("<i", 9), 9, []), (struct.pack("<ii4s", 9, 4, b"wiki"), 9, ["wiki"])],
)
def test_legacy_files_of_every_age(tmp_path, trailer, chunks, datasets):
    imatrix = read_imatrix(saved(tmp_path, legacy((b"a", 4, [2, 6]), (b"b", 0, [3])) + trailer))
    assert {name: values.tolist() for name, values in imatrix.entries.items()} == {"a": [0.5, 1.5], "b": [3]}
    assert (imatrix.chunk_count, imatrix.datasets) == (chunks, datasets)


def test_a_legacy_entry_count_that_looks_like_a_pickle(tmp_path):
    count = 0x280
    entries = b"".join(struct.pack("<i3siif", 3, b"%03d" % index, 1, 1, 1) for index in range(count))
    assert len(read_imatrix(saved(tmp_path, struct.pack("<i", count) + entries)).entries) == count


FAULTS = {
    "holds no importance data": (GOLDEN / "dense.gguf").read_bytes(),
    "not an importance matrix: it is a git-lfs": b"version https://git-lfs.github.com/spec/v1\n",
    "not an importance matrix: it is text": b"The calibration text itself.\n",
    "w.counts is missing": gguf_file(tensors=[SUMS]),
    "w.in_sum2 is missing": gguf_file(tensors=[counts(1, 1)]),
    "w needs .* count for each row": gguf_file(tensors=[SUMS, counts(1, 1, 1)]),
    "w holds a NaN": gguf_file(tensors=[SUMS, counts(np.inf, 1)]),
    "datasets is not a list": gguf_file([key("imatrix.datasets", STRING, string("x"))], [SUMS, counts(1, 1)]),
    "a holds a NaN": legacy((b"a", 1, [np.nan])),
    "a holds a negative": legacy((b"a", 1, [1, -1e-3])),
    "w holds a negative": gguf_file(tensors=[SUMS, counts(1, -1)]),
    "a appears twice": legacy((b"a", 1, [1]), (b"a", 1, [1])),
    "a has no values": legacy((b"a", 1, [])),
    "a needs 8 bytes, and 7 are left": legacy((b"a", 1, [1, 2]))[:-1],
    "claims -1 entries": b"\xff\xff\xff\xff\0",
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_cause_is_named(tmp_path, message):
    with pytest.raises(BlockscaleError, match=rf"imatrix\.bin.*{message}"):
        read_imatrix(saved(tmp_path, FAULTS[message], "imatrix.bin"))
