"""Pretrained models from the Hugging Face hub, on a real photograph and real sentences."""

import copy

import numpy as np
import torch
import transformers as hf
from PIL import Image
from sklearn.datasets import load_sample_image
from torch.nn.functional import cross_entropy

import unigrad as ug

from .oracle import assert_close, norm


def native(loss, wrt):
    return [grad.numpy() for grad in torch.autograd.grad(loss, list(wrt))]


def photograph(name):
    square = Image.fromarray(load_sample_image(name)).crop((106, 0, 533, 427)).resize((224, 224))
    pixels = (np.asarray(square) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)


def test_resnet_50():
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images = torch.stack([photograph("flower.jpg"), photograph("china.jpg")])
    labels = torch.tensor([985, 497])  # daisy, church

    def loss(output, labels):
        return cross_entropy(output.logits, labels)

    # In float32 a few ReLUs flip with the rounding, which puts native autograd 0.4% from its float64 value.
    # So the reference is float64: float32 calls must come within 1% of it, and a float64 call must equal it.
    exact, leaves = copy.deepcopy(model).double(), images.double().requires_grad_()
    rows = [native(loss(exact(leaves[i : i + 1]), labels[i : i + 1]), [leaves, *exact.parameters()]) for i in range(2)]
    input_rows, *rows = (np.stack(column) for column in zip(*rows, strict=True))

    value, saliency = ug.input_grad(model, images, labels, loss=loss, with_value=True)
    assert_close([saliency], [input_rows.mean(0)], 1e-2)
    assert labels[0] in value.output.logits[0].topk(5).indices  # the weights are the trained ones
    assert_close(ug.param_grad(model, images, labels, loss=loss).values(), [row.mean(0) for row in rows], 1e-2)

    per_sample = ug.per_sample_grad(exact, images.double(), labels, loss=loss)
    assert list(per_sample) == [name for name, _ in model.named_parameters()]
    assert per_sample.method != "loop"
    assert_close(per_sample.values(), rows, 1e-9)

    blocks = ug.jacobian(lambda images: model(images).logits[:, labels], images[:1], batched=True)
    assert_close(blocks[0], [native(exact(leaves[:1]).logits[0, label], [leaves])[0][0] for label in labels], 1e-2)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_distilgpt2():
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    sentences = [
        "The river rose in the night and closed the old bridge.",
        "Bread needs flour, water and time.",
    ]
    batch = tokenizer(sentences, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)

    def loss(output, labels):
        return cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    wanted = native(loss(model(**batch), labels), model.parameters())
    assert_close(ug.param_grad(model, batch, labels, loss=loss).values(), wanted)

    per_sample = ug.per_sample_grad(model, batch, labels, loss=loss)
    norms = ug.per_sample_norm(model, batch, labels, loss=loss)
    for i, sentence in enumerate(sentences):
        alone = tokenizer(sentence, return_tensors="pt")  # without padding
        wanted = native(loss(model(**alone), alone.input_ids), model.parameters())
        assert_close([rows[i] for rows in per_sample.values()], wanted)
        np.testing.assert_allclose(norms[i], norm(wanted), rtol=1e-4)

    vectors = model.get_input_embeddings()(batch.input_ids).detach().requires_grad_()
    inputs = {"inputs_embeds": vectors, "attention_mask": batch.attention_mask}
    saliency = ug.input_grad(model, inputs, labels, loss=loss, wrt="inputs_embeds")
    assert_close([saliency], native(loss(model(**inputs), labels), [vectors]))

    def next_word(vectors):
        return model(inputs_embeds=vectors).logits[:, -1, 11:14]

    wanted = torch.autograd.functional.jacobian(next_word, vectors[:1])
    assert_close([ug.jacobian(next_word, vectors[:1])], [wanted.numpy()])
    assert per_sample.method != "loop"
