"""Names that would be mixed up: log keys and loss weights."""

from kerastorch._engine.objective import Objective


def check_objective(objective: Objective, adds_terms: bool) -> None:
    """`adds_terms` says that the model has a `compute_loss` or a step of its own."""
    if not (adds_terms or objective.module_loss):
        objective.check_names("loss_weights", objective.term_weights)
    keys = list(dict.fromkeys(["loss", *objective.loss_keys()]))
    for tracked in objective.metrics:
        prefix = tracked.key.removesuffix(tracked.metric.name)
        keys += [
            prefix + name
            for name in getattr(tracked.metric, "_log_names", lambda t=tracked: [t.metric.name])()
        ]
    taken = ["epoch", "learning_rate", *keys, *(f"val_{key}" for key in keys)]
    for key in keys:
        if taken.count(key) > 1:
            raise ValueError(
                f"Two values would be logged as {key!r}. Rename the output or the metric: the logs "
                "have 'epoch' and 'learning_rate', and put 'val_' before the keys of validation."
            )
