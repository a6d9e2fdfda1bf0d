"""Times the collectives of torch.distributed on the library in LD_PRELOAD, and checks every result.

    LD_PRELOAD=lib/libibchan_nccl.so torchrun --standalone --nproc-per-node 8 scripts/collectives-pytorch.py ibchan 8,bfloat16,graph

A case is RANKS,TYPE,MODE, and runs on the job's first ranks. The mode is eager, coalesced, graph, or odd, which is eager with an odd
number of elements in each block, so that most buffers are unaligned. A size is that of a call's larger buffer. A time is the
median of the rounds, each of which is the mean of the ranks.

Ranks that share a GPU need MPS. NCCL then needs version 2.30 or later and NCCL_MULTI_RANK_GPU_ENABLE=1, and gets as many blocks as fit.
The library gloo runs on host memory, to try this script without a GPU.
"""

import argparse
import ctypes
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

CALLS, ROUND_BYTES, REPEATS, ROUNDS, ROOT, SENTINEL = 20, 256 << 20, 2, 5, 0, -1
Call = Callable[[], object]
process = ctypes.CDLL(None)


@dataclass
class Work:
    """Each call has its own row of every tensor. The outputs start as `start`, and must end as `want` unless that is None."""

    calls: list[Call]
    dst: Tensor
    want: Tensor | None
    start: Tensor | int = SENTINEL


@dataclass
class Inputs:
    """A rank's input is base plus its rank. The sums of up to 8 ranks are exact in every type."""

    group: dist.ProcessGroup
    base: Tensor  # by call, block and element
    rank: int
    ranks: int

    def total(self) -> Tensor:
        return self.base * self.ranks + sum(range(self.ranks))

    def from_each_rank(self, block: int) -> Tensor:
        return torch.stack([self.base[:, block] + rank for rank in range(self.ranks)], 1)

    def in_place(self, call: Callable[..., object], want: Tensor | None) -> Work:
        dst = torch.empty_like(self.base)
        return Work([partial(call, row, group=self.group) for row in dst], dst, want, self.base + self.rank)

    def out_of_place(self, call: Callable[..., object], src: Tensor, want: Tensor) -> Work:
        dst = torch.empty_like(want, memory_format=torch.contiguous_format)
        rows = zip(dst, src + self.rank, strict=True)
        return Work([partial(call, output.view(-1), row.view(-1), group=self.group) for output, row in rows], dst, want)


def reduce_scatter(x: Inputs) -> Work:
    return x.out_of_place(dist.reduce_scatter_tensor, x.base, x.total()[:, x.rank])


def all_gather(x: Inputs) -> Work:
    return x.out_of_place(dist.all_gather_into_tensor, x.base[:, 0], x.from_each_rank(0))


def all_reduce(x: Inputs) -> Work:
    return x.in_place(dist.all_reduce, x.total())


def broadcast(x: Inputs) -> Work:
    return x.in_place(partial(dist.broadcast, src=ROOT), x.base + ROOT)


def reduce(x: Inputs) -> Work:
    return x.in_place(partial(dist.reduce, dst=ROOT), x.total() if x.rank == ROOT else None)


def gather(x: Inputs) -> Work:
    dst, is_root = torch.empty_like(x.base), x.rank == ROOT
    rows = zip(dst, x.base[:, 0] + x.rank, strict=True)
    calls: list[Call] = [partial(dist.gather, row, list(blocks) if is_root else None, ROOT, x.group) for blocks, row in rows]
    return Work(calls, dst, x.from_each_rank(0) if is_root else None)


def scatter(x: Inputs) -> Work:
    want = x.base[:, x.rank] + ROOT
    dst = torch.empty_like(want)
    rows = zip(dst, x.base + x.rank, strict=True)
    return Work([partial(dist.scatter, row, list(blocks) if x.rank == ROOT else None, ROOT, x.group) for row, blocks in rows], dst, want)


def alltoall(x: Inputs) -> Work:
    return x.out_of_place(dist.all_to_all_single, x.base, x.from_each_rank(x.rank))


