"""What one forward pass would do to a model's arrays: writes, and updates of running statistics."""

from unigrad import cleanup, errors
from unigrad.contract.module import Run, Slot
from unigrad_mxnet.private import Array, mx
from unigrad_mxnet.runtime.operators import cast, constant, emit, full_like, op
from unigrad_mxnet.runtime.session import change, current, recording, session, start_recording
from unigrad_mxnet.runtime.tape import Attrs, attribute
from unigrad_mxnet.runtime.writes import Guard

STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_var")


def gets_a_copy(slot: Slot) -> bool:
    """BatchNorm never writes its statistics in a call. Any other state may be written, even through a view."""
    return slot.role == "state" and not slot.name.endswith(STATISTICS)


class ForwardPass:
    """It stands in `session.passes`, where the repairs find it."""

    def __init__(self, slots: list[Slot], arrays: list[Array], run: Run, guard: Guard | None) -> None:
        self.slots, self.arrays, self.run, self.guard = slots, arrays, run, guard
        self.positions = {id(array): position for position, array in enumerate(arrays)}
        self.watches_layers = run.on_layer is not None
        self.batches: list[tuple[Array, int, int, Attrs]] = []

    def begin(self) -> None:
        """It lasts until the block ends."""
        leaves = session.leaves | {id(a) for a in self.arrays if id(a) not in session.lent}
        change(leaves=leaves, passes=[*session.passes, self])
        cleanup.later(mx.autograd.set_training, mx.autograd.is_training())
        if self.run.training is not None:
            mx.autograd.set_training(self.run.training)
        start_recording()

    def before_write(self, arrays: list[Array]) -> None:
        if session.tape and any(id(array) in self.positions for array in arrays):
            session.tape.effects.append("writes to a parameter")

    def on_batch_statistics(self, x: Array, mean: Array, variance: Array, attrs: Attrs) -> None:
        position = self.positions.get(id(mean))
        if self.run.sample is not None and (position is not None or self is session.passes[-1]):
            name = "BatchNorm" if position is None else self.slots[position].name
            raise errors.batch_statistics(name.rpartition(".")[0] or "BatchNorm")
        if self.run.keeps_state and position is not None and id(variance) in self.positions:
            self.batches.append((x, position, self.positions[id(variance)], attrs))

    def written_state(self) -> dict[int, Array]:
        """As the layers' own code has left it."""
        held = current(self.arrays)
        values = {p: held[p] for p, slot in enumerate(self.slots) if gets_a_copy(slot)}
        if self.guard and self.guard.written:  # A layer of the user's own may keep running statistics.
            statistics = [p for p, slot in enumerate(self.slots) if slot.role == "state" and p not in values]
            values |= {p: constant("_copy", held[p]) for p in statistics}
        return values

    def state(self) -> dict[int, Array]:
        held, values = current(self.arrays), self.written_state()
        with recording(False):
            for x, mean, variance, attrs in self.batches:
                momentum = attribute(attrs, "momentum", 0.9)
                moments = _moments(cast(x, held[mean].dtype), attribute(attrs, "axis", 1))
                for position, moment in zip((mean, variance), moments, strict=True):
                    values[position] = values.get(position, held[position]) * momentum + moment * (1 - momentum)
        return values


def _moments(x: Array, axis: int) -> tuple[Array, Array]:
    """By BatchNorm itself, which is many times faster than the reductions. It gives 1 / sqrt(variance + eps)."""
    ones, eps = full_like(x, 1, (x.shape[axis],)), 2.0**-40
    attrs = {"axis": axis % x.ndim, "eps": eps, "output_mean_var": True, "cudnn_off": True}
    _, mean, inverse_deviation = emit("BatchNorm", [x, ones, ones, full_like(ones, 0), full_like(ones, 1)], attrs)
    return mean, op("relu", inverse_deviation**-2 - eps)
