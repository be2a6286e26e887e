"""A report as HTML. Whatever comes from the data goes through `_text`, and so stays text."""

import base64
import html
import io
import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from kerastorch._base.tree import leaves
from kerastorch._report.outputs import Array
from kerastorch._report.plots import short

_MOST_ROWS, _MOST_CHARACTERS, _PICTURE_SIZE = 50, 600, 256
# Colours are inherited or see-through, so that a notebook's dark theme stays readable.
_STYLE = """
& { font: 15px/1.45 system-ui, sans-serif; max-width: 1140px; margin: auto; }
& h2 { font-size: 1.5em; margin: .4em 0; }
& h3 { font-size: 1.15em; margin: 1.6em 0 .5em; }
& small { opacity: .7; font-size: .85em; }
& .grid { display: grid; gap: 12px; }
& .scores, & .images { grid-template-columns: repeat(auto-fill, minmax(140px, 1fr)); }
& .plots { margin-top: 16px; }
& .plots, & .rows { grid-template-columns: repeat(auto-fill, minmax(min(100%, 300px), 1fr)); }
& .card { border: 1px solid #8884; border-radius: 6px; padding: 8px 10px; overflow-wrap: anywhere; }
& .scores b { display: block; font-size: 1.5em; }
& .card p { margin: 0 0 6px; white-space: pre-line; }
& .fact { font-size: .85em; }
& .fact i { font-style: normal; opacity: .7; }
& img { width: 100%; height: auto; }
& .card img { display: block; margin-bottom: 6px; image-rendering: pixelated; }
& .scroll { overflow-x: auto; }
& table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
& th, & td { padding: 3px 10px; text-align: right; }
& td { white-space: nowrap; }
& th { text-align: left; }
& tr { border-bottom: 1px solid #8884; }
& thead td { font-weight: bold; white-space: normal; }
@media (max-width: 500px) { & table { font-size: 11px; } & th, & td { padding: 3px; } }
""".replace("&", ".kerastorch-report")


def document(body: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<title>Model report</title></head><body style="margin: 16px">\n{body}\n</body></html>\n'
    )


def section(
    count: int,
    scores: Mapping[str, float],
    intervals: Mapping[str, tuple[float, float]],
    drawings: list[tuple[str, bytes]] | None,
    per_class: Any,
    slices: Any,
    worst: Any,
) -> str:
    cards = []
    for key, value in scores.items():
        ends = " to ".join(map(_text, intervals.get(key, ())))
        cards.append(
            f'<div class="card">{_text(key)}<b>{_text(value)}</b><small>{ends}</small></div>'
        )
    parts = [f"<h2>Report on {count:,} rows</h2>", _grid("scores", cards)]
    if intervals:
        parts.append("<p><small>The ranges are 95% bootstrap intervals.</small></p>")
    if drawings is None:
        parts.append("<p>Plots need matplotlib. Run: pip install matplotlib</p>")
    else:
        parts.append(_grid("plots", [_image("svg+xml", svg, title) for title, svg in drawings]))
    if per_class is not None:
        parts += ["<h3>Classes</h3>", _table(per_class, per_class["f1"], "lowest f1")]
    if slices is not None:
        parts += ["<h3>Slices</h3>", _table(slices, -slices["rows"], "most rows")]
    images = [picture(one) for one in worst["input"]]
    rows = zip(worst.index, worst.to_dict("records"), images, strict=True)
    kind = "rows" if all(image is None for image in images) else "images"
    parts += ["<h3>Worst rows</h3>", _grid(kind, [_card(*row) for row in rows])]
    body = "\n".join(parts)
    return f'<div class="kerastorch-report"><style>{_STYLE}</style>\n{body}\n</div>'


