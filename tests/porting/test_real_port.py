"""A pretrained network at full depth, where rounding does put values on the other side of a ReLU."""

import numpy as np
import pytest

import unigrad as ug


@pytest.mark.slow
def test_resnet_50_from_transformers_into_gluons_model_zoo():
    from sklearn.datasets import load_sample_image
    from transformers import AutoModelForImageClassification

    pretrained = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    original = ug.Functional(lambda net, x: net(x).logits, pretrained)
    x = (load_sample_image("china.jpg")[100:324, 100:324].transpose(2, 0, 1)[None] / 128 - 1).astype(np.float32)
    port = ug.load("mxnet").gluon.model_zoo.vision.resnet50_v1()
    port.initialize()
    ug.copy_weights(original, port)

    # The two are different versions of the network: Gluon's takes its stride one convolution earlier.
    report = ug.compare(original, port, x, np.array([3]), loss="cross_entropy")
    assert report.first_forward == "resnet.encoder.stages.1.layers.0.layer.0.convolution"
    assert report.cause == "its stride is (1, 1) in the original and (2, 2) in the port"

    for stage in port.features[5:8]:
        stage[0].body[0]._kwargs["stride"], stage[0].body[3]._kwargs["stride"] = (1, 1), (2, 2)
    report = ug.compare(original, port, x, np.array([3]), loss="cross_entropy")
    assert report.ok, str(report)
