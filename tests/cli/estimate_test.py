"""estimate, and the commands that take its file."""

import json

import pytest

LLAMA = {"model_type": "llama", "num_hidden_layers": 8, "num_key_value_heads": 8}
ONE = "1f1b:p=4,m=8"


@pytest.fixture
def estimate(cli, tmp_path):
    def run(config=LLAMA, *flags, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return cli("estimate", ".", "--sequence", 2048, "-o", "layers.json", *flags, **options)

    return run


def figures(cli, *arguments):
    arguments = "simulate", *arguments, "--layers", "layers.json", "--format", "json"
    return json.loads(cli(*arguments).stdout)["results"][0]


def test_a_config_as_the_hub_serves_it_is_read(estimate, tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"rope_scaling": {"factor": 8.0}, "head_dim": 256, "pad_token_id": None}
    config = {"model_type": "gemma3", "text_config": text, "vision_config": {"hidden_size": 8}}
    said = estimate(config).stdout
    assert "3880263168 weights" in said and "Only the text model of this gemma3" in said
    assert json.loads((tmp_path / "layers.json").read_text())["units"] == "ms, bytes"


def test_without_a_file_the_assumptions_go_to_standard_error(cli):
    result = cli("estimate", "-", "--sequence", 8, input='{"model_type": "gpt2"}')
    assert json.loads(result.stdout)["layers"] == 14 and "124439808 weights" in result.stderr


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        ({"model_type": "bert"}, "", 'unknown "model_type" "bert"; the known ones are'),
        ({"model_type": None}, "", '"model_type" is missing'),
        ({"hidden_size": None}, "", '"hidden_size" is null'),
        ({"hidden_size": -1}, "", '"hidden_size" is -1'),
        ({"hidden_size": "wide"}, "", '"hidden_size"'),
        ({"hidden_size": 100}, "", 'does not divide "hidden_size"'),
        ({"num_hidden_layers": 2.5}, "", '"num_hidden_layers" is 2.5'),
        ({"num_hidden_layers": 1e12}, "", '"num_hidden_layers" is 1e+12'),
        ({"num_key_value_heads": 5}, "", '"num_key_value_heads" is 5'),
        ({"tie_word_embeddings": "no"}, "", "must be true or false"),
        ({"attention_dropout": 7}, "", "from 0 to 1"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "", "from 1 to 8"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "", "has 1 entries"),
        ({}, "--rows 0", "rows is 0"),
        ({}, "--shards -2", "shards is -2"),
        ({}, "--tensor-parallel 3", "does not divide the 8 heads of keys and values"),
        ({}, "--bytes-per-weight nan", "bytes per weight"),
        ({}, "--device b200", "none of a100, h100 and h200"),
        ({}, "--device config.json", "not a device file"),
    ],
)
def test_bad_input_names_its_cause(estimate, tmp_path, change, flags, cause):
    assert cause in estimate(LLAMA | change, *flags.split(), status=2).stderr
    assert not (tmp_path / "layers.json").exists()


def test_a_device_can_be_copied_and_edited(cli, estimate, tmp_path):
    estimate()
    usual = figures(cli, ONE)["step"]
    device = json.loads(cli("estimate", "--print-device").stdout)
    path = tmp_path / "mine.json"
    path.write_text(json.dumps(device))
    estimate(LLAMA, "--device", path)
    assert figures(cli, ONE)["step"] == usual
    path.write_text(json.dumps(device | {"matmul_tflops": device["matmul_tflops"] / 2}))
    estimate(LLAMA, "--device", path)
    assert 1.5 < figures(cli, ONE)["step"] / usual < 2
    path.write_text(json.dumps(device | {"matmul_tflops": 0}))
    assert '"matmul_tflops" is 0' in estimate(LLAMA, "--device", path, status=2).stderr


