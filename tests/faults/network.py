"""Private network namespaces, one for each rank, with a veth pair between every two."""

import itertools
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

IP = shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin") or "ip"


def address(rank: int) -> str:
    return f"10.77.0.{rank + 1}"


def interface(peer: int) -> str:
    """Returns the name that the link to `peer` has in every other namespace."""
    return f"to{peer}"


def _enter(pid: int) -> list[str]:
    return ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]


def _hold(stack: ExitStack, unshare: list[str]) -> int:
    """Starts a process that keeps a new namespace alive until its input closes."""
    holder = stack.enter_context(
        subprocess.Popen(
            [*unshare, "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    )
    assert holder.stdout
    if (line := holder.stdout.readline()) != b"\n":
        raise OSError(line.decode().strip())
    return holder.pid


def _configure(pid: int, commands: list[str]) -> None:
    result = subprocess.run(
        [*_enter(pid), IP, "-batch", "-"], input="\n".join(commands), text=True, capture_output=True
    )
    if result.returncode:
        raise OSError(result.stderr.strip())


@contextmanager
def mesh(size: int) -> Iterator[list[list[str]]]:
    """Yields, for each rank, the words that run a command in its namespace."""
    with ExitStack() as stack:
        pids = [_hold(stack, ["unshare", "--user", "--map-root-user", "--net"])]
        pids += [_hold(stack, [*_enter(pids[0]), "unshare", "--net"]) for _ in range(size - 1)]
        _configure(
            pids[0],
            [
                f"link add {interface(b)} netns {pids[a]} type veth "
                f"peer name {interface(a)} netns {pids[b]}"
                for a, b in itertools.combinations(range(size), 2)
            ],
        )
        for rank, pid in enumerate(pids):
            commands = ["link set lo up"]
            for peer in set(range(size)) - {rank}:
                commands += [
                    f"address add {address(rank)}/32 dev {interface(peer)}",
                    f"link set {interface(peer)} up",
                    f"route add {address(peer)}/32 dev {interface(peer)}",
                ]
            _configure(pid, commands)
        yield [_enter(pid) for pid in pids]


def why_unavailable() -> str | None:
    try:
        with mesh(2):
            return None
    except OSError as error:
        return f"network namespaces cannot be made here: {error}"
