from dataclasses import replace
from functools import partial

import pytest
import sums
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from nudgeflow.config.model import ModelSettings
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.config.training import SftSettings
from nudgeflow.data.layouts.pairs import parse_preference
from nudgeflow.models.loading import load_model
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import Grade
from nudgeflow.rewards.metric import Metric
from nudgeflow.training import PhaseInputs, export_model, train_rl, train_sft
from nudgeflow.training.dpo import DpoTrainer, train_dpo
from nudgeflow.training.ranks import on_ranks
from nudgeflow.training.reward_model import RewardTrainer

FAST = {"learning_rate": 5e-3, "batch_size": 16, "warmup_steps": 5}
PAIRS = [Problem(str(n), f"Say {n}", "dialogue", solution=f"It is {n}", rejected="No" * (n + 1)) for n in range(4)]


@pytest.fixture(scope="module")
def problems(tmp_path_factory):
    return sums.sum_problems(tmp_path_factory.mktemp("data"), 300)


def test_sft_stops_early_and_hands_on_its_best_weights(tmp_path, problems):
    """Sixteen rows are soon learnt by heart, and the loss on others rises."""
    settings = SftSettings(**FAST, epochs=400, validate_every=10, patience=2, select_by="loss")
    totals = train_sft(
        sums.job(tmp_path / "a"), settings, problems[:16], inputs=PhaseInputs(validation=problems[16:48])
    )
    validation = totals["validation"]
    assert totals["steps"] == validation["kept_step"] + 20 < 400
    assert validation["loss"] == min(validation["curve"]["loss"]) < validation["curve"]["loss"][-1]

    again = sums.job(tmp_path / "b", model=ModelSettings(name=str(tmp_path / "a/model")))
    settings = settings.model_copy(update={"epochs": 1})
    resumed = train_sft(again, settings, problems[:16], inputs=PhaseInputs(validation=problems[16:48]))
    assert resumed["validation"]["curve"]["loss"][0] == pytest.approx(validation["loss"], rel=1e-4)


@pytest.mark.parametrize(("limit", "is_warned"), [(20, True), (21, False)])
def test_solutions_too_long_to_be_scored_get_a_warning_before_training(tmp_path, caplog, limit, is_warned):
    """The tiny model has a token for each byte, and one that ends the turn."""
    rows = [Problem(str(n), f"{n}+0", answer=str(n), solution=f"{'x' * 13}\n#### {n}") for n in range(4)]
    talk = Problem("talk", [{"role": role, "content": "x" * 15} for role in ("user", "assistant") * 2], answer="1")
    metric, warned = Metric(max_new_tokens=limit), []
    inputs = PhaseInputs(validation=[*rows, talk], validation_grader=sums.LastLineGrader(), metric=metric)
    job = replace(sums.job(tmp_path), report=lambda *_: warned.append(caplog.text))
    train_sft(job, SftSettings(validate_every=1, epochs=1), rows, inputs=inputs)
    assert ("4 of the 4 solutions" in warned[0] and "longest has 21 tokens" in warned[0]) == is_warned
    assert ("solutions on validation" in caplog.text) == is_warned


def test_rejection_sampling_trains_only_on_right_answers(tmp_path, problems):
    train_sft(sums.job(tmp_path / "sft"), SftSettings(**FAST, epochs=8), problems)
    log = []
    sums.run_phase(
        sums.job(tmp_path / "rft", log), sums.phase("rft", 4, prompts_per_step=8), problems, tmp_path / "sft"
    )
    assert (
        0
        < sum(step["trained_rollouts"] for step in log)
        <= round(sum(step["reward"] * step["rollouts"] for step in log))
    )
    assert all(step["loss"] > 0 for step in log if step["trained_rollouts"])


@pytest.mark.slow
@pytest.mark.parametrize("pairs", [1, 3], ids=["a rank with no pair", "uneven ranks"])
def test_dpo_on_two_ranks_matches_one(tmp_path, pairs):
    phase = sums.phase("dpo", steps=3, prompts_per_step=pairs, learning_rate=1e-3)
    logs = {1: [], 2: []}
    for ranks, log in logs.items():
        train = partial(train_dpo, phase=phase, problems=PAIRS, inputs=PhaseInputs())
        on_ranks(train, sums.job(tmp_path / str(ranks), log, processes=ranks))
    for name in ("loss", "grad_norm", "preference_margin"):
        assert [step[name] for step in logs[2]] == pytest.approx([step[name] for step in logs[1]], rel=1e-2, abs=1e-4)


