"""Chooses settings that suit a dataset's rows and this machine, each with its reason."""

import math
from typing import NamedTuple

from nudgeflow.config.pipeline import GateSettings
from nudgeflow.data.survey import Family, Survey
from nudgeflow.errors import InputError
from nudgeflow.models.chat import Chat
from nudgeflow.pipeline.limits import choose_limits
from nudgeflow.pipeline.sizing import machine_for, size_stages
from nudgeflow.training.footprint import GB, shape_of
from nudgeflow.workspace.params import Params

# By the GPU's gigabytes, the largest model that trains there in reasonable time.
MODELS = (
    (40, "Qwen/Qwen3-4B"),
    (20, "Qwen/Qwen3-1.7B"),
    (10, "Qwen/Qwen3-0.6B"),
    (0, "HuggingFaceTB/SmolLM2-360M-Instruct"),
)
CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TUNED_PARAMETERS = 135e6  # the size at which the rates below were chosen. They fall in proportion to a model's
MAX_RATE, LORA_RATE, RL_RATE = 3e-3, 2e-4, 1e-5
BARE_TEMPLATE = (
    "{% for turn in messages %}{{ turn.content }}{{ eos_token if turn.role == 'assistant' else '\\n' }}{% endfor %}"
)

HOLDOUT_ROWS, VALIDATION_ROWS = 300, 300  # enough to tell models apart by a few points
MIN_SHARE, MAX_SHARE = 0.005, 0.4
MOST_FOR_VALIDATION = 0.12  # a confidence is calibrated on these rows
FEW_ROWS_A_LABEL = 20
DISTILLED_EPOCHS = 5  # at most. On a teacher's checked solutions, more passes gain more than RL in the same time


class Regime(NamedTuple):
    """How SFT is best run on a family of tasks."""

    rate: float
    batch_size: int
    draws: int  # rows that it should see in all
    most_epochs: float
    most_held_out: float  # rare labels need their rows in training, whereas gains on free text are small


REGIMES: dict[Family, Regime] = {
    "labels": Regime(5e-4, 16, 24_000, 5, 0.06),
    "records": Regime(3e-4, 16, 12_000, 4, 0.15),
    "reasoning": Regime(2e-4, 8, 8_000, 2, 0.15),
    "text": Regime(1e-4, 8, 8_000, 2, 0.25),
}


def choose_settings(params: Params, survey: Survey, model_name: str | None) -> None:
    """Fills in `params`, which names the dataset and nothing else."""
    has_teacher = params.settings().distil is not None
    if not survey.with_target and not survey.gradable and not has_teacher:
        raise InputError(
            "The rows are prompts alone, so there is nothing to learn or to check. Name their answers with "
            "--column answer=COLUMN, or have a model write them with --teacher. To train with a judge, start from "
            "`--recipe dialogue`."
        )
    if all(len(problem.choices) == 1 for problem in survey.examples.values()):
        raise InputError("Every row has the same label, so there is nothing to tell apart. Add rows with the others.")
    machine = machine_for(params.settings())
    _choose_model(params, survey, model_name, machine.gpu / GB if machine.gpu else None)
    chat = Chat(params.settings().model)
    if "enable_thinking" in chat.tokenizer.chat_template and not survey.thinking:
        params.set("model.template_options", {"enable_thinking": False}, "the rows' answers have no thinking")
    training_share = _choose_splits(params, survey)
    parameters = shape_of(params.settings().model).parameters
    _choose_sft(params, survey, training_share, parameters)
    _choose_rl(params, survey, training_share, parameters)
    choose_limits(params, survey, chat)
    if any(problem.grader == "chrf" for problem in survey.examples.values()):
        params.set("evaluation.truncated", "grade", "or the score would partly measure the answers' lengths")
    _choose_memory(params)


def _choose_model(params: Params, survey: Survey, name: str | None, gpu_gb: float | None) -> None:
    if name:
        params.set("model.name", name)
    elif gpu_gb:
        name = next(model for least, model in MODELS if gpu_gb >= least)
        params.set("model.name", name, f"it suits a GPU of {gpu_gb:.0f} GB")
    else:
        params.set("model.name", CPU_MODEL, "this machine has no GPU, and a larger model would take many hours")
    params.set("model.start_from", "champion", "each retraining continues it, on the new rows mixed with old ones")
    if survey.family in ("labels", "records") and not survey.conversations and not survey.thinking:
        params.set("model.prompt_template", "Message: {prompt}", "so that no row's own words come first")
        params.set("model.chat_template", BARE_TEMPLATE, "one short turn needs no roles, which only add tokens")


