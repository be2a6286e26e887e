"""Networks with the mistakes that people ask about, and networks that only look as if they had."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import kerastorch as kt
from kerastorch import preprocessing as prep

ROWS = 32


class Net(nn.Module):
    """`function(self, *inputs)` is its forward, and the keywords are its attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def case(net, x, y=None, loss="cross_entropy", model=None, **options):
    built = kt.Model(net, **(model or {}))
    built.compile(options.pop("optimizer", "adam"), loss, **{"learning_rate": 1e-3, **options})
    return built, x, labels() if y is None else y


def labels():
    return torch.arange(ROWS) % 3


def table():
    return torch.randn(ROWS, 4)


def series(steps=5):
    return torch.randn(ROWS, steps, 4)


def tokens():
    return torch.randint(12, (ROWS, 10))


def head(width=6):
    return nn.Linear(width, 3)


def between(function, **parts):
    """Return a small network with `function(self, hidden)` in its middle."""
    forward = lambda m, x: m.head(function(m, m.body(x)))  # noqa: E731
    return Net(forward, body=nn.Linear(4, 6), **parts, head=head())


def stack(*middle, outputs=3, last=()):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Linear(6, outputs), *last)


def recurrent(layer, before=lambda x: x, after=lambda h: h.mean(1)):
    return Net(lambda m, x: m.head(after(m.rnn(before(x))[0])), rnn=layer, head=head())


def encoder(batch_first):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=batch_first)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def convolutional(layer):
    return nn.Sequential(layer, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head())


def language_model(function, **parts):
    forward = lambda m, x: m.head(function(m, m.embed(x)))  # noqa: E731
    return Net(forward, embed=nn.Embedding(12, 4), **parts, head=nn.LazyLinear(12))


def causal(h):
    return torch.ones(h.shape[1], h.shape[1], dtype=torch.bool).triu(1).to(h.device)


# Each of these takes `fixed`, which says whether the finding's advice has been followed.
FAULTY = {}


def faulty(kind, where, refused=False):
    def add(function):
        FAULTY[function.__name__] = function, kind, where, refused
        return function

    return add


@faulty("unregistered", "blocks[0]", refused=True)
def layers_in_a_list(fixed):
    blocks = (nn.ModuleList if fixed else list)(nn.Linear(6, 6) for _ in range(2))
    return case(between(lambda m, h: m.blocks[1](m.blocks[0](h).tanh()), blocks=blocks), table())


@faulty("unregistered", "blocks['a']", refused=True)
def layers_in_a_dict(fixed):
    blocks = (nn.ModuleDict if fixed else dict)({"a": nn.Linear(6, 6)})
    return case(between(lambda m, h: m.blocks["a"](h), blocks=blocks), table())


@faulty("unregistered", "gains[0]", refused=True)
def parameters_in_a_list(fixed):
    gains = (nn.ParameterList if fixed else list)([nn.Parameter(torch.ones(6))])
    return case(between(lambda m, h: h * m.gains[0], gains=gains), table())


@faulty("unregistered", "shift", refused=True)
def arithmetic_on_a_new_parameter(fixed):
    device = kt.Model(head()).device
    shift = torch.zeros(6).to(device)
    shift = nn.Parameter(shift + 1) if fixed else nn.Parameter(shift) + 1
    return case(between(lambda m, h: h + m.shift, shift=shift), table())


@faulty("unregistered", "0", refused=True)
def a_layer_made_in_forward(fixed):
    def forward(m, x):
        return (m.layer if fixed else nn.Linear(4, 6).to(x.device))(x)

    return case(nn.Sequential(Net(forward, layer=nn.Linear(4, 6)), head()), table())


@faulty("unregistered", "", refused=True)
def a_layer_in_a_global(fixed):
    layer = kt.Model(nn.Linear(6, 6)).module
    return case(between(lambda m, h: layer(h), **({"layer": layer} if fixed else {})), table())


@faulty("mixes_samples", "rnn", refused=True)
def an_lstm_without_batch_first(fixed):
    return case(recurrent(nn.LSTM(4, 6, batch_first=fixed)), series())


@faulty("mixes_samples", "rnn", refused=True)
def a_gru_without_batch_first_and_as_many_steps_as_rows(fixed):
    return case(recurrent(nn.GRU(4, 6, batch_first=fixed)), series(8))


