"""The logs, as event files for TensorBoard."""

import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import nn

from kerastorch._base.every import Every, check_frequency
from kerastorch._base.files import as_path
from kerastorch._base.random import keeping_random_state
from kerastorch._base.tree import map_tensors
from kerastorch.callbacks._base import Callback, validates_by_clock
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


def _is_url(path: Any) -> bool:
    return isinstance(path, str) and "://" in path


class TensorBoard(Callback):
    """Write the logs for `tensorboard --logdir logs`, under the names that Keras uses.

    `loss` becomes `epoch_loss` in the run `log_dir/train`, and `val_loss` the same tag in
    `log_dir/validation`, so the two share a chart. Steps are epochs, counted from 0. What is
    due by an `Every` is written against the fit's steps, as `step_loss` and so on.

    Args:
        log_dir: Give each experiment its own. It may be a URL, such as `s3://bucket/run`.
        histogram_freq: Write a histogram of each parameter every so many epochs. 0 is never.
        write_graph: Trace the module on its first batch, and write its graph.
        write_images: Beside each histogram, write the parameter as a grey image.
        write_steps_per_second: Also write each epoch's batches per second.
        update_freq: `"batch"`, or a number of batches, also writes `batch_loss` and so on.
            This and the other two frequencies may be an `Every`.
        profile_batch: A batch of this `fit`, counted from 1, or the first and the last of several,
            to trace with `torch.profiler`. 0 is none.
        embeddings_freq: Write each `Embedding` for the projector every so many epochs. 0 is never.
        embeddings_metadata: A file with a label for each row, or such files by submodule name.
    """

    changes_logs_or_data = False

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "logs",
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
        if _span(profile_batch)[0] and _is_url(log_dir):
            raise ValueError(
                f"torch's profiler writes only local files, but log_dir is {log_dir!r}. "
                "Profile with a local log_dir."
            )
        self.log_dir, self.histogram_freq, self.write_graph = log_dir, histogram_freq, write_graph
        self.write_steps_per_second, self.update_freq = write_steps_per_second, update_freq
        self.write_images, self.profile_batch = write_images, profile_batch
        self.embeddings_freq, self.embeddings_metadata = embeddings_freq, embeddings_metadata
        self._writers: dict[str, Any] = {}
        self._profiler: torch.profiler.profile | None = None
        self._hook: Any = None
        self._inputs: Any = None
        self._graph_due = False

    def idle_hooks(self) -> list[Any]:
        is_idle = self.update_freq == "epoch" or isinstance(self.update_freq, Every)
        by_epoch = [TensorBoard.on_train_batch_end] if is_idle else []
        return [] if self.profile_batch else [TensorBoard.on_train_batch_begin, *by_epoch]

    def on_train_begin(self, logs: Any = None) -> None:
        self._batches_begun, self._written_at = 0, -1
        for freq, write in (
            (self.update_freq, lambda step: self._write_logs("step_{}", self._step_logs(), step)),
            (self.histogram_freq, self._write_weights),
            (self.embeddings_freq, self._write_embeddings),
        ):
            if isinstance(freq, Every):
                self.fit_state.call_every(freq, partial(self._at_step, write))
        shows_module = self.histogram_freq or self.embeddings_freq or self.write_graph
        if shows_module and self.fit_state.is_sharded:
            raise ValueError(
                "TensorBoard writes from worker 0, which holds only a part of a sharded model. "
                "Leave out histogram_freq, embeddings_freq and write_graph."
            )
        if self.embeddings_freq:
            # A bad name or file fails here, before the first epoch.
            list(embeddings_of(self.model.module, self.embeddings_metadata))
        if self.model.worker_rank == 0:
            self._writer("train")  # Now, so that a missing package or a bad folder costs no epoch.
            self._graph_due = self.write_graph

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._began, self._testing = (time.perf_counter(), self.fit_state.total_batches), 0.0
        if self._graph_due:
            self._hook = self.model.module.register_forward_pre_hook(self._keep, with_kwargs=True)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._batches_begun += 1
        if self._batches_begun == _span(self.profile_batch)[0] and self.model.worker_rank == 0:
            save = torch.profiler.tensorboard_trace_handler(str(as_path(self.log_dir) / "train"))
            self._profiler = torch.profiler.profile(on_trace_ready=save, acc_events=True)
            self._profiler.start()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._batches_begun == _span(self.profile_batch)[1]:
            self._stop_profiling()
        every, done = self.update_freq, self.fit_state.total_batches
        if every == "batch" or (not isinstance(every, str | Every) and done % every == 0):
            rate = self.fit_state.last_learning_rate
            self._write("train", "batch_{}", {**logs, "learning_rate": rate}, done)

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
            self._written_at = self.fit_state.step
            self._write_logs("step_{}", logs, self.fit_state.step)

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
            write_graph(self._writer("train"), self.model.module, inputs)
        self._write_logs("epoch_{}", logs, epoch)

    def _at_step(self, write: Callable[[int], None]) -> None:
        write(self.fit_state.step)

    def _step_logs(self) -> Mapping[str, Any]:
        state = self.fit_state
        return {} if self._written_at == state.step else state.read_logs()

    def _write_logs(self, tag: str, logs: Mapping[str, Any], step: int) -> None:
        training = {key: value for key, value in logs.items() if not key.startswith("val_")}
        validation = {key[4:]: value for key, value in logs.items() if key.startswith("val_")}
        self._write("train", tag, training, step)
        self._write("validation", tag, validation, step)
        for writer in self._writers.values():
            writer.flush()

    def _write_weights(self, step: int) -> None:
        if self.model.worker_rank == 0:
            write_weights(self._writer("train"), self.model.module, step, self.write_images)

    def _write_embeddings(self, step: int) -> None:
        if self.model.worker_rank == 0:
            for name, table, labels in embeddings_of(self.model.module, self.embeddings_metadata):
                self._writer("train").add_embedding(
                    table.float(), labels, global_step=step, tag=name
                )

    def release_resources(self) -> None:
        self._forget_inputs()
        self._stop_profiling()
        while self._writers:
            self._writers.popitem()[1].close()

    def _stop_profiling(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            profiler.stop()

    def _writer(self, run: str) -> Any:
        if run not in self._writers:
            try:
                # An import may draw random numbers, which would change a seeded run.
                with keeping_random_state(torch.device("cpu")):
                    from torch.utils.tensorboard import SummaryWriter
            except ImportError as error:
                raise ImportError("TensorBoard is missing. Run: pip install tensorboard") from error
            root = str(self.log_dir).rstrip("/")  # A Path would make one slash of a URL's two.
            folder = f"{root}/{run}" if _is_url(self.log_dir) else as_path(self.log_dir) / run
            self._writers[run] = SummaryWriter(str(folder))
        return self._writers[run]

    def _write(self, run: str, tag: str, logs: Mapping[str, Any], step: int) -> None:
        for key, value in logs.items() if self.model.worker_rank == 0 else ():
            if isinstance(value, Real) or getattr(value, "shape", None) == ():
                self._writer(run).add_scalar(tag.format(key), float(value), step)

    def _keep(self, module: nn.Module, *inputs: Any) -> None:
        self._inputs = map_tensors(lambda tensor: tensor.detach().clone(), inputs)
        self._hook.remove()

    def _forget_inputs(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook, self._inputs, self._graph_due = None, None, False
