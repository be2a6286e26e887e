"""`Text` and `Tokenizer`."""

import pickle
import unicodedata

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from sklearn.feature_extraction.text import CountVectorizer
from torch import nn

import kerastorch as kt
from kerastorch.preprocessing import Labels, Text, Tokenizer

SENTENCES = ["A good film", "Très bon café!", "a dull, dull film", "好看 👍", "", "bad, so bad"] * 4
LABELS = ["pos", "pos", "neg", "pos", "neg", "neg"] * 4
FAMILY = "👨\u200d👩\u200d👧"
WORDS = {
    "CAFÉ cafe\u0301, Straße İzmir ﬁn": "café café strasse izmir fin",
    "«L\u2019été» l'été—co\xadop\xa0snake_case": "l été l été coop snake case",
    "我爱iPhone。ラーメン": "我 爱 iphone ラ ー メ ン",
    "หนังดี": "ห นั ง ดี",
    "यह फ़िल्म अच्छी है।": "यह फ़िल्म अच्छी है",
    "한국어 영화, Хорошо ممتاز": "한국어 영화 хорошо ممتاز",
    f"ok👍🏽{FAMILY}🇫🇷🇩🇪❤\ufe0f❤": f"ok 👍🏽 {FAMILY} 🇫🇷 🇩🇪 ❤ ❤",
    "$5 or 5€": "$ 5 or 5 €",
}


@pytest.mark.parametrize(("sentence", "words"), WORDS.items(), ids=range(len(WORDS)))
def test_words_are_found_in_any_script_with_accents_composed_or_not(sentence, words):
    text = Text().adapt([sentence])
    for form in ("NFC", "NFD"):
        found = text.inverse(text([unicodedata.normalize(form, sentence)]))
        assert found.tolist() == [unicodedata.normalize("NFC", words).split()]


def test_ids_count_as_scikit_learn_counts_whatever_the_order_of_the_rows():
    sentences = ["The cat, the hat.", "THE end\tof 2 cats", "hat-trick: the cat", "élan of élan"]
    reference = CountVectorizer(token_pattern=r"\w+", max_features=5)
    counts = reference.fit_transform(sentences).toarray()
    text = Text(max_tokens=7).adapt(sentences)
    assert (text.width, text.vocabulary[2]) == (7, "the")
    assert text.vocabulary == Text(max_tokens=7).adapt(sentences[::-1]).vocabulary
    ids = [text.vocabulary.index(word) for word in reference.get_feature_names_out()]
    assert (text(sentences)[..., None] == torch.tensor(ids)).sum(1).tolist() == counts.tolist()


def test_rows_are_padded_and_cut_to_one_length_or_to_the_batch():
    known, new = ["a a b", "a"], ["b", "a ? c a b a"]
    assert Text().adapt(known)(new).tolist() == [[3, 0, 0], [2, 1, 2]]
    assert Text(max_length=2).adapt(known)(new).tolist() == [[1, 0], [2, 1]]
    by_batch = Text(pad="batch").adapt(known)
    assert by_batch(new).tolist() == [[3, 0, 0, 0, 0], [2, 1, 2, 3, 2]]
    assert (by_batch(["b"]).tolist(), by_batch([""]).tolist()) == ([[3]], [[0]])
    assert Text(max_length=4, pad="batch").adapt(known)(new).shape == (2, 4)


def test_every_container_of_sentences_reads_alike_and_a_missing_one_is_empty():
    text, rows = Text().adapt(SENTENCES), ["très bon", ""]
    frame = pd.DataFrame({"review": ["très bon", None]})
    for given in (np.array(rows), np.char.encode(rows, "utf-8"), frame, frame["review"]):
        assert text(given).equal(text(rows))
    assert not text([float("nan")]).any()


class Bag(nn.EmbeddingBag):
    def extra_repr(self):
        return ""  # Torch's formats the weights in float64, which the simulated MPS lacks.


