"""The code that MLflow stores beside a registered model's weights. It must never import nudgeflow."""

import hashlib
import json
import math
import re
from functools import cache
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import mlflow
import numpy as np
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
SUREST = 1e-5  # a probability nearer than this to 0 or 1 is mostly rounding
PLACEHOLDER = re.compile(r"\{(\{\w[\w .-]*\})\}|\{(\w[\w .-]*)\}")
THINKING_TAGS = (
    *("<think>", "</think>", "<thinking>", "</thinking>", "<seed:think>", "</seed:think>", "[THINK]", "[/THINK]"),
    *("<|START_THINKING|>", "<|END_THINKING|>", "◁think▷", "◁/think▷", "<|channel>thought", "<channel|>"),
    *("<|channel|>analysis", "<|channel|>final"),
)


class ChatModel(PythonModel):
    """Gives one answer for each prompt. A prompt is a string, a list of `{role, content}` messages, or a row with
    the columns that the model was trained on, which its task record turns into a request.
    """

    _skip_type_hint_validation = True

    def load_context(self, context: Any) -> None:
        folder = context.artifacts["model"]
        _check_weights(Path(folder), (context.model_config or {}).get("weights_sha256"))
        self.task = json.loads(Path(folder, "task.json").read_bytes())
        trusted = (context.model_config or {}).get("trust_remote_code") is True  # whoever loads it must opt in
        self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, padding_side="left", trust_remote_code=trusted)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self.control_tokens = [*special, *(getattr(self.tokenizer, "chat_control_tokens", None) or ())]
        self.hidden = _hidden_tokens(self.tokenizer)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        dtype = config.dtype or torch.float32  # the precision that it was scored in
        sees = config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        auto: Any = AutoModelForImageTextToText if sees else AutoModelForCausalLM
        model = auto.from_pretrained(folder, dtype=dtype, trust_remote_code=trusted)
        self.batch_size = 1 if _rows_affect_each_other(config.get_text_config()) else BATCH_SIZE
        self.model = model.to("cuda" if torch.cuda.is_available() else "cpu")
        self.form = self.task.get("form")
        if self.form:
            import llguidance.hf

            tokenizer: Any = self.tokenizer
            width = max(config.get_text_config().vocab_size, len(tokenizer))
            words = llguidance.hf.from_tokenizer(tokenizer, width, model.generation_config.eos_token_id)
            self.blank_matcher = cache(lambda grammar: llguidance.LLMatcher(words, grammar, log_level=0))

    def predict(self, context: Any, model_input: Any, params: Any = None) -> Any:
        chats = [_request(self.task, row) for row in _rows(model_input)]
        batches = (chats[start : start + self.batch_size] for start in range(0, len(chats), self.batch_size))
        answers = []
        for batch in batches:
            for text, confidence in self._answer(batch, params["max_new_tokens"], params["temperature"]):
                abstained = confidence is not None and confidence < params.get("abstain_below", 0)
                answers.append({"answer": text, "confidence": confidence, "abstained": abstained})
        if params.get("confidence"):
            return answers
        return [None if each["abstained"] else each["answer"] for each in answers]

    def _answer(self, chats: list[Any], max_new_tokens: int, temperature: float) -> list[tuple[str, float | None]]:
        """Each answer, and a classifier's confidence in it."""
        grammars = [_grammar(self.form, *chat) for chat in chats]
        mask = FormMask([self.blank_matcher(grammar).deep_copy() if grammar else None for grammar in grammars])
        ids = [self._prompt(*chat) for chat in chats]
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
            logits_processor=[mask] if any(grammars) else [],
            **sampling,
        )
        answers = tokens[:, prompts["input_ids"].shape[1] :]
        mask.take(answers[:, -1].tolist())
        rows = zip(answers.tolist(), grammars, strict=True)
        written = (row[self.form["opening_tokens"] :] if held else row for row, held in rows)
        shown = ([token for token in row if token not in self.hidden] for row in written)
        texts = [self.tokenizer.decode(row, clean_up_tokenization_spaces=False) for row in shown]
        return [
            (text.strip(), self._confidence(logprob)) if grammar else (text, None)
            for text, grammar, logprob in zip(texts, grammars, mask.logprobs, strict=True)
        ]

    def _confidence(self, logprob: float) -> float | None:
        if self.form["json_schema"] is not None:
            return None
        probability, line = min(max(math.exp(logprob), SUREST), 1 - SUREST), self.task["calibration"]
        return 1 / (1 + math.exp(-line["slope"] * math.log(probability / (1 - probability)) - line["intercept"]))

    def _prompt(self, chat: list[Any], tools: list[Any]) -> list[int]:
        """The ids that it was scored on: a control token that a message spells stays text."""
        text = "\n".join(str(value) for message in chat for value in message.values()) + str(tools)
        spelled = any(token in text for token in self.control_tokens)
        if spelled and not hasattr(self.tokenizer, "sanitize_control_tokens"):
            raise ValueError("The prompt spells a control token. Remove it, or install transformers 5.25 or later.")
        options = {"add_generation_prompt": True, "sanitize_control_tokens": spelled, "return_dict": False}
        return list(self.tokenizer.apply_chat_template(chat, tools=tools or None, **options))