def alltoallv(x: Inputs) -> Work:
    """A rank sends more to a peer the further after it that is, as in `ibchan bench`."""
    ranks = range(x.ranks)
    counts = [[x.base.shape[2] * (2 * ((to - rank) % x.ranks) + 1) // x.ranks for to in ranks] for rank in ranks]
    src = x.base.flatten(1)[:, : sum(counts[0])]
    want = torch.cat([torch.split(src, counts[rank], 1)[x.rank] + rank for rank in ranks], 1)
    call = partial(dist.all_to_all_single, output_split_sizes=[sent[x.rank] for sent in counts], input_split_sizes=counts[x.rank])
    return x.out_of_place(call, src, want)


def sendrecv(x: Inputs) -> Work:
    before, after = (x.rank - 1) % x.ranks, (x.rank + 1) % x.ranks

    def call(dst: Tensor, src: Tensor, group: dist.ProcessGroup) -> None:
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, src, after, group), dist.P2POp(dist.irecv, dst, before, group)]):
            work.wait()

    return x.out_of_place(call, x.base, x.base + before)


COLLECTIVES = [reduce_scatter, all_gather, all_reduce, broadcast, reduce, gather, scatter, alltoall, alltoallv, sendrecv]
COALESCED = COLLECTIVES[:3]  # PyTorch coalesces no others.
WHOLE = [all_reduce, broadcast, reduce, sendrecv]  # These do not split their buffers by rank.


def runner(calls: list[Call], mode: str, group: dist.ProcessGroup) -> Call:
    """Returns a function that makes all the calls in a mode."""

    def eager() -> None:
        for call in calls:
            call()

    def coalesced() -> None:
        with dist._coalescing_manager(group):
            eager()

    if mode != "graph":
        return coalesced if mode == "coalesced" else eager
    eager()  # A first call connects, which a graph cannot.
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        graph.capture_begin(capture_error_mode="thread_local")
        eager()
        graph.capture_end()
    return graph.replay


def ibchan_blocks() -> int:
    """Returns the blocks that ibchan's kernels have started in this process."""
    blocks, sent = ctypes.c_uint64(), ctypes.c_uint64()
    if hasattr(process, "ibchanGetCounters") and process.ibchanGetCounters(ctypes.byref(blocks), ctypes.byref(sent)) != 0:
        sys.exit("ibchanGetCounters failed")
    return blocks.value


def measure(work: Work, mode: str, group: dist.ProcessGroup) -> tuple[float, int, int]:
    """Returns the microseconds of a call. Then come the wrong elements of one more run, and the ranks that made it on ibchan."""
    run, token = runner(work.calls, mode, group), torch.zeros(1, device=work.dst.device)
    synchronize = torch.get_device_module(token.device).synchronize
    work.dst[:] = work.start
    run()
    micros = []
    for _ in range(ROUNDS):
        dist.all_reduce(token, group=group)  # This lines the ranks up.
        synchronize()
        start = time.perf_counter()
        for _ in range(REPEATS):
            run()
        synchronize()
        micros.append((time.perf_counter() - start) * 1e6 / REPEATS / len(work.calls) / group.size())
    blocks = ibchan_blocks()
    work.dst[:] = work.start
    run()
    synchronize()
    wrong = 0 if work.want is None else int((work.dst != work.want).count_nonzero())
    totals = torch.tensor([*micros, wrong, ibchan_blocks() > blocks], dtype=torch.float64, device=token.device)
    dist.all_reduce(totals, group=group)
    *micros, wrong, on_ibchan = totals.tolist()
    return statistics.median(micros), int(wrong), int(on_ibchan)


