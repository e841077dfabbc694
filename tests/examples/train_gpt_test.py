"""Runs the example programs as a user would. $PIPELOOM_SEEDS above 1 runs every torchrun case."""

import json
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest

DATA = Path(__file__).parent / "data"
SCHEDULES = ["gpipe", "1f1b", "interleaved", "zb-h1", "zb-v"]
SMALL = ["--width", "16", "--heads", "2", "--context", "8", "--text", str(DATA / "text.txt")]
# The model of the stored checkpoint.
STORED = [*SMALL, "--width", "4", "--blocks", "1", "--schedule", "1f1b:p=2,m=2"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
EVERYTHING = int(os.environ.get("PIPELOOM_SEEDS", "1")) > 1


def run(*command, status=0, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=600, **options
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


@pytest.fixture
def program(build):
    return build / "bin" / "train_gpt"


@pytest.fixture
def train(program, tmp_path):
    def train(*flags, status=0):
        # A later flag replaces an earlier one.
        return run(program, *SMALL, *flags, status=status, cwd=tmp_path)

    return train


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def losses(log):
    """By step. A resumed run repeats the steps after its checkpoint."""
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return {entry["step"]: entry["loss"] for entry in map(json.loads, lines)}


def assert_checked(output, ranks):
    found = re.findall(r"check passed on rank (\d+): .* (\S+) in loss, (\S+) in grad", output)
    assert sorted(int(rank) for rank, *_ in found) == list(range(ranks)), output
    assert max(float(value) for _, *values in found for value in values) < 1e-10


def test_embed_learns_and_is_short(build, root):
    values = [float(x) for x in re.findall(r"loss (\S+)", run(build / "bin" / "embed").stdout)]
    assert values[-1] < 0.6 * values[0]
    assert len((root / "examples" / "embed.cc").read_text().splitlines()) < 60


@pytest.mark.parametrize("transport", ["sim-nccl", "sim-c10d"])
@pytest.mark.parametrize("schedule", SCHEDULES if EVERYTHING else ["zb-v"])
def test_checks_out_on_the_simulated_accelerator(train, build, monkeypatch, transport, schedule):
    monkeypatch.setenv("PIPELOOM_PLUGINS", str(build / "lib/libpipeloom_sim.so"))
    flags = f"--schedule {schedule}:p=2,m=4 --data-parallel 2 --transport {transport} --steps 6"
    assert_checked(train(*flags.split(), "--check").stdout, 4)


def test_learns_the_docs_from_any_folder(program, tmp_path):
    # Every edit of the docs gives other batches, and AdamW's loss leaps in a step now and then.
    flags = "--schedule zb-v:p=2,m=4 --steps 25 --log-every 1 --validate-every 3"
    output = run(program, *flags.split(), cwd=tmp_path).stdout
    values = [float(x) for x in re.findall(r"loss (\S+) +\d+ tokens/s", output)]
    assert values[0] > 5
    assert statistics.median(values[-9:]) < 4
    assert statistics.median(map(float, re.findall(r"validation (\S+)", output)[-3:])) < 4.5


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        *((f"--schedule {name}:p=2,m=3", 2) for name in SCHEDULES),
        ("--schedule 1f1b:p=1,m=1", 1),
        ("--schedule zb-v:p=1,m=2 --clip 0", 1),
        ("--schedule zb-v:p=4,m=5 --blocks 1", 4),
        ("--schedule dualpipe-v:p=2,m=4 --untied --vocabulary 300", 2),
        ("--schedule interleaved:p=2,m=2 --data-parallel 3 --batch 7 --clip 0.01", 6),
        ("--schedule inference:p=2,m=2", 2),
        ("--schedule zb-v:p=3,m=3 --blocks 1 --output-pieces 5", 3),
        ("--schedule 1f1b:p=4,m=3 --blocks 1 --output-pieces 3 --untied --vocabulary 301", 4),
    ],
)
def test_matches_the_unpipelined_model(train, flags, ranks):
    assert_checked(train("--check", "--steps", 3, *flags.split()).stdout, ranks)