@faulty("mixes_samples", "rnn", refused=True)
def a_last_state_that_has_the_wrong_rows(fixed):
    rnn = nn.GRU(4, 6, batch_first=fixed)
    return case(Net(lambda m, x: m.head(m.rnn(x)[1][-1]), rnn=rnn, head=head()), series())


@faulty("mixes_samples", "rnn", refused=True)
def batch_first_and_a_transpose(fixed):
    turn = (lambda x: x) if fixed else (lambda x: x.transpose(0, 1))
    layer = nn.RNN(4, 6, batch_first=True)
    return case(recurrent(layer, turn, lambda h: turn(h).mean(1)), series())


@faulty("mixes_samples", "rnn", refused=True)
def a_table_into_an_lstm(fixed):
    before = (lambda x: x[:, None]) if fixed else (lambda x: x)
    layer = nn.LSTM(4, 6, batch_first=True)
    return case(recurrent(layer, before, lambda h: h.flatten(1)), table())


@faulty("mixes_samples", "encoder.layers.0.self_attn", refused=True)
def a_transformer_without_batch_first(fixed):
    net = Net(lambda m, x: m.head(m.encoder(x).mean(1)), encoder=encoder(fixed), head=head(4))
    return case(net, series())


@faulty("mixes_samples", "1")
def a_softmax_over_the_batch(fixed):
    return case(stack(nn.Softmax(int(fixed))), table())


@faulty("mixes_samples", "rnn")
def a_reshape_in_place_of_a_transpose(fixed):
    def turn(x):
        return x.transpose(0, 1) if fixed else x.reshape(x.shape[1], len(x), 4)

    return case(recurrent(nn.GRU(4, 6), turn, lambda h: h[-1]), series())


@faulty("mixes_samples", "1")
def batch_statistics_in_eval_mode(fixed):
    return case(stack(nn.BatchNorm1d(6, track_running_stats=fixed)), table())


@faulty("mixes_samples", "")
def scaling_by_the_batchs_maximum(fixed):
    return case(between(lambda m, h: h / (h.abs().amax(1, True) if fixed else h.max())), table())


@faulty("mixes_samples", "0")
def a_positional_encoding_along_the_batch(fixed):
    def encode(m, x):
        places = torch.arange(x.size(1 if fixed else 0)).to(x.device).sin()
        return x + (places[:, None] if fixed else places[:, None, None])

    return case(nn.Sequential(Net(encode), nn.Flatten(), head(20)), series())


@faulty("channels_last", "0", refused=True)
def colour_images_with_their_channels_last(fixed):
    x = torch.rand(ROWS, 10, 12, 3)
    return case(convolutional(nn.LazyConv2d(6, 3)), x.permute(0, 3, 1, 2) if fixed else x)


@faulty("channels_last", "0", refused=True)
def grey_images_with_their_channel_last(fixed):
    x = torch.rand(ROWS, 8, 8, 1)
    layer = nn.LazyConv2d(6, 3, padding=1)
    return case(convolutional(layer), x.permute(0, 3, 1, 2) if fixed else x)


@faulty("channels_last", "0")
def the_height_given_as_in_channels(fixed):
    x = torch.rand(ROWS, 8, 8, 3)
    layer = nn.Conv2d(3 if fixed else 8, 6, 3)
    return case(convolutional(layer), x.permute(0, 3, 1, 2) if fixed else x)


@faulty("no_gradient", "body")
def a_detach(fixed):
    return case(between(lambda m, h: h if fixed else h.detach()), table())


@faulty("no_gradient", "body")
def a_round_trip_through_python(fixed):
    return case(between(lambda m, h: h if fixed else h.new_tensor(h.tolist())), table())


@faulty("no_gradient", "body")
def rounding(fixed):
    return case(between(lambda m, h: h if fixed else h.round()), table())


@faulty("no_gradient", "gain")
def the_data_of_a_parameter(fixed):
    gain = nn.Parameter(torch.ones(6))
    return case(between(lambda m, h: h * (m.gain if fixed else m.gain.data), gain=gain), table())


@faulty("no_gradient", "body")
def no_grad_round_a_backbone_under_a_regularizer(fixed):
    def forward(m, x):
        with torch.no_grad():
            hidden = m.body(x)
        return m.head(hidden)

    net = Net(forward, body=stack(outputs=6), head=head())
    model, x, y = case(net, table(), regularizers={"*": "l2"})
    if fixed:
        model.freeze("body")
    return model, x, y


