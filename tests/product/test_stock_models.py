"""Other libraries' models, as they come, held to those libraries' own loops."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import kerastorch as kt
from kerastorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from tests.product import stock
from tests.product.stock import NO_DROPOUT, SIZES, Rows, pad, sentences
from tests.support.plain import assert_same_weights, compiled, plain_loop, weights

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]
PADDED = {"loader_options": {"collate_fn": pad}}


@pytest.fixture(scope="module")
def hf():
    return pytest.importorskip("transformers")


def llama(hf):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))


def lora(net):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(net, peft.LoraConfig(task_type="CAUSAL_LM", r=2))


def translator(hf):
    sizes = {"vocab_size": 12, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    net = hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0, **sizes))
    metric = pytest.importorskip("torchmetrics.text").WordErrorRate()
    return compiled(net, "adam", validation_metrics=[metric], cls=stock.Translator)


def mean_average_precision():
    return pytest.importorskip("torchmetrics.detection").MeanAveragePrecision()


def on_cpu(model):
    return copy.deepcopy(model.module).cpu().eval()


@pytest.fixture(scope="module")
def trainer_run(hf, tmp_path_factory):
    """A causal LM, its data, and its weights after Trainer's updates on 3 x 2 rows and on 2."""
    torch.manual_seed(0)
    net, data = llama(hf), Rows(sentences())

    class InOrder(hf.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(data)

    arguments = hf.TrainingArguments(
        tmp_path_factory.mktemp("trainer"),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        num_train_epochs=2,
        optim="sgd",
        learning_rate=0.5,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    trainer = InOrder(copy.deepcopy(net), arguments, pad, data)
    trainer.train()
    return net, data, weights(trainer.model)


def need_a_trainer_that_counts_rightly():
    """An earlier one divides the loss by a count that has each row's first token in it too."""
    pytest.importorskip("transformers", minversion="5.27")


def like_trainer(net):
    return compiled(copy.deepcopy(net), "sgd", learning_rate=0.5, gradient_accumulation_steps=3)


LIKE_TRAINER = {"batch_size": 2, "epochs": 2, "shuffle": False, **PADDED}


def test_a_padded_causal_lm_under_accumulation_gets_trainers_updates(trainer_run):
    need_a_trainer_that_counts_rightly()
    net, data, expected = trainer_run
    model = like_trainer(net)
    model.fit(data, verbose=0, **LIKE_TRAINER)
    assert_same_weights(model.module, expected, rtol=0, atol=1e-6)
    assert (net.lm_head.weight - expected["lm_head.weight"]).abs().max() > 0.01


@pytest.mark.slow
@pytest.mark.cpu_only
def test_so_it_does_on_two_workers(trainer_run, new_process):
    need_a_trainer_that_counts_rightly()
    found = torch.load(new_process[0] / "workers.results")
    torch.testing.assert_close(found, trainer_run[2], rtol=0, atol=1e-6)


@pytest.mark.parametrize("named_loss", [False, True])
def test_perplexity_is_that_of_all_real_tokens_at_any_batch_size(hf, named_loss):
    net, rows = llama(hf), sentences((1, 9, 3, 7, 2))
    nn.init.normal_(net.lm_head.weight)
    expected = net(**pad(rows)).loss.exp().item()
    options = {"loss": "cross_entropy", "shift_labels": True} if named_loss else {}
    model = compiled(net, "sgd", metrics=["perplexity"], **options)
    for size in (1, 2, 5):
        loss, perplexity = model.evaluate(Rows(rows), "labels", size, 0, **PADDED)
        assert [np.exp(loss), perplexity] == pytest.approx([expected] * 2, rel=1e-5)


def test_a_router_loss_does_not_hide_that_the_labels_are_shifted(hf):
    options = {"num_key_value_heads": 2, "num_local_experts": 2, "output_router_logits": True}
    net = hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, **options)).eval()
    ids = torch.tensor([[3], [4]])
    for _ in range(4):
        ids = torch.cat([ids, net(ids).logits[:, -1:].argmax(2)], 1)
    logs = compiled(net, "sgd", None, ["accuracy"]).test_on_batch(ids, ids, return_dict=True)
    assert (logs["accuracy"], "aux_loss" in logs) == (1, True)


@pytest.mark.parametrize("shifts", [True, False])
def test_a_modules_own_loss_shows_whether_it_shifts_its_labels(hf, shifts):
    class OwnHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = hf.LlamaModel(hf.LlamaConfig(**SIZES)), nn.Linear(8, 12)

        def forward(self, ids, labels):
            logits = self.head(self.body(ids).last_hidden_state)
            pair = (logits[:, :-1].mT, labels[:, 1:]) if shifts else (logits.mT, labels)
            return {"loss": F.cross_entropy(*pair), "logits": logits}

    ids, net = torch.randint(12, (2, 5)), OwnHead()
    expected = net(ids, ids)["loss"].exp().item()
    scores = compiled(net, "sgd", None, ["perplexity"]).evaluate(ids, ids, verbose=0)
    assert scores[1] == pytest.approx(expected, rel=1e-5)