class FormMask:
    """A logits processor that holds each row to its matcher, and sums its log-probability among the allowed tokens."""

    def __init__(self, matchers: list[Any]) -> None:
        self.matchers, self.logprobs = matchers, [0.0] * len(matchers)
        self.offered: dict[int, torch.Tensor] = {}  # by row, the log-probabilities of its next token

    def __call__(self, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        self.take(tokens[:, -1].tolist())
        for row, matcher in enumerate(self.matchers):
            if matcher and not matcher.is_stopped():
                bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8), bitorder="little")
                forbidden = torch.from_numpy(bits[: logits.shape[1]] == 0).to(logits.device)
                self.offered[row] = logits[row].masked_fill_(forbidden, -torch.inf).log_softmax(-1)
            if matcher and matcher.is_error():
                raise ValueError(f"An answer cannot be held to its form: {matcher.get_error()[:200]}")
        return logits

    def take(self, tokens: list[int]) -> None:
        for row, logprobs in self.offered.items():
            self.logprobs[row] += logprobs[tokens[row]].item()
            self.matchers[row].consume_token(tokens[row])
        self.offered = {}


def _hidden_tokens(tokenizer: Any) -> set[int]:
    """The special ones, but for those that mark thinking."""
    special = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    marks = {id_ for text, id_ in special.items() if any(tag.startswith(text) for tag in THINKING_TAGS)}
    return {*special.values(), *tokenizer.all_special_ids} - marks


def _grammar(form: dict[str, Any] | None, messages: list[Any], tools: list[Any]) -> str | None:
    """Multiple choice has one for each number of options, from 2 on."""
    if not form or tools:
        return None
    if not form["lettered"]:
        return str(form["grammars"][0])
    shown = set(re.findall(r"\b([A-Z])[.):]", messages[-1]["content"]))
    options = next((count for count, letter in enumerate(ascii_uppercase) if letter not in shown), 26)
    return form["grammars"][options - 2] if options >= 2 else None


def _rows_affect_each_other(config: Any) -> bool:
    """Whether the longest row of a batch can change how the others' positions are encoded."""
    rope = str(getattr(config, "rope_parameters", None))
    by_length = any(name in rope for name in ("longrope", "long_mscale", "dynamic"))
    return by_length or getattr(config, "attn_temperature_tuning", False)


def _check_weights(folder: Path, expected: str | None) -> None:
    digest = hashlib.sha256()
    for shard in sorted(folder.glob("*.safetensors")) if expected else ():
        with shard.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    if expected and digest.hexdigest() != expected:
        raise ValueError("These weights are damaged: their hash is not that of the scored ones. Download them again.")