def test_check_fails_past_its_tolerance(train):
    # Huge steps in float32 blow rounding errors up.
    flags = "--schedule 1f1b:p=2,m=4 --check --dtype float32 --learning-rate 30 --clip 0 --steps 8"
    assert "check FAILED" in train(*flags.split(), status=1).stdout


@pytest.mark.parametrize(
    ("name", "ranks", "pipelines"),
    [
        ("zb-v", 2, 2),
        *([(name, ranks, 1) for name in SCHEDULES for ranks in (2, 3, 4)] if EVERYTHING else []),
        *([] if EVERYTHING else [("interleaved", 3, 1)]),
    ],
)
def test_under_torchrun(program, name, ranks, pipelines):
    result = run(
        *TORCHRUN,
        *f"--nproc-per-node {ranks * pipelines} --master-port {free_port()}".split(),
        program,
        *f"--schedule {name}:p={ranks},m=5 --data-parallel {pipelines}".split(),
        *["--transport", "gloo", "--check", *([] if EVERYTHING else SMALL)],
    )
    assert_checked(result.stdout, ranks * pipelines)


# Runs inside new namespaces, so nothing of it shows on the machine or outlives the test.
TWO_NODES = """
set -e
mount -t tmpfs none /run
ip link add end0 type veth peer name end1
for node in 0 1; do
  ip netns add node$node
  ip link set end$node netns node$node
  ip -n node$node address add 10.77.0.$((node + 1))/24 dev end$node
  ip -n node$node link set end$node up
  ip -n node$node link set lo up
done
[ $# -gt 0 ] || exit 0
eval "$0"
"""
TORCHRUNS = """
python=$1
shift
start() {
  node=$1
  shift
  GLOO_SOCKET_IFNAME=end$node ip netns exec node$node "$python" -m torch.distributed.run \
    --nnodes 2 --node-rank $node --nproc-per-node 2 --master-addr 10.77.0.1 --no-python "$@"
}
start 1 "$@" &
start 0 "$@"
wait $!
"""
KUBEFLOW = """
export WORLD_SIZE=2 MASTER_PORT=23456
RANK=1 MASTER_ADDR=10.77.0.1 GLOO_SOCKET_IFNAME=end1 ip netns exec node1 "$@" &
RANK=0 MASTER_ADDR=localhost GLOO_SOCKET_IFNAME=end0 ip netns exec node0 "$@"
wait $!
"""
# Prints the addresses at which a lone rank 0 listens while it waits.
LISTENERS = """
RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=23456 ip netns exec node0 "$@" &
until ip netns exec node0 ss -Hltn | grep 23456; do sleep 0.1; done
kill $!
"""


