"""The descriptions of the arguments that several estimators share."""

from kerastorch._base.docstrings import SharedArgs

estimator_args = SharedArgs(
    """
    module: The network. It must return one tensor with a row for each sample, or a mapping with the
        key "logits". There are three ways to give it:

        - `None` builds a multi-layer perceptron, with the options `module__width=128`,
          `module__depth=1` (hidden layers), `module__dropout=0.0` and `module__activation="relu"`
          (or "gelu", "silu", "tanh", "sigmoid"). It computes in float64 if `X` holds float64 or
          integers, except on MPS and under mixed precision.
        - A class or function is called at each fit, with your `module__*` options. If it has
          parameters of these names, it also gets `n_features` (`X.shape[1]`), `input_shape`
          (`X.shape[1:]`) and `n_outputs` (the number of classes, even if there are two, or the
          number of labels or targets).
        - A module that is already built is copied at each fit, with its weights and dtype. So a
          pretrained network works, and no fold sees another fold's training.

    optimizer: A name such as "adam" or "sgd", an optimizer class, or a function that takes the
        parameters and returns an optimizer. Each fit builds its own.
    learning_rate: The learning rate, or a dict of rates as in `Model.compile`. `None` uses the
        optimizer's default, which is 0.001 for Adam.
    metrics: A list of metrics to record in `history_`, as in `Model.compile`.
    epochs: The number of passes over the training rows. A small dataset gets only one update in
        each, so it may need more epochs or a higher `learning_rate`.
    batch_size: The number of rows in each update. "auto" is 200, or all rows if there are fewer.
    shuffle: Whether to shuffle the rows in each epoch. It also affects `validation_split`.
    validation_split: The fraction of the rows to hold out for validation, or a scikit-learn
        splitter. A fraction holds out random rows, stratified by class for binary and multi-class
        targets, whereas `Model.fit` takes the last rows. With `shuffle=False` it holds out the
        last rows, and with `fit(groups=...)` whole groups. Of a splitter, the first split is used,
        or the last if it is a `TimeSeriesSplit`. A splitter without a seed takes the estimator's.
        It is an error to hold out every row of a class.
    callbacks: A list of callbacks, or a dict that names them. Each fit runs deep copies, which are
        then in `callbacks_`. Optuna's trials and studies, objects that cannot be copied such as
        open files, and the attributes that a callback lists in `shared` are not copied. In a
        callback's path, `{fit}` becomes a name that is new for each fit, so
        `CSVLogger("runs/{fit}/log.csv")` gives each fold its own folder. Without it, the folds'
        loggers add their rows to one file, which is an error at a URL.
    class_weight: "balanced", or a dict from label to weight. For multi-label targets it weights the
        0s and 1s of each label, and may be a list with one dict for each label. It multiplies
        `sample_weight`, and does not apply to validation.
    scheduler: A learning rate schedule, as in `Model.compile`.
    scheduler_interval: How often the scheduler advances, as in `Model.compile`.
    from_logits: Whether the module returns logits (`True`) or probabilities (`False`). `None` lets
        the loss decide. Pass `False` if the module ends in a softmax or a sigmoid.
    gradient_accumulation_steps: The number of batches whose gradients make up one update.
    global_clipnorm: If given, the joint norm of all gradients is clipped to this value.
    clipvalue: If given, each element of each gradient is clipped to this absolute value.
    device: Where to train and predict, such as "cpu" or "cuda". "auto" uses an accelerator if there
        is one. A pickled estimator holds only CPU tensors. It returns to `device` when it is first
        used, and predicts on the CPU if that device is missing.
    precision: "float32", or a mixed precision such as "mixed_bfloat16", as in `Model.compile`.
    jit_compile: Whether to compile the whole training step, as in `Model.compile`.
    warm_start: Whether `fit` trains the fitted network for `epochs` more, instead of starting
        again. Parameters that you change in between act as they do for `partial_fit`.
    random_state: Seeds the initial weights, the validation split, the shuffling and dropout. A
        seeded fit leaves the global generators of Python, NumPy and torch unchanged. With `None`,
        the seed is drawn from NumPy's global generator.
    verbose: 0 is silent, 1 shows a progress bar, and 2 prints a line for each epoch.
    model_class: A subclass of `Model`, for a custom loss or training step. Each fit builds one
        around its module.
    allow_nan: Whether `X` may contain NaN. Your module must then replace it.
    check_module: Whether `fit` refuses common mistakes in the module, as `Model.fit` does.
    **part__option: Options of the estimator's parts, such as `module__width`,
        `optimizer__weight_decay`, `loss__label_smoothing`, `scheduler__warmup` or
        `callbacks__stop__patience`. See `set_params`.
    """
)

