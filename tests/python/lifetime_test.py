"""What is left of files, threads and records when a call fails or a job ends."""

import json
import math
import os
import subprocess
import sys
import textwrap
import time

import pipeloom
import pytest
import torch
from pipeloom import Batch, Executor
from ranks import block, data, mse, on_ranks


def test_costs_that_would_not_read_back_are_not_saved(tmp_path):
    for costs in pipeloom.Costs(forward=math.nan), pipeloom.LayerCosts(forward=[1, -1]):
        with pytest.raises(pipeloom.ScheduleError, match='"forward"'):
            costs.save(tmp_path / "c.json")
    assert not list(tmp_path.iterdir())


def test_saving_onto_the_source_keeps_its_comments(tmp_path):
    file = tmp_path / "a.csv"
    file.write_text("# mine\n0F0,0B0\n1F0,1B0 # last\n")
    schedule = pipeloom.load(file).with_messages()
    with pytest.raises(pipeloom.ScheduleError, match="a picture would replace"):
        schedule.save(file, format="svg")
    pipeloom.Costs().save(costs := tmp_path / "c.json")
    with pytest.raises(pipeloom.ScheduleError, match="uses that file"):
        schedule.save(costs, costs=costs)
    with pytest.raises(OSError, match="Invalid argument"):
        schedule.save(f"{file}\0.csv")
    schedule.save(file)
    assert (
        file.read_text() == "# mine\n0F0,0SEND_F0,0RECV_B0,0B0\n1RECV_F0,1F0,1B0,1SEND_B0 # last\n"
    )
    file.chmod(0o444)
    for value in schedule, schedule.lower(), pipeloom.Costs():
        with pytest.raises(OSError, match="Permission denied"):
            value.save(file, **({"format": "json"} if isinstance(value, pipeloom.Plan) else {}))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pipeloom.tune(2, "4"), "microbatches of tune.. takes a whole number or None"),
        (lambda: pipeloom.tune(2, 4, seconds="1"), "seconds of tune.. takes a number or None"),
        (lambda: pipeloom.tune(2, 4, on_progress=1), "takes a function or None"),
        (lambda: pipeloom.tune(2, 4, seed=-1), "seed of tune.. is out of range"),
        (lambda: pipeloom.tune(2, 4, costs=[1]), "take a Costs, a dict or a path"),
        (lambda: pipeloom.generate("1f1b", 2.0, 4), "ranks of generate"),
        (lambda: pipeloom.validate("1f1b:p=2,m=2", max_memory=[2]), "max_memory of validate"),
        (lambda: pipeloom.load("1f1b:p=2,m=2").draw(width=None), "width of draw"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_an_empty_trace_replaces_nothing_and_close_ends_the_threads(tmp_path):
    @on_ranks(1)
    def _(rank):
        # One thread, which waits for Ctrl-C, serves the whole process.
        Executor("inference:p=1,m=1", block()).evaluate(Batch(data(2)[0]))
        time.sleep(0.1)
        before = len(os.listdir("/proc/self/task"))
        executor = Executor("gpipe:p=1,m=2", block(), mse)
        tracer = executor.trace()
        (tmp_path / "t.json").write_text("good")
        with pytest.raises(pipeloom.ExecutorError, match="no training step has been traced"):
            tracer.write(tmp_path / "t.json")
        assert (tmp_path / "t.json").read_text() == "good"
        assert len(os.listdir("/proc/self/task")) > before
        executor.close()
        time.sleep(0.1)
        assert len(os.listdir("/proc/self/task")) == before


def test_bytes_that_look_like_a_pickle_arrive_as_data():
    @on_ranks(2)
    def _(rank):
        sent = torch.tensor(list(b"\x80\x04cos\n_exit\nK\x07\x85R."), dtype=torch.uint8)
        got = []
        stage = [lambda x: (x, sent, sent.view(1, 1, -1)), lambda x, *more: got.extend(more) or x]
        Executor("inference:p=2,m=1", stage[rank]).evaluate(Batch(data(2)[0]))
        assert [each.flatten().tolist() for each in got] == [sent.tolist()] * 2 * rank


def test_a_timeout_names_the_command_that_explains_it(tmp_path):
    @on_ranks(1)
    def _(rank):
        options = {"timeout": 0.2, "first_step_timeout": 0.2, "flight_record": tmp_path}
        executor = Executor("inference:p=1,m=2", lambda x: time.sleep(1) or x, **options)
        with pytest.raises(pipeloom.ExecutorError, match=f"run: pipeloom diagnose {tmp_path}"):
            executor.evaluate(Batch(data(2)[0]))


def test_a_rank_that_is_late_for_an_evaluation_is_the_one_blamed(cli, tmp_path):
    records, failed = tmp_path / "records", tmp_path / "failed"

    @on_ranks(2)
    def _(rank):
        executor = Executor("inference:p=2,m=4", torch.nn.Identity(), flight_record=records)
        batch = Batch(data(4)[0])
        for _ in range(2):
            executor.evaluate(batch)
        if rank == 0:
            executor.set_timeout(1)
            with pytest.raises(pipeloom.ExecutorError, match="timed out"):
                executor.evaluate(batch)
            failed.touch()
        while not failed.exists():
            time.sleep(0.05)
        executor.close()

    report = json.loads(cli("diagnose", records, "--format", "json", status=1).stdout)
    assert report["culprits"] == [1]


JOB = """
import os, pipeloom, torch
def make(stage=torch.nn.Linear(2, 2)):
    return pipeloom.Executor("gpipe:p=1,m=1", stage, torch.nn.MSELoss(), flight_record="records")
def step(executor):
    executor.step(pipeloom.Batch(torch.ones(2, 2), target=torch.ones(2, 2)))
"""


@pytest.mark.parametrize(
    ("script", "status", "start"),
    [
        ("step(first := make()); step(second := make())", 0, "healthy"),
        ("step(first := make()); os.kill(os.getpid(), 9)", 1, "unknown: rank 0 stopped between"),
        ("step(make()); open('records/rank1.attempt0.flight', 'w')", 1, "attempt 0: no fault"),
        ("step(make()); os.symlink('.', 'records/loop')", 0, "healthy"),
        ("step(make()); os.symlink('gone', 'records/host2')", 1, "attempt 0: no fault"),
        (
            """
            try:
                step(make(lambda x: 1 / 0))
            finally:
                step(make())
            """,
            1,
            "error: ",
        ),
    ],
)
def test_diagnose_says_healthy_only_of_all_that_it_has_seen(cli, tmp_path, script, status, start):
    subprocess.run([sys.executable, "-c", JOB + textwrap.dedent(script)], cwd=tmp_path)
    assert cli("diagnose", "records", status=status).stdout.startswith(start)
    report = json.loads(cli("diagnose", "records", "--format", "json", status=status).stdout)
    assert report["healthy"] == (status == 0)


RESTARTED = """
import os, time, pipeloom, torch, torch.distributed as dist
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
# Gloo's own addresses must be new, and the executor's keys stay the same in every attempt.
own = dist.PrefixStore(str(attempt), store)
dist.init_process_group("gloo", store=own, rank=rank, world_size=2)
dist.ProcessGroup.get_group_store = lambda _: store
if attempt == 0 and rank == 1:
    while not store.check(["pipeloom/abort/1"]):
        time.sleep(0.05)
    os._exit(1)
try:
    executor = pipeloom.Executor(
        "gpipe:p=2,m=1", torch.nn.Linear(2, 2), torch.nn.MSELoss(),
        timeout=[1, 60][attempt], first_step_timeout=1,
    )
except pipeloom.ExecutorError:
    time.sleep(60 * (attempt == 0))
    raise
for _ in range(3):
    executor.step(pipeloom.Batch(torch.ones(2, 2), target=torch.ones(2, 2)))
    time.sleep(0.4)
dist.barrier()
os.write(1, f"trained in attempt {attempt}".encode())
"""


def test_a_restart_does_not_read_the_last_attempts_abort(tmp_path):
    (tmp_path / "job.py").write_text(RESTARTED)
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *flags, tmp_path / "job.py"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.stdout.count("trained in attempt 1") == 2, result.stderr