@pytest.mark.parametrize("budget", [1, 4096], ids=["a pass for each pair", "one pass"])
def test_dpo_has_the_loss_and_the_gradient_of_trl(tmp_path, budget):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    export_model(sums.TINY, None, tmp_path / "base", "float32")
    ours = DpoTrainer(sums.job(tmp_path), sums.phase("dpo", loss={"beta": 0.3}), PAIRS, PhaseInputs())
    policy, reference = (AutoModelForCausalLM.from_pretrained(tmp_path / "base") for _ in range(2))
    generator = torch.Generator().manual_seed(0)
    for mine, theirs in zip(ours.policy.network.model.parameters(), policy.parameters(), strict=True):
        theirs.data += 0.02 * torch.randn(theirs.shape, generator=generator)
        mine.data.copy_(theirs.data)
    samples = [sample for pair in PAIRS for sample in ours.samples_of(pair)]
    ours.learner.budget = budget
    metrics = ours.learner.accumulate([ours.term(samples)])

    prompts = ours.policy.chat.prompts_of(PAIRS)
    rows = [{"prompt": each.prompt, "chosen": each.solution, "rejected": each.rejected} for each in PAIRS]
    config = DPOConfig(
        str(tmp_path), beta=0.3, use_cpu=True, bf16=False, report_to="none", gradient_checkpointing=False
    )
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "base")
    trl = DPOTrainer(policy, reference, args=config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    replies = zip(prompts, samples[::2], samples[1::2], strict=True)
    batch = [
        {
            "prompt_ids": list(prompt),
            "chosen_ids": list(a.tokens[len(prompt) :]),
            "rejected_ids": list(b.tokens[len(prompt) :]),
        }
        for prompt, a, b in replies
    ]
    loss = trl.compute_loss(trl.model, trl.data_collator(batch))
    loss.backward()
    assert abs(loss.item() - 0.693) > 0.01
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    for mine, theirs in zip(ours.policy.network.model.parameters(), policy.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad, rtol=1e-3, atol=1e-4)


def test_dpo_learns_the_preference(tmp_path):
    log = []
    train_rl(sums.job(tmp_path, log), sums.phase("dpo", 8, learning_rate=1e-3), PAIRS, None)
    assert log[0]["loss"] == pytest.approx(0.6931, abs=1e-3)
    assert (log[-1]["preference_accuracy"], log[-1]["loss"] < 0.6) == (1, True)


def test_dpo_stops_when_validation_stalls(tmp_path):
    class AllWrong:
        def grade(self, problems, responses):
            return [Grade.of("wrong")] * len(responses)

    phase = sums.phase("dpo", 8, validate_every=1, patience=2, max_new_tokens=4)
    assert train_rl(sums.job(tmp_path), phase, PAIRS, AllWrong(), PhaseInputs(validation=PAIRS))["steps"] == 2


def test_the_adapters_of_two_stages_are_one_adapter_that_loads_as_a_base(tmp_path):
    export_model(sums.TINY, None, tmp_path / "base", "float32")
    first = ModelSettings(name=str(tmp_path / "base"), lora={"rank": 4, "alpha": 16})
    train_sft(sums.job(tmp_path / "sft", model=first), SftSettings(**FAST, epochs=20), PAIRS)
    second = ModelSettings(name=first.name, lora={"rank": 2, "modules": ["q_proj", "down_proj"]})
    job, phase = sums.job(tmp_path / "dpo", model=second), sums.phase("dpo", 4, learning_rate=1e-2)
    train_rl(job, phase, PAIRS, None, replace(PhaseInputs(), start=tmp_path / "sft"))

    adapter, merged = tmp_path / "dpo/model/adapter", AutoModelForCausalLM.from_pretrained(tmp_path / "dpo/model")
    with_peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), adapter)
    assert with_peft.peft_config["default"].r == 6
    torch.testing.assert_close(with_peft.merge_and_unload().state_dict(), merged.state_dict())
    torch.testing.assert_close(
        load_model(ModelSettings(name=str(adapter)), torch.float32).state_dict(), merged.state_dict()
    )


def test_a_pair_of_tool_calls_reaches_dpo_and_the_reward_model(tmp_path):
    calls = [
        {"role": "assistant", "tool_calls": [{"name": "stock", "arguments": {"sku": sku}}]} for sku in ("Z9", "Q4")
    ]
    pair = parse_preference({"prompt": "Tents?", "chosen": calls[0], "rejected": calls[1]})
    template = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "CALL {{ c.function.arguments.values() | join }}"
        "{% endfor %}{{ eos_token }}{% endfor %}"
    )
    job = sums.job(tmp_path, model=ModelSettings(name="builtin:tiny", chat_template=template))
    trainer = DpoTrainer(job, sums.phase("dpo"), [pair], PhaseInputs())
    texts = [trainer.policy.chat.text(sample.tokens) for sample in trainer.samples_of(pair)]
    assert "CALL Z9" in texts[0] and "CALL Q4" in texts[1] and "tool_call" not in "".join(texts)

    scorer = RewardTrainer(RewardSettings(reward_model={"name": "builtin:tiny"}), [pair], seed=0)
    assert scorer.step(0)["tokens"] > len(pair.solution + pair.rejected)
    assert '"Z9"' in pair.solution and '"Q4"' in pair.rejected
