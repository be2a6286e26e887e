import pytest

from kerastorch.vision import image_dataset_from_csv

CLEAN = "filename,label\nimg/a.png,dog\nimg/b.png,café\nimg/c.png,dog\n"


@pytest.fixture
def load(write):
    folder = write("img/a.png", "img/b.png", "img/c.png")

    def load(text, **options):
        (folder / "pets.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return image_dataset_from_csv(folder / "pets.csv", **options)

    return load


SAVED_AS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": CLEAN.replace(",", ";"),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank rows": CLEAN.replace("\n", "\n\n,\n \n"),
    "header case": CLEAN.replace("filename,label", "File Name,LABEL"),
    "title": 'Pets, "final; really\n\n' + CLEAN,
    "windows paths": CLEAN.replace("img/", ".\\img\\"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": '"' + CLEAN.replace(",", '", "').replace("\n", '"\n"')[:-1],
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "index column": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "note of two lines": CLEAN.replace("label", "label,note").replace("dog", 'dog,"so\ngood"'),
    "mixed accents": CLEAN.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_csv_as_people_save_it_reads_like_a_clean_one(load, tmp_path, form):
    dataset = load(SAVED_AS[form])
    assert dataset.file_paths == [str(tmp_path / "img" / f"{name}.png") for name in "abc"]
    assert (dataset.class_names, dataset.targets) == (["café", "dog"], [1, 0, 1])


@pytest.mark.parametrize(
    "label", ["<b>dog</b>", "**dog**", "'dog'", "\x1b[32mdog\x1b[0m", "dog\u200b", "dog_"]
)
def test_a_label_with_leftover_markup_does_not_become_another_class(load, label):
    with pytest.raises(ValueError, match="Line 3 .*'dog'.*Spell them alike"):
        load(CLEAN.replace("café", label))


@pytest.mark.parametrize("names", [["C", "C++"], ["A", "A*"], ["<pad>", "<unk>"], [",", "."]])
def test_signs_may_tell_classes_apart(load, names):
    text = CLEAN.replace("dog", f'"{names[0]}"').replace("café", names[1])
    assert load(text).class_names == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "It is empty"),
        ("filename,label\n", "no images"),
        ("Pets\nid;breed\n", r"seem to be \['id', 'breed'\].*file_column="),
        ("filename,label,Label\n", "repeats a column"),
        (b"PK\x03\x04...", "Save it as CSV"),
        (CLEAN.encode("cp1252"), "Line 3 .*encoding='cp1252'"),
        (CLEAN.replace("café", "cat, tabby"), "Line 3 .*3 cells.*double quotes"),
        (CLEAN.replace("café", '"cat'), "Line 3 .*opens a quote"),
        (CLEAN.replace(",café", ""), "Line 3 .*no label"),
        (CLEAN.replace("café", "#N/A"), "Line 3 .*no label"),
        ("Pets\n\n" + CLEAN.replace("café", "Dog"), "Line 5 .*'Dog'.*'dog'"),
        (CLEAN.replace("café", "1.0").replace("dog", "1"), "'1.0'.*'1'"),
        (CLEAN.replace("café", "dog."), "'dog.'.*'dog'"),
        (CLEAN.replace("img/b.png", ""), "Line 3 .*no file name"),
        (CLEAN.replace("img/c", "img/./a"), "Line 4 .*a second time"),
    ],
)
def test_a_csv_that_could_be_misread_is_an_error_that_names_the_cause(load, text, message):
    with pytest.raises(ValueError, match=message):
        load(text)


def test_a_missing_image_is_named_before_training(load):
    with pytest.raises(
        FileNotFoundError, match="Line 3 .*'img/b.jpg'.*nearest there is 'b.png'.*1 of 3"
    ):
        load(CLEAN.replace("b.png", "b.jpg"))


def test_columns_folder_and_encoding_can_be_named(load, tmp_path):
    dataset = load(
        "Breed;ID\ncafé;b.png\n".encode("cp1252"),
        directory=tmp_path / "img",
        file_column="id",
        label_column="breed",
        encoding="cp1252",
        image_size=(2, 3),
    )
    assert (dataset[0][0].shape, dataset.class_names) == ((3, 2, 3), ["café"])


def test_numbered_classes_are_in_the_order_of_their_values(load):
    dataset = load(CLEAN.replace("dog", "10").replace("café", "2"))
    assert (dataset.class_names, dataset.targets) == (["2", "10"], [1, 0, 1])


def test_class_names_settle_doubtful_labels_and_refuse_others(load):
    text = CLEAN.replace("café", "NA")
    assert load(text, class_names=["dog", "cat", "NA"]).targets == [0, 2, 0]
    with pytest.raises(ValueError, match="Line 3 .*'NA', which is not in class_names"):
        load(text, class_names=["dog", "cat"])


def test_float_labels_are_numbers_and_a_decimal_comma_is_not_guessed(load):
    text = "filename;label\nimg/a.png;1.5\nimg/b.png;-2\n"
    assert [label.tolist() for _, label in load(text, label_mode="float")] == [[1.5], [-2]]
    with pytest.raises(ValueError, match="Line 2 .*'1,5'.*decimal point"):
        load(text.replace("1.5", "1,5"), label_mode="float")


@pytest.mark.parametrize("text", ["filename\nimg/b.png\n", "id;filename\n1;img/b.png\n"])
def test_a_list_of_files_without_labels_gives_images_alone(load, text):
    assert [image.shape for image in load(text, label_column=None)] == [(3, 256, 256)]


def test_a_csv_dataset_splits(load):
    training, validation = load(CLEAN, validation_split=1 / 3, subset="both")
    assert (sorted(training.targets), validation.targets) == ([0, 1], [1])


def test_an_accent_in_a_file_name_may_be_spelled_as_on_macos(load, write):
    write("zo\u00eb.png")
    assert load("filename,label\nzoe\u0308.png,cat\n")[0][0].shape == (3, 256, 256)
