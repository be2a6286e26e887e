"""Adapting a model's preprocessors at the start of a fit, on the training rows alone."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, WeightedRandomSampler

from kerastorch._base.tree import leaves, map_leaves, with_leaves
from kerastorch._data.arrays import AlignedArrays, Arrays
from kerastorch._data.batch import Batch, BatchFormat, Source
from kerastorch._data.loaders import for_prediction, rows_to_predict, with_last_batch
from kerastorch._data.raw import map_paired, preprocess
from kerastorch._data.readers import blocks_of
from kerastorch._data.sources import DataArguments, indexable, open_rows, open_source
from kerastorch._data.streams import Stream
from kerastorch._data.wrappers import changed, keeping_generators
from kerastorch._devices.device import CPU
from kerastorch._devices.workers import ONE_PROCESS
from kerastorch._engine.learner import Learner
from kerastorch._engine.target_units import preprocessor_of
from kerastorch.losses._heads import Head
from kerastorch.preprocessing import Labels, Preprocessor

Rows = range | Tensor


class _Feed(Preprocessor):
    """Takes a preprocessor's place in a source, and shows it the rows while it is adapting."""

    takes = "frames"
    head: Head | None = None  # For a target of numbers, which counts only where it has a weight.

    def __init__(self, inner: Preprocessor, adapting: list[Preprocessor]) -> None:
        self.inner, self._adapting = inner, adapting
        self._held: list[Any] = []

    def is_fed(self) -> bool:
        return self.inner in self._adapting

    def _gather(self, x: Any) -> Any:
        return self.inner._gather(x)

    def __call__(self, rows: Any) -> Tensor:
        if self.is_fed():
            (self._held.append if self.head else self.inner._update)(rows)
        return torch.zeros(len(rows), device=CPU)

    def learn(self, weight: Any) -> None:
        """Pass the latest rows on, now that their batch's `sample_weight` is known."""
        with suppress(ValueError):  # It is not arranged by output, which the loss explains.
            weight = self.head and self.head.target(weight, "sample_weight")
        while self._held:
            self.inner._update(self._held.pop(), weight if torch.is_tensor(weight) else None)


def adapt(
    learner: Learner,
    asked: DataArguments,
    form: BatchFormat,
    choose_rows: Callable[[BatchFormat], Rows] | None,
    counts_steps: bool,
) -> None:
    """Adapt those that are not adapted. `choose_rows` makes the split, if there is to be one."""
    waiting = [one for one in dict.fromkeys(learner.preprocessors().values()) if not one.adapted]
    if not waiting:
        return
    adapting: list[Preprocessor] = []
    blank = replace(form, device=CPU, check_finite=False, checks_weights=False, unchanging=False)
    blank.preprocessor, blank.target_preprocessor = map_leaves(
        lambda one: _Feed(one, adapting), (learner.preprocessor, learner.target_preprocessor)
    )
    for head in learner.compiled().objective.losses:
        for feed in leaves(preprocessor_of(head, blank.target_preprocessor)):
            feed.head = None if feed.inner.gives_ids else head

    def learn(batch: Batch) -> None:
        for feed in leaves(blank.target_preprocessor):
            feed.learn(batch.weight if form.checks_weights else None)

    def run(chosen: list[Preprocessor], rows: Rows | None) -> None:
        feeding = replace(blank, workers=ONE_PROCESS, trained_targets=learn)
        read = _reader(asked, feeding, rows, counts_steps, chosen[0])
        for one in chosen:
            one._begin()
        adapting[:] = chosen
        with keeping_generators(asked.x):
            read()
        adapting.clear()
        for place, one in learner.preprocessors().items():
            if one in chosen and not one._rows_seen:
                raise ValueError(
                    f"The {type(one).__name__} of {place} has nothing to adapt to, since the "
                    f"data gives no {place}. Pass it, or leave that preprocessor out."
                )
        for one in chosen:
            one._finish()

    rows = None
    if choose_rows is not None:
        # Rows that are sorted by class are split class by class, so all labels need ids for now.
        targets = leaves(learner.target_preprocessor)
        if labels := [one for one in waiting if one.gives_ids and one in targets]:
            run(labels, None)
        ids = map_leaves(
            lambda one: one if one.gives_ids else _Feed(one, []), learner.target_preprocessor
        )
        rows = choose_rows(replace(blank, target_preprocessor=ids))
    run(waiting, rows)
    for place, one in learner.preprocessors().items():
        if place.startswith("y") and one.columns:  # A frame of weights follows the targets' order.
            learner.columns[place] = list(one.columns)
    if form.workers.count > 1:  # Data with random augmentation shows each worker other values.
        learner.load_preprocessors(form.workers.from_rank_zero(learner.preprocessor_states()))


