import json
from pathlib import Path

import pytest
from layerline.coordinator.config.load import PolicyError, load_policy
from layerline.coordinator.config.schema import Policy

EXAMPLES = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))


def load(tmp_path, text):
    (tmp_path / "fleet.yaml").write_text(text)
    return load_policy(tmp_path / "fleet.yaml")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_load(path):
    assert load_policy(path).models


def test_the_first_matching_rule_applies_and_forbid_lists_add_up(tmp_path):
    policy = load(
        tmp_path,
        """
backends: {forbid: [metal]}
workers:
  - {match: {name: "lab-*"}, backend: CPU}
  - {match: {labels: {site: regulated}}, forbid: [cuda], memory: 12 GB}
""",
    )
    assert policy.rule_for("lab-1", {"site": "regulated"}).backend == "cpu"
    rule = policy.rule_for("desk", {"site": "regulated", "floor": "2"})
    assert (rule.backend, rule.forbid, rule.memory) == (None, ("cuda", "metal"), 12 << 30)
    assert policy.rule_for("desk", {}).forbid == ("metal",)


def test_a_relative_path_is_relative_to_the_file(tmp_path):
    policy = load(tmp_path, "models: [{source: models/a.gguf}, {source: owner/repo}]")
    assert [model.source for model in policy.models] == [str(tmp_path / "models/a.gguf"), "owner/repo"]


def test_a_tilde_that_names_no_user_is_part_of_the_path(tmp_path):
    text = "models: [{source: ~models/a.gguf, chat_template: ~models/a.jinja, lora: ~models/b.gguf}]"
    (model,) = load(tmp_path, text).models
    paths = [Path(model.source), model.chat_template, model.lora[0].path]
    assert paths == [tmp_path / "~models" / name for name in ("a.gguf", "a.jinja", "b.gguf")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models:\n  - source: m\n    contxt: 5", "line 3: 'contxt' is not a key here: did you mean context?"),
        ("workers:\n  - backend: cdua", "line 2: backend: there is no backend 'cdua': did you mean cuda?"),
        ("workers:\n  - memory: 8", "line 2: memory: '8' is not a size"),
        ("models: [{source: m, stages: [{worker: a, layers: 0-3}, {worker: b, layers: 3-5}]}]", "overlap at layer 3"),
        ("models: [{source: m, stages: [{worker: a, layers: 0-3}, {worker: b, layers: 5-5}]}]", "gap at layer 4"),
        ("backends: {forbid: [cuda]}\nworkers: [{backend: cuda12}]", "both pinned and forbidden"),
        ("models:\n\t- source: m", "line 2"),
        ("models: []\nworkers: []\nModels: []", "line 3: 'Models' appears twice"),
        ("- a", "write `key: value` lines"),
    ],
)
def test_mistakes_are_located_and_explained(tmp_path, text, message):
    with pytest.raises(PolicyError) as error:
        load(tmp_path, text)
    assert message in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_case_line_ends_and_units_do_not_matter(tmp_path, encoding):
    text = "Workers:\r\n  - Match: {Labels: {GPU: Yes}}\r\n    Forbid: CUDA\r\n    GPU-Layers: 3\r\n    memory: 8g"
    (tmp_path / "fleet.yaml").write_bytes(text.encode(encoding))
    rule = load_policy(tmp_path / "fleet.yaml").rule_for("any", {"gpu": "yes"})
    assert (rule.forbid, rule.gpu_layers, rule.memory) == (("cuda",), 3, 8 << 30)


def test_the_shipped_schema_is_current():
    shipped = json.loads((EXAMPLES[0].parent / "fleet.schema.json").read_text())
    assert shipped == Policy.model_json_schema(), "run `make schema`"
