"""Which ranks there are, on which devices, and the environment that each one gets."""

import dataclasses
import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist


class UnusableError(Exception):
    """The self-test cannot start as it was asked to."""


def why_no_gpu() -> str | None:
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} was built without CUDA"
    if torch.cuda.is_available():
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    hidden = "" if visible is None else f' (CUDA_VISIBLE_DEVICES is "{visible}")'
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"{str(error).strip()}{hidden}"
    return f"CUDA finds no device{hidden}"


@dataclasses.dataclass
class Job:
    device: str
    ranks: int
    gpus: int
    # Why the device is the CPU, if that was not asked for.
    remark: str = ""
    torchrun: bool = False
    # This process looks after the rank `first` under torchrun, and else after all.
    first: int = 0
    # Where the store is.
    host: str = "127.0.0.1"
    port: int = 0
    prefix: str = "pipeloom.selftest"

    @property
    def num_processes(self) -> int:
        """Simulated ranks are threads of one process."""
        return 1 if self.device == "sim" else self.ranks

    @property
    def own_processes(self) -> list[int]:
        return [self.first] if self.torchrun else list(range(self.num_processes))

    def local_rank(self, rank: int) -> int:
        return int(os.environ["LOCAL_RANK"]) if self.torchrun else rank

    def open_store(self, seconds: float) -> dist.Store:
        timeout = timedelta(seconds=seconds)
        store: dist.Store
        if self.torchrun:
            self.host, self.port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            self.prefix += "/" + os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            try:
                store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
            except dist.DistError as error:
                raise UnusableError(f"rank {self.first} cannot join torchrun's: {error}") from error
        else:
            # Left to itself, the store would listen on every interface.
            listener = socket.create_server((self.host, 0))
            self.port = listener.getsockname()[1]
            store = dist.TCPStore(
                self.host, self.port, None, True, timeout, master_listen_fd=listener.detach()
            )
        return dist.PrefixStore(self.prefix, store)

    def environment(self, rank: int, ordered: bool) -> dict[str, str]:
        """NCCL reads each variable once, so a process starts with all that it will need."""
        local = int(os.environ["LOCAL_WORLD_SIZE"]) if self.torchrun else self.ranks
        defaults = {"OMP_NUM_THREADS": "1", "NCCL_DEBUG": "WARN"}
        if local == self.ranks:
            defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        fixed = {"NCCL_LAUNCH_ORDER_IMPLICIT": str(int(ordered)), "NVIDIA_TF32_OVERRIDE": "0"}
        if self.device == "cuda" and local > self.gpus:
            # NCCL refuses two ranks on one GPU only if it takes them for one host's. Hosts that
            # share an NVLink fabric would be joined through it, and found out.
            fixed |= {"NCCL_HOSTID": f"pipeloom-selftest-{rank}", "NCCL_MNNVL_ENABLE": "0"}
            if local == self.ranks:
                fixed |= {
                    "NCCL_NET": "Socket",
                    "NCCL_NET_PLUGIN": "none",
                    "NCCL_IB_DISABLE": "1",
                    "NCCL_NVLS_ENABLE": "0",
                    "NCCL_SOCKET_IFNAME": "lo",
                    "NCCL_SOCKET_FAMILY": "AF_INET",
                }
        return defaults | dict(os.environ) | fixed


def make(device: str | None, ranks: int | None) -> Job:
    torchrun = dist.is_torchelastic_launched()
    first = int(os.environ["RANK"]) if torchrun else 0
    remark, gpus = "", 0
    if device in (None, "cuda"):
        if (why := why_no_gpu()) is None:
            device, gpus = "cuda", torch.cuda.device_count()
        elif device is None:
            remark = f"There is no GPU: {why}."
        else:
            raise UnusableError(f"rank {first} on {socket.gethostname()} has no GPU: {why}")
    if torchrun:
        size = int(os.environ["WORLD_SIZE"])
        if device == "sim":
            raise UnusableError("simulated ranks are threads; run --device sim without torchrun")
        if ranks not in (None, size):
            raise UnusableError(f"--ranks is {ranks}, and torchrun has started {size}")
        ranks = size
    elif ranks is None:
        ranks = gpus if gpus in (2, 3) else 4
    if ranks < 2:
        raise UnusableError(f"a pipeline's messages need 2 or more ranks, not {ranks}")
    return Job(device or "cpu", ranks, gpus, remark, torchrun, first)
