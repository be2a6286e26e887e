"""Fine-tune DistilBERT on raw sentences. The saved file holds the tokenizer and the labels too."""

import argparse
import subprocess
import sys
from pathlib import Path

import pandas as pd
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import kerastorch as kt
from kerastorch.preprocessing import Labels, Tokenizer

parser = argparse.ArgumentParser(description=__doc__)
made_up = Path(__file__).with_name("reviews.csv")
parser.add_argument(
    "csv", nargs="?", default=made_up, help="a file with the columns text and label"
)
parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
parser.add_argument("--quick", action="store_true", help="train for two epochs only")
args = parser.parse_args()
table = pd.read_csv(args.csv)
texts, labels = table["text"], table["label"]

kt.set_random_seed(0)
net = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=labels.nunique())
tokenizer = Tokenizer(AutoTokenizer.from_pretrained(args.model), max_length=128)
model = kt.Model(net, preprocessor=tokenizer, target_preprocessor=Labels())
model.compile("adamw", "cross_entropy", ["accuracy"], learning_rate=5e-5)
model.fit(texts, labels, batch_size=8, epochs=2 if args.quick else 5, validation_split=0.2)
model.save("sentences.h5")

# A new process needs that file and nothing else: no download, and none of the code above.
ASK = """import kerastorch as kt
new = ["Really happy with it", "It stopped working and nobody would help"]
print(kt.load_model("sentences.h5").predict_labels(new, verbose=0))"""
subprocess.run([sys.executable, "-c", ASK], check=True)
