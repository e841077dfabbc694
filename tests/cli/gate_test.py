"""validate --baseline, the file of checks, the Markdown report, and the Action's script."""

import json
import os
import re
import subprocess

import pytest

SECOND = "1F0,1B0,1F1,1B1,1F2,1B2\n"
GOOD = "0F0,0F1,0B0,0F2,0B1,0B2\n" + SECOND
SLOWER = "0F0,0F1,0B0,0B1,0F2,0B2\n" + SECOND
LARGER = "0F0,0F1,0F2,0B0,0B1,0B2\n" + SECOND
ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **{
        f"GIT_{who}_{what}": "a@b.test"
        for who in ("AUTHOR", "COMMITTER")
        for what in ("NAME", "EMAIL")
    },
}


def git(folder, *arguments):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    subprocess.run(["git", *map(str, arguments)], cwd=folder, env=clean | ENVIRONMENT, check=True)


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text if isinstance(text, str) else json.dumps(text))


def commit(folder, files):
    put(folder, files)
    git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message=A change")


def results(cli, *arguments, **options):
    return json.loads(cli("validate", *arguments, "--format=json", **options).stdout)["results"]


def codes(result):
    return [each["code"] for each in result["diagnostics"]]


@pytest.mark.parametrize("baseline", ["main", "old"])
def test_a_regression_fails_at_the_edit_that_made_it(cli, tmp_path, baseline):
    before = {"s/slow.csv": GOOD, "s/large.csv": GOOD, "s/fast.csv": SLOWER}
    commit(tmp_path, before)
    put(tmp_path / "old", before)
    after = {"s/slow.csv": SLOWER, "s/large.csv": LARGER, "s/fast.csv": GOOD, "s/new.csv": SLOWER}
    put(tmp_path, after)
    slow, large, fast, new = results(cli, *after, "--baseline", baseline, status=1)
    assert [codes(each) for each in (slow, large, fast, new)] == [
        ["slowdown"],
        ["memory-growth"],
        [],
        [],
    ]
    assert (slow["step"], slow["baseline"]["step"], slow["baseline"]["edits"][0]["cost"]) == (
        15,
        12,
        3,
    )
    assert (large["peak_memory"], large["baseline"]["peak_memory"]) == ([3, 1], [2, 1])
    assert slow["diagnostics"][0]["action"] in ("0F2", "0B1") and new["baseline"]["new"]
    tolerant = "validate", *after, "--baseline", baseline, "--max-memory-growth=0.5"
    cli(*tolerant, "--max-slowdown=24%", status=1)
    assert "step 12 -> 15 (+25.0%)" in cli(*tolerant, "--max-slowdown=25%").stdout


def test_edits_that_hide_each_others_cost_are_both_named(cli, tmp_path):
    text = cli("print", "zb-h1:p=8,m=16", "--format=csv").stdout
    put(
        tmp_path,
        {
            "old/s.csv": text,
            "s.csv": text.replace("3I2,3F7", "3F7,3I2").replace("5I3,5F6", "5F6,5I3"),
        },
    )
    (result,) = results(cli, "s.csv", "--baseline=old", status=1)
    assert [(each["cost"], each["cost_by_itself"]) for each in result["baseline"]["edits"]] == [
        (0, 2)
    ] * 2
    assert [note["rank"] for note in result["diagnostics"][0]["notes"]] == [3, 5]


def test_other_stages_patterns_plans_and_links_are_compared(cli, tmp_path, root):
    pattern = next((root / "examples").rglob("*.loom")).read_text()
    for name in "model.csv", "a.csv", "b.csv":
        cli("print", "gpipe:p=4,m=8" if name == "b.csv" else "1f1b:p=4,m=8", "-o", name)
    cli("lower", "1f1b:p=4,m=8", "-o", "plan.json")
    (tmp_path / "link.csv").symlink_to("a.csv")
    commit(tmp_path, {"p.loom": pattern})
    cli("print", "zb-v:p=4,m=8", "-o", "model.csv")
    cli("lower", "gpipe:p=4,m=8", "-o", "plan.json")
    (tmp_path / "link.csv").unlink()
    (tmp_path / "link.csv").symlink_to("b.csv")
    sources = "model.csv", "p.loom:p=4,m=8", "plan.json", "link.csv"
    model, loom, plan, link = results(cli, *sources, "--baseline=HEAD", status=1)
    assert (model["step"], model["baseline"]["step"], codes(model)) == (51, 66, ["baseline"])
    assert "8 stages" in model["diagnostics"][0]["message"]
    assert loom["step"] == loom["baseline"]["step"]
    assert codes(plan) == codes(link) == ["memory-growth"]


