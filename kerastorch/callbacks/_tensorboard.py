"""The logs, as event files for TensorBoard."""

import secrets
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from kerastorch._base.every import Every, check_frequency
from kerastorch._base.files import PathLike, as_path, list_folder
from kerastorch._base.tree import map_tensors
from kerastorch.callbacks._base import validates_by_clock
from kerastorch.callbacks._event_files import EventFiles
from kerastorch.callbacks._file_logger import FileLogger
from kerastorch.callbacks._logger import Status, numbers_in
from kerastorch.callbacks._tensorboard_module import (
    Labels,
    embeddings_of,
    write_graph,
    write_weights,
)


def _span(batches: Any) -> tuple[int, int]:
    match batches:
        case int() if batches >= 0:
            return batches, batches
        case [int(first), int(last)] if 0 < first <= last:
            return first, last
    raise ValueError(
        "profile_batch must be a batch's number, a pair such as (10, 20), or 0 for none, "
        f"but got {batches!r}."
    )


def _is_due(freq: int | Every, epoch: int) -> bool:
    return not isinstance(freq, Every) and freq > 0 and epoch % freq == 0


class TensorBoard(FileLogger):
    """Write the logs as event files for TensorBoard. It needs `pip install tensorboard`.

    View them with `tensorboard --logdir logs`. The names are those of Keras: `loss` becomes
    `epoch_loss` in the run `train`, and `val_loss` gets the same tag in the run `validation`, so
    the two curves share a chart. They are plotted against the epoch, counted from 0. Whatever is
    due by an `Every`, including validation, is plotted against the step, as `step_loss` and so on.

    A fit with `initial_epoch` continues the curves. So does a run that `BackupAndRestore` resumes,
    after the events written since the backup have been removed. With several workers, only worker
    0 writes, so a sharded model cannot use `histogram_freq`, `embeddings_freq` or `write_graph`.

    Args:
        log_dir: The folder for the event files. Give each experiment its own. It may be an fsspec
            URL, such as `s3://bucket/run`, to which the files are uploaded at each backup, at the
            end, and in between at most every ten seconds.
        histogram_freq: How often to write a histogram of each parameter: a number of epochs or an
            `Every`. 0 writes none.
        write_graph: Whether to trace the module on its first batch and write its graph. Unlike in
            Keras this is off by default, because tracing runs `forward` again. If the module
            cannot be traced, you get a `TrackerWarning` and training continues.
        write_images: Whether to write each parameter as a grey image along with its histogram.
        write_steps_per_second: Whether to write each epoch's training batches per second, as
            `epoch_steps_per_second`.
        update_freq: How often to write the running means and the learning rate within an epoch.
            `"epoch"` writes none. `"batch"` or a number of batches writes `batch_loss` and so on,
            against the batches trained since `compile`. An `Every` writes `step_loss` and so on.
        profile_batch: The batch to trace with `torch.profiler`, counted from 1 in this fit, or a
            pair with the first and the last batch. 0 traces none. The trace is written to
            `train/*.pt.trace.json`, which Perfetto can open.
        embeddings_freq: How often to write each `Embedding` for TensorBoard's projector: a number
            of epochs or an `Every`. 0 writes none.
        embeddings_metadata: The path of a file with one label a line for the embedding's rows, or
            a dict of such paths by submodule name.

    Example:
        >>> import os, tempfile, torch, kerastorch as kt
        >>> from kerastorch.callbacks import TensorBoard
        >>> model = kt.Model(torch.nn.Linear(4, 1))
        >>> model.compile("adam", "mse")
        >>> x, y = torch.randn(64, 4), torch.randn(64, 1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     board = TensorBoard(folder, histogram_freq=1)
        ...     history = model.fit(x, y, validation_split=0.25, callbacks=[board], verbose=0)
        ...     print(sorted(os.listdir(folder)))
        ['train', 'validation']
    """

    changes_logs_or_data = False
    _files: EventFiles | None = None

    def __init__(
        self,
        log_dir: PathLike = "logs",
        histogram_freq: int | Every = 0,
        write_graph: bool = False,
        write_images: bool = False,
        write_steps_per_second: bool = False,
        update_freq: str | int | Every = "epoch",
        profile_batch: int | tuple[int, int] = 0,
        embeddings_freq: int | Every = 0,
        embeddings_metadata: Labels = None,
    ) -> None:
        check_frequency("histogram_freq", histogram_freq, least=0)
        check_frequency("embeddings_freq", embeddings_freq, least=0)
        check_frequency("update_freq", update_freq, "epoch", "batch")
        _span(profile_batch)
        self.log_dir, self.histogram_freq, self.write_graph = log_dir, histogram_freq, write_graph
        self.write_steps_per_second, self.update_freq = write_steps_per_second, update_freq
        self.write_images, self.profile_batch = write_images, profile_batch
        self.embeddings_freq, self.embeddings_metadata = embeddings_freq, embeddings_metadata
        self._profiler: torch.profiler.profile | None = None
        self._hook: Any = None
        self._inputs: Any = None
        self._graph_due = False

    def idle_hooks(self) -> list[Any]:
        is_idle = self.update_freq == "epoch" or isinstance(self.update_freq, Every)
        by_epoch = [TensorBoard.on_train_batch_end] if is_idle else []
        return [] if self.profile_batch else [TensorBoard.on_train_batch_begin, *by_epoch]

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._batches_begun = 0
        self._place: dict[str, Any] | None = None  # In the files, as a backup has it.
        shows_module = self.histogram_freq or self.embeddings_freq or self.write_graph
        if shows_module and self.fit_state.is_sharded:
            raise ValueError(
                "TensorBoard writes from worker 0, which holds only a part of a sharded model. "
                "Leave out histogram_freq, embeddings_freq and write_graph."
            )
        if self.embeddings_freq:
            # A bad name or file fails here, before the first epoch.
            list(embeddings_of(self.model.module, self.embeddings_metadata))
        self._graph_due = self.write_graph and self.model.worker_rank == 0

    def open(self, run_id: str | None) -> str:
        root, run_id = as_path(self.log_dir), run_id or secrets.token_hex(4)
        self._has_events = bool(list_folder(root / "train"))
        self._files = EventFiles(root, run_id, self._place)
        self._files.writer("train")  # Now, so that a bad folder costs no epoch.
        return run_id

    def log_values(self, values: dict[str, float], step: int) -> None:
        self._write_logs("step_{}", values, step)

    def close(self, status: Status) -> None:
        self._stop_profiling()
        if self._files is not None:
            vars(self).pop("_files").close()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(epoch, logs)
        self._began, self._testing = (time.perf_counter(), self.fit_state.total_batches), 0.0
        if self._graph_due:
            self._hook = self.model.module.register_forward_pre_hook(self._keep, with_kwargs=True)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._batches_begun += 1
        if self._batches_begun == _span(self.profile_batch)[0] and self.model.worker_rank == 0:
            save = torch.profiler.tensorboard_trace_handler(str(self._opened().folder / "train"))
            self._profiler = torch.profiler.profile(on_trace_ready=save, acc_events=True)
            self._profiler.start()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._batches_begun == _span(self.profile_batch)[1]:
            self._stop_profiling()
        every, done = self.update_freq, self.fit_state.total_batches
        if every == "batch" or (not isinstance(every, str | Every) and done % every == 0):
            rate = self.fit_state.last_learning_rate
            self._write("train", "batch_{}", {**logs, "learning_rate": rate}, done)
            self.fit_state.end_interval()

    def on_test_begin(self, logs: Any = None) -> None:
        self._test_began = time.perf_counter()

    def on_test_end(self, logs: Any = None) -> None:
        if self.fit_state.is_fitting:
            self._testing += time.perf_counter() - self._test_began
        else:
            done = self.fit_state.total_batches
            self._write("validation", "evaluation_{}_vs_iterations", logs, done)

    def on_validation_result(self, logs: Any = None) -> None:
        if validates_by_clock(self):
            self._send(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.model.worker_rank > 0:
            return
        if self.write_steps_per_second:
            seconds = time.perf_counter() - self._began[0] - self._testing
            speed = (self.fit_state.total_batches - self._began[1]) / seconds
            logs = {**logs, "steps_per_second": speed}
        if _is_due(self.histogram_freq, epoch):
            self._write_weights(epoch)
        if _is_due(self.embeddings_freq, epoch):
            self._write_embeddings(epoch)
        if self._graph_due:
            inputs = self._inputs
            self._forget_inputs()
            write_graph(self._opened().writer("train"), self.model.module, inputs)
        self._write_logs("epoch_{}", logs, epoch)

    def release_resources(self) -> None:
        if not self.fit_state.is_fitting:
            self._forget_inputs()
            super().release_resources()
            if self._files is not None:  # A plain `evaluate` has opened them.
                self.close("finished")

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "place": self._files.place() if self._files else None}

    def _take_up(self, state: dict[str, Any]) -> None:
        super()._take_up(state)
        self._place = state.get("place")

    def _schedule_logging(self) -> None:
        if isinstance(self.update_freq, Every):
            self._log_step_every(self.update_freq)
        for freq, write in (
            (self.histogram_freq, self._write_weights),
            (self.embeddings_freq, self._write_embeddings),
        ):
            if isinstance(freq, Every):
                self.fit_state.call_every(freq, partial(self._at_step, write))

    def _rewinds(self) -> str:
        return str(self.log_dir)

    def _steps_in_run(self) -> int:
        """A model that trains on in one folder continues its curves."""
        state = self.fit_state
        has_trained = state.total_updates or state.arguments["initial_epoch"]
        if self.fit_state.step or not (self._has_events and has_trained):
            return 0
        return max(self._last_fit[1], state.total_updates)

    def _at_step(self, write: Callable[[int], None]) -> None:
        write(self._steps_before_fit + self.fit_state.step)

    def _write_logs(self, tag: str, logs: Mapping[str, Any], step: int) -> None:
        training = {key: value for key, value in logs.items() if not key.startswith("val_")}
        validation = {key[4:]: value for key, value in logs.items() if key.startswith("val_")}
        self._write("train", tag, training, step)
        self._write("validation", tag, validation, step)
        self._opened().flush()

    def _write_weights(self, step: int) -> None:
        if self.model.worker_rank == 0:
            write_weights(
                self._opened().writer("train"), self.model.module, step, self.write_images
            )

    def _write_embeddings(self, step: int) -> None:
        if self.model.worker_rank == 0:
            for name, table, labels in embeddings_of(self.model.module, self.embeddings_metadata):
                self._opened().writer("train").add_embedding(
                    table.float(), labels, global_step=step, tag=name
                )

    def _stop_profiling(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            profiler.stop()

    def _opened(self) -> EventFiles:
        self._files = self._files or EventFiles(as_path(self.log_dir), secrets.token_hex(4))
        return self._files

    def _write(self, run: str, tag: str, logs: Mapping[str, Any], step: int) -> None:
        for key, value in numbers_in(logs).items() if self.model.worker_rank == 0 else ():
            self._opened().writer(run).add_scalar(tag.format(key), value, step)

    def _keep(self, module: nn.Module, *inputs: Any) -> None:
        self._inputs = map_tensors(lambda tensor: tensor.detach().clone(), inputs)
        self._hook.remove()

    def _forget_inputs(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook, self._inputs, self._graph_due = None, None, False