def _choose_splits(params: Params, survey: Survey) -> float:
    """Returns the share that is left for training."""
    needed = GateSettings().min_problems
    least = (needed + 3 * math.sqrt(needed)) / survey.rows  # a split is a hash, so its size varies
    most = REGIMES[survey.family].most_held_out
    holdout = _within(HOLDOUT_ROWS / survey.rows, min(max(least, MIN_SHARE), MAX_SHARE), most)
    validation = _within(
        VALIDATION_ROWS / survey.rows, min(max(least / 4, MIN_SHARE), MAX_SHARE / 2), MOST_FOR_VALIDATION
    )
    for key, share, use in (
        ("holdout", holdout, f"to decide on promotion. The gate needs {needed}"),
        ("validation", validation, "to choose a checkpoint"),
    ):
        params.set(f"data.{key}_share", _rounded(share), f"about {round(share * survey.rows):,} rows, {use}")
    return 1 - holdout - validation


def _choose_sft(params: Params, survey: Survey, training_share: float, parameters: float) -> None:
    taught = survey.rows if params.settings().distil else survey.with_target
    regime, rows = REGIMES[survey.family], taught * training_share
    if rows < regime.batch_size and survey.gradable > taught:
        params.set("sft", "off", "the rows have no solutions to copy")
        return
    rate = min(regime.rate * TUNED_PARAMETERS / parameters, MAX_RATE)
    # Rows with only an answer stay so on validation, even with a teacher, and give no loss.
    has_bare_answers = survey.gradable > survey.rows / 2
    most_epochs = DISTILLED_EPOCHS if has_bare_answers and params.settings().distil else regime.most_epochs
    epochs = _within(round(2 * regime.draws / rows) / 2, 1, most_epochs)
    steps = math.ceil(rows * epochs / regime.batch_size)
    checks = 3 if steps < 500 else 6
    params.set("sft.learning_rate", _rounded(rate), f"for {survey.family}, at {parameters / 1e6:,.1f}M parameters")
    params.set("sft.batch_size", regime.batch_size, "short rows" if regime.batch_size > 8 else "long rows")
    params.set("sft.epochs", epochs, f"about {steps:,} steps. Fewer rows need more passes")
    params.set("sft.warmup_steps", min(max(steps // 15, 1), 30), "the first steps at the full rate would do harm")
    params.set("sft.validate_every", math.ceil(1.05 * steps / checks), f"{checks} times, and the best weights are kept")
    params.set("sft.patience", checks // 2 + 1, "stop after this many validations that are no better")
    labels = max(len(each.choices) if each.label else 0 for each in survey.examples.values())
    if rows < FEW_ROWS_A_LABEL * labels:
        params.set("sft.word_dropout", 0.12, "so few rows of each label would be learnt by heart")
        params.set("sft.label_names", True, "with so few rows, a label's name is a useful one")
    if survey.family in ("text", "reasoning") and not has_bare_answers:
        params.set("sft.select_by", "loss", "long answers are slow to write, and their scores are noisy")


def _choose_rl(params: Params, survey: Survey, training_share: float, parameters: float) -> None:
    if survey.pairs > survey.rows / 2:
        steps = math.ceil(survey.pairs * training_share / params.settings().rl.prompts_per_step)
        phases, reason = [{"method": "dpo", "steps": min(steps, 1000)}], "SFT cannot learn from the rejected replies"
    elif survey.gradable > survey.rows / 5 and not params.settings().distil:
        phases = [{"method": "nfpo", "steps": 100, "validate_every": 20, "keep": "best", "patience": 2}]
        reason = f"{survey.gradable:,} rows have an answer to check, and no solution to copy"
    else:
        source = "the teacher writes" if params.settings().distil else "the rows have"
        params.set("rl", "off", f"{source} targets to copy, and SFT learns those faster")
        return
    rate = min(max(RL_RATE * TUNED_PARAMETERS / parameters, 1e-6), MAX_RATE / 10)
    params.set("rl.learning_rate", _rounded(rate), f"at {parameters / 1e6:,.1f}M parameters")
    params.set("rl.phases", phases, reason)


def _choose_memory(params: Params) -> None:
    """All weights are trained if they fit, as that learns most."""

    def fits() -> bool:
        return all(stage["fits"] for stage in size_stages(params.settings(), machine_for(params.settings())))

    if not fits():
        params.set("compute.activation_checkpointing", True, "the activations would not fit in memory")
    if fits():
        params.set("model.lora", None, "all the weights can be trained in this machine's memory")
        return
    params.set("model.lora", {}, "training all the weights would not fit in memory")
    if (sft := params.settings().sft) and sft.learning_rate < LORA_RATE:
        params.set("sft.learning_rate", LORA_RATE, "the usual rate for adapters")


def _within(value: float, least: float, most: float) -> float:
    """Where the two bounds conflict, the lower one holds."""
    return max(min(value, most), least)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
