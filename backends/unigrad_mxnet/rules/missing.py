"""Operators that have a derivative, for which MXNet's backward pass gives zeros or another function's."""

import json
from collections.abc import Container, Iterable

from unigrad.errors import UnsupportedError
from unigrad_mxnet.private import Array, mx

_ALL = range(8)
_RANDOM_IMAGES = ("brightness", "contrast", "saturation", "hue", "color_jitter", "flip_left_right", "flip_top_bottom")
# Operator -> the positions of those operands.
MISSING: dict[str, Container[int]] = {
    **dict.fromkeys(["_contrib_box_iou", "_contrib_box_decode", "_contrib_MultiBoxDetection"], _ALL),
    **dict.fromkeys(["_contrib_Proposal", "_contrib_MultiProposal", "_contrib_MultiBoxTarget"], (0, 1)),
    **dict.fromkeys(["_contrib_ROIAlign", "_contrib_DeformablePSROIPooling", "_npi_bincount", "_npi_polyval"], (1,)),
    "_contrib_box_encode": (2, 3, 4, 5),
    **dict.fromkeys(["_image_resize", *(f"_image_random_{name}" for name in _RANDOM_IMAGES)], _ALL),
    **dict.fromkeys(["_npi_eig", "_npi_eigh", "_npi_eigvals", "_npi_eigvalsh"], _ALL),
    **dict.fromkeys(["_npi_pinv", "_npi_pinv_scalar_rcond"], (0,)),
    **dict.fromkeys(["_npi_percentile", "_npi_unique", "_npi_rot90", "_npi_rarctan2_scalar"], _ALL),
}


def no_derivative(name: str, kind: str = "derivative") -> UnsupportedError:
    return UnsupportedError(
        f"MXNet has no {kind} for the operator {name}. Write that step with other operators, or detach its inputs."
    )


def require_derivatives(outputs: Iterable[Array], variables: Container[str]) -> None:
    """Raise if such an operand lies on a path from these variables, by name, to these outputs."""
    for output in outputs:
        try:
            nodes = json.loads(mx.autograd.get_symbol(output).tojson())["nodes"]
        except mx.MXNetError:  # It has no history.
            continue
        live: list[bool] = []
        for node in nodes:
            operands = [position for position, (source, *_) in enumerate(node["inputs"]) if live[source]]
            if any(position in MISSING.get(node["op"], ()) for position in operands):
                raise no_derivative(node["op"])
            live.append(bool(operands) or (node["op"] == "null" and node["name"] in variables))
