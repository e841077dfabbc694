"""Runs clang-tidy on many files, without parsing the same thing twice."""

import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
PUBLIC_FOLDERS = sorted(ROOT.glob("[!.]*/include"))
# Like ccache, this is shared between checkouts: one empty file for each verdict of "clean".
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "pipeloom-lint"
INCLUDE = re.compile(r'^#include ["<](.+)[">]', re.MULTILINE)
# GCC's precompiled headers and parameters mean nothing to clang.
GCC_ONLY = re.compile(
    r" (-Winvalid-pch|-fpch-preprocess|--param=\S+|-munroll\S+"
    r"|-include \S*cmake_pch\S*|-Werror)(?= )"
)
# Files that use the same of these libraries share a precompiled header.
HEAVY = (("ATen/", "c10/", "torch/"), ("gtest/", "gmock/"), ("CLI/",), ("pybind11/",))
FEWEST_TO_SHARE = 4


def compile_flags() -> dict[Path, list[str]]:
    """Returns the flags with which the build compiles each source file."""
    flags: dict[Path, list[str]] = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        words = shlex.split(GCC_ONLY.sub("", entry["command"]))
        unit = Path(entry["file"])
        joined = INCLUDE.findall(unit.read_text()) if unit.parent.name == "Unity" else [unit]
        flags |= {Path(source): words[1 : words.index("-o")] for source in joined}
    return flags


def flags_for(source: Path, flags: dict[Path, list[str]]) -> list[str]:
    """A file that this build leaves out borrows every include path and definition there is."""
    if source in flags:
        return flags[source]
    borrowed: dict[str, None] = {}
    for words in flags.values():
        joined = re.sub("-isystem\0", "-isystem", "\0".join(words)).split("\0")
        borrowed.update((word, None) for word in joined if word.startswith(("-I", "-is", "-D")))
    return ["-std=c++20", *borrowed]


@functools.cache
def tidy_version() -> bytes:
    return subprocess.check_output(["clang-tidy", "--version"])


class Unit:
    """A source file, with the project's headers and the libraries' that it includes."""

    def __init__(self, source: Path, flags: list[str]) -> None:
        self.source = source
        # Flags for code generation would only keep a precompiled header from fitting.
        self.flags = [flag for flag in flags if not flag.startswith(("-O", "-f"))]
        self.library_headers: set[str] = set()
        digest = hashlib.sha256(" ".join(flags).replace(str(ROOT), "").encode() + tidy_version())
        files = [ROOT / ".clang-tidy", source]
        for path in files:
            text = path.read_bytes()
            digest.update(text)
            for name in INCLUDE.findall(text.decode()):
                folders = (*PUBLIC_FOLDERS, ROOT, path.parent, BUILD / "generated")
                own = [folder / name for folder in folders if (folder / name).is_file()]
                files.extend(header for header in own if header not in files)
                if not own:
                    self.library_headers.add(name)
        self.stamp = PASSED / digest.hexdigest()

    def libraries(self) -> tuple[bool, ...]:
        return tuple(
            any(name.startswith(heavy) for name in self.library_headers) for heavy in HEAVY
        )

    def check(self) -> bool:
        command = ["clang-tidy", "--quiet", str(self.source), "--", *self.flags]
        result = subprocess.run(command, cwd=BUILD, capture_output=True, text=True, check=False)
        if result.returncode == 0:
            self.stamp.touch()
        else:
            print(result.stdout or result.stderr, flush=True)
        return result.returncode == 0


def share_a_header(units: list[Unit], header: Path) -> None:
    """Precompiles what a quarter of `units` include. Parsing is most of clang-tidy's time."""
    compiler = Path(shutil.which("clang-tidy") or "").with_name("clang++")
    if len(units) < FEWEST_TO_SHARE or not compiler.exists():
        return
    uses = Counter(name for unit in units for name in unit.library_headers)
    common = sorted(name for name, count in uses.items() if count > 1 and 4 * count >= len(units))
    header.write_text("".join(f"#include <{name}>\n" for name in common))
    output = header.with_suffix(".pch")
    flags = [flag for flag in units[0].flags if not flag.startswith("-D") or flag == "-DNDEBUG"]
    command = [str(compiler), *flags, "-fpch-instantiate-templates", "-c", "-xc++-header"]
    # Without it the files are only slower to check.
    if subprocess.run([*command, header, "-o", output], cwd=BUILD, check=False).returncode == 0:
        for unit in units:
            unit.flags += ["-DNDEBUG", "-include-pch", str(output)]


def tidy_all(sources: list[Path]) -> bool:
    PASSED.mkdir(parents=True, exist_ok=True)
    flags = compile_flags()
    units = [Unit(source, flags_for(source, flags)) for source in sources]
    units = [unit for unit in units if not unit.stamp.exists()]
    groups: dict[tuple[bool, ...], list[Unit]] = {}
    for unit in units:
        groups.setdefault(unit.libraries(), []).append(unit)
    jobs = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", "1"))
    with TemporaryDirectory() as folder, ThreadPoolExecutor(jobs) as pool:
        headers = [Path(folder) / f"{number}.h" for number in range(len(groups))]
        list(pool.map(share_a_header, groups.values(), headers))
        return all(list(pool.map(Unit.check, units)))
