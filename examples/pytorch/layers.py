"""A tensor-parallel decoder block and an expert-parallel MoE layer on the module ibchan, each checked against plain PyTorch.

Both run eagerly, and then from a CUDA graph on new input.

    pip install ./python
    IBCHAN_LIBRARY=lib/libibchan_nccl.so torchrun --standalone --nproc-per-node 2 examples/pytorch/layers.py
"""

import os
from collections.abc import Callable

import ibchan
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

HIDDEN, HEAD, WIDE, TOKENS, EPS = 1024, 64, 2048, 48, 1e-5
EXPERTS, TOP_K, EXPERT_WIDE = 16, 4, 256

# It takes a partial result, the residual and the norm's weight, and returns the norm and the new residual.
AddNorm = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def random(seed: int, *shape: int) -> Tensor:
    """Returns the same weights on every rank, of a size that keeps products near 1."""
    values = torch.randn(shape, device="cuda", generator=torch.Generator("cuda").manual_seed(seed))
    return values.div(shape[-1] ** 0.5).bfloat16()


class DecoderBlock:
    """A rank has its part of the heads and of the MLP, so each of the two ends in a sum over the ranks."""

    def __init__(self, add_norm: AddNorm, rank: int = 0, ranks: int = 1) -> None:
        self.add_norm = add_norm
        self.qkv = random(1, 3, HIDDEN, HIDDEN).chunk(ranks, 1)[rank].flatten(0, 1)
        self.out = random(2, HIDDEN, HIDDEN).chunk(ranks, 1)[rank]
        self.up = random(3, WIDE, HIDDEN).chunk(ranks, 0)[rank]
        self.down = random(4, HIDDEN, WIDE).chunk(ranks, 1)[rank]
        self.norm_weights = 1 + 8 * random(5, 2, HIDDEN)

    def __call__(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Takes normalized tokens, and returns them as the next block needs them."""
        q, k, v = functional.linear(x, self.qkv).view(1, len(x), 3, -1, HEAD).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(len(x), -1)
        x, residual = self.add_norm(functional.linear(heads, self.out), residual, self.norm_weights[0])
        partial = functional.linear(functional.silu(functional.linear(x, self.up)), self.down)
        return self.add_norm(partial, residual, self.norm_weights[1])


def plain_add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    added = x + residual
    return functional.rms_norm(added, (HIDDEN,), weight, EPS), added


class MoE:
    """Each rank has tokens of its own, and runs its experts for all ranks' tokens."""

    def __init__(self, rank: int, ranks: int) -> None:
        self.router = random(6, EXPERTS, HIDDEN)
        self.up, self.down = random(7, EXPERTS, EXPERT_WIDE, HIDDEN), random(8, EXPERTS, HIDDEN, EXPERT_WIDE)
        self.dispatcher = ibchan.Dispatcher(EXPERTS, TOP_K, HIDDEN, max_tokens=TOKENS)
        self.mine = slice(rank * EXPERTS // ranks, (rank + 1) * EXPERTS // ranks)
        self.capacity = ranks * TOKENS  # Every token may name the same expert.

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores, experts = functional.linear(x, self.router).float().topk(TOP_K)
        return experts, scores.softmax(-1)

    def run_experts(self, rows: Tensor, which: slice) -> Tensor:
        return functional.silu(rows @ self.up[which].mT) @ self.down[which].mT

    def __call__(self, x: Tensor) -> Tensor:
        experts, weights = self.route(x)
        received = self.dispatcher.dispatch(x, experts.int(), weights, self.capacity)
        # This also computes the rows that got no token. A grouped GEMM would skip them, by received.counts.
        return self.dispatcher.combine(self.run_experts(received.values, self.mine))

    def plain(self, x: Tensor) -> Tensor:
        """Runs every expert on this rank's tokens."""
        experts, weights = self.route(x)
        results = self.run_experts(x, slice(None))[experts, torch.arange(len(x), device=x.device).unsqueeze(1)]
        return (results * weights.unsqueeze(2)).sum(1).bfloat16()


def compare(name: str, layer: Callable[[Tensor], Tensor], plain: Callable[[Tensor], Tensor], seed: int) -> None:
    def error_of(got: Tensor) -> float:
        want = plain(x).float()
        return float((got - want).norm() / want.norm())

    torch.manual_seed(seed)
    x = torch.randn(TOKENS, HIDDEN, device="cuda", dtype=torch.bfloat16)
    eager = error_of(layer(x))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x)
    x.normal_()
    graph.replay()
    replayed = error_of(out)
    if not (eager < 0.01 and replayed < 0.01):  # bfloat16 has under three digits.
        raise AssertionError(f"{name} is off by {eager} eagerly, and by {replayed} in a graph")
    if dist.get_rank() == 0:
        print(f"{name} matches plain PyTorch, to {eager:.4f} eagerly and {replayed:.4f} in a graph", flush=True)


def main() -> None:
    if "LOCAL_RANK" not in os.environ or not torch.cuda.is_available():
        raise SystemExit("start it with torchrun, on a host with a GPU")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo" if "IBCHAN_LIBRARY" in os.environ else "nccl")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if EXPERTS % ranks != 0:
        raise SystemExit(f"the {EXPERTS} experts and heads do not divide among {ranks} ranks")

    fused = ibchan.AllReduceNorm(HIDDEN)
    block, whole = DecoderBlock(lambda x, residual, weight: fused(x, residual, weight, EPS), rank, ranks), DecoderBlock(plain_add_norm)
    compare("the decoder block", lambda x: torch.cat(block(x, x / 2)), lambda x: torch.cat(whole(x, x / 2)), seed=0)
    moe = MoE(rank, ranks)
    compare("the MoE layer", moe, moe.plain, seed=rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
