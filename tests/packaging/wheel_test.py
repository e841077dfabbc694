"""A wheel for a chosen PyTorch and Python, on a machine that has nothing else.

The slow tests make it in this checkout, and install it with that PyTorch in a new environment.
"""

import os
import re
import shutil
import subprocess
import zipfile

import pytest

from docs import manual

PACKAGE = manual.sample("chosen-wheel")
TORCH, PYTHON = re.search(r"--torch (\S+) --python (\S+)", PACKAGE).groups()
CHOICE = f"torch{TORCH}-py{PYTHON}"


def run(*command, status=0, **options):
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    assert result.returncode == status, result.stdout
    return result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--torch", "--torch takes a version"),
        ("--torch build", 'not "build"'),
        ("--torch=2.11 build", 'not "2.11"'),
        ("--torch 2.11.0/.. build", 'not "2.11.0/.."'),
        ("--python 3.12.1 build", "--python takes a version such as 3.12"),
        ("--python 3.12 sanitize", "sanitize takes neither"),
    ],
)
def test_a_bad_choice_is_refused(root, arguments, message):
    assert message in run(root / "dev", *arguments.split(), status=2, env={"PATH": os.defpath})


def test_nccls_header_needs_no_cuda_toolkit(root, cache, tmp_path):
    folders = [cache.get(f"Nccl_{part}INCLUDE_DIR", "NOTFOUND") for part in ("", "CUDART_")]
    if any(folder.endswith("NOTFOUND") for folder in folders):
        pytest.skip("built without NCCL")
    # What the wheels hold: no crt/ and no nv/.
    for name in os.listdir(folders[1]):
        if name.endswith((".h", ".hpp")) and name != "nccl.h":
            (tmp_path / name).symlink_to(f"{folders[1]}/{name}")
    shutil.copy(f"{folders[0]}/nccl.h", tmp_path)
    stand_ins = root / "executor/src/transports/nccl/cuda_declarations"
    options = ["-std=c++20", "-fsyntax-only", "-xc++", f"-isystem{tmp_path}", "-MD", "-MF-"]
    source = "#include <nccl.h>\nauto type = ncclBfloat16;"
    read = run(cache["CMAKE_CXX_COMPILER"], *options, f"-isystem{stand_ins}", "-", input=source)
    assert f"{stand_ins}/nv/target" in read
    # A toolkit may have linked its headers into the system's folders.
    others = [path for path in read.split() if not path.startswith((str(tmp_path), str(root)))]
    assert [path for path in others if "cuda" in os.path.realpath(path)] == []


@pytest.fixture(scope="module")
def wheel(root):
    ours = ("CXX", "CMAKE_PREFIX_PATH", "PYTHONPATH", "PIPELOOM_ENV")
    env = {name: value for name, value in os.environ.items() if name not in ours}
    run("bash", "-ec", PACKAGE, cwd=root, env=env | {"PATH": f"{os.defpath}:{env['PATH']}"})
    (wheel,) = (root / "dist" / CHOICE).glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def venv(root, wheel, tmp_path_factory):
    venv = tmp_path_factory.mktemp("venv")
    run(root / ".envs" / CHOICE / "bin/python", "-m", "venv", venv)
    pip = [venv / "bin/python", "-I", "-m", "pip", "install", "--no-compile"]
    run(*pip, f"torch=={TORCH}")
    run(*pip, "--no-index", wheel)
    yield venv
    shutil.rmtree(venv)  # PyTorch alone takes gigabytes.


@manual.slow
def test_the_wheel_is_small(wheel):
    assert wheel.stat().st_size < 40e6


@manual.slow
def test_the_wheel_names_its_pytorch_and_what_it_bundles(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {name.rpartition("/")[2]: name for name in archive.namelist()}
        assert f"Requires-Dist: torch=={TORCH}" in archive.read(files["METADATA"]).decode()
        assert "======== pybind11" in archive.read(files["NOTICES.txt"]).decode()


@manual.slow
def test_its_libraries_lie_beside_it_or_are_the_systems_runtime(venv):
    (package,) = venv.glob("lib/*/site-packages/pipeloom")
    for file in [package / "bin/pipeloom", *package.glob("*.so"), *package.glob("lib/*.so*")]:
        (search,) = re.findall(r"R(?:UN)?PATH.*\[(.*)\]", run("readelf", "-d", file))
        assert all(folder.startswith("$ORIGIN") for folder in search.split(":")), file
    listing = run("ldd", *package.glob("lib/libpipeloom_executor.so*"), env={})
    libraries = dict(re.findall(r"(\S+) => (\S+)", listing))
    assert {"libnccl.so.2", "libcudart.so.13", "libtorch_cuda.so"} <= libraries.keys()
    for name, path in libraries.items():
        of_system = re.match(r"lib(c|m|dl|rt|pthread|util|z|stdc\+\+|gcc_s)\.so", name)
        assert re.match("(/usr)?/lib" if of_system else re.escape(str(venv)), path), name


@manual.slow
def test_it_trains_and_has_the_nccl_transport(venv):
    blocks = manual.blocks(manual.ROOT / "docs/python.md")
    (index,) = [i for i, block in enumerate(blocks) if block.tags.get("file") == "train.py"]
    (venv / "train.py").write_text(blocks[index].text)
    command, shown = blocks[index + 1].text.removeprefix("$ ").split("\n", 1)
    env = {"PATH": f"{venv}/bin", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    output = run("/bin/sh", "-c", f"{command} 2>errors || /bin/cat errors", cwd=venv, env=env)
    assert manual.shows(shown, output), output
    script = """import torch
from pipeloom.executor._native import extension
extension.Transport.nccl(torch.distributed.HashStore(), 0, 1, [0], torch.device("cuda:0"), 5.0)"""
    assert "NCCL finds no GPU" in run("python", "-c", script, status=1, cwd=venv, env=env)
