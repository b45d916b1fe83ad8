"""`builtin:vision`: a LLaVA with random weights, for images of 24 pixels. It needs no download."""

from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlavaConfig, LlavaForConditionalGeneration, LlavaProcessor, PreTrainedTokenizerFast

END, IMAGE, ACTION = "<|end|>", "<image>", "<|action|>"
SIZE, PATCH = 24, 8
# Each is one token after a space. Any other word is spelt in bytes.
_WORDS = "a the go get fetch you must pick up bring please find red green blue purple yellow grey ball key box door"
_TEMPLATE = (
    "{% for part in messages[0].content %}{{ ' ' + part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|action|>{% endif %}"
)
_PIECES = [
    END,
    IMAGE,
    ACTION,
    *(f"\u0120{word}" for word in _WORDS.split()),
    *sorted(pre_tokenizers.ByteLevel.alphabet()),
]
_PIECES += [f"<bin{number}>" for number in range(256)]  # the last tokens of a vocabulary stand for actions


def vision_tokenizer() -> PreTrainedTokenizerFast:
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in _PIECES]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens([END, IMAGE, ACTION])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, pad_token=END, chat_template=_TEMPLATE)


def vision_processor() -> Any:
    from transformers import SiglipImageProcessor

    images = SiglipImageProcessor(size={"height": SIZE, "width": SIZE})
    return LlavaProcessor(images, vision_tokenizer(), PATCH, "full", _TEMPLATE)


def vision_model() -> LlavaForConditionalGeneration:
    tower = {"model_type": "siglip_vision_model", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "image_size": SIZE, "patch_size": PATCH, "vision_use_head": False}
    text = {"model_type": "llama", "hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "vocab_size": len(_PIECES), "initializer_range": 0.1, "eos_token_id": 0}
    config = LlavaConfig.from_dict(
        {"vision_config": tower, "text_config": text, "image_token_index": 1, "image_seq_length": (SIZE // PATCH) ** 2}
        | {"vision_feature_layer": -1, "vision_feature_select_strategy": "full", "tie_word_embeddings": False}
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model: Any = LlavaForConditionalGeneration(config)
    # Louder inputs: at the usual scale, it takes twice the updates to match a word with an object.
    model.get_input_embeddings().weight.data *= 8
    model.model.vision_tower.get_input_embeddings().weight.data *= 3
    return model
