"""ibchan's collectives for models, on PyTorch's tensors. See docs/models.md.

If ibchan stands in for NCCL, they use the process group's communicator. Otherwise set IBCHAN_LIBRARY to the path of
libibchan_nccl.so, and they connect the group's ranks themselves.

Every rank of a group makes the same objects and calls in the same order, with its own GPU as the current device. Making an
object blocks. A call only enqueues kernels in the current stream, and can be captured in a graph. Autograd does not see it.
"""

import atexit
import ctypes
import functools
import os
from ctypes import POINTER, byref, c_float, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

__all__ = ["AllReduceNorm", "AllToAll", "Dispatcher", "Error", "MixedReducer", "Received", "Rounding"]


class Error(RuntimeError):
    """The library is missing, or a communicator has failed. A bad argument is a ValueError, and harms nothing."""


class _UniqueId(ctypes.Structure):
    _fields_ = (("words", c_uint64 * 16),)


class _Rounding(ctypes.Structure):
    _fields_ = (("stochastic", c_int), ("seed", c_uint64), ("device_seed", c_void_p))


# These mirror nccl.h and ibchan.h.
_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
_SUM, _AVG, _INVALID_ARGUMENT = 0, 4, 4
_SEND, _RECV, _BOTH = 1, 2, 3
_P, _MADE = c_void_p, POINTER(c_void_p)
_MIXED = (_P, _P, c_size_t, c_int, c_int, POINTER(_Rounding), _P, _P)
_ARGUMENTS = {
    "ncclGetUniqueId": (POINTER(_UniqueId),),
    "ncclCommInitRank": (_MADE, c_int, _UniqueId, c_int),
    "ncclCommGetAsyncError": (_P, POINTER(c_int)),
    "ncclCommDestroy": (_P,),
    "ncclCommAbort": (_P,),
    "ncclGetLastError": (_P,),
    "ibchanDestroy": (_P,),
    "ibchanNormCreate": (_MADE, c_int, c_int, _P),
    "ibchanAllReduceNorm": (_P, _P, _P, _P, _P, c_size_t, c_float, _P, _P),
    "ibchanMixedCreate": (_MADE, _P),
    "ibchanMixedAllReduce": _MIXED,
    "ibchanMixedReduceScatter": _MIXED,
    "ibchanDispatcherCreate": (_MADE, POINTER(c_int), _P),
    "ibchanDispatch": (_P, _P, _P, c_size_t, _P, _P, _P, c_size_t, c_int, _P, _P),
    "ibchanCombine": (_P, c_size_t, _P, c_size_t, c_int, _P, _P),
    "ibchanAllToAllCreate": (_MADE, c_int, c_int, c_int, _P),
    "ibchanAllToAllRows": (_P, _P, c_size_t, _P, _P, c_size_t, c_int, _P, _P),
}


@functools.cache
def _library() -> tuple[ctypes.CDLL, bool]:
    """Returns the library, and whether it is the one that PyTorch takes for NCCL."""
    try:
        library = ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD)
        stands_in = hasattr(library, "ibchanDestroy")
    except OSError:
        stands_in = False
    if not stands_in:
        path = os.environ.get("IBCHAN_LIBRARY")
        if not path:
            raise Error("ibchan is not loaded: preload libibchan_nccl.so, or set IBCHAN_LIBRARY to its path")
        try:
            library = ctypes.CDLL(os.path.abspath(path))
        except OSError as cause:
            raise Error(f"IBCHAN_LIBRARY: {cause}") from None
    for name, arguments in _ARGUMENTS.items():
        if not hasattr(library, name):
            raise Error(f"the library has no {name}: it is not ibchan's, or is older than this module")
        getattr(library, name).argtypes = arguments
    library.ncclGetLastError.restype = ctypes.c_char_p
    return library, stands_in


