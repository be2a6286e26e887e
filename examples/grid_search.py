"""Search a network's width and learning rate, in a pipeline on a frame of mixed types.

The table is made up on the spot: whether customers leave, from numbers with gaps, a category and
a flag. It needs pandas.
"""

import sys

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn

from kerastorch.callbacks import EarlyStopping
from kerastorch.sklearn import TorchClassifier


def customers(count):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "months": rng.integers(1, 72, count),
            "monthly_fee": rng.normal(60, 20, count),
            "plan": pd.Categorical(rng.choice(["basic", "family", "business"], count)),
            "pays_by_card": rng.random(count) < 0.6,
        }
    )
    # A high fee drives most customers away but keeps businesses, which no linear model can say.
    fee = (frame["monthly_fee"] - 60) / 10 * np.where(frame["plan"] == "business", -1, 1.5)
    risk = fee - (frame["months"] - 30) / 20 - frame["pays_by_card"] + rng.logistic(size=count)
    frame.loc[rng.random(count) < 0.05, "monthly_fee"] = np.nan
    return frame, np.where(risk > 0, "leaves", "stays")


class Net(nn.Module):
    def __init__(self, n_features, n_outputs, width=32):  # The first two come from the data.
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(n_features, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, n_outputs)
        )

    def forward(self, x):
        return self.layers(x)


quick = "--quick" in sys.argv
X, y = customers(300 if quick else 3000)
X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)

columns = make_column_transformer(
    (
        make_pipeline(SimpleImputer(), StandardScaler()),
        make_column_selector(dtype_include="number"),
    ),
    remainder=OneHotEncoder(handle_unknown="ignore"),
)
classifier = TorchClassifier(
    Net,
    epochs=2 if quick else 40,
    validation_split=0.15,
    callbacks=[EarlyStopping(patience=4, restore_best_weights=True)],
    random_state=0,
)
grid = {"net__module__width": [8, 64], "net__learning_rate": [1e-3, 1e-2]}
search = GridSearchCV(Pipeline([("columns", columns), ("net", classifier)]), grid, cv=3)
search.fit(X_train, y_train)

results = pd.DataFrame(search.cv_results_["params"])
print(
    results.assign(accuracy=search.cv_results_["mean_test_score"]).round(3).to_string(index=False)
)
print(f"Best: {search.best_params_}, trained for {search.best_estimator_['net'].n_iter_} epochs")
print(f"Accuracy on {len(y_test)} held-out customers: {search.score(X_test, y_test):.1%}")
