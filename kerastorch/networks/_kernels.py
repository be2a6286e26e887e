"""The Gaussian processes that a tabular estimator blends with its networks, as a module."""

import torch
from torch import Tensor, nn

LARGEST_LOG = 20.0


class Kernels(nn.Module):
    """For each member of an ensemble, a linear function plus a sum of waves.

    A Gaussian process is usually stored as its training rows. In this form it holds none of them.
    Its features are the numbers, some of them as logarithms, and an indicator for each of the most
    frequent levels.

    Args:
        n_numbers: The number of numeric columns.
        n_levels: The levels up to this number have an indicator.
        members: The number of processes.
        waves: The number of frequencies in each.
        n_outputs: The number of outputs for each row.
    """

    logs: Tensor  # Two rows, `a` and `b`. Where `a` is not 0, a number `x` becomes `log(a x + b)`.
    center: Tensor
    unrest: Tensor  # For each number that is a time, how fast the waves move with it. Else 0.
    frequencies: Tensor
    amplitudes: Tensor  # Of the cosines, and then of the sines.
    slopes: Tensor
    bias: Tensor
    output_logs: Tensor  # As `logs`, for the targets. The outputs go the opposite way.
    share: Tensor  # Of the blend with the networks.

    def __init__(
        self, n_numbers: int, n_levels: int, members: int, waves: int, n_outputs: int
    ) -> None:
        super().__init__()
        self.n_levels, width = n_levels, n_numbers + n_levels
        for name, shape in {
            "logs": (2, n_numbers),
            "center": (width,),
            "unrest": (n_numbers,),
            "frequencies": (members, width, waves),
            "amplitudes": (members, 2 * waves, n_outputs),
            "slopes": (members, width, n_outputs),
            "bias": (members, 1, n_outputs),
            "output_logs": (2, n_outputs),
            "share": (),
        }.items():
            self.register_buffer(name, torch.zeros(shape))

    @property
    def values_a_row(self) -> int:
        """About how many values `forward` holds at once, for each row."""
        return 2 * self.amplitudes[..., 0].numel() + self.slopes[..., 0].numel()

    def features(self, numbers: Tensor, levels: Tensor) -> Tensor:
        """Return what `forward` takes, for numbers within the range of the training rows."""
        hot = numbers.new_zeros(numbers.shape[0], self.n_levels + 2)
        hot = hot.scatter_(1, levels.clamp(max=self.n_levels + 1), 1.0)
        return torch.cat([logged(numbers, self.logs), hot[:, 1:-1]], 1) - self.center

    def forward(self, features: Tensor) -> Tensor:
        """Return the outputs, of shape (rows, members, outputs).

        `features` is one matrix for all members, or a stack of one for each.
        """
        features = features.expand(len(self.bias), -1, -1)
        angles = features.bmm(self.frequencies)
        outputs = torch.cat([angles.cos(), angles.sin()], 2).bmm(self.amplitudes)
        outputs = (outputs + features.bmm(self.slopes) + self.bias).transpose(0, 1)
        a, b = self.output_logs
        return outputs.where(a == 0, (outputs.clamp(max=LARGEST_LOG).exp() - b) / (a + (a == 0)))

    def trust(self, numbers: Tensor, usual: Tensor) -> Tensor:
        """Return for each row how far the outputs at the `usual` numbers hold for its own.

        A process can follow the date so closely that it overlooks the real causes. That serves
        between the training rows, and says little of what comes after them.
        """
        beyond = (logged(numbers, self.logs) - logged(usual, self.logs)) * self.unrest
        return 1 / (1 + (beyond * beyond).sum(1))

    @torch.enable_grad()
    def effects(self, numbers: Tensor, levels: Tensor, mix: Tensor) -> Tensor:
        """Estimate the effect of each cell, as `TabularEnsemble.effects` does."""
        features = self.features(numbers, levels)
        leaf = features.clone().requires_grad_()
        (slopes,) = torch.autograd.grad((self(leaf).mean(1) * mix).sum(), leaf)
        count, levels = numbers.shape[1], levels.clamp(max=self.n_levels + 1)
        by_level = nn.functional.pad(slopes[:, count:], (1, 1))
        of_levels = by_level.gather(1, levels) - by_level.gather(1, levels.roll(1, 0))
        return torch.cat([(slopes * (features - features.roll(1, 0)))[:, :count], of_levels], 1)


def logged(values: Tensor, logs: Tensor) -> Tensor:
    """Return `values` with the logarithms that `logs` asks for, as in `Kernels.logs`."""
    return values.where(logs[0] == 0, (values * logs[0] + logs[1]).clamp(min=1e-6).log())