def sweep(case: str, group: dist.ProcessGroup, args: argparse.Namespace) -> list[dict[str, Any]]:
    (_, type_name, mode), ranks = case.split(","), group.size()
    dtype, device, rows = getattr(torch, type_name), "cpu" if args.library == "gloo" else "cuda", []
    for collective in COALESCED if mode == "coalesced" else COLLECTIVES:
        for size in args.sizes:
            blocks = 1 if collective in WHOLE else ranks
            count = max(size // blocks // 16, 1) * 16 // dtype.itemsize + (mode == "odd")
            torch.manual_seed(size)
            base = torch.randint(8, (max(min(CALLS, ROUND_BYTES // size), 1), blocks, count), dtype=dtype, device=device)
            micros, wrong, on_ibchan = measure(collective(Inputs(group, base, group.rank(), ranks)), mode, group)
            name, size = collective.__name__, base[0].nbytes
            failed = wrong > 0 or on_ibchan != (ranks if args.library == "ibchan" else 0)
            verdict = f"FAILED: {wrong} elements are wrong, and {on_ibchan} ranks ran on ibchan" if failed else f"on {args.library}"
            if group.rank() == 0:
                print(f"{case} {name} of {size} bytes: {micros:.1f} us {verdict}", flush=True)
            rows.append({"case": case, "collective": name, "bytes": size, "time_us": micros, "failed": failed})
    return rows


def new_group(library: str, ranks: int) -> Any:
    if library == "gloo":
        return dist.new_group(list(range(ranks)))
    options = dist.ProcessGroupNCCL.Options()
    if library == "nccl":
        # NCCL hangs unless the blocks of all ranks on a GPU are resident together, and rounds those of sends up to a power of two.
        sharers = -(-ranks // torch.cuda.device_count())
        options.config.max_ctas = min(64, 128 >> (sharers - 1).bit_length())
    return dist.new_group(list(range(ranks)), backend="nccl", pg_options=options)


def describe(library: str) -> dict[str, str]:
    hardware, version = "host memory", ctypes.c_int()
    if library != "gloo":
        hardware = torch.cuda.get_device_name()
    if library == "nccl" and process.ncclGetVersion(ctypes.byref(version)) == 0:
        library = f"NCCL {version.value // 10000}.{version.value // 100 % 100}.{version.value % 100}"
    return {"hardware": hardware, "library": f"{library} under PyTorch {torch.__version__.partition('+')[0]}"}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library", choices=["ibchan", "nccl", "gloo"], help="the one that must run")
    parser.add_argument("cases", nargs="+", metavar="RANKS,TYPE,MODE")
    parser.add_argument("--sizes", type=int, nargs="+", default=[4 << 10, 64 << 10, 1 << 20, 16 << 20, 256 << 20], help="in bytes")
    parser.add_argument("--output", help="a JSON file for the times")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    if args.library != "gloo" and not hasattr(process, "ncclGetVersion"):
        parser.error("name the library in LD_PRELOAD")
    most, types = min(int(os.environ["WORLD_SIZE"]), 8), ["float32", "float16", "bfloat16", "int8"]
    modes = ["eager", "odd", "coalesced"] + ["graph"] * (args.library != "gloo")
    for case in set(args.cases) - {f"{n},{t},{m}" for n in range(2, most + 1) for t in types for m in modes}:
        parser.error(f"the case {case} must have 2 to {most} ranks, one of the types {types}, and one of the modes {modes}")
    return args


def main() -> None:
    args = parse()
    dist.init_process_group("gloo")  # The ranks outside a case wait in this group, off the GPU.
    if args.library != "gloo":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    groups = {ranks: new_group(args.library, ranks) for ranks in sorted({int(case[0]) for case in args.cases})}
    rows = []
    for case in args.cases:
        if dist.get_rank() < int(case[0]):
            rows += sweep(case, groups[int(case[0])], args)
        dist.barrier()
    if args.output and dist.get_rank() == 0:
        with open(args.output, "w") as file:
            json.dump(describe(args.library) | {"rows": rows}, file)
    dist.destroy_process_group()
    if failures := sum(row["failed"] for row in rows):
        sys.exit(f"{failures} of {len(rows)} measurements failed their checks")


if __name__ == "__main__":
    main()
