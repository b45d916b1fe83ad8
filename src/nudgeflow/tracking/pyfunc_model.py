"""The code that MLflow stores beside a registered model's weights. It must never import nudgeflow."""

from typing import Any

import mlflow
import torch
from mlflow.pyfunc.model import PythonModel
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH_SIZE = 16


class ChatModel(PythonModel):
    """Gives one answer for each prompt. A prompt is a string, or a list of `{role, content}` messages."""

    _skip_type_hint_validation = True

    def load_context(self, context: Any) -> None:
        folder = context.artifacts["model"]
        trusted = (context.model_config or {}).get("trust_remote_code") is True  # whoever loads it must opt in
        self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, padding_side="left", trust_remote_code=trusted)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        model: Any = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=trusted)
        self.model = model.to("cuda" if torch.cuda.is_available() else "cpu")

    def predict(self, context: Any, model_input: Any, params: Any = None) -> Any:
        chats = _chats(model_input)
        batches = (chats[start : start + BATCH_SIZE] for start in range(0, len(chats), BATCH_SIZE))
        return [answer for batch in batches for answer in self._answer(batch, **params)]

    def _answer(self, chats: list[Any], max_new_tokens: int, temperature: float) -> list[str]:
        prompts = self.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
        ).to(self.model.device)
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
        return list(self.tokenizer.batch_decode(tokens[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True))


def _chats(prompts: Any) -> list[Any]:
    if hasattr(prompts, "iloc") and prompts.ndim == 2:  # a data frame
        prompts = prompts["prompt"] if "prompt" in prompts else prompts.iloc[:, 0]
    elif isinstance(prompts, dict):
        prompts = [prompts["messages"]] if "messages" in prompts else prompts["prompt"]
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str) or (prompts and isinstance(prompts[0], dict) and "role" in prompts[0]):
        prompts = [prompts]
    prompts = [prompt["prompt"] if isinstance(prompt, dict) else prompt for prompt in prompts]
    return [[{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt) for prompt in prompts]


mlflow.models.set_model(ChatModel())
