"""Models that between them are compiled with each of Keras's classes."""

import torch
from torch import nn

import kerastorch as kt
from kerastorch import losses, metrics

COUNTS = """TruePositives([0.4,0.6]) FalsePositives() TrueNegatives() FalseNegatives() BinaryIoU()
    PrecisionAtRecall(0.6) RecallAtPrecision(0.6) SensitivityAtSpecificity(0.7) BinaryAccuracy()
    SpecificityAtSensitivity(0.7) BinaryCrossentropy() Precision(class_id=1) Recall(top_k=2)
    AUC(curve='PR',num_thresholds=20) FBetaScore('micro',2.0,0.5)"""
# For each output: its losses, and its metrics.
OUTPUTS = {
    "values": (
        """MeanSquaredError MeanAbsoluteError MeanAbsolutePercentageError LogCosh Huber Poisson
        MeanSquaredLogarithmicError CosineSimilarity""",
        """MeanSquaredError() RootMeanSquaredError() MeanAbsoluteError() LogCoshError() Poisson()
        MeanAbsolutePercentageError() MeanSquaredLogarithmicError() CosineSimilarity() R2Score()
        PearsonCorrelation() ConcordanceCorrelation() MeanMetricWrapper(torch.maximum)""",
    ),
    "flags": ("BinaryCrossentropy BinaryFocalCrossentropy Tversky", COUNTS),
    "margins": ("Hinge SquaredHinge", "Hinge() SquaredHinge()"),
    "one_hot": (
        "CategoricalCrossentropy CategoricalFocalCrossentropy KLDivergence",
        """CategoricalAccuracy() TopKCategoricalAccuracy(2) CategoricalCrossentropy() F1Score()
        KLDivergence() OneHotMeanIoU(3) OneHotIoU(3,[0,2])""",
    ),
    "labels": (
        """SparseCategoricalCrossentropy SparseCategoricalFocalCrossentropy
        CategoricalGeneralizedCrossEntropy""",
        """SparseCategoricalAccuracy() SparseTopKCategoricalAccuracy(2) MeanIoU(3)
        SparseCategoricalCrossentropy() IoU(num_classes=3,target_class_ids=[1])""",
    ),
    "scores": ("CategoricalHinge", "CategoricalHinge()"),
    "steps": ("CTC", ""),
    "embedding": ("Circle", ""),
}
OPTIMIZERS = sorted(set(kt.optimizers.__all__) - {"MuonWithAdamW", "Optimizer", "schedules"})
SCHEDULES = """ExponentialDecay(0.02,5,0.5) InverseTimeDecay(0.02,3,0.5) CosineDecayRestarts(0.02,3)
    PiecewiseConstantDecay([2,5],[0.02,0.01,0.03]) PolynomialDecay(0.02,9,0.001,2.0)
    CosineDecay(0.0,9,warmup_target=0.02,warmup_steps=2)"""


def schedule_for(optimizer):
    """Between them, the optimizers have each schedule."""
    lines = SCHEDULES.split()
    return eval(lines[OPTIMIZERS.index(optimizer) % len(lines)], vars(kt.optimizers.schedules))


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x):
        z = self.layer(x)
        p, unit = z.softmax(1), nn.functional.normalize(z)
        found = [z.exp(), z.sigmoid(), z, p, p, z, torch.stack([z, -z, z], 1), unit]
        return dict(zip(OUTPUTS, found, strict=True))


def data(rows=13):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    labels, flags = x[:, 1:].argmax(1), (x[:, 1:] > 0).double()
    hot = nn.functional.one_hot(labels).double()
    found = [x[:, 1:].exp(), flags, flags, hot, labels, hot, 1 + labels[:, None] % 2, labels]
    return x, dict(zip(OUTPUTS, found, strict=True))


def model(device="auto", dtype=torch.float32, by_batch=True, cls=kt.Model):
    """Without `by_batch`, it lacks the losses that depend on which rows share a batch."""
    kt.set_random_seed(0)
    made, lacks = cls(Heads().to(dtype), device), [] if by_batch else ["Tversky", "Circle"]
    loss, scores = {}, {}
    for output, (names, lines) in OUTPUTS.items():
        parts = [getattr(losses, name)() for name in names.split() if name not in lacks]
        loss[output] = losses.Sum(*parts) if parts else None
        scores[output] = [eval(line, {**vars(metrics), "torch": torch}) for line in lines.split()]
    schedule = kt.optimizers.schedules.CosineDecay(0.05, 12)
    made.compile(kt.optimizers.Adam(schedule), loss, weighted_metrics=scores)
    return made


def fit(made, callbacks=()):
    x, y = data()
    return made.fit(x, y, 6, 2, 0, callbacks, sample_weight=x[:, 0].abs()).history