def test_labels_that_are_the_inputs_are_refused_where_nothing_tells_the_shift():
    ids, net = torch.randint(12, (2, 5)), nn.Embedding(12, 12)
    expected = {
        True: F.cross_entropy(net(ids)[:, :-1].mT, ids[:, 1:]).item(),
        False: F.cross_entropy(net(ids).mT, ids).item(),
    }
    with pytest.raises(ValueError, match="shift_labels=True"):
        compiled(net, "sgd", "cross_entropy").fit(ids, ids, verbose=0)
    for shifts, loss in expected.items():
        model = compiled(net, "sgd", "cross_entropy", shift_labels=shifts)
        assert model.evaluate(ids, ids, verbose=0) == pytest.approx(loss)


@pytest.mark.parametrize("wrap", [lambda net: net, lora], ids=["bare", "lora"])
@pytest.mark.parametrize("given", ["padded", "whole", "shifted by the user"])
def test_a_named_loss_on_a_causal_model_scores_the_next_token(hf, wrap, given):
    net, batch = wrap(llama(hf)), pad(sentences())
    nn.init.normal_(net.get_output_embeddings().weight)
    ids = torch.randint(12, (4, 6))
    data = {"padded": (batch,), "whole": (ids, ids)}.get(given, (ids[:, :-1], ids[:, 1:]))
    batch = batch if given == "padded" else {"input_ids": ids, "labels": ids}
    logits, labels = net(**batch).logits[:, :-1].mT, batch["labels"][:, 1:]
    expected = F.cross_entropy(logits, labels, label_smoothing=0.1).item()
    model = compiled(net, "sgd", "cross_entropy", label_smoothing=0.1)
    assert model.fit(*data, verbose=0).history["loss"] == [pytest.approx(expected, rel=1e-5)]


def at_each_position(logits, labels):
    return F.cross_entropy(logits.mT, labels)


def at_the_next_position(logits, labels):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])


@pytest.mark.parametrize(
    "loss", ["cross_entropy", kt.losses.Focal(gamma=0), at_each_position, at_the_next_position]
)
@pytest.mark.parametrize("noise", [False, True])
def test_so_does_any_loss_of_classes_even_if_some_inputs_are_hidden(hf, loss, noise):
    net, labels = llama(hf), torch.randint(2, 12, (4, 6))
    nn.init.normal_(net.lm_head.weight)
    ids = labels.where(torch.arange(6) != 2, 1) if noise else labels
    expected = net(ids, labels=labels).loss.item()
    for data in ((ids, labels), ({"input_ids": ids, "labels": labels}, None)):
        assert compiled(net, "sgd", loss).evaluate(*data, 2, 0) == pytest.approx(expected, 1e-5)


def test_a_function_that_shifts_for_itself_cannot_leave_the_metrics_unshifted(hf):
    ids = torch.randint(12, (4, 6))
    with pytest.raises(ValueError, match="shifts the labels itself"):
        compiled(llama(hf), "sgd", at_the_next_position, ["perplexity"]).fit(ids, ids, verbose=0)


def bart_decoder(hf):
    sizes = {"decoder_layers": 1, "decoder_ffn_dim": 2, "vocab_size": 12, "d_model": 16}
    return hf.BartForCausalLM(hf.BartConfig(**sizes)), pad(sentences())


def two_heads(hf):
    config = hf.GPT2Config(vocab_size=12, n_embd=8, n_layer=1, n_head=2)
    return hf.GPT2DoubleHeadsModel(config), pad(sentences())


def test_labels_among_the_inputs_are_not_taken_for_a_copy_of_them():
    class Tagger(nn.Embedding):
        def forward(self, ids, labels):
            logits = super().forward(ids)
            return {"loss": F.cross_entropy(logits.mT, labels), "logits": logits}

    ids, net = torch.arange(12).reshape(3, 4), Tagger(12, 2)
    batch = {"ids": ids, "labels": ids % 2}
    expected = net(**batch)["loss"].item()
    assert compiled(net, "sgd").evaluate(batch, verbose=0) == pytest.approx(expected)


def captioner(hf):
    text = {"encoder_hidden_size": 8, "bos_token_id": 1, "sep_token_id": 2, **SIZES}
    vision = {"image_size": 4, "patch_size": 4, **SIZES}
    net = hf.BlipForConditionalGeneration(hf.BlipConfig(text_config=text, vision_config=vision))
    return net, {"pixel_values": torch.rand(8, 3, 4, 4), **pad(sentences())}


