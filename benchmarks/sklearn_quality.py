"""Compare the estimators at their default settings with scikit-learn's, on its bundled data.

Each sits behind a StandardScaler, and is scored by shuffled 5-fold cross-validation. A figure is
the mean over `--seeds` seeds, each of which sets both the folds and the networks.
"""

import argparse
import warnings

import numpy as np
from sklearn import datasets
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from kerastorch.sklearn import TorchClassifier, TorchRegressor

CLASSIFIERS = (TorchClassifier(), MLPClassifier(), LogisticRegression())
REGRESSORS = (TorchRegressor(), MLPRegressor(), Ridge())
TASKS = {
    "digits, accuracy": (datasets.load_digits, CLASSIFIERS),
    "breast cancer, accuracy": (datasets.load_breast_cancer, CLASSIFIERS),
    "wine, accuracy": (datasets.load_wine, CLASSIFIERS),
    "diabetes, R²": (datasets.load_diabetes, REGRESSORS),
}


def score(estimator, X, y, seed):
    splitter = StratifiedKFold if is_classifier(estimator) else KFold
    pipeline = make_pipeline(StandardScaler(), clone(estimator).set_params(random_state=seed))
    folds = splitter(5, shuffle=True, random_state=seed)
    return cross_val_score(pipeline, X, y, cv=folds, error_score="raise").mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="the start of a row's name, such as wine")
    arguments = parser.parse_args()
    seeds = range(arguments.seeds)
    warnings.simplefilter("ignore", ConvergenceWarning)
    print("| Data | kerastorch | scikit-learn's MLP | Linear model |\n|---|---|---|---|")
    for name, (load, estimators) in TASKS.items():
        if not name.startswith(arguments.only):
            continue
        X, y = load(return_X_y=True)
        means = [np.mean([score(one, X, y, seed) for seed in seeds]) for one in estimators]
        print(f"| {name} | {' | '.join(f'{mean:.3f}' for mean in means)} |", flush=True)


if __name__ == "__main__":
    main()
