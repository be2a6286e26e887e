"""The fix, added to errors of torch's that do not tell it."""

_HINTS = {
    ("out of memory", "can't allocate memory"): (
        "The batch does not fit in memory. Halve batch_size and double "
        "compile(gradient_accumulation_steps=...), which keeps the same updates, or use "
        "compile(precision='mixed')."
    ),
    ("more than 1 value per channel",): (
        "BatchNorm cannot train on a batch of one row. Give your loader drop_last=True, "
        "or use a larger batch_size."
    ),
    ("channels, but got", "input to conv"): (
        "Torch's convolutions take channels first: (N, C, H, W). For Keras's layout pass "
        "x.transpose(0, 3, 1, 2), and for grey images with no channel axis x[:, None]."
    ),
    ("shapes cannot be multiplied",): (
        "A Linear layer gets another width than it was built for. Correct its in_features, add "
        "nn.Flatten() before it, or use nn.LazyLinear. A single feature needs the shape (N, 1), "
        "and a single sample its first axis: x[:1] rather than x[0]."
    ),
    ("stack expects each tensor to be equal size",): (
        "The dataset's samples differ in shape. Resize or pad them, or pass "
        "loader_options={'collate_fn': ...}."
    ),
    ("either decoder_input_ids", "one of decoder_input_ids", "both decoder_input_ids"): (
        "An encoder-decoder model gives logits only for given labels: keep 'labels' among the "
        "inputs, and leave y out. For new text, override predict_step to call module.generate."
    ),
    ("mixed torch.Tensor and DTensor",): (
        "A sharded weight is whole only while the forward of its block runs. Call the block "
        "itself, or name a class that holds both the weight and its use: shard=[Block]. For a "
        "penalty on weights, use compile(regularizers=...)."
    ),
    ("argument #1 'indices'",): (
        "An Embedding takes integer ids, but the input is floating. Pass x.astype('int64')."
    ),
}


def add_hint(error: BaseException) -> None:
    """The error keeps its class and its traceback."""
    text = str(error) if isinstance(error, RuntimeError | ValueError) else ""
    for signs, hint in _HINTS.items():
        if any(sign in text for sign in signs) and hint not in text:
            error.args = (f"{text}\n{hint}",)
