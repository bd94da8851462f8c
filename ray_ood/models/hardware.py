"""What this process computes on. The hardware is detected, never assumed."""

import contextlib
import ctypes
import itertools
import os
import platform
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from ray_ood.config.sections import FrozenPrecision, Precision

# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_MAX.
_KEEP_FREED = {-1: 2**31 - 1, -2: 64 << 20, -4: 0}
# Of the outputs' length. Rounding in float16 stays far within it, and an overflow does not.
_FLOAT16_ERROR = 0.02

# What a `Precision` turns into. Only `fastest_precision` chooses float16.
Arithmetic = Precision | Literal["float16"]


def local_cpus() -> int:
    """The cores that this process may use: a container or a scheduler may grant only some."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def has_apple_gpu() -> bool:
    return bool(torch.backends.mps.is_available())


def _has_kernels(gpu: int) -> bool:
    """Whether torch was built for this GPU. Asking it to compute would take memory on it."""
    built = [re.match(r"(sm|compute)_(\d+)(\d)", name) for name in torch.cuda.get_arch_list()]
    own = torch.cuda.get_device_capability(gpu)
    # Machine code (sm) serves later GPUs of its own generation, and PTX (compute) all later ones.
    return not any(built) or any(
        (int(code[2]), int(code[3])) <= own and (code[1] == "compute" or int(code[2]) == own[0])
        for code in built
        if code
    )


def usable_gpus() -> int:
    """How many GPUs torch can compute on, from the first. Apple's GPU counts as one.

    `torch.cuda.device_count` and Ray also count a GPU whose driver or design is too old for torch.
    """
    with warnings.catch_warnings(action="ignore"):  # `unusable_gpus` says it in fewer words.
        if not torch.cuda.is_available():
            return int(has_apple_gpu())
        return len(list(itertools.takewhile(_has_kernels, range(torch.cuda.device_count()))))


def unusable_gpus() -> str | None:
    """A message that says why some of this machine's GPUs are left unused, if any are."""
    with warnings.catch_warnings(action="ignore"):
        if (usable := usable_gpus()) >= torch.cuda.device_count():
            return None
        if not torch.cuda.is_available():
            return (
                f"The GPU is not used: torch {torch.__version__} needs a driver for CUDA "
                f"{torch.version.cuda}. Update the driver, or install a torch for an earlier CUDA."
            )
        return (
            f"The GPU {torch.cuda.get_device_name(usable)} is not used: torch {torch.__version__} "
            "was not built for it. Install a build of torch that supports it."
        )


def pick_device(gpus: float) -> torch.device:
    """Ray shows a task only the GPUs that it was given, so the first one is its own."""
    if gpus <= 0:
        return torch.device("cpu")
    return torch.device("mps" if has_apple_gpu() else "cuda")


def device_for(device: torch.device, precision: FrozenPrecision) -> torch.device:
    """Apple's GPU has no float64, so such work stays on the CPU."""
    return torch.device("cpu") if (device.type, precision) == ("mps", "float64") else device


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor from the host, without waiting for the work that a GPU has queued."""
    if tensor.device == device:
        return tensor
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    if device.type == "mps" and tensor.dtype == torch.float64:
        tensor = tensor.float()  # Apple's GPU has no float64.
    return tensor.to(device)


def fetch(tensors: Mapping[str, Tensor]) -> Callable[[], dict[str, Tensor]]:
    """Begin to copy tensors to the host. The function that is returned waits for the copies."""
    copies = {
        name: tensor.detach().to("cpu", non_blocking=tensor.is_cuda, copy=True)
        for name, tensor in tensors.items()
    }
    gpus = {tensor.device for tensor in tensors.values() if tensor.is_cuda}
    arrivals = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def wait() -> dict[str, Tensor]:
        for arrival in arrivals:
            arrival.synchronize()
        return copies

    return wait


@contextlib.contextmanager
def tuned_convolutions() -> Iterator[None]:
    """Have cuDNN time its algorithms once for each shape, and keep the fastest."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = not torch.backends.cudnn.deterministic
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def use_threads(cpus: float) -> int:
    """Have torch use the cores that were reserved for this process, and return their number."""
    threads = max(1, int(cpus))
    torch.set_num_threads(threads)
    return threads


@contextlib.contextmanager
def own_threads(cpus: float) -> Iterator[int]:
    """`use_threads` for a while, in a process that is the user's."""
    before = torch.get_num_threads()
    try:
        yield use_threads(cpus)
    finally:
        torch.set_num_threads(before)


def seed_torch(seed: int, device: torch.device) -> None:
    """For each step. To seed GPUs that are not in use would take half a head's step."""
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(seed)


def keep_freed_memory() -> None:
    """Else each step's activations go back to the system, and return through page faults.

    This cannot be undone, so it is for our own worker processes.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in _KEEP_FREED.items():
            ctypes.CDLL(None).mallopt(option, value)


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is native here. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device.type != "cpu":
        return False
    features = torch.cpu.get_capabilities()
    # ARM's instructions are reached only through oneDNN, which torch for macOS may lack.
    on_arm = features.get("bf16") and torch.backends.mkldnn.is_available()
    return bool(on_arm or features.get("avx512_bf16") or features.get("amx_bf16"))


def autocast(device: torch.device, precision: Arithmetic) -> torch.autocast:
    if precision == "float16":
        return torch.autocast(device.type, torch.float16)
    enabled = precision == "bfloat16" or (precision == "auto" and has_bfloat16(device))
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


def fastest_precision(
    precision: Precision, device: torch.device, probe: Callable[[], Tensor]
) -> Arithmetic:
    """`auto` is float16 on a GPU that has tensor cores and no bfloat16, such as a T4 or a V100.

    Some networks overflow in float16, so `probe`, which runs one on a few rows, must agree in both.
    """
    if precision != "auto" or device.type != "cuda" or has_bfloat16(device):
        return precision
    if torch.cuda.get_device_capability(device) < (7, 0):
        return precision
    with torch.no_grad():
        exact = probe()
        with autocast(device, "float16"):
            rounded = probe()
    agrees = (rounded.float() - exact).norm() <= _FLOAT16_ERROR * exact.norm()
    return "float16" if agrees else "float32"
