"""Installs the existing build, and uses it from outside as a user would."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs import manual

CONSUMER = Path(__file__).parent / "consumer"


def run(*command, succeeds=True, **options):
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert (result.returncode == 0) == succeeds, result.stdout
    return result.stdout


def loaded_libraries(program):
    return {n: Path(p) for n, p in re.findall(r"(\S+) => (\S+)", run("ldd", program, env={}))}


@pytest.fixture(scope="module")
def prefix(build, cache, tmp_path_factory):
    """Moved after it is installed, to a name with a space."""
    folder = tmp_path_factory.mktemp("installed")
    run(cache["CMAKE_COMMAND"], "--install", build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved here")


@pytest.fixture
def needs_executor(prefix):
    if not (prefix / "include/pipeloom/executor").is_dir():
        pytest.skip("built without the executor")


@pytest.fixture
def configure(cache, tmp_path):
    def configure(*options, succeeds=True):
        same = [f"-D{name}={cache[name]}" for name in ("CMAKE_CXX_COMPILER", "CMAKE_MAKE_PROGRAM")]
        command = [cache["CMAKE_COMMAND"], "-S", CONSUMER, "-B", tmp_path / "build", *same]
        output = run(*command, "-G", cache["CMAKE_GENERATOR"], *options, succeeds=succeeds)
        return " ".join(output.split())

    return configure


def test_the_command_runs_on_the_installed_libraries(prefix, cache):
    program = prefix / "bin/pipeloom"
    assert run(program, "--version", env={}) == f"pipeloom {cache['CMAKE_PROJECT_VERSION']}\n"
    listing = run("ldd", program, env={})
    ours = [line for line in listing.splitlines() if "libpipeloom" in line]
    assert ours and all(str(prefix) in line for line in ours), listing
    assert "torch" not in listing.replace(str(prefix), "")


def test_installed_headers_include_only_installed_headers(prefix, root):
    include = prefix / "include"
    headers = list(include.rglob("*.h"))
    assert include / "pipeloom/ir/schedule.h" in headers
    for header in headers:
        for name in re.findall(r'#include ["<](.*)[">]', header.read_text()):
            assert not re.search("protobuf|nlohmann|rapidjson", name), header
            assert not (root / name).exists(), f"{header} includes the private {name}"
            assert not name.startswith("pipeloom/") or (include / name).exists(), (header, name)


def test_a_project_builds_and_runs_the_example(
    prefix, root, cache, configure, tmp_path, needs_executor
):
    example = root / "examples/embed.cc"
    recipe = tmp_path / "recipe.cmake"
    recipe.write_text(manual.sample("find-package"))
    configure(f"-DCMAKE_PREFIX_PATH={prefix}", f"-DEXAMPLE={example}", f"-DRECIPE={recipe}")
    run(cache["CMAKE_COMMAND"], "--build", tmp_path / "build")
    assert run(tmp_path / "build/check", env={}) == "OK\n"
    output = run(tmp_path / "build/trainer", env={"OMP_NUM_THREADS": "1"})
    losses = [float(loss) for loss in re.findall(r"^loss (\S+)$", output, re.M)]
    assert losses[-1] < losses[0] / 2

    configure(f"-DEXAMPLE={root / 'examples/whole_model.cc'}")
    run(cache["CMAKE_COMMAND"], "--build", tmp_path / "build")
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    output = run(*launcher, "--no-python", tmp_path / "build/trainer", cwd=tmp_path)
    assert "step 299 loss" in output and (tmp_path / "saved/step-00000300").is_dir()


def test_another_libtorch_is_refused_only_where_it_is_needed(
    prefix, configure, tmp_path, needs_executor
):
    other = tmp_path / "libtorch"
    files = {
        "include/ATen/ATen.h": "",
        "include/torch/headeronly/version.h": "#define TORCH_VERSION_MAJOR 2\n"
        "#define TORCH_VERSION_MINOR 1\n#define TORCH_VERSION_PATCH 0\n",
        **{f"lib/lib{name}.so": "" for name in ("c10", "torch", "torch_cpu")},
    }
    for name, text in files.items():
        (other / name).parent.mkdir(parents=True, exist_ok=True)
        (other / name).write_text(text)
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DLibtorch_ROOT={other}"]
    configure(*options, "-DCOMPONENTS=ir")
    assert f"{other} holds 2.1.0" in configure(*options, "-DCOMPONENTS=executor", succeeds=False)
    assert 'Unknown component "gpu"' in configure(*options, "-DCOMPONENTS=gpu", succeeds=False)
    configure(options[0], "-DLibtorch_ROOT=", "-DCOMPONENTS=executor")


def test_add_subdirectory_brings_the_targets_and_nothing_else(root, cache, configure, tmp_path):
    configure(f"-DCHECKOUT={root}", "-DPIPELOOM_EXECUTOR=OFF")
    assert not (tmp_path / "build/pipeloom/tests").exists()
    assert "CMAKE_BUILD_TYPE:STRING=\n" in (tmp_path / "build/CMakeCache.txt").read_text()
    run(cache["CMAKE_COMMAND"], "--install", tmp_path / "build", "--prefix", tmp_path / "prefix")
    assert not (tmp_path / "prefix").exists()


def test_the_archive_needs_only_the_system_runtime(build, cache, tmp_path):
    config = build / "CPackConfig.cmake"
    run(cache["CMAKE_CPACK_COMMAND"], "--config", config, "-B", tmp_path / "dist")
    unpack = manual.sample("archive").replace("x86_64", platform.machine())
    output = run("bash", "-ec", unpack, cwd=tmp_path, env={"PATH": os.defpath})
    assert output == f"pipeloom {cache['CMAKE_PROJECT_VERSION']}\n"
    (program,) = tmp_path.glob("pipeloom-*/bin/pipeloom")
    libraries = loaded_libraries(program)
    assert any("protobuf" in name for name in libraries)
    for name, path in libraries.items():
        if re.match(r"lib(c|m|dl|rt|pthread|z)\.so", name):
            continue
        from_system = re.match(r"lib(stdc\+\+|gcc_s)", name) and re.match("(/usr)?/lib", str(path))
        assert from_system or tmp_path in path.parents, (name, path)
    assert "0F0" in run(program, "print", "1f1b:p=2,m=2", "--format", "csv", env={})
    (notices,) = program.parent.parent.rglob("NOTICES.txt")
    parts = dict(part.split("\n", 1) for part in notices.read_text().split("\n======== ")[1:])
    for project in "Abseil", "Protocol Buffers", "CLI11", "JSON for Modern C++", "RapidJSON":
        assert any(title.startswith(project) and len(parts[title]) > 500 for title in parts), (
            project
        )


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("pri", ["print"]),
        ("print --form", ["--format"]),
        ("print --format c", ["csv"]),
        ("validate --queues = p", ["pair"]),
        ("validate --runtime =", ["pipeloom", "pytorch"]),
        ("print --comms zb-h", ["zb-h1:p=", "zb-h2:p=", "zb-h9 mine.csv"]),
        ("print --costs zb-h", ["zb-h9 mine.csv"]),
        ("lower --rank z", []),
        ("completion --s", []),
    ],
)
def test_bash_completion(prefix, tmp_path, words, expected):
    (tmp_path / "zb-h9 mine.csv").touch()
    script = f"""source "$1"; COMP_WORDS=(pipeloom {words}); COMP_CWORD={len(words.split())}
        _pipeloom pipeloom; for word in "${{COMPREPLY[@]}}"; do echo "$word"; done"""
    completion = prefix / "share/bash-completion/completions/pipeloom"
    env = {"PATH": f"{prefix}/bin:{os.defpath}"}
    output = run("bash", "-c", script, "-", completion, cwd=tmp_path, env=env)
    assert output.splitlines() == expected


def test_all_that_is_missing_is_named_at_once(root):
    env = {"PATH": os.defpath, "CXX": "no-such-compiler"}
    output = run(root / "tools/check-system", "no-such-python", env=env, succeeds=False)
    assert "no-such-compiler" in output and "no-such-python" in output
    assert re.search(r"(apt-get install g\+\+|dnf install gcc-c\+\+) .*python3-dev", output)
