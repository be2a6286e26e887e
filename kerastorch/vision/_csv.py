"""Reading file names and labels from a CSV file as people and spreadsheets save it."""

import codecs
import csv
import io
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kerastorch._data.folders import IMAGES

_DELIMITERS = ",;\t|"
_MISSING = {"", "#n/a", "n/a", "na", "nan", "null", "<na>", "-", "?"}
_FORMULA_ERROR = re.compile(r"#.+[!?]|##+|#(NV|N/D)|Err:\d+")  # Such as #DIV/0!, in any language.
_MARKUP = re.compile(r"\x1b\[[\d;]*m|</?[a-z][^<>]*>")  # A terminal's colours, and HTML's tags.
_ENCLOSED = re.compile(r"([*_`'\"]+)(.+?)\1")
_FLAGS = {"false": 0.0, "true": 1.0}


class Row(NamedTuple):
    place: str  # The CSV file and line, for messages.
    file: str
    cells: tuple[str, ...] = ()  # One for each column of labels.

    @property
    def label(self) -> str:
        return self.cells[0]


def read_rows(path: Path, columns: Sequence[str], encoding: str | None) -> list[Row]:
    """Return the cells of `columns` (the file name, then any label) below the header."""
    lines = io.StringIO(_text(path, encoding), newline=None).readlines()
    header_line, delimiter, header = _find_header(path, lines, columns)
    positions = [header.index(_key(column)) for column in columns]
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True)
    rows = []
    while True:
        place = f"Line {header_line + reader.line_num + 1} of '{path}'"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            break
        except csv.Error as error:
            raise ValueError(f"{place} cannot be read: {error}. Is a quote left open?") from error
        if any(cells[len(header) :]):
            raise ValueError(
                f"{place} has {len(cells)} cells, but the header has {len(header)}. "
                f"Put double quotes round a value that contains {delimiter!r}."
            )
        # A quote that is never closed swallows the rows below it, with their delimiters.
        if any(cell.count("\n") and _holds_a_row(cell, delimiter, len(header)) for cell in cells):
            raise ValueError(f"{place} opens a quote that runs over the next rows. Close it.")
        if any(cells):
            cells += [""] * len(header)
            file, *labels = (cells[position] for position in positions)
            rows.append(Row(place, file, tuple(labels)))
    return rows


def _holds_a_row(cell: str, delimiter: str, width: int) -> bool:
    return all(line.count(delimiter) >= width - 1 for line in cell.split("\n")[1:] if line)


def _text(path: Path, encoding: str | None) -> str:
    data = path.read_bytes()
    if data.startswith(b"PK\x03\x04"):
        raise ValueError(f"'{path}' is a spreadsheet or a zip archive. Save it as CSV.")
    if encoding is None:
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = "utf-16" if wide else "utf-8"
    try:
        return data.decode(encoding).lstrip("\ufeff").rstrip("\x1a")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"Line {line} of '{path}' is not {encoding} text. Save the file as UTF-8, or pass "
            "its encoding, such as encoding='cp1252' for Excel on Western Windows."
        ) from error


def _find_header(
    path: Path, lines: list[str], columns: Sequence[str]
) -> tuple[int, str, list[str]]:
    """Find the first line that names the columns. That settles the delimiter with no guess."""
    wanted = [_key(column) for column in columns]
    widest: list[str] = []
    for number, line in enumerate(lines[:100], start=1):
        for delimiter in _DELIMITERS:
            names = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            header = [_key(name) for name in names]
            while header and not header[-1]:
                header.pop()
            if any(header.count(key) > 1 for key in wanted):
                raise ValueError(f"The header of '{path}' repeats a column: {names}. Rename one.")
            if set(wanted) <= set(header):
                return number, delimiter, header
            if len(header) > len(widest):
                widest = names[: len(header)]
    raise ValueError(
        f"'{path}' has no header line with the columns {list(columns)}. "
        + (f"Its columns seem to be {widest}. " if widest else "It is empty. ")
        + "Pass their names as file_column= and label_column=, or add a header line."
    )


