"""No option that writes a file loses anything."""

import contextlib
import json
import os
import re
import resource
import shutil
import subprocess
from pathlib import Path

import pytest

TUNE = "pipeloom tune --ranks 2 --microbatches 4 --iterations 20"
TRAIN = "train_gpt --schedule in.json --text text --width 8 --context 8 --blocks 2 --steps 2"
# A command that writes to {}, and the inputs that it may not replace.
WRITERS = {
    "print": ("pipeloom print in.json --costs costs.json --format svg -o {}", "in.json costs.json"),
    "print a pattern": ("pipeloom print v.loom:p=2,m=4 --format csv -o {}", "v.loom"),
    "print a trace": (
        "pipeloom print in.json --trace trace.json --format html -o {}",
        "trace.json",
    ),
    "diff": ("pipeloom diff in.json in.json --costs costs.json -o {}", "in.json costs.json"),
    "validate": ("pipeloom validate in.json --costs costs.json -o {}", "in.json costs.json"),
    "validate --summary": ("pipeloom validate in.json --summary {}", "in.json"),
    "explain": ("pipeloom explain in.json --costs costs.json -o {}", "in.json costs.json"),
    "simulate": ("pipeloom simulate in.json --costs costs.json -o {}", "in.json costs.json"),
    "tune --start": (TUNE + " --start v.loom:p=2,m=4 --format csv -o {}", "v.loom"),
    "lower": ("pipeloom lower in.json --costs costs.json -o {}", "in.json costs.json"),
    "diagnose": ("pipeloom diagnose records --dump --format json -o {}", "records/a.flight"),
    "estimate": ("pipeloom estimate config.json --sequence 8 -o {}", "config.json"),
    "simulate layers": ("pipeloom simulate in.json --layers layers.json -o {}", "layers.json"),
    "tune": (TUNE + " --costs costs.json -o {}", "costs.json"),
    "tune layers": (TUNE + " --layers layers.json -o {}", "layers.json"),
    "tune --report": (TUNE + " --costs costs.json --report {}", "costs.json"),
    "train_gpt --log": (TRAIN + " --costs costs.json --log {}", "text in.json costs.json"),
    "train_gpt --trace": (TRAIN + " --costs costs.json --trace {}", "text in.json costs.json"),
    "train_gpt --profile": (TRAIN + " --profile {}", "text in.json"),
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def limited(kind, limit):
    return lambda: resource.setrlimit(kind, (limit, limit))


@pytest.fixture(autouse=True)
def no_empty_openmp_records():
    """LLVM's OpenMP keeps a file for each process, which stays empty under a limit on file sizes.
    A later process with the same number would map it, and die of a bus error."""
    yield
    for path in Path("/dev/shm").glob(f"__KMP_REGISTERED_LIB_*_{os.getuid()}"):
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_size == 0:
                path.unlink()


@pytest.fixture
def inputs(cli, root, tmp_path):
    cli("print", "1f1b:p=2,m=4", "-o", "in.json")
    cli("print", "in.json", "--format", "perfetto", "-o", "trace.json")
    (tmp_path / "costs.json").write_text('{"forward": 2}')
    (tmp_path / "layers.json").write_text('{"layers": 8}')
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "text").write_text("the quick brown fox " * 20)
    (tmp_path / "records").mkdir()
    shutil.copy(root / "tests/ir/data/v1.flight", tmp_path / "records/a.flight")
    shutil.copy(root / "examples/zb-v.loom", tmp_path / "v.loom")


def test_the_table_has_every_subcommand_that_writes(cli):
    names = re.findall(r"^  ([a-z]+) ", cli("--help").stdout, re.M)
    writing = {name for name in names if "--output" in cli(name, "--help").stdout}
    assert len(writing) > 5 and writing <= WRITERS.keys()


@pytest.mark.parametrize("name", WRITERS)
def test_every_option_that_writes_loses_nothing(build, inputs, tmp_path, name):
    line, protected = WRITERS[name]
    program = build / "bin" / line.split()[0]
    if not program.exists():
        pytest.skip("built without the executor")

    def run(output, stdout=subprocess.PIPE, **options):
        command = [program, *line.format(output).split()[1:]]
        options |= {"cwd": tmp_path, "stdout": stdout, "stderr": subprocess.PIPE, "text": True}
        return subprocess.run(command, **options)

    (tmp_path / "kept.json").write_text("kept\n")
    (tmp_path / "kept.json").chmod(0o444)
    (tmp_path / "old.json").write_text("old\n")
    (tmp_path / "link").symlink_to(protected.split()[0])
    before = contents(tmp_path)
    for output in *protected.split(), "link", "kept.json", "records", "missing/out.json":
        result = run(output)
        assert result.returncode == 2, (output, result.stderr)
        assert contents(tmp_path) == before
        assert "step 1" not in result.stdout

    result = run("old.json", preexec_fn=limited(resource.RLIMIT_FSIZE, 8))
    assert result.returncode == (1 if name.startswith("train_gpt") else 2)
    assert "File too large" in result.stderr
    assert contents(tmp_path) == before

    with (tmp_path / "old.json").open("a") as log:
        for output in "/dev/stdout", f"/proc/thread-self/fd/{log.fileno()}", "old.json":
            earlier = (tmp_path / "old.json").read_text()
            assert run(output, log, pass_fds=[log.fileno()]).returncode == 0
            now = (tmp_path / "old.json").read_text()
            assert now.startswith(earlier) and len(now) > len(earlier)
    assert contents(tmp_path).keys() == before.keys()


