import os
import random

import numpy as np
import torch

import kerastorch as kt


def test_one_seed_repeats_python_numpy_and_torch_and_another_does_not():
    def draws(seed):
        kt.set_random_seed(seed)
        return np.array([random.random(), np.random.rand(), torch.rand(()).item()])

    assert (draws(2**40) == draws(2**40)).all()
    assert (draws(1) != draws(2)).all()


def test_deterministic_asks_torch_and_cudnn_for_repeatable_kernels(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.deterministic
    try:
        cudnn.benchmark = True
        kt.set_random_seed(0, deterministic=True)
        assert torch.are_deterministic_algorithms_enabled()
        assert (cudnn.benchmark, cudnn.deterministic) == (False, True)
        assert "CUBLAS_WORKSPACE_CONFIG" in os.environ
    finally:
        torch.use_deterministic_algorithms(False)
        cudnn.benchmark, cudnn.deterministic = before
