"""Architectures from Gluon's model zoo and GluonCV, with random weights."""

import importlib
import sys

import numpy as np
import pytest

import unigrad as ug

from .oracle import CLASSES, Native, assert_close, by_parameter, check_every_call, normal

mx = ug.load("mxnet")
nd, autograd = mx.nd, mx.autograd


def array(values):
    return nd.array(values, dtype=values.dtype)


def parameters(net):
    return list(net.collect_params().values())


def trainable(net):
    return [parameter for parameter in parameters(net) if parameter.grad_req != "null"]


def copy_weights(source, target):
    for original, copy in zip(parameters(source), parameters(target), strict=True):
        copy.set_data(original.data().astype(copy.dtype))


def pool_in_training_mode(block):
    """MXNet's max pooling has the right gradient only if it ran in training mode."""
    if isinstance(block, mx.gluon.nn.MaxPool2D):
        block.register_forward_pre_hook(lambda *_: autograd.set_training(True))
        block.register_forward_hook(lambda *_: autograd.set_training(False))


class Gluon(Native):
    array = staticmethod(array)

    def __init__(self, name, side, hybridized):
        def build(dtype):
            net = mx.gluon.model_zoo.vision.get_model(name, classes=CLASSES)
            net.cast(dtype)
            net.initialize(mx.init.MSRAPrelu("in"))
            with autograd.train_mode():  # finishes the shapes, and moves the statistics off 0 and 1
                net(array(normal(2, 3, side, side, seed=1).astype(dtype)))
            return net

        mx.random.seed(0)
        self.model, self.plain, self.twin = build("float32"), build("float32"), build("float64")
        for offset in self.model.collect_params(".*(bias|beta)").values():
            offset.set_data(nd.random.normal(0, 0.1, offset.shape))  # at zero, a dead channel sits on the next kink
        copy_weights(self.model, self.plain)
        copy_weights(self.model, self.twin)
        self.plain.apply(pool_in_training_mode)
        self.model.hybridize(hybridized)

    def pullback(self, inputs, cotangent):
        x = array(inputs[0])
        x.attach_grad()
        with autograd.record(train_mode=False):
            logits = self.plain(x)
        logits.backward(array(cotangent(logits.asnumpy())), train_mode=False)
        return [x.grad.asnumpy(), *(parameter.grad().asnumpy() for parameter in trainable(self.plain))]

    def in_order(self, grads):
        return by_parameter(grads, trainable(self.model))

    def logits64(self, inputs, shifts):
        for copy, original, shift in zip(trainable(self.twin), trainable(self.model), shifts, strict=True):
            copy.set_data(array(original.data().asnumpy() + shift))
        return self.twin(array(inputs[0])).asnumpy()


@pytest.mark.parametrize("hybridized", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("mobilenetv2_0.25", 32),
        pytest.param("resnet18_v1", 32, marks=pytest.mark.slow),
        pytest.param("resnet18_v2", 32, marks=pytest.mark.slow),
        pytest.param("alexnet", 64, marks=pytest.mark.slow),
        pytest.param("squeezenet1.1", 224, marks=pytest.mark.slow),
    ],
)
def test_zoo_model(name, side, hybridized):
    check_every_call(Gluon(name, side, hybridized), normal(2, 3, side, side))


@pytest.fixture
def gluoncv():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)  # GluonCV refuses to load beside torch 2
        return importlib.import_module("gluoncv")


def yolo_targets(gluoncv, net, x, boxes, classes):
    """The five fixed targets, as GluonCV's training transform makes them."""
    with autograd.train_mode():
        _, anchors, offsets, maps, *_ = net(x)
    generate = gluoncv.model_zoo.yolo.yolo_target.YOLOV3PrefetchTargetGenerator(len(net.classes))
    return generate(x, maps, anchors, offsets, boxes, classes)


def test_yolo_v3_image_gradient_of_its_four_losses(gluoncv):
    def build():
        net = gluoncv.model_zoo.yolo3_mobilenet0_25_custom(classes=["cat", "dog"], pretrained_base=False)
        net.initialize(mx.init.Xavier())
        return net

    def state():
        return [
            (p.grad_req, p.data().asnumpy(), p.grad().asnumpy() if p.grad_req != "null" else None)
            for p in parameters(net)
        ]

    mx.random.seed(0)
    x = array(normal(2, 3, 64, 64))
    boxes = nd.array([[[8, 8, 40, 48]], [[20, 4, 60, 30]]])
    net, plain = build(), build()
    fixed = yolo_targets(gluoncv, plain, x, boxes, nd.array([[[0]], [[1]]]))
    net(x)
    copy_weights(net, plain)
    net.hybridize(static_alloc=True, static_shape=True)
    before, detections = state(), [part.asnumpy() for part in net(x)]

    value, grad = ug.input_grad(net, (x, boxes, *fixed), wrt=0, training=True, with_value=True)

    leaf = x.copy()
    leaf.attach_grad()
    with autograd.record():
        losses = plain(leaf, boxes, *fixed)
    autograd.backward(losses)
    assert len(losses) == 4
    assert_close(value.output, [loss.asnumpy() for loss in losses])
    assert_close([grad], [leaf.grad.asnumpy()])
    np.testing.assert_equal(state(), before)
    np.testing.assert_equal([part.asnumpy() for part in net(x)], detections)
