"""The logs, as event files for TensorBoard."""

import os
import time
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import nn

from kerastorch._base.files import as_path
from kerastorch._base.messages import check_count
from kerastorch._base.random import keeping_random_state
from kerastorch._base.tree import map_tensors
from kerastorch.callbacks._base import Callback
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


class TensorBoard(Callback):
    """Write the logs for `tensorboard --logdir logs`, under the names that Keras uses.

    `loss` becomes `epoch_loss` in the run `log_dir/train`, and `val_loss` the same tag in
    `log_dir/validation`, so the two share a chart. Steps are epochs, counted from 0.

    Args:
        log_dir: Give each experiment its own.
        histogram_freq: Write a histogram of each parameter every so many epochs. 0 is never.
        write_graph: Trace the module on its first batch, and write its graph.
        write_images: Beside each histogram, write the parameter as a grey image.
        write_steps_per_second: Also write each epoch's batches per second.
        update_freq: `"batch"`, or a number of batches, also writes `batch_loss` and so on.
        profile_batch: A batch of this `fit`, counted from 1, or the first and the last of several,
            to trace with `torch.profiler`. 0 is none.
        embeddings_freq: Write each `Embedding` for the projector every so many epochs. 0 is never.
        embeddings_metadata: A file with a label for each row, or such files by submodule name.
    """

    changes_logs_or_data = False

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "logs",
        histogram_freq: int = 0,
        write_graph: bool = False,
        write_images: bool = False,
        write_steps_per_second: bool = False,
        update_freq: str | int = "epoch",
        profile_batch: int | tuple[int, int] = 0,
        embeddings_freq: int = 0,
        embeddings_metadata: Labels = None,
    ) -> None:
        check_count("histogram_freq", histogram_freq, 0)
        check_count("embeddings_freq", embeddings_freq, 0)
        _span(profile_batch)
        if update_freq not in ("epoch", "batch"):
            check_count("update_freq, unless it is 'epoch' or 'batch',", update_freq)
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
        by_epoch = [TensorBoard.on_train_batch_end] if self.update_freq == "epoch" else []
        return [] if self.profile_batch else [TensorBoard.on_train_batch_begin, *by_epoch]

    def on_train_begin(self, logs: Any = None) -> None:
        self._batches_begun = 0
        if self.embeddings_freq:
            # A bad name or file fails here, before the first epoch.
            list(embeddings_of(self.model.module, self.embeddings_metadata))
        if self.model.worker_rank == 0:
            self._writer("train")  # Now, so that a missing package or a bad folder costs no epoch.
            self._graph_due = self.write_graph

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._began, self._seconds = (time.perf_counter(), self.fit_state.total_batches), 0.0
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
        if every == "batch" or (every != "epoch" and done % int(every) == 0):
            rate = self.fit_state.last_learning_rate
            self._write("train", "batch_{}", {**logs, "learning_rate": rate}, done)

    def on_test_begin(self, logs: Any = None) -> None:
        if self.fit_state.is_fitting:
            self._seconds = time.perf_counter() - self._began[0]

    def on_test_end(self, logs: Any = None) -> None:
        if not self.fit_state.is_fitting:
            done = self.fit_state.total_batches
            self._write("validation", "evaluation_{}_vs_iterations", logs, done)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.model.worker_rank > 0:
            return
        training = {key: value for key, value in logs.items() if not key.startswith("val_")}
        validation = {key[4:]: value for key, value in logs.items() if key.startswith("val_")}
        if self.write_steps_per_second:
            seconds = self._seconds or time.perf_counter() - self._began[0]
            training["steps_per_second"] = (self.fit_state.total_batches - self._began[1]) / seconds
        self._write("train", "epoch_{}", training, epoch)
        self._write("validation", "epoch_{}", validation, epoch)
        train, module = self._writer("train"), self.model.module
        if self.histogram_freq and epoch % self.histogram_freq == 0:
            write_weights(train, module, epoch, self.write_images)
        if self.embeddings_freq and epoch % self.embeddings_freq == 0:
            for name, table, labels in embeddings_of(module, self.embeddings_metadata):
                train.add_embedding(table.float(), labels, global_step=epoch, tag=name)
        if self._graph_due:
            inputs = self._inputs
            self._forget_inputs()
            write_graph(train, module, inputs)
        for writer in self._writers.values():
            writer.flush()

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
            self._writers[run] = SummaryWriter(str(as_path(self.log_dir) / run))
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
