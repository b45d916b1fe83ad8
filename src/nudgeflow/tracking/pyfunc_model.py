"""The code that MLflow stores beside a registered model's weights. It must never import nudgeflow."""

import json
import re
from typing import Any

import mlflow
import torch
from mlflow.pyfunc.model import PythonModel
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

BATCH_SIZE = 16
PLACEHOLDER = re.compile(r"\{(\{\w[\w .-]*\})\}|\{(\w[\w .-]*)\}")


class ChatModel(PythonModel):
    """Gives one answer for each prompt. A prompt is a string, a list of `{role, content}` messages, or a row with
    the columns that the model's prompt template names.
    """

    _skip_type_hint_validation = True

    def load_context(self, context: Any) -> None:
        folder = context.artifacts["model"]
        trusted = (context.model_config or {}).get("trust_remote_code") is True  # whoever loads it must opt in
        self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, padding_side="left", trust_remote_code=trusted)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self.control_tokens = [*special, *(getattr(self.tokenizer, "chat_control_tokens", None) or ())]
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        dtype = config.dtype or torch.float32  # the precision that it was scored in
        sees = config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        auto: Any = AutoModelForImageTextToText if sees else AutoModelForCausalLM
        model = auto.from_pretrained(folder, dtype=dtype, trust_remote_code=trusted)
        self.batch_size = 1 if _rows_affect_each_other(config.get_text_config()) else BATCH_SIZE
        self.model = model.to("cuda" if torch.cuda.is_available() else "cpu")

    def predict(self, context: Any, model_input: Any, params: Any = None) -> Any:
        chats = _chats(model_input, self.tokenizer.init_kwargs.get("prompt_template") or "")
        batches = (chats[start : start + self.batch_size] for start in range(0, len(chats), self.batch_size))
        return [answer for batch in batches for answer in self._answer(batch, **params)]

    def _answer(self, chats: list[Any], max_new_tokens: int, temperature: float) -> list[str]:
        ids = [self._prompt(chat) for chat in chats]
        prompts = self.tokenizer.pad({"input_ids": ids}, return_attention_mask=True, return_tensors="pt")
        prompts = prompts.to(self.model.device)
        sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
        tokens = self.model.generate(
            input_ids=prompts["input_ids"],
            attention_mask=prompts["attention_mask"],
            max_new_tokens=max_new_tokens,
            do_sample=bool(sampling),
            repetition_penalty=1.0,  # as it was evaluated
            pad_token_id=self.tokenizer.pad_token_id,
            **sampling,
        )
        answers = tokens[:, prompts["input_ids"].shape[1] :]
        return list(self.tokenizer.batch_decode(answers, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _prompt(self, chat: list[Any]) -> list[int]:
        """The ids that it was scored on: a control token that a message spells stays text."""
        text = "\n".join(str(value) for message in chat for value in message.values())
        spelled = any(token in text for token in self.control_tokens)
        if spelled and not hasattr(self.tokenizer, "sanitize_control_tokens"):
            raise ValueError("The prompt spells a control token. Remove it, or install transformers 5.25 or later.")
        options = {"add_generation_prompt": True, "sanitize_control_tokens": spelled, "return_dict": False}
        return list(self.tokenizer.apply_chat_template(chat, **options))


def _rows_affect_each_other(config: Any) -> bool:
    """Whether the longest row of a batch can change how the others' positions are encoded."""
    rope = str(getattr(config, "rope_parameters", None))
    by_length = any(name in rope for name in ("longrope", "long_mscale", "dynamic"))
    return by_length or getattr(config, "attn_temperature_tuning", False)


def _chats(prompts: Any, template: str = "") -> list[Any]:
    columns = {found[2] for found in PLACEHOLDER.finditer(template) if found[2]}
    if hasattr(prompts, "iloc") and prompts.ndim == 2:  # a data frame, which MLflow also makes of a list of dicts
        if {"role", "content"} <= set(prompts) or (columns and columns <= set(prompts)):
            rows = prompts.astype(object).where(prompts.notna(), None).to_dict("records")
            prompts = [{key: cell for key, cell in row.items() if cell is not None or key in columns} for row in rows]
        elif len(columns) > 1 and len(prompts.columns) > 1:
            raise ValueError(f"The prompt template needs the columns {sorted(columns)}. Give them all.")
        else:
            prompts = prompts[next((name for name in ("prompt", "messages") if name in prompts), prompts.columns[0])]
    elif isinstance(prompts, dict) and "messages" in prompts:
        prompts = [prompts["messages"]]
    elif isinstance(prompts, dict):
        prompts = [prompts] if columns - {"prompt"} else prompts["prompt"]
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str) or (prompts and isinstance(prompts[0], dict) and "role" in prompts[0]):
        prompts = [prompts]
    prompts = [_filled(template, prompt) if isinstance(prompt, dict) else prompt for prompt in prompts]
    return [[{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt) for prompt in prompts]


def _filled(template: str, row: dict[str, Any]) -> Any:
    """As in training. Without a template, a row is its `prompt` or its `messages`."""
    if not template or "messages" in row or not isinstance(row.get("prompt", ""), str):
        return row["messages" if "messages" in row else "prompt"]

    def text(cell: Any) -> str:
        if cell is None or isinstance(cell, str):
            return (cell or "").replace("\r\n", "\n").strip()
        return json.dumps(cell.tolist() if hasattr(cell, "tolist") else cell, ensure_ascii=False, default=str)

    return PLACEHOLDER.sub(lambda found: found[1] or text(row[found[2]]), template)


mlflow.models.set_model(ChatModel())
