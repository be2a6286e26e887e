"""Files that hold part of a network, and files that other tools wrote."""

import argparse
import copy
import fractions
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import kerastorch as kt
from kerastorch import LoadError, Model
from tests.saving.library_networks import TOKENS, llama, lora, quantization_aware

X, Y = torch.linspace(-1, 1, 24).reshape(8, 3), torch.arange(8) % 2


def network(classes=2):
    layers = [nn.Linear(3, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4), nn.Linear(4, classes)]
    return nn.Sequential(*layers)


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def trained(model):
    model.compile("adam", "cross_entropy")
    model.fit(X, Y, verbose=0)
    return model


@pytest.mark.parametrize("suffix", [".h5", ".pt", ".safetensors"])
def test_a_trainable_only_file_holds_what_training_changed_and_loads_strictly(tmp_path, suffix):
    net, path = network(), tmp_path / f"part{suffix}"
    fresh, model = Model(copy.deepcopy(net)), Model(net)
    model.freeze("0", "1")
    net[2].requires_grad_(False)  # Its statistics still move.
    trained(model).save_weights(path, trainable_only=True)
    assert fresh.load_weights(path) == []
    assert_same(fresh.module, net)

    other = Model(network())
    with torch.no_grad():
        other.module[1].running_mean.fill_(7)
    before = copy.deepcopy(other.module[:2])
    other.load_weights(path)
    assert_same(other.module[:2], before)
    with pytest.raises(LoadError, match="4.weight is not in the file"):
        Model(network().append(nn.Linear(2, 2))).load_weights(path)


def test_saving_only_what_trains_is_refused_when_nothing_does(tmp_path):
    model = Model(network())
    model.freeze()
    with pytest.raises(ValueError, match="would save nothing"):
        model.save_weights(tmp_path / "part.h5", trainable_only=True)


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", ["lora", "prompt"])
@pytest.mark.parametrize("name", ["", "adapter_model.safetensors"])
def test_pefts_adapter_file_loads_strictly_into_the_same_network(tmp_path, kind, name):
    peft, base = pytest.importorskip("peft"), llama()

    def wrapped(**options):
        if kind == "lora":
            return lora(copy.deepcopy(base), modules_to_save=["lm_head"], **options)
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        return peft.get_peft_model(copy.deepcopy(base), config)

    tuned, fresh = wrapped(), wrapped()
    for parameter in tuned.parameters():
        parameter.data += parameter.requires_grad
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    assert Model(fresh).load_weights(tmp_path / name) == []
    assert torch.equal(fresh.eval()(TOKENS).logits, tuned.eval()(TOKENS).logits)
    if kind == "lora":
        with pytest.raises(LoadError, match="k_proj.lora_A.* is not in the file"):
            Model(wrapped(target_modules=["q_proj", "k_proj", "v_proj"])).load_weights(tmp_path)


@pytest.mark.cpu_only
@pytest.mark.parametrize("shard", ["1GB", "2KB"])
def test_what_save_pretrained_wrote_loads_under_its_older_keys(tmp_path, shard):
    from transformers import ViTConfig, ViTForImageClassification

    def vit(layers):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
        config = ViTConfig(num_hidden_layers=layers, num_attention_heads=2, **sizes)
        return ViTForImageClassification(config)

    saved, fresh = vit(2), vit(2)
    saved.save_pretrained(tmp_path, max_shard_size=shard)
    assert (tmp_path / "model.safetensors").exists() == (shard == "1GB")
    assert Model(fresh).load_weights(tmp_path) == []
    assert_same(fresh, saved)
    with pytest.raises(LoadError, match="ViTForImageClassification.from_pretrained"):
        Model(vit(3)).load_weights(tmp_path)


def test_a_checkpoint_with_a_prefix_arguments_and_numpy_scores_loads(tmp_path):
    net, fresh = network(), Model(network())
    wrapper = nn.ModuleDict({"model": net, "loss": nn.CrossEntropyLoss(torch.ones(2))})
    beside = {"args": argparse.Namespace(data=Path("a")), "best": np.float64(1), "all": np.ones(2)}
    torch.save({"state_dict": wrapper.state_dict(), **beside}, tmp_path / "last.ckpt")
    with pytest.warns(UserWarning, match="left (args, best, all|loss)"):
        assert fresh.load_weights(tmp_path / "last.ckpt") == []
    assert_same(fresh.module.cpu(), net)


def test_a_prefix_is_removed_for_a_new_head_but_two_networks_are_refused(tmp_path):
    path = tmp_path / "last.ckpt"
    torch.save(nn.ModuleDict({"model": network()}).state_dict(), path)
    assert Model(network(5)).load_weights(path, skip_mismatch=True) == ["3.weight", "3.bias"]
    torch.save(nn.ModuleDict({"student": network(), "teacher": network()}).state_dict(), path)
    with pytest.raises(LoadError, match="more than once.*student.*teacher"):
        Model(network()).load_weights(path)


def test_a_file_that_is_refused_for_an_object_names_it(tmp_path):
    path, weights = tmp_path / "last.pt", network().state_dict()
    torch.save({"model": weights, "share": fractions.Fraction(1, 2)}, path)
    with pytest.raises(LoadError, match="fractions.Fraction"):
        Model(network()).load_weights(path)
    torch.save({**weights, "0.bias": np.zeros(4)}, path)
    with pytest.raises(LoadError, match="0.bias .* holds pickled objects"):
        Model(network()).load_weights(path)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
@pytest.mark.parametrize("method", ["load", "load_weights"])
def test_buffers_that_quantization_has_resized_load(tmp_path, method):
    model, fresh = trained(Model(quantization_aware())), Model(quantization_aware())
    model.save(tmp_path / "model.h5")
    getattr(fresh, method)(tmp_path / "model.h5")
    assert_same(fresh.module, model.module)


def test_keras_names_for_the_arguments_work(tmp_path):
    model, path = trained(Model(network())), tmp_path / "model.h5"
    model.save(filepath=path)
    assert kt.models.load_model(filepath=path).optimizer.state
    bare = kt.models.load_model(path, compile=False)
    np.testing.assert_array_equal(bare.predict(X, verbose=0), model.predict(X, verbose=0))
    with pytest.raises(RuntimeError, match=r"Call compile\(\) first"):
        bare.fit(X, Y)
    trained(bare).save_weights(filepath=path)
    model.load_weights(filepath=path)
    assert_same(model.module, bare.module)
    with pytest.raises(TypeError, match="Keep one"):
        model.save(path, filepath=path)
    with pytest.raises(TypeError, match="path of the file is missing"):
        model.load_weights()
