"""The models and prompts that the speed benchmarks share."""

import json
import statistics
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.training import SftSettings
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.training import Job, export_model, train_sft

ROOT = Path(__file__).resolve().parents[1]
DATA, CACHE = ROOT.parent / "shared" / "data", ROOT / "build" / "benchmarks"
# No system prompt: we would compute it once and the others 64 times, which would flatter us.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
SMOLLM = ModelSettings(chat_template=TEMPLATE)
QWEN3_SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
if not torch.cuda.is_available():  # a CPU only rehearses the GPU's benchmarks
    QWEN3_SHAPE |= {"vocab_size": 20_000, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    QWEN3_SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}


def problems_of(data: Path, name: str) -> list[Problem]:
    path = data / name / "train.jsonl"
    if not path.exists():
        raise SystemExit(f"{path} is missing. Pass --data a folder with mawps/ and gsm8k/ in the GSM8K layout.")
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [
        Problem(str(index), row["question"], answer=row["answer"].rpartition("#### ")[2], solution=row["answer"])
        for index, row in enumerate(rows)
    ]


def smollm() -> Path:
    if not (CACHE / "base" / "tokenizer.json").exists():
        export_model(SMOLLM, None, CACHE / "base", "float32")
    return CACHE / "base"


def smollm_after_sft(data: Path) -> Path:
    """Trained once, on 320 MAWPS rows."""
    if not (CACHE / "sft" / "model" / "tokenizer.json").exists():
        train_sft(Job(model=SMOLLM, output=CACHE / "sft"), SftSettings(max_rows=320), problems_of(data, "mawps"))
    return CACHE / "sft" / "model"


def random_qwen3(data: Path) -> Path:
    """Qwen3-1.7B's shape with random weights, and a token a word, which keeps prompts near their real length."""
    folder = CACHE / f"qwen3-{QWEN3_SHAPE['hidden_size']}"
    if not (folder / "tokenizer.json").exists():
        splitter = pre_tokenizers.Whitespace()
        texts = [problem.text for name in ("mawps", "gsm8k") for problem in problems_of(data, name)]
        special = ["<|im_start|>", "<|im_end|>", "<unk>"]
        words = special + sorted({word for text in texts for word, _ in splitter.pre_tokenize_str(text)})
        words += [f"unused{index}" for index in range(len(words), QWEN3_SHAPE["vocab_size"])]
        backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
        backend.pre_tokenizer = splitter
        backend.add_special_tokens(special)
        torch.manual_seed(0)
        with pick_hardware(ComputeSettings()).device:
            config = AutoConfig.for_model("qwen3", **QWEN3_SHAPE)
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        torch.cuda.empty_cache()
        tokens = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>", "unk_token": "<unk>"}
        PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **tokens).save_pretrained(folder)
    return folder


def reward_of(answer: str, response: str, every_group: bool) -> float:
    """The last line's answer; or, so that every group is trained, a number that differs between responses."""
    return zlib.crc32(response.encode()) / 2**32 if every_group else float(response.endswith(f"#### {answer}"))


class QuickGrader:
    """Takes no time, so that both sides of a comparison measure the model's work alone."""

    def __init__(self, every_group: bool = False) -> None:
        self.every_group = every_group

    def grade(self, problems: Sequence[Problem], responses: Sequence[str]) -> list[Grade]:
        pairs = zip(problems, responses, strict=True)
        rewards = [reward_of(problem.answer or "", response, self.every_group) for problem, response in pairs]
        return [Grade("correct" if reward == 1 else "wrong", reward) for reward in rewards]


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def matrix_rate() -> float:
    """Operations a second of a large matrix product, at its best."""
    hardware = pick_hardware(ComputeSettings())
    size = 8192 if hardware.device.type == "cuda" else 2048
    matrix, times = torch.randn(size, size, device=hardware.device, dtype=hardware.dtype), []
    for _ in range(8):
        started = now()
        torch.mm(matrix, matrix)
        times.append(now() - started)
    return 2 * size**3 / min(times)


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": round(statistics.median(values), 3), "min": round(min(values), 3), "max": round(max(values), 3)}
