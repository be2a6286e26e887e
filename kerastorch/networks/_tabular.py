"""`TabularEnsemble`, and the `Model` that trains each of its members on rows of its own."""

import math
from collections.abc import Callable, Mapping
from functools import wraps
from itertools import pairwise
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from kerastorch import Model
from kerastorch._base.messages import check_choice, check_count, check_number
from kerastorch._migrations.tables import upgrade_weights
from kerastorch.losses import Loss
from kerastorch.networks._bounds import Bounds, within
from kerastorch.networks._kernels import Kernels
from kerastorch.networks._trees import Trees

AnyMethod = TypeVar("AnyMethod", bound=Callable[..., Any])
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda scores: scores,
    "sigmoid": torch.sigmoid,
    "softmax": lambda scores: scores.softmax(1),
}
_STEP_SIZE = 0.3  # Under Adam all of a number's bins move at once, so each has to count for less.
_LARGEST_LOG = 30.0  # Squares of its exponential are finite in float32.
_LEAST_MEAN = 1e-6  # Of a positive target. A Gaussian process can predict less.
_EFFECTS = 8  # The trees see a category's effect on so many outputs.
_LEVEL_COST = 0.2  # A level has one effect to lose, where a number has a whole curve.


class TabularEnsemble(nn.Module):
    """An ensemble of small networks for tabular data, computed as one module.

    Each member adds a correction to a linear model of its own, and the module returns the members'
    average. Call `adapt` on the training numbers before you train it.

    Args:
        n_numbers: The number of numeric columns. They should be standardized and contain no NaN.
        n_outputs: The number of outputs for each row.
        n_levels: The total number of levels in all categorical columns. Levels are numbered from 1
            to `n_levels` across the columns, and 0 is an unknown level.
        n_frequent: The hidden layers see only the levels up to this number, and the others have
            only a linear effect. `None` means all levels.
        members: The number of networks.
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
        dropout: The dropout rate of the hidden layers.
        activation: The activation of the hidden layers, "relu" or the smoother "silu".
        logits_of: "sigmoid" or "softmax" if the outputs are logits. The members are then averaged
            as probabilities, and the result is returned as logits.
        smoothing: With `logits_of`, the fraction of the averaged probability that is spread evenly
            over the classes.
        positive: Whether to exponentiate the outputs, as for counts and amounts.
        sparsity: The weight of `penalty`.

    Example:
        >>> import torch
        >>> from kerastorch.networks import TabularEnsemble
        >>> numbers, levels = torch.randn(20, 3), torch.randint(1, 5, (20, 1))
        >>> network = TabularEnsemble(3, 2, n_levels=4, logits_of="softmax")
        >>> network.adapt(numbers)
        >>> network(numbers, levels).shape
        torch.Size([20, 2])
    """

    center: Tensor
    spread: Tensor
    bin_centers: Tensor
    bin_slopes: Tensor
    linear_weight: Tensor
    linear_levels: Tensor
    linear_bias: Tensor
    gain: Tensor
    relevance: Tensor
    # A network of format 2 or earlier has neither `bounds` nor `relevance`.
    positive = _is_bounded = False
    activation = "relu"

    def __init__(
        self,
        n_numbers: int,
        n_outputs: int,
        *,
        n_levels: int = 0,
        n_frequent: int | None = None,
        members: int = 8,
        width: int = 64,
        depth: int = 2,
        dropout: float = 0.0,
        activation: Literal["relu", "silu"] = "relu",
        logits_of: Literal["sigmoid", "softmax"] | None = None,
        smoothing: float = 0.0,
        positive: bool = False,
        sparsity: float = 0.0,
    ) -> None:
        super().__init__()
        n_frequent = n_levels if n_frequent is None else n_frequent
        for name in ("n_outputs", "members", "width", "depth"):
            check_count(name, locals()[name])
        for name in ("n_numbers", "n_levels", "n_frequent"):
            check_count(name, locals()[name], 0)
        check_number("dropout", dropout, below=1)
        check_number("smoothing", smoothing, below=1)
        check_number("sparsity", sparsity)
        check_choice("activation", activation, ["relu", "silu"])
        check_choice("logits_of", logits_of, ["sigmoid", "softmax"] + [None] * (not smoothing))
        members, width, self.n_frequent = int(members), int(width), int(n_frequent)
        self.members, self.dropout, self.sparsity = members, float(dropout), float(sparsity)
        self.logits_of, self.smoothing = logits_of, float(smoothing)
        self.activation, self.positive, self._is_bounded = activation, bool(positive), True
        self.bounds = Bounds(n_numbers, n_outputs)
        # A wide table gets less for each column, to bound the cost.
        curves, bins = min(4, max(128 // max(n_numbers, 1), 1)), 32 if n_numbers <= 128 else 8
        for name, value in {
            "center": torch.zeros(n_numbers, 1, 1),
            "spread": torch.ones(n_numbers, 1, 1),
            "bin_centers": torch.zeros(n_numbers, bins, 1),
            "bin_slopes": torch.zeros(n_numbers, bins, 1),
            "linear_weight": torch.zeros(n_numbers, members * n_outputs),
            "linear_levels": torch.zeros(1 + n_levels, members * n_outputs),
            "linear_bias": torch.zeros(members * n_outputs),
            "gain": torch.ones(n_outputs, 1),
            "relevance": torch.ones(n_numbers, 1, members, 1),
        }.items():
            self.register_buffer(name, value)
        # Each curve starts as a line: its slope is first, and then its step over each bin.
        embedding = torch.zeros(n_numbers, curves, members, 1 + bins)
        embedding[..., 0].normal_(std=curves**-0.5)
        self.embedding = nn.Parameter(embedding)
        self.level_scale = nn.Parameter(torch.ones(members, 1, n_frequent))
        self.level_weight = nn.Parameter(torch.randn(members, width, n_frequent))
        # Weights are of size 1, and scaled as they are used, so one learning rate suits any width.
        sizes = [n_numbers * curves + n_outputs, *[width] * depth, n_outputs]
        self.scales = [(n_numbers + n_outputs + n_frequent**0.5) ** -0.5, *[width**-0.5] * depth]
        self.weights = nn.ParameterList(torch.randn(members, b, a) for a, b in pairwise(sizes))
        self.biases = nn.ParameterList(0.3 * torch.randn(members, b, 1) for b in sizes[1:])
        nn.init.zeros_(self.weights[-1])  # So training starts from the linear model.
        nn.init.zeros_(self.biases[-1])

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if self._is_bounded:
            upgrade_weights(self, state_dict, prefix, Bounds(len(self.center), len(self.gain)))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @torch.no_grad()
    def adapt(self, numbers: Any) -> None:
        """Learn the distribution of each numeric column, from which its embedding is built.

        Args:
            numbers: The training rows, as finite numbers of shape `(rows, n_numbers)`.
        """
        numbers, bins = torch.as_tensor(numbers).cpu().float(), self.bin_slopes.shape[1]
        if numbers.shape[1:] != self.center.shape[:1] or not numbers.isfinite().all():
            raise ValueError(
                f"adapt needs rows of {len(self.center)} finite numbers, but got shape "
                f"{tuple(numbers.shape)} with {int((~numbers.isfinite()).sum())} that are not."
            )
        for index, column in enumerate(numbers.T):
            column = column.sort().values
            low, middle, high = column[[len(column) * k // 4 for k in (1, 2, 3)]].tolist()
            self.center[index] = middle
            usual = within(column, self.bounds.usual[:, index].cpu())
            self.spread[index] = max(high - low, usual.std(correction=0).item() / 2) or 1.0
            edges = column.unique_consecutive()
            if len(edges) > bins + 1:
                edges = column[torch.arange(bins + 1) * (len(column) - 1) // bins].unique()
            used = slice(len(edges) - 1)
            self.bin_slopes[index] = 0
            self.bin_centers[index, used, 0] = (edges[1:] + edges[:-1]) / 2
            self.bin_slopes[index, used, 0] = 1 / edges.diff().clamp(min=1e-12)

    @torch.no_grad()
    def set_linear(self, numbers: Any, levels: Any, bias: Any, gain: Any = 1.0) -> None:
        """Set the members' linear models, which start at zero and are not trained.

        Args:
            numbers: The coefficients of the numbers, of shape `(n_numbers, members, n_outputs)`.
            levels: The effects of the levels, of shape `(n_levels, members, n_outputs)`.
            bias: The intercepts, of shape `(members, n_outputs)`.
            gain: A factor on what the hidden layers add. It should be about the size of the linear
                models' errors.
        """
        shape = (self.members, len(self.gain))
        for own, given in (
            (self.linear_weight, numbers),
            (self.linear_levels[1:], levels),
            (self.linear_bias, bias),
        ):
            own.unflatten(-1, shape).copy_(torch.as_tensor(given, dtype=own.dtype))
        self.gain[:, 0] = torch.as_tensor(gain, dtype=self.gain.dtype)

    def forward(
        self, numbers: Tensor, levels: Tensor | None = None, members: Tensor | None = None
    ) -> Tensor:
        """Return the ensemble's prediction, or the outputs of chosen members.

        Args:
            numbers: The numeric columns, of shape `(rows, n_numbers)`.
            levels: The level numbers, as integers with one column for each categorical column.
            members: The indices of the members to return for each row, of shape `(rows, k)`.

        Returns:
            The members' average, of shape `(rows, n_outputs)`. If `members` is given, their own
            outputs, of shape `(rows, k, n_outputs)`.
        """
        levels = (
            numbers.new_zeros(numbers.shape[0], 0, dtype=torch.int64) if levels is None else levels
        )
        if members is None:
            return self._blended(self._each_kind(numbers, levels, None))
        return self._by_networks(numbers, levels, members, self._excess(numbers))

    @property
    def _added(self) -> list[Kernels | Trees]:
        """The other kinds of model that a tabular estimator has added, in the order of blending."""
        return [one for one in self.children() if isinstance(one, Kernels | Trees)]

    def _each_kind(self, numbers: Tensor, levels: Tensor, members: Tensor | None) -> list[Tensor]:
        """Return the outputs of all members or the listed ones, by the networks and `_added`."""
        excess = self._excess(numbers)
        found = [self._by_networks(numbers, levels, members, excess)]
        for one in self._added:
            if isinstance(one, Trees):
                found.append(self._finished(self._by_trees(one, numbers, levels, members), excess))
                continue
            usual = within(numbers, self.bounds.usual)
            outputs = self._finished(self._by_kernels(one, usual, levels, members), excess)
            trust = one.trust(numbers, usual)[:, None, None]
            found.append(trust * outputs + (1 - trust) * found[0])
        return found

    def _excess(self, numbers: Tensor) -> Tensor | None:
        return self.bounds.excess(numbers) if self._is_bounded and not self.training else None

    def _by_networks(
        self, numbers: Tensor, levels: Tensor, members: Tensor | None, excess: Tensor | None
    ) -> Tensor:
        _, linear, embedded, hot = self._parts(numbers, levels)
        if excess is not None:
            linear = linear + (excess @ self.bounds.cancelling).repeat(1, self.members)
        if members is None or not _is_worth_dealing(members):
            return _listed(self._finished(self._outputs(linear, embedded, hot), excess), members)
        rows, place = _dealt(members[:, 0], self.members)
        linear = linear.T.unflatten(0, (self.members, -1))
        parts = (linear, embedded, hot[1:-1].expand(self.members, -1, -1))
        own = (one.gather(2, rows[:, None].expand(-1, one.shape[1], -1)) for one in parts)
        return self._finished(self._layers(*own)[members[:, 0], :, place][:, None], excess)

    def _by_kernels(
        self, kernels: Kernels, numbers: Tensor, levels: Tensor, members: Tensor | None
    ) -> Tensor:
        features = kernels.features(numbers, levels)
        if members is None or not _is_worth_dealing(members):
            outputs = _listed(kernels(features), members)
        else:
            rows, place = _dealt(members[:, 0], self.members)
            outputs = kernels(features[rows])[place, members[:, 0]][:, None]
        return outputs.clamp(min=_LEAST_MEAN).log() if self.positive else outputs

    def _by_trees(
        self, trees: Trees, numbers: Tensor, levels: Tensor, members: Tensor | None
    ) -> Tensor:
        if members is None:
            members = torch.arange(self.members, device=levels.device).expand(numbers.shape[0], -1)
        effects = self._level_effects().flatten(0, 1)
        effects = functional.embedding(levels[:, None] * self.members + members[..., None], effects)
        values = [numbers[:, None].expand(-1, members.shape[1], -1), effects.flatten(2)]
        return cast(Tensor, trees(torch.cat(values, 2), members))

    def _finished(self, outputs: Tensor, excess: Tensor | None) -> Tensor:
        outputs = outputs if excess is None else self.bounds(outputs, excess)
        return outputs.clamp(-_LARGEST_LOG, _LARGEST_LOG).exp() if self.positive else outputs

    def _level_effects(self) -> Tensor:
        """Return the numbers that stand for each level in each member's trees."""
        return torch.unflatten(self.linear_levels, 1, (self.members, -1))[..., :_EFFECTS]

    def _shares(self) -> Tensor:
        """Return the share of each of `_each_kind`. Each takes its own from the blend before it."""
        shares = self.gain.new_ones(1)
        for one in self._added:
            shares = torch.cat([shares * (1 - one.share), one.share[None]])
        return shares

    def _blended(self, kinds: list[Tensor]) -> Tensor:
        count = kinds[0].shape[1]
        shares = self._shares()[:, None].expand(-1, count).flatten() / count
        return self._mixed(torch.cat(kinds, 1), shares)

    @torch.enable_grad()
    def effects(self, numbers: Tensor, levels: Tensor, mix: Tensor) -> Tensor:
        """Estimate how the outputs change when each cell replaces the one in the row before.

        This is a first-order estimate from one backward pass. Shuffling each column in turn would
        cost a forward pass for each.

        Args:
            numbers: The numeric columns, as for `forward`.
            levels: The level numbers, as for `forward`.
            mix: The weight of each output in the result, of shape `(rows, n_outputs)`.

        Returns:
            One row for each input row, with the numeric columns first and then the categorical
            ones.
        """
        usual, *parts = self._parts(numbers, levels)
        linear, embedded, hot = (part.detach().requires_grad_() for part in parts)
        total = (self._outputs(linear, embedded, hot).mean(1) * mix).sum()
        by_linear, by_embedded, by_hot = torch.autograd.grad(
            total, (linear, embedded, hot), materialize_grads=True
        )
        curves = (by_embedded * (embedded.detach() - embedded.detach().roll(1, 2))).sum(0)
        curves = curves.unflatten(0, self.embedding.shape[:2]).sum(1).T
        lines = (usual - usual.roll(1, 0)) * (by_linear @ self.linear_weight.T)

        def of(levels: Tensor) -> Tensor:
            direct = (functional.embedding(levels, self.linear_levels) * by_linear[:, None]).sum(2)
            return direct + by_hot.T.gather(1, levels.clamp(max=self.n_frequent + 1))

        return torch.cat([curves + lines, of(levels) - of(levels.roll(1, 0))], 1)

    def _parts(self, numbers: Tensor, levels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the numbers as the linear path takes them, and what `_outputs` takes."""
        usual = numbers
        if self._is_bounded:
            usual, numbers = within(numbers, self.bounds.usual), within(numbers, self.bounds.seen)
        linear = self.linear_bias + usual @ self.linear_weight
        linear = linear + functional.embedding(levels, self.linear_levels).sum(1)
        hot = numbers.new_zeros(self.n_frequent + 2, numbers.shape[0])
        hot = hot.scatter_(0, levels.T.clamp(max=self.n_frequent + 1), 1.0)
        return usual, linear, self._embedded(numbers), hot

    def _outputs(self, linear: Tensor, embedded: Tensor, hot: Tensor) -> Tensor:
        # From here on the axes are member, feature and row, which needs no further transposing.
        linear = linear.T.unflatten(0, (self.members, -1))
        return self._layers(linear, embedded, hot[1:-1]).permute(2, 0, 1)

    def _layers(self, linear: Tensor, embedded: Tensor, hot: Tensor) -> Tensor:
        # Given the linear output, the layers need only bend it, as for a skewed target.
        inputs = torch.cat([embedded, _soft_clip(linear)], 1)
        hidden = torch.baddbmm(self.biases[0], self.weights[0] * self.scales[0], inputs)
        if self.n_frequent:
            weight = self.level_weight * (self.level_scale * self.scales[0])
            weight = weight.flatten(0, 1) if hot.ndim == 2 else weight
            hidden += (weight @ hot).view_as(hidden)
        for layer in range(1, len(self.scales)):
            hidden = hidden.relu() if self.activation == "relu" else functional.silu(hidden)
            if self.training and self.dropout:  # Drawing a mask for each member would take longer.
                kept = torch.rand_like(hidden[0]).ge_(self.dropout)
                hidden = hidden * kept.div_(1 - self.dropout)
            weight = self.weights[layer] * self.scales[layer]
            hidden = torch.baddbmm(self.biases[layer], weight, hidden)
        return linear + hidden * self.gain

    def penalty(self) -> Tensor:
        """Return the sparsity penalty, which lets each member drop uninformative columns."""
        sizes = (self._curves().square().sum((1, 3)) + 1e-6).sqrt()
        total = sizes.sum() + _LEVEL_COST * self.level_scale.abs().sum()
        return total * (self.sparsity / self.members)

    def _curves(self) -> Tensor:
        return torch.cat([self.embedding[..., :1], self.embedding[..., 1:] * _STEP_SIZE], 3)

    def _embedded(self, numbers: Tensor) -> Tensor:
        columns = numbers.T.contiguous()[:, None]
        ramps = ((columns - self.bin_centers) * self.bin_slopes).clamp(-0.5, 0.5)
        basis = torch.cat([_soft_clip((columns - self.center) / self.spread), ramps], 1)
        curves = self._curves() * self.relevance if self._is_bounded else self._curves()
        embedded: Tensor = torch.bmm(curves.flatten(1, 2), basis).unflatten(1, curves.shape[1:3])
        return embedded.flatten(0, 1).transpose(0, 1)

    def average(self, outputs: Tensor) -> Tensor:
        """Combine the outputs of several members into one prediction.

        Args:
            outputs: The members' outputs, of shape `(rows, k, n_outputs)`.

        Returns:
            Their average, of shape `(rows, n_outputs)`. Logits are averaged as probabilities.
        """
        return self._mixed(outputs, outputs.new_full(outputs.shape[1:2], 1 / outputs.shape[1]))

    def _mixed(self, outputs: Tensor, shares: Tensor) -> Tensor:
        if self.logits_of is None:
            return (outputs * shares[:, None]).sum(1)
        shares = (shares[:, None] * (1 - self.smoothing)).clamp(min=1e-30)
        if self.logits_of == "sigmoid":
            outputs, shares = torch.stack([torch.zeros_like(outputs), outputs], -1), shares[:, None]
        logs = (outputs.log_softmax(-1) + shares.log()).logsumexp(1)
        if self.smoothing:
            logs = logs.logaddexp(torch.full_like(logs, math.log(self.smoothing / logs.shape[-1])))
        return logs[..., 1] - logs[..., 0] if self.logits_of == "sigmoid" else logs


def _of_encoded_rows(method: AnyMethod, place: int = 0) -> AnyMethod:
    """Return a `Model`'s method, such that an estimator's model refuses the estimator's table."""

    @wraps(method)
    def checked(self: "TabularModel", /, *args: Any, **kwargs: Any) -> Any:
        x = args[place] if args[place:] else kwargs.get("x", kwargs.get("example"))
        if (name := self.estimator_name) and not (isinstance(x, Mapping) and "numbers" in x):
            raise ValueError(
                f"This is the network of a {name}, which alone knows how to encode a table. Open "
                f"the file with {name}.load(path). A checkpoint holds only the network, so put it "
                "into the fitted estimator: estimator.model_.load_weights(path)."
            )
        return method(self, *args, **kwargs)

    return cast(AnyMethod, checked)


class TabularModel(Model):
    """A `Model` that trains a `TabularEnsemble`, and adds its penalty to the training loss.

    If the inputs include `members`, the loss and the metrics count each row once for each member
    that is listed for it. So one member can validate on rows that the others train on.

    Args:
        module: The `TabularEnsemble` to train.
        device: Where to train and predict, as for `Model`.
        sync_batch_norm: Whether to share batch statistics between workers, as for `Model`.
        shard: Whether to split the parameters between workers, as for `Model`.
        preprocessor: Turns raw inputs into the module's inputs, as for `Model`.
        target_preprocessor: Turns raw targets into those that the module learns, as for `Model`.
    """

    estimator_name: str | None = None  # Of the class that has encoded its rows, if any.

    __call__ = _of_encoded_rows(Model.__call__)
    evaluate = _of_encoded_rows(Model.evaluate)
    export = _of_encoded_rows(Model.export, 1)
    iter_predict = _of_encoded_rows(Model.iter_predict)
    predict = _of_encoded_rows(Model.predict)
    predict_labels = _of_encoded_rows(Model.predict_labels)
    predict_on_batch = _of_encoded_rows(Model.predict_on_batch)
    predict_proba = _of_encoded_rows(Model.predict_proba)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        loss = super().compute_loss(x, *_for_each_member(y, y_pred, sample_weight))
        network = cast(TabularEnsemble, self.module)
        return loss + network.penalty() if network.training and network.sparsity else loss

    def compute_metrics(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None
    ) -> dict[str, Any]:
        return super().compute_metrics(x, *_for_each_member(y, y_pred, sample_weight))


class GammaDeviance(Loss):
    """Half the deviance of a gamma distribution, whose mean is the output."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        ratio = y_true / y_pred
        return (ratio - ratio.log() - 1).mean(-1)


def _is_worth_dealing(members: Tensor) -> bool:
    """Running a row through its own member alone saves time, unless it waits for a GPU."""
    return members.shape[1] == 1 and members.is_cpu


def _dealt(member: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the rows of each of `count` members, padded, and each row's place among them."""
    is_own = member == torch.arange(count)[:, None]
    place = is_own.cumsum(1).gather(0, member[None])[0] - 1
    rows = member.new_zeros(count, int(is_own.sum(1).max()))
    rows[member, place] = torch.arange(len(member))
    return rows, place


def _listed(outputs: Tensor, members: Tensor | None) -> Tensor:
    if members is None:
        return outputs
    return outputs.gather(1, members[:, :, None].expand(-1, -1, outputs.shape[2]))


def _for_each_member(y: Tensor, y_pred: Tensor, weight: Tensor | None) -> tuple[Any, Any, Any]:
    if y_pred.ndim < 3:
        return y, y_pred, weight

    def repeated(rows: Tensor) -> Tensor:
        return rows[:, None].expand(-1, y_pred.shape[1], *rows.shape[1:]).flatten(0, 1)

    return repeated(y), y_pred.flatten(0, 1), None if weight is None else repeated(weight)


def _soft_clip(values: Tensor) -> Tensor:
    """Leave small values as they are, and keep all between -3 and 3."""
    return values * torch.rsqrt(1 + (values / 3).square())
