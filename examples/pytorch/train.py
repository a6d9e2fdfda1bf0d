"""Runs unmodified PyTorch on whichever library stands behind its "nccl" backend.

It checks each collective, and then trains a small model with DDP and with FSDP to the losses that one
process reaches. With ibchan preloaded it also checks that ibchan carried the traffic.

    LD_PRELOAD=$PWD/lib/libibchan_nccl.so torchrun --standalone --nproc-per-node 2 examples/pytorch/train.py

With --cpu it uses gloo and no GPU, which tests only the script. Do not preload ibchan then.
"""

import argparse
import ctypes
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

WIDTH, BATCH, STEPS = 1024, 64, 30


def carried_bytes() -> int | None:
    """Returns the bytes that ibchan has sent from this process, or None if it is not loaded."""
    get = getattr(ctypes.CDLL(None), "ibchanGetCounters", None)
    if get is None:
        return None
    blocks, sent = ctypes.c_uint64(), ctypes.c_uint64()
    if get(ctypes.byref(blocks), ctypes.byref(sent)) != 0:
        raise RuntimeError("ibchanGetCounters failed")
    return sent.value


def check_collectives(device: torch.device) -> None:
    rank, size, count = dist.get_rank(), dist.get_world_size(), 100_003

    def values(of: int) -> torch.Tensor:
        return (torch.arange(size * count, device=device) % 251 * (of + 1) + of).float()

    def part(whole: torch.Tensor, of: int) -> torch.Tensor:
        return whole[of * count : (of + 1) * count]

    def expect(name: str, want: torch.Tensor, call: Callable[[torch.Tensor], object]) -> None:
        got = torch.full_like(want, -1)
        call(got)
        if not torch.equal(got, want):
            raise AssertionError(f"{name} is wrong on rank {rank}")

    def pass_on(got: torch.Tensor) -> None:
        ops = [dist.P2POp(dist.isend, mine, (rank + 1) % size), dist.P2POp(dist.irecv, got, (rank - 1) % size)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()

    def send_back(got: torch.Tensor) -> None:
        if rank == 1:
            dist.send(got.copy_(mine), 0)
        elif rank == 0:
            dist.recv(got, 1)
        else:
            got.copy_(values(1))

    mine, everyone = values(rank), [values(r) for r in range(size)]
    total = torch.stack(everyone).sum(0)
    expect("all_reduce", total, lambda got: dist.all_reduce(got.copy_(mine)))
    expect("reduce_scatter_tensor", part(total, rank), lambda got: dist.reduce_scatter_tensor(got, mine))
    expect("all_gather_into_tensor", torch.cat(everyone), lambda got: dist.all_gather_into_tensor(got, mine))
    expect("broadcast", everyone[1], lambda got: dist.broadcast(got.copy_(mine), 1))
    expect("all_to_all_single", torch.cat([part(v, rank) for v in everyone]), lambda got: dist.all_to_all_single(got, mine))
    expect("batch_isend_irecv", everyone[rank - 1], pass_on)
    expect("send and recv", everyone[1], send_back)


def new_model(device: torch.device) -> nn.Sequential:
    torch.manual_seed(1)
    layers = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    return nn.Sequential(*layers, nn.Linear(WIDTH, 1)).to(device)


def sharded(model: nn.Sequential, device: torch.device) -> nn.Module:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for layer in model:
        if isinstance(layer, nn.Linear):
            fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def train(model: nn.Module, device: torch.device, rank: int, size: int) -> tuple[torch.Tensor, float]:
    """Returns each step's loss on this rank's share of the batch, and the median seconds of a step."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    random = torch.Generator().manual_seed(2)
    losses, times = [], []
    for _ in range(STEPS):
        inputs = (torch.randn(BATCH, WIDTH, generator=random) + 1)[rank::size].to(device)
        start = time.perf_counter()
        loss = nn.functional.mse_loss(model(inputs), inputs[:, :8].mean(1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # This waits for the step.
        times.append(time.perf_counter() - start)
    return torch.tensor(losses, device=device), statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true", help="use gloo and no GPU")
    device = torch.device("cpu")
    if not parser.parse_args().cpu:
        if not torch.cuda.is_available():
            parser.error("PyTorch finds no GPU, which ibchan's C library needs")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    if size < 2 or BATCH % size != 0:
        parser.error(f"it takes 2 or more ranks that divide a batch of {BATCH}, not {size}")
    before = carried_bytes()

    def report(what: str) -> None:
        nonlocal before
        now = carried_bytes()
        if now is not None and before is not None:
            if now <= before:
                raise AssertionError(f"ibchan is loaded, but sent nothing in this step: {what}")
            what += f"; ibchan sent {now - before} bytes"
        before = now
        if rank == 0:
            print(what, flush=True)

    check_collectives(device)
    report("collectives are right")
    want, _ = train(new_model(device), device, 0, 1)
    wrappers: dict[str, Callable[[nn.Sequential], nn.Module]] = {
        "DDP": nn.parallel.DistributedDataParallel,
        "FSDP": lambda model: sharded(model, device),
    }
    for name, wrap in wrappers.items():
        losses, seconds = train(wrap(new_model(device)), device, rank, size)
        dist.all_reduce(losses)
        torch.testing.assert_close(losses / size, want, rtol=1e-4, atol=1e-6)
        report(f"{name}: loss {want[0]:.4f} to {want[-1]:.4f} as in one process, {seconds * 1e3:.2f} ms a step")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