def _check(result: int) -> None:
    if result != 0:
        message = _library()[0].ncclGetLastError(None).decode(errors="replace")
        raise ValueError(message) if result == _INVALID_ARGUMENT else Error(message)


def _state(comm: int) -> int:
    state = c_int()
    return int(_library()[0].ncclCommGetAsyncError(comm, byref(state)) or state.value)


@functools.cache
def _communicator(group: dist.ProcessGroup, device: torch.device) -> int:
    library, stands_in = _library()
    if stands_in and "nccl" in dist.get_backend(group):
        dist.all_reduce(torch.zeros(1, device=device), group=group)  # PyTorch may connect only at the first call.
        return int(group._get_backend(device)._comm_ptr())  # type: ignore[attr-defined]
    torch.cuda.synchronize(device)  # The library takes the GPU of the thread's context, which this makes.
    unique_id, comm = _UniqueId(), c_void_p()
    if group.rank() == 0:
        _check(library.ncclGetUniqueId(byref(unique_id)))
    shared = [bytes(unique_id)]
    dist.broadcast_object_list(shared, group=group, group_src=0)
    _check(library.ncclCommInitRank(byref(comm), group.size(), _UniqueId.from_buffer_copy(shared[0]), group.rank()))
    handle = comm.value or 0
    atexit.register(lambda: library.ncclCommAbort(handle) if _state(handle) else library.ncclCommDestroy(handle))
    return handle


class _Object:
    def __init__(self, group: dist.ProcessGroup | None, create: str, *arguments: object) -> None:
        self._library = _library()[0]
        group = dist.group.WORLD if group is None else group
        if group is None or dist.get_rank(group) < 0:
            raise ValueError("this rank is not in the process group, or there is none yet")
        self.ranks = group.size()
        self.device = torch.device("cuda", torch.cuda.current_device())
        self._comm = _communicator(group, self.device)
        self._handle = c_void_p()
        _check(getattr(self._library, create)(byref(self._handle), *arguments, self._comm))

    def check(self) -> None:
        """Raises the error of a kernel that has failed. Such a kernel holds its stream, so that nothing reads its output."""
        _check(_state(self._comm))

    def close(self) -> None:
        """Frees the object once its kernels and graphs are done with it. Otherwise it lasts as long as the communicator."""
        handle, self._handle = self._handle, c_void_p()
        _check(self._library.ibchanDestroy(handle))

    def _call(self, function: str, *arguments: object) -> None:
        # torch.cuda.current_stream would take longer than all the rest.
        stream = torch._C._cuda_getCurrentRawStream(self.device.index)
        _check(getattr(self._library, function)(*arguments, self._handle, stream))

    def _address(self, name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
        if tensor.dtype != dtype or tensor.shape != shape or tensor.device != self.device or not tensor.is_contiguous():
            layout = "" if tensor.is_contiguous() else ", and is not contiguous"
            got = f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}{layout}"
            raise ValueError(f"{name} is {got}; it must be contiguous {dtype} {tuple(shape)} on {self.device}")
        return tensor.data_ptr()

    def _empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


def _type(dtype: torch.dtype) -> int:
    if dtype not in _TYPES:
        raise ValueError(f"the type is {dtype}; it must be one of {list(_TYPES)}")
    return _TYPES[dtype]


def _ints(*values: int) -> tuple[int, ...]:
    """Refuses what ctypes would cut short."""
    if not all(0 <= value < 2**31 for value in values):
        raise ValueError(f"one of the sizes {values} is negative or too large")
    return values


