"""A report's plots and its page."""

import base64
import io
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit
from sklearn import metrics
from sklearn.calibration import calibration_curve

import kerastorch as kt
from kerastorch import preprocessing as prep
from tests.report.test_figures import TAGS, VALUES, WEIGHTS, Same, X, Y, close, compiled

pytestmark = pytest.mark.cpu_only


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)

    def files(self, kind):
        start = f"data:image/{kind};base64,"
        return [base64.b64decode(one[len(start) :]) for one in self.sources if start in one]


def test_odd_class_names_stay_text_on_a_page_that_needs_no_other_file(tmp_path):
    names = np.array(["<script>", "$x$", "_猫 $\\b$"])
    model = kt.Model(Same(), target_preprocessor=prep.Labels(classes=list(names)))
    model.compile("sgd", "cross_entropy")
    report = model.report(X, names[Y], by={"<iframe>": names[Y]}, verbose=0)
    report.to_html(tmp_path / "report.html")

    text = (tmp_path / "report.html").read_text("utf-8")
    page = Page(text)
    assert report._repr_html_() in text
    assert not page.tags & {"script", "iframe", "link"}
    assert all(one.startswith("data:") for one in page.sources)
    assert all(name in "".join(page.texts) for name in names)
    assert max(one.count("$") for one in page.texts) == 1  # A notebook would typeset a pair.
    for svg in page.files("svg+xml")[:2]:
        words = [one.text or "" for one in ElementTree.fromstring(svg).iter()]
        assert all(any(word.startswith(name) for word in words) for name in names)


def test_the_plots_hold_scikit_learns_numbers_under_weights():
    logits, y, counts = X[:, 0].astype(float), TAGS[:, 0], (2 * WEIGHTS).astype(int)
    report = compiled("bce").report(logits, y, sample_weight=counts, verbose=0)
    confusion, curve, calibration = report.plot(io.BytesIO()).axes

    expected = metrics.confusion_matrix(y, logits > 0, sample_weight=counts)
    assert [int(one.get_text()) for one in confusion.texts] == list(expected.flat)
    y, chances = y.repeat(counts), expit(logits).repeat(counts)
    close(curve.lines[0].get_data()[::-1], metrics.precision_recall_curve(y, chances)[:2])
    close(calibration.lines[1].get_data()[::-1], calibration_curve(y, chances, n_bins=10))


def test_the_worst_images_are_shown_as_they_are():
    images = np.random.default_rng(0).integers(0, 256, (20, 3, 8, 9)) / 255
    report = compiled("mse", module=Same(lambda x: x.mean((1, 2, 3)))).report(
        images, VALUES[:20, 0], verbose=0
    )

    worst = images[np.abs(images.mean((1, 2, 3)) - VALUES[:20, 0]).argmax()].transpose(1, 2, 0)
    close(Image.open(io.BytesIO(Page(report.to_html()).files("png")[0])), worst * 255)
    close(report.plot(io.BytesIO()).axes[2].images[0].get_array(), worst * 255)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "x", "y"),
    [
        ("bce", X, TAGS * [1, 0, 1]),
        ("hinge", X[:, :1], 2 * TAGS[:, 0] - 1),
        ("cross_entropy", np.tile(X, 20)[:1], Y[:1]),
        ("cross_entropy", X * np.nan, Y),
        ("mse", X * np.nan, VALUES),
    ],
    ids=["a label that is never true", "no probabilities", "one row", "diverged", "diverged too"],
)
def test_awkward_results_still_give_a_page(loss, x, y):
    report = compiled(loss).report(x, y, verbose=0, check_finite=False)
    assert len(Page(report.to_html()).files("svg+xml")) == 2 + (loss in ("bce", "cross_entropy"))
    assert f"Report on {len(x)} rows" in repr(report)
