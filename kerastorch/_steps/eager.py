"""The eager step, which is the reference for every faster one.

A `Step` serves one kind of pass over one source. It calls the model's `train_step` or `test_step`,
and does the work behind the calls that those make back: the loss, the update and the metrics.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kerastorch._data.batch import Batch, Source
from kerastorch._messages import warn
from kerastorch._modes import in_mode
from kerastorch._steps.class_weights import ClassWeights
from kerastorch._steps.first_batch import FirstBatch
from kerastorch._steps.heads import with_batch_axis
from kerastorch._steps.layout import with_channels_last
from kerastorch._steps.scoreboard import Scoreboard
from kerastorch._torch_private import was_written_to
from kerastorch._tree import describe, leaves
from kerastorch._workers import Workers
from kerastorch.losses._base import Term

if TYPE_CHECKING:
    from kerastorch._model import Model


class Step:
    def __init__(
        self,
        model: "Model",
        source: Source | None,
        workers: Workers,
        training: bool,
        class_weight: Any = None,
    ) -> None:
        state = model._state
        self.model, self.state, self.workers, self.training = model, state, workers, training
        setup = state.compiled()
        self.objective, self.precision = setup.objective, setup.precision
        self.updater, self.forward = setup.updater, state.forward
        self._call = with_channels_last(state.module, state.forward)
        self._function = model.train_step if training else model.test_step
        self.own_step = model._overrides("train_step" if training else "test_step")
        self.own_loss = model._overrides("compute_loss")
        self.custom = self.own_step or self.own_loss or model._overrides("compute_metrics")
        # After `loss += penalty`, a total that is not itself the one term no longer has its terms.
        is_a_sum = self.objective.several or self.objective.losses[0].weight != 1
        self._watches_total = self.custom and is_a_sum
        self.scoreboard = Scoreboard(self.objective, workers, copies=state.step is not None)
        self.first = FirstBatch(self, None if self.custom else source)
        self.class_weights = None
        if class_weight is not None and source is not None:
            reading = self.objective.losses[0].reading
            self.class_weights = ClassWeights(class_weight, source.targets(), reading)
        self._uniform = source is not None and source.in_memory
        known = self.objective.losses_are_per_sample()
        self._extents_follow_rows = known and not self.custom and self.updater.length == 1
        self._batch: Batch | None = None
        self._bypasses_update = self.own_step  # Until it calls update.
        self._computed: list[tuple[Tensor, list[Term]]] = []  # By compute_loss, for this batch.

    @contextmanager
    def active(self) -> Iterator[None]:
        """Put the model in this step's mode, and whatever it was doing back afterwards."""
        state, outer = self.state, self.state.step
        with ExitStack() as stack:
            stack.enter_context(in_mode(state.module, self.training, state.frozen))
            stack.enter_context(torch.set_grad_enabled(self.training))
            stack.enter_context(self.first.knowing_targets())
            stack.callback(setattr, state, "step", outer)
            state.step = self
            yield

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs in order to take the same paths. Here there is one."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def __call__(self, batch: Batch) -> None:
        if self.first.is_needed(batch):
            with self.first.watching(batch):
                self._run(batch)
        else:
            self._run(batch)

    def _run(self, batch: Batch) -> None:
        if self.own_step and self.class_weights is not None:
            batch.weight = self.class_weights.apply(batch.y, None, batch.weight)
        self._batch = batch
        try:
            with self.precision.autocast():
                result = self._function(batch.packed())
            if not batch.stand_in:
                self._record(result, batch.size)
        finally:
            self._batch, self._computed = None, []

    def _record(self, result: Any, size: int) -> None:
        if not isinstance(result, Mapping):
            raise TypeError(
                f"{self._function.__name__} returned {describe(result)}, but must return a dict "
                "of the batch's means, such as {'loss': loss}."
            )
        terms = self._terms_of(result.get("loss"))
        if terms is not None:
            self.scoreboard.add_terms(terms)
        elif len(self._computed) == 1 and (self.objective.several or "loss" not in result):
            self.scoreboard.add_terms(self._computed[0][1])
        for key, value in result.items():
            if key != "loss" or terms is None:
                mean = value.detach().float().mean() if isinstance(value, Tensor) else float(value)
                self.scoreboard.add(key, mean, size)

    def _terms_of(self, loss: Any) -> list[Term] | None:
        """Return the terms of a loss that is just what `compute_loss` gave, or its `detach()`."""
        may_be_detached = isinstance(loss, Tensor) and not torch.compiler.is_compiling()
        for total, terms in self._computed:
            if loss is total or (may_be_detached and loss.is_set_to(total)):
                return None if self._watches_total and was_written_to(total) else terms
        return None

    def _size(self, y: Any, y_pred: Any) -> int:
        if self._batch is not None and (y is self._batch.y or not self.custom):
            return self._batch.size
        return next((len(t) for t in leaves((y, y_pred)) if getattr(t, "ndim", 0)), 1)

    def default(self, x: Any, y: Any, weight: Any, training: bool) -> dict[str, Any]:
        """The step of a model that overrides none."""
        model = self.model
        y_pred = self.predict(x, y)
        if y is None and self.objective.own_loss and isinstance(x, Mapping):
            y = x.get("labels")
        if self.class_weights is not None and not self.own_step:
            output = self.objective.losses[0].output(y_pred)
            if isinstance(output, Tensor):
                output = with_batch_axis(output, self._size(y, y_pred))
            weight = self.class_weights.apply(y, output, weight)
        loss = model.compute_loss(x, y, y_pred, weight)
        # Before the update, which would change an output that is a view of a parameter.
        extra = model.compute_metrics(x, y, y_pred, weight)
        if training and self.updater.needs_closure:
            ready = [loss]
            model.update(
                lambda: (
                    ready.pop() if ready else model.compute_loss(x, y, self.predict(x, y), weight)
                )
            )
        elif training:
            model.update(loss)
        return {"loss": loss, **extra}

    def predict(self, x: Any, y: Any) -> Any:
        """Run the module, passing it the targets if the loss is its own."""
        return self._call(x, self.labels(y))

    def labels(self, y: Any) -> Any:
        if not self.objective.own_loss:
            return None
        wanted = self.forward.names_labels if self.own_loss else self.forward.takes_labels
        return y if wanted else None

    def loss(self, y_pred: Any, y: Any, weight: Any) -> Tensor:
        size = self._size(y, y_pred)
        with self.precision.full():
            if self.first.uninspected:
                self.first.inspect(y_pred, y, size)
            terms = self.objective.terms(y_pred, y, weight, size)
            total = self.objective.total(terms)
        if self._watches_total:
            total = total.clone()
        self._computed.append((total, terms))
        return total

    def measure(self, y_pred: Any, y: Any, weight: Any) -> None:
        if self.scoreboard.metrics:
            stand_in = self._batch is not None and self._batch.stand_in
            with self.precision.full():
                self.scoreboard.measure(y_pred, y, weight, self._size(y, y_pred), stand_in)

    def update(
        self, loss: Tensor | Callable[[], Tensor], optimizer: Any, retain_graph: bool
    ) -> None:
        updater, stand_in = self.updater, self._batch is not None and self._batch.stand_in
        self._bypasses_update = False
        names = updater.names if optimizer is None else (self._name_of(optimizer),)
        if not self.training or not names:
            raise RuntimeError(
                "update() needs an optimizer and a training step. Call it from train_step, "
                "on a model compiled with an optimizer."
            )
        if isinstance(loss, Tensor) or not callable(loss):
            if updater.needs_closure and any(
                isinstance(updater.optimizers[name], torch.optim.LBFGS) for name in names
            ):
                raise TypeError("LBFGS computes the loss many times: pass update() a function.")
        elif updater.needs_closure:

            def evaluate(compute: Callable[[], Tensor] = loss) -> tuple[Tensor, list[Term]]:
                with self.precision.autocast():
                    return self._weighed(compute())

            with self.precision.full():
                return updater.search(evaluate, names, self.workers, stand_in)
        else:
            loss = loss()
        with self.precision.full():
            updater.update(*self._weighed(loss), names, self.workers, stand_in, retain_graph)

    def end_epoch(self) -> None:
        """Apply what has accumulated, and warn if the settings of `update` have had no effect."""
        updater = self.updater
        updater.flush()
        if not self._bypasses_update or self.first.casts is None:  # A resumed epoch may be empty.
            return
        settings = {
            "the schedule": any(one.per_update for one in updater.schedulings.values()),
            "clipping": updater.clipnorm or updater.clipvalue,
            "accumulation": updater.length > 1,
            "loss scaling": any(updater.scalers.values()),
            "averaging over workers": self.workers.count > 1,
        }
        if unused := [name for name, on in settings.items() if on]:
            self._bypasses_update = False
            warn(
                f"train_step never calls self.update(loss), so it goes without "
                f"{', '.join(unused)}. Call that in place of zero_grad(), backward() and step()."
            )

    def _weighed(self, loss: Any) -> tuple[Tensor, list[Term]]:
        """Return a loss, and the parts of it that count by different extents."""
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise ValueError(
                f"The loss is {describe(loss)} with no gradient to follow. It must be one number, "
                "computed with torch from a parameter that is not frozen. Look for .detach(), "
                ".item(), argmax, NumPy calls and no_grad, or call model.unfreeze()."
            )
        terms = self._terms_of(loss)
        if terms is None:
            size = 1 if self._batch is None else self._batch.size
            return loss, [Term(loss.reshape(()), size)]
        in_step = self._uniform and all(
            isinstance(term.extent, int) and term.summed == terms[0].summed for term in terms
        )
        share = None if self._batch is None else self._batch.share
        if share is not None and in_step and self._extents_follow_rows and not terms[0].summed:
            # A total needs no extents from the other workers, which would be a wait at each step.
            return loss, [Term(loss * share, 1, summed=True)]
        if len(terms) == 1 or in_step:
            return loss, [Term(loss, terms[0].extent, terms[0].summed)]
        return loss, self.objective.weighted(terms)

    def _name_of(self, optimizer: Any) -> str:
        for name, known in self.updater.optimizers.items():
            if optimizer is known or optimizer == name:
                return name
        raise ValueError(
            f"update() got the optimizer {optimizer!r}, but the model's are "
            f"{list(self.updater.optimizers)}. Pass one of these names, or model.optimizers[name]."
        )
