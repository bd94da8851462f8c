"""What is detected on machines that this one is not."""

import sys

import pytest
import torch

from ray_ood.models import hardware
from tests.pretend_gpu import pretend_gpu

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("built", "capability", "usable"),
    [
        (["sm_75", "sm_80", "sm_90"], (8, 9), 1),
        (["sm_75", "sm_80", "sm_90"], (7, 0), 0),
        (["sm_75", "sm_90a"], (12, 0), 0),
        (["sm_75", "compute_90"], (12, 0), 1),
        (["sm_100", "sm_120"], (12, 1), 1),
        (["gfx942"], (9, 4), 1),
    ],
)
def test_a_gpu_counts_only_if_torch_was_built_for_it(built, capability, usable, monkeypatch):
    with pretend_gpu(capability=capability), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_arch_list", lambda: built)
        assert hardware.usable_gpus() == usable
        assert ("was not built for it" in (hardware.unusable_gpus() or "")) != usable


def test_a_gpu_whose_driver_is_too_old_does_not_count(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert hardware.usable_gpus() == 0
    assert "Update the driver" in hardware.unusable_gpus()


def test_apples_gpu_is_used_unless_none_is_asked_for():
    with pretend_gpu("mps"):
        assert (hardware.usable_gpus(), hardware.unusable_gpus()) == (1, None)
        assert [hardware.pick_device(gpus).type for gpus in (0, 1)] == ["cpu", "mps"]


@pytest.mark.parametrize(
    ("features", "onednn", "expected"),
    [
        ({"neon": True, "bf16": True}, True, True),
        ({"neon": True, "bf16": True}, False, False),
        ({"neon": True, "bf16": False}, True, False),
        ({"avx512_bf16": True}, True, True),
        ({"avx2": True}, True, False),
    ],
)
def test_bfloat16_is_used_only_where_it_is_native(features, onednn, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: onednn)
    assert hardware.has_bfloat16(CPU) == expected


def test_a_mac_needs_none_of_linuxs_calls(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.delattr("os.sched_getaffinity", raising=False)
    monkeypatch.setattr("platform.libc_ver", lambda: ("", ""))
    monkeypatch.delattr("ctypes.CDLL")
    hardware.keep_freed_memory()
    assert hardware.local_cpus() >= 1
