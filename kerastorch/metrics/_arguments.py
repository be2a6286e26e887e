"""The descriptions of the arguments that several metrics share."""

from kerastorch._base.docstrings import SharedArgs

metric_args = SharedArgs(
    """
    name: The key in the logs. The default is the class's name in snake case.
    dtype: Accepted for compatibility with Keras, and must be `None` or "float32".
    from_logits: Whether `y_pred` holds logits in a direct call. By default it holds probabilities.
        In `compile` you can leave it out, because the loss says what the output is.
    average: How the classes are combined, as in scikit-learn. "binary" scores class 1 only, "macro"
        is the plain mean over the classes, "weighted" weights each by its number of targets, and
        "micro" pools their counts. "auto" is "binary" for a single output or two classes, and
        otherwise "macro". `None` gives a value for each class.
    threshold: The probability above which a binary output, or class 1 of two, is predicted. The
        default is 0.5. With more classes the highest score wins, and a threshold is an error.
    thresholds: The probability above which an output is positive, which is 0.5 by default. A list
        gives one result for each of its values.
    k: How many of the highest scores count as a correct prediction.
    num_thresholds: The number of evenly spaced thresholds to try.
    class_id: If given, only this column of the output is scored.
    num_classes: The number of classes.
    target_class_ids: The classes to average over.
    ignore_class: A label that is left out, such as the void class of a segmentation.
    label_smoothing: A number from 0 to 1. That fraction of each target is spread evenly over the
        classes.
    sparse_y_true: Whether the targets are class indices rather than one-hot rows.
    sparse_y_pred: Whether `y_pred` holds class indices rather than scores. An output that evidently
        has a score for each class is reduced to indices in either case.
    axis: The axis of the classes. In `compile`, -1 also accepts PyTorch's layout, with the classes
        on axis 1, if only that fits the shape of the targets.
    """
)

rate_args = SharedArgs(
    """
    thresholds: A probability, or a list that gives one result for each. With this, `top_k` or
        `class_id`, the metric counts as Keras does: each output is a positive or a negative, and
        all are pooled. These three cannot be combined with `average` or `threshold`.
    top_k: If given, only this many of a sample's highest scores can be positive.
    """
)

logit_args = SharedArgs(
    """
    from_logits: Whether `y_pred` holds logits in a direct call, as it does by default. A first
        batch that looks like probabilities is an error unless you set this. In `compile` you can
        leave it out, because the loss says what the output is.
    """
)

ranking_args = SharedArgs(
    """
    average: How the classes are combined, as in scikit-learn. "macro" is the plain mean, "weighted"
        weights each class by its number of positives, and "micro" pools all scores. `None` gives a
        value for each class.
    """
)
