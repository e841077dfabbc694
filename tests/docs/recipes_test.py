"""The samples that need something set up around them: CI, shell completion, and a hang."""

import json
import re
import shlex
import shutil
import time
from contextlib import ExitStack

import pytest

from docs import manual


@pytest.fixture
def read_yaml():
    return pytest.importorskip("yaml").safe_load


def test_the_workflow_drives_the_action(read_yaml, root, shell, tmp_path):
    checkout, ours = read_yaml(manual.sample("workflow"))["jobs"]["schedules"]["steps"]
    assert checkout["uses"].startswith("actions/checkout@")
    action = read_yaml((root / "action.yml").read_text())
    assert ours["with"].keys() <= action["inputs"].keys()

    def run_action(status):
        for step in action["runs"]["steps"]:
            variables = {
                name: ours["with"].get(re.fullmatch(r"\$\{\{ inputs\.(\w+) }}", value)[1], "")
                for name, value in step.get("env", {}).items()
            }
            expected = status if step is action["runs"]["steps"][-1] else 0
            result = shell(
                step["run"],
                expected,
                GITHUB_ACTION_PATH=str(root),
                GITHUB_BASE_REF="",
                GITHUB_STEP_SUMMARY="",
                **variables,
            )
        return result.stdout

    run_action(status=2)  # The pattern matches nothing yet.
    (tmp_path / "schedules/deep").mkdir(parents=True)
    shell("pipeloom print zb-h1:p=4,m=8 -o schedules/deep/good.csv")
    assert "::error" not in run_action(status=0)
    shell("pipeloom print 1f1b:p=4,m=8 -o schedules/idle.csv")
    assert "::error file=schedules/idle.csv" in run_action(status=1)

    ours, upload = read_yaml(manual.sample("code-scanning"))
    ours["with"]["options"] += " --max-bubble 25%"
    assert "::error file=schedules/idle.csv" in run_action(status=1)
    log = json.loads((tmp_path / upload["with"]["sarif_file"]).read_text())
    assert [each["ruleId"] for each in log["runs"][0]["results"]] == ["bubble"]
    assert "!cancelled()" in upload["if"]


def test_the_pre_commit_entry_names_our_hook(read_yaml, root, shell):
    (repository,) = read_yaml(manual.sample("pre-commit"))["repos"]
    (wanted,) = repository["hooks"]
    hooks = read_yaml((root / ".pre-commit-hooks.yaml").read_text())
    (hook,) = [hook for hook in hooks if hook["id"] == wanted["id"]]
    for name, status in ("1f1b", 0), ("both_send_first", 1):
        file = f"examples/schedules/{name}.csv"
        assert re.search(hook["files"], file)
        shell(shlex.join([str(root / hook["entry"]), *wanted["args"], file]), status)


@pytest.mark.parametrize(
    ("program", "before", "after", "expected"),
    [
        ("bash", "", "complete -p pipeloom", "_pipeloom"),
        ("zsh", "autoload -U compinit; compinit -u", "echo $_comps[pipeloom]", "_pipeloom"),
        ("fish", "", "complete -C 'pipeloom val'", "validate"),
    ],
)
def test_the_start_up_line_turns_completion_on(shell, program, before, after, expected):
    lines = manual.shell_lines(manual.sample("completion"))
    (line,) = [line for line in lines if f"completion {program}" in line]
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    assert expected in shell(f"{before}\n{line}\n{after}", program=[program]).stdout


def test_a_hang_is_reported_as_shown(root, build, shell, tmp_path, monkeypatch):
    if not (build / "tests/bin/fault_worker").exists():
        pytest.skip("built without the executor")
    monkeypatch.syspath_prepend(root / "tests/faults")
    import campaign

    command, shown = manual.sample("hang").removeprefix("$ ").split("\n", 1)
    case = campaign.Case("hang", ranks=4, victim=2, at=0, timeout=600)
    with ExitStack() as stack:
        campaign.Job(case, tmp_path, stack)
        deadline = time.time() + campaign.PATIENCE
        output = ""
        while not manual.shows(shown, output) and time.time() < deadline:
            time.sleep(0.3)
            output = shell(f"set +e\n{command}\ntrue").stdout
        assert manual.shows(shown, shell(command, status=1).stdout), output
