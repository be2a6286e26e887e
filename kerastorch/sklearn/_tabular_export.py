"""A tabular estimator as one ONNX file, with an input for each column.

torch exports the network. It has no strings, so the steps of `encode` before the network, and the
labels after it, are written here as ONNX's own operators.
"""

import copy
import tempfile
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pandas as pd
import torch
from onnx import TensorProto, helper, numpy_helper
from sklearn.base import is_classifier
from torch import Tensor, nn

from kerastorch import Model
from kerastorch.networks._tabular import ACTIVATIONS
from kerastorch.preprocessing._table_cells import Cells
from kerastorch.preprocessing._table_levels import LOST_IN_FILES, Levels, value_of
from kerastorch.preprocessing._table_parsing import DAY, Rule, on_clock
from kerastorch.sklearn._tabular_encoding import Encoding, column_of_parts, usual_ends

_RESPELLED_LEVELS = 5000  # Each has some twenty spellings in the file.


class _Graph:
    """Collects nodes. `graph("Add", name, 1.0)` adds one, and returns the name of its result."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def __call__(self, operator: str, *inputs: Any, result: str = "", **attributes: Any) -> str:
        names = [one if isinstance(one, str) else self._constant(one) for one in inputs]
        result = result or f"table/{len(self.nodes)}"
        domain = "ai.onnx.ml" if operator == "LabelEncoder" else ""
        self.nodes.append(helper.make_node(operator, names, [result], domain=domain, **attributes))
        return result

    def look_up(self, name: str, table: dict[Any, int], kind: str) -> str:
        keys: Any = {f"keys_{kind}": list(table), "values_int64s": list(table.values())}
        return self("LabelEncoder", name, default_int64=0, **keys)

    def _constant(self, value: Any) -> str:
        name = f"table/constant {len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name


class _Network(nn.Module):
    def __init__(self, network: nn.Module, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        # onnxruntime lacks many operators in float64.
        self.network, self.activation = copy.deepcopy(network).cpu().float(), activation

    def forward(self, numbers: Tensor, levels: Tensor) -> Tensor:
        return self.activation(self.network(numbers, levels))


def write_onnx(estimator: Any, path: Path) -> None:
    rules, encoding, graph = estimator._table.rules, estimator._encoding, _Graph()
    names = {
        place: str(rule["name"]) if rule["is_named"] and rule["name"] != "" else f"x{place}"
        for place, rule in enumerate(rules)
        if rule["used"]
    }
    model = _exported_network(estimator)
    (numbers, levels), (scores,) = model.graph.input, model.graph.output
    _encode(graph, encoding, rules, names, numbers.name, levels.name)
    graph.nodes += model.graph.node
    outputs = []
    for name, (value, dtype, shape) in _answers(graph, estimator, scores.name).items():
        name = f"output_{name}" if name in names.values() else name
        graph("Identity", value, result=name)
        outputs.append(helper.make_tensor_value_info(name, dtype, ["batch", *shape]))
    dtypes = {"category": TensorProto.STRING}
    inputs = [
        helper.make_tensor_value_info(
            name, dtypes.get(rules[p]["kind"], TensorProto.DOUBLE), ["batch"]
        )
        for p, name in names.items()
    ]
    constants = [*graph.constants, *model.graph.initializer]
    whole = helper.make_graph(graph.nodes, type(estimator).__name__, inputs, outputs, constants)
    model.graph.CopyFrom(whole)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    onnx.checker.check_model(model)
    path.write_bytes(model.SerializeToString())


def _exported_network(estimator: Any) -> onnx.ModelProto:
    encoding, module = estimator._encoding, estimator.model_.module
    network = _Network(module, ACTIVATIONS[module.logits_of])
    example = {
        "numbers": torch.zeros(2, len(encoding["numbers"])),
        "levels": torch.zeros(2, len(encoding["categories"]), dtype=torch.int64),
    }
    with tempfile.TemporaryDirectory() as folder:
        Model(network, "cpu").export(path := Path(folder, "network.onnx"), example)
        return onnx.compose.add_prefix(onnx.load(path), "network/")


def _encode(
    graph: _Graph, encoding: Encoding, rules: list[Rule], names: dict[int, str], *results: str
) -> None:
    """Repeat `encode`, and give its numbers and its levels the names in `results`."""
    source = column_of_parts(encoding).tolist()
    parts: dict[int, str] = {}
    for place, name in names.items():
        column = graph("Unsqueeze", name, [1])
        own = (
            _date_parts(graph, column, rules[place]) if rules[place]["kind"] == "date" else [column]
        )
        parts |= enumerate(own, source.index(place))
    shape = graph("Concat", graph("Shape", next(iter(names.values()))), [0], axis=0)
    nothing = graph("ConstantOfShape", shape)
    numbers, is_missing = [nothing], []
    levels = [graph("Cast", nothing, to=TensorProto.INT64)]
    for one in encoding["numbers"]:
        values, scaling = parts[one["part"]], one["scaling"]
        is_missing.append(graph("IsNaN", values))
        values = graph("Where", _is_ordinary(graph, values, scaling), values, scaling["median"])
        values = graph("Clip", values, scaling["floor"], scaling["ceiling"])
        values = graph("Div", graph("Sub", values, scaling["mean"]), scaling["scale"])
        numbers.append(graph("Cast", values, to=TensorProto.FLOAT))
    if encoding.get("guesses") is not None:
        matrices = (graph("Concat", *columns, axis=1) for columns in (numbers, is_missing))
        numbers = [_with_guesses(graph, encoding, *matrices)]
    for one in encoding["categories"]:
        values, rule = parts[one["part"]], rules[source[one["part"]]]
        known = dict(zip(one["texts"], one["levels"].tolist(), strict=True))
        if rule["kind"] == "category":
            levels.append(graph.look_up(values, _spellings(rule, known), "strings"))
            continue
        if "scaling" in one:
            is_known, found = _is_ordinary(graph, values, one["scaling"]), known.get("present", 0)
        else:  # Whole numbers that act as codes, or weekdays.
            codes = {int(text): level for text, level in known.items() if text is not None}
            whole = graph("Cast", values, to=TensorProto.INT64)
            is_whole = graph("Equal", graph("Cast", whole, to=TensorProto.DOUBLE), values)
            found = graph("Where", is_whole, graph.look_up(whole, codes or {0: 0}, "int64s"), 0)
            is_known = graph("Equal", values, values)
        levels.append(graph("Where", is_known, found, known.get(None, 0)))
    for columns, result in zip((numbers, levels), results, strict=True):
        graph("Concat", *columns, axis=1, result=result)


def _with_guesses(graph: _Graph, encoding: Encoding, numbers: str, is_missing: str) -> str:
    guesses, (low, high) = encoding["guesses"], usual_ends(encoding["numbers"]).astype(np.float32)

    def usual(values: str) -> str:
        return graph("Min", graph("Max", values, low), high)

    def summed(values: str, slopes: Any) -> str:
        partners = graph("Gather", values, guesses["partners"], axis=1)
        return graph("ReduceSum", graph("Mul", partners, slopes), [2], keepdims=0)

    found = usual(summed(usual(numbers), guesses["slopes"].astype(np.float32)))
    gaps = summed(graph("Cast", is_missing, to=TensorProto.FLOAT), np.float32(1))
    has_guess = graph("And", is_missing, graph("Equal", gaps, np.float32(0)))
    return graph("Where", has_guess, found, numbers)


def _is_ordinary(graph: _Graph, values: str, scaling: dict[str, float]) -> str:
    above = graph("GreaterOrEqual", values, scaling["least"])
    return graph("And", above, graph("LessOrEqual", values, scaling["most"]))


def _date_parts(graph: _Graph, seconds: str, rule: Rule) -> list[str]:
    """Return the trend, the season's sine and cosine, the time of day and the weekday."""
    if rule["zone"] is not None:
        first, moments, jumps = _clock_changes(rule["zone"])
        passed = graph("Cast", graph("GreaterOrEqual", seconds, moments), to=TensorProto.DOUBLE)
        seconds = graph(
            "Add", graph("Add", seconds, first), graph("MatMul", passed, jumps[:, None])
        )
    days = graph("Div", seconds, DAY)
    day = graph("Floor", days)
    angle = graph("Mul", day, 2 * np.pi / 365.2425)
    season = [graph("Sin", graph("Add", angle, shift)) for shift in (0.0, np.pi / 2)]
    time = graph("Div", graph("Round", graph("Mul", graph("Sub", days, day), 1e8)), 1e8)
    day = graph("Add", day, 4.0)  # 1970 began on a Thursday.
    weekday = graph("Sub", day, graph("Mul", graph("Floor", graph("Div", day, 7.0)), 7.0))
    return [days, *season, time, weekday]


