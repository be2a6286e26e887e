import pytest
from sklearn.utils import estimator_checks, get_tags
from sklearn.utils.estimator_checks import parametrize_with_checks

from kerastorch.sklearn import TorchClassifier, TorchRegressor

pytestmark = pytest.mark.sweep

CHECKS = parametrize_with_checks([TorchClassifier(), TorchRegressor()])


# scikit-learn 1.6 hands pytest a generator, which pytest has deprecated.
@pytest.mark.parametrize(("estimator", "check"), list(CHECKS.args[1]), **CHECKS.kwargs)
def test_default_estimators_pass_scikit_learns_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("cls", [TorchClassifier, TorchRegressor])
def test_feature_names_follow_scikit_learns_rules(cls):
    estimator_checks.check_dataframe_column_names_consistency(cls.__name__, cls(epochs=2))


@pytest.mark.parametrize("cls", [TorchClassifier, TorchRegressor])
def test_no_tag_excuses_a_check(cls):
    tags = get_tags(cls())
    assert not (tags.classifier_tags or tags.regressor_tags).poor_score
    assert not any([tags.non_deterministic, tags.no_validation, tags._skip_test])
