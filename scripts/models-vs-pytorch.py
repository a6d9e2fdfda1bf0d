"""Times the module ibchan beside PyTorch on NCCL, in turns and in the same processes, and checks every result that it times.

    IBCHAN_LIBRARY=lib/libibchan_nccl.so PYTHONPATH=python torchrun --standalone --nproc-per-node 8 scripts/models-vs-pytorch.py

Ranks that share a GPU need MPS, NCCL 2.30 or later in LD_PRELOAD, and NCCL_MULTI_RANK_GPU_ENABLE=1. NCCL then gets as many
blocks as fit. A time is the median of the rounds, each of which is the mean of the ranks.
"""

import argparse
import importlib
import os
import statistics
from collections.abc import Callable
from typing import Any

import ibchan
import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing import assert_close

CALLS, REPLAYS, ROUNDS, EPS = 20, 5, 5, 1e-5
Call = Callable[[], object]


def nccl_options(ranks: int) -> Any:
    """NCCL hangs unless the blocks of all ranks on a GPU are resident together."""
    options = dist.ProcessGroupNCCL.Options()
    options.config.max_ctas = min(64, 128 // -(-ranks // torch.cuda.device_count()))
    return options


def captured(call: Callable[[int], object]) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for i in range(CALLS):
            call(i)
    return graph.replay


def timed(group: dist.ProcessGroup, *calls: Call, repeats: int = REPLAYS) -> list[float]:
    """Returns the microseconds of each call. An untimed one first lines the ranks up."""
    times = torch.zeros(len(calls), ROUNDS)
    for i in range(ROUNDS):
        for j, call in enumerate(calls):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            call()
            start.record()
            for _ in range(repeats):
                call()
            end.record()
            end.synchronize()
            times[j, i] = start.elapsed_time(end) * 1e3 / repeats / group.size()
    total = times.cuda()
    dist.all_reduce(total, group=group)
    return [statistics.median(rounds) for rounds in total.tolist()]


def report(what: str, ours: float, theirs: float) -> float:
    if dist.get_rank() == 0:
        print(f"{what}: {ours:.1f} us, PyTorch {theirs:.1f} us, {theirs / ours:.2f}x", flush=True)
    return theirs / ours


@torch.compile(dynamic=False, fullgraph=True)
def add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    added = x + residual
    return torch.nn.functional.rms_norm(added, weight.shape, weight, EPS), added


def compile_add_norm(hidden: int) -> None:
    """Has one kernel made for any number of tokens but 1, as servers do, and tuned for the most."""
    x, weight = torch.randn(2, 512, hidden, device="cuda", dtype=torch.bfloat16), torch.ones(hidden, device="cuda", dtype=torch.bfloat16)
    inputs = x[0].clone(), x[1].clone()
    for tensor in inputs:
        torch._dynamo.mark_dynamic(tensor, 0)
    add_norm(*inputs, weight)
    add_norm(x[0, :1].clone(), x[1, :1].clone(), weight)


def time_norm(group: dist.ProcessGroup, fused: ibchan.AllReduceNorm, tokens: int) -> float:
    """Both sides take other buffers at each call of a graph. NCCL's allreduce is in place, as PyTorch has it."""
    ranks, hidden = group.size(), fused.hidden
    torch.manual_seed(tokens)
    every = torch.randn(ranks + 1, tokens, hidden, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(hidden, device="cuda", dtype=torch.bfloat16)
    x, residual = ([every[i].clone() for _ in range(CALLS)] for i in (group.rank(), ranks))
    results = {}

    def ours(i: int) -> None:
        results["ours"] = fused(x[i], residual[i], weight, EPS)

    def theirs(i: int) -> None:
        dist.all_reduce(x[i], group=group)
        results["theirs"] = add_norm(x[i], residual[i], weight)

    ours(0)
    theirs(0)
    graphs = captured(ours), captured(theirs)
    times = timed(group, *graphs)
    added = every.double().sum(0)
    want = torch.stack((torch.nn.functional.rms_norm(added, (hidden,), weight.double(), EPS), added))
    for side, replay in zip(("ours", "theirs"), graphs, strict=True):
        x[-1].copy_(every[group.rank()])
        for result in results[side]:
            result.fill_(torch.nan)
        replay()
        error = (torch.stack(results[side]) - want).norm(dim=2) / want.norm(dim=2)
        assert_close(error, torch.zeros_like(error), rtol=0, atol=0.008)
    return report(f"allreduce, add and norm, {ranks} ranks, {tokens} x {hidden}", *(time / CALLS for time in times))


def time_norms(args: argparse.Namespace) -> None:
    for hidden in args.hidden:
        compile_add_norm(hidden)
    waiting = dist.new_group(backend="gloo")
    for ranks in (n for n in (2, 4, 8) if n <= dist.get_world_size()):
        group = dist.group.WORLD
        if ranks < dist.get_world_size():
            group = dist.new_group(list(range(ranks)), pg_options=nccl_options(ranks))
        for hidden in args.hidden if isinstance(group, dist.ProcessGroup) else ():
            assert group is not None
            fused = ibchan.AllReduceNorm(hidden, group=group)
            ratios = [time_norm(group, fused, tokens) for tokens in args.tokens]
            if dist.get_rank() == 0:
                print(f"geometric mean of {ranks} ranks, hidden {hidden}: {statistics.geometric_mean(ratios):.2f}x", flush=True)
        dist.barrier(waiting)


def time_mixed(world: dist.ProcessGroup, reducer: ibchan.MixedReducer, mebibytes: int) -> None:
    """The values are small integers, which bfloat16 holds."""
    ranks, rank = world.size(), world.rank()
    torch.manual_seed(0)
    base = torch.randint(-8, 8, (ranks, (mebibytes << 18) // ranks), device="cuda").float()
    x = base + rank
    ours, theirs = torch.full((2, 1, base.shape[1]), torch.nan, device="cuda")
    times = timed(world, lambda: reducer.reduce_scatter(x, 1, out=ours), lambda: dist.reduce_scatter_tensor(theirs, x))
    for got in ours, theirs:
        assert_close(got[0], base[rank] * ranks + sum(range(ranks)), rtol=0, atol=0)
    report(f"reduce-scatter of {mebibytes} MiB with a bfloat16 wire, {ranks} ranks", *times)


def time_dispatch(world: dist.ProcessGroup, tokens: int) -> None:
    """Every expert returns its rows as they are. The values are small integers, so the sums are exact."""
    plain, hidden, experts, top_k = importlib.import_module("moe-pytorch"), 7168, 256, 8
    torch.manual_seed(world.rank())
    x = torch.randint(-2, 3, (tokens, hidden), device="cuda").bfloat16()
    choices = torch.rand(tokens, experts, device="cuda").topk(top_k).indices
    weights = (torch.randint(0, 2, choices.shape, device="cuda") * 2 - 1).bfloat16()
    dispatcher, routing = ibchan.Dispatcher(experts, top_k, hidden, tokens, packed=True), (choices.int(), weights.float())

    def ours() -> Tensor:
        return dispatcher.combine(dispatcher.dispatch(x, *routing, capacity=2 * tokens * top_k).values)

    def theirs() -> Any:
        rows, route = plain.dispatch(x, choices, experts, regroup=True)
        return plain.combine(rows, weights, route)

    for call in ours, theirs:
        assert_close(call(), x * weights.sum(1, keepdim=True), rtol=0, atol=0)
    report(f"dispatch and combine of {tokens} tokens, {world.size()} ranks", *timed(world, ours, theirs, repeats=3))
    dispatcher.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["norm", "mixed", "moe"], nargs="+", default=["norm", "mixed", "moe"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 64, 256, 512], help="of the norm")
    parser.add_argument("--hidden", type=int, nargs="+", default=[4096, 8192], help="of the norm")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ or "IBCHAN_LIBRARY" not in os.environ:
        parser.error("start it with torchrun, and set IBCHAN_LIBRARY")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl", pg_options=nccl_options(int(os.environ["LOCAL_WORLD_SIZE"])))
    world = dist.group.WORLD
    assert world is not None
    if "norm" in args.only:
        time_norms(args)
    if "mixed" in args.only:
        reducer = ibchan.MixedReducer()
        for mebibytes in 16, 256:
            time_mixed(world, reducer, mebibytes)
    if "moe" in args.only:
        for tokens in 128, 4096:
            time_dispatch(world, tokens)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