def pixel_model(hf):
    config = hf.ImageGPTConfig(vocab_size=13, n_embd=8, n_layer=1, n_head=2)
    return hf.ImageGPTForCausalImageModeling(config), pad(sentences())


@pytest.mark.parametrize("make", [captioner, pixel_model, bart_decoder, two_heads])
def test_it_is_known_whether_other_models_shift_their_labels(hf, make):
    net, batch = make(hf)
    for parameter in net.parameters():
        nn.init.normal_(parameter)
    loss = net.eval()(**batch).loss
    scores = compiled(net, "sgd", None, ["perplexity"]).evaluate(batch, None, 3, 0)
    assert scores == pytest.approx([loss.item(), loss.exp().item()], rel=1e-4)


def test_the_token_after_a_learnt_prompt_counts(hf):
    peft, batch = pytest.importorskip("peft"), pad(sentences())
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    net = peft.get_peft_model(llama(hf), config)
    nn.init.normal_(net.base_model.lm_head.weight)
    loss = net(**batch).loss
    scores = compiled(net, "sgd", None, ["perplexity"]).evaluate(batch, None, 3, 0)
    assert scores == pytest.approx([loss.item(), loss.exp().item()], rel=1e-5)


@pytest.mark.parametrize("given_as", ["y", "key", "input", "stream"])
def test_under_a_named_loss_the_decoder_still_reads_the_labels(hf, given_as):
    sizes = {f"{part}coder_{name}": 2 for part in ("en", "de") for name in ("layers", "ffn_dim")}
    config = hf.BartConfig(vocab_size=12, d_model=16, init_std=0.5, dropout=0, **sizes)
    net, x = hf.BartForConditionalGeneration(config), pad(sentences())
    y = x.pop("labels").flip(0)
    batch = {**x, "labels": y}
    expected = F.cross_entropy(net(**batch).logits.mT, y, label_smoothing=0.1).item()
    data = {"y": (x, y), "key": (batch, "labels"), "input": (batch,), "stream": ([batch],)}
    model = compiled(net, "sgd", "cross_entropy", label_smoothing=0.1)
    assert model.evaluate(*data[given_as], verbose=0) == pytest.approx(expected, rel=1e-5)
    history = model.fit(*data[given_as], verbose=0).history
    assert history["loss"] == [pytest.approx(expected, rel=1e-5)]


@pytest.mark.cpu_only  # The simulators have no CTC.
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_ctc_loss_gives_one_big_batchs_update_under_accumulation(hf, reduction):
    config = hf.Wav2Vec2Config(conv_dim=[4], conv_stride=[5], conv_kernel=[5], **SIZES)
    config.update({name: 0.0 for name in vars(config) if name.endswith(("drop", "dropout"))})
    config.update({"num_conv_pos_embedding_groups": 1, "apply_spec_augment": False})
    config.ctc_loss_reduction = reduction
    net = hf.Wav2Vec2ForCTC(config)
    batch = {"input_values": torch.randn(8, 100), "labels": pad(sentences())["labels"]}
    reference = copy.deepcopy(net)
    optimizer = torch.optim.SGD(reference.parameters(), 0.01)
    plain_loop(reference, optimizer, lambda _: reference(**batch).loss, 1, 1)
    model = compiled(net, "sgd", learning_rate=0.01, gradient_accumulation_steps=3)
    model.fit(batch, batch_size=3, verbose=0)
    assert_same_weights(net, reference, rtol=0, atol=1e-4)


def test_electras_loss_gives_one_big_batchs_update_under_accumulation(hf):
    net, batch = hf.ElectraForPreTraining(hf.ElectraConfig(**SIZES, **NO_DROPOUT)), pad(sentences())
    batch["labels"], reference = batch["input_ids"] % 2, copy.deepcopy(net)
    optimizer = torch.optim.SGD(reference.parameters(), 1.0)
    plain_loop(reference, optimizer, lambda _: reference(**batch).loss, 1, 1)
    model = compiled(net, "sgd", learning_rate=1.0, gradient_accumulation_steps=3)
    model.fit(batch, batch_size=3, verbose=0)
    assert_same_weights(net, reference, rtol=0, atol=1e-6)


def test_berts_two_means_are_refused_under_accumulation_with_a_fix_that_is_exact(hf):
    net, batch = hf.BertForPreTraining(hf.BertConfig(**SIZES, **NO_DROPOUT)), pad(sentences())
    batch["next_sentence_label"], reference = torch.arange(8) % 2, copy.deepcopy(net)
    options = {"learning_rate": 1.0, "gradient_accumulation_steps": 3}
    compiled(copy.deepcopy(net), "sgd").fit(batch, verbose=0)
    with pytest.raises(ValueError, match="cannot give the update of one large batch"):
        compiled(net, "sgd", **options).fit(batch, batch_size=3, verbose=0)
    optimizer = torch.optim.SGD(reference.parameters(), 1.0)
    plain_loop(reference, optimizer, lambda _: reference(**batch).loss, 1, 1)
    y = {"prediction_logits": batch.pop("labels")}
    y["seq_relationship_logits"] = batch.pop("next_sentence_label")
    model = compiled(net, "sgd", dict.fromkeys(y, "cross_entropy"), **options)
    model.fit(batch, y, batch_size=3, verbose=0)
    assert_same_weights(net, reference, rtol=0, atol=1e-5)