def test_each_way_of_splitting_divides_its_own_parts(cli, estimate):
    def parts(*flags):
        estimate(LLAMA, *flags)
        return figures(cli, ONE)["memory_parts"][1]

    whole = parts()
    for flags, shares in [
        (["--tensor-parallel", 4], {"weights": 4, "gradients": 4, "activations": 4, "buffers": 4}),
        (["--shards", 4], {"weights": 4, "gradients": 1, "optimizer": 4, "activations": 1}),
        (["--rows", 4], {"weights": 1, "activations": 0.25}),
        (["--bytes-per-weight", 12], {"weights": 1, "optimizer": 2}),
    ]:
        split = parts(*flags)
        assert {key: whole[key] / split[key] for key in shares} == pytest.approx(shares)


def test_the_commands_agree_on_what_tune_found(cli, estimate, tmp_path):
    estimate()
    model = "--layers", "layers.json"
    size = "--ranks", 4, "--microbatches", 8, "--stages-per-rank", 1, "--iterations", 100
    cli("tune", *size, *model, "--max-memory", "11GB", "-o", "t.csv", "--report", "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    split = "--split", "t.ranges.json"
    result = figures(cli, "t.csv", *split)
    assert result["step"] == report["value"]
    assert max(result["peak_memory"]) == report["peak_memory"] <= 11e9
    assert [sum(each.values()) for each in result["memory_parts"]] == pytest.approx(
        result["peak_memory"]
    )
    peak = f"{report['peak_memory'] / 1e9:.2f} GB"
    for command in ["print"], ["explain"], ["print", "--format", "svg"]:
        assert peak in cli(*command, "t.csv", *model, *split).stdout
    assert peak in cli("simulate", "t.csv", "--costs", "t.stage-costs.json").stdout
    assert "add --split t.ranges.json" in cli("simulate", "t.csv", *model).stderr
    cli("lower", "t.csv", *model, *split)
    cli("validate", "t.csv", *model, *split, "--max-memory", f"{report['peak_memory']}B")
    limit = f"{report['peak_memory'] - 1000}B"
    found = cli("validate", "t.csv", *model, *split, "--max-memory", limit, status=1).stdout
    assert f"peaks at {peak}" in found and "optimiser state" in found


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"validate {ONE} --layers layers.json --max-memory 80", "80 has no unit"),
        (f"validate {ONE} --max-memory 80GB", "the costs have none"),
        ("tune --ranks 2 --microbatches 2 --layers layers.json --max-memory 80", "has no unit"),
        ("tune --ranks 2 --microbatches 2 --max-memory 80GB", "the costs have none"),
        ("tune --ranks 2 --microbatches 2 --max-memory 80G", "such as 80GB"),
        (f"simulate {ONE} --layers layers.json --layout Et*7|||L", "has 7 blocks"),
        (f"simulate {ONE} --layers layers.json --layout Et*8|L", "the schedule has 4"),
        (f"validate {ONE} --layers layers.json --layout Et*8|L", "the schedule has 4"),
        ("simulate 1f1b:p=11,m=1 --layers layers.json", "10 layers cannot be split"),
        (f"simulate {ONE} --layout Et*8|||L", "--layout needs --layers"),
        (f"simulate {ONE} --costs layers.json", "which --layers takes"),
        (f"simulate {ONE} --layers config.json", "which `pipeloom estimate` turns into"),
        (f"simulate {ONE} --costs a --layers b", "--costs excludes --layers"),
    ],
)
def test_what_does_not_go_together_is_refused(cli, estimate, line, cause):
    estimate()
    assert cause in cli(*line.split(), status=2).stderr


def test_a_file_of_checks_takes_layers(cli, estimate, tmp_path):
    estimate()
    check = {"files": ONE, "layers": "layers.json", "layout": "Ett|tt|tt|ttL", "max_memory": "10GB"}
    (tmp_path / ".pipeloom.json").write_text(json.dumps({"checks": [check]}))
    cli("validate", status=1)
    cli("validate", "--recompute")
    cli("validate", "--max-memory", "20GiB")


def test_inference_holds_no_gradients_and_no_activations(cli, estimate):
    estimate()
    parts = figures(cli, "inference:p=4,m=8")["memory_parts"][1]
    assert (
        parts["gradients"] == parts["optimizer"] == parts["activations"] == 0 < parts["transient"]
    )