class AllReduceNorm(_Object):
    """Allreduce, residual add and RMSNorm in one kernel. A token's bits do not depend on its batch."""

    def __init__(self, hidden: int, dtype: torch.dtype = torch.bfloat16, group: dist.ProcessGroup | None = None) -> None:
        super().__init__(group, "ibchanNormCreate", *_ints(hidden), _type(dtype))
        self.hidden, self.dtype = hidden, dtype

    def __call__(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, *, inplace: bool = False) -> tuple[Tensor, Tensor]:
        """Returns rms_norm(h, weight) and h, which is the ranks' sum of x plus residual. In place they replace x and residual."""
        shape = (*x.shape[:-1], self.hidden)
        inputs = (
            self._address("x", x, self.dtype, shape),
            self._address("residual", residual, self.dtype, shape),
            self._address("weight", weight, self.dtype, shape[-1:]),
        )
        out, added = (x, residual) if inplace else (torch.empty_like(x), torch.empty_like(x))
        self._call("ibchanAllReduceNorm", *inputs, out.data_ptr(), added.data_ptr(), x.numel() // self.hidden, eps)
        return out, added


Rounding: TypeAlias = Literal["nearest"] | int | Tensor | None
"""How float32 becomes bfloat16: to nearest, or stochastically from a seed. A seed in an int64 tensor is read as the call runs,
so each replay of a graph can have another. None is for bfloat16 input, and rounds nothing."""


class MixedReducer(_Object):
    """Reductions that take float32 or bfloat16, send bfloat16, and add in float32, which they return."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        super().__init__(group, "ibchanMixedCreate")

    def all_reduce(self, x: Tensor, rounding: Rounding, *, average: bool = False, out: Tensor | None = None) -> Tensor:
        return self._reduce("ibchanMixedAllReduce", x, x.shape, rounding, average, out)

    def reduce_scatter(self, x: Tensor, rounding: Rounding, *, average: bool = False, out: Tensor | None = None) -> Tensor:
        """Returns this rank's part of the first dimension."""
        if x.dim() == 0 or len(x) % self.ranks != 0:
            raise ValueError(f"the first dimension of {tuple(x.shape)} does not divide among {self.ranks} ranks")
        return self._reduce("ibchanMixedReduceScatter", x, (len(x) // self.ranks, *x.shape[1:]), rounding, average, out)

    def _reduce(self, function: str, x: Tensor, shape: tuple[int, ...], rounding: Rounding, average: bool, out: Tensor | None) -> Tensor:
        out = self._empty(torch.float32, *shape) if out is None else out
        src, dst = self._address("x", x, x.dtype, x.shape), self._address("out", out, torch.float32, shape)
        self._call(function, src, dst, out.numel(), _type(x.dtype), _AVG if average else _SUM, self._rounding(rounding))
        return out

    def _rounding(self, rounding: Rounding) -> _Rounding | None:
        if isinstance(rounding, Tensor):
            return _Rounding(1, 0, self._address("the seed", rounding, torch.int64, (1,) * rounding.dim()))
        if isinstance(rounding, int) and not isinstance(rounding, bool):  # False would be the seed 0.
            return _Rounding(1, rounding)
        if rounding not in ("nearest", None):
            raise ValueError(f'the rounding is {rounding!r}; it must be "nearest", a seed or None')
        return _Rounding() if rounding else None


@dataclass(frozen=True)
class Received:
    """The tokens of a rank's experts, in the order of their source ranks. Rows beyond the counts hold anything."""

    values: Tensor
    """[local experts, capacity, hidden] or, if packed, [capacity, hidden]."""
    scales: Tensor | None
    """With fp8, the float32 by which to multiply each 128 values."""
    counts: Tensor
    """The int32 number of rows of each local expert."""


class Dispatcher(_Object):
    """Expert dispatch and combine, with routing that stays on the GPU. Rank r holds local_experts in a row, from r times that on.

    Each call also comes in halves, between which the GPU can compute. Objects that are between their halves at the same time
    need different channels.
    """

    def __init__(
        self,
        experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        *,
        fp8: bool = False,
        packed: bool = False,
        channel: int = 0,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(group, "ibchanDispatcherCreate", (c_int * 7)(*_ints(experts, top_k, hidden, max_tokens, fp8, packed, channel)))
        self.local_experts, self.top_k, self.hidden, self.fp8, self.packed = -(-experts // self.ranks), top_k, hidden, fp8, packed
        self._tokens = 0  # in the latest dispatch

    def dispatch(self, x: Tensor, experts: Tensor, weights: Tensor, capacity: int) -> Received:
        """Takes bfloat16 [tokens, hidden], and int32 experts and float32 weights [tokens, top_k], where -1 names no expert.

        capacity is the rows of each local expert or, if packed, of all. To get more fails the communicator.
        """
        return self._dispatch(self._inputs(x, experts, weights), capacity, _BOTH)

    def dispatch_send(self, x: Tensor, experts: Tensor, weights: Tensor) -> None:
        self._call("ibchanDispatch", *self._inputs(x, experts, weights), 0, 0, 0, 0, _SEND)
        self._tokens = len(x)

    def dispatch_recv(self, capacity: int) -> Received:
        return self._dispatch((0, 0, 0, self._tokens), capacity, _RECV)

    def combine(self, results: Tensor) -> Tensor:
        """Takes bfloat16 results in the rows of the latest dispatch, and returns each token's weighted sum."""
        return self._combine(self._results(results), _BOTH)

    def combine_send(self, results: Tensor) -> None:
        self._call("ibchanCombine", *self._results(results), 0, 0, _SEND)

    def combine_recv(self) -> Tensor:
        return self._combine((0, 0), _RECV)

    def _inputs(self, x: Tensor, experts: Tensor, weights: Tensor) -> tuple[int, int, int, int]:
        return (
            self._address("x", x, torch.bfloat16, (len(x), self.hidden)),
            self._address("experts", experts, torch.int32, (len(x), self.top_k)),
            self._address("weights", weights, torch.float32, (len(x), self.top_k)),
            len(x),
        )

    def _dispatch(self, inputs: tuple[int, int, int, int], capacity: int, halves: int) -> Received:
        rows = _ints(capacity) if self.packed else _ints(self.local_experts, capacity)
        values = self._empty(torch.float8_e4m3fn if self.fp8 else torch.bfloat16, *rows, self.hidden)
        scales = self._empty(torch.float32, *rows, self.hidden // 128) if self.fp8 else None
        counts = self._empty(torch.int32, self.local_experts)
        outputs = values.data_ptr(), 0 if scales is None else scales.data_ptr(), counts.data_ptr()
        self._call("ibchanDispatch", *inputs, *outputs, values.numel() // self.hidden, halves)
        self._tokens = inputs[-1]
        return Received(values, scales, counts)

    def _results(self, results: Tensor) -> tuple[int, int]:
        return self._address("results", results, torch.bfloat16, (*results.shape[:-1], self.hidden)), results.numel() // self.hidden

    def _combine(self, inputs: tuple[int, int], halves: int) -> Tensor:
        out = self._empty(torch.bfloat16, self._tokens, self.hidden)
        self._call("ibchanCombine", *inputs, out.data_ptr(), self._tokens, halves)
        return out


class AllToAll(_Object):
    """An all-to-all of rows, whose receivers state a capacity and learn the counts."""

    def __init__(self, width: int, dtype: torch.dtype, max_rows: int, *, channel: int = 0, group: dist.ProcessGroup | None = None) -> None:
        super().__init__(group, "ibchanAllToAllCreate", *_ints(width * dtype.itemsize, max_rows, channel))
        self.width, self.dtype = width, dtype

    def __call__(self, x: Tensor, counts: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
        """Sends counts[r] rows of x to rank r. Returns capacity rows, filled by source rank, and the int32 count from each."""
        inputs = self._address("x", x, self.dtype, (len(x), self.width)), self._address("counts", counts, torch.int32, (self.ranks,))
        out, received = self._empty(self.dtype, *_ints(capacity), self.width), torch.empty_like(counts)
        self._call("ibchanAllToAllRows", *inputs, len(x), out.data_ptr(), received.data_ptr(), capacity, _BOTH)
        return out, received
