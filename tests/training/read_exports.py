"""What the transformers on the path makes of model folders: `python read_exports.py RESULT FOLDER...`."""

import sys
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

TEXT = "Résumé of  order 12345: it's late, and I've waited 3 weeks !\n"
CONVERSATION = [
    {"role": "user", "content": TEXT},
    {"role": "assistant", "content": "Sorry."},
    {"role": "user", "content": "Any news?"},
]


def read_tokenizer(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True, return_dict=False)
    return {
        "chat": ids,
        "plain": dict(tokenizer(TEXT)),
        "decoded": tokenizer.decode(ids, skip_special_tokens=True),
        "special": sorted(tokenizer.all_special_ids),
        "named": [getattr(tokenizer, f"{name}_token", None) for name in ("bos", "eos", "pad", "image")],
    }


def read_model(folder, ids):
    has_tower = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    auto = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    model, loading = auto.from_pretrained(folder, dtype="auto", attn_implementation="eager", output_loading_info=True)
    with torch.no_grad():  # the short one is within the length from which longrope scales
        logits = torch.cat([model(torch.tensor([each]), use_cache=False).logits[0] for each in (ids[:8], ids)])
    unmatched = sorted([*loading["missing_keys"], *loading["unexpected_keys"]])
    return {"logits": logits, "unmatched": unmatched, "stops": model.generation_config.eos_token_id}


def read(folder):
    tokens = read_tokenizer(folder)
    return tokens | read_model(folder, tokens["chat"])


if __name__ == "__main__":
    readings = {"version": transformers.__version__}
    for folder in map(Path, sys.argv[2:]):
        try:
            readings[folder.name] = read(folder)
        except Exception as error:  # it fails that folder's test alone
            readings[folder.name] = {"error": repr(error)}
    torch.save(readings, sys.argv[1])