tabular_args = SharedArgs(
    """
    column_types: A dict that overrides how some columns are read, such as
        `{"zip": "category", "id": "ignore"}`. See `kerastorch.preprocessing.Table`.
    members: The number of members in the ensemble, which is also the number of folds.
    width: The number of units in each hidden layer.
    depth: The number of hidden layers.
    dropout: The dropout rate of the hidden layers. "auto" is 0.1 up to 5,000 rows, and falls to 0
        at 50,000.
    sparsity: The strength of a penalty that drops uninformative columns from the hidden layers.
    learning_rate: The learning rate of the AdamW optimizer. A number stays constant. "auto" starts
        at 0.03, or up to 0.06 on large tables, and falls linearly in the last 60% of `epochs`.
    weight_decay: The weight decay of the AdamW optimizer. "auto" is 0.04, or down to 0.01 on large
        tables.
    epochs: The maximum number of epochs. "auto" is 100, and fewer above 3,000 rows, down to 6 at
        100,000. With 0, the model is linear.
    patience: Training stops after this many epochs without a lower validation loss. "auto" is 6.
        With folds, the last epoch whose loss is within chance of the best is kept, because the
        ensemble overfits later than a single member. Otherwise the best epoch is kept.
    batch_size: The number of rows in each update. "auto" is a twelfth of the rows, but at least 16
        and at most 512.
    validation_split: With the default of 0, each member validates on its own fold and trains on the
        other rows, so every row is used. `fit(groups=...)` keeps each group in one fold. With a
        fraction or a scikit-learn splitter, all members hold out the same rows and never train on
        them. A `TimeSeriesSplit` acts like `time_column`, using the order of the rows.
    time_column: The name of a column of dates or numbers, if the model is to predict later rows
        from earlier ones. The estimator then trains twice. The first model validates on the latest
        fifth of the rows, or on the fraction in `validation_split`, and decides whether trends are
        extrapolated. `history_` and your callbacks belong to it. The second model, which makes the
        predictions, trains on all rows. Of your callbacks it runs only `TimeLimit` and
        `BackupAndRestore`, which backs it up in the subfolder `all-rows`.
    class_weight: "balanced", or a dict from label to weight. For multi-label targets it weights the
        0s and 1s of each label, and may be a list with one dict for each label. It multiplies
        `sample_weight`.
    **part__option: Options of the callbacks, such as `callbacks__0__filename`.
    """
)

data_args = SharedArgs(
    """
    X: The samples, in any of the forms that `fit` takes.
    y: The targets, with one row for each sample. Leave it out if `X` is a `Dataset` that has them.
    sample_weight: A weight of 0 or more for each sample. Only the ratios matter, because the
        weights are scaled to a mean of 1. They apply to the loss and not to the `metrics`.
    groups: A group label for each sample, such as a patient's id. The rows of one group are never
        split between training and validation. With scikit-learn's metadata routing turned on, a
        search passes each fold's groups here, unless you call `set_fit_request(groups=False)`.
    X_val: Validation samples, to use instead of `validation_split`. A `Pipeline` transforms them
        only if it has `transform_input=["X_val"]`. Otherwise they arrive untransformed, and the
        validation loss is meaningless.
    y_val: The targets of `X_val`.
    sample_weight_val: The weights of `X_val`.
    """
)
