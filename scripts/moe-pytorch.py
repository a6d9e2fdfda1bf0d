"""Times expert dispatch and combine in plain PyTorch: a permute and all_to_all_single, there and back.

It is the peer of `ibchan bench dispatch_combine`, with the same routing statistics, layout of the experts' rows and way of
timing. Start it with torchrun or scripts/shaped-hosts.

With --cpu it uses gloo and no GPU, which tests only the script.
"""

import argparse
import os
import statistics
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass
class Route:
    """What a combine needs of its dispatch."""

    sent: list[int]
    received: list[int]
    # These are the permutations before and after the exchange.
    by_expert: torch.Tensor
    by_local_expert: torch.Tensor | None
    counts: torch.Tensor


def exchange(rows: torch.Tensor, received: list[int], sent: list[int]) -> torch.Tensor:
    out = rows.new_empty(sum(received), rows.shape[1])
    dist.all_to_all_single(out, rows, received, sent)
    return out


def inverse(order: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def dispatch(tokens: torch.Tensor, choices: torch.Tensor, experts: int, regroup: bool) -> tuple[torch.Tensor, Route]:
    """Returns the rows by local expert or, without regroup, still by source rank."""
    size, flat = dist.get_world_size(), choices.flatten()
    counts = flat.new_zeros(2, experts)
    counts[0].scatter_add_(0, flat, torch.ones_like(flat))
    dist.all_to_all_single(counts[1], counts[0])
    by_expert = flat.argsort(stable=True)
    rows = tokens.index_select(0, by_expert // choices.shape[1])
    sent, received = counts.view(2, size, -1).sum(2).tolist()  # The host waits here.
    rows = exchange(rows, received, sent)
    route = Route(sent, received, by_expert, None, counts[1].view(size, -1).sum(0))
    if not regroup:
        return rows, route
    local = torch.arange(experts, device=flat.device) % (experts // size)
    route.by_local_expert = local.repeat_interleave(counts[1], output_size=len(rows)).argsort(stable=True)
    return rows.index_select(0, route.by_local_expert), route


def combine(rows: torch.Tensor, weights: torch.Tensor, route: Route) -> torch.Tensor:
    if route.by_local_expert is not None:
        rows = rows.index_select(0, inverse(route.by_local_expert))
    rows = exchange(rows, route.sent, route.received).index_select(0, inverse(route.by_expert))
    return torch.bmm(weights.unsqueeze(1), rows.view(*weights.shape, -1)).squeeze(1)


def check(tokens: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor, experts: int) -> None:
    """Has expert e multiply by e % 3 + 1. All values are small integers, so the sums are exact."""
    rows, route = dispatch(tokens, choices, experts, regroup=True)
    mine = torch.arange(len(route.counts), device=rows.device) + dist.get_rank() * len(route.counts)
    got = combine(rows * (mine % 3 + 1).repeat_interleave(route.counts).unsqueeze(1).to(rows.dtype), weights, route)
    if not torch.equal(got.float(), tokens.float() * (weights.float() * (choices % 3 + 1)).sum(1, keepdim=True)):
        raise AssertionError(f"the result is wrong on rank {dist.get_rank()}")


def measure(args: argparse.Namespace, count: int, iters: int, device: torch.device) -> list[float]:
    """Returns the microseconds of a dispatch and a combine, with and without regrouping. A round's time is the ranks' mean."""
    tokens = torch.randint(-2, 3, (count, args.hidden), device=device).bfloat16()
    choices = torch.rand(count, args.experts, device=device).topk(args.top_k).indices
    weights = (torch.randint(0, 2, choices.shape, device=device) * 2 - 1).bfloat16()
    check(tokens, choices, weights, args.experts)

    def wait() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def one_round(regroup: bool) -> float:
        dist.all_reduce(torch.zeros(1, device=device))
        start = wait()
        for _ in range(iters):
            rows, route = dispatch(tokens, choices, args.experts, regroup)
            combine(rows, weights, route)
        seconds = torch.tensor([wait() - start], device=device)
        dist.all_reduce(seconds)
        return seconds.item() * 1e6 / iters / dist.get_world_size()

    return [statistics.median(one_round(regroup) for _ in range(args.rounds)) for regroup in (True, False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 4096], help="of each rank")
    parser.add_argument("--iters", type=int, nargs="+", default=[20, 20], help="in a round, for each number of tokens")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--experts", type=int, default=256)
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--cpu", action="store_true", help="use gloo and no GPU")
    args = parser.parse_args()
    if "IBCHAN_RANK" in os.environ:
        rank, size, address = int(os.environ["IBCHAN_RANK"]), int(os.environ["IBCHAN_SIZE"]), f"tcp://{os.environ['IBCHAN_ADDR']}"
    elif "RANK" in os.environ:
        rank, size, address = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), "env://"
    else:
        parser.error("start it with torchrun or scripts/shaped-hosts")
    if args.experts % size != 0 or len(args.iters) != len(args.tokens):
        parser.error("the experts must divide among the ranks, and --iters must be as long as --tokens")
    device = torch.device("cpu")
    if not args.cpu:
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if args.cpu else "nccl", address, rank=rank, world_size=size)
    torch.manual_seed(rank)
    for count, iters in zip(args.tokens, args.iters, strict=True):
        whole, ungrouped = measure(args, count, iters, device)
        if rank == 0:
            print(f"{count} tokens: {whole:.0f} us, or {ungrouped:.0f} us with the rows left by source rank", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