def classifier(net=None, **options):
    kt.set_random_seed(0)
    net = net or nn.Sequential(Bag(20, 8, padding_idx=0), nn.Linear(8, 2))
    model = kt.Model(net, target_preprocessor=Labels(), **{"preprocessor": Text()} | options)
    model.compile("adam", "cross_entropy", learning_rate=0.05)
    return model


def assert_same_alone_and_saved(model, path):
    new = ["good", "a film so dull that it is longer than any other", "未知", ""]
    together = model.predict_proba(new, verbose=0)
    alone = np.concatenate([model.predict_proba([one], verbose=0) for one in new])
    np.testing.assert_allclose(alone, together, atol=1e-6)
    model.save(path)
    for again in (kt.load_model(path), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(again.predict_proba(new, verbose=0), together)


@pytest.mark.parametrize("pad", ["fixed", "batch"])
def test_a_prediction_is_the_same_alone_in_a_batch_and_from_a_file(pad, tmp_path):
    # Under "fixed" the network need not mask: this one takes padding for a word.
    embedding = Bag(20, 8, padding_idx=None if pad == "fixed" else 0)
    model = classifier(nn.Sequential(embedding, nn.Linear(8, 2)), preprocessor=Text(pad=pad))
    model.fit(SENTENCES, LABELS, 5, 10, verbose=0)
    assert model.predict_labels(SENTENCES, verbose=0).tolist() == LABELS
    assert_same_alone_and_saved(model, tmp_path / "model.h5")


def test_the_vocabulary_has_no_word_of_the_validation_rows():
    model = classifier()
    model.fit([*SENTENCES[:-1], "secret"], LABELS, validation_split=0.25, verbose=0)
    assert model.preprocessor.vocabulary == Text().adapt(SENTENCES).vocabulary


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["", " ", "?!", None] * 6, "vocabulary would be empty"),
        (np.arange(24.0), "takes sentences, but got the float 0.0"),
        ([*SENTENCES[1:], 7], "takes sentences, but got the int 7"),
        (np.array([["a", "b"]] * 24), "one sentence a row"),
    ],
)
def test_what_is_no_text_is_an_error_before_any_weight_changes(rows, message):
    model = classifier()
    with pytest.raises((TypeError, ValueError), match=message):
        model.fit(rows, LABELS, verbose=0)
    torch.testing.assert_close(model.module.state_dict(), classifier().module.state_dict())


def test_ids_in_place_of_sentences_are_an_error():
    model = classifier()
    model.fit(SENTENCES, LABELS, verbose=0)
    for rows in (model.preprocessor(SENTENCES), [1, 2]):
        with pytest.raises((TypeError, ValueError), match="Text takes"):
            model.predict(rows, verbose=0)


def test_a_fit_on_a_folder_resumes_to_the_same_bits_and_names_its_classes(tmp_path):
    for index, (sentence, label) in enumerate(zip(SENTENCES, LABELS, strict=True)):
        (tmp_path / "texts" / label).mkdir(parents=True, exist_ok=True)
        (tmp_path / "texts" / label / f"{index}.txt").write_text(sentence, "utf-8")

    def fit(*more):
        model = classifier()
        model.target_preprocessor = None
        data = kt.utils.text_dataset_from_directory(tmp_path / "texts", batch_size=5, seed=1)
        backup = kt.callbacks.BackupAndRestore(tmp_path / "backup", save_freq=2)
        model.fit(data, epochs=4, verbose=0, callbacks=[backup, *more])
        return model

    def fail(epoch, logs):
        assert epoch < 1

    expected = fit().module.state_dict()
    with pytest.raises(AssertionError):
        fit(kt.callbacks.LambdaCallback(on_epoch_end=fail))
    model = fit()
    torch.testing.assert_close(model.module.state_dict(), expected, rtol=0, atol=0)
    assert model.predict_labels(["good", "dull"], verbose=0).tolist() == ["pos", "neg"]


def bert(**options):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "film", "dull", "bad"]
    words += ["so", ",", "cafe", "好", "##s"]
    return transformers.BertTokenizer(vocab={w: i for i, w in enumerate(words)}, **options)