@pytest.mark.parametrize("key", ["layout", "split"])
@pytest.mark.parametrize("source", ["s.csv", "1f1b:p=2,m=3"])
def test_a_split_that_got_worse_fails(cli, tmp_path, key, source):
    def files(edge):
        stages = [{"begin": 0, "end": edge}, {"begin": edge, "end": 6}]
        split = "ranges.json" if key == "split" else f"Et*{edge - 1}|t*{5 - edge}L"
        return {
            "s.csv": GOOD,
            "layers.json": {"layers": 6},
            "ranges.json": {"format": "pipeloom.layers", "stages": stages},
            ".pipeloom.json": {"checks": [{"files": source, "layers": "layers.json", key: split}]},
        }

    commit(tmp_path, files(3))
    cli("validate", "--baseline=HEAD")
    put(tmp_path, files(5))
    (result,) = results(cli, "--baseline=HEAD", status=1)
    assert codes(result) == ["slowdown", "memory-growth"]


def test_an_old_link_that_led_out_of_the_repository_is_no_new_file(cli, tmp_path):
    (tmp_path / "s.csv").symlink_to("../elsewhere.csv")
    commit(tmp_path, {})
    (tmp_path / "s.csv").unlink()
    put(tmp_path, {"s.csv": SLOWER})
    said = cli("validate", "s.csv", "--baseline=HEAD").stdout
    assert "nothing is compared" in said and "new since" not in said


def test_a_path_is_followed_through_the_old_links_and_submodules(cli, tmp_path):
    commit(tmp_path / "library", {"s.csv": GOOD})
    top = tmp_path / "top"
    commit(top, {"v1/s.csv": GOOD, "v2/s.csv": SLOWER})
    git(top, "-c", "protocol.file.allow=always", "submodule", "--quiet", "add", "../library", "sub")
    (top / "now").symlink_to("v1")
    (top / "link.csv").symlink_to("now/s.csv")
    commit(top, {})
    (top / "now").unlink()
    (top / "now").symlink_to("v2")
    commit(top / "sub", {"s.csv": SLOWER})
    sources = "../now/s.csv", "../link.csv", "../sub/s.csv"
    found = results(cli, *sources, "--baseline=HEAD", status=1, cwd=top / "v1")
    assert [codes(each) for each in found] == [["slowdown"]] * 3


def test_checks_are_found_from_a_subfolder_and_in_any_spelling(cli, root, tmp_path):
    checks = {"checks": [{"files": ["s/*.loom:p=4,m=8", "s/a.csv"], "max_memory": 1}]}
    pattern = (root / "examples/1f1b.loom").read_text()
    commit(tmp_path, {".pipeloom.json": checks, "s/x.loom": pattern, "s/a.csv": GOOD})
    for source in "a.csv", "x.loom:m=8,p=4":
        cli("validate", source, status=1, cwd=tmp_path / "s")
    cli("validate", "s/x.loom:p=2,m=2")
    assert "no --baseline" in cli("validate", "gpipe:p=1,m=1", "--max-slowdown=1%").stderr


def test_mending_a_broken_file_passes_and_a_folder_cannot_hide_a_revision(cli, tmp_path):
    commit(tmp_path, {"broken.csv": "0B0,0F0", "s.csv": GOOD})
    put(tmp_path, {"broken.csv": "0F0,0B0", "s.csv": SLOWER, "main/s.csv": SLOWER})
    assert codes(results(cli, "broken.csv", "--baseline=main")[0]) == ["baseline"]
    cli("validate", "s.csv", "--baseline=main", status=1, env={"GIT_DIR": "elsewhere"})
    cli("validate", "s.csv", "--baseline=./main")


def test_a_baseline_that_cannot_be_found_is_named(cli, tmp_path):
    def refusal(file, baseline):
        ceiling = {"GIT_CEILING_DIRECTORIES": str(tmp_path.parent)}
        return cli("validate", file, f"--baseline={baseline}", status=2, env=ceiling).stderr

    put(tmp_path, {"s.csv": GOOD})
    assert "is in no git repository" in refusal("s.csv", "main")
    commit(tmp_path / "full", {"s.csv": GOOD})
    commit(tmp_path / "full", {"s.csv": LARGER})
    git(tmp_path, "clone", "--quiet", "--depth=1", (tmp_path / "full").as_uri(), "shallow")
    assert "shallow clone lacks" in refusal("shallow/s.csv", "HEAD~1")
    for name in "mian", "--output=x", "-h", "$(touch x)", "main; touch x", "HEAD:s.csv":
        assert "git knows no such revision" in refusal("full/s.csv", name)
    assert not list(tmp_path.rglob("x"))
    assert (
        "cannot run git"
        in cli("validate", "s.csv", "--baseline=a", status=2, env={"PATH": "/no"}).stderr
    )
    assert "standard input" in cli("validate", "-", "--baseline=full", input=GOOD, status=2).stderr


NAMES = ["--all.csv", ":(glob)*.csv", "a|b `c` *d* _e_ <img src=x> [f](g) &amp;\\|\n# h.csv"]