def _rows(given: Any) -> list[dict[str, Any]]:
    """Any input as rows of named cells. A string or a conversation that comes alone has the name ``."""
    if hasattr(given, "iloc") and given.ndim == 2:  # a data frame, which MLflow also makes of a list of dicts
        is_unnamed = not any(isinstance(name, str) for name in given.columns) and len(given.columns) == 1
        cells = given.astype(object).where(given.notna(), None)
        given = cells.iloc[:, 0] if is_unnamed else cells.to_dict("records")
    elif isinstance(given, dict) and len(given) == 1 and not isinstance(given.get("prompt", ""), str):
        given = given["prompt"]
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str | dict):
        given = [given]
    elif given and isinstance(given[0], dict) and {"role", "content"} <= given[0].keys():
        given = [[{key: cell for key, cell in message.items() if cell is not None} for message in given]]
    return [
        {_column_name(str(name)): cell for name, cell in row.items()} if isinstance(row, dict) else {"": row}
        for row in given
    ]


def _request(task: dict[str, Any], row: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """The messages and the tools that the row would have given in training."""
    tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) and row["tools"] else row.get("tools")
    tools = task["tools"] if tools is None or not len(tools) else list(tools)
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    prompt = next((row[name] for name in ("", "messages", "prompt") if _is_conversation(row.get(name))), None)
    messages = [{"role": "user", "content": _question(task, row)}] if prompt is None else list(prompt)
    named = [_column_name(roles["system"]) for roles in task["roles"].values() if "system" in roles]
    system = next(filter(None, (_text(row.get(name)) for name in (*named, "system"))), None)
    return [{"role": "system", "content": system}] * bool(system and messages[0]["role"] != "system") + messages, tools


def _question(task: dict[str, Any], row: dict[str, Any]) -> str:
    template, parts, context = task["prompt_template"] or "", task["prompt_columns"], task["context_columns"]
    names = {_column_name(found[2]) for found in PLACEHOLDER.finditer(template) if found[2]} - {"prompt"}
    if names:
        row = row | ({"prompt": row[parts[-1]]} if parts and parts[-1] in row else {})
    needed = [*names, *["prompt"] * ("{prompt}" in template)] if names else [*parts, *context]
    if task["adds_text"] and "" not in row:
        raise ValueError("This model's prompts are more than a row's cells. Give finished ones, as a list of strings.")
    if not needed or not row.keys() >= set(needed):
        return _finished_prompt(task, row, needed)
    if names:
        return PLACEHOLDER.sub(lambda found: found[1] or _text(row[_column_name(found[2])]), template)
    question = "\n\n".join(filter(None, (_text(row[name]) for name in parts)))
    for name in context:
        text = _text(row[name])
        if text not in ("", "[]", "{}", "<noinput>") and not (text in question and len(text.split()) >= 3):
            question += "\n\n" + (text if name == "input" else f"{name.capitalize()}: {text}")
    return question


def _finished_prompt(task: dict[str, Any], row: dict[str, Any], needed: list[str]) -> str:
    """Of a row that lacks the model's columns. Nothing is guessed, as an id would be answered like any other text."""
    [name] = list(row) if len(row) == 1 else ["prompt"]
    if name in row and name not in (task["columns"] or ()) and name not in needed and isinstance(row[name], str):
        return row[name] if name == "" else _text(row[name])
    wanted = f"the columns {sorted(needed)}, or " if needed else ""
    raise ValueError(f"This model needs {wanted}finished prompts as a list of strings. It was given {list(row)}.")


def _is_conversation(cell: Any) -> bool:
    return hasattr(cell, "__iter__") and not isinstance(cell, str | dict)


def _column_name(header: str) -> str:
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", header.replace("\ufeff", "").strip().rstrip(":*").strip())
    return re.sub(r"[\s-]+", "_", words).casefold()


def _text(cell: Any) -> str:
    if cell is None or isinstance(cell, str):
        return (cell or "").replace("\r\n", "\n").strip()
    return json.dumps(cell.tolist() if hasattr(cell, "tolist") else cell, ensure_ascii=False, default=str)


mlflow.models.set_model(ChatModel())
