"""Tiny language models from transformers, and batches for them."""

import copy

import pytest
import torch
from conftest import DEVICE
from torch.nn.utils.rnn import pad_sequence

import gemsgen

transformers = pytest.importorskip("transformers")
VOCABULARY = 40
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 1, "head_dim": 8, "vocab_size": VOCABULARY, "initializer_range": 0.3}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def tiny(kind="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(DEVICE).train()


def pair(model, **options):
    """A fused copy of the model, and the model."""
    return gemsgen.fuse(copy.deepcopy(model), **options), model


def texts(lengths):
    """The tokens and the labels of each text, whose first two tokens are a prompt."""
    tokens = [torch.randint(3, VOCABULARY, (length,), device=DEVICE) for length in lengths]
    return tokens, [each.masked_fill(torch.arange(len(each), device=DEVICE) < 2, -100) for each in tokens]


def padded(lengths=(7, 3, 5), side="right"):
    tokens, labels = texts(lengths)
    tokens, labels = pad_sequence(tokens, True, 0, side), pad_sequence(labels, True, -100, side)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def packed(lengths=(7, 3, 5)):
    positions = [torch.arange(length, device=DEVICE) for length in lengths]
    parts = zip(("input_ids", "labels", "position_ids"), (*texts(lengths), positions), strict=True)
    return {name: torch.cat(each)[None] for name, each in parts}


def step(model, batch, loss_of=lambda output: output.loss):
    """The loss and the gradients."""
    model.zero_grad()
    (loss := loss_of(model(**batch))).backward()
    return loss.detach(), {name: each.grad for name, each in model.named_parameters()}


def assert_trains_alike(ours, eager, batch, **more):
    torch.testing.assert_close(step(ours, batch, **more), step(eager, batch, **more), rtol=2e-4, atol=2e-5)


def notes():
    return "\n".join(gemsgen.report().notes)
