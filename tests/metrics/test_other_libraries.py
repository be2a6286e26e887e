"""Inputs on which other libraries guess wrongly. `benchmarks/metric_sweep.py` tries all of them."""

from functools import partial

import pytest
import scipy.stats
import torch
from sklearn import metrics as sk
from torch.nn.functional import one_hot

import kerastorch as kt
from tests.support.plain import Echo, compiled, score

tm = pytest.importorskip("torchmetrics")
from torchmetrics import classification, clustering, segmentation  # noqa: E402


@pytest.mark.parametrize("cls", [segmentation.DiceScore, segmentation.MeanIoU])
def test_a_mask_with_every_pixel_wrong_scores_0_and_a_right_one_1(cls):
    mask = (torch.rand(4, 1, 5, 5) > 0.5).float()
    assert score(5 - 10 * mask, mask, "bce", [cls(1)], 2)[1] == 0
    assert score(10 * mask - 5, mask, "bce", [cls(1)], 2)[1] == 1


@pytest.mark.parametrize("form", ["index", "one-hot", "mixed"])
def test_each_input_format_of_a_segmentation_metric_works_under_cross_entropy(form):
    output, y = torch.randn(4, 3, 5, 6), torch.randint(3, (4, 5, 6))
    expected = segmentation.DiceScore(3, average="macro", input_format="index")(output.argmax(1), y)
    metric = segmentation.DiceScore(3, average="macro", input_format=form)
    assert score(output, y, "cross_entropy", [metric], 2)[1] == pytest.approx(float(expected))


def test_soft_targets_count_as_the_nearer_label():
    metrics = [classification.BinaryAccuracy(), sk.accuracy_score, "accuracy"]
    assert score([-3.0, 3, 3], [0.05, 0.95, 0.95], "bce", metrics)[1:] == [1, 1, 1]


def test_a_distance_under_bce_is_of_probabilities():
    output, y = torch.randn(6, 4), torch.rand(6, 4)
    expected = (output.sigmoid() - y).square().mean().item()
    assert score(output, y, "bce", [tm.MeanSquaredError()], 4)[1] == pytest.approx(expected)


def test_large_logits_do_not_tie_whether_there_are_one_or_two():
    logit, y = torch.tensor([25.0, 26, 27, 28, 29, 30]), [0, 1, 0, 1, 1, 1]
    expected = pytest.approx([sk.roc_auc_score(y, logit)] * 3)
    for output, loss in ((logit, "bce"), (torch.stack([0 * logit, logit], 1), "cross_entropy")):
        metrics = [classification.BinaryAUROC(), sk.roc_auc_score, "auc"]
        assert score(output, y, loss, metrics, 4)[1:] == expected


def test_what_a_metric_has_kept_is_moved_once_a_pass():
    moves = []

    class Counted(classification.BinaryAUROC):
        def _apply(self, *arguments, **options):
            moves.append(len(self.preds))
            return super()._apply(*arguments, **options)

    score(torch.randn(20), torch.arange(20) % 2, "bce", [Counted()], 2)
    assert set(moves) == {0}


def test_two_objects_of_one_class_are_named_as_the_error_says():
    output, y = torch.randn(20, 3), torch.arange(20) % 3
    first, second = (tm.Accuracy("multiclass", num_classes=3, top_k=k) for k in (1, 2))
    with pytest.raises(ValueError, match="metric.__name__ = "):
        score(output, y, "cross_entropy", [first, second])
    second.__name__ = "top_2"
    model = compiled(Echo(), "sgd", "cross_entropy", [first, second])
    found = model.evaluate(output, y, verbose=0, return_dict=True)["top_2"]
    assert found == pytest.approx(sk.top_k_accuracy_score(y, output, k=2))


def test_a_collections_key_that_repeats_a_name_is_refused_in_compile():
    with pytest.raises(ValueError, match="logged as 'mae'"):
        compiled(Echo(), "sgd", "mse", ["mae", tm.MetricCollection({"mae": tm.R2Score()})])


def test_a_pair_is_refused_before_any_update_and_its_fix_works():
    output, y = torch.randn(12), torch.arange(12) % 2
    make = partial(classification.BinaryRecallAtFixedPrecision, 0.5)
    model = compiled(Echo(), "adam", "bce", [make()])
    with pytest.raises(TypeError, match=r"metric\[0\]"):
        model.fit(output, y, 4, verbose=0)
    assert model.module.weight.item() == 1
    expected = make()(output.sigmoid(), y)[0].item()
    assert score(output, y, "bce", [make()[0]], 4)[1] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("metric", "fix"),
    [
        (sk.mean_gamma_deviance, "strictly positive"),
        (sk.roc_curve, "cannot hold"),
        (sk.get_scorer("accuracy"), "scorer"),
        (tm.MeanMetric(), "Update it yourself"),
    ],
)
def test_what_cannot_be_a_metric_is_refused_before_any_update(metric, fix):
    module = Echo()
    with pytest.raises((TypeError, ValueError), match=fix):
        compiled(module, "adam", "bce", [metric]).fit(torch.randn(8), torch.arange(8) % 2, 8, 1, 0)
    assert module.weight.item() == 1


def test_scores_of_features_take_one_hot_targets_as_labels():
    output, y = torch.randn(12, 3), torch.arange(12) % 3
    metrics = [clustering.CalinskiHarabaszScore(), sk.silhouette_score]
    expected = [sk.calinski_harabasz_score(output, y), sk.silhouette_score(output, y)]
    found = score(output, one_hot(y).float(), "cross_entropy", metrics, 6)[1:]
    assert found == pytest.approx(expected, rel=1e-4)


def test_scipys_correlations_give_the_statistic_of_the_whole_data():
    output, y = torch.randn(2, 11)
    expected = scipy.stats.spearmanr(output, y).statistic
    assert score(output, y, "mse", [scipy.stats.spearmanr], 4)[1] == pytest.approx(expected)
    with pytest.raises(TypeError, match=r"result\[0\]"):
        score(output, y, "mse", [lambda p, y: scipy.stats.spearmanr(p.cpu(), y.cpu())], 4)


@pytest.mark.cpu_only
def test_torchvisions_masks_of_probabilities_reach_mean_average_precision():
    pytest.importorskip("pycocotools")
    mask = torch.zeros(1, 8, 8, dtype=torch.uint8)
    mask[:, 2:6, 2:6] = 1
    label = {"labels": torch.tensor([1])}
    found = {"masks": 0.1 + 0.8 * mask[None], "scores": torch.tensor([0.9]), **label}

    class Detects(kt.Model):
        def test_step(self, batch):
            return self.compute_metrics(None, [{"masks": mask, **label}], [found])

    metric = tm.detection.MeanAveragePrecision(iou_type="segm")
    model = compiled(Echo(), "sgd", "mse", [metric], cls=Detects)
    assert model.evaluate([0.0], [0.0], verbose=0, return_dict=True)["map"] == 1
