"""The one tolerance: a result is as close to the float64 loop as the float32 loop is, within a factor."""

import numpy as np

FLOAT32 = np.finfo("float32")
FACTOR = 10
FLOOR = 8 * FLOAT32.eps  # Of an array's largest entry. A sum in another order may lose this much on any data.
VAGUE = 0.01  # A tolerance above this part of the result says little, so such comparisons are counted apart.


def assert_accurate(got, exact, rounded):
    """Compares dicts of arrays, and returns whether the tolerance was sharp.

    `rounded` yields the float32 loop's results under several roundings, since one may be exact by luck.
    They are drawn only while the comparison fails.
    """
    shapes, wanted = ({key: np.shape(own) for key, own in arrays.items()} for arrays in (got, exact))
    assert shapes == wanted, f"the shapes are {shapes}, not {wanted}"
    scales = {key: np.abs(own).max() for key, own in exact.items()}
    assert np.isfinite(list(scales.values())).all(), "the float64 loop is not finite"
    errors, noise, rounded = _errors(got, exact), dict.fromkeys(exact, 0.0), iter(rounded)
    while True:
        tolerances = _tolerances(scales, noise)
        wrong = [key for key in exact if not errors[key] <= tolerances[key]]
        if not wrong:
            return max(tolerances.values()) <= VAGUE * max(scales.values())
        native = next(rounded, None)
        assert native is not None, "; ".join(
            f"{key} is off by {errors[key]:.3g} in {scales[key]:.3g}, and the float32 loop by {noise[key]:.3g}"
            for key in wrong[:3]
        )
        noise = {key: np.fmax(noise[key], error) for key, error in _errors(native, exact).items()}


def _errors(arrays, exact):
    return {key: np.abs(arrays[key] - own).max() for key, own in exact.items()}


def _tolerances(scales, noise):
    own = {key: FACTOR * max(noise[key], FLOOR * scales[key], FLOAT32.tiny) for key in scales}
    # A gradient that cancels, as a bias's does over a pair, has no scale to go by. It gets that of the others.
    widest = max(own.values())
    return {key: widest if scales[key] <= widest else own[key] for key in scales}
