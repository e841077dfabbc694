import csv
import json
import os
import subprocess
import xml.etree.ElementTree as ElementTree

import pytest

GOOD = "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n"
BOTH_SEND_FIRST = (
    "0F0,0SEND_F0,0F1,0SEND_F1,0RECV_B0,0B0,0RECV_B1,0B1\n"
    "1RECV_F0,1F0,1B0,1SEND_B0,1RECV_F1,1F1,1B1,1SEND_B1\n"
)


@pytest.fixture
def pipeloom(build, tmp_path):
    def run(*args, stdin=None):
        command = [build / "bin" / "pipeloom", *map(str, args)]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, cwd=tmp_path)

    return run


@pytest.fixture
def check(pipeloom, tmp_path):
    """Validates one file's text, and returns the exit status and the JSON result."""

    def run(content, *flags):
        (tmp_path / "s.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        done = pipeloom("validate", "s.csv", "--format", "json", *flags)
        return done.returncode, json.loads(done.stdout)["results"][0]

    return run


def errors(result):
    return [d["code"] for d in result["diagnostics"] if d["severity"] == "error"]


@pytest.mark.parametrize("queues", ["rank", "pair", "direction", "none"])
def test_reference_verdicts(pipeloom, reference_data, queues):
    with open(reference_data / "verdicts.tsv") as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    files = [reference_data / row["file"] for row in rows]
    done = pipeloom("validate", *files, "--queues", queues, "--format", "json")
    results = json.loads(done.stdout)["results"]
    assert rows
    for row, result in zip(rows, results, strict=True):
        assert (set(errors(result)) or {"valid"}) == {row[queues]}, row["file"]
        if not result["valid"]:
            looser = [q for q in ["pair", "direction", "none"] if row[q] == "valid"]
            assert result["safe_under"] == looser[0], row["file"]


def test_a_deadlock_reads_like_a_compiler_error(pipeloom):
    done = pipeloom("validate", "-", stdin=BOTH_SEND_FIRST)
    assert done.returncode == 1
    assert done.stdout.splitlines()[:7] == [
        "<stdin>:1:18: error: deadlock: 0SEND_F1 on rank 0 and 1SEND_B0 on rank 1 wait for each"
        " other [deadlock]",
        "    0F0,0SEND_F0,0F1,0SEND_F1,0RECV_B0,0B0,0RECV_B1,0B1",
        "                     ^~~~~~~~",
        "<stdin>:1:18: note: rank 0 is stuck at 0SEND_F1, waiting for rank 1's 1RECV_F1, which"
        " cannot start until 1SEND_B0 ends",
        "<stdin>:2:18: note: rank 1 is stuck at 1SEND_B0, waiting for rank 0's 0RECV_B0, which"
        " cannot start until 0SEND_F1 ends",
        "    1RECV_F0,1F0,1B0,1SEND_B0,1RECV_F1,1F1,1B1,1SEND_B1",
        "                     ^~~~~~~~",
    ]
    assert "safe under --queues direction" in done.stdout


def test_places_count_the_lines_and_characters_of_the_file_as_saved(check):
    text = "Tïtle\r\n\r\nRank 0,\u00a00F0,0B0\r\nRank 1,\u00a01B0,,1F0\r\n"
    for encoding in ["utf-8", "utf-8-sig", "utf-16"]:
        status, result = check(text.encode(encoding))
        (fault,) = result["diagnostics"]
        assert status == 1
        assert [fault[k] for k in ["code", "rank", "action", "line", "column"]] == [
            "order",
            1,
            "1B0",
            4,
            9,
        ]
        assert [fault["notes"][0][k] for k in ["action", "line", "column"]] == ["1F0", 4, 14]


def test_a_json_schedule_has_places_too(pipeloom, check):
    text = pipeloom("print", "-", "--format", "json", stdin=GOOD).stdout.replace("1B1", "1B0")
    _, result = check(text)
    fault = result["diagnostics"][0]
    assert fault["code"] == "duplicate-action"
    assert text.splitlines()[fault["line"] - 1][fault["column"] - 1 :] == '1B0"'


def test_every_broken_cell_is_listed_up_to_the_cap(check):
    status, result = check("0F0,0F1x,0Q2\n1F0,oops\n", "--max-diagnostics", 2)
    assert status == 2
    assert [(d["code"], d["column"]) for d in result["diagnostics"]] == [
        ("syntax", 5),
        ("syntax", 10),
    ]
    assert result["omitted"] == 1


def test_each_file_gets_its_own_verdict(pipeloom, tmp_path):
    (tmp_path / "good.csv").write_text(GOOD)
    (tmp_path / "bad.csv").write_text(BOTH_SEND_FIRST)
    sources = ["gone.csv", "bad.csv", "nonesuch:p=2,m=2", ".", "good.csv", "1f1b:p=2,m=2"]
    done = pipeloom("validate", *sources, "--format", "json")
    results = json.loads(done.stdout)["results"]
    assert done.returncode == 2
    assert [r["source"] for r in results] == sources
    assert [r["valid"] for r in results] == [False] * 4 + [True] * 2
    done = pipeloom("validate", "gone.csv", "good.csv")
    assert "No such file" in done.stderr
    assert "good.csv: valid" in done.stdout
    assert pipeloom("validate", "bad.csv", "good.csv").returncode == 1


def test_remarks_leave_a_schedule_valid(check):
    for text, code in [("0F0\n1F0\n", "forward-only"), (GOOD + "the end\n", "syntax")]:
        status, result = check(text)
        assert (status, [d["code"] for d in result["diagnostics"]]) == (0, [code])


@pytest.mark.parametrize(
    ("flags", "codes"),
    [
        ("--expect p=2,m=2,v=1 --max-memory 2 --max-bubble 34%", []),
        ("--expect p=3,m=4", ["expectation"] * 2),
        ("--expect v=2", ["expectation"]),
        ("--max-memory 1.5", ["memory"]),
        ("--max-memory 0", ["memory"] * 2),
        ("--max-bubble 0.33", ["bubble"]),
    ],
)
def test_expectations_and_budgets(check, flags, codes):
    status, result = check(GOOD, *flags.split())
    assert (status, errors(result)) == (1 if codes else 0, codes)


def test_budgets_use_the_costs_and_forgive_rounding(check, tmp_path):
    costs = tmp_path / "costs.json"
    costs.write_text('{"memory_forward": 0.1, "memory_input": -0.05, "memory_weight": -0.05}')
    three = "0F0,0F1,0F2,0B0,0B1,0B2"
    assert check(three, "--costs", costs, "--max-memory", 0.3)[0] == 0
    assert check(three, "--costs", costs, "--max-memory", 0.29)[0] == 1
    costs.write_text('{"forward": [1, 2]}')
    status, result = check(three, "--costs", costs)
    assert (status, errors(result)) == (2, ["costs"])


@pytest.mark.parametrize(
    "flags",
    [
        ["--max-bubble", "20"],
        ["--max-bubble", "nan"],
        ["--max-memory", ""],
        ["--max-memory", "-1"],
        ["--max-memory", "8GB"],
        ["--expect", ""],
        ["--expect", "q=1"],
        ["--queues", "ring"],
        ["-"],
    ],
)
def test_bad_usage_passes_nothing(pipeloom, flags):
    done = pipeloom("validate", "-", *flags, stdin=GOOD)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr


def test_limits(check):
    status, result = check("0F2000000000")
    assert (status, errors(result)) == (2, ["limit"])
    status, result = check("262143F16777215")
    assert (status, errors(result)) == (1, ["missing-action"])
    assert check("".join(f"{s}F0,{s}B0\n" for s in range(65536)))[0] == 0
    assert errors(check("".join(f"{s}F0\n" for s in range(65537)))[1]) == ["limit"]


def test_reorder_repairs_the_order_of_messages(pipeloom, tmp_path):
    mismatch = "0F0,0SEND_F0,0F1,0SEND_F1\n1RECV_F1,1RECV_F0,1F0,1F1\n"
    for text in [BOTH_SEND_FIRST, mismatch, "0SEND_F0,0F0\n1F0,1RECV_F0\n"]:
        assert_repairs(pipeloom, tmp_path, text)


def test_reorder_repairs_pytorchs_deferred_receives(pipeloom, tmp_path, pytorch_files):
    files = list(pytorch_files.glob("*_deferred.csv"))
    if not files:
        pytest.skip("this PyTorch cannot defer receives")
    for file in files:
        assert_repairs(pipeloom, tmp_path, file.read_text())


def assert_repairs(pipeloom, tmp_path, text):
    def split(text):
        rows = [line.split(",") for line in text.splitlines()]
        compute = [[c for c in row if "SEND" not in c and "RECV" not in c] for row in rows]
        return compute, [sorted(row) for row in rows]

    file = tmp_path / "s.csv"
    file.write_text(text)
    assert pipeloom("validate", file).returncode == 1
    assert pipeloom("print", file, "--comms", "--reorder", "-o", file).returncode == 0
    assert pipeloom("validate", file).returncode == 0
    assert split(file.read_text()) == split(text)


AWKWARD_NAME = "a,b: <é> & 100%\n::error::x.csv"


@pytest.fixture
def report(pipeloom, tmp_path):
    (tmp_path / AWKWARD_NAME).write_text(BOTH_SEND_FIRST)
    (tmp_path / "broken.csv").write_bytes(b'0F0,"<b>]]>%0A{0}\x1b\xff"')
    sources = [AWKWARD_NAME, "broken.csv", "1f1b:p=2,m=2"]
    return lambda form: pipeloom("validate", *sources, "--format", form).stdout


def test_github_annotations(report):
    first, second, summary = report("github").splitlines()
    assert first.startswith(
        "::error file=a%2Cb%3A <é> & 100%25%0A%3A%3Aerror%3A%3Ax.csv,"
        "line=1,col=18,endColumn=25,title=deadlock::"
    )
    assert "%0Afix: " in first
    assert second.startswith("::error file=broken.csv,line=1,col=6,")
    assert "%250A" in second
    assert summary == "1 of 3 schedule(s) valid"


def test_sarif(report):
    log = json.loads(report("sarif"))
    (run,) = log["runs"]
    deadlock, syntax = run["results"]
    uri = "a%2Cb%3A%20%3C%C3%A9%3E%20%26%20100%25%0A%3A%3Aerror%3A%3Ax.csv"
    assert log["version"] == "2.1.0"
    assert [rule["id"] for rule in run["tool"]["driver"]["rules"]] == ["syntax", "deadlock"]
    assert deadlock["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": uri},
        "region": {"startLine": 1, "startColumn": 18, "endLine": 1, "endColumn": 26},
    }
    assert len(deadlock["relatedLocations"]) == 2
    assert "{{0}}" in syntax["message"]["text"]


