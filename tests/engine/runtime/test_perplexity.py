import re
from pathlib import Path

import numpy as np
import pytest
from layerline.engine import Model

from support import llama_cpp
from support.processes import assert_one_line_error, layerline, layerline_json

LICENSE = Path(__file__).parents[3] / "LICENSE"


def test_the_second_half_of_each_window_is_scored(tiny_model):
    with Model(tiny_model, backend="cpu") as model:
        tokens, losses = model.tokenize(LICENSE.read_text()), []
        for start in (0, 301, 602):
            window = tokens[start : start + 301]
            logits = model.logits(window).astype(np.float64)
            losses += [np.log(np.exp(logits[at]).sum()) - logits[at, window[at + 1]] for at in range(150, 300)]
    result = layerline_json("perplexity", tiny_model, LICENSE, "--context", 301, "--backend", "cpu")
    assert (result["windows"], result["scored_tokens"]) == (3, 450)
    assert result["perplexity"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-5)


@llama_cpp.needs("llama-perplexity")
def test_smollm_is_within_one_percent_of_llama_cpp(smollm_f16):
    report = llama_cpp.run("llama-perplexity", "-m", smollm_f16, "-f", LICENSE, "-c", 64, "-b", 64, "-t", 1)
    theirs = float(re.search(r"PPL = ([\d.]+)", report.stdout + report.stderr)[1])
    ours = layerline_json("perplexity", smollm_f16, LICENSE, "--context", 64)["perplexity"]
    assert ours == pytest.approx(theirs, rel=0.01)


def test_an_unusable_text_is_explained(tiny_model, tmp_path):
    text = tmp_path / "text"
    assert_one_line_error(layerline("perplexity", tiny_model, text), "cannot read")
    text.write_bytes(b"caf\xe9")
    assert_one_line_error(layerline("perplexity", tiny_model, text), "not UTF-8")
    text.write_bytes(b"short")
    assert_one_line_error(layerline("perplexity", tiny_model, text), "5 tokens", "--context")
