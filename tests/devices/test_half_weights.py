"""Training a module that comes in bfloat16 or float16, as checkpoints often do."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import kerastorch as kt

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def network(dtype):
    torch.manual_seed(0)
    layers = nn.Embedding(9, 32), nn.LayerNorm(32), nn.Linear(32, 32), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32, 3)).to(dtype)


def compiled(module, **options):
    model = kt.Model(module)
    model.compile("adamw", "cross_entropy", learning_rate=2e-5, **options)
    return model


X, Y = torch.arange(18)[:, None] % 9, torch.arange(18) % 3


def fit(model, epochs=1, callbacks=()):
    model.fit(X, Y, 6, epochs, 0, list(callbacks), shuffle=False)
    return model.module.state_dict()


def dtypes(module):
    return {parameter.dtype for parameter in module.parameters()}


@halves
def test_half_weights_train_as_in_a_plain_float32_loop(dtype):
    reference = network(dtype).float()
    optimizer = torch.optim.AdamW(reference.parameters(), 2e-5)
    for x, y in zip(X.split(6), Y.split(6), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(reference(x), y).backward()
        optimizer.step()
    trained = fit(compiled(network(dtype)))
    torch.testing.assert_close(
        trained, reference.state_dict(), rtol=0, atol=1e-6, check_device=False
    )


@halves
@pytest.mark.parametrize("part", [0, 5], ids=["embedding", "head"])
def test_a_frozen_base_stays_half_and_every_trainable_weight_moves(dtype, part, tmp_path):
    model = compiled(net := network(dtype))
    model.freeze()  # After compile, which must therefore not widen anything.
    model.unfreeze(str(part))
    before = net[part].weight.clone()
    fit(model)

    assert dtypes(net[2]) == {dtype}
    assert net[part].weight.isfinite().all()
    assert (net[part].weight != before).float().mean() > 0.98
    expected = model.predict(X, verbose=0)
    np.testing.assert_array_equal(model(X).detach().float().cpu(), expected)
    model.summary(X, print_fn=len)
    model.save(tmp_path / "model.h5")
    in_place = kt.Model(network(dtype))
    in_place.load(tmp_path / "model.h5")
    others = [kt.load_model(tmp_path / "model.h5"), pickle.loads(pickle.dumps(model)), in_place]
    for other in (*others, kt.Model(net)):
        np.testing.assert_array_equal(other.predict(X, verbose=0), expected)
    trained = fit(model)
    for other in others:
        torch.testing.assert_close(fit(other), trained, rtol=0, atol=0)


@halves
@pytest.mark.parametrize("thaws", [False, True])
def test_a_run_from_half_weights_resumes_to_the_same_bits(dtype, thaws, tmp_path):
    def run(crash_at=None):
        def end(epoch, logs):
            model.unfreeze()
            if epoch == crash_at:
                raise InterruptedError

        model = compiled(network(dtype))
        if thaws:
            model.freeze("0", "1", "2")
        backup = kt.callbacks.BackupAndRestore(tmp_path)
        return fit(model, 4, [backup, kt.callbacks.LambdaCallback(on_epoch_end=end)])

    expected = run()
    assert (expected["2.weight"].cpu() != network(dtype)[2].weight).float().mean() > 0.98
    with pytest.raises(InterruptedError):
        run(crash_at=2)
    torch.testing.assert_close(run(), expected, rtol=0, atol=0)


@halves
def test_float16_autocast_trains_either_kind_of_weights(dtype):
    model = compiled(network(dtype), precision="mixed_float16")
    assert fit(model, 3)["2.weight"].isfinite().all()
    assert (model.module[2].weight.cpu() != network(dtype)[2].weight).float().mean() > 0.98


def test_bfloat16_precision_and_calls_that_do_not_train_leave_the_weights_as_they_are():
    model = compiled(network(torch.bfloat16))
    model.evaluate(X, Y, verbose=0)
    fit(compiled(model.module, precision="bfloat16"))
    assert dtypes(model.module) == {torch.bfloat16}
    with pytest.raises(ValueError, match="mixed_bfloat16"):
        compiled(network(torch.float32), precision="bfloat16")


@pytest.mark.cpu_only
@pytest.mark.parametrize("lora", [False, True])
def test_a_hugging_face_checkpoint_in_bfloat16_trains_and_a_base_under_lora_stays(lora, tmp_path):
    import peft
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    net = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto")
    if lora:
        adapters = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
        net = peft.get_peft_model(net, adapters, autocast_adapter_dtype=False)
    before, ids = copy.deepcopy(net.state_dict()), X.view(3, 6)
    model = kt.Model(net)
    model.compile("adamw", learning_rate=2e-5)
    model.fit({"input_ids": ids, "labels": ids}, epochs=2, verbose=0)

    for name, parameter in net.named_parameters():
        if parameter.requires_grad:
            assert (parameter != before[name]).float().mean() > 0.98
        else:
            assert parameter.dtype is torch.bfloat16
    model.save(tmp_path / "model.h5")
    outputs = [
        one.predict({"input_ids": ids}, verbose=0)["logits"]
        for one in (model, kt.load_model(tmp_path / "model.h5"))
    ]
    np.testing.assert_array_equal(*outputs)


@pytest.mark.cpu_only
def test_a_trained_head_on_a_half_base_is_exported_in_float32(tmp_path):
    x, y = torch.randn(4, 8), torch.randn(4, 1)
    model = kt.Model(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)).bfloat16())
    model.freeze("0")
    model.compile("adam", "mse")
    model.fit(x, y, verbose=0)
    model.export(tmp_path / "model.pt2", x)
    exported = torch.export.load(tmp_path / "model.pt2").module()(x).detach()
    np.testing.assert_allclose(exported, model.predict(x, verbose=0), atol=0.02)
    assert dtypes(model.module[0]) == {torch.bfloat16}
