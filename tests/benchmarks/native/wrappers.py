"""The other libraries that offer one gradient call over several frameworks."""

from ..cell import Way, lazy


def wrapper_ways(objective, x):
    """The gradient of the scalar `objective` at `x`. Keras must be running on the framework of `x`."""

    def eagerpy():
        import eagerpy as ep

        return lambda: ep.value_and_grad(lambda x: ep.astensor(objective(x.raw)), ep.astensor(x))[1].raw

    def keras():
        from keras import ops

        return lambda: ops.grad(objective)(x)

    return [Way("EagerPy", "wrapper", lazy(eagerpy)), Way("keras.ops.grad", "wrapper", lazy(keras))]