@pytest.fixture
def on_two_nodes():
    isolated = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c", TWO_NODES]
    if not shutil.which("unshare") or subprocess.run(isolated, capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made here")
    return lambda script, *command: run(*isolated, script, *command).stdout


def test_across_two_network_namespaces(program, on_two_nodes):
    flags = "--schedule zb-v:p=2,m=4 --data-parallel 2 --transport gloo --check"
    assert_checked(on_two_nodes(TORCHRUNS, sys.executable, program, *SMALL, *flags.split()), 4)


def test_localhost_is_one_host_unless_the_job_names_a_network(program, on_two_nodes):
    command = [program, *STORED, "--transport", "gloo", "--check", "--timeout", 10]
    assert_checked(on_two_nodes(KUBEFLOW, *command), 2)
    assert "127.0.0.1:23456" in on_two_nodes(LISTENERS, *command)


def test_a_killed_run_resumes_under_another_schedule(program, train, tmp_path):
    flags = ["--dtype", "float64", "--checkpoint", "saved", "--checkpoint-every", "1"]
    flags += ["--log", "broken.log"]
    with subprocess.Popen(
        [program, *SMALL, *flags, "--schedule", "zb-v:p=2,m=4", "--steps", "1000000"],
        cwd=tmp_path,
        stdout=subprocess.DEVNULL,
    ) as process:
        while len(losses(tmp_path / "broken.log")) < 6 and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    last = max(losses(tmp_path / "broken.log"))
    for steps, layout in [
        (last + 4, "1f1b:p=3,m=5"),
        (last + 8, "gpipe:p=1,m=2 --data-parallel 2"),
    ]:
        output = train(*flags, "--steps", steps, "--schedule", *layout.split()).stdout
        assert int(re.search(r"resuming +after step (\d+)", output)[1]) >= steps - 5
    train(*flags[:2], "--steps", steps, "--schedule", "1f1b:p=1,m=1", "--log", "unbroken.log")
    expected = losses(tmp_path / "unbroken.log")
    assert losses(tmp_path / "broken.log") == pytest.approx(expected, abs=1e-10, rel=0)
    assert len(list((tmp_path / "saved").iterdir())) == 2


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(DATA / "checkpoint-v1", tmp_path / "saved")


def test_resumes_a_version_1_checkpoint(train, stored, tmp_path):
    # What a kill leaves between one rank's files and another's.
    unfinished = shutil.copytree(stored / "step-00000020", stored / "step-00000030")
    (unfinished / "layer-2-of-3.safetensors").unlink()
    result = train(*STORED, "--checkpoint", stored, "--steps", 22, "--log", "log")
    expected = losses(DATA / "checkpoint-v1.log")
    assert losses(tmp_path / "log") == pytest.approx({21: expected[21], 22: expected[22]}, abs=1e-5)
    assert "never finished" in result.stderr
    assert "warning" not in result.stderr
    assert not unfinished.exists()


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("change", [["--text", ""], ["--batch", 8]])
def test_another_recipe_must_be_meant(train, stored, change):
    before = files_of(stored)
    flags = [*STORED, "--checkpoint", stored, "--steps", 21, *change]
    assert "pass --change-recipe" in train(*flags, status=2).stderr
    assert files_of(stored) == before
    assert "step 21/21" in train(*flags, "--change-recipe").stdout


def test_only_our_own_files_are_removed(train, stored):
    theirs = ["step-00001000/model.pt", "step-00000001/model.safetensors", "step-00000020/notes"]
    for name in theirs:
        (stored / name).parent.mkdir(exist_ok=True)
        (stored / name).write_text("theirs")
    train(*STORED, "--checkpoint", stored, "--steps", 24, "--checkpoint-every", 1)
    ours = [f"step-000000{s}/layer-{i}-of-3.safetensors" for s in (23, 24) for i in range(3)]
    assert set(files_of(stored)) == {stored / name for name in theirs + ours}


def test_a_checkpoint_that_is_linked_in_stays_whole(train, tmp_path):
    train("--schedule", "1f1b:p=2,m=2", "--steps", 2, "--checkpoint", "best")
    files = sorted((tmp_path / "best").rglob("*.safetensors"))
    (tmp_path / "new").mkdir()
    (tmp_path / "new/step-00000002").symlink_to("../best/step-00000002")
    train(
        "--schedule", "1f1b:p=2,m=2", "--steps", 5, "--checkpoint", "new", "--checkpoint-every", 1
    )
    assert files and sorted((tmp_path / "best").rglob("*.safetensors")) == files


def test_a_layer_of_another_run_is_refused(train, tmp_path):
    for folder in "a", "b":
        train(*STORED, "--checkpoint", folder, "--steps", 1)
    layer = "step-00000001/layer-1-of-3.safetensors"
    shutil.copy(tmp_path / "b" / layer, tmp_path / "a" / layer)
    assert "of another run" in train(*STORED, "--checkpoint", "a", status=2).stderr


def test_a_second_job_is_kept_out_of_the_folder(program, train, tmp_path):
    flags = [*STORED, "--checkpoint", "saved", "--checkpoint-every", "0", "--steps", "1000000"]
    with subprocess.Popen([program, *flags], cwd=tmp_path, stdout=subprocess.PIPE) as first:
        try:
            first.stdout.readline()
            assert "another job is using it" in train(*flags, status=2).stderr
        finally:
            first.kill()
    train(*flags, "--steps", 1)


def test_ranks_on_disks_of_their_own_are_refused_at_the_start(program, tmp_path):
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = []
    for rank in "01":
        (tmp_path / rank).mkdir()
        command = [program, *STORED, "--transport", "gloo", "--checkpoint", "saved"]
        options = {"cwd": tmp_path / rank, "env": os.environ | world | {"RANK": rank}}
        ranks.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options))
    for process in ranks:
        assert "do not all see the same folder" in process.communicate(timeout=300)[1]
        assert process.returncode != 0
    assert files_of(tmp_path) == {}


