"""Every class of torchmetrics and function of `sklearn.metrics`, against a direct call.

Run it as `python benchmarks/metric_sweep.py [--verbose]`. Each metric is compiled under each task
that its library's docs give it inputs for. It must log what the direct call gives, or be refused
before the first update. The exit status is 1 if any does neither.
"""

import argparse
import importlib
import inspect
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torchmetrics as tm
from sklearn import metrics as sk
from torch import nn
from torch.nn.functional import one_hot

import kerastorch as kt

ROWS, BATCH = 48, 16
PACKAGES = """aggregation audio classification clustering detection image multimodal nominal
    regression retrieval segmentation shape text wrappers"""
# Their constructors download a network.
PRETRAINED = """BERTScore InfoLM CLIPScore CLIPImageQualityAssessment ARNIQA PerceptualPathLength
    DeepImageStructureAndTextureSimilarity LearnedPerceptualImagePatchSimilarity InceptionScore
    FrechetInceptionDistance KernelInceptionDistance MemorizationInformedFrechetInceptionDistance
    DeepNoiseSuppressionMeanOpinionScore NonIntrusiveSpeechQualityAssessment"""
ABSTRACT = "Metric BaseAggregator MetricInputTransformer"


class Task(NamedTuple):
    """A loss, an output, its target, and what a careful user would give each kind of metric."""

    loss: Any
    output: torch.Tensor
    y: torch.Tensor
    inputs: dict[str, tuple[Any, Any]]
    classes: int = 3
    # For outputs that are not tensors: the output and the target of each row.
    records: tuple[list[Any], list[Any]] | None = None