def gpt(**options):
    letters = ["<|endoftext|>", "Ġ", *"abcdefghijklmnopqrstuvwxyz", "oo"]
    vocab = {letter: index for index, letter in enumerate(letters)}
    return transformers.GPT2Tokenizer(vocab=vocab, merges=[("o", "o")], **options)


@pytest.mark.cpu_only
@pytest.mark.parametrize("max_length", [None, 5])
@pytest.mark.parametrize(
    "make",
    [
        bert,
        lambda: bert(model_max_length=6, truncation_side="left", split_special_tokens=True),
        lambda: gpt(pad_token="<|endoftext|>", padding_side="left"),
    ],
)
def test_a_tokenizer_gives_what_transformers_gives(make, max_length):
    theirs, rows = make(), [*SENTENCES[:6], "so good [SEP] films, so so so good"]
    theirs(rows, padding="max_length", truncation=True, max_length=4)  # It remembers these.
    ours = pickle.loads(pickle.dumps(Tokenizer(theirs, max_length)))
    cuts = max_length is not None or theirs.model_max_length < 100
    options = {
        "padding": True,
        "truncation": cuts,
        "max_length": max_length,
        "return_tensors": "pt",
    }
    torch.testing.assert_close(ours(rows), dict(theirs(rows, **options)))
    pairs = pd.DataFrame({"first": rows[:4], "second": rows[3:0:-1] + rows[-1:]})
    expected = theirs(pairs["first"].tolist(), pairs["second"].tolist(), **options)
    torch.testing.assert_close(ours(pairs), dict(expected))
    assert ours([""])["input_ids"].shape[1] > 0


@pytest.mark.cpu_only
def test_a_tokenizer_that_plain_data_cannot_stand_for_is_refused():
    class Reversing(transformers.BertTokenizer):
        def __call__(self, text, **options):
            return super().__call__(text[::-1], **options)

    refused = {
        "AutoTokenizer.from_pretrained": "bert-base-uncased",
        "fast tokenizers": transformers.ByT5Tokenizer(),
        "no padding token": gpt(),
        "in code of its own": Reversing(vocab=bert().get_vocab()),
    }
    for message, tokenizer in refused.items():
        with pytest.raises((TypeError, ValueError), match=message):
            Tokenizer(tokenizer)


def test_a_transformer_trains_on_raw_sentences_and_saves_its_tokenizer_as_plain_data(tmp_path):
    config = transformers.DistilBertConfig(
        vocab_size=15, dim=8, n_layers=1, n_heads=1, hidden_dim=8
    )
    tokenizer = bert(model_input_names=["input_ids", "attention_mask"])
    net = transformers.DistilBertForSequenceClassification(config)
    model = classifier(net, preprocessor=Tokenizer(tokenizer))
    model.fit(SENTENCES, LABELS, 5, verbose=0)
    assert_same_alone_and_saved(model, tmp_path / "model.h5")
    kinds = {type(value) for value in model.preprocessor.state_dict().values()}
    assert kinds <= {str, int, bool, list, dict, type(None)}


@pytest.mark.parametrize("pad", ["fixed", "batch"])
def test_left_padding_puts_the_words_last_also_after_loading(pad, tmp_path):
    text = Text(max_length=3, pad=pad, padding_side="left").adapt(["a a a", "b b", "c"])
    kt.Model(nn.Identity(), preprocessor=text).save(tmp_path / "model.h5")
    ids = kt.load_model(tmp_path / "model.h5").predict(["a b", "", "c b a a"], verbose=0)
    assert ids.tolist() == [[0, 2, 3], [0, 0, 0], [4, 3, 2]]


def test_a_bare_sentence_is_told_to_go_in_a_list():
    model = kt.Model(nn.Identity(), preprocessor=Text().adapt(SENTENCES))
    with pytest.raises(TypeError, match="single sentence in a list"):
        model.predict("A good film", verbose=0)
