import os
import re
import sys
import threading
import time
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial

import pytest
import torch
from sklearn.metrics import roc_auc_score

from kerastorch.callbacks import EarlyStopping, LambdaCallback
from kerastorch.callbacks import _display as display
from kerastorch.metrics import AUC, Accuracy
from tests.support.plain import Echo, compiled, mlp, table

needs_pty = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")


@contextmanager
def printing_to(kind, columns=120):
    """Point stdout at a real terminal or pipe, and give a list that ends up holding its text."""
    reader, writer = os.openpty() if kind == "terminal" else os.pipe()
    if kind == "terminal":
        import fcntl
        import struct
        import termios

        fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", columns and 24, columns, 0, 0))
    chunks, text = [], []

    def drain():
        with suppress(OSError):  # A terminal's way of ending.
            chunks.extend(iter(partial(os.read, reader, 4096), b""))

    thread = threading.Thread(target=drain)
    thread.start()
    try:
        with open(writer, "w", encoding="utf-8") as file, redirect_stdout(file):
            yield text
    finally:
        thread.join()
        os.close(reader)
        text.append(b"".join(chunks).decode())


@pytest.fixture
def ticking(monkeypatch):
    """A callback under which each batch takes 30 ms, on the display's clock."""

    class Clock:
        now = time.monotonic()

        def monotonic(self):
            return self.now

        def tick(self, *_):
            self.now += 0.03

    clock = Clock()
    monkeypatch.setattr(display, "time", clock)
    return LambdaCallback(on_train_batch_end=clock.tick, on_test_batch_end=clock.tick)


@pytest.fixture
def model():
    return compiled(mlp(), "sgd", "cross_entropy", ["accuracy"])


def screen(text):
    """Return the lines that a terminal is left showing."""
    lines = []
    for raw in text.split("\n"):
        line = ""
        for piece in raw.split("\r"):
            line = piece + line[len(piece) :]
        lines.append(line.rstrip())
    return [line for line in lines if line]


LINE = r"Epoch \d/\d - \d+/\d+ - [\d.]+s - loss: [\d.]+ - accuracy: [\d.]+ - learning_rate: 0.001"


@pytest.mark.sweep
@pytest.mark.parametrize("verbose", ["auto", 1, 2])
def test_a_pipe_gets_one_line_an_epoch_and_no_control_characters(model, ticking, verbose):
    batches = 1000 if verbose == "auto" else 10
    with printing_to("pipe") as text:
        model.fit(*table(batches), 1, 3, verbose, [ticking])
    assert re.fullmatch(f"({LINE}\n){{3}}", text[0])


@needs_pty
@pytest.mark.parametrize("columns", [120, 0])
def test_a_terminal_gets_a_throttled_bar_that_gives_way_to_the_line(model, ticking, columns):
    with printing_to("terminal", columns) as text:
        model.fit(*table(40), 1, 2, callbacks=[ticking])
    bars = re.findall(r"\rEpoch 1/2 +\d+/40 \|.{6,}?\| [\d:]+<[\d:]+  30ms/step.*?accu", text[0])
    assert 8 <= len(bars) <= 12
    assert [bool(re.fullmatch(LINE, line)) for line in screen(text[0])] == [True, True]


def frames(text):
    return [one.rstrip() for one in text.split("\r") if "/step" in one]


@needs_pty
@pytest.mark.parametrize(
    ("names", "shown"),
    [
        ("accuracy precision recall f1", "accu x prec x reca x f1 x"),
        (
            "mean_squared_error mean_absolute_error true_positives true_negatives",
            "mse x mae x tp x tn x",
        ),
        ("auc auc_1 precision precision_1", "auc x auc_ x prec x p1 x"),
    ],
)
def test_four_metrics_fit_80_columns_and_nothing_shifts(ticking, names, shown):
    model = compiled(mlp(), "sgd", "cross_entropy", [Accuracy(name=one) for one in names.split()])
    with printing_to("terminal", 80) as text:
        model.fit(*table(24), 1, callbacks=[ticking])
    (layout,) = {
        re.sub(r"[ \d]\d/24( \|.*\|)?", "n", re.sub(r"\d\.\d+", "x", f)) for f in frames(text[0])
    }
    assert " ".join(layout.split()) == f"1/1 n 30ms/step loss x {shown}"
    (width,) = {len(one) for one in frames(text[0])}
    assert width < 80


@needs_pty
@needs_pty
def test_values_that_do_not_fit_are_left_out_whole(ticking):
    names = ["one", "two", "three", "four", "five", "six", "seven"]
    model = compiled(mlp(), "sgd", "cross_entropy", [Accuracy(name=one) for one in names])
    with printing_to("terminal", 80) as text:
        model.fit(*table(24), 1, callbacks=[ticking])
    endings = {re.sub(r"\d\.\d{3}", "x", one.split("/step ")[1]) for one in frames(text[0])}
    assert endings == {"los x one x two x thr x fou x ..."}


def test_the_bar_moves_though_a_metric_is_slow_to_read(ticking):
    class Slow(AUC):
        def result(self):
            reads.append(None)
            display.time.now += 1
            return super().result()

    reads = []
    with printing_to("terminal") as text:
        compiled(mlp(), "sgd", "cross_entropy", [Slow()]).fit(*table(40), 1, callbacks=[ticking])
    assert len({one.split()[2] for one in frames(text[0])}) == 10
    assert len(reads) == 3  # Twice to learn that it is slow, and once at the end.


@needs_pty
def test_a_bar_with_no_total_shows_it_as_unknown(model, ticking):
    with printing_to("terminal") as text:
        model.fit(iter([table()] * 9), callbacks=[ticking])
    assert re.search(r"\rEpoch 1/1 8/\? .*loss: ", text[0])


@needs_pty
def test_verbose_2_prints_lines_on_a_terminal_too(model, ticking):
    with printing_to("terminal") as text:
        model.fit(*table(), 1, 1, 2, [ticking])
    assert re.fullmatch(f"{LINE}\r\n", text[0])


@needs_pty
def test_verbose_0_prints_nothing(model, ticking, capfd):
    x, y = table()
    with printing_to("terminal") as text:
        model.fit(x, y, 1, 3, 0, [ticking, EarlyStopping(min_delta=9)], validation_data=(x, y))
        model.evaluate(x, y, 1, 0, callbacks=[ticking])
        model.predict(x, 1, 0)
    assert (*text, *capfd.readouterr()) == ("", "", "")


@needs_pty
def test_a_metric_that_is_not_defined_on_the_first_rows_does_not_stop_the_bar(ticking):
    model, y = compiled(Echo(), "sgd", "bce", [roc_auc_score]), torch.arange(20) // 10
    with printing_to("terminal"):
        assert model.evaluate(y * 1.0, y, 1, callbacks=[ticking])[1] == 1


@needs_pty
def test_an_exception_clears_the_bar(model, ticking):
    def interrupt(batch, logs):
        if batch == 10:
            raise KeyboardInterrupt

    with printing_to("terminal") as text, pytest.raises(KeyboardInterrupt):
        model.fit(*table(), 1, callbacks=[ticking, LambdaCallback(on_batch_end=interrupt)])
    assert "Epoch 1/1" in text[0]
    assert screen(text[0]) == []
