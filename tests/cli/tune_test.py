import json
import signal
import subprocess

import pytest

SMALL = ["--ranks", 4, "--microbatches", 8]
# Memory is so tight that the bound is out of reach, and the search goes on.
TIGHT = ["--ranks", 6, "--microbatches", 12, "--stages-per-rank", 2, "--max-memory", 5]


def simulate(cli, *args, **options):
    return json.loads(cli("simulate", *args, "--format", "json", **options).stdout)["results"][0]


def test_list_has_a_line_for_each_schedule_that_loads(cli):
    schedules = json.loads(cli("list", "--format", "json").stdout)["schedules"]
    lines = cli("list").stdout.splitlines()[1:]
    assert len(schedules) == 12
    for schedule, line in zip(schedules, lines, strict=False):
        assert line.split()[0] == schedule["name"]
        assert schedule["bubble"] in line
        assert schedule["memory"] in line
        names = [schedule["name"], *schedule["aliases"]]
        cli("validate", *(f"{name}:p=3,m=5" for name in names))


def test_a_pattern_stands_wherever_a_name_does(cli, root):
    pattern = root / "examples" / "1f1b.loom"
    cli("diff", f"{pattern}:p=4,m=8", "1f1b:p=4,m=8")
    for path in (root / "examples").glob("*.loom"):
        assert len(path.read_text().splitlines()) < 15


def test_a_broken_pattern_is_bad_input(cli, tmp_path):
    (tmp_path / "bad.loom").write_text("period = 3\nF = s / (p - 2)\n", encoding="utf-16")
    assert "bad.loom:2:7: division by zero" in cli("print", "bad.loom:p=2,m=2", status=2).stderr


def test_the_report_sets_the_result_beside_the_bound_and_the_named_schedules(cli):
    rows = [line.split() for line in cli("tune", *SMALL, "--max-memory", 4).stdout.splitlines()]
    assert ["lower", "bound", "27"] in rows
    assert ["tuned", "27", "+0.00%", "4"] in rows
    assert ["1f1b:p=4,m=8", "33", "+22.22%", "4"] in rows
    assert ["gpipe:p=4,m=8", "33", "-", "8", "does", "not", "fit"] in rows


def test_a_stored_form_has_standard_output_to_itself(cli):
    result = cli("tune", *SMALL, "--objective", "span", "--format", "csv")
    assert simulate(cli, "-", input=result.stdout)["span"] == 24
    assert "lower bound" in result.stderr


def test_the_same_seed_and_iterations_give_the_same_file(cli, tmp_path):
    for name, threads in [("a.json", 1), ("b.json", 3)]:
        cli("tune", *TIGHT, "--iterations", 500, "--seed", 9, "--threads", threads, "-o", name)
    assert (tmp_path / "a.json").read_bytes() == (tmp_path / "b.json").read_bytes()
    cli("validate", "a.json", "--max-memory", 5)


def test_ctrl_c_keeps_the_best_so_far(build, cli, tmp_path):
    args = [*TIGHT, "--seconds", 600, "-o", "best.csv", "--report", "report.json"]
    command = [build / "bin" / "pipeloom", "tune", *map(str, args)]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        progress = process.stderr.readline()
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["stop"] == "interrupted"
    assert simulate(cli, "best.csv")["step"] == report["value"] <= float(progress.split()[-1])


def test_nothing_fits(cli, tmp_path):
    result = cli(
        "tune", *SMALL, "--stages-per-rank", 2, "--max-memory", 1.5, "-o", "x.csv", status=1
    )
    assert "the least that would do is 2" in result.stderr
    assert not (tmp_path / "x.csv").exists()


def test_layers_writes_the_ranges_and_the_stage_costs_beside_the_schedule(cli, tmp_path):
    times = [1, 1, 1, 1, 1, 1, 6]
    layers = {"forward": times, "backward_input": times, "backward_weight": times}
    (tmp_path / "model.json").write_text(json.dumps(layers))
    size = ["--ranks", 2, "--microbatches", 8, "--stages-per-rank", 1]
    cli("tune", *size, "--layers", "model.json", "--iterations", 500, "-o", "t.csv")
    stages = json.loads((tmp_path / "t.ranges.json").read_text())["stages"]
    assert [(stage["begin"], stage["end"]) for stage in stages] == [(0, 6), (6, 7)]
    assert simulate(cli, "t.csv", "--costs", "t.stage-costs.json")["step"] == 6 + 8 * 18


@pytest.mark.parametrize(
    ("args", "error"),
    [
        (["--stages-per-rank", 0], "at least 1"),
        (["--max-memory", "nan"], "memory limit"),
        (["--max-memory", ""], "empty"),
        (["--seconds", -1], "seconds"),
        (["--iterations", "010"], "leading zero"),
        (["--costs", "in.ranges.json"], "lists 3 values"),
        (["--layers", "in.ranges.json"], "3 layers are too few"),
        (["--layers", "in.ranges.json", "--costs", "in.ranges.json"], "excludes"),
        (["--layers", "in.ranges.json", "-o", "in.csv"], "holds something else"),
        (["--costs", "in.ranges.json", "-o", "./in.ranges.json"], "uses that file"),
        (["-o", "absent/x.csv"], "No such file"),
    ],
)
def test_bad_input_is_refused_before_the_search(cli, tmp_path, args, error):
    text = '{"forward": [1, 2, 3]}'
    (tmp_path / "in.ranges.json").write_text(text)
    assert error in cli("tune", *SMALL, *args, status=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]
