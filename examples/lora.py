"""Fine-tune a language model with LoRA, and keep checkpoints of the adapter alone.

python examples/lora.py book.txt  # A text file, with blank lines between its paragraphs
python examples/lora.py           # Python's own help texts
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import kerastorch as kt

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--paragraphs", type=int, default=400, help="how many to use")
parser.add_argument("--quick", action="store_true", help="use a few short paragraphs only")
args = parser.parse_args()
count, length, epochs = (5, 12, 1) if args.quick else (args.paragraphs, 48, 2)

kt.set_random_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.eos_token
text = args.text.read_text(encoding="utf-8") if args.text else "\n\n".join(topics.values())
paragraphs = dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n"))
paragraphs = [one for one in paragraphs if len(one) > 80][:count]
samples = [tokenizer(one, truncation=True, max_length=length) for one in paragraphs]

# The collator pads each batch, and adds labels that are -100 at the padding.
collate, cut = DataCollatorForLanguageModeling(tokenizer, mlm=False), len(samples) * 4 // 5
training = DataLoader(samples[:cut], batch_size=4, shuffle=True, collate_fn=collate)
held_out = DataLoader(samples[cut:], batch_size=4, collate_fn=collate)

net = AutoModelForCausalLM.from_pretrained(args.model)
adapter = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
model = kt.Model(get_peft_model(net, adapter))
model.compile(
    "adamw",
    validation_metrics=["perplexity"],
    learning_rate=2e-3,
    scheduler=kt.schedules.WarmupLinear(0.1),
    gradient_accumulation_steps=2,
)

path = Path("adapter.safetensors")
best = kt.callbacks.ModelCheckpoint(
    path, save_best_only=True, save_weights_only=True, trainable_only=True
)
_, before = model.evaluate(held_out)
model.fit(training, epochs=epochs, validation_data=held_out, callbacks=[best])
model.load_weights(path)
_, after = model.evaluate(held_out)
print(f"Held-out perplexity: {before:.1f} before, {after:.1f} after.")
print(f"{path} has {path.stat().st_size / 1e6:.1f} MB.")
