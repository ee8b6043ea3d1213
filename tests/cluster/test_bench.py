"""`layerline bench` reports consistent figures. How large they are is not a matter for tests."""

import json
import os
from pathlib import Path

import pytest

from support.processes import assert_one_line_error, layerline, layerline_json


def test_every_combination_is_measured_and_saved(tiny_model):
    flags = "--backend=cpu --threads=1 --workers=1,2 --streams=1,3 --depth=8,70 --tokens=200 --rounds=1 --save"
    report = layerline_json("bench", tiny_model, *flags.split())
    settings = [(len(one["stages"]), one["streams"], one["depth"]) for one in report["results"]]
    assert settings == [(workers, streams, depth) for workers in (1, 2) for streams in (1, 3) for depth in (8, 70)]
    for result in report["results"]:
        assert result["total_tokens_per_s"] == pytest.approx(result["streams"] * result["decode_tokens_per_s"])
        assert result["between_tokens_ms"]["p50"] <= result["between_tokens_ms"]["p99"]
        assert min(result["prefill_tokens_per_s"], result["decode_gb_per_s"], result["first_token_ms"]["p50"]) > 0
        assert len(result["token_ms"]["stages"]) == result["workers"]
    (saved,) = Path(os.environ["LAYERLINE_CACHE_DIR"], "benchmarks").iterdir()
    assert json.loads(saved.read_text()) == report


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("--streams 1,x", "--streams is '1,x'"),
        ("--streams 1025", "from 1 to 1024"),
        ("--depth 5000", "trained for 2048"),
        ("--temperature -1", "temperature"),
    ],
)
def test_bad_flags_are_explained(arguments, phrase, tiny_model):
    assert_one_line_error(layerline("bench", tiny_model, *arguments.split()), phrase)


def test_synthetic_models_have_names():
    assert layerline_json("inspect", "synthetic:qwen3-8b:q4_k_m")["parameters"] == 8_190_735_360
    assert_one_line_error(layerline("bench", "synthetic:qwen4"), "qwen3-8b")
