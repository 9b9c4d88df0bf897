"""Kernels of the losses and the factored path."""

from unigrad import host
from unigrad.contract.taps import Convolution, Window
from unigrad_mxnet import namespace as xp
from unigrad_mxnet import private
from unigrad_mxnet.private import Array, mx
from unigrad_mxnet.rules.windows import Geometry, unfold
from unigrad_mxnet.runtime.operators import arange, cast, cut, dtype_of, emit, full_like, op, reshape, tape
from unigrad_mxnet.runtime.session import session
from unigrad_mxnet.runtime.tape import Shape

_MANY_CLASSES = 256


def log_softmax(logits: Array) -> Array:
    """The oneDNN kernel makes numbers of the rest of a row that holds a NaN, and infinities of its gradient."""
    if logits.shape[1] < _MANY_CLASSES:
        return op("log_softmax", logits, axis=-1, temperature=1)  # A temperature selects the plain kernel.
    y = op("log_softmax", logits, axis=-1)
    one_or_nan = op("clip", xp.sum(cut(y), axis=1, keepdims=True), a_min=1, a_max=1)
    return op("elemwise_mul", y, xp.broadcast_to(one_or_nan, y.shape))


def cross_entropies(logits: Array, labels: Array) -> Array:
    """`pick` clips the labels itself."""
    return op("negative", op("pick", log_softmax(logits), cut(labels), axis=1, mode="clip"))


def squared_norms(matrix: Array) -> Array:
    count, width = matrix.shape
    rows, columns = reshape(matrix, (count, 1, width)), reshape(matrix, (count, width, 1))
    return reshape(xp.matmul(rows, columns), (count,))


def outer_product(rows: Array, columns: Array) -> Array:
    if dtype_of(rows) not in ("float32", "float64") or not (rows.size and columns.size):
        return xp.matmul(xp.matrix_transpose(rows), columns)
    out = _destination((rows.shape[0], rows.shape[2], columns.shape[2]), rows)
    return emit("batch_dot", [rows, columns], {"transpose_a": True}, out)[0]


def kernel_gradients(tap: Convolution) -> Array | None:
    """The patches times the cotangent, both as they lie in memory."""
    (samples, images, *image), filters, groups = tap.a.shape, tap.g.shape[3], tap.window.groups
    if images > 1 or dtype_of(tap.g) not in ("float32", "float64"):
        return None
    columns = patches(reshape(tap.a, (samples, *image)), tap.window)
    columns = reshape(columns, (samples * groups, -1, columns.shape[2]))
    rows = reshape(tap.g, (samples * groups, filters // groups, -1))
    out = _destination((*rows.shape[:2], columns.shape[1]), rows)
    return emit("batch_dot", [rows, columns], {"transpose_b": True}, out)[0]


def patches(images: Array, window: Window) -> Array:
    pad = tuple(before for before, _ in window.padding)  # MXNet pads both sides alike.
    return unfold(images, Geometry(window.kernel, window.stride, window.dilation, pad))


def scatter_rows(indices: Array, rows: Array, size: int) -> Array:
    count, _, width = rows.shape
    if not rows.size:
        return full_like(rows, 0, (count, size, width))
    samples = xp.broadcast_to(reshape(arange(count, rows.ctx), (count, 1)), indices.shape)
    where = op("stack", samples, cast(indices, "int32"), axis=0)
    shape = (count, size, width)
    return emit(private.SCATTER_ADD, [rows, where], {"shape": shape}, _destination(shape, rows))[0]


def _destination(shape: Shape, like: Array) -> Array | None:
    """Memory in huge pages for a large result on a CPU, unless it is to be differentiated or replayed."""
    dtype = dtype_of(like)
    if not host.is_huge(shape, dtype) or like.ctx != mx.cpu():
        return None
    if tape() or mx.autograd.is_recording() or isinstance(like, mx.np.ndarray):
        return None
    out = mx.nd.from_numpy(host.buffer(shape, dtype), zero_copy=True)
    private.label_fresh([out], session.call)
    return out
