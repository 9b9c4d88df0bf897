"""Fused operators that `vmap` cannot run or gets wrong, written in operators that it can and that taps see."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from unigrad.errors import Defeated
from unigrad_torch import normalisations, private

State = tuple[Any, ...]


def _lstm_step(seen: Any, recalled: Any, state: State) -> State:
    enter, forget, candidate, leave = (seen + recalled).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def _gru_step(seen: Any, recalled: Any, state: State) -> State:
    (seen_reset, seen_keep, seen_new), (reset, keep, new) = seen.chunk(3, -1), recalled.chunk(3, -1)
    candidate = (seen_new + (seen_reset + reset).sigmoid() * new).tanh()
    return (candidate + (seen_keep + keep).sigmoid() * (state[0] - candidate),)


def _recurrent(step: Callable[[Any, Any, State], State], *arguments: Any) -> tuple[Any, ...]:
    x, initial, weights, has_biases, layers, dropout, training, bidirectional, batch_first = arguments
    if not isinstance(has_biases, bool):
        raise Defeated("a packed sequence has no batch axis")
    initial = tuple(initial) if isinstance(initial, tuple | list) else (initial,)
    directions, time, finals = 1 + bidirectional, int(batch_first), []
    count = len(weights) // (layers * directions)
    for layer in range(layers):
        x, halves = F.dropout(x, dropout, training) if layer else x, []
        for direction in range(directions):
            index = layer * directions + direction
            w_input, w_hidden, *rest = weights[index * count : (index + 1) * count]
            b_input, b_hidden, *projection = rest if has_biases else (None, None, *rest)
            state, outputs, order = tuple(part[index] for part in initial), [], -1 if direction else 1
            for seen in F.linear(x, w_input, b_input).unbind(time)[::order]:
                state = step(seen, F.linear(state[0], w_hidden, b_hidden), state)
                state = (F.linear(state[0], *projection), *state[1:]) if projection else state
                outputs.append(state[0])
            halves.append(torch.stack(outputs[::order], time))
            finals.append(state)
        x = torch.cat(halves, -1)
    return x, *map(torch.stack, zip(*finals, strict=True))


def _group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """`vmap` refuses a channels-last input."""
    groups = input.reshape(len(input), num_groups, -1)
    result = F.layer_norm(groups, groups.shape[-1:], eps=eps).reshape(input.shape)
    return normalisations.affine(result, *normalisations.by_channel(input, weight, bias))


def _batch_norm(
    input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None, training: bool = False,
    momentum: float = 0.1, eps: float = 1e-5,
) -> Any:  # fmt: skip
    """On a GPU, `vmap` refuses a channels-last input."""
    if training or input.is_cpu:
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return normalisations.by_running_statistics(input, weight, bias, running_mean, running_var, eps).to(input.dtype)


def _embedding(input: Any, weight: Any, padding_idx: int | None = None, **options: Any) -> Any:
    """With a weight for each sample, `vmap` honours `padding_idx` for the first sample alone."""
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        raise Defeated("an embedding with max_norm or scale_grad_by_freq looks at the whole batch")
    rows = F.embedding(input, weight)
    if padding_idx is None:
        return rows
    return torch.where((input == padding_idx % len(weight)).unsqueeze(-1), rows.detach(), rows)


REPAIRED: dict[Any, Callable[..., Any]] = {F.embedding: _embedding, F.batch_norm: _batch_norm}
# Taps see the operations within these.
UNFUSED: dict[Any, Callable[..., Any]] = {
    torch.lstm: functools.partial(_recurrent, _lstm_step),
    torch.gru: functools.partial(_recurrent, _gru_step),
    torch.rnn_tanh: functools.partial(_recurrent, lambda seen, recalled, state: ((seen + recalled).tanh(),)),
    torch.rnn_relu: functools.partial(_recurrent, lambda seen, recalled, state: ((seen + recalled).relu(),)),
    F.group_norm: _group_norm,
    F.multi_head_attention_forward: private.seen_within(F.multi_head_attention_forward),
}