def test_names_reach_git_as_they_are_and_stay_text(cli, tmp_path):
    commit(tmp_path, dict.fromkeys(NAMES, GOOD))
    put(tmp_path, dict.fromkeys(NAMES, SLOWER))
    sources = [f"./{name}" for name in NAMES]
    text = cli("validate", "--baseline=HEAD", "--format=markdown", *sources, status=1).stdout
    assert text.count("**fails**: slowdown") == len(NAMES)
    markdown = pytest.importorskip("markdown_it").MarkdownIt("commonmark").enable("table")
    inline = [token for token in markdown.parse(text) if token.type == "inline"]
    assert {child.type for token in inline for child in token.children} == {
        "text",
        "strong_open",
        "strong_close",
    }
    cells = ["".join(child.content for child in token.children) for token in inline]
    assert [cells.count(source.replace("\n", "\ufffd")) for source in sources] == [2, 2, 2]


def test_one_call_holds_each_file_to_its_own_checks(cli, tmp_path):
    checks = [
        {"files": "s/**/*.csv", "expect": "p=2", "max_memory": 2},
        {"files": ["s/big/a.csv", "gpipe:p=2,m=4"], "costs": "big.json", "max_memory": 30},
    ]
    files = {"s/a.csv": LARGER, "s/big/a.csv": LARGER, "big.json": {"memory_forward": 10}}
    put(tmp_path, files | {".pipeloom.json": {"checks": checks}})
    found = {
        each["source"]: (codes(each), each["peak_memory"][0]) for each in results(cli, status=1)
    }
    assert found == {
        "s/a.csv": (["memory"], 3),
        "s/big/a.csv": ([], 30),
        "gpipe:p=2,m=4": (["memory", "memory"], 40),
    }
    cli("validate", tmp_path / "s/big/../a.csv", status=1)
    cli("validate", "s/a.csv", "--max-memory=3")
    assert "uses that file" in cli("validate", "-o", "big.json", status=2).stderr
    put(tmp_path, {"ci/checks.json": {"checks": [{"files": "../s/big/*", "max_bubble": "1%"}]}})
    assert codes(results(cli, "--config=ci/checks.json", status=1)[0]) == ["bubble"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"files": "*.csv", "max_memroy": 1}, 'entry 1: .*"max_memory"'),
        ({"files": "*.csv", "max_bubble": "most"}, 'entry 1: "max_bubble": "most" is not a number'),
        ({"files": "*.csv", "max_slowdown": -1}, "0 or more"),
        ({"files": "*.csv", "max_memory": None}, "a string or a number"),
        ({"files": "*.csv", "costs": "none.json"}, "none.json"),
        ({"files": "*.tsv"}, "matches no file"),
        ({"max_memory": 1}, '"files" is missing'),
    ],
)
def test_a_bad_file_of_checks_is_refused(cli, tmp_path, entry, message):
    put(tmp_path, {"s.csv": GOOD, ".pipeloom.json": {"checks": [entry]}})
    assert re.search(rf"\.pipeloom\.json: .*{message}", cli("validate", status=2).stderr)


@pytest.mark.parametrize(
    ("files", "status", "row"),
    [
        ({"s/a.csv": SLOWER}, 1, "| s/a.csv | **fails**: slowdown | 12 → 15 (+25.0%) | 2 (same) |"),
        (
            {"s/a.csv": LARGER},
            1,
            "| s/a.csv | **fails**: memory-growth | 12 (same) | 2 → 3 (+50.0%) |",
        ),
        ({"s/b.csv": GOOD}, 0, "| s/b.csv | passes | 15 → 12 (-20.0%) |"),
        ({"s/c.csv": SLOWER}, 0, "| s/c.csv | passes (new) | 15 | 2 |"),
    ],
)
def test_the_action_compares_with_the_base_branch(root, build, tmp_path, files, status, row):
    action = pytest.importorskip("yaml").safe_load((root / "action.yml").read_text())
    origin, summary = tmp_path / "origin", tmp_path / "summary.md"
    checks = {"checks": [{"files": "s/*.csv"}]}
    commit(origin, {"s/a.csv": GOOD, "s/b.csv": SLOWER, ".pipeloom.json": checks})
    git(origin, "switch", "--quiet", "--create", "change")
    commit(origin, files)
    git(tmp_path, "clone", "--quiet", "--depth=1", "--branch=change", origin.as_uri(), "checkout")
    summary.touch()

    def run(**inputs):
        variables = {
            "PIPELOOM": str(build / "bin/pipeloom"),
            "GITHUB_ACTION_PATH": str(root),
            "GITHUB_BASE_REF": "main",
            "GITHUB_STEP_SUMMARY": str(summary),
            **{name.upper(): each["default"] for name, each in action["inputs"].items()},
        }
        return subprocess.run(
            ["bash", "-eo", "pipefail", "-c", action["runs"]["steps"][-1]["run"]],
            cwd=tmp_path / "checkout",
            env=os.environ | ENVIRONMENT | variables | inputs,
            capture_output=True,
            text=True,
        )

    result = run()
    assert result.returncode == status, result.stderr
    assert row in summary.read_text() and ("::error file=s/a.csv" in result.stdout) == bool(status)
    assert run(SCHEDULES="s/*.csv").returncode == status
    assert run(BASELINE="none").returncode == 0
    assert run(GITHUB_BASE_REF="gone").returncode == 2