def tasks() -> dict[str, Task]:
    torch.manual_seed(0)
    rows, found = torch.arange(ROWS), {}
    # Logits between 0 and 1 would be taken for probabilities, so one batch has only those.
    logit, flag = 2 * torch.randn(ROWS), (torch.rand(ROWS) > 0.5).long()
    logit[:BATCH] = torch.rand(BATCH)
    p, yes = logit.sigmoid(), (logit > 0).long()
    two = torch.stack([1 - p, p], 1)
    binary = {"Binary": (p, flag), "Multiclass": (two, flag), "labels": (yes, flag)}
    binary |= {"scores": (p, flag), "margins": (logit, flag)}
    values = {"values": (p, flag.float())}
    found["one logit"] = Task("bce", logit[:, None], flag, binary | values, 2)
    found["soft targets"] = Task("bce", logit[:, None], 0.05 + 0.9 * flag, binary, 2)
    found["two logits"] = Task("cross_entropy", torch.stack([0 * p, logit], 1), flag, binary, 2)

    logits, label = torch.randn(ROWS, 3) + one_hot(rows % 3), rows % 3
    p = logits.softmax(1)
    several = {"Multiclass": (p, label), "labels": (p.argmax(1), label), "scores": (p, label)}
    several |= {"margins": (logits, label), "features": (logits, label)}
    found["classes"] = Task("cross_entropy", logits, label, several)
    hot = one_hot(label).float()
    found["one-hot"] = Task("cross_entropy", logits, hot, several | {"gains": (p, hot)})
    soft = torch.randn(ROWS, 3).softmax(1)
    found["distributions"] = Task("kl_divergence", logits, soft, {"distributions": (p, soft)})
    flags, p = (torch.rand(ROWS, 3) > 0.5).long(), logits.sigmoid()
    multi = {"Multilabel": (p, flags), "Binary": (p, flags), "scores": (p, flags)}
    found["multi-label"] = Task("bce", logits, flags, multi | {"labels": ((p > 0.5).long(), flags)})

    tokens, words = torch.randn(ROWS, 5, 3), torch.randint(3, (ROWS, 5))
    words[::2, 3:] = -100
    p, real = tokens[words >= 0].softmax(1), words[words >= 0]
    padded = {"Multiclass": (p, real), "labels": (p.argmax(1), real), "scores": (p, real)}
    padded["tokens"] = (tokens[words >= 0][None], real[None])
    found["padded tokens"] = Task("cross_entropy", tokens, words, padded)

    guess, true = torch.rand(ROWS, 3) + 0.1, torch.rand(ROWS, 3) + 0.1
    first = {"values": (guess[:, 0], true[:, 0])}
    found["one value"] = Task("mse", guess[:, :1], true[:, 0], first)
    found["rates"] = Task("poisson", guess[:, :1].log(), true[:, 0], first)
    found["values"] = Task("mse", guess, true, dict.fromkeys(["values", "gains"], (guess, true)))
    pair = (guess, true[:, 0])
    found["ensemble"] = Task(lambda p, y: (p.mean(1) - y).abs(), *pair, {"ensemble": pair})

    for name, shape in {"audio": (2, 600), "spectra": (4, 5, 2), "points": (5, 3)}.items():
        pair = (true := torch.randn(ROWS, *shape)) + torch.randn(ROWS, *shape), true
        found[name] = Task("mse", *pair, {name: pair})
    for name, shape in {"colour": (6, 3, 44, 44), "grey": (3, 1, 180, 180)}.items():
        true = torch.rand(shape)
        logits = (true - 0.5) * 4 + torch.randn(shape)
        found[name] = Task("bce", logits, true, {name: (logits.sigmoid(), true)})

    maps, mask = torch.randn(6, 3, 6, 7), torch.randint(3, (6, 6, 7))
    said, meant = (one_hot(one).movedim(-1, 1) for one in (maps.argmax(1), mask))
    formats = {"index": (maps.argmax(1), mask), "one-hot": (said, meant), "mixed": (said, mask)}
    found["class maps"] = Task("cross_entropy", maps, mask, formats)
    pair = (maps[:, :1] > 0).long(), (mask[:, None] > 0).long()
    found["mask"] = Task("bce", maps[:, :1], pair[1], {"one-hot": pair}, 1)

    def of_records(kind: str, outputs: list[Any], targets: list[Any]) -> Task:
        index = torch.arange(len(outputs))
        return Task("mse", index.float(), index, {kind: (outputs, targets)}, 3, (outputs, targets))

    said = ["the cat sat on the mat today", "a dog barks at the red moon", "it rains in the hills"]
    meant = ["the cat sat on the mat", "the dog barks at the red moon", "it snows in the hills"]
    found["text"] = of_records("text", said, meant)
    found["references"] = of_records("references", said, [[one] for one in meant])
    boxes = [torch.tensor([[1.0, 1, 9 + k, 9]]) for k in range(3)]
    known = {"labels": torch.tensor([1])}
    detections = [{"boxes": box, "scores": torch.tensor([0.9]), **known} for box in boxes]
    found["boxes"] = of_records("boxes", detections, [{"boxes": boxes[0], **known}] * 3)
    pair = tuple(torch.randint(2, (3, 4, 4, 2)) for _ in range(2))
    found["panoptic"] = of_records("panoptic", list(pair[0]), list(pair[1]))._replace(
        inputs={"panoptic": pair}
    )
    answers = [{"answers": {"text": [one]}, "id": str(k)} for k, one in enumerate(meant)]
    replies = [{"prediction_text": one, "id": str(k)} for k, one in enumerate(said)]
    found["answers"] = of_records("answers", replies, answers)
    return found


