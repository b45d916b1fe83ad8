"""Sizes for small random models, and log-probabilities from plain transformers."""

import torch

SMALL = {
    "vocab_size": 258,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
}
SMALL |= {"eos_token_id": 0, "bos_token_id": 0, "pad_token_id": 0}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 96, "head_dim": 16}


def naive_logprobs(model, sample, temperature):
    tokens = torch.tensor(sample.tokens)
    logits = model(tokens[None], use_cache=False).logits[0, sample.trained[0] - 1 : -1]
    return (logits / temperature).log_softmax(-1).gather(1, tokens[sample.trained[0] :, None])[:, 0]
