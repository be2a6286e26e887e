"""A GAN that draws 8x8 digits, through a custom `train_step` with two optimizers."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus
from torchvision.utils import save_image

import kerastorch as kt

NOISE = 16


class GAN(kt.Model):
    def train_step(self, real):
        generator, critic = self.module["generator"], self.module["critic"]
        fake = generator(torch.randn(len(real), NOISE, device=real.device))

        critic_loss = softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()
        self.update(critic_loss, self.optimizers["critic"])

        generator_loss = softplus(-critic(fake)).mean()
        self.update(generator_loss, self.optimizers["generator"])
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}

    def predict_step(self, noise):
        return self.module["generator"](noise)


def mlp(inputs, outputs):
    hidden = [nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


def adam(parameters):
    return torch.optim.Adam(parameters, lr=1e-3, betas=(0.5, 0.999))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="train for a few epochs only")
args = parser.parse_args()

kt.set_random_seed(0)
generator = mlp(NOISE, 64).append(nn.Sigmoid())
model = GAN(nn.ModuleDict({"generator": generator, "critic": mlp(64, 1)}))
model.compile({"generator": adam, "critic": adam})
digits = load_digits().data / 16
history = model.fit(digits, batch_size=64, epochs=5 if args.quick else 150, verbose=2)

drawn = model.predict(torch.randn(64, NOISE), verbose=0)
save_image(torch.from_numpy(drawn).reshape(-1, 1, 8, 8), "gan.png")
print("Wrote 64 generated digits to gan.png")
