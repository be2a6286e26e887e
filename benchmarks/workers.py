"""Time two one-thread workers beside a hand-written DDP loop, and beside one worker.

Run it as `python benchmarks/workers.py`. Starting the processes is not timed.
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
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from workloads import CLASSES, Workload, mlp

HEAVY = Workload(lambda: mlp(512, 1024, 1024, CLASSES), (512,), 16_384, 2_048, signal=0.1)
EPOCHS = 3


def work(rank: int, meeting: str) -> None:
    torch.set_num_threads(1)
    x, y = map(torch.from_numpy, HEAVY.data())
    alone = compiled(HEAVY.module())  # Before there is a group for it to join.
    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
    together, ddp = compiled(HEAVY.module()), DistributedDataParallel(HEAVY.module())
    optimizer = torch.optim.Adam(ddp.parameters(), fused=True)
    order = torch.Generator().manual_seed(0)

    def by_hand() -> None:
        rows_seen = torch.cat([torch.randperm(len(x), generator=order) for _ in range(EPOCHS)])
        for rows in rows_seen[rank::2].split(HEAVY.batch_size // 2):
            optimizer.zero_grad()
            F.cross_entropy(ddp(x[rows]), y[rows]).backward()
            optimizer.step()

    def on_one_worker() -> None:
        if rank == 0:
            alone.fit(x, y, HEAVY.batch_size, EPOCHS, verbose=0)
        dist.barrier()

    calls = {
        "DDP by hand": by_hand,
        "fit, 2 workers": partial(together.fit, x, y, HEAVY.batch_size, EPOCHS, verbose=0),
        "fit, 1 worker": on_one_worker,
    }
    times = take_turns(calls, 7)
    if rank == 0:
        for name, module in zip(times, (ddp.module, together.module, alone.module), strict=True):
            step = statistics.median(times[name]) / HEAVY.steps / EPOCHS * 1e3
            print(f"{name:16}{step:7.0f} ms a step, loss {F.cross_entropy(module(x), y):.4f}")
        print(f"Time against DDP by hand: {ratio(times['fit, 2 workers'], times['DDP by hand'])}")
        print(f"Speed against 1 worker:   {ratio(times['fit, 1 worker'], times['fit, 2 workers'])}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (f"{folder}/meeting",), nprocs=2)