def masked_lm(hf):
    batch = pad(sentences())
    batch["labels"][:, ::2] = batch["labels"][:1] = -100
    return hf.BertForMaskedLM(hf.BertConfig(**SIZES, **NO_DROPOUT)), batch


def segmenter(hf):
    """Its logits are smaller than its masks, and it skips the label 255."""
    config = hf.MobileNetV2Config(depth_multiplier=0.1, num_labels=3, output_stride=8)
    labels = torch.randint(3, (8, 16, 16))
    labels[:3, 1:] = 255
    net = hf.MobileNetV2ForSemanticSegmentation(config)
    nn.init.constant_(net.segmentation_head.classifier.convolution.bias[:1], 3)
    labels[3:] = labels[3:].clamp(max=1)
    return net, {"pixel_values": torch.rand(8, 3, 16, 16), "labels": labels}


@pytest.mark.parametrize(("make", "ignored"), [(masked_lm, -100), (segmenter, 255)])
def test_another_kinds_own_loss_counts_by_its_real_labels_too(hf, make, ignored):
    net, batch = make(hf)
    expected = net.eval()(**batch).loss.item()
    model = compiled(net, "sgd", ignore_index=ignored)
    assert model.evaluate(batch, None, 3, 0) == pytest.approx(expected, rel=1e-5)


def test_a_multi_label_classifiers_metrics_read_each_logit_as_yes_or_no(hf):
    config = hf.BertConfig(num_labels=3, problem_type="multi_label_classification", **SIZES)
    net, ids = hf.BertForSequenceClassification(config).eval(), torch.randint(12, (6, 4))
    y = torch.randint(2, (6, 3)).float()
    expected = ((net(ids).logits > 0) == y).float().mean().item()
    assert compiled(net, "sgd", None, ["acc"]).evaluate(ids, y, 4, 0)[1] == pytest.approx(expected)


@pytest.mark.parametrize("y", [None, "label"])
@pytest.mark.parametrize("form", [torch.Tensor.tolist, torch.clone])
def test_a_tokenised_dataset_needs_no_collator(hf, form, y):
    net = hf.BertForSequenceClassification(hf.BertConfig(initializer_range=0.5, **SIZES)).eval()
    ids, labels = torch.randint(12, (5, 4)), torch.arange(5) % 2
    data = Rows([{"input_ids": form(ids[i]), "label": form(labels[i]), "a": "b"} for i in range(5)])
    data.column_names = list(data[0])
    output, model = net(ids, labels=labels), compiled(net, "sgd")
    assert model.evaluate(data, y, 4, 0) == pytest.approx(output.loss.item(), rel=1e-5)
    found = model.predict(data, 4, 0)["logits"]
    np.testing.assert_allclose(found, output.logits.detach(), atol=1e-5)


def test_predict_pads_a_language_models_logits_and_leaves_its_cache_out(hf):
    model, rows = kt.Model(llama(hf)), sentences((2, 3, 6))
    found = model.predict(Rows(rows), 2, 0, pad_value=0, **PADDED)
    assert (list(found), found["logits"].shape) == (["logits"], (3, 6, 12))
    for logits, row in zip(found["logits"], rows, strict=True):
        expected = on_cpu(model)(row["input_ids"][None]).logits[0].detach().numpy()
        np.testing.assert_allclose(logits[: len(expected)], expected, atol=1e-6)


@pytest.mark.parametrize("name", ["adapter.safetensors", "adapter.h5"])
def test_a_lora_checkpoint_holds_the_adapter_alone_and_restores_the_model(hf, tmp_path, name):
    base, batch, path = llama(hf), pad(sentences()), tmp_path / name
    model = compiled(lora(copy.deepcopy(base)), "adam", learning_rate=0.1)
    before = weights(model.module)
    checkpoint = ModelCheckpoint(path, save_weights_only=True, trainable_only=True)
    model.fit(batch, batch_size=4, epochs=2, verbose=0, callbacks=[checkpoint])
    changed = {key for key, one in weights(model.module).items() if not one.equal(before[key])}
    assert changed == {key for key in before if "lora_" in key}
    if path.suffix == ".safetensors":
        assert set(pytest.importorskip("safetensors.torch").load_file(path)) == changed
    fresh = kt.Model(lora(base))
    fresh.load_weights(path)
    assert_same_weights(fresh.module, model.module, rtol=0, atol=0)


