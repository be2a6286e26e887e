"""Fine-tune a Hugging Face text classifier, with the model's own loss.

python examples/text_classifier.py reviews.csv  # A file with the columns text and label
python examples/text_classifier.py              # A few made-up reviews
"""

import argparse

import pandas as pd
from sklearn.model_selection import train_test_split
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import kerastorch as kt

REVIEWS = {
    "good": "Works perfectly. Great value for the price. I love it. Sturdy and well made. "
    "Exactly what I hoped for. A joy to use. Excellent quality. I would happily buy it again. "
    "The best one I have owned. Arrived early and works well. Highly recommended. Superb.",
    "bad": "Broke after a day. A waste of money. I hate it. Flimsy and badly made. "
    "Nothing like the picture. A pain to use. Terrible quality. I sent it straight back. "
    "The worst one I have owned. Arrived late and damaged. Avoid this. Awful.",
}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("csv", nargs="?", help="a file with the columns text and label")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--quick", action="store_true", help="train for two epochs only")
args = parser.parse_args()

if args.csv:
    table = pd.read_csv(args.csv)
else:
    rows = [(text, label) for label, texts in REVIEWS.items() for text in texts.split(". ")]
    table = pd.DataFrame(rows, columns=["text", "label"])
labels, names = pd.factorize(table["label"], sort=True)
texts, val_texts, y, y_val = train_test_split(
    table["text"].tolist(), labels, test_size=0.25, stratify=labels, random_state=0
)

kt.set_random_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
net = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=len(names))


def encode(texts):
    return tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="pt")


# With no loss named, y goes to the network as labels=, and its own loss is used.
model = kt.Model(net)
model.compile("adamw", metrics=["accuracy"], learning_rate={"classifier.*": 1e-3, "*": 5e-5})
history = model.fit(
    encode(texts),
    y,
    batch_size=8,
    epochs=2 if args.quick else 8,
    validation_data=(encode(val_texts), y_val),
)

new = ["Really pleased with it", "It stopped working and nobody would help"]
for text, row in zip(new, model.predict_proba(encode(new), activation="softmax"), strict=True):
    print(f"{text!r}: {names[row.argmax()]} ({row.max():.0%})")