def test_a_folder_that_cannot_be_written_fails_at_the_start(train, tmp_path):
    (tmp_path / "locked").mkdir(0o555)
    (tmp_path / "file").touch()
    for folder in "locked", "file":
        assert train(*STORED, "--checkpoint", folder, status=2).stdout == ""


def test_a_check_on_a_late_checkpoint_compares_gradients_and_saves_nothing(train, stored):
    before = files_of(stored)
    output = train(*STORED, "--checkpoint", stored, "--check").stdout
    assert "step 25/25" in output
    assert_checked(output, 2)
    assert files_of(stored) == before


def test_the_log_starts_a_new_line_after_a_torn_one(train, tmp_path):
    (tmp_path / "log").write_text('{"step": 7, "lo')
    train(*STORED, "--steps", 1, "--log", "log")
    assert json.loads((tmp_path / "log").read_text().splitlines()[1])["step"] == 1


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"])
def test_threads_are_refused_under_a_launcher(program, variable):
    variables = os.environ | {variable: "2", "LOCAL_WORLD_SIZE": "1"}
    assert "would run the whole job" in run(program, *STORED, status=2, env=variables).stderr


@pytest.mark.parametrize(
    ("damage", "flags", "status", "message"),
    [
        (lambda data: data[:-1], "", 1, "checksum does not match"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "", 1, "checksum does not match"),
        (lambda data: data[:20], "", 1, "cut short"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"3"'), "", 2, 'version "3"'),
        (lambda data: data.replace(b'"layer":"1"', b'"layer":"2"'), "", 1, "holds layer 2"),
        (lambda data: data, "--heads 1", 2, "is of the model"),
        (lambda data: data, "--blocks 2", 2, "another model"),
    ],
)
def test_refuses_a_bad_checkpoint_and_keeps_it(train, stored, damage, flags, status, message):
    file = stored / "step-00000020" / "layer-1-of-3.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    before = {path: path.read_bytes() for path in stored.glob("*/*")}
    assert message in train(*STORED, "--checkpoint", stored, *flags.split(), status=status).stderr
    assert {path: path.read_bytes() for path in stored.glob("*/*")} == before


def test_a_profile_leads_to_a_tuned_split(build, train, tmp_path):
    def pipeloom(line):
        return run(build / "bin" / "pipeloom", *line.split(), cwd=tmp_path).stdout

    model = ["--vocabulary", 8192, "--untied", "--steps", 4]
    train(*model, "--schedule", "zb-v:p=2,m=4", "--profile", "costs.json")
    stages = json.loads((tmp_path / "costs.json").read_text())
    assert len(stages["forward"]) == 4
    layers = json.loads((tmp_path / "costs.per-layer.json").read_text())
    assert len(layers["forward"]) == 6
    # The layers of all stages but the last add up to what those stages took.
    phases = ("forward", "backward_input", "backward_weight")
    took = sum(sum(stages[phase][:3]) for phase in phases)
    assert sum(sum(layers[phase][:4]) for phase in phases) == pytest.approx(took, rel=1e-4)
    assert layers["memory_forward"][5] > layers["memory_forward"][4] > 0
    pipeloom("simulate zb-v:p=2,m=4 --costs costs.json")
    pipeloom("tune --ranks 2 --microbatches 4 --layers costs.per-layer.json --seconds 1 -o t.json")
    result = train(*model, "--schedule", "t.json", "--layers", "t.ranges.json", "--check")
    assert_checked(result.stdout, 2)


def test_pieces_are_profiled_and_resume_as_a_whole_output_layer(train, tmp_path):
    flags = ["--schedule", "zb-v:p=2,m=2", "--dtype", "float64"]
    train(*flags, "--steps", 6, "--log", "whole.jsonl")
    for steps, count in (2, 3), (4, 1), (6, 5):
        more = ["--output-pieces", count, "--checkpoint", "saved", "--log", "mixed.jsonl"]
        train(*flags, "--steps", steps, *more)
    assert losses(tmp_path / "mixed.jsonl") == pytest.approx(losses(tmp_path / "whole.jsonl"))
    train(*flags, "--steps", 4, "--output-pieces", 3, "--profile", "costs.json")
    assert len(json.loads((tmp_path / "costs.per-layer.json").read_text())["forward"]) == 8


def write_split(path, *stages):
    ranges = [dict(zip(("begin", "end", "recompute"), stage, strict=True)) for stage in stages]
    path.write_text(json.dumps({"format": "pipeloom.layers", "version": 1, "stages": ranges}))


def test_takes_any_layer_ranges(train, tmp_path):
    write_split(tmp_path / "split.json", (0, 1, False), (1, 5, True), (5, 6, True))
    output = train("--schedule", "zb-h1:p=3,m=4", "--layers", "split.json", "--check").stdout
    assert "[0,1) [1,5) recomputed [5,6) recomputed" in output
    assert_checked(output, 3)


def test_writes_a_trace_and_a_flight_record(train, tmp_path):
    train("--schedule", "1f1b:p=2,m=2", "--steps", 2, "--trace", "t.json", "--flight-record", "f")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {"0F0", "1B1"} <= {event.get("name") for event in events}
    assert len(list((tmp_path / "f").iterdir())) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--schedule nonesuch:p=2,m=2", "nonesuch"),
        ("--transport pigeon", "pigeon"),
        ("--transport gloo", "is not set"),
        ("--batch 3", "3 rows cannot fill 4 microbatches"),
        ("--heads 3", "3 does not divide the width"),
        ("--timeout nan", "--timeout"),
        ("--text missing.txt", "missing.txt"),
        ("--context 5000", "needs at least 10002"),
        ("--trace missing/t.json", "cannot write missing/t.json"),
        ("--trace t.json --schedule inference:p=2,m=2", "has no backward"),
        ("--data-parallel 1048576 --schedule gpipe:p=4096,m=1", "make more than"),
        ("--layers split.json", "has 5 layers, but the model has 6"),
        ("--layers split.json --schedule zb-v:p=2,m=2", "has 2 stages, but the schedule has 4"),
    ],
)
def test_names_the_cause_of_bad_input(train, tmp_path, flags, message):
    write_split(tmp_path / "split.json", (0, 2, False), (2, 5, False))
    assert message in train("--schedule", "1f1b:p=2,m=4", *flags.split(), status=2).stderr


def test_refuses_another_world_size(program):
    world = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    variables = {**os.environ, **world, "MASTER_PORT": str(free_port())}
    flags = ["--schedule", "1f1b:p=2,m=2", "--transport", "gloo"]
    assert "WORLD_SIZE is 1" in run(program, *SMALL, *flags, status=2, env=variables).stderr
