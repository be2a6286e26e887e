"""A label that is too long for its frames has an infinite loss under CTC."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kerastorch.losses import CTC
from tests.support.plain import assert_untouched, compiled, weights

X = torch.randn(6, 4, 3)  # 4 frames.
FITTING = torch.tensor([[1, 2, 1, 2, 0], [1, 1, 2, 0, 0], [2, 0, 0, 0, 0]] * 2)


def with_row_4(label):
    return torch.cat([FITTING[:4], torch.tensor([label]), FITTING[5:]])


def torchs(logits, labels, **options):
    lengths = (labels != 0).sum(1).tolist()
    log_p = logits.log_softmax(2).transpose(0, 1)
    return F.ctc_loss(log_p, labels, [4] * len(labels), lengths, **options)


@pytest.mark.parametrize("label", [[1, 2, 1, 2, 1], [1, 1, 1, 0, 0]])
def test_a_label_that_is_too_long_is_named_before_any_update(label):
    model = compiled(nn.Linear(3, 3), "sgd", CTC())
    before = weights(model.module)
    with pytest.raises(ValueError, match="row 4 of the targets.*needs 5 frames.*gives 4"):
        model.fit(X, with_row_4(label), batch_size=2, shuffle=False, verbose=0)
    assert_untouched(model.module, before)


@pytest.mark.parametrize("loss", [CTC(), torchs])
def test_in_a_stream_it_is_named_before_its_own_update(loss):
    model = compiled(nn.Linear(3, 3), "sgd", loss)
    batches = list(zip(X.split(3), with_row_4([1, 1, 1, 0, 0]).split(3), strict=True))
    with pytest.raises(ValueError, match="row 1 of the batch"):
        model.fit(iter(batches), verbose=0)
    assert model.module.weight.isfinite().all()


def test_labels_that_just_fit_and_rows_that_torch_zeroes_are_no_error():
    expected = torchs(X, FITTING, reduction="none").mean()
    torch.testing.assert_close(CTC()(FITTING, X), expected)
    model = compiled(nn.Linear(3, 3), "sgd", lambda pred, y: torchs(pred, y, zero_infinity=True))
    model.fit(X, with_row_4([1, 1, 1, 0, 0]), verbose=0)
    assert model.module.weight.isfinite().all()
