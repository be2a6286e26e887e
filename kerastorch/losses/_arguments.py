"""The descriptions of the arguments that several losses share."""

from kerastorch._base.docstrings import SharedArgs

loss_args = SharedArgs(
    """
    reduction: How the samples' losses, each times its weight, become one number.
        "sum_over_batch_size" and "mean" divide their sum by their count, "mean_with_sample_weight"
        divides it by the sum of the weights, and "sum" does not divide. With "none" or `None`, a
        direct call returns each sample's loss, and training uses the mean.
    name: The key in the logs, if the loss is used as a metric or as a part of a `Sum`.
    dtype: Accepted for compatibility with Keras, and must be `None` or "float32". A loss is
        computed in the output's dtype, and in float32 at least.
    from_logits: Whether `y_pred` holds logits. By default it holds probabilities, in `compile` too,
        so pass `True` if the module ends in a linear layer.
    label_smoothing: A number from 0 to 1. That fraction of each target is spread evenly over the
        classes.
    axis: The axis of the classes. In `compile`, -1 also accepts PyTorch's layout, with the classes
        on axis 1, if only that fits the shape of the targets.
    ignore_class: A label that is left out of the loss, such as padding. The default is -100. In
        `compile`, the metrics leave it out too.
    gamma: The focusing exponent. The higher it is, the less the easy samples count.
    y_true: The targets, as a tensor, an array or a list.
    y_pred: The predictions, such as a module's output.
    sample_weight: A weight for each sample, or for each position in a sample.
    """
)
