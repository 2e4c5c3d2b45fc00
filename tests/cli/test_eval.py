import json
import re

import numpy as np
import pytest
from peers import run_llama
from quantizing import exit_code
from safetensors.torch import load_file
from tiny_ggufs import save_text, save_tiny_gguf
from tiny_models import edit_json, edit_weights
from tiny_tokenizers import byte_level_tokenizer

from blockscale import quantize_model
from blockscale.evaluation import divergence
from blockscale.jobs import compare as comparison
from blockscale.runtime.language_model import load


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny_gguf("llama", tmp_path)
    quantize_model("model.gguf", "q4.gguf", preset="Q4_0")
    save_text(tmp_path / "text")


def evaluated(capsys, *args):
    assert exit_code("eval", *args, "--text", "text", "-c", 64, "--json") == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def llama_perplexity(*args):
    for _ in range(5):  # on a busy machine it can exit before its logging thread has written the last lines
        result = run_llama("llama-perplexity", "-f", "text", "-c", 64, "-b", 64, "-t", 1, *args)
        output = result.stdout + result.stderr
        if re.search("Final estimate|Same top p:", output):
            break
    return lambda label: [
        float(n) for n in re.search(rf"{label}\s*([\d.]+)(?:\D+([\d.]+))?", output).groups("0")
    ]


@pytest.mark.parametrize("bos", [False, True])
def test_perplexity_is_llama_cpps(bos, tmp_path, capsys):
    save_tiny_gguf("llama", tmp_path / "m", add_bos_token=bos)
    (row,) = evaluated(capsys, "m/model.gguf")
    assert [row["ppl"], row["ppl_error"]] == pytest.approx(
        llama_perplexity("-m", "m/model.gguf")("PPL ="), rel=1e-3
    )
    assert row["tokens"] == 31 * row["chunks"] and "kld" not in row


def test_divergence_is_llama_cpps(capsys, monkeypatch):
    monkeypatch.setattr(divergence, "_SLICE_LOGITS", 512 * 17)
    llama_perplexity("-m", "model.gguf", "--kl-divergence-base", "logits")
    figure = llama_perplexity("-m", "q4.gguf", "--kl-divergence-base", "logits", "--kl-divergence")
    (row,) = evaluated(capsys, "q4.gguf", "--base", "model.gguf")
    # The two round activations to 8 bits at slightly different values.
    assert [row["kld"], row["kld_error"]] == pytest.approx(figure(r"Mean +KLD:"), rel=0.05)
    assert row["kld_median"] == pytest.approx(figure(r"Median +KLD:")[0], rel=0.05)
    assert row["kld_p999"] == pytest.approx(figure(r"99\.9% +KLD:")[0], rel=0.15)
    assert 100 * row["same_top"] == pytest.approx(figure("Same top p:")[0], abs=3)


def test_a_model_against_its_copy_with_logits_spanning_40(tmp_path, capsys):
    head = load_file("source/model.safetensors")["lm_head.weight"]
    edit_weights(tmp_path / "source", {"lm_head.weight": head * 10})
    assert np.ptp(load("source").logits("The miller"), axis=1).min() > 40
    (tmp_path / "copy").symlink_to("source")
    for row in evaluated(capsys, "copy", "source", "--base", "source", "--chunks", 2):
        assert (row["kld"], row["kld_max"], row["same_top"], row["ppl"]) == (0, 0, 1, row["base_ppl"])


def test_a_table_and_a_plot(tmp_path, capsys):
    quantize_model("model.gguf", "$q8^$.gguf", preset="Q8_0")
    args = [
        "eval",
        "q4.gguf",
        "$q8^$.gguf",
        "--base",
        "model.gguf",
        "--text",
        "text",
        "-c",
        64,
        "--plot",
        "p.svg",
    ]
    assert exit_code(*args) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[:4]] == ["model", "model.gguf", "q4.gguf", "$q8^$.gguf"]
    assert "q4.gguf" in (tmp_path / "p.svg").read_text()
    assert exit_code(*args) == 1
    assert "--force" in capsys.readouterr().err


def test_a_ten_token_text(tmp_path, capsys):
    (tmp_path / "text").write_text("#" * 10 + "\n")
    assert exit_code("eval", "model.gguf", "--text", "text") == 1
    assert "has 10 tokens, and at least 1,024 are needed" in capsys.readouterr().err


def test_another_tokenizer_is_refused(capsys):
    byte_level_tokenizer(size=280).save("source/tokenizer.json")
    assert exit_code("eval", "source", "--base", "model.gguf", "--text", "text", "-c", 64) == 1
    assert "tokenize the text differently" in capsys.readouterr().err


def test_the_revision_is_for_the_hub_model_alone(monkeypatch, capsys):
    opened, open_model = {}, comparison.open_model
    assert exit_code("eval", "q4.gguf", "--revision", "v2", "--text", "text") == 1
    assert "no revisions" in capsys.readouterr().err

    def from_a_mock_hub(source, revision):
        opened[source] = revision
        return open_model("source" if source == "org/repo" else source)

    monkeypatch.setattr(comparison, "open_model", from_a_mock_hub)
    evaluated(capsys, "q4.gguf", "--base", "org/repo", "--revision", "v2", "--chunks", 1)
    assert opened == {"org/repo": "v2", "q4.gguf": None}


@pytest.mark.parametrize("command", ["eval", "imatrix"])
def test_a_checkpoint_that_runs_unlike_its_original_is_announced(command, tmp_path, capsys):
    edit_json(tmp_path / "source" / "config.json", sliding_window=16)
    assert exit_code(command, "source", "--text", "text", "-c", 64, "--chunks", 1) == 0
    assert "results differ beyond 16 tokens" in capsys.readouterr().err
