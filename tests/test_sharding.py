"""DTensor, on two gloo ranks. The test runs this file as each rank."""

import copy
import itertools
import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
from operands import E4M3, FP32, integers, scales
from torch import distributed, nn

import streamk

pytestmark = pytest.mark.skipif(not distributed.is_available(), reason="needs torch.distributed")


def test_two_ranks(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    env = os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)}
    commands = [[sys.executable, __file__, str(rank), tmp_path / "store"] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=env) for command in commands]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def parallel(model, mesh, **how):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(copy.deepcopy(model), mesh, plan, **how)


def mlp():
    return nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 32))


def check_training(mesh):
    """Forward and backward, the only traffic is torch's own: one all-reduce each way."""
    stock = mlp()
    x = torch.randn(2, 3, 32, requires_grad=True)
    y = stock(x)
    wanted = y, *torch.autograd.grad(y.square().sum(), (x, *stock.parameters()))
    first = parallel(streamk.nn.convert(copy.deepcopy(stock)), mesh)
    later = streamk.nn.convert(parallel(stock, mesh))
    # Compiled first, so that the rules have to be registered while it traces.
    for model in torch.compile(first, backend="aot_eager", fullgraph=True), first, later:
        y = model(x)
        for_x, *rest = torch.autograd.grad(y.square().sum(), (x, *model.parameters()))
        torch.testing.assert_close((y + 0, for_x, *(each.full_tensor() for each in rest)), wanted)
    with CommDebugMode() as traffic:
        first(x).sum().backward()
    assert traffic.get_comm_counts() == {torch.ops.c10d_functional.all_reduce: 2}


@torch.no_grad()
def check_fp8_layers(mesh):
    with pytest.raises(ValueError, match="weight of 0 is a DTensor"):
        streamk.nn.convert(parallel(mlp(), mesh), E4M3)
    x = torch.randn(3, 32)
    for block, activations in ((1, -1), False), ((128, 128), False), ((128, 128), True):
        whole = streamk.nn.convert(mlp(), E4M3, block=block, activations=activations)
        # Gloo cannot send FP8, so each rank cuts its shard from its own copy.
        model = parallel(whole, mesh, src_data_rank=None)
        with CommDebugMode() as traffic:
            torch.testing.assert_close(model(x) + 0, whole(x))
        assert traffic.get_total_counts() == 1


def check_every_placement(mesh):
    """Whatever the operands' placements, the result is that of one device."""
    (m, n), replicated = (6, 10), Replicate()
    for k, granularity, activation in [
        (256, "1x128", None),
        (300, "128x128", None),
        (256, "line", "relu"),
        (256, "tensor", "swiglu"),
    ]:
        columns = n // 2 if activation == "swiglu" else n
        shapes = {"a": (m, k), "b": (k, n), "bias": (1, n), "residual": (m, columns)}
        tensors = {name: integers(shape, FP32) for name, shape in shapes.items()}
        tensors["scale_a"] = scales(granularity, m, k)[0]
        tensors["scale_b"] = scales(granularity, n, k)[0].T
        wanted = streamk.matmul(**tensors, activation=activation, beta=2)
        for a, b in itertools.product([replicated, Shard(0), Shard(1)], repeat=2):
            sharded = {
                name: distribute_tensor(
                    each.contiguous(), mesh, [{"a": a, "b": b}.get(name, replicated)]
                )
                for name, each in tensors.items()
            }
            c = streamk.matmul(**sharded, activation=activation, beta=2)
            torch.testing.assert_close(c.full_tensor(), wanted)


def check_batches(mesh):
    """A batch divides with no traffic, and any other placement is still right."""
    for shapes in (
        [(4, 6, 8), (4, 8, 2)],
        [(6, 8), (4, 8, 2)],
        [(2, 1, 6, 8), (4, 8, 2)],
        [(8,), (4, 8, 2)],
    ):
        a, b = (torch.randn(shape) for shape in shapes)
        bias = torch.randn(4, 1, 2)
        wanted = streamk.matmul(a, b, bias=bias)
        for places in itertools.product(
            *([Replicate(), *map(Shard, range(x.ndim))] for x in (a, b))
        ):
            left, right = (
                distribute_tensor(x, mesh, [p]) for x, p in zip((a, b), places, strict=True)
            )
            c = streamk.matmul(left, right, bias=distribute_tensor(bias, mesh, [Replicate()]))
            torch.testing.assert_close(c.full_tensor(), wanted)
    a, b = (distribute_tensor(torch.randn(4, 6, 6), mesh, [Shard(0)]) for _ in range(2))
    with CommDebugMode() as traffic:
        assert streamk.matmul(a, b).placements == (Shard(0),)
    assert traffic.get_total_counts() == 0
    with pytest.raises(TypeError, match="takes no DTensor"):
        streamk.grouped_matmul(torch.ones(4, 6), b, torch.arange(4, dtype=torch.int32))


def check_invariance(mesh):
    x, w = torch.randn(2048, 512), torch.randn(512, 64)
    for places in itertools.product([Shard(0), Shard(1)], repeat=2):
        rows = []
        for m in 2, 2048:
            a, b = (
                distribute_tensor(t, mesh, [p]) for t, p in zip((x[:m], w), places, strict=True)
            )
            rows.append(streamk.matmul(a, b, batch_invariant=True).full_tensor()[:2])
        assert torch.equal(*rows), places


def check_the_rule_follows_the_options(mesh):
    a, b = torch.randn(4, 8), torch.randn(8, 4)
    left, right = distribute_tensor(a, mesh, [Shard(1)]), distribute_tensor(b, mesh, [Shard(0)])
    assert streamk.matmul(left, right).placements[0].is_partial()
    relu = streamk.matmul(left, right, activation="relu")
    torch.testing.assert_close(relu.full_tensor(), (a @ b).relu())
    assert not streamk.matmul(left, right, out_dtype=E4M3).placements[0].is_partial()


def check_gradients_of_an_activation(mesh):
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(4, 3, 8), (8, 6)]]
    wanted = torch.autograd.grad(streamk.matmul(*leaves, activation="silu").sum(), leaves)
    for places in (Shard(0), Replicate()), (Replicate(), Shard(1)):
        pairs = zip(leaves, places, strict=True)
        sharded = [distribute_tensor(each, mesh, [place]) for each, place in pairs]
        found = torch.autograd.grad(streamk.matmul(*sharded, activation="silu").sum(), sharded)
        torch.testing.assert_close([each.full_tensor() for each in found], wanted)
    with pytest.raises(NotImplementedError, match="quantize cannot be differentiated"):
        streamk.quantize(sharded[1], block=(-1, 1))[1].sum().backward()


if __name__ == "__main__":
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    rank, store = int(sys.argv[1]), f"file://{sys.argv[2]}"
    distributed.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    check_training(mesh)
    check_fp8_layers(mesh)
    check_every_placement(mesh)
    check_batches(mesh)
    check_invariance(mesh)
    check_the_rule_follows_the_options(mesh)
    check_gradients_of_an_activation(mesh)
    distributed.destroy_process_group()
