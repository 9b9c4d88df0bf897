"""Keras 2 layers in the neutral form. They have the attributes of their namesakes in Keras 3."""

import tf_keras

from unigrad_tensorflow.keras.describe import KerasDescriber

describer = KerasDescriber(tf_keras)
