"""A plug-in that is built outside the source tree, against the installed package."""

import os
import re
import shutil
import subprocess
import sys

import pytest


def run(*command, **options):
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


@pytest.fixture(scope="module")
def plugin(root, build, tmp_path_factory):
    cache = dict(re.findall(r"^(\w+):\w+=(.*)$", (build / "CMakeCache.txt").read_text(), re.M))
    if cache["PIPELOOM_INSTALL"] != "ON" or not (build / "bin/train_gpt").exists():
        pytest.skip("needs the install rules and train_gpt")
    cmake, folder = cache["CMAKE_COMMAND"], tmp_path_factory.mktemp("vendor")
    shutil.copytree(root / "examples/plugin", folder / "source")
    same = [f"-D{name}={cache[name]}" for name in ("CMAKE_CXX_COMPILER", "CMAKE_MAKE_PROGRAM")]
    same += ["-G", cache["CMAKE_GENERATOR"]]
    for arguments in (
        *(
            ["--install", build, "--prefix", "prefix", "--component", component]
            for component in ("command", "executor", "development")
        ),
        ["-S", "source", "-B", "build", f"-Dpipeloom_ROOT={folder}/prefix", *same],
        ["--build", "build"],
    ):
        result = run(cmake, *arguments, cwd=folder)
        assert result.returncode == 0, result.stdout
    return folder / "build/libstore_transport.so"


def test_it_trains_two_processes_by_name(build, plugin):
    result = run(
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *(build / "bin/train_gpt", "--schedule=zb-v:p=2,m=4", "--transport=store"),
        *("--steps=2", "--check"),
        env={**os.environ, "PIPELOOM_PLUGINS": str(plugin)},
        timeout=600,
    )
    assert result.returncode == 0, result.stdout


def test_without_it_the_name_is_refused(build):
    result = run(build / "bin/train_gpt", "--schedule=zb-v:p=2,m=4", "--transport=store", env={})
    assert result.returncode != 0
    assert 'there is no transport "store"' in result.stdout
    assert "gloo on cpu" in result.stdout