@faulty("no_gradient", "")
def an_argmax_as_the_output(fixed):
    def forward(m, x):
        return m.body(x)[:, 0] if fixed else m.body(x).argmax(1).float()

    return case(Net(forward, body=stack()), table(), labels().float(), "mse")


@faulty("random_in_eval", "1")
def functional_dropout(fixed):
    return case(stack(Net(lambda m, h: F.dropout(h, 0.5, m.training or not fixed))), table())


@faulty("random_in_eval", "")
def a_random_first_state(fixed):
    def forward(m, x):
        state = (torch.zeros if fixed else torch.randn)(1, len(x), 6).to(x.device)
        return m.head(m.rnn(x, state)[0].mean(1))

    return case(Net(forward, rnn=nn.GRU(4, 6, batch_first=True), head=head()), series())


@faulty("sees_future", "encoder.layers.0.self_attn")
def attention_without_a_causal_mask(fixed):
    net = language_model(
        lambda m, h: m.encoder(h, causal(h) if fixed else None), encoder=encoder(True)
    )
    return case(net, x := tokens(), x, shift_labels=True)


@faulty("sees_future", "rnn")
def a_bidirectional_language_model_on_labels_shifted_by_hand(fixed):
    rnn, x = nn.GRU(4, 6, batch_first=True, bidirectional=not fixed), tokens()
    return case(language_model(lambda m, h: m.rnn(h)[0], rnn=rnn), x[:, :-1], x[:, 1:])


@faulty("sees_future", "conv")
def a_convolution_that_is_padded_on_both_sides(fixed):
    def convolve(m, h):
        return m.conv(F.pad(h.mT, (2, 0) if fixed else (1, 1))).mT

    return case(
        language_model(convolve, conv=nn.Conv1d(4, 6, 3)), x := tokens(), x, shift_labels=True
    )


@faulty("reads_padding", "rnn")
def the_last_step_of_padded_sentences(fixed):
    net = Net(
        lambda m, x: m.head(m.rnn(m.embed(x))[0][:, -1]),
        embed=nn.Embedding(40, 4, padding_idx=0),
        rnn=nn.GRU(4, 6, batch_first=True),
        head=head(),
    )
    text = prep.Text(40, 60, padding_side="left" if fixed else "right")
    return case(net, [f"film number {row}" for row in range(ROWS)], model={"preprocessor": text})


@faulty("first_loss", "1")
def large_first_weights(fixed):
    net = stack()
    nn.init.normal_(net[1].weight, std=0.1 if fixed else 30)
    return case(net, table())


@faulty("first_loss", "2")
def prices_as_targets(fixed):
    options = {"target_preprocessor": prep.Standardize()} if fixed else {}
    prices = 2e5 + 5e4 * torch.randn(ROWS, 1)
    return case(stack(nn.ReLU(), outputs=1), table(), prices, "mse", options)


@faulty("first_loss", "1")
def the_log_of_a_negative_number(fixed):
    return case(stack(Net(lambda m, h: (h.clamp(min=0.1) if fixed else h).log())), table())


@faulty("input_scale", "0")
def pixels_up_to_255(fixed):
    x = torch.randint(256, (ROWS, 3, 6, 6), dtype=torch.uint8)
    return case(convolutional(nn.Conv2d(3, 6, 3)), x / 255 if fixed else x)


@faulty("input_scale", "0")
def pixels_divided_twice(fixed):
    return case(
        convolutional(nn.Conv2d(3, 6, 3)), torch.rand(ROWS, 3, 6, 6) / (1 if fixed else 255)
    )


@faulty("input_scale", "0")
def a_column_of_incomes(fixed):
    x = table() * torch.tensor([1, 1, 3e4, 1])
    return case(stack(), x, model={"preprocessor": prep.Standardize()} if fixed else {})


@faulty("cannot_fit", "3")
def a_relu_before_negative_targets(fixed):
    net = stack(nn.Tanh(), outputs=1, last=[nn.Identity() if fixed else nn.ReLU()])
    nn.init.constant_(net[2].bias, 1)
    return case(net, table(), torch.linspace(-2, 2, ROWS)[:, None], "mse")


@faulty("cannot_fit", "0")
def weights_that_all_start_at_zero(fixed):
    net = stack(nn.ReLU())
    for weight in () if fixed else net.parameters():
        nn.init.zeros_(weight)
    return case(net, table())