def test_junit(report):
    suite = ElementTree.fromstring(report("junit")).find("testsuite")
    assert [suite.get(key) for key in ["tests", "failures", "errors"]] == ["3", "1", "1"]
    assert [case[0].tag for case in suite] == ["failure", "error", "system-out"]
    assert suite[0][0].get("type") == "deadlock"
    assert "<b>]]>" in suite[1][0].get("message")


def test_the_hooks_script_passes_on_arguments_and_the_exit_status(root, build):
    def run(*args):
        environment = {**os.environ, "PIPELOOM": str(build / "bin" / "pipeloom")}
        return subprocess.run([root / "tools" / "validate", *args], env=environment).returncode

    hangs = root / "examples" / "schedules" / "both_send_first.csv"
    assert (run(hangs), run("--queues=none", hangs)) == (1, 0)


def test_pytorch_runtime_refuses_losses_out_of_order(check):
    swapped = "0F0,0F1,0B0,0B1\n1F1,1F0,1B0,1B1\n"
    assert check(swapped)[0] == 0
    status, result = check(swapped, "--runtime", "pytorch")
    assert (status, errors(result)) == (1, ["runtime"])
    assert "wrong losses" in result["diagnostics"][0]["message"]
    assert check("0F1,0F0,0B0,0B1\n1F0,1F1,1B1,1B0\n", "--runtime", "pytorch")[0] == 0


