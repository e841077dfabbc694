"""Kills whole trainers under torchrun, and resumes them on other ranks."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from docs.manual import slow

from docs import manual


def kill_children(parent):
    for path in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{parent}\n" in path.read_text():
                os.kill(int(path.parent.name), signal.SIGKILL)


def losses(folder, ranks, *command, kill_after=None):
    """By step."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    found = {}
    with subprocess.Popen(
        [*launcher, f"--nproc-per-node={ranks}", *command], cwd=folder, stdout=subprocess.PIPE
    ) as process:
        for line in process.stdout:
            for step, loss in re.findall(rb"step (\d+):? loss (\d+\.\d+)", line):
                found[int(step)] = float(loss)
            if kill_after in found:
                kill_children(process.pid)
    assert (process.returncode == 0) == (kill_after is None)
    return found


def test_the_cpp_trainer_is_short_and_resumes_on_three(build, root, tmp_path):
    assert len((root / "examples/whole_model.cc").read_text().splitlines()) < 60
    command = "--no-python", build / "bin/whole_model"
    unbroken = losses(tmp_path, 1, *command, "unbroken")
    assert unbroken[299] < unbroken[0] / 2
    before = losses(tmp_path, 2, *command, "broken", kill_after=12)
    after = losses(tmp_path, 3, *command, "broken")
    assert min(after) >= 10
    assert before | after == pytest.approx(unbroken, rel=1e-3)


@slow
def test_the_manuals_script_matches_the_whole_model(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    script = manual.sample("finetune")
    assert len(script.splitlines()) < 30
    (tmp_path / "train.py").write_text(script)
    before = losses(tmp_path, 2, "train.py", kill_after=5)
    after = losses(tmp_path, 3, "train.py")
    assert min(after) == 4

    names = {}
    exec(script.partition("\npipeline = ")[0], names)
    model = AutoModelForCausalLM.from_pretrained(names["name"], dtype=torch.float32).train()
    optimizer, wanted = torch.optim.AdamW(model.parameters(), lr=1e-5), {}
    for step in range(8):
        (loss := model(**names["batch"](step)).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        wanted[step] = loss.item()
    print(max(abs(wanted[k] - v) for run in (before, after) for k, v in run.items()))
    assert before | after == pytest.approx(wanted, abs=1e-4)
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    batch = names["batch"](8)
    assert tuned(**batch).loss.item() == pytest.approx(model(**batch).loss.item(), abs=1e-4)
