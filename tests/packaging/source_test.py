"""Follows the manual's instructions for installing, as a user would. All of this is slow.

Each test has a clone of the last commit, and the system's compiler and Python: $CXX and $PYTHON,
unless they belong to the environment of ./dev. The first two install system packages.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from docs import manual

pytestmark = manual.slow

CONSUMER = Path(__file__).parent / "consumer"
PIP_INSTALL = manual.sample("pip-install")
INSTALL_TORCH, INSTALL_CHECKOUT, TRY_THE_COMMAND = manual.shell_lines(PIP_INSTALL)


class User:
    """Has a folder outside the checkout, with the clone in it."""

    def __init__(self, root, build, home):
        self.home, self.clone = home, home / "pipeloom-clone"
        ours = [(root / folder).resolve() for folder in (build, ".conda", ".venv", ".envs")]

        def is_ours(path):
            return path.startswith("/") and any(map(Path(path).resolve().is_relative_to, ours))

        self.env = dict(os.environ)
        for name in "PATH", "PYTHONPATH", "CMAKE_PREFIX_PATH", "CXX", "PYTHON":
            if kept := [p for p in self.env.pop(name, "").split(":") if p and not is_ours(p)]:
                self.env[name] = ":".join(kept)
        self.env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        self.run(f"git clone --quiet '{root}' '{self.clone}'", home)

    def run(self, script, folder=None, status=0):
        # Root needs no sudo, and may have none.
        prelude = 'sudo() { "$@"; }\n' * (os.geteuid() == 0)
        result = subprocess.run(
            ["bash", "-e", "-c", prelude + script],
            cwd=folder or self.clone,
            env=self.env,
            input="y\n",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(f"$ {script}\n{result.stdout}", file=sys.stderr)
        assert result.returncode == status, script
        return result.stdout

    def enter_new_venv(self):
        """Leaves nothing of the one before, and takes another path."""
        old = self.env.pop("VIRTUAL_ENV", None)
        venv = self.home / "venv"
        if old == str(venv):
            shutil.rmtree(venv)
            venv = self.home / "second-venv"
        self.run(f"\"${{PYTHON:-python3}}\" -m venv '{venv}'")
        self.env |= {"VIRTUAL_ENV": str(venv), "PATH": f"{venv}/bin:{self.env['PATH']}"}

    def check_the_python_package(self):
        """With the clone gone: the command, and python.md's trainer on two processes."""
        shutil.rmtree(self.clone)
        assert ": valid" in self.run(TRY_THE_COMMAND, self.home)
        blocks = manual.blocks(manual.ROOT / "docs/python.md")
        (index,) = [i for i, block in enumerate(blocks) if block.tags.get("file") == "train.py"]
        (self.home / "train.py").write_text(blocks[index].text)
        command, shown = blocks[index + 1].text.removeprefix("$ ").split("\n", 1)
        assert manual.shows(shown, self.run(f"{command} 2>errors || cat errors", self.home))

    def check_the_cpp_package(self, prefix):
        (self.home / "recipe.cmake").write_text(manual.sample("find-package"))
        options = f"-DEXAMPLE='{manual.ROOT}/examples/embed.cc' -DRECIPE='{self.home}/recipe.cmake'"
        self.run(f"cmake -S '{CONSUMER}' -B app -DCMAKE_PREFIX_PATH={prefix} {options}", self.home)
        self.run("cmake --build app", self.home)
        assert self.run("app/check", self.home) == "OK\n"
        losses = re.findall(r"^loss (\S+)$", self.run("app/trainer", self.home), re.MULTILINE)
        assert float(losses[-1]) < float(losses[0]) / 2


@pytest.fixture
def user(root, build, tmp_path):
    yield User(root, build, tmp_path)
    shutil.rmtree(tmp_path)  # PyTorch alone takes gigabytes.


def test_system_packages(user):
    user.run(manual.sample("system-packages"))
    user.run("g++ --version; cmake --version; ninja --version; protoc --version")


def test_command_alone(user):
    assert "1f1b.csv: valid" in user.run(manual.sample("command-alone"))


def test_pip_install_and_reinstall(user):
    user.enter_new_venv()
    user.run(PIP_INSTALL)
    assert "Successfully installed pipeloom" in user.run(manual.sample("pip-reinstall"))
    user.check_the_python_package()


def test_pip_from_git(user):
    user.enter_new_venv()
    from_git = INSTALL_CHECKOUT.removesuffix(".") + f"'git+file://{user.clone}'"
    user.run(f"{INSTALL_TORCH}\n{from_git}", user.home)
    user.check_the_python_package()


def test_wheel_in_a_new_venv(user):
    user.enter_new_venv()
    user.run(f"{INSTALL_TORCH}\n{manual.sample('pip-wheel')}\nmv dist/*.whl ..")
    user.enter_new_venv()
    user.run(f"{INSTALL_TORCH}\npip install pipeloom-*.whl", user.home)
    user.check_the_python_package()
    user.check_the_cpp_package('"$(python -c "import pipeloom; print(pipeloom.__path__[0])")"')


def test_cmake_install(user):
    user.enter_new_venv()
    user.run(INSTALL_TORCH)
    user.run(f"HOME='{user.home}'\n{manual.sample('cmake-install')}")
    shutil.rmtree(user.clone)
    user.check_the_cpp_package('"$PWD/.local"')


def test_pre_commit(user, build):
    user.enter_new_venv()
    user.run("pip install pre-commit")
    config = re.sub(r"\S+OWNER/pipeloom", str(user.clone), manual.sample("pre-commit"))
    config = config.replace("REVISION", user.run("git rev-parse HEAD").strip())
    (user.clone / ".pre-commit-config.yaml").write_text(config)
    user.env |= {"PIPELOOM": f"{build}/bin/pipeloom", "PRE_COMMIT_HOME": f"{user.home}/hooks"}
    assert "Passed" in user.run("pre-commit run --files examples/schedules/1f1b.csv")
    assert "[deadlock]" in user.run("pre-commit run --all-files", status=1)
