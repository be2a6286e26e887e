"""What `TensorBoard` shows of the module itself: its weights, its embeddings and its graph."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from kerastorch._base.files import PathLike, as_path
from kerastorch._base.messages import warn
from kerastorch._base.tree import leaves, map_tensors
from kerastorch._base.undo import dry_run
from kerastorch.exceptions import TrackerWarning

Labels = PathLike | Mapping[str, PathLike] | None


def write_weights(writer: Any, module: nn.Module, epoch: int, images: bool) -> None:
    for name, parameter in module.named_parameters():
        if is_lazy(parameter) or parameter.is_complex():
            continue
        tag, values = name.replace(".", "/"), parameter.detach().float()
        finite = values[values.isfinite()]  # A run that diverges is the one to look at.
        if not len(finite):
            continue
        writer.add_histogram(tag, finite, epoch)
        if images:
            rows = values.flatten(1) if values.ndim > 1 else values.reshape(1, -1)
            grey = (rows - finite.min()) / (finite.max() - finite.min())
            writer.add_image(f"{tag}/image", grey.nan_to_num(0, 1, 0), epoch, dataformats="HW")


def embeddings_of(module: nn.Module, files: Labels) -> Iterator[tuple[str, Tensor, Any]]:
    """Yield each embedding's name and table, and the labels of its rows if a file has them."""
    kinds = (nn.Embedding, nn.EmbeddingBag)
    tables = {name: part.weight for name, part in module.named_modules() if isinstance(part, kinds)}
    by_name = files if isinstance(files, Mapping) else dict.fromkeys(tables, files)
    if not tables or not by_name.keys() <= tables.keys():
        raise ValueError(
            f"TensorBoard is to write the embeddings {list(by_name) or 'of the module'}, but the "
            f"module's are {list(tables)}. Name those in embeddings_metadata, or leave it and "
            "embeddings_freq out."
        )
    for name, table in tables.items():
        labels = None
        if (file := by_name.get(name)) is not None:
            labels = as_path(file).read_text("utf-8-sig").removesuffix("\n").split("\n")
            if len(labels) != len(table):
                raise ValueError(
                    f"{file} has {len(labels)} lines, but the embedding {name!r} has {len(table)} "
                    "rows. Give embeddings_metadata one label a line, with no header."
                )
        yield name or "embedding", table.detach(), labels


def write_graph(writer: Any, module: nn.Module, inputs: Any) -> None:
    if inputs is None:
        message = "TensorBoard wrote no graph, as train_step never calls the module as a whole."
        warn(message, TrackerWarning)
        return
    flat = _OnTensors(module, inputs)
    try:
        # The tracer prints its errors, and warns of branches that a picture can do without.
        with dry_run(flat), warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            writer.add_graph(flat, tuple(filter(torch.is_tensor, leaves(inputs))))
    except Exception as error:  # No picture is worth a run.
        message = f"TensorBoard wrote no graph, as torch.jit.trace failed on the module: {error}"
        warn(message, TrackerWarning)


class _OnTensors(nn.Module):
    """The tracer takes only tensors, where a module may take keywords and give mappings."""

    def __init__(self, module: nn.Module, inputs: Any) -> None:
        super().__init__()
        self.module, self._inputs = module, inputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        positional, keywords = map_tensors(lambda _: next(given), self._inputs)
        return tuple(filter(torch.is_tensor, leaves(self.module(*positional, **keywords))))
