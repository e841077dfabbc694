"""What GitHub and pre-commit ask of a report."""

import json
import re
import shutil

BAD = "0F0,0B0\n1F0\n"


def test_sarif_has_all_that_github_requires(cli, tmp_path):
    (tmp_path / "a.csv").write_text(BAD)
    (tmp_path / "a.loom").write_text("period = 0")
    sources = ["./a.csv", "a.loom:p=2,m=2", "1f1b:p=2,m=2", "-"]
    flags = ["--max-bubble", 0, "--format", "sarif"]
    (run,) = json.loads(cli("validate", *sources, *flags, input=BAD, status=2).stdout)["runs"]
    rules = {rule["id"]: rule for rule in run["tool"]["driver"]["rules"]}
    places = set()
    for result in run["results"]:
        for key in "shortDescription", "fullDescription", "help":
            assert rules[result["ruleId"]][key]["text"]
        place = result["locations"][0]["physicalLocation"]
        places.add(place["artifactLocation"]["uri"])
        assert all(
            place["region"][a + b] >= 1 for a in ("start", "end") for b in ("Line", "Column")
        )
    assert len(places) == 4 and {"a.csv", "a.loom"} <= places


def test_each_files_first_error_comes_first(cli, tmp_path):
    (tmp_path / "a.csv").write_text(",".join(["0F0x"] * 20))
    (tmp_path / "b\x1b\a.csv").write_text(BAD)
    text = cli("validate", "a.csv", "b\x1b\a.csv", "--format", "github", status=2).stdout
    assert re.findall("^::error file=(.)", text, re.M)[:3] == ["a", "b", "a"]
    assert not re.search("[\x00-\x09\x0b-\x1f]", text)


def test_annotations_come_beside_a_report(cli, tmp_path):
    (tmp_path / "a.csv").write_text(BAD)
    assert cli("validate", "a.csv", "--annotate", "-o", "r.xml", status=1).stdout.startswith(
        "::error"
    )
    assert (tmp_path / "r.xml").read_text().startswith("<?xml")
    both = cli("validate", "a.csv", "--annotate", "--format=junit", status=1)
    assert both.stdout.startswith("<?xml") and both.stderr.startswith("::error")
    alone = cli("validate", "a.csv", "--annotate", status=1).stdout
    assert alone == cli("validate", "a.csv", "--format", "github", status=1).stdout


def test_the_hook_fails_on_broken_schedules_and_not_on_costs(cli, root, tmp_path):
    cli("print", "1f1b:p=2,m=2", "-o", "good.json")
    cli("lower", "good.json", "-o", "plan.json")
    shutil.copy(root / "examples/zb-v.loom", tmp_path)
    shutil.copy(root / "examples/layer-costs.json", tmp_path)
    names = ["good.json", "plan.json", "zb-v.loom", "layer-costs.json"]
    assert cli("validate", "--any-file", *names).stdout.count(": valid") == 3
    good = (tmp_path / "good.json").read_text()
    broken = {"a.json": good[:-9], "b.json": good.replace("format", "f"), "c.loom": "period = ("}
    (pattern,) = re.findall("files: (.*)", (root / ".pre-commit-hooks.yaml").read_text())
    for name, text in broken.items():
        (tmp_path / name).write_text(text)
        assert re.search(pattern, f"schedules/{name}")
        cli("validate", "--any-file", name, status=2)
