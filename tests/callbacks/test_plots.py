import math
import sys

import pytest
from PIL import Image

from kerastorch.callbacks._plots import plot_history, plot_rate_sweep

ROWS = [
    {"accuracy": 0.5, "loss": 3.0, "learning_rate": 0.1, "note": "text"},
    {"accuracy": 0.9, "loss": 2.0, "val_loss": math.nan, "learning_rate": 0.1},
    {"accuracy": 0.7, "loss": 1.0, "val_loss": 1.5, "learning_rate": 0.01},
    {"accuracy": 0.8, "loss": 0.5, "val_loss": 1.5, "learning_rate": 0.001},
]
EPOCHS = [4, 5, 6, 7]


@pytest.fixture(autouse=True)
def pyplot():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    yield pyplot
    pyplot.close("all")


def lines(axes):
    return {line.get_label(): line for line in axes.lines}


def test_each_value_is_drawn_at_its_own_epoch_and_the_first_best_is_marked(pyplot):
    figure = plot_history(ROWS, EPOCHS)
    assert [axes.get_title() for axes in figure.axes] == ["loss", "accuracy", "learning_rate"]
    drawn = lines(figure.axes[0])
    assert drawn["training"].get_xydata().tolist() == [[5, 3], [6, 2], [7, 1], [8, 0.5]]
    assert list(drawn["validation"].get_xdata()) == [6, 7, 8]
    assert list(drawn["best epoch (7)"].get_xdata()) == [7, 7]
    assert [axes.get_yscale() for axes in figure.axes] == ["linear", "linear", "log"]
    assert pyplot.gcf() is figure


def test_panels_and_the_monitor_can_be_chosen():
    [axes] = plot_history(ROWS, EPOCHS, keys="val_loss", monitor="accuracy", mode="max").axes
    assert list(lines(axes)) == ["training", "validation", "best epoch (6)"]


def test_a_path_gets_the_picture_and_pyplot_keeps_nothing(tmp_path, pyplot):
    plot_history([{"loss": math.nan}], [0], tmp_path / "run.png")
    with Image.open(tmp_path / "run.png") as picture:
        assert picture.size == (400, 320)
    assert not pyplot.get_fignums()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"keys": ["acc"]}, "logged .*accuracy"), ({"monitor": "acc"}, "logged .*accuracy")],
)
def test_an_unknown_key_lists_the_logged_ones(options, message):
    with pytest.raises(ValueError, match=message):
        plot_history(ROWS, EPOCHS, **options)


def test_an_empty_history_says_to_fit():
    with pytest.raises(ValueError, match=r"fit\(\)"):
        plot_history([], [])


def test_missing_matplotlib_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plot_history(ROWS, EPOCHS)


def test_a_rate_sweep_is_scaled_to_the_fall_not_the_explosion():
    [axes] = plot_rate_sweep([1e-3, 1e-2, 1e-1, 1], [2, 1.5, 1, 1e6], 1e-2).axes
    assert axes.get_xscale() == "log"
    assert 2 < axes.get_ylim()[1] < 3
    assert "suggestion (0.01)" in lines(axes)
