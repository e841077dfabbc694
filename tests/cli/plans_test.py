"""Stored Plans in diff, print and validate."""

import json
import random

import pytest


def lowered(cli, *arguments):
    return json.loads(cli("lower", *arguments, "--format", "json").stdout)


def save(folder, name, plan):
    (folder / name).write_text(json.dumps(plan))
    return name


def renumbered(plan):
    """With other numbers for its events and slots, and more of both."""
    plan = json.loads(json.dumps(plan))
    for rank in plan["ranks"]:
        for count, kinds in (
            ("num_events", "RECORD WAIT"),
            ("num_slots", "HOLD ALLOCATE TRANSFER RELEASE"),
        ):
            rank[count] += 3
            numbers = random.Random(0).sample(range(rank[count]), rank[count])
            for step in rank["steps"]:
                if step["kind"] in kinds.split():
                    step["index"] = numbers[step["index"]]
    return plan


@pytest.mark.parametrize("streams", ["one", "link"])
def test_numbers_make_no_difference_but_a_lost_wait_does(cli, tmp_path, streams):
    plan = lowered(cli, "zb-v:p=2,m=4", "--streams", streams)
    cli("lower", "zb-v:p=2,m=4", "--streams", streams, "-o", "a.pb")
    other = renumbered(plan)
    assert other != plan
    assert cli("diff", "a.pb", save(tmp_path, "b.json", other)).stdout == "the plans are equal\n"
    steps = other["ranks"][1]["steps"]
    index = [step["kind"] for step in steps].index("WAIT")
    del steps[index]
    text = cli("diff", "a.pb", save(tmp_path, "b.json", other), status=1).stdout
    assert f"rank 1\n  removed  step {index}: " in text and " waits for " in text
    assert "1 step differs\nthe second is invalid: rank 1" in text
    cli("diff", "a.pb", "b.json", "--no-comms")
    (result,) = json.loads(cli("validate", "b.json", "--format=json", status=1).stdout)["results"]
    assert [each["code"] for each in result["diagnostics"]] == ["plan"]
    assert "rank 1" in cli("print", "b.json", status=1).stderr


def test_a_wait_for_another_event_is_a_difference(cli, tmp_path):
    plan = lowered(cli, "1f1b:p=2,m=4")
    save(tmp_path, "a.json", plan)
    rank = plan["ranks"][0]
    wait = [step for step in rank["steps"] if step["kind"] == "WAIT"][-1]
    wait["index"] = rank["num_events"]
    rank["num_events"] += 1
    report = cli("diff", "a.json", save(tmp_path, "b.json", plan), "--format=json", status=1)
    assert [each["kind"] for each in json.loads(report.stdout)["changes"]] == ["removed", "added"]


def test_a_plan_is_printed_validated_and_explained(cli, root, tmp_path):
    source = "zb-h1:p=3,m=4"
    cli("lower", source, "-o", "p.json")
    assert cli("print", "p.json", "--ranks=1-").stdout == cli("lower", source, "--ranks=1,2").stdout
    cli("print", "p.json", "-o", "s.csv")
    cli("diff", "s.csv", source, "--comms")
    assert "a checked Plan" in cli("validate", "p.json", "--max-memory=3", "--expect=p=3").stdout
    cli("validate", "p.json", "--max-memory=2", status=1)
    assert "step 14," in cli("explain", "p.json").stdout
    assert "one is a Plan" in cli("diff", "p.json", source, status=2).stderr
    assert "uses that file" in cli("print", "p.json", "--no-comms", "-o", "p.json", status=2).stderr
    cli("diff", *(root / "tests/ir/stored").glob("plan_v1.*"))