@faulty("cannot_fit", "3")
def a_softmax_over_one_output(fixed):
    net = stack(nn.Tanh(), outputs=1, last=[nn.Sigmoid() if fixed else nn.Softmax(1)])
    return case(net, table(), (labels() > 0).float(), "binary_cross_entropy", from_logits=False)


@faulty("cannot_fit", "")
def a_rate_that_is_far_too_high(fixed):
    rate = 0.01 if fixed else 10.0
    return case(
        stack(outputs=1), table(), table()[:, :1], "mse", optimizer="sgd", learning_rate=rate
    )


@faulty("cannot_fit", "")
def a_rate_that_is_far_too_low(fixed):
    return case(stack(), table(), learning_rate=1e-3 if fixed else 1e-10)


SOUND = {}


def sound(function):
    SOUND[function.__name__] = function
    return function


def steps_first(x):
    return x.transpose(0, 1)


@sound
def a_transpose_and_as_many_steps_as_rows():
    return case(recurrent(nn.LSTM(4, 6), steps_first, lambda h: h[-1]), series(8))


@sound
def batch_first_and_as_many_steps_as_rows():
    return case(recurrent(nn.LSTM(4, 6, batch_first=True)), series(8))


@sound
def a_transformer_with_a_transpose():
    def forward(m, x):
        return m.head(m.encoder(steps_first(x)).mean(0))

    return case(Net(forward, encoder=encoder(False), head=head(4)), series(8))


@sound
def a_step_dropped_in_training_leaves_as_many_as_rows():
    def forward(m, x):
        return m.head(m.rnn(x[:, m.training :])[0].mean(1))

    return case(Net(forward, rnn=nn.GRU(4, 6, batch_first=True), head=head()), series(9))


@sound
def a_loop_over_the_samples():
    def forward(m, x):
        return m.head(torch.stack([m.rnn(one)[0][-1] for one in x]))

    return case(Net(forward, rnn=nn.GRU(4, 6), head=head()), series(8))


@sound
def samples_as_the_queries_of_a_learnt_memory():
    def attend(m, h):
        return h + m.attention(h, m.memory, m.memory)[0]

    memory, attention = nn.Parameter(torch.randn(8, 6)), nn.MultiheadAttention(6, 2)
    return case(between(attend, memory=memory, attention=attention), table())


@sound
def a_set_model():
    def forward(m, x):
        seeds = m.seed.expand(len(x), 1, 4)
        return m.head(m.pool(seeds, x, x)[0][:, 0])

    pool, seed = nn.MultiheadAttention(4, 2, batch_first=True), nn.Parameter(torch.randn(4))
    return case(Net(forward, pool=pool, seed=seed, head=head(4)), series(8))


@sound
def a_contrastive_model():
    def forward(m, x):
        return F.normalize(m.left(x[:, 0])) @ F.normalize(m.right(x[:, 1])).T

    def loss(y_pred, y_true):
        return F.cross_entropy(10 * y_pred, torch.arange(len(y_pred)).to(y_pred.device))

    return case(Net(forward, left=nn.Linear(4, 6), right=nn.Linear(4, 6)), series(2), loss=loss)


@sound
def a_frozen_teacher_in_a_list():
    teacher = nn.Linear(6, 6).requires_grad_(False)
    return case(between(lambda m, h: m.teachers[0](h), teachers=[teacher]), table())


@sound
def a_teacher_in_a_list_whose_output_the_loss_detaches():
    def loss(y_pred, y_true):
        return F.cross_entropy(y_pred[0], y_true) + F.mse_loss(y_pred[0], y_pred[1].detach())

    teachers = [stack(nn.BatchNorm1d(6)).eval()]
    net = Net(lambda m, x: (m.net(x), m.teachers[0](x)), net=stack(), teachers=teachers)
    return case(net, table(), loss=loss)


@sound
def registered_layers_that_are_in_a_list_too():
    layer = nn.Linear(6, 6)
    return case(between(lambda m, h: m.order[0](h), layer=layer, order=[layer]), table())


@sound
def a_perceptual_loss_whose_network_is_not_frozen():
    features = kt.Model(stack()).module

    def loss(y_pred, y_true):
        return F.mse_loss(features(y_pred), features(y_true))

    return case(stack(outputs=4), x := table(), x, loss)