def test_pytorch_runtime_refuses_unscaled_gradients(check):
    status, result = check(BOTH_SEND_FIRST, "--runtime", "pytorch", "--queues", "none")
    assert status == 1
    assert "no REDUCE_GRAD" in result["diagnostics"][0]["message"]


def test_pytorch_runtime_takes_pytorchs_own_files(pipeloom, pytorch_files):
    files = pytorch_files.glob("*_com*.csv")
    done = pipeloom("validate", "--runtime", "pytorch", *files)
    assert done.returncode == 0
    assert "warning" not in done.stdout


def test_pytorch_runtime_agrees_with_pytorchs_loader(pipeloom, check, tmp_path):
    schedules = pytest.importorskip("torch.distributed.pipelining.schedules")

    def pytorch_reads(path):
        """The rows as PyTorch's own loader takes them, or None if it refuses them."""
        for form in ["compute_only", "compute_comms"]:
            runtime = object.__new__(schedules._PipelineScheduleRuntime)
            runtime.__dict__.update(
                pp_group_size=2, _num_stages=2, _n_microbatches=2, _stages=[], pipeline_order={}
            )
            runtime._defer_pp_recv = False
            try:
                runtime._load_csv(path, form)
            except (AssertionError, RuntimeError, ValueError, KeyError):
                continue
            rows = runtime.pipeline_order if form == "compute_only" else None
            rows = (rows or runtime.pipeline_order_with_comms).values()
            text = "".join(",".join(str(a) for a in row if a) + "\n" for row in rows)
            # Such a file loads, and then fails for want of its first receive.
            return text if form == "compute_only" or "RECV" in text else None
        return None

    with_messages = pipeloom("print", "-", "--runtime=pytorch", "--format=csv", stdin=GOOD).stdout
    files = [
        GOOD,
        with_messages,
        with_messages.replace(",", ",,"),
        GOOD.replace(",", ",,"),
        GOOD.replace("\n", ",,\r\n"),
        GOOD.replace("\n", "\r"),
        GOOD.replace(",", " , "),
        GOOD.replace(",", ",\u00a0"),
        GOOD.replace(",", ",\u200b"),
        GOOD.replace("0F1", '"0F1"'),
        GOOD.replace("0F1", ' "0F1"'),
        GOOD.replace("0F1", "0 F 1"),
        GOOD.replace("0F1", "00F01"),
        GOOD.replace(",", ";"),
        GOOD.replace(",", "\t"),
        GOOD.replace("B", "BW"),
        GOOD.replace("0B1", "0B1,0W0,0W1").replace("1B1", "1B1,1W0,1W1"),
        GOOD.lower(),
        GOOD + "\n",
        GOOD + "# end\n",
        "\ufeff" + GOOD,
        GOOD.encode("utf-16"),
        "title\n" + GOOD,
        "Rank 0," + GOOD.replace("\n1", "\nRank 1,1"),
        "0UNSHARD," + GOOD,
        "0F0,0F1\n1F0,1F1\n",
        pipeloom("print", "-", "--format", "json", stdin=GOOD).stdout,
    ]
    for content in files:
        assert check(content)[0] == 0, content
        ours = pipeloom("print", "s.csv", "--format", "csv").stdout
        accepted = check(content, "--runtime", "pytorch")[0] == 0
        assert accepted == (pytorch_reads(tmp_path / "s.csv") == ours), content
