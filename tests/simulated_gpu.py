"""A CUDA device that is simulated on the CPU, so that a machine with no GPU can test for one.

Its tensors hold real numbers. As on a GPU, they refuse to mix with CPU tensors or to become NumPy
arrays. Its products round differently, and it breaks ties the other way. Whatever would make the
host wait for the device is counted, by the line that asked.
"""

import collections
import contextlib
import sys
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pathsum.model import precision

CUDA = torch.device("cuda", 0)
MEMORY = 8 << 30

_PROPERTIES = {"device": CUDA, "is_cpu": False, "is_cuda": True}
_READ_BACK = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__"}
# The host needs the answer, or the shape of the result depends on the numbers.
_WAITING = {"equal", "allclose", "__contains__", "nonzero", "unique", "masked_select", "bincount"}
_INDEXING = {"__getitem__", "__setitem__"}
_PRODUCTS = {"matmul", "__matmul__", "einsum", "tensordot", "mm", "bmm"}
_NO_SCALARS = {"cat", "stack", "einsum"}


class OnDevice(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


@contextlib.contextmanager
def simulated_gpu():
    """Yields a counter of the transfers to the host."""
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "mem_get_info": lambda device: (MEMORY, MEMORY),
        "get_device_capability": lambda device: (9, 0),
        "memory_reserved": lambda device: 0,
        "memory_allocated": lambda device: 0,
    }
    precision._two_pieces_agree.cache_clear()
    with mock.patch.multiple(torch.cuda, **cuda), _Simulation() as simulation:
        yield simulation.transfers
    precision._two_pieces_agree.cache_clear()


class _Simulation(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.transfers = collections.Counter()
        self.random = torch.Generator().manual_seed(0)

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = function.__name__, dict(keywords or {})
        if name == "__get__":
            name = function.__self__.__name__
            if name in _PROPERTIES and type(arguments[0]) is OnDevice:
                return _PROPERTIES[name]
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *arguments, **keywords)
        tensors = _tensors([*arguments, *keywords.values()])
        there = [tensor for tensor in tensors if type(tensor) is OnDevice]
        to_device = bool(there)
        if keywords.get("device") is not None:
            to_device = torch.device(keywords["device"]).type == "cuda"
            keywords["device"] = "cpu" if to_device else keywords["device"]
        elif name == "tensor" and type(arguments[0]) is not OnDevice:
            to_device = False
        if name in ("tensor", "as_tensor"):
            if there and not to_device:
                self._count(len(there))
            made = function(*arguments, **keywords)
            if to_device == (type(made) is OnDevice):
                return made
            return _placed(made.clone()) if to_device else made.clone()
        if to_device and keywords.get("generator") is not None:
            raise RuntimeError(f"{name} cannot fill a CUDA tensor from a CPU generator")
        if there:
            self._check(name, arguments, tensors)
        if not to_device:
            return function(*arguments, **keywords)
        if name == "topk" and len(arguments) == 2 and "dim" not in keywords:
            values, indices = arguments[0].flip(-1).topk(arguments[1], **keywords)
            return _placed(torch.return_types.topk((values, arguments[0].shape[-1] - 1 - indices)))
        if name == "mm" and keywords.pop("out_dtype", None):
            # Tensor cores multiply bfloat16 exactly, and add up in float32.
            assert all(x.dtype == torch.bfloat16 for x in arguments)
            arguments = [x.float() for x in arguments]
        result = function(*arguments, **keywords)
        if name in _PRODUCTS:
            noise = torch.randn(result.shape, dtype=result.dtype, generator=self.random)
            result = result * (1 + torch.finfo(result.dtype).eps * noise)
        return _placed(result)

    def _check(self, name, arguments, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("A CUDA tensor cannot become a NumPy array")
        strangers = [tensor for tensor in tensors if type(tensor) is not OnDevice]
        if name in _INDEXING and type(arguments[0]) is OnDevice:
            # A CPU index is copied to the device. A mask on the device has to be counted first.
            indices = _tensors([arguments[1]])
            strangers = [each for each in _tensors(arguments[2:]) if type(each) is not OnDevice]
            waits = (each.dtype == torch.bool or each.dim() == 0 for each in indices)
            self._count(sum(waits))
        if any(tensor.dim() or name in _NO_SCALARS for tensor in strangers):
            raise RuntimeError(f"{name} was given tensors on both cuda:0 and the CPU")
        if name in _READ_BACK or name in _WAITING:
            self._count(1)

    def _move(self, name, tensor, *arguments, copy=False, **keywords):
        was_there = type(tensor) is OnDevice
        there, dtype = (was_there if name == "to" else name == "cuda"), tensor.dtype
        for argument in (*arguments, *keywords.values()):
            if isinstance(argument, Tensor):
                there, dtype = type(argument) is OnDevice, argument.dtype
            elif isinstance(argument, torch.dtype):
                dtype = argument
            elif isinstance(argument, str | torch.device):
                there = torch.device(argument).type == "cuda"
        self._count(was_there and not there)
        moved = tensor.to(dtype, copy=copy or there != was_there)
        return _placed(moved) if there else moved

    def _count(self, transfers):
        frame = sys._getframe()
        while transfers and frame:
            module = frame.f_globals.get("__name__", "")
            if module.startswith("pathsum.") and not module.endswith("torch_settings"):
                self.transfers[f"{module}:{frame.f_lineno}"] += transfers
                return
            frame = frame.f_back


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _placed(result):
    for tensor in _tensors([result]):
        tensor.__class__ = OnDevice
    return result
