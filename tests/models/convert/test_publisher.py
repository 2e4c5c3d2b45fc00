import json
import random

import gguf
import pytest

from blockscale.files.gguf.reader import read_gguf
from blockscale.files.gguf.writer import lay_out
from blockscale.models.convert.publisher import publisher_metadata

CARD = """---
license: other
license_name: mill-licence
license_link: https://example.org/LICENSE
base_model:
- the-mill/grain-7B-instruct-v0.3
# the second
- https://example.org/a/b
datasets: [the-mill/sacks]
model-index:
  - name: not read
language:
  - no
  - en
pipeline_tag: text-generation
tags: [chat,
  Mühle]
---
license: not this one
"""
SAMPLING = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.0, "repetition_penalty": 1.25}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_keys_are_those_of_llama_cpps_converter(tmp_path, encoding, newline):
    (tmp_path / "README.md").write_text(CARD, "utf-8")
    (tmp_path / "generation_config.json").write_text(json.dumps(SAMPLING))
    theirs = gguf.Metadata.load(model_path=tmp_path, model_name="tiny")
    theirs.basename = theirs.finetune = theirs.version = theirs.size_label = None  # guessed from the path
    theirs.sampling_penalty_repeat = SAMPLING["repetition_penalty"]  # later converters read this name too
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "llama")
    theirs.set_gguf_meta_model(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    expected = read_gguf(tmp_path / "theirs.gguf").metadata
    del expected["general.architecture"], expected["general.name"]

    (tmp_path / "README.md").write_text(CARD, encoding, newline=newline)
    ours, notes = publisher_metadata(tmp_path)
    assert notes == []
    assert lay_out(dict(sorted(ours.items())), []) == lay_out(dict(sorted(expected.items())), [])


def test_a_damaged_card_stops_nothing(tmp_path):
    rng, noted = random.Random(0), 0
    for _ in range(300):
        place = rng.randrange(len(CARD))
        junk = rng.choice(["[", "{", ": ", "\t", "&a ", "*a", '"\\ud800"', "!!x ", "\0", "\n", "[" * 5000])
        (tmp_path / "README.md").write_text(CARD[:place] + junk + CARD[place:], "utf-8")
        metadata, notes = publisher_metadata(tmp_path)
        lay_out(metadata, [])
        noted += len(notes)
    assert 20 < noted < 280


def test_a_sampling_value_that_cannot_be_stored_is_named(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"top_k": 1.5, "temperature": 1, "top_p": null}')
    metadata, (note,) = publisher_metadata(tmp_path)
    assert list(metadata) == ["general.sampling.temp"] and "top_k" in note


def test_local_paths_stay_out(tmp_path):
    (tmp_path / "README.md").write_text(
        "---\nbase_model: [/home/a/b, ../c, 'C:\\d', /e]\ndatasets: ./f\n---\n"
    )
    assert publisher_metadata(tmp_path) == ({}, [])