def picture(inputs: Any) -> Array | None:
    """Return the first of a sample's inputs that is an image, as bytes with channels last."""
    for one in leaves(inputs):
        if not isinstance(one, np.ndarray) or one.ndim not in (2, 3):
            continue
        is_pixels = one.dtype.kind == "f" or one.dtype == np.uint8
        if one.ndim == 3 and one.shape[0] in (1, 3, 4):
            one = np.moveaxis(one, 0, -1)
        if one.ndim == 2 and one.shape[0] == one.shape[1]:  # Any other may be a sequence.
            one = one[..., None]
        if is_pixels and one.ndim == 3 and one.shape[2] in (1, 3, 4) and min(one.shape[:2]) >= 8:
            values = np.nan_to_num(one[..., :3].astype(np.float32), posinf=0, neginf=0)
            low, high = values.min(), values.max()
            if one.dtype == np.uint8 or (low >= 0 and high <= 1):
                low, high = 0, 255 if one.dtype == np.uint8 else 1
            pixels: Array = ((values - low) * 255 / (high - low or 1)).round().astype(np.uint8)
            return pixels[..., 0] if pixels.shape[2] == 1 else pixels
    return None


def pictures(worst: Any) -> list[tuple[Array, str]]:
    """Return the images among the rows of `Report.worst`, each with a caption."""
    found = []
    for index, row in zip(worst.index, worst.to_dict("records"), strict=True):
        if (image := picture(row["input"])) is not None:
            keys = [key for key in row if str(key).endswith(("target", "prediction"))][:2]
            lines = [f"{key.rpartition('_')[2]} {short(_words(row[key]), 12)}" for key in keys]
            found.append((image, "\n".join([f"row {short(index, 12)}", *lines])))
    return found


def _words(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(
            f"{key}:\xa0{_words(one)}" for key, one in value.items() if one is not None
        )
    if isinstance(value, np.ndarray):
        return f"[{', '.join(map(_words, value.flat[:12]))}{', …' * (value.size > 12)}]"
    if isinstance(value, tuple):
        return ", ".join(map(_words, value)) or "(none)"
    if isinstance(value, Real) and not isinstance(value, Integral):
        number = float(value)
        return (
            f"{number:,.0f}"
            if math.isfinite(number) and 1e4 <= abs(number) < 1e15
            else f"{number:.4g}"
        )
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)


def _text(value: Any) -> str:
    words = _words(value)
    words = words[:_MOST_CHARACTERS] + "…" * (len(words) > _MOST_CHARACTERS)
    # A notebook typesets what stands between two $ or after a \(, but not across elements.
    return html.escape(words).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def _grid(kind: str, items: list[str]) -> str:
    return f'<div class="grid {kind}">{"".join(items)}</div>'


def _image(kind: str, content: bytes, words: str) -> str:
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return f'<img alt="{html.escape(words)}" src="{source}">'


def _card(index: Any, row: dict[Any, Any], pixels: Array | None) -> str:
    from PIL import Image

    inputs, shown = row.pop("input"), ""
    if pixels is not None:
        image, file = Image.fromarray(pixels), io.BytesIO()
        image.thumbnail((_PICTURE_SIZE, _PICTURE_SIZE))
        image.save(file, "png")
        shown = _image("png", file.getvalue(), f"The input of row {index}")
    elif inputs is not None:
        shown = f'<p dir="auto">{_text(inputs)}</p>'
    facts = "".join(
        f'<div class="fact"><i>{_text(key)}</i> {_text(value)}</div>'
        for key, value in [("row", index), *row.items()]
    )
    return f'<div class="card">{shown}{facts}</div>'


def _table(frame: Any, ranks: Any, first: str) -> str:
    note = ""
    if len(frame) > _MOST_ROWS:
        note = f"<p><small>The {_MOST_ROWS} of {len(frame):,} with the {first}.</small></p>"
        frame = frame.iloc[np.argsort(ranks.to_numpy(), kind="stable")[:_MOST_ROWS]]
    head = "".join(f"<th>{_text(name)}</th>" for name in frame.index.names)
    head += "".join(f"<td>{_text(name).replace('_', '_<wbr>')}</td>" for name in frame.columns)
    lines = []
    for key, *values in frame.itertuples(name=None):
        cells = [f"<th>{_text(one)}</th>" for one in (key if frame.index.nlevels > 1 else [key])]
        lines.append(f"<tr>{''.join(cells + [f'<td>{_cell(one)}</td>' for one in values])}</tr>")
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(lines)}</tbody></table>"
    return f'{note}<div class="scroll">{table}</div>'


def _cell(value: Any) -> str:
    """Give ordinary numbers the same decimals, so that a column's points line up."""
    is_ordinary = isinstance(value, float) and (value == 0 or 0.01 <= abs(value) < 1000)
    return f"{value:.3f}" if is_ordinary else _text(value)
