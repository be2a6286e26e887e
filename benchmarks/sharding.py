"""Two sharded one-thread workers: their memory beside DDP's, and their time beside FSDP2 by hand.

Run it as `python benchmarks/sharding.py`. Starting the processes is not timed.
"""

import os
import statistics
import sys
import tempfile
from functools import partial

import torch
import torch.distributed as dist
from loop import compiled, ratio
from peers import take_turns
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from workloads import CLASSES, Workload, mlp

import kerastorch as kt

HEAVY = Workload(lambda: mlp(512, *[1024] * 4, CLASSES), (512,), 8_192, 512, signal=0.1)
ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 9


def megabytes(model: kt.Model) -> float:
    """Count the memory behind this worker's weights and optimizer state, padding included."""
    state = [value for one in model.optimizer.state.values() for value in one.values()]
    tensors = [getattr(one, "_local_tensor", one) for one in (*model.module.parameters(), *state)]
    storages = {one.untyped_storage().data_ptr(): one.untyped_storage() for one in tensors}
    return sum(storage.nbytes() for storage in storages.values()) / 1e6


def work(rank: int, meeting: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
    x, y = map(torch.from_numpy, HEAVY.data())
    whole, sharded = compiled(HEAVY.module()), kt.Model(HEAVY.module(), "cpu", shard=True)
    sharded.compile("adam", "cross_entropy")
    net, mesh = HEAVY.module(), init_device_mesh("cpu", (2,))
    for layer in net:
        if isinstance(layer, torch.nn.Linear):
            fully_shard(layer, mesh=mesh)
    fully_shard(net, mesh=mesh)
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    order = torch.Generator().manual_seed(0)

    def by_hand() -> None:
        for rows in torch.randperm(len(x), generator=order)[rank::2].split(HEAVY.batch_size // 2):
            optimizer.zero_grad()
            F.cross_entropy(net(x[rows]), y[rows]).backward()
            optimizer.step()

    calls = {
        "FSDP2 by hand": by_hand,
        "fit, sharded": partial(sharded.fit, x, y, HEAVY.batch_size, verbose=0),
        "fit, DDP": partial(whole.fit, x, y, HEAVY.batch_size, verbose=0),
    }
    times = take_turns(calls, ROUNDS)
    with torch.no_grad():
        losses = [F.cross_entropy(one(x), y) for one in (net, sharded.module, whole.module)]
    held = [0.0, 0.0]
    dist.all_gather_object(held, megabytes(sharded))
    if rank == 0:
        for name, loss in zip(times, losses, strict=True):
            step = statistics.median(times[name]) / HEAVY.steps * 1e3
            print(f"{name:16}{step:7.0f} ms a step, loss {loss:.4f}")
        ours = times["fit, sharded"]
        print(f"Time against FSDP2 by hand: {ratio(ours, times['FSDP2 by hand'])}")
        print(f"Time against DDP:           {ratio(ours, times['fit, DDP'])}")
        print(
            f"Weights and optimizer state on the fuller worker: {max(held):.1f} MB, against "
            f"{megabytes(whole):.1f} MB with DDP: {max(held) / megabytes(whole):.2f}x"
        )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (f"{folder}/meeting",), nprocs=2)