class Echo(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.weight


class Scoring(kt.Model):
    task: Task

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:  # type: ignore[override]
        if self.task.records is not None:
            y_pred, y = ([side[row] for row in y.tolist()] for side in self.task.records)
            if torch.is_tensor(y[0]):
                y_pred, y = torch.stack(y_pred), torch.stack(y)
        return super().compute_metrics(x, y, y_pred, sample_weight)


def numbers(value: Any) -> list[float]:
    if isinstance(value, Mapping):
        value = [one for key, one in value.items() if key != "classes"]
    if isinstance(value, list | tuple):
        return [number for one in value for number in numbers(one)]
    return np.asarray(value, float).ravel().tolist()


def outcome(metric: Any, task: Task, direct: Callable[[], Any]) -> tuple[str, str]:
    """Return "right", "refused", "wrong" or "late", and the details."""
    model, batch_size, started = Scoring(Echo(), "cpu"), len(task.y) // 3, []
    model.task = task
    watcher = kt.callbacks.LambdaCallback(on_train_batch_begin=lambda at, _: started.append(at))
    try:
        model.compile("sgd", task.loss, [metric], learning_rate=0)
        model.fit(task.output, task.y, batch_size, 1, 0, [watcher], shuffle=False)
        kt.set_random_seed(0)  # BootStrapper draws samples.
        logs = model.evaluate(task.output, task.y, batch_size, 0, return_dict=True)
    except Exception as error:
        return "late" if len(started) > 1 else "refused", f"{type(error).__name__}: {error}"
    found = numbers({key: value for key, value in logs.items() if key != "loss"})
    try:
        kt.set_random_seed(0)
        expected = numbers(direct())
    except Exception as error:
        return "wrong", f"{found}, where a direct call raises: {error}"
    # Matrices come last in the logs.
    same = len(found) == len(expected) and any(
        np.allclose(order(found), order(expected), 1e-4, 1e-5, equal_nan=True)
        for order in ([list, sorted] if len(logs) > 2 else [list])
    )
    return ("right", "") if same else ("wrong", f"{found[:4]} for {expected[:4]}")


def torchmetrics_kinds(package: str, name: str) -> list[str]:
    """Return the kinds of input that a class is documented to take."""
    special = {
        "KLDivergence JensenShannonDivergence": "distributions",
        "ContinuousRankedProbabilityScore": "ensemble",
        "CalinskiHarabaszScore DaviesBouldinScore DunnIndex": "features",
        "ComplexScaleInvariantSignalNoiseRatio": "spectra",
        "ModifiedPanopticQuality PanopticQuality": "panoptic",
        "BLEUScore SacreBLEUScore": "references",
        "Perplexity": "tokens",
        "SQuAD": "answers",
        "ClasswiseWrapper": "Multiclass",
        "MultioutputWrapper": "values",
    }
    by_package = {
        "classification": "Binary Multiclass Multilabel",
        "segmentation": "index one-hot mixed",
        "clustering nominal": "labels",
        "regression aggregation": "values",
        "retrieval wrappers": "Binary",
        "image": "colour grey",
        "shape multimodal": "points",
        "detection": "boxes",
    }
    for table, key in ((special, name), (by_package, package)):
        for keys, kinds in table.items():
            if key in keys.split():
                return [one for one in kinds.split() if name.startswith(one)] or kinds.split()
    return [package]


def build(cls: Any, kind: str, task: Task) -> Any:
    parameters = inspect.signature(cls.__new__ if "__new__" in vars(cls) else cls.__init__)
    inner = tm.classification.BinaryAccuracy
    options = {
        **dict.fromkeys(["min_recall", "min_precision", "min_specificity", "min_sensitivity"], 0.5),
        **{"beta": 2.0, "p": 3, "data_range": 1.0, "threshold": 0.5, "num_groups": 2},
        **{"things": {0}, "stuffs": {1}, "mouth_map": [0, 1], "task": kind.lower()},
        **{"num_classes": task.classes, "num_labels": 3},
        "metric_func": tm.functional.audio.signal_noise_ratio,
        "num_outputs": task.output[0].numel(),
        "base_metric": tm.R2Score() if kind == "values" else inner(),
        "wrapped_metric": inner(),
        "task_metrics": {"one": inner()},
        "metric": tm.classification.MulticlassRecall(task.classes, average=None),
    }  # fmt: skip
    always = {"num_classes", "num_labels", "num_outputs"}
    given = {
        name: options[name]
        for name, one in parameters.parameters.items()
        if name in options and (one.default is one.empty or name in always)
    }
    if ".segmentation" in cls.__module__:
        given["input_format"] = kind
    return cls(**given)


def called(metric: Any, y_pred: Any, y_true: Any, batches: int) -> Any:
    size = len(y_true) // batches
    for start in range(0, len(y_true), size):
        metric.update(y_pred[start : start + size], y_true[start : start + size])
    return metric.compute()


def torchmetrics_cases(every: dict[str, Task]) -> Iterator[tuple[str, str, Any, Any]]:
    for package in PACKAGES.split():
        for name, cls in vars(importlib.import_module(f"torchmetrics.{package}")).items():
            is_metric = isinstance(cls, type) and issubclass(cls, tm.Metric)
            is_its_own = is_metric and cls.__module__.startswith(f"torchmetrics.{package}")
            if not is_its_own or name in [*PRETRAINED.split(), *ABSTRACT.split()]:
                continue
            for kind in torchmetrics_kinds(package, name):
                for title, task in every.items():
                    if kind in task.inputs:
                        make = partial(build, cls, kind, task)
                        batches = 1 if title == "padded tokens" else 3
                        pair = task.inputs[kind]
                        direct = partial(lambda f, *rest: called(f(), *rest), make, *pair, batches)
                        yield f"{package}.{name}", title, make, direct


def sklearn_cases(every: dict[str, Task]) -> Iterator[tuple[str, str, Any, Any]]:
    kinds = {"y_score": "scores", "y_proba": "scores", "pred_decision": "margins"}
    for name in sk.__all__:
        if not inspect.isfunction(function := getattr(sk, name)):
            continue
        parameters = [*inspect.signature(function).parameters, "", ""]
        kind = "features" if parameters[1] == "labels" else kinds.get(parameters[1], "labels")
        kind = "values" if function.__module__.endswith("_regression") else kind
        variants = [{"beta": 2.0} if name == "fbeta_score" else {}]
        if "average" in parameters and kind == "labels":
            variants += [variants[0] | {"average": one} for one in ("macro", None)]
        if "multi_class" in parameters:
            variants.append({"multi_class": "ovr"})
        for options in variants:
            metric = partial(function, **options) if options else function
            for title, task in every.items():
                has_gains = "dcg" in name and "gains" in task.inputs
                pair = task.inputs.get("gains" if has_gains else kind)
                if pair is not None:
                    arrays = [one.numpy() for one in (pair if kind == "features" else pair[::-1])]
                    yield name, title, lambda metric=metric: metric, partial(metric, *arrays)


def all_refused(verdicts: list[str]) -> bool:
    return {verdict.split()[0] for verdict in verdicts} == {"refused"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--verbose", action="store_true", help="print the refusals too")
    verbose, every, faults = parser.parse_args().verbose, tasks(), 0
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for library, cases in (("torchmetrics", torchmetrics_cases), ("sklearn", sklearn_cases)):
        by_name = defaultdict(list)
        for name, title, make, direct in cases(every):
            try:
                metric = make()
            except (
                ValueError,
                RuntimeError,
                ImportError,
            ):  # Another task, or a missing package.
                by_name[name] += []
                continue
            verdict, details = outcome(metric, every[title], direct)
            if verdict == "refused":
                try:
                    direct()
                except Exception:
                    verdict = "refused by both"
                if verbose and verdict == "refused":
                    print(f"refused  {name}, {title}: {details[:150]}")
            elif verdict in ("wrong", "late"):
                faults += 1
                print(f"{verdict:8} {name}, {title}: {details[:200]}")
            by_name[name].append(verdict)
        counts = Counter(verdict for verdicts in by_name.values() for verdict in verdicts)
        refused = [name for name, verdicts in by_name.items() if all_refused(verdicts)]
        unbuilt = [name for name, verdicts in by_name.items() if not verdicts]
        print(f"{library}: {len(by_name)} metrics in {counts.total()} cases: {dict(counts)}")
        print(f"  {len(refused)} always refused: {', '.join(refused)}")
        print(f"  {len(unbuilt)} not built here: {', '.join(unbuilt)}")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
