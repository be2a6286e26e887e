import pickle

import torch

import kerastorch as kt


def test_a_pickled_models_scheduler_steps_with_no_warning():
    model = kt.Model(torch.nn.Linear(1, 1))
    model.compile(
        "sgd",
        "mse",
        learning_rate=1,
        scheduler=lambda o: torch.optim.lr_scheduler.StepLR(o, 1, 0.5),
    )
    copy = pickle.loads(pickle.dumps(model))
    history = copy.fit(torch.zeros(2, 1), torch.zeros(2), epochs=3, verbose=0)
    assert history.history["learning_rate"] == [1, 0.5, 0.25]