def _clock_changes(zone: str | float) -> tuple[float, Any, Any]:
    """Return a zone's offset in 1900, when it changes until 2100, and by how much."""
    days = np.arange(-70 * 365, 130 * 365, dtype=np.float64) * DAY
    offsets = on_clock(days, zone) - days
    changing = days[np.r_[0, np.flatnonzero(np.diff(offsets))]]
    minutes = np.unique(changing[:, None] + np.arange(0, DAY + 1, 60))
    jumps = np.diff(on_clock(minutes, zone) - minutes, prepend=offsets[0])
    kept = np.r_[0, np.flatnonzero(jumps)]
    return float(offsets[0]), minutes[kept], jumps[kept]


def _spellings(rule: Rule, known: dict[str | None, int]) -> dict[str, int]:
    """Return the level of each usual spelling, since ONNX can only compare strings exactly."""
    texts = {*rule["levels"], *rule["spellings"]}
    if len(texts) <= _RESPELLED_LEVELS:
        cases = (str, str.upper, str.lower, str.title, str.capitalize)
        values = (one for one in map(value_of, texts) if isinstance(one, Decimal))
        numbers = {f"{one.normalize():f}" for one in values}
        texts |= {case(text.strip()) for text in texts for case in cases} | numbers
        texts |= {form.format(text) for text in texts for form in (" {}", "{} ", " {} ")}
    ordered = sorted(texts | LOST_IN_FILES | {" "})
    cells = Cells(rule["name"], pd.Series([*ordered, None], dtype=object))
    places = Levels(rule | {"takes_numbers": True}).find(cells)[cells.places]
    table = [known.get(name, 0) for name in (None, *rule["levels"])] + [0]
    found = [table[int(place)] for place in np.nan_to_num(places + 1)]
    return dict(zip([*ordered, ""], found, strict=True))


