import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig, BertForSequenceClassification

from nudgeflow.config.model import ModelSettings
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.errors import FatalError, InputError
from nudgeflow.models.tiny import tiny_tokenizer
from nudgeflow.problem import Problem
from nudgeflow.rewards.graders import open_grader
from nudgeflow.training import Job
from nudgeflow.training.reward_model import fit_reward_model

TINY = RewardSettings(reward_model={"name": "builtin:tiny", "train": {"batch_size": 4, "learning_rate": 1e-3}})
PAIRS = [Problem(str(n), f"Help {n}?", "dialogue", solution=f"Yes, {n}.", rejected=f"No! {n}.") for n in range(80)]


def train(output, pairs=PAIRS[:64], report=lambda *_: None):
    return fit_reward_model(
        Job(model=ModelSettings(name="builtin:tiny"), output=output, report=report), TINY, pairs, PAIRS[64:]
    )


def rewards(settings, responses, folder=None):
    with open_grader(settings, folder) as grader:
        return [grade.reward for grade in grader.grade([PAIRS[70]] * len(responses), responses)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, losses = tmp_path_factory.mktemp("reward-model"), []
    return folder, train(folder, report=lambda step, steps, metrics: losses.append(metrics["loss"])), losses


def bert(folder, labels, bias=0.0):
    """An encoder with no chat template and a short context."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(vocab_size=258, max_position_embeddings=32, num_labels=labels, initializer_range=0.5, **sizes)
    torch.manual_seed(0)
    model, tokenizer = BertForSequenceClassification(config), tiny_tokenizer()
    model.classifier.bias.data[-1] = bias
    tokenizer.chat_template = None
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return RewardSettings(reward_model={"name": str(folder)}, max_error_rate=0)


def test_training_learns_the_preference(trained):
    folder, result, losses = trained
    assert result["steps"] == len(losses) == 16
    assert losses[-1] < losses[0] / 2
    assert result["accuracy"] > 0.9
    good, bad = rewards(TINY, ["Yes, 70.", "No! 70."], folder)
    assert 0 <= bad < 0.5 < good <= 1


def test_training_is_reproducible(trained, tmp_path):
    train(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == (trained[0] / "model.safetensors").read_bytes()


def test_the_reward_is_what_transformers_gives_under_the_chat_template(trained):
    folder = trained[0]
    conversation = [*PAIRS[70].messages, {"role": "assistant", "content": "Maybe"}]
    inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(conversation, return_tensors="pt")
    expected = AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits.sigmoid().item()
    padded = rewards(RewardSettings(reward_model={"name": str(folder)}), ["Maybe", "A far longer reply " * 5, ""])
    assert padded[0] == pytest.approx(expected, abs=1e-5)


def test_a_long_conversation_keeps_its_end(tmp_path):
    first, second, third = rewards(bert(tmp_path, 1), ["a" + "x" * 99, "b" + "x" * 99, "x" * 99 + "b"])
    assert first == second != third


def test_of_two_labels_the_second_is_good(tmp_path):
    assert rewards(bert(tmp_path, 2, bias=1e4), ["Fine"]) == [1.0]


def test_a_score_that_is_not_finite_is_an_error(tmp_path):
    with pytest.raises(FatalError, match="nan"):
        rewards(bert(tmp_path, 1, bias=float("nan")), ["Fine"])


def test_what_is_no_reward_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="3 labels"):
        rewards(bert(tmp_path, 3), ["Fine"])
    with pytest.raises(InputError, match="is no reward model"):
        rewards(TINY, ["Fine"])
    with pytest.raises(InputError, match=r"reward_model\.name"), open_grader(RewardSettings()) as grader:
        grader.grade([Problem("1", "Help?", "dialogue")], ["Fine"])


def test_training_needs_pairs(tmp_path):
    with pytest.raises(InputError, match="no preference pairs"):
        train(tmp_path, [Problem("", "1 + 1?", answer="2", solution="#### 2")])
