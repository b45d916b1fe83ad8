"""Tiny random models of the families that people use. The docs' table of models is made from this list."""

from typing import NamedTuple

import torch
from plain_models import GROUPED, SMALL
from seeds import seed
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from nudgeflow.models.tiny import tiny_tokenizer

TEXT = SMALL | GROUPED
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 16, "patch_size": 8}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
QWEN3_5 = TEXT | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_num_key_heads": 2}
QWEN3_5 |= {"linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
GEMMA4 = TEXT | MIXED | {"global_head_dim": 32, "vocab_size_per_layer_input": 258, "hidden_size_per_layer_input": 8}
LLAMA4 = TEXT | {"attention_chunk_size": 12, "intermediate_size_mlp": 96, "num_local_experts": 2}
LLAMA4_TOWER = TOWER | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 16, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}


class Family(NamedTuple):
    model_type: str
    config: dict
    takes_trees: bool

    @property
    def has_tower(self):
        return "vision_config" in self.config

    @property
    def auto(self):
        return AutoModelForImageTextToText if self.has_tower else AutoModelForCausalLM

    def save(self, folder, dtype=torch.float32):
        torch.manual_seed(seed())
        model = self.auto.from_config(AutoConfig.for_model(self.model_type, **self.config), dtype=dtype)
        model.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        if self.has_tower:
            (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
        return folder


def with_tower(text, tower, **more):
    return {"text_config": text, "vision_config": tower, **more}


FAMILIES = {
    "Llama 3": Family("llama", TEXT, True),
    "Llama 4": Family("llama4", with_tower(LLAMA4, LLAMA4_TOWER), False),
    "Llama 4, text only": Family("llama4_text", LLAMA4, False),
    "Qwen3": Family("qwen3", TEXT | {"tie_word_embeddings": True}, True),
    "Qwen3 MoE": Family("qwen3_moe", TEXT | EXPERTS | {"num_experts": 4}, True),
    "Qwen3.5": Family("qwen3_5", with_tower(QWEN3_5, QWEN_TOWER), False),
    "Gemma 3": Family("gemma3", with_tower(TEXT | MIXED, TOWER, mm_tokens_per_image=4), True),
    "Gemma 4": Family("gemma4", with_tower(GEMMA4, TOWER | {"head_dim": 8, "num_key_value_heads": 2}), True),
    "Mistral 3": Family("mistral3", with_tower(TEXT | {"model_type": "mistral"}, TOWER | {"head_dim": 8}), True),
    "PhiMoE": Family("phimoe", TEXT | {"num_local_experts": 3}, True),
    "gpt-oss": Family("gpt_oss", TEXT | MIXED | {"num_local_experts": 3, "num_experts_per_tok": 2}, False),
    "DeepSeek-V3": Family("deepseek_v3", SMALL | EXPERTS | LATENT | {"intermediate_size": 96}, True),
}
