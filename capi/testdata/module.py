"""Checks each call of the module ibchan against what every rank can work out for itself. Start it with torchrun."""

import os
from collections.abc import Callable

import ibchan
import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing import assert_close

torch.cuda.set_device(0)
torch.set_default_device("cuda")
dist.init_process_group("gloo" if "IBCHAN_LIBRARY" in os.environ else "nccl")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
torch.manual_seed(1)


def same(got: Tensor, want: Tensor) -> None:
    assert_close(got, want, rtol=0, atol=0)


def refused(text: str, call: Callable[[], object]) -> None:
    try:
        call()
    except ValueError as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"nothing refused {text}")


def check_norm() -> None:
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        fused = ibchan.AllReduceNorm(520, dtype)
        x, residual, weight = torch.randn(RANKS, 2, 70, 520, dtype=dtype), torch.randn(2, 70, 520, dtype=dtype), torch.randn(520, dtype=dtype)
        want = sum(x[1:].float(), x[0].float()).to(dtype) + residual
        out, added = fused(x[RANK], residual, weight, 0.25)
        same(added, want)
        assert_close(out, torch.nn.functional.rms_norm(want.double(), (520,), weight.double(), 0.25).to(dtype))
        one, its_residual = x[RANK, 1, 69].clone(), residual[1, 69].clone()
        fused(one, its_residual, weight, 0.25, inplace=True)
        same(torch.stack((one, its_residual)), torch.stack((out[1, 69], added[1, 69])))
        assert fused(x[RANK, 0, :0], residual[0, :0], weight, 0.25)[0].shape == (0, 520)
    refused("weight is torch.float32 (8,)", lambda: fused(one, one, weight[:8], 0))
    refused("is not contiguous", lambda: fused(x[0, :, :2], x[0, :, :2], weight, 0))
    refused("on cpu", lambda: fused(one, one.cpu(), weight, 0))
    refused("overlaps", lambda: fused(one, one, weight, 0, inplace=True))
    refused("a multiple of 8", lambda: ibchan.AllReduceNorm(12))
    fused.check()
    fused.close()
    refused("destroyed", lambda: fused(one, one, weight, 0))


def check_mixed() -> None:
    reducer, x = ibchan.MixedReducer(), torch.randint(-30, 30, (RANKS, RANKS * 3, 1000)).float()
    same(reducer.all_reduce(x[RANK], "nearest"), x.sum(0))
    refused("the rounding is False", lambda: reducer.all_reduce(x[RANK], False))
    assert_close(reducer.reduce_scatter(x[RANK].bfloat16(), None, average=True), x.mean(0).chunk(RANKS)[RANK])
    # This lies a quarter of the way between two bfloat16 values, and a rank does not round its own.
    between = torch.full((RANKS * 100_000,), 1 + 2**-9)
    same(reducer.reduce_scatter(between, "nearest"), torch.full((100_000,), RANKS + 2**-9))
    seeded = reducer.reduce_scatter(between, 2**40 + 5)
    assert_close(seeded.double().mean().item(), RANKS * (1 + 2**-9), rtol=0, atol=2**-13)
    same(reducer.reduce_scatter(between, torch.tensor(2**40 + 5)), seeded)
    assert not torch.equal(reducer.reduce_scatter(between, 5), seeded)


def check_dispatch(fp8: bool, packed: bool) -> None:
    tokens, local, hidden = 9, 2, 256
    dispatcher = ibchan.Dispatcher(RANKS * local, 3, hidden, tokens, fp8=fp8, packed=packed)
    x, weights = torch.randn(RANKS, tokens, hidden).bfloat16(), torch.rand(RANKS, tokens, 3)
    experts = torch.randint(-1, RANKS * local, (RANKS, tokens, 3), dtype=torch.int32)
    want = [x[(experts == RANK * local + e).nonzero(as_tuple=True)[:2]].float() for e in range(local)]
    if packed:
        dispatcher.dispatch_send(x[RANK], experts[RANK], weights[RANK])
        got = dispatcher.dispatch_recv(sum(map(len, want)))
    else:
        got = dispatcher.dispatch(x[RANK], experts[RANK], weights[RANK], RANKS * tokens * 3)
    assert got.counts.tolist() == [len(rows) for rows in want]
    values = got.values.float()
    if got.scales is not None:
        values *= got.scales.repeat_interleave(128, -1)
    rows = values if packed else torch.cat([values[e, : len(want[e])] for e in range(local)])
    assert_close(rows, torch.cat(want), rtol=fp8 / 15, atol=fp8 / 1000)
    if packed:
        dispatcher.combine_send(values.bfloat16())
    combined = dispatcher.combine_recv() if packed else dispatcher.combine(values.bfloat16())
    total = (weights[RANK] * (experts[RANK] >= 0)).sum(1, keepdim=True)
    assert_close(combined.float(), x[RANK] * total, rtol=0.08 if fp8 else 0.02, atol=0.005)
    dispatcher.close()


def check_all_to_all() -> None:
    counts, x = torch.randint(0, 5, (RANKS, RANKS), dtype=torch.int32), torch.randn(RANKS, 4 * RANKS, 12)
    out, received = ibchan.AllToAll(12, torch.float32, 4 * RANKS)(x[RANK], counts[RANK], 4 * RANKS)
    want = torch.cat([x[r, int(counts[r, :RANK].sum()) :][: int(counts[r, RANK])] for r in range(RANKS)])
    same(received, counts[:, RANK])
    same(out[: len(want)], want)


check_norm()
with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
    check_mixed()
check_dispatch(fp8=False, packed=False)
check_dispatch(fp8=True, packed=True)
check_all_to_all()
dist.destroy_process_group()
print("passed")
