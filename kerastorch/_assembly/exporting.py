"""What an export holds: the function from the example's tensors to the answer."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from kerastorch._assembly.calls import Assembly
from kerastorch._base.layers import find_layer
from kerastorch._base.messages import check_choice
from kerastorch._base.tree import describe, map_tensors
from kerastorch._data.batch import Batch
from kerastorch._data.frames import FrameReader
from kerastorch._data.graphs import is_batch_object
from kerastorch._data.raw import map_paired
from kerastorch._data.sources import one_batch, open_source
from kerastorch._devices.precision import autocast_needed_by
from kerastorch._devices.shards import is_sharded
from kerastorch._engine.learner import Learner
from kerastorch._engine.target_units import in_module_units, restored
from kerastorch._families import family_of
from kerastorch._saving import Exported
from kerastorch.losses._heads import Probabilities


def exported(assembly: Assembly, example: Any, output: str, part: str | None) -> Exported:
    learner = assembly.learner
    check_choice("output", output, ["predict", "probabilities", "module"])
    if is_sharded(learner.module):
        raise ValueError(
            "A sharded model cannot be exported, as each worker holds only a part of it. Call "
            "model.save(path), and in one process Model.load(path).export(...)."
        )
    if is_batch_object(example):
        raise TypeError(
            f"An export takes tensors with one row a sample, but got {describe(example)}. For a "
            "graph, call torch.export.export on model.module."
        )
    if part is not None:
        if output == "probabilities":
            raise ValueError(
                f"part={part!r} exports that submodule as it is, and the loss does not tell what "
                "its output means. Leave out output='probabilities', or part."
            )
        return _part(learner, example, part)
    if output == "module" or not assembly.overrides("predict_step"):
        _check_has_forward(learner.module, "")
    probabilities = None
    if output == "probabilities":
        setup = learner.setup
        try:
            probabilities = Probabilities(setup.objective.losses if setup else None, None)
        except ValueError:
            raise ValueError(
                "output='probabilities' needs a loss that tells how scores become probabilities. "
                "Compile with one, such as 'cross_entropy', or apply the softmax in predict_step."
            ) from None
    strategy = learner.strategy.without_workers()
    predictor, source = assembly.predictor(one_batch(example), None, strategy, probabilities)
    batch = next(source.batches())
    if output == "module":
        return Exported(learner.family, learner.family.run, batch.x)
    form, raw = learner.batch_format(strategy, None), {}
    predict_step = in_module_units(learner, assembly.model.predict_step)

    def keep_raw(one: Any, rows: Any, name: str) -> None:
        if one.takes == "tensors":
            raw[name] = torch.as_tensor(one._read(rows))

    def transform(one: Any, rows: Any, name: str) -> Any:
        if name not in raw:
            return rows
        # The module may be wider by now than when the example was read.
        wide = replace(form, dtype=torch.float32) if is_widened else form
        return map_tensors(lambda x: wide.cast(x, True).to(form.device), one.transform(rows))

    def answer(x: Any) -> Any:
        x = map_paired(transform, learner.preprocessor, x, "x")
        found = predict_step(Batch(x, None, None, 0).packed())
        return restored(learner, found) if probabilities is None else probabilities(found, 0)

    def predict() -> Any:
        try:
            with predictor:
                return predictor(batch, True)[0][0]
        except (RuntimeError, TypeError, ValueError) as error:
            if assembly.overrides("predict_step"):  # As for a GAN that is given its training data.
                names = [name for name, _ in learner.module.named_children()]
                error.args = (
                    f"{error}\nexport gave the example to your predict_step, so it must be what "
                    f"predict takes. To export one of {names} by itself, name it with part=.",
                )
            raise

    is_widened = autocast_needed_by(learner.module) is not None
    map_paired(keep_raw, learner.preprocessor, example, "x")
    x = map_paired(lambda _, rows, name: raw.get(name, rows), learner.preprocessor, batch.x, "x")
    return Exported(learner.family, answer, x, predict, strategy.precision.dtype is not None)


def _part(learner: Learner, example: Any, name: str) -> Exported:
    module = find_layer(learner.module, [], name, None, {})
    _check_has_forward(module, f"{name}.")
    form = learner.batch_format(learner.strategy.without_workers(), None)
    # The example is the part's own input, so the model's columns and preprocessors are not for it.
    form.frames = FrameReader({}, module, form.dtype, False)
    form.inputs_only, form.preprocessor = True, None
    family = family_of(module)
    return Exported(family, family.run, next(open_source(one_batch(example), form).batches()).x)


def _check_has_forward(module: nn.Module, prefix: str) -> None:
    if getattr(module.forward, "__func__", None) is nn.Module.forward:
        names = [prefix + name for name, _ in module.named_children()]
        raise ValueError(
            f"The {type(module).__name__} has no forward, so there is nothing to export. Name one "
            f"of its parts {names} with part=, or export a predict_step that calls them."
        )
