import pytest
from sklearn import clone
from sklearn.utils import estimator_checks, get_tags
from sklearn.utils.estimator_checks import parametrize_with_checks

from kerastorch.sklearn import TorchClassifier, TorchRegressor, TorchTransformer

pytestmark = pytest.mark.sweep

TRANSFORMERS = [
    TorchTransformer(cls(epochs=2, module__width=3)) for cls in (TorchClassifier, TorchRegressor)
]
ESTIMATORS = [TorchClassifier(), TorchRegressor(), *TRANSFORMERS]
CHECKS = parametrize_with_checks(ESTIMATORS)
# These fit once for each of many containers, and never look at how well.
OF_CONTAINERS = ("check_estimator_sparse", "check_estimators_dtypes", "data_not_an_array")


# scikit-learn 1.6 hands pytest a generator, which pytest has deprecated.
@pytest.mark.slow
@pytest.mark.parametrize(("estimator", "check"), list(CHECKS.args[1]), **CHECKS.kwargs)
def test_default_estimators_pass_scikit_learns_check(estimator, check):
    if hasattr(estimator, "epochs") and any(words in repr(check) for words in OF_CONTAINERS):
        estimator = clone(estimator).set_params(epochs=2)
    check(estimator)


@pytest.mark.parametrize("cls", [TorchClassifier, TorchRegressor])
def test_feature_names_follow_scikit_learns_rules(cls):
    estimator_checks.check_dataframe_column_names_consistency(cls.__name__, cls(epochs=2))


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform,
    ],
)
def test_the_transformer_names_its_columns_by_scikit_learns_rules(check):
    check("TorchTransformer", clone(TRANSFORMERS[1]))


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_no_tag_excuses_a_check(estimator):
    tags = get_tags(estimator)
    assert not getattr(tags.classifier_tags or tags.regressor_tags, "poor_score", False)
    assert not any([tags.non_deterministic, tags.no_validation, tags._skip_test])
