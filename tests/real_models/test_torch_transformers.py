"""Small configurations of Hugging Face architectures, with random weights."""

import copy

import numpy as np
import pytest
import torch
import transformers as hf

import unigrad as ug

from .oracle import CLASSES, Native, by_parameter, check_every_call, normal


class Torch(Native):
    step = 1e-5  # T5 and Llama normalise in float32 whatever their dtype
    array = staticmethod(torch.from_numpy)

    def __init__(self, forward, module):
        self.forward, self.module = forward, module.eval()
        self.model = ug.Functional(forward, module)

    def pullback(self, inputs, cotangent):
        x, *rest = map(self.array, inputs)
        logits = self.forward(self.module, x.requires_grad_(), *rest)
        weights = self.array(cotangent(logits.detach().numpy()))
        grads = torch.autograd.grad(logits, [x, *self.module.parameters()], weights, materialize_grads=True)
        return [grad.numpy() for grad in grads]

    def in_order(self, grads):
        return by_parameter(grads, list(self.module.parameters()))

    @torch.no_grad()
    def logits64(self, inputs, shifts):
        twin = copy.deepcopy(self.module).double()
        for parameter, shift in zip(twin.parameters(), shifts, strict=True):
            parameter += self.array(shift)
        return self.forward(twin, *map(self.array, inputs)).numpy()


def text(model, offset, tokens, mask):
    """The offset to the embeddings gives a text model an input with a gradient."""
    extra = {"decoder_input_ids": tokens[:, :3]} if model.config.is_encoder_decoder else {}
    logits = model(inputs_embeds=model.get_input_embeddings()(tokens) + offset, attention_mask=mask, **extra).logits
    return logits if logits.ndim == 2 else logits[:, 2, :CLASSES]


def vision(model, images):
    return model(pixel_values=images).logits


SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
WORDS = {"vocab_size": 30, "bos_token_id": 1, "eos_token_id": 2}
TEXT_MODELS = {
    "bert": lambda: hf.BertForSequenceClassification(
        hf.BertConfig(**SMALL, **WORDS, num_labels=CLASSES, initializer_range=0.2)
    ),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**WORDS, n_embd=16, n_layer=2, n_head=2, n_positions=8)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, **WORDS, num_key_value_heads=1)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=30,
            d_model=16,
            d_kv=8,
            d_ff=24,
            num_layers=2,
            num_heads=2,
            feed_forward_proj="gated-gelu",
        )
    ),
}
VISION_MODELS = {
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**SMALL, image_size=16, patch_size=8, num_labels=CLASSES, initializer_range=0.2)
    ),
    "convnext": lambda: hf.ConvNextForImageClassification(
        hf.ConvNextConfig(
            num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], layer_scale_init_value=0.5, num_labels=CLASSES
        )
    ),
}


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_model(name):
    torch.manual_seed(0)
    # As many samples as positions, so that a mix-up of those axes keeps the shapes. Token 0 is padding.
    tokens = np.array([[5, 6, 5, 7], [8, 9, 4, 0], [3, 3, 0, 0], [9, 8, 7, 6]])
    check_every_call(Torch(text, TEXT_MODELS[name]()), 0.02 * normal(4, 4, 16), tokens, np.sign(tokens))


@pytest.mark.parametrize("name", VISION_MODELS)
def test_vision_model(name):
    torch.manual_seed(0)
    check_every_call(Torch(vision, VISION_MODELS[name]()), normal(3, 3, 16, 16))