def _answers(graph: _Graph, estimator: Any, scores: str) -> dict[str, tuple[str, int, Any]]:
    """Return each output's value, dtype and shape after the batch."""
    width, double = estimator._fitted.width, TensorProto.DOUBLE
    scores = graph("Cast", scores, to=double)
    if not is_classifier(estimator):
        scale, mean = (np.float64(one) for one in (estimator.target_scale_, estimator.target_mean_))
        values, shape = graph("Add", graph("Mul", scores, scale), mean), estimator._target_shape
        return {"prediction": (graph("Reshape", values, [-1, *shape]), double, shape)}
    if estimator._label_dtype is not None:
        labels = graph("Cast", graph("Greater", scores, 0.5), to=TensorProto.INT64)
        label: tuple[str, int, Any] = labels, TensorProto.INT64, [width]
    else:
        if width == 1:
            scores, width = graph("Concat", graph("Sub", 1.0, scores), scores, axis=1), 2
        classes = np.array(estimator.classes_.tolist())
        classes = classes if classes.dtype.kind in "bif" else classes.astype(str).astype(object)
        labels = graph("Gather", classes, graph("ArgMax", scores, axis=1, keepdims=0))
        label = labels, helper.np_dtype_to_tensor_dtype(classes.dtype), []
    return {"label": label, "probabilities": (scores, double, [width])}
