"""Llamas with random weights, which need no download: `builtin:tiny` has 150,000, and `builtin:small` 2.2 million."""

from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from nudgeflow.models.source import SMALL, TINY, VISION

END, ASSISTANT = "<|end|>", "<|assistant|>"
_BYTES = [END, ASSISTANT, *sorted(pre_tokenizers.ByteLevel.alphabet())]
_SPACE, _NEWLINE = "\u0120", "\u010a"  # as byte-level tokenizers spell them
_NUMBERS = [str(number) for number in range(50)]
# With these, a line such as `12+7=19` takes three tokens instead of eight.
_ARITHMETIC = [
    *((number[0], number[1]) for number in _NUMBERS[10:]),
    *((sign, number) for sign in "+-=" for number in _NUMBERS),
    *((f"={number}", _NEWLINE) for number in _NUMBERS),
    ("#", "#"),
    ("##", "##"),
    ("####", _SPACE),
]
_MERGES = {TINY: [], SMALL: _ARITHMETIC}
_SHAPES = {
    TINY: {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2},
    SMALL: {"hidden_size": 192, "intermediate_size": 640, "num_hidden_layers": 4, "num_attention_heads": 6},
}
_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}<|assistant|>{{ message.content }}<|end|>"
    "{% else %}{{ message.content }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def tiny_tokenizer(name: str = TINY) -> PreTrainedTokenizerFast:
    if name == VISION:
        from nudgeflow.models.tiny_vision import vision_tokenizer

        return vision_tokenizer()
    symbols = [*_BYTES, *map("".join, _MERGES[name])]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=_MERGES[name]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END, ASSISTANT])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, pad_token=END, chat_template=_TEMPLATE)


def tiny_model(name: str = TINY) -> Any:
    if name == VISION:
        from nudgeflow.models.tiny_vision import vision_model

        return vision_model()
    config = LlamaConfig.from_dict(
        {
            **_SHAPES[name],
            "vocab_size": len(_BYTES) + len(_MERGES[name]),
            "max_position_embeddings": 8192,
            "initializer_range": 0.05,
            "tie_word_embeddings": True,
            "bos_token_id": None,
            "eos_token_id": 0,
        }
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return LlamaForCausalLM(config)