def _key(column: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", column)).casefold()


def image_paths(rows: Sequence[Row], directory: Path) -> list[str]:
    """Return each row's file, having checked that it exists and is listed once."""
    paths = [_locate(directory, row.file) for row in rows]
    stems = cache(_images_by_stem)
    for place, (row, path) in enumerate(zip(rows, paths, strict=True)):
        if row.file and not os.path.isfile(path):  # Many tables give an id, with no extension.
            folder, name = os.path.split(path)
            found = stems(folder).get(unicodedata.normalize("NFC", name), [name])
            if len(found) > 1:
                raise ValueError(
                    f"{row.place} names the image {row.file!r}, which could be any of {found}. "
                    "Add the extension, or remove all but one of the files."
                )
            paths[place] = os.path.join(folder, found[0])
    missing = [pair for pair in zip(rows, paths, strict=True) if not os.path.isfile(pair[1])]
    if missing:
        row, path = missing[0]
        if not row.file:
            raise ValueError(f"{row.place} has no file name. Fill it in or remove the line.")
        wanted = Path(path)
        near = [p.name for p in wanted.parent.glob("*") if p.stem.lower() == wanted.stem.lower()]
        raise FileNotFoundError(
            f"{row.place} names the image {row.file!r}, but there is no file '{path}'"
            + (f" (the nearest there is {near[0]!r})" if near else "")
            + f". {len(missing)} of {len(rows)} images are missing. Correct the line, or pass "
            "the folder that the names start from as directory=."
        )
    seen = set()
    for row, path in zip(rows, paths, strict=True):
        if path in seen:
            raise ValueError(
                f"{row.place} lists {row.file!r} a second time. Keep one line for each image, "
                "or it could be both trained and validated on."
            )
        seen.add(path)
    return paths


def _images_by_stem(folder: str) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        if IMAGES.has(name):
            found[unicodedata.normalize("NFC", os.path.splitext(name)[0])].append(name)
    return found


def _locate(directory: Path, name: str) -> str:
    name = name.replace("\\", "/")
    if not name.isascii():
        # macOS spells an accented letter as two characters, and other systems as one.
        forms = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
        name = next((form for form in forms if os.path.isfile(directory / form)), name)
    return os.path.normpath(directory / name)


def class_indices(
    rows: Sequence[Row], class_names: Sequence[str] | None
) -> tuple[list[int], list[str]]:
    """Return each row's class index, and the names of the classes."""
    indices, names = _indices(rows, class_names)
    if class_names is None:
        _check_not_tags(rows, names)
        _check_no_stray_word(rows)
    return indices, names


def tag_indices(
    rows: Sequence[Row], separator: str | None, class_names: Sequence[str] | None
) -> tuple[list[tuple[int, ...]], list[str]]:
    """Return the class indices of the tags in each row's cell, and the names of the classes."""
    tagged = []
    for row in rows:
        if separator is None and (mark := re.search(r"[,;|]", row.label)):
            raise ValueError(
                f"{row.place} has the tags {row.label!r}, which would be split at spaces. Pass "
                f"label_separator={mark[0]!r}, or ' ' if that mark is part of a tag."
            )
        if re.fullmatch(r"\[.*\]", row.label):
            raise ValueError(
                f"{row.place} has the tags {row.label!r}, written as a list. Write them with only "
                "a separator between them, as in 'mist wood'."
            )
        tags = filter(None, map(str.strip, row.label.split(separator)))
        tagged.append([row._replace(cells=(tag,)) for tag in tags])
    indices, names = _indices([tag for tags in tagged for tag in tags], class_names)
    if rows and not names:
        raise ValueError("No image has a tag. Pass the column of the tags as label_column=.")
    each = iter(indices)
    return [tuple(sorted({next(each) for _ in tags})) for tags in tagged], names


def flag_indices(rows: Sequence[Row], columns: Sequence[str]) -> list[tuple[int, ...]]:
    """Return, for each row, the places of the columns that hold a 1."""
    for row in rows:
        for column, cell in zip(columns, row.cells, strict=True):
            if _flag(cell) not in (0, 1):
                raise ValueError(
                    f"{row.place} has {cell!r} under {column!r}, but each of several label "
                    "columns must hold 0 or 1. Correct the line, or remove it."
                )
    return [tuple(i for i, cell in enumerate(row.cells) if _flag(cell)) for row in rows]


def one_hot_indices(rows: Sequence[Row], columns: Sequence[str]) -> list[int]:
    """Return, for each row, the place of the one column that holds a 1."""
    places = flag_indices(rows, columns)
    for row, found in zip(rows, places, strict=True):
        if len(found) != 1:
            raise ValueError(
                f"{row.place} has a 1 in {len(found)} of the columns {list(columns)}, but an image "
                "has one class. List the column of every class, or pass label_mode='multi_label'."
            )
    return [place for (place,) in places]


def group_indices(rows: Sequence[Row]) -> list[int]:
    """Number the groups, which are in the last cell. Any doubt joins two, as that cannot leak."""
    groups: dict[str | float, int] = {}
    indices = []
    for row in rows:
        if (cell := row.cells[-1]).casefold() in _MISSING or _FORMULA_ERROR.fullmatch(cell):
            raise ValueError(
                f"{row.place} has no group ({cell!r}). Fill it in, with a new id if the image "
                "belongs with no other, or remove the line."
            )
        # A long id would lose its last digits as a float.
        number = _number(cell) if len(cell) < 16 else None
        indices.append(
            groups.setdefault(_plain_words(cell) if number is None else number, len(groups))
        )
    return indices


def _flag(cell: str) -> float | None:
    return _FLAGS.get(cell.casefold(), _number(cell))


def _check_not_tags(rows: Sequence[Row], names: Sequence[str]) -> None:
    """Labels are lists if two differ only in order, or are made of others."""
    seen: set[frozenset[str]] = set()
    lists, classes = [], set(names)
    for name in names:
        between = r"\s*[,;|]\s*" if re.search("[,;|]", name) else r"\s+"
        tags = frozenset(filter(None, re.split(between, name)))
        if len(tags) > 1 and (tags in seen or tags <= classes):
            lists.append(name)
        seen.add(tags)
    # Among many classes, one may be "baseball bat" beside "baseball" and "bat".
    if len(lists) > len(names) / 20 or any(re.search("[,;|]", name) for name in lists):
        place = next(r.place for r in rows if unicodedata.normalize("NFC", r.label) == lists[0])
        raise ValueError(
            f"{place} has the label {lists[0]!r}, which looks like several tags. For tags, pass "
            "label_mode='multi_label'. If it is one class, list all the classes in class_names."
        )


def _check_no_stray_word(rows: Sequence[Row]) -> None:
    words = [row for row in rows if _number(row.label) is None]
    if len(words) == 1 and len({row.label for row in rows}) > 2:
        raise ValueError(
            f"{words[0].place} has the label {words[0].label!r}, though all the others are "
            "numbers. Correct the line. If it is a class, list all the classes in class_names."
        )


def _indices(rows: Sequence[Row], class_names: Sequence[str] | None) -> tuple[list[int], list[str]]:
    labels = [unicodedata.normalize("NFC", row.label) for row in rows]
    names = _infer_classes(rows, labels) if class_names is None else list(class_names)
    index = {unicodedata.normalize("NFC", name): i for i, name in enumerate(names)}
    for row, label in zip(rows, labels, strict=True):
        if label not in index:
            raise ValueError(
                f"{row.place} has the label {label!r}, which is not in class_names {names}. "
                "Correct the line, or add the class."
            )
    return [index[label] for label in labels], names


def _infer_classes(rows: Sequence[Row], labels: Sequence[str]) -> list[str]:
    spellings: dict[str | float, str] = {}
    for row, label in zip(rows, labels, strict=True):
        if label.casefold() in _MISSING or _FORMULA_ERROR.fullmatch(label):
            raise ValueError(
                f"{row.place} has no label ({label!r}). Fill it in or remove the line. "
                "If that is a class, list all the classes in class_names."
            )
        number = _number(label)
        meaning = _plain_words(label) if number is None else number
        if spellings.setdefault(meaning, label) != label:
            raise ValueError(
                f"{row.place} has the label {label!r}, and an earlier line {spellings[meaning]!r}. "
                "Spell them alike. If they are two classes, list all the classes in class_names."
            )
    if all(isinstance(meaning, float) for meaning in spellings):
        # As text, 10 would come before 2, and the label 2 would not be class 2.
        return sorted(spellings.values(), key=float)
    return sorted(spellings.values())


def _plain_words(label: str) -> str:
    """Drop what copying and typing add to a label. The signs of "C++" and "A-" stay."""
    text = _MARKUP.sub("", unicodedata.normalize("NFKC", label).casefold())
    text = "".join(letter for letter in text if letter.isprintable() or letter.isspace())
    if enclosed := _ENCLOSED.fullmatch(text):
        text = enclosed[2]
    return " ".join(text.rstrip(".,;").replace("_", " ").split()) or label


def numbers(rows: Sequence[Row]) -> list[float]:
    """Return each row's label as a number."""
    for row in rows:
        if _number(row.label) is None:
            raise ValueError(
                f"{row.place} has the label {row.label!r}, but label_mode='float' needs a number "
                "with a decimal point and no unit or thousands separator, such as 1234.5."
            )
    return [float(row.label) for row in rows]


def _number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    # Python reads "1_2" as 12, but as a label it is a name.
    return value if math.isfinite(value) and "_" not in text else None
