"""Classify a folder of text files that has a subfolder for each class, such as IMDB's reviews."""

import argparse
import itertools
import subprocess
import sys
from pathlib import Path

from torch import nn

import kerastorch as kt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", help="without one, made-up reviews are written to ./films")
parser.add_argument("--quick", action="store_true", help="train for five epochs only")
args = parser.parse_args()
MADE_UP = {"pos": ["fine", "superb", "moving", "👍"], "neg": ["dull", "awful", "tedious", "👎"]}
for label, words in {} if args.folder else MADE_UP.items():
    Path("films", label).mkdir(parents=True, exist_ok=True)
    for number, three in enumerate(itertools.product(words, repeat=3)):
        review = "A {} film, with a {} cast and a {} end.".format(*three)
        Path("films", label, f"{number}.txt").write_text(review, "utf-8")

kt.set_random_seed(0)
split = {"validation_split": 0.2, "subset": "both", "seed": 0}
train, held_out = kt.utils.text_dataset_from_directory(args.folder or "films", **split)
text = kt.preprocessing.Text(max_tokens=20_000, max_length=500)  # fit() finds the vocabulary.
embedding = nn.EmbeddingBag(text.max_tokens, 64, padding_idx=0)  # The mean over a text's words.
model = kt.Model(nn.Sequential(embedding, nn.Linear(64, len(train.class_names))), preprocessor=text)
model.compile("adam", "cross_entropy", ["accuracy"], learning_rate=0.02)
model.fit(train, epochs=5 if args.quick else 10, validation_data=held_out)
model.save("films.h5")

# A new process needs that file and nothing else: it holds the vocabulary and the classes' names.
ASK = """import kerastorch as kt
new = ["Superb, and so moving!", "An awful, tedious film"]
print(kt.load_model("films.h5").predict_labels(new, verbose=0))"""
subprocess.run([sys.executable, "-c", ASK], check=True)
