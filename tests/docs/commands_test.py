"""The commands that are not followed with their page: those in the text, and the slow ones.

Each is held against what its program accepts. PIPELOOM_SLOW_TESTS=1 also runs those of ./dev.
"""

import argparse
import itertools
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from docs.manual import ROOT

from docs import manual

PROGRAMS = (
    r"\./dev|(build/bin/)?(pipeloom|train_gpt)|torchrun|python3?|pip|uv|c(make|test|pack)|ninja"
    r"|git|sudo|apt-get|tar|source|bash|(tools|tests)/\S+"
)
INLINE = {
    span
    for page in manual.PAGES
    for span in manual.code_spans(page)
    if re.match(rf"(\w+=\S+ )*({PROGRAMS}) ", span)
}


def lines_of(wanted):
    scripts = [block.text for block in manual.blocks() if block.language == "sh" and wanted(block)]
    return {line for script in scripts for line in manual.shell_lines(script)}


SLOW = lines_of(lambda block: "slow" in block.tags)
NOT_FOLLOWED = lines_of(lambda block: not block.runs_with_its_page)


def is_placeholder(word):
    return re.fullmatch(r"[A-Z][A-Z._]+", word) is not None


class Parsed(Exception):
    pass


class Checker:
    """Has a method for each program, which fails if that would refuse the arguments."""

    def __init__(self, build, shell, monkeypatch):
        self.build, self.shell, self.monkeypatch = build, shell, monkeypatch

    def check(self, program, *arguments):
        name = program.rpartition("/")[2].replace("-", "_")
        if program.startswith(("tools/", "tests/")):
            assert os.access(ROOT / program, os.X_OK)
        else:
            assert hasattr(self, name), f"no check knows the program {program}"
            getattr(self, name)(*arguments)

    def has_flags(self, command, arguments):
        listed = re.findall(r"(?<![\w-])--?[a-z][\w-]*", self.shell(f"{command} --help").stdout)
        assert {a.partition("=")[0] for a in arguments if re.match(r"--?\w", a)} <= set(listed)

    def parses(self, script, *arguments):
        """Runs a Python script until it has read its arguments."""
        parse = argparse.ArgumentParser.parse_args

        def parse_and_stop(*given, **named):
            raise Parsed(parse(*given, **named))

        path = ROOT / script
        assert path.is_file()
        self.monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        self.monkeypatch.setattr(sys, "argv", [script, *(a for a in arguments if a != "--help")])
        for folder in self.build / "python", path.parent:
            self.monkeypatch.syspath_prepend(folder)
        with pytest.raises(Parsed):
            runpy.run_path(str(path), run_name="__main__")

    def pipeloom(self, subcommand, *arguments):
        if is_placeholder(subcommand) or subcommand.startswith("-"):
            self.has_flags("pipeloom", [subcommand, *arguments])
        else:
            assert f"\n  {subcommand} " in self.shell("pipeloom --help").stdout
            self.has_flags(f"pipeloom {subcommand}", arguments)

    def train_gpt(self, *arguments):
        if not (self.build / "bin/train_gpt").exists():
            pytest.skip("built without the examples")
        self.has_flags("train_gpt", arguments)

    def dev(self, command, *arguments):
        while command.startswith("--") and arguments:
            assert f"[{command} VERSION]" in self.shell(f"'{ROOT}/dev' --help").stdout
            _, command, *arguments = arguments
        assert f"\n  {command} " in self.shell(f"'{ROOT}/dev' --help").stdout
        if command == "exec":
            self.check(*arguments)
        elif command == "bench":
            self.bench(*arguments)
        elif command == "test":
            self.ctest(*arguments)
        elif command == "build":
            targets = (self.build / "CMakeFiles/TargetDirectories.txt").read_text()
            assert all(is_placeholder(name) or f"/{name}.dir" in targets for name in arguments)
        elif command == "sanitize":
            assert arguments[:1] in ((), ("address",), ("thread",), ("core",))
        elif command == "compile-against":
            self.parses("tools/compile_against.py", *arguments)
        elif command == "gpu-check":
            self.shell(f"'{ROOT}/tools/gpu-check' {' '.join(arguments)} --help")
        else:
            assert all(map(is_placeholder, arguments)), f"no check knows {command}'s arguments"

    def bench(self, *arguments):
        if not arguments or arguments[0].startswith("-"):
            self.parses("benchmarks/run.py", *arguments)
        elif not is_placeholder(arguments[0]):
            self.parses(f"benchmarks/bench_{arguments[0]}.py", *arguments[1:])

    def ctest(self, *arguments):
        if "-R" in arguments and not is_placeholder(name := arguments[arguments.index("-R") + 1]):
            folder, _, stem = name.partition(".")
            assert list(ROOT.glob(f"tests/{folder}/{stem}*_test.*"))

    def bash(self):
        assert shutil.which("bash")

    def python(self, *arguments):
        if not arguments:
            assert Path(sys.executable).with_name("python").exists()
        elif arguments[:2] == ("-m", "pytest"):
            paths = itertools.takewhile(lambda word: word != "-k", arguments[2:])
            assert all((ROOT / path).exists() for path in paths)
        elif arguments[0] == "-m":
            self.module(*arguments[1:])
        else:
            self.parses(*arguments)

    def module(self, name, *arguments):
        self.parses(f"python/{name.replace('.', '/')}/__main__.py", *arguments)

    def torchrun(self, *arguments):
        for module in "torch", "transformers":
            pytest.importorskip(module)
        from torch.distributed.run import parse_args

        launch = parse_args(arguments)
        check = self.module if launch.module else self.parses
        check(launch.training_script, *launch.training_script_args)

    def pip(self, command, *arguments):
        self.has_flags(f"'{sys.executable}' -m pip {command}", arguments)
        pinned = (ROOT / "tools/requirements.txt").read_text().splitlines()
        assert all(each in pinned for each in arguments if "==" in each)

    def cmake(self, *arguments):
        declared = (ROOT / "CMakeLists.txt").read_text()
        for option in re.findall(r" -D(\w+)", " ".join(arguments)):
            assert re.search(rf"^(option|set)\({option} ", declared, re.MULTILINE), option

    def sudo(self, *arguments):
        assert arguments[:2] == ("apt-get", "install")
        assert set(arguments[2:]) in (self.for_the_action(), self.for_a_package())

    def for_the_action(self):
        text = (ROOT / "action.yml").read_text().replace("\\\n", "")
        return {w for w in re.search("apt-get install (.*)", text)[1].split() if w[0] != "-"}

    def for_a_package(self):
        """What ./dev asks for, which installs CMake itself but also builds the tests."""
        text = (ROOT / "tools/check-system").read_text().replace("\\\n", "")
        lacked = [manual.split_command(rest)[1][1] for rest in re.findall(r"[^#] lacks (.*)", text)]
        needed = {"cmake", "ninja-build", *" ".join(lacked).split()}
        return needed - {"libgtest-dev", "libgmock-dev", "python3"}