def _reader(
    asked: DataArguments,
    form: BatchFormat,
    rows: Rows | None,
    counts_steps: bool,
    first: Preprocessor,
) -> Callable[[], object]:
    """Return what reads each training row once, and in order wherever there is one."""
    options = dict(asked.loader_options or {})
    sampler = options.pop("sampler", None)
    asked = replace(asked, shuffle=False, training=False, loader_options=options)
    if (data := indexable(asked, form)) is None:
        x = _each_row_once(asked.x) if isinstance(asked.x, DataLoader) else asked.x
        source = open_source(replace(asked, x=x), form)
    else:
        rows = range(len(data)) if rows is None else rows
        if sampler is not None:
            with keeping_generators(sampler):
                rows = torch.as_tensor(list(_rows_of(sampler, len(data))), device=CPU)
        if isinstance(data, AlignedArrays):
            return partial(_feed_arrays, data, asked.y, rows)
        source = open_rows(data, rows, asked, form)
    if isinstance(asked.x, Iterator) or (counts_steps and source.steps is None):
        why = "can be read only once" if isinstance(asked.x, Iterator) else "may never end"
        name = type(first).__name__
        raise ValueError(
            f"The model's {name} has to be adapted before training, but the data {why}. Adapt it "
            f"on some training rows first: {name}(...).adapt(rows)."
        )
    return lambda: deque(source.targets(), maxlen=0)


def _feed_arrays(data: AlignedArrays, y: Any, rows: Rows) -> None:
    for feed, raw in (pair for pair in data.raw if pair[0].is_fed()):
        feed.inner._note_targets(y, rows)
        weights = data.weight if feed.head else None
        for block in blocks_of(rows, raw.row_bytes):
            feed(raw.take(block))
            feed.learn(with_leaves(weights, [reader.take(block) for reader in leaves(weights)]))


def _rows_of(sampler: Any, count: int) -> Any:
    if isinstance(sampler, WeightedRandomSampler):  # A weight of 0 may hold a row out.
        return sampler.weights.nonzero().flatten().tolist()
    with suppress(ValueError):  # Then it picks some of the rows, in an order of its own.
        return rows_to_predict(sampler, count)
    return sorted(set(map(int, islice(sampler, 20 * count))))


