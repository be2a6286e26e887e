"""`validation_split` as the last rows, as whole groups and as a splitter."""

import numpy as np
import pytest
import sklearn
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    GroupShuffleSplit,
    PredefinedSplit,
    ShuffleSplit,
    StratifiedKFold,
    TimeSeriesSplit,
    cross_validate,
)
from sklearn.pipeline import make_pipeline

from kerastorch.sklearn import TabularClassifier, TorchClassifier, TorchRegressor, TorchTransformer
from tests.sklearn.networks import Net

pytestmark = pytest.mark.sweep

X, Y = np.arange(40.0)[:, None], np.arange(40) % 2
GROUPS = np.array(list("abcdefghij")).repeat(4)


class Spy(Net):
    def __init__(self, n_features, n_outputs):
        super().__init__(n_features, n_outputs)
        self.trained, self.validated = [], []

    def forward(self, x):
        if self.training or self.trained:
            (self.trained if self.training else self.validated).extend(x[:, 0].int().tolist())
        return super().forward(x)


def split_of(estimator):
    return sorted(estimator.model_.module.trained), sorted(estimator.model_.module.validated)


@pytest.mark.parametrize("cls", [TorchClassifier, TorchRegressor])
def test_without_shuffling_the_last_rows_are_held_out(cls):
    estimator = cls(Spy, epochs=1, shuffle=False, validation_split=0.2).fit(X, Y)
    assert split_of(estimator) == (list(range(32)), list(range(32, 40)))


@pytest.mark.parametrize(
    "estimator",
    [
        TorchClassifier(epochs=0, shuffle=False, validation_split=0.2),
        TabularClassifier(epochs=0, validation_split=PredefinedSplit([-1] * 32 + [0] * 8)),
    ],
)
def test_holding_out_a_whole_class_is_refused(estimator):
    with pytest.raises(ValueError, match=r"every sample of the classes \['z'\]"):
        estimator.fit(X, [*"xy" * 18, *"zzzz"])


def test_a_chunk_of_partial_fit_may_hold_out_a_whole_class():
    classifier = TorchClassifier(shuffle=False, validation_split=0.2)
    assert classifier.partial_fit(X, [*"xy" * 18, *"zzzz"], classes=[*"xyz"]).n_iter_ == 1


@pytest.mark.parametrize(
    ("splitter", "groups", "which"),
    [
        (GroupKFold(4), GROUPS, 0),
        (GroupShuffleSplit(random_state=3), GROUPS, 0),
        (StratifiedKFold(3), None, 0),
        (PredefinedSplit(np.where(X[:, 0] % 5, -1, 0)), None, 0),
        (TimeSeriesSplit(3, gap=2), None, -1),
    ],
)
def test_a_splitter_says_which_rows_train_and_which_validate(splitter, groups, which):
    classifier = TorchClassifier(Spy, epochs=1, validation_split=splitter).fit(X, Y, groups=groups)
    assert split_of(classifier) == tuple(map(sorted, list(splitter.split(X, Y, groups))[which]))


def test_a_splitter_with_no_seed_takes_the_estimators():
    first, again, other = (
        split_of(
            TorchRegressor(Spy, epochs=1, validation_split=ShuffleSplit(), random_state=seed).fit(
                X, Y
            )
        )
        for seed in (0, 0, 1)
    )
    assert first == again != other


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_share_holds_out_whole_groups(shuffle):
    classifier = TorchClassifier(Spy, epochs=1, validation_split=0.25, shuffle=shuffle)
    trained, validated = split_of(classifier.set_params(random_state=0).fit(X, Y, groups=GROUPS))
    assert (len(trained), len(validated)) == (28, 12)
    assert not set(GROUPS[trained]) & set(GROUPS[validated])
    assert (validated == list(range(28, 40))) != shuffle


@pytest.mark.parametrize("split", [GroupKFold(2), 0.3])
def test_a_search_routes_each_folds_groups_to_the_split(split):
    with sklearn.config_context(enable_metadata_routing=True):
        classifier = TorchClassifier(Spy, epochs=1, validation_split=split)
        arguments = {"cv": GroupKFold(2), "params": {"groups": GROUPS}, "return_estimator": True}
        found = cross_validate(classifier, X, Y, scoring=lambda *_: 0, **arguments)
    for trained, validated in map(split_of, found["estimator"]):
        assert len(trained + validated) == 20
        assert not set(GROUPS[trained]) & set(GROUPS[validated])


@pytest.mark.parametrize(
    ("split", "groups", "message"),
    [
        (0.0, GROUPS, "there is no validation_split"),
        (GroupKFold(2), None, "given no groups"),
        (0.2, GROUPS[:5], "one group for each of the 40"),
        (0.2, np.zeros(40), "in whole groups"),
        (GroupKFold, GROUPS, "unless it is a splitter"),
    ],
)
def test_groups_that_cannot_be_used_are_an_error(split, groups, message):
    with pytest.raises(ValueError, match=message):
        TorchClassifier(validation_split=split).fit(X, Y, groups=groups)


def test_a_search_by_groups_compares_splits_with_and_without_a_use_for_them():
    def shared_groups(pipeline, X, y):
        trained, validated = split_of(pipeline[-1])
        return len(set(GROUPS[trained]) & set(GROUPS[validated]))

    grid = {"torchclassifier__validation_split": [0, 0.2, ShuffleSplit(test_size=0.5)]}
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(TorchClassifier(Spy, epochs=1, random_state=0))
        search = GridSearchCV(pipeline, grid, scoring=shared_groups, cv=GroupKFold(2), refit=False)
        none, share, by_rows = search.fit(X, Y, groups=GROUPS).cv_results_["mean_test_score"]
        assert none == share == 0 < by_rows
        for estimator in (TorchRegressor(), TorchTransformer(TorchRegressor())):
            assert estimator.get_metadata_routing().consumes("fit", ["groups"])
            estimator.set_fit_request(groups=False)
            assert not estimator.get_metadata_routing().consumes("fit", ["groups"])