@sound
def a_first_state_that_asks_for_a_gradient():
    def forward(m, x):
        state = torch.zeros(1, len(x), 6).to(x.device).requires_grad_()
        return m.head(m.rnn(x, state)[0].mean(1))

    return case(Net(forward, rnn=nn.GRU(4, 6, batch_first=True), head=head()), series())


@sound
def tied_weights():
    net = language_model(lambda m, h: m.rnn(h)[0], rnn=nn.GRU(4, 4, batch_first=True))
    net.head = nn.Linear(4, 12)
    net.head.weight = net.embed.weight
    return case(net, x := tokens(), x, shift_labels=True)


@sound
def a_head_that_never_runs():
    return case(between(lambda m, h: h, spare=nn.Linear(6, 2)), table())


@sound
def several_outputs_of_which_one_has_no_loss():
    def forward(m, x):
        return {"kind": m.kind(x), "size": m.size(x), "spare": m.spare(x).softmax(0)}

    net = Net(forward, kind=stack(), size=stack(outputs=1), spare=stack())
    losses = {"kind": "cross_entropy", "size": "mse"}
    return case(net, table(), {"kind": labels(), "size": table()[:, :1]}, losses)


@sound
def an_adapter_that_starts_at_zero():
    down, up = nn.Linear(6, 2), nn.Linear(2, 6)
    nn.init.zeros_(up.weight)
    return case(between(lambda m, h: h + m.up(m.down(h)), down=down, up=up), table())


@sound
def layers_that_are_skipped_at_random():
    def middle(m, h):
        for layer in m.layers:
            h = h if m.training and torch.rand(()) < 0.5 else h + layer(h) / 4
        return h

    return case(between(middle, layers=nn.ModuleList(nn.Linear(6, 6) for _ in range(8))), table())


@sound
def a_straight_through_estimator():
    return case(between(lambda m, h: h + (h.round() - h).detach()), table())


@sound
def a_frozen_target_network():
    def forward(m, x):
        return F.mse_loss(m.online(x), m.target(x.flip(1)))

    online = stack()
    net = Net(forward, online=online, target=copy.deepcopy(online).requires_grad_(False))
    return case(net, table(), loss=None)[0], table(), None


@sound
def reentrant_checkpointing():
    def middle(m, h):
        return checkpoint(m.layer, h, use_reentrant=True) if m.training else m.layer(h)

    return case(between(middle, layer=nn.Linear(6, 6)), table())


@sound
def a_module_that_scales_its_pixels_in_place():
    net = Net(lambda m, x: m.net(x.div_(255)), net=convolutional(nn.LazyConv2d(6, 3)))
    return case(net, torch.rand(ROWS, 3, 6, 6) * 255)


@sound
def a_module_that_moves_its_channels():
    net = Net(lambda m, x: m.net(x.permute(0, 3, 1, 2)), net=convolutional(nn.LazyConv2d(6, 3)))
    return case(net, torch.rand(ROWS, 8, 8, 3))


@sound
def many_signals_with_a_last_axis_of_one():
    return case(convolutional(nn.LazyConv2d(6, (3, 1))), torch.randn(ROWS, 22, 22, 1))


@sound
def the_planes_of_a_narrow_board():
    return case(convolutional(nn.LazyConv2d(6, 3)), torch.randn(ROWS, 12, 8, 4))


@sound
def a_line_through_noise():
    return case(nn.Linear(1, 1), torch.randn(ROWS, 1), torch.randn(ROWS, 1), "mse")


@sound
def dropout_batch_norm_and_smoothed_labels():
    net = stack(nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout())
    return case(net, table(), label_smoothing=0.2, optimizer="sgd")


@sound
def a_warm_up_from_zero():
    return case(stack(), table(), scheduler=kt.schedules.WarmupCosine())


@sound
def missing_targets_of_a_wide_range():
    y = 30 * table()[:, :2]
    y[::3, 0] = torch.nan
    return case(stack(nn.ReLU(), outputs=2), table(), y, "mae", ignore_index=float("nan"))


@sound
def sentences_and_named_classes():
    net = Net(lambda m, x: m.head(m.embed(x).mean(1)), embed=nn.Embedding(99, 6), head=head())
    sentences = [f"word{row} and word{row + 40}" for row in range(ROWS)]
    options = {"preprocessor": prep.Lookup(), "target_preprocessor": prep.Labels()}
    words = [sentence.split() for sentence in sentences]
    return case(net, np.array(words), [f"c{k}" for k in labels()], model=options)
