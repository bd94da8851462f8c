"""A pretend GPU. Its tensors are computed on the CPU, and held to a GPU's rules.

It raises where two devices mix, and records each call that would make the host wait for the GPU.
The mark is on a tensor's storage, so views and parameters inherit it.
"""

import contextlib
import threading
import traceback
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
# These read values, or give a tensor whose shape depends on values.
_WAITING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__"),
    *("nonzero", "argwhere", "unique", "unique_consecutive", "bincount", "masked_select"),
    *("equal", "allclose"),
}
# These may be given tensors on both devices.
_CROSSING = {"copy_", "__setitem__", "__set__", "expand_as", "view_as", "_parse_to"}
_CROSSING |= {"_has_compatible_shallow_copy_type"}
_FROM_VALUES = {"tensor", "as_tensor", "new_tensor"}


def _marked(tensor, mark="is_pretend"):
    return getattr(tensor.untyped_storage(), mark, False)


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _mark(values, mark="is_pretend"):
    for tensor in _tensors(values):
        setattr(tensor.untyped_storage(), mark, True)
    return values


class PretendGpu(TorchFunctionMode):
    """`waits` has the call stack of each wait, and `calls` counts what ran on the GPU."""

    def __init__(self, kind):
        super().__init__()
        self.device, self.waits, self.calls = torch.device(kind, 0), [], 0

    def _wait(self, what):
        frames = [f for f in traceback.extract_stack() if f.filename != __file__][-4:]
        self.waits.append(f"{what}\n{''.join(traceback.format_list(frames))}")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(function.__self__.__name__, function, args[0])
        if name == "pin_memory":
            return _mark(args[0].clone(), "is_pretend_pinned")
        if name in ("to", "cpu"):
            return self._move(*args, *[CPU] * (name == "cpu"), **kwargs)
        tensors = _tensors(args, kwargs)
        on_gpu = any(map(_marked, tensors))
        if name != "_parse_to" and kwargs.get("device") is not None:
            on_gpu = torch.device(kwargs["device"]).type == self.device.type
            kwargs["device"] = CPU if on_gpu else kwargs["device"]
        if not on_gpu:
            return function(*args, **kwargs)
        self.calls += 1
        self._check(name, args, kwargs, tensors)
        result = function(*args, **kwargs)
        if name in _CROSSING:
            return result
        return self._placed(result.clone() if name in _FROM_VALUES else result)

    def _placed(self, result):
        if self.device.type == "mps" and any(t.dtype == torch.float64 for t in _tensors(result)):
            raise TypeError("Apple's GPU has no float64.")
        return _mark(result)

    def _attribute(self, name, getter, tensor):
        if not _marked(tensor):
            return getter(tensor)
        if name == "grad":  # The backward pass runs outside this mode.
            return _mark(getter(tensor))
        answers = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
        return answers[name] if name in answers else getter(tensor)

    def _move(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        was_there = _marked(tensor)
        if args and isinstance(args[0], Tensor):
            device = self.device if _marked(args[0]) else CPU
        goes_there = was_there if device is None else device.type == self.device.type
        crosses = goes_there != was_there
        if crosses and not (non_blocking and (was_there or _marked(tensor, "is_pretend_pinned"))):
            self._wait("a blocking copy")
        layout = layout or torch.preserve_format
        moved = tensor.to(dtype or tensor.dtype, copy=copy or crosses, memory_format=layout)
        return self._placed(moved) if goes_there else moved

    def _check(self, name, args, kwargs, tensors):
        on_host = [tensor for tensor in tensors if not _marked(tensor)]
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on the GPU cannot be read as an array.")
        if name in ("__getitem__", "__setitem__"):
            indices = _tensors(args[1])
            is_gathered = any(index.ndim for index in indices)
            if not _marked(args[0]) and any(_marked(index) and index.ndim for index in indices):
                raise RuntimeError("A tensor on the CPU is indexed by one on the GPU.")
            if is_gathered and any(not _marked(v) and v.ndim for v in _tensors(args[2:])):
                raise RuntimeError("Values on the CPU are put into a tensor on the GPU.")
            puts_number = is_gathered and name == "__setitem__" and not _tensors(args[2])
            lists = isinstance(args[1], list)
            if on_host or puts_number or lists or any(i.dtype == torch.bool for i in indices):
                self._wait("indexing by a mask, or by values on the CPU")
        elif name not in _CROSSING and any(tensor.ndim for tensor in on_host):
            raise RuntimeError(f"{name} was given tensors on the GPU and on the CPU.")
        elif name == "copy_" and on_host:
            self._wait("a blocking copy")
        elif name in _WAITING or name in _FROM_VALUES or (name == "where" and len(args) == 1):
            self._wait(name)


@contextlib.contextmanager
def pretend_gpu(kind="cuda", capability=(9, 0)):
    """This process has one GPU: NVIDIA's, of that compute capability, or with "mps" Apple's."""
    gpu, run = PretendGpu(kind), threading.Thread.run
    group = torch._C._group_tensors_by_device_and_dtype

    def run_on_gpu(thread):
        with gpu:  # A mode holds only in the thread that entered it.
            run(thread)

    def group_on_gpu(tensors, *options):
        """Fused optimisers ask C++ where their tensors are."""
        groups = group(tensors, *options)
        if not _marked(tensors[0][0]):
            return groups
        return {(gpu.device, dtype): members for (_, dtype), members in groups.items()}

    answers = {
        "is_available": kind == "cuda",
        "device_count": int(kind == "cuda"),
        "get_arch_list": ["sm_75", "sm_80", "sm_90"],
        "get_device_capability": capability,
        "get_device_name": "Pretend",
        "is_bf16_supported": capability >= (8, 0),
        "is_current_stream_capturing": False,
        "current_stream": mock.Mock(),
        "Stream": mock.Mock(),
        "stream": contextlib.nullcontext(),
    }
    replaced = {f"torch.cuda.{name}": lambda *_, a=a, **__: a for name, a in answers.items()} | {
        "torch.backends.mps.is_available": lambda: kind == "mps",
        "torch.accelerator.current_accelerator": lambda *_, **__: None,
        "torch.Tensor.record_stream": lambda *_: None,
        "torch._C._group_tensors_by_device_and_dtype": group_on_gpu,
        "threading.Thread.run": run_on_gpu,
    }
    with contextlib.ExitStack() as stack:
        for name, function in replaced.items():
            stack.enter_context(mock.patch(name, function))
        yield stack.enter_context(gpu)