def _each_row_once(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Undo shuffling, sharding and `drop_last`, and leave the loader's own processes alone."""
    loader = changed(with_last_batch(loader), persistent_workers=False)
    batches: Any = loader.batch_sampler
    if isinstance(getattr(batches, "sampler", None), WeightedRandomSampler):
        rows = _rows_of(batches.sampler, 0)
        return changed(loader, sampler=rows, batch_sampler=changed(batches, sampler=rows))
    with suppress(ValueError), keeping_generators(loader):
        return for_prediction(loader)
    return loader


def for_summary(learner: Learner, x: Any) -> Any:
    """Return the module's inputs. Only shapes matter, so scaling need not have been adapted."""

    def prepared(one: Preprocessor, rows: Any, name: str) -> Any:
        is_ready = one.adapted or one.takes != "tensors"
        return preprocess(one if is_ready else copy.deepcopy(one).adapt(rows), rows, name)

    return map_paired(prepared, learner.preprocessor, x, "x")


def check_ignored(learner: Learner) -> None:
    """Refuse an `ignore_index` that would leave out other targets than those that equal it."""
    setup = learner.compiled()
    heads, is_by_output = setup.objective.losses, "ignore_index" in setup.settings.by_output()
    only_numbers = all(head.spec.kind == "regression" for head in heads)
    for head in heads:
        labels, ignored = preprocessor_of(head, learner.target_preprocessor), head.spec.ignore_index
        if head.spec.kind == "regression" and ignored != -100 and (only_numbers or is_by_output):
            raise ValueError(
                f"ignore_index={ignored} is for class labels, so a regression would be trained on "
                f"targets of {ignored}. Make them NaN, and pass ignore_index=float('nan')."
            )
        classes = labels.classes.tolist() if isinstance(labels, Labels) else []
        if ignored in classes and classes.index(ignored) != ignored:
            harm = f"the label {ignored} the id {classes.index(ignored)}, so it would be trained on"
        elif head.spec.kind != "binary" and _is_another_number(classes, ignored):
            harm = f"that id to the label {classes[ignored]}, which would never be trained on"
        else:
            continue
        raise ValueError(
            f"ignore_index={ignored} goes by id, but Labels gives {harm}. Mark what is to be "
            "ignored with -100, which Labels leaves as it is, and leave ignore_index out."
        )


def _is_another_number(classes: list[Any], index: int) -> bool:
    label = classes[index] if 0 <= index < len(classes) else None
    return isinstance(label, int | float) and label != index


def check_held_out(learner: Learner, source: Source, steps: int | None) -> None:
    """Let the preprocessors refuse validation data now, rather than after an epoch."""
    has_labels = any(one.gives_ids for one in leaves(learner.target_preprocessor))
    if isinstance(source, Arrays) and has_labels:
        deque(source.targets(), maxlen=0)
    elif isinstance(source, Stream) and not isinstance(source.data, Iterator):
        with keeping_generators(source.data):
            targets: Any = source.targets()
            deque(islice(targets, steps if has_labels else 1), maxlen=0)
            targets.close()  # Now, since that resets the random state.


@contextmanager
def unadapted_if_untrained(learner: Learner, batches_done: Callable[[], int]) -> Iterator[None]:
    """Undo the adapting if the block fails before it has trained: the fix may be other data."""
    before, start = learner.preprocessor_states(), batches_done()
    try:
        yield
    except BaseException:
        if batches_done() == start:
            learner.load_preprocessors(before)
        raise


class AsGiven(Preprocessor):
    """Reads targets as their preprocessor would, with columns by name, and leaves their units."""

    takes = "frames"

    def __init__(self, inner: Preprocessor) -> None:
        self._inner = inner

    def __call__(self, rows: Any) -> Any:
        values = self._inner._read(rows)
        return values if values.is_floating_point() else values.double()


def checked(argument: str, given: Any) -> Any:
    """Return one of `Model`'s arguments, with tuples for lists, or say what is wrong with it."""
    if isinstance(given, Mapping):
        return {key: checked(argument, one) for key, one in given.items()}
    if isinstance(given, tuple | list):
        return tuple(checked(argument, one) for one in given)
    if given is None:
        return None
    if not isinstance(given, Preprocessor):
        raise TypeError(
            f"{argument} is the class {given.__name__}. Build one: {given.__name__}()."
            if isinstance(given, type)
            else f"{argument} takes a kerastorch.preprocessing.Preprocessor, or a dict or tuple of "
            f"them, but got {given!r}. For a step of your own, subclass Preprocessor. To keep "
            f"some other value on the model, use another name, such as {argument}_."
        )
    kind = type(given)
    if kind.adapt is not Preprocessor.adapt and kind.update_state is Preprocessor.update_state:
        raise TypeError(
            f"{kind.__name__} overrides adapt(), which fit does not call, since it shows the data "
            "block by block. Learn in update_state(self, rows) instead."
        )
    is_scaler = argument != "preprocessor" and not given.gives_ids
    if is_scaler and kind.inverse is Preprocessor.inverse:
        raise TypeError(
            f"{kind.__name__} has no inverse(), so predict could not answer in the target's "
            "units. Define it, or set gives_ids = True if the module's output is scores."
        )
    return given