@pytest.mark.parametrize(("option", "status"), [("--checkpoint", 2), ("--flight-record", 1)])
def test_every_option_that_fills_a_folder_loses_nothing(build, inputs, tmp_path, option, status):
    if not (build / "bin/train_gpt").exists():
        pytest.skip("built without the executor")
    command = [build / "bin/train_gpt", *TRAIN.split()[1:], option]
    before = contents(tmp_path)
    no_room = limited(resource.RLIMIT_FSIZE, 8)
    for folder, limit in ("text", None), ("/dev/stdout", None), ("new", no_room):
        result = subprocess.run(
            [*command, folder], cwd=tmp_path, capture_output=True, text=True, preexec_fn=limit
        )
        assert result.returncode == status and folder in result.stderr
        assert "step 1" not in result.stdout and contents(tmp_path) == before


HANGS = [
    "0F0,0SEND_F0,0F1,0SEND_F1,0RECV_B0,0B0,0RECV_B1,0B1",
    "1RECV_F0,1F0,1B0,1SEND_B0,1RECV_F1,1F1,1B1,1SEND_B1",
]
MENDED = [HANGS[0], "1RECV_F0,1F0,1RECV_F1,1B0,1SEND_B0,1F1,1B1,1SEND_B1"]


@pytest.mark.parametrize(
    ("layout", "separator"),
    [
        ("# ours\nRank 0,{} # warm\n\nRank 1,{}\n# end\n", ","),
        ("My schedule\r\nGPU 1;{}\r\nGPU 2;{}", ";"),
        ("Rank 0: {}\nRank 1: {}\n", ","),
    ],
)
def test_a_repair_in_place_keeps_the_remarks(cli, tmp_path, layout, separator):
    def text(rows):
        return layout.format(*(row.replace(",", separator) for row in rows)).encode()

    file = tmp_path / "a.csv"
    file.write_bytes(text(HANGS))
    for flags in ["--format", "json"], ["--runtime", "pytorch"]:
        cli("print", "a.csv", "--reorder", *flags, "-o", "a.csv", status=2)
        assert file.read_bytes() == text(HANGS)
    cli("print", "a.csv", "--reorder", "-o", "a.csv")
    assert file.read_bytes() == text(MENDED)


def test_a_repair_in_place_takes_quoted_cells(cli, tmp_path):
    quoted = ['"' + row.replace(",", '","') + '"' for row in HANGS]
    (tmp_path / "a.csv").write_text(f'"a","title"\n"Rank 0",{quoted[0]}\n"Rank 1",{quoted[1]}\n')
    with (tmp_path / "a.csv").open() as same:
        cli("print", "-", "--reorder", "-o", "a.csv", stdin=same)
    assert (tmp_path / "a.csv").read_text().startswith('"a","title"\n"Rank 0","0F0"')
    assert cli("print", "a.csv", "--format", "csv").stdout.split() == MENDED


def test_a_tuned_schedule_and_its_ranges_change_together(cli, inputs, tmp_path):
    def tune(ranks, *flags, **options):
        return cli(*TUNE.replace("ranks 2", f"ranks {ranks}").split()[1:], *flags, **options)

    layers = ["--layers", "layers.json"]
    tune(2, *layers, "-o", "t.csv")
    before = contents(tmp_path)
    tune(4, *layers, "-o", "t.svg")
    (tmp_path / "t.svg").unlink()
    assert "t.csv would lose its" in tune(4, *layers, "-o", "t.json", status=2).stderr
    assert "of another run" in tune(4, "-o", "t.csv", status=2).stderr
    tune(4, *layers, "-o", "t.csv", "--report", "/dev/full", status=2)
    assert contents(tmp_path) == before
    tune(4, *layers, "--stages-per-rank", 1, "-o", "t.csv")
    assert len(json.loads((tmp_path / "t.ranges.json").read_text())["stages"]) == 4
    (tmp_path / "t.ranges.json").write_text("my notes")
    assert "holds something else" in tune(4, *layers, "-o", "t.csv", status=2).stderr


def test_a_plan_is_streamed_and_a_lack_of_memory_is_named(cli, cache, tmp_path):
    if cache.get("PIPELOOM_SANITIZE"):
        pytest.skip("sanitizers reserve terabytes")
    # Its JSON alone has 113 MB.
    flags = ["lower", "zb-v:p=16,m=1600", "--format", "json", "-o"]
    cli(*flags, "/dev/null", preexec_fn=limited(resource.RLIMIT_DATA, 110 << 20))
    result = cli(*flags, "a.json", status=2, preexec_fn=limited(resource.RLIMIT_DATA, 20 << 20))
    assert "out of memory" in result.stderr
    assert contents(tmp_path) == {}


def test_no_program_or_library_looks_in_the_current_folder(cli, build, tmp_path):
    files = [*build.glob("bin/*"), *build.glob("lib/*.so"), *build.glob("python/pipeloom/*.so")]
    assert len(files) > 6
    for file in files:
        listing = subprocess.check_output(["readelf", "-d", file], text=True)
        for search in re.findall(r"R(?:UN)?PATH.*\[(.*)\]", listing):
            assert all(each.startswith(("/", "$ORIGIN")) for each in search.split(":")), file
        for name in re.findall(r"NEEDED.*\[(.*)\]", listing):
            (tmp_path / name).touch()
    assert cli("--version").stdout.startswith("pipeloom")


def test_a_tuned_split_is_safe_from_print_and_a_lone_file_from_tune(cli, inputs, tmp_path):
    tune = [*TUNE.split()[1:], "--layers", "layers.json", "-o"]
    cli(*tune, "t.csv")
    (tmp_path / "u.stage-costs.json").write_text('{"forward": 2}')
    before = contents(tmp_path)
    assert "another run" in cli("print", "1f1b:p=4,m=8", "-o", "t.csv", status=2).stderr
    assert "something else" in cli(*tune, "u.csv", status=2).stderr
    assert contents(tmp_path) == before
    cli("print", "t.csv", "-o", "t.json")
