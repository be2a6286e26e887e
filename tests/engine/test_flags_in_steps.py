"""`layer.trainable`, however and whenever it is set."""

import copy

import numpy as np
import torch
from torch import nn

import kerastorch as kt
from tests.support.plain import compiled


def test_a_step_may_switch_a_layer_on_and_off_as_a_keras_gan_does():
    class Game(kt.Model):
        def train_step(self, x):
            maker, critic = self.module
            critic.trainable = True
            self.update(critic(maker(x).detach()).square().mean())
            critic.trainable = False
            self.update(loss := critic(maker(x)).abs().mean())
            return {"loss": loss}

    x, net = torch.randn(8, 3), nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    reference = copy.deepcopy(net)
    for _ in range(3):
        for part, loss in ((reference[1], torch.square), (reference[0], torch.abs)):
            reference.zero_grad()
            loss(reference(x)).mean().backward()
            torch.optim.SGD(part.parameters(), 0.1).step()
    compiled(net, "sgd", None, learning_rate=0.1, cls=Game).fit(x, epochs=3, verbose=0)
    torch.testing.assert_close(net.state_dict(), reference.state_dict(), check_device=False)


def test_numpys_booleans_freeze_and_unfreeze():
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    model = kt.Model(net)
    for flag, count in ((np.False_, 2), (np.True_, 4)):
        net[0].trainable = flag
        assert len(model.trainable_weights) == count
