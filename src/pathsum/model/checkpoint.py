"""Tensors from weights files, handed out by exact name so that none is misread or left over."""

import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pathsum.errors import PathsumError, check_choice
from pathsum.model.packed import Packed, stored
from pathsum.model.precision import widens

_SAMPLED = 16
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def read_tensors(
    files: Iterable[Path], *, mapped: bool, sharing: Sequence[Tensor] = ()
) -> dict[str, Tensor]:
    """Every tensor in the files. Those that are `mapped` change when their files do.

    The others can be let go of one by one. A matrix that equals one of `sharing` gives way to it.
    """
    known = {_sample(matrix): matrix for matrix in sharing if matrix.dim() > 1}
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            for name, tensor in _named_tensors(file, mapped=mapped):
                twin = known.get(_sample(tensor)) if known and tensor.dim() > 1 else None
                same = twin is not None and torch.equal(twin, tensor.to(twin.device))
                tensors[name] = twin if same and twin is not None else tensor
        except (SafetensorError, OSError, RuntimeError, EOFError, ValueError) as error:
            cause = str(error).partition("\n")[0][:120] or "it ends too soon"
            raise PathsumError(
                f"{file} is truncated, damaged or unreadable ({cause}). "
                "Delete it, then download or save it again."
            ) from None
    return tensors


def _named_tensors(file: Path, *, mapped: bool) -> Iterator[tuple[str, Tensor]]:
    if file.suffix != ".safetensors":
        yield from _unpickle(file, mapped=mapped).items()
        return
    with safe_open(file, "pt", backend="mmap" if mapped else "pread") as opened:
        for name in opened.offset_keys():
            yield name, opened.get_tensor(name)


def _sample(matrix: Tensor) -> tuple[object, ...]:
    return *matrix.shape, *matrix[-1:].flatten()[:_SAMPLED].tolist()


def _unpickle(file: Path, *, mapped: bool) -> dict[str, Tensor]:
    refusal = PathsumError(
        f"{file} is not a pickle of named tensors alone. Anything more could run code, so it was "
        "not loaded. Save the model's state dict as safetensors."
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            mapped = mapped and zipfile.is_zipfile(file)
            held = torch.load(file, "cpu", weights_only=True, mmap=mapped)
    except (pickle.UnpicklingError, LookupError):
        raise refusal from None
    if not isinstance(held, dict) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in held.items()
    ):
        raise refusal
    return {name: tensor.detach() for name, tensor in held.items()}


class Checkpoint:
    """With no tensors, it hands out empty ones of the right shape: a model from its config alone.

    A `live` model's tensors are shared, not widened. A `wrapped` one has had tensors added to it
    by TransformerLens, some of which are only other names for the rest.
    """

    def __init__(
        self,
        tensors: dict[str, Tensor] | None,
        dtype: torch.dtype,
        device: torch.device,
        *,
        live: bool = False,
        wrapped: bool = False,
    ) -> None:
        self.dtype = dtype
        self.device = device
        self.live = live
        self.stored: set[torch.dtype] = set()
        self._unread = None if tensors is None else dict(tensors)
        self._wrapped = wrapped
        self._taken: dict[object, Tensor] = {}
        self._copied_bytes = 0
        widened = sum(tensor.numel() for tensor in (tensors or {}).values()) * dtype.itemsize
        dtypes = {tensor.dtype for tensor in (tensors or {}).values()}
        is_packed = any(isinstance(tensor, Packed) for tensor in (tensors or {}).values())
        self._widen = widens(widened, dtypes, dtype, device) and not (live or is_packed)

    @property
    def names(self) -> list[str]:
        return list(self._unread or ())

    @property
    def taken(self) -> list[Tensor]:
        return [part for tensor in self._taken.values() for part in stored(tensor)]

    @property
    def parameters(self) -> int:
        return sum(tensor.numel() for tensor in self._taken.values())

    @property
    def held_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.taken) + self._copied_bytes

    def rename(self, change: Callable[[str], str]) -> None:
        if self._unread:
            self._unread = {change(name): tensor for name, tensor in self._unread.items()}

    def has(self, name: str) -> bool:
        return self._unread is not None and name in self._unread

    def has_extra(self, name: str) -> bool:
        return self._wrapped and self.has(name)

    def drop(self, *names: str) -> None:
        for name in names:
            (self._unread or {}).pop(name, None)

    def take(self, name: str, *shape: int) -> Float[Tensor, "*shape"]:
        tensor = self._pop(name, shape)
        if isinstance(tensor, Packed):
            return self._taken.setdefault(name, tensor.on(self.device))
        # A tied matrix is stored once, under two names.
        identity = name if tensor.is_meta else (tensor.data_ptr(), tensor.shape, tensor.stride())
        if identity not in self._taken:
            widen = self._widen or len(shape) == 1 or tensor.itemsize > self.dtype.itemsize
            tensor = tensor.to(self.dtype) if widen else tensor
            self._taken[identity] = tensor if tensor.is_meta else tensor.to(self.device)
        return self._taken[identity]

    def divided(self, tensor: Float[Tensor, "*shape"], divisor: float) -> Float[Tensor, "*shape"]:
        """A copy, as the tensor may be tied or live. It is widened first, so as to lose no digits."""
        if divisor == 1:
            return tensor
        self._copied_bytes += tensor.numel() * self.dtype.itemsize
        return tensor.to(self.dtype, copy=True).div_(divisor)

    def buffer(self, name: str) -> Tensor:
        """A tensor whose shape the config does not give."""
        shape = self._unread[name].shape if self._unread and self.has(name) else (1, 1)
        return self.take(name, *shape)

    def finish(self) -> None:
        if self._unread and not self._wrapped:
            names = sorted(self._unread)
            more = f" and {len(names) - 4} more" if len(names) > 4 else ""
            raise PathsumError(
                f"The weights hold {', '.join(names[:4])}{more}, which the config gives no place "
                "to, so the paths would not be this model's. Check that the config and the "
                "weights belong together, and that this is a plain language model."
            )

    def _pop(self, name: str, shape: tuple[int, ...]) -> Float[Tensor, "*shape"]:
        if self._unread is None:
            return torch.empty(shape, device="meta")
        advice = "Check that the config and the weights belong together."
        if name not in self._unread:
            raise PathsumError(f"The weights have no tensor {name}. {advice}")
        tensor = self._unread.pop(name)
        if tensor.dtype not in _FLOATS:
            raise PathsumError(
                f"{name} is stored as {tensor.dtype}, and nothing says how to decode it. Use the "
                "model's original checkpoint."
            )
        if tensor.shape != shape:
            raise PathsumError(
                f"{name} has shape {list(tensor.shape)}, but the config implies {list(shape)}. "
                + advice
            )
        self.stored.add(stored(tensor)[0].dtype)
        return tensor


def device_of(device: str | torch.device) -> torch.device:
    kind, _, index = str(device).partition(":")
    check_choice("device", kind, ("auto", "cpu", "cuda", "mps"))
    if kind in ("auto", "cpu"):
        return torch.device("cuda" if kind == "auto" and torch.cuda.is_available() else "cpu")
    count = torch.cuda.device_count() if kind == "cuda" else torch.mps.device_count()
    if (index or "0") not in map(str, range(count)):
        raise PathsumError(f"The device {device} is not available here. Use the device cpu.")
    return torch.device(device)
