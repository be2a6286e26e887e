"""Other libraries' models are saved here, and loaded in a fresh interpreter with no help."""

import copy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from kerastorch import LoadError, Model
from tests.saving.library_networks import NETWORKS, llama, outputs_and_gradients

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("error:The model is saved", "ignore:Please use quant_min"),
]

CHILD = """
import sys, pathlib, torch, kerastorch
from tests.saving.library_networks import outputs_and_gradients
assert not {"torchvision", "transformers", "timm", "peft", "torch_geometric"} & sys.modules.keys()
for path in sorted(pathlib.Path(sys.argv[1]).glob("*.h5")):
    inputs, expected = torch.load(path.with_suffix(".pt"))
    try:
        found = outputs_and_gradients(kerastorch.load_model(path, device="cpu").module, inputs)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        print(path.stem, "identical")
    except Exception as error:
        print(path.stem, repr(error))
"""


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    for library in ("timm", "peft", "torch_geometric"):
        pytest.importorskip(library)
    folder = tmp_path_factory.mktemp("libraries")
    torch.manual_seed(0)
    for name, make in NETWORKS.items():
        net, inputs = make()
        Model(net, device="cpu").save(folder / f"{name}.h5")
        torch.save((inputs, outputs_and_gradients(net, inputs)), folder / f"{name}.pt")
    command = [sys.executable, "-c", CHILD, folder]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return dict(line.split(" ", 1) for line in child.stdout.splitlines())


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_a_library_model_gives_the_same_outputs_and_gradients_in_a_new_process(verdicts, name):
    assert verdicts[name] == "identical"


def reloaded(net, folder):
    Model(net, device="cpu").save(folder / "model.h5")
    return Model.load(folder / "model.h5", device="cpu").module


def test_a_loaded_model_can_switch_its_input_gradients_off(tmp_path):
    net = llama().requires_grad_(False)
    net.enable_input_require_grads()
    loaded, tokens = reloaded(net, tmp_path), torch.tensor([[1, 2]])
    assert loaded(tokens).logits.requires_grad
    loaded.disable_input_require_grads()
    assert not loaded(tokens).logits.requires_grad


def test_a_lora_model_that_has_generated_reloads_and_generates_the_same(tmp_path):
    pytest.importorskip("peft")
    net, (tokens,) = NETWORKS["lora"]()
    options = {"input_ids": tokens, "max_new_tokens": 3, "pad_token_id": 0}
    expected = net.eval().generate(**options)
    assert torch.equal(reloaded(net, tmp_path).generate(**options), expected)


def test_a_pretrained_model_whose_checkpoint_has_old_key_names_loads_whole(tmp_path):
    """BERT's own checkpoints call the weights of a `LayerNorm` gamma and beta."""
    hf, files = pytest.importorskip("transformers"), pytest.importorskip("safetensors.torch")
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    net = hf.BertModel(hf.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes))
    nn.init.normal_(net.embeddings.LayerNorm.weight)
    net.config.save_pretrained(tmp_path / "old")
    old = {key.replace("Norm.weight", "Norm.gamma"): one for key, one in net.state_dict().items()}
    files.save_file(old, tmp_path / "old" / "model.safetensors")

    loaded = reloaded(hf.BertModel.from_pretrained(tmp_path / "old"), tmp_path)
    loaded.save_pretrained(tmp_path / "new")
    for one in (loaded, hf.BertModel.from_pretrained(tmp_path / "new")):
        torch.testing.assert_close(one.state_dict(), net.state_dict(), check_device=False)


def test_a_graph_sequence_keeps_its_own_layers_when_another_is_built(tmp_path):
    layers = pytest.importorskip("torch_geometric.nn")
    net, inputs = NETWORKS["graph_sequence"]()
    loaded = reloaded(net, tmp_path)
    layers.Sequential("x", [(nn.Tanh(), "x -> x")])
    assert torch.equal(loaded(*inputs), net(*inputs))
    assert torch.equal(copy.deepcopy(loaded)(*inputs), net(*inputs))


class Scale:
    factor = 2


def double(x):
    return 2 * x


def local_layer():
    class Local(nn.ReLU):
        pass

    return Local()


@pytest.mark.parametrize(
    ("extra", "needs_help"),
    [(Scale(), True), (double, True), (local_layer(), True), (torch.tanh, False), (nn.ELU, False)],
)
def test_save_warns_exactly_when_load_needs_custom_objects(tmp_path, extra, needs_help):
    net, path = nn.Linear(2, 2), tmp_path / "model.h5"
    net.extra = extra
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Model(net).save(path)
    assert len(caught) == needs_help
    needed = [extra if hasattr(extra, "__name__") else type(extra)] if needs_help else []
    if needs_help:
        assert f"custom_objects=[{needed[0].__name__}]" in str(caught[0].message)
        with pytest.raises(LoadError, match="custom_objects"):
            Model.load(path)
    assert type(Model.load(path, custom_objects=needed).module.extra) is type(extra)


def test_save_names_an_installed_package_that_a_file_cannot_import(tmp_path):
    net = nn.Linear(2, 2)
    net.extra = pytest.ExitCode.OK
    with pytest.warns(UserWarning, match=r"will need help: import \w*pytest"):
        Model(net).save(tmp_path / "model.h5")