def test_t5_generates_in_predict_and_scores_its_text_in_validation(hf):
    model, rows = translator(hf), sentences()
    history = model.fit(Rows(rows), None, 3, 1, 0, validation_data=Rows(rows), **PADDED).history
    batch = pad(rows)
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}
    texts = stock.words(on_cpu(model).generate(**inputs, max_new_tokens=4))
    assert model.predict(Rows(rows), 3, 0, **PADDED) == texts
    assert any(texts)
    error = pytest.importorskip("torchmetrics.functional.text").word_error_rate
    assert history["val_word_error_rate"] == [
        pytest.approx(error(texts, stock.words(batch["labels"])).item())
    ]
    assert history["val_loss"] == [pytest.approx(on_cpu(model)(**batch).loss.item())]


@pytest.mark.cpu_only  # Faster R-CNN draws its proposals from the device's generator.
@pytest.mark.parametrize("kind", ["faster_rcnn", "retinanet"])
def test_a_detector_trains_as_in_torchvisions_loop_and_validates_by_map(kind):
    net, (images, targets) = stock.detector(kind), stock.pictures(4)
    reference, terms = copy.deepcopy(net), []

    def loss(rows):
        torch.manual_seed(rows.start // 2)
        terms.append(reference(images[rows], targets[rows]))
        return sum(terms[-1].values())

    plain_loop(reference, torch.optim.SGD(reference.parameters(), 0.01), loss, 4, 2)
    metric, detections = mean_average_precision(), reference.eval()(images)
    model = compiled(net, "sgd", learning_rate=0.01, validation_metrics=[mean_average_precision()])
    seed = LambdaCallback(on_train_batch_begin=lambda batch, _: torch.manual_seed(batch))
    options = {"validation_data": (images, targets), "validation_batch_size": 4, "shuffle": False}
    history = model.fit(images, targets, 2, 1, 0, [seed], **options).history
    assert_same_weights(net, reference)
    for name in terms[0]:
        assert history[name] == [pytest.approx(sum(one[name].item() for one in terms) / 2)]
    expected = metric(detections, targets)["map"].item()
    assert (history["val_map"], "val_loss" in history) == ([pytest.approx(expected)], False)
    assert expected > 0
    torch.testing.assert_close(
        model.predict(images, verbose=0),
        [{key: value.detach().numpy() for key, value in one.items()} for one in detections],
    )


@pytest.mark.parametrize(
    "wrap",
    [
        list,
        Rows,
        lambda rows: DataLoader(rows, 2, collate_fn=lambda x: tuple(zip(*x, strict=True))),
    ],
)
def test_a_detector_takes_pairs_a_dataset_or_torchvisions_loader(wrap):
    images, targets = stock.pictures(3)
    data = wrap(list(zip(images, targets, strict=True)))
    model = compiled(stock.detector("retinanet"), "adam", None, [mean_average_precision()])
    history = model.fit(data, validation_data=data, verbose=0, batch_size=2).history
    expected = model.evaluate(images, targets, 2, 0, return_dict=True)["map"]
    assert history["val_map"] == [expected]
    assert [set(one) for one in model.predict(data, 2, 0)] == [{"boxes", "scores", "labels"}] * 3


def test_watching_a_detectors_val_loss_is_refused_before_training():
    model, data = compiled(stock.detector("retinanet"), "adam"), stock.pictures(2)
    before = weights(model.module)
    with pytest.raises(ValueError, match="no loss in eval mode"):
        model.fit(*data, validation_data=data, verbose=0, callbacks=[EarlyStopping()])
    assert_same_weights(model.module, before)
    with pytest.raises(ValueError, match="validation_metrics"):
        model.evaluate(*data, verbose=0)


def test_detr_takes_a_list_of_labels_and_its_loss_terms_are_logged(hf):
    backbone = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = hf.DetrConfig(backbone_config=backbone, d_model=16, num_queries=3, **sizes)
    labels = [{"class_labels": torch.tensor([1]), "boxes": torch.full((1, 4), 0.3)}] * 2
    batch = {"pixel_values": torch.rand(2, 3, 16, 16), "labels": labels}
    model = compiled(hf.DetrForObjectDetection(config), "adam")
    history = model.fit([batch], validation_data=[batch], verbose=0).history
    output = on_cpu(model)(**batch)
    for name, value in {"loss": output.loss, **output.loss_dict}.items():
        assert history[f"val_{name}"] == [pytest.approx(value.item(), rel=1e-5)]
    found = model.predict([batch, batch], verbose=0)
    assert (found["pred_boxes"].shape, "loss_dict" in found) == ((4, 3, 4), False)


@pytest.fixture(scope="module")
def geometric():
    return pytest.importorskip("torch_geometric")


@pytest.mark.parametrize("as_loader", [True, False])
@pytest.mark.parametrize("by_node", [False, True])
def test_graphs_count_by_graph_or_by_node_as_their_targets_do(geometric, by_node, as_loader):
    net = geometric.nn.GCN(3, 4, 2, 2) if by_node else stock.graph_classifier()
    graphs, reference = stock.graphs(by_node), copy.deepcopy(net)
    whole = geometric.data.Batch.from_data_list(graphs)

    def logits():
        return reference(whole.x, whole.edge_index, batch=whole.batch)

    optimizer = torch.optim.SGD(reference.parameters(), 0.5)
    plain_loop(reference, optimizer, lambda _: F.cross_entropy(logits(), whole.y), 1, 1)
    data = geometric.loader.DataLoader(graphs, 2, shuffle=True) if as_loader else graphs
    options = {"learning_rate": 0.5, "gradient_accumulation_steps": 3}
    model = compiled(net, "sgd", "cross_entropy", **options)
    history = model.fit(data, "y", 2, verbose=0, validation_data=data).history
    assert_same_weights(net, reference)
    assert history["val_loss"] == [pytest.approx(F.cross_entropy(logits(), whole.y).item())]
    np.testing.assert_allclose(model.predict(data, 2, 0), logits().detach(), atol=1e-6)


def test_one_graph_is_one_batch_and_is_left_as_it_was(geometric):
    graph, net = stock.graphs(by_node=True)[1], geometric.nn.GCN(3, 4, 2, 2)
    known = torch.arange(9) < 4
    expected = F.cross_entropy(net(graph.x, graph.edge_index)[known], graph.y[known]).item()
    graph.x, model = graph.x.double(), compiled(net, "sgd", "cross_entropy")
    history = model.fit(graph, graph.y.where(known, -100), verbose=0).history
    assert history["loss"] == [pytest.approx(expected)]
    assert (graph.x.dtype, graph.x.is_cpu) == (torch.float64, True)
    with pytest.raises(ValueError, match="one batch, so batch_size"):
        model.fit(graph, "y", batch_size=4)
    with pytest.raises(ValueError, match="one batch, so validation_split"):
        model.fit(graph, graph.y, validation_split=0.2)


@pytest.mark.parametrize("target", ["labels", "numbers", "masked by the user", "weighted"])
def test_training_sees_only_the_train_mask_and_validation_sees_every_node(geometric, target):
    graph, net = stock.graphs(by_node=True)[1], geometric.nn.GCN(3, 4, 2, 2)
    graph.train_mask, reference = torch.arange(9) < 4, copy.deepcopy(net)
    rows, y, weight, name, loss = graph.train_mask, "y", None, "cross_entropy", F.cross_entropy
    if target == "numbers":
        graph.y, name, loss = torch.randn(9, 2), "mse", F.mse_loss
    elif target == "masked by the user":
        y = graph.y.where(rows := torch.arange(9) < 6, -100)
    elif target == "weighted":
        rows, y, weight = torch.arange(9) < 6, graph.y, (torch.arange(9) < 6) * 1.5

    def score(rows):
        return loss(reference(graph.x, graph.edge_index)[rows], graph.y[rows])

    first = score(rows).item()
    plain_loop(reference, torch.optim.SGD(reference.parameters(), 0.5), lambda _: score(rows), 1, 1)
    model = compiled(net, "sgd", name, learning_rate=0.5)
    options = {"sample_weight": weight, "validation_data": (graph, graph.y)}
    history = model.fit(graph, y, verbose=0, **options).history
    assert_same_weights(net, reference)
    assert history["loss"] == [pytest.approx(first)]
    assert history["val_loss"] == [pytest.approx(score(slice(None)).item())]


def test_a_class_with_no_weight_does_not_lift_the_train_mask(geometric):
    graph, net = stock.graphs(by_node=True)[1], geometric.nn.GCN(3, 4, 2, 2)
    graph.train_mask, graph.y = torch.arange(9) < 4, torch.arange(9) % 2
    losses = F.cross_entropy(net(graph.x, graph.edge_index), graph.y, reduction="none")
    model = compiled(net, "sgd", "cross_entropy")
    history = model.fit(graph, "y", class_weight={0: 0}, verbose=0).history
    assert history["loss"] == [pytest.approx((losses * graph.y)[:4].mean().item())]


def test_balanced_class_weights_count_only_the_training_nodes(geometric):
    graph, net = stock.graphs(by_node=True)[1], geometric.nn.GCN(3, 4, 2, 2)
    graph.train_mask, graph.y = torch.arange(9) < 4, (torch.arange(9) > 1).long()
    expected = F.cross_entropy(net(graph.x, graph.edge_index)[:4], graph.y[:4]).item()
    model = compiled(net, "sgd", "cross_entropy")
    history = model.fit(graph, "y", class_weight="balanced", verbose=0).history
    assert history["loss"] == [pytest.approx(expected)]


def test_a_train_mask_is_never_dropped_for_unlabelled_nodes_or_for_holding_indices(geometric):
    graph = stock.graphs(by_node=True)[1]
    model = compiled(geometric.nn.GCN(3, 4, 2, 2), "sgd", "cross_entropy")
    graph.train_mask = torch.arange(4)
    with pytest.raises(ValueError, match="index_to_mask"):
        model.fit(graph, "y", verbose=0)
    graph.train_mask, graph.y[8] = torch.arange(9) < 4, -100
    with pytest.raises(ValueError, match="unlabelled"):
        model.fit(graph, "y", verbose=0)
    graph.y = graph.y.where(graph.train_mask, -100)
    model.fit(graph, "y", verbose=0)


def test_a_graph_with_no_training_node_adds_nothing(geometric):
    graphs, net = stock.graphs(by_node=True)[:2], geometric.nn.GCN(3, 4, 2, 2)
    graphs[0].train_mask = torch.zeros(graphs[0].num_nodes, dtype=torch.bool)
    graphs[1].train_mask = rows = torch.arange(9) < 4
    for name, loss, metric in [
        ("cross_entropy", F.cross_entropy, "acc"),
        ("mse", F.mse_loss, "mae"),
    ]:
        for graph in graphs if name == "mse" else ():
            graph.y = torch.randn(graph.num_nodes, 2)
        output = copy.deepcopy(net).cpu()(graphs[1].x, graphs[1].edge_index)
        model = compiled(net, "sgd", name, [metric], learning_rate=0.1)
        history = model.fit(graphs, "y", 1, verbose=0, shuffle=False).history
        assert history["loss"] == [pytest.approx(loss(output[rows], graphs[1].y[rows]).item())]
        assert np.isfinite([one[0] for one in history.values()]).all()


def test_one_graph_gets_the_batch_vector_that_forward_needs(geometric):
    graph, net = stock.graphs()[1], geometric.nn.AttentiveFP(3, 4, 1, 2, 1, 1).eval()
    graph.edge_attr = torch.randn(6, 2)
    expected = net(graph.x, graph.edge_index, graph.edge_attr, torch.zeros(9).long()).detach()
    np.testing.assert_allclose(kt.Model(net).predict(graph, verbose=0), expected, atol=1e-6)


@pytest.mark.parametrize("several_kinds", [False, True])
def test_sampled_neighbours_are_neither_scored_nor_predicted(geometric, several_kinds):
    graph, net = stock.graphs(by_node=True)[1], geometric.nn.GraphSAGE(3, 4, 1, 2)
    expected, labels = net(graph.x, graph.edge_index).detach()[:5], graph.y[:5]
    edges, sampler = ("paper", "cites", "paper"), geometric.sampler

    class Everyone(sampler.BaseSampler):  # The library's own samplers need compiled extensions.
        sample_from_edges = None

        def sample_from_nodes(self, index):
            node = torch.cat(
                [index.node, torch.arange(9)[~torch.isin(torch.arange(9), index.node)]]
            )
            (row, col), about = node.argsort()[links], (index.input_id, None)
            if not several_kinds:
                return sampler.SamplerOutput(node, row, col, None, metadata=about)
            parts = {"paper": node}, {edges: row}, {edges: col}, {edges: None}
            return sampler.HeteroSamplerOutput(*parts, metadata=about)

    links, seeds, loss = graph.edge_index, torch.arange(5), "cross_entropy"
    if several_kinds:
        graph = graph.to_heterogeneous(node_type_names=["paper"], edge_type_names=[edges])
        net = geometric.nn.to_hetero(net, graph.metadata())
        expected = net(graph.x_dict, graph.edge_index_dict)["paper"].detach()[:5]
        seeds, loss = ("paper", seeds), {"paper": loss}
    loader = geometric.loader.NodeLoader(graph, Everyone(), seeds, batch_size=2)
    model = compiled(net, "sgd", loss)
    logs = model.evaluate(loader, "y", verbose=0, return_dict=True)
    assert logs["loss"] == pytest.approx(F.cross_entropy(expected, labels).item())
    found = model.predict(loader, verbose=0)
    np.testing.assert_allclose(found["paper"] if several_kinds else found, expected, atol=1e-6)


def test_a_graph_of_several_kinds_of_node_gives_forward_its_dicts(geometric):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = geometric.nn.HeteroConv({edges: geometric.nn.SAGEConv(3, 2)})

        def forward(self, x_dict, edge_index_dict):
            return self.layer(x_dict, edge_index_dict)["paper"]

    graph, edges = geometric.data.HeteroData(), ("paper", "cites", "paper")
    graph["paper"].x, graph[edges].edge_index = torch.randn(5, 3), torch.randint(5, (2, 6))
    net = Net()
    expected = net(graph.x_dict, graph.edge_index_dict).detach()
    np.testing.assert_allclose(kt.Model(net).predict(graph, verbose=0), expected, atol=1e-6)
    graph["paper"].y = torch.arange(5) % 2
    loss, model = F.cross_entropy(expected, graph["paper"].y), compiled(net, "sgd", "cross_entropy")
    for data in (graph, [graph] * 3):
        assert model.evaluate(data, "y", verbose=0) == pytest.approx(loss.item())
    assert graph.node_types == ["paper"]


@pytest.mark.cpu_only  # The noise comes from the device's generator.
def test_a_callback_anneals_a_vaes_kl_weight_as_a_plain_loop_does():
    net, x = stock.VAE(), torch.randn(6, 4)
    reference = copy.deepcopy(net)
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    for epoch in range(3):
        torch.manual_seed(epoch)

        def loss(rows, weight=epoch / 2):
            output = reference(x[rows])
            return output["error"] + weight * output["kl"]

        plain_loop(reference, optimizer, loss, 6, 4)

    def anneal(epoch, logs):
        torch.manual_seed(epoch)
        model.loss_weights["kl"] = epoch / 2

    model = compiled(net, "sgd", learning_rate=0.1)
    logs = model.fit(x, None, 4, 3, 0, [LambdaCallback(anneal)], shuffle=False).history
    assert_same_weights(net, reference)
    assert logs["loss"] == pytest.approx(logs["error"] + np.arange(3) / 2 * logs["kl"])
    assert list(model.predict(x, verbose=0)) == ["output"]


def timm_recipe():
    """A ViT with layer-wise rates, and labels as MixUp makes them."""
    timm = pytest.importorskip("timm")
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2}
    net = timm.create_model("vit_tiny_patch16_224", num_classes=3, **sizes)
    optimizer = pytest.importorskip("timm.optim").create_optimizer_v2(
        net, "adamw", 0.01, weight_decay=0.05, layer_decay=0.7
    )
    scheduler = pytest.importorskip("timm.scheduler").CosineLRScheduler(optimizer, 3)
    mixup = pytest.importorskip("timm.data").Mixup(0.8, num_classes=3)
    model = compiled(net, optimizer, "cross_entropy", ["accuracy"], scheduler=scheduler)
    return model, mixup(torch.randn(4, 3, 8, 8), torch.arange(4) % 3), {"batch_size": 2}


