"""Grades dialogue with a reward model: a sequence classifier that gives a conversation one score."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from nudgeflow.config.rewards import RewardModelSettings
from nudgeflow.errors import InputError
from nudgeflow.models.network import length_threshold
from nudgeflow.models.source import BUILTIN
from nudgeflow.models.templates import break_up, control_tokens
from nudgeflow.models.tiny import tiny_model, tiny_tokenizer
from nudgeflow.problem import Message, Problem
from nudgeflow.rewards.base import Grade

BATCH_TOKENS = 8192

Tokens = tuple[int, ...]


class Classifier:
    """A reward model with its tokenizer, for scoring replies and for training on preference pairs."""

    def __init__(self, settings: RewardModelSettings, folder: Path | None = None, *, training: bool = False) -> None:
        """`folder` replaces the named model. Only in training may the model lack a scoring head."""
        self.name = str(folder or settings.name)
        self.device = _device(settings.device)
        dtype = torch.bfloat16 if self.device.type == "cuda" and not training else torch.float32
        self.model, self.tokenizer, untrained = _load(self.name, None if folder else settings.revision, dtype, training)
        if untrained and not training:
            raise InputError(
                f"{self.name} is no reward model: it has no weights for {min(untrained)}. "
                "Name a sequence classifier, or train one by setting rewards.reward_model.train={}."
            )
        if (labels := self.model.config.num_labels) > 2:
            raise InputError(f"{self.name} has {labels} labels. Name a reward model with one score, or two labels.")
        self.model.to(self.device).eval()
        config = self.model.config.get_text_config()
        if config.pad_token_id is None:  # a decoder finds its last token by the padding
            config.pad_token_id = self.tokenizer.pad_token_id or self.tokenizer.eos_token_id or 0
        self._padding = config.pad_token_id
        context = getattr(config, "max_position_embeddings", None) or settings.max_tokens
        self._max_tokens = min(settings.max_tokens, self.tokenizer.model_max_length, context)
        self.tokenizer.truncation_side = "left"
        self._control, self._length_threshold = control_tokens(self.tokenizer), length_threshold(config)

    def encode(self, problem: Problem, reply: str) -> Tokens:
        reply = reply.encode(errors="replace").decode()
        turns: list[Message] = [*problem.messages, {"role": "assistant", "content": reply}]
        # No message may spell out the end of its turn and go on as someone else.
        messages = [{**turn, "content": break_up(turn["content"], self._control)} for turn in turns]
        templated = bool(self.tokenizer.chat_template)
        try:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False) if templated else _transcript(messages)
        except jinja2.TemplateError as error:
            raise InputError(
                f"The chat template of {self.name} refuses the prompt {problem.text[:60]!r}: {error}. Correct the row."
            ) from error
        options = {"add_special_tokens": not templated, "truncation": True, "max_length": self._max_tokens}
        return tuple(self.tokenizer.encode(text, **options))

    def forward(self, batch: Sequence[Tokens]) -> torch.Tensor:
        """The log-odds that each conversation is good."""
        lengths = torch.tensor([len(tokens) for tokens in batch], device=self.device)
        width = int(lengths.max())
        ids = torch.tensor([[*tokens] + [self._padding] * (width - len(tokens)) for tokens in batch])
        mask = torch.arange(width, device=self.device) < lengths[:, None]
        logits = self.model(input_ids=ids.to(self.device), attention_mask=mask.long()).logits.float()
        return logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]

    @torch.inference_mode()
    def score(self, conversations: Sequence[Tokens]) -> list[float]:
        """Each distinct conversation is scored once, so that equal replies tie exactly."""
        waiting = sorted(set(conversations), key=lambda tokens: (-len(tokens), tokens))
        scores: dict[Tokens, float] = {}
        while waiting:
            alone = len(waiting[0]) > self._length_threshold
            batch = waiting[: 1 if alone else max(1, BATCH_TOKENS // len(waiting[0]))]
            scores.update(zip(batch, self.forward(batch).tolist(), strict=True))
            del waiting[: len(batch)]
        return [scores[tokens] for tokens in conversations]


def _transcript(messages: Sequence[Any]) -> str:
    speakers = {"user": "Human"}  # as in HH-RLHF, which most reward models without a template have read
    return "\n\n".join(f"{speakers.get(turn['role'], turn['role'].title())}: {turn['content']}" for turn in messages)


def _device(name: str) -> torch.device:
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"rewards.reward_model.device: torch cannot use {name!r}. Set it to auto or cpu.") from error
    return device


def _load(name: str, revision: str | None, dtype: torch.dtype, training: bool) -> tuple[Any, Any, set[str]]:
    """The model, its tokenizer, and the weights that its files lacked."""
    if name in BUILTIN:
        with tempfile.TemporaryDirectory() as folder:
            tiny_model(name).save_pretrained(folder)
            tiny_tokenizer(name).save_pretrained(folder)
            return _load(folder, None, dtype, training)
    head: dict[str, Any] = {"num_labels": 1, "ignore_mismatched_sizes": True} if training else {}
    source: dict[str, Any] = {"revision": revision, "trust_remote_code": False}  # left unset, it asks on the terminal
    try:
        model, loading = AutoModelForSequenceClassification.from_pretrained(
            name, **source, dtype=dtype, output_loading_info=True, **head
        )
        return model, AutoTokenizer.from_pretrained(name, **source), set(loading["missing_keys"])
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot load {name} as a sequence classifier: {str(error).splitlines()[0]} "
            "Check rewards.reward_model.name, its files and the network."
        ) from error


class RewardModelGrader:
    """The reward is the sigmoid of the model's score. A reply counts as `correct` from 0.5 up."""

    def __init__(self, settings: RewardModelSettings, folder: Path | None = None) -> None:
        with torch.random.fork_rng(devices=[]):  # loading must not shift the caller's random numbers
            self._classifier = Classifier(settings, folder)

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        conversations = [self._classifier.encode(*pair) for pair in zip(problems, responses, strict=True)]
        return [_grade(score) for score in self._classifier.score(conversations)]


def _grade(score: float) -> Grade:
    if not math.isfinite(score):
        return Grade.of("error", f"the reward model gave {score}")
    return Grade("correct" if score >= 0 else "wrong", (1 + math.tanh(score / 2)) / 2)