@pytest.fixture
def checker(build, shell, monkeypatch):
    return Checker(build, shell, monkeypatch)


@pytest.fixture(scope="module")
def variables_read():
    sources = [ROOT / "dev", ROOT / "pyproject.toml", *ROOT.glob("tools/*")]
    sources += [path for path in manual.source_files() if path.suffix in (".cc", ".py")]
    text = "".join(path.read_text("utf-8") for path in sources if path.is_file())
    return set(re.findall(r'(?:"|\$\{?)([A-Z_]+)\b', text))


# These run in full elsewhere, by default.
RUN_BY_NAME = manual.shell_lines("".join(map(manual.sample, ["completion", "archive", "redirect"])))


@pytest.mark.parametrize("command", sorted((INLINE | NOT_FOLLOWED) - set(RUN_BY_NAME)))
def test_its_program_accepts(command, checker, variables_read):
    variables, words = manual.split_command(command)
    assert set(variables) <= variables_read
    checker.check(*words)


@pytest.mark.parametrize("command", ["pipeloom nonesuch", "pipeloom print --nonesuch"])
def test_a_wrong_subcommand_or_flag_is_found(command, checker):
    with pytest.raises(AssertionError):
        checker.check(*command.split())


def test_a_wrong_option_of_a_benchmark_is_found(checker):
    with pytest.raises(SystemExit):
        checker.check("./dev", "bench", "step", "--nonesuch")


def is_ours(command, program):
    return manual.split_command(command)[1][0].rpartition("/")[2] == program


def test_other_programs_are_only_named_in_the_text():
    """A whole command of theirs belongs in a block, where a test runs it."""
    for command in (INLINE | SLOW) - lines_of(lambda block: "slow" not in block.tags):
        if not any(is_ours(command, program) for program in ("dev", "pipeloom", "train_gpt")):
            assert len(command.split()) == 2 and command not in SLOW, command


def is_whole(command):
    return is_ours(command, "pipeloom") and re.search(r":p=| (FILE|SCHEDULE|list)", command)


@pytest.mark.parametrize("command", sorted(filter(is_whole, INLINE)))
def test_the_command_in_the_text_runs(command, shell):
    command = re.sub(r"NAME(?=:)", "1f1b", command.replace("FILE.", "out."))
    shell(f"cp examples/schedules/1f1b.csv s.csv\n{re.sub('FILE|SCHEDULE', 's.csv', command)}")


def can_run_here(command):
    variables, words = manual.split_command(command)
    is_this_test = "PIPELOOM_SLOW_TESTS" in variables
    needs_gpu = "cuda" in words or words[1:] == ["gpu-check"]
    return words[0] == "./dev" and not (
        is_this_test or needs_gpu or any(map(is_placeholder, words))
    )


@manual.slow
@pytest.mark.parametrize("command", sorted(filter(can_run_here, INLINE | SLOW)))
def test_it_runs_in_the_checkout(command):
    result = subprocess.run(
        ["bash", "-c", command],
        cwd=ROOT,
        env=os.environ | {"PIPELOOM_SLOW_TESTS": "0"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(result.stdout)
    # A benchmark may exit with 1 for a missed target, which a test must not judge.
    missed = " bench" in command and result.returncode == 1 and "MISSED" in result.stdout
    assert result.returncode == 0 or (missed and "Traceback" not in result.stdout)