def trained_models(hf):
    """Yield each model, with the arguments and options of its `fit`."""
    text, padded = (Rows(sentences()),), {"batch_size": 3, **PADDED}
    yield "causal_lm", compiled(llama(hf), "adam", None, ["perplexity"]), text, padded
    yield "lora", compiled(lora(llama(hf)), "adam"), text, padded
    yield "t5", translator(hf), text, padded
    metrics = {"validation_metrics": [mean_average_precision()]}
    yield "detector", compiled(stock.detector("faster_rcnn"), **metrics), stock.pictures(), {}
    classifier = compiled(stock.graph_classifier(), "adam", "cross_entropy", ["accuracy"])
    yield "graphs", classifier, (stock.graphs(), "y"), {"batch_size": 2}
    yield "timm", *timm_recipe()
    yield "vae", compiled(stock.VAE(), loss_weights={"kl": 0.3}), (torch.randn(6, 4),), {}


@pytest.fixture(scope="module")
def new_process(hf, geometric, trainer_run, tmp_path_factory):
    """The folder with what one new process made of every file, and what this one made of them."""
    folder, expected = tmp_path_factory.mktemp("stock"), {}
    torch.manual_seed(0)
    like_trainer(trainer_run[0]).save(folder / "workers.h5")
    torch.save(((trainer_run[1],), LIKE_TRAINER), folder / "workers.data")
    for name, model, data, options in trained_models(hf):
        model.fit(*data, verbose=0, **options)
        model.save(folder / f"{name}.h5")
        torch.save((data, options), folder / f"{name}.data")
        expected[name] = stock.use(model, data, options)
    command = [sys.executable, "-m", stock.__name__, folder]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return folder, expected


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["causal_lm", "lora", "t5", "detector", "graphs", "timm", "vae"])
def test_a_new_process_evaluates_predicts_and_trains_on_as_this_one_does(new_process, name):
    folder, expected = new_process
    scores, outputs, trained = torch.load(folder / f"{name}.results", weights_only=False)
    np.testing.assert_equal((scores, outputs), expected[name][:2])
    torch.testing.assert_close(trained, expected[name][2], rtol=0, atol=0)
