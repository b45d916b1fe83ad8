"""Which settings are in a stage's key, and a way to change each setting in turn."""

import copy
import random
from dataclasses import replace
from typing import get_args

from loopback import HOST

from nudgeflow.config.base import Section
from nudgeflow.config.loading import _models_in, parse_settings
from nudgeflow.config.settings import Settings
from nudgeflow.config.training import LoopSettings, RlSettings
from nudgeflow.errors import InputError
from nudgeflow.pipeline.graph import build_graph

SEED = 14
OUTSIDE_KEYS = {
    "ComputeSettings": "threads token_budget activation_checkpointing processes checkpoint_seconds "
    "compile hosts address",
    "EngineSettings": "memory_share url weights_folder python timeout_seconds "
    "tensor_parallel private_networks transfer",
    "DataSettings": "max_rejected_share",
    "Source": "max_row_mb",
    "FeedbackSettings": "keep_days",
    "DistilSettings": "api_key_variable concurrency timeout_seconds rate_limit_seconds",
    "RewardSettings": "workers max_error_rate wait_seconds retries retry_delay_seconds",
    "Phase": "max_sampler_gap log_update_norm",
    "LlmJudgeSettings": "api_key_variable concurrency timeout_seconds rate_limit_seconds attempts",
    "RubricSettings": "api_key_variable concurrency timeout_seconds rate_limit_seconds cache",
    "ExecutorSettings": "kind retries retry_delay_seconds heartbeat_seconds stages environment mounts security_options "
    "grace_seconds",
    "RetentionSettings": "versions outputs",
    "Resources": "image gpus memory shared_memory disk timeout_seconds",
    "PoolSettings": "type cpu gpu storage lost_worker_seconds placement_seconds job_variables gpu_job_variables",
    "ToolsEnvironment": "concurrency",
    "GymEnvironment": "concurrency",
    "NotifySettings": "webhook_variable events",
}
# They decide which rows there are, and those are keyed.
THROUGH_THE_DATA = {"SampleDataSettings": "style rows seed", "ScheduleSettings": "revision commit"}
KEYED = {
    "Settings": "seed",
    "ModelSettings": "name revision start_from chat_template template_options trust_remote_code "
    "prompt_template system_prompt processor_options",
    "ToolsEnvironment": "tools options url max_turns max_output_chars call_seconds success_reward withhold",
    "GymEnvironment": "id factory options evaluation_options image instruction max_steps bins chunk training_seeds "
    "evaluation_seeds temperature shifts",
    "Shift": "options instruction",
    "LoraSettings": "rank alpha modules",
    "ComputeSettings": "device precision",
    "EngineSettings": "kind arguments",
    "DataSettings": "sft benchmarks validation_share holdout_share max_prompt_tokens near_duplicate_threshold "
    "solutions_checked on_drift group_by",
    "WeightedDataset": "name weight",
    "Source": "layout columns encoding delimiter sheet hub repo path revision grader option_naming",
    "Reading": "layout columns encoding delimiter sheet",
    "FeedbackSettings": "dataset loss learning_rate batch_size epochs old_rows kto_beta",
    "DistilSettings": "model url system_prompt budget_tokens min_reward reasoning_tokens",
    "Chains": "steps rows seed",
    "Expectation": "type kwargs datasets severity",
    "RewardSettings": "graders seconds memory_mb ignore_case json_schema ordered_lists pattern database",
    "WeightedGrader": "grader weight name ignore_case json_schema ordered_lists pattern database",
    "RubricSettings": "url model criteria max_tokens reasoning_tokens",
    "CodeSettings": "sandbox processes output_mb packages",
    "RewardModelSettings": "name revision max_tokens device",
    "RewardTrainingSettings": "epochs max_steps batch_size learning_rate",
    "SftSettings": "word_dropout label_names "
    "learning_rate warmup_steps decay weight_decay max_grad_norm epochs batch_size max_rows "
    "old_rows validate_every validation_problems select_by keep patience",
    "RlSettings": "start seed",
    "Phase": "method steps name learning_rate warmup_steps decay weight_decay max_grad_norm prompts_per_step "
    "group_size max_new_tokens temperature updates_per_step sampling_rounds truncated overlong_share old_logprobs "
    "max_staleness mismatch skip_zero_advantage teacher validate_every validation_problems keep patience skip_unvaried",
    "CriticSettings": "learning_rate updates clip weight",
    "InterventionExplore": "mixed_share chunk_tokens reviews correction_tokens step control_share share_band "
    "only_failed minimal",
    "ReplayExplore": "probability ramp_steps warmup_steps buffer_size states select draw max_prefix_share revisit "
    "seed_from_judge",
    "MentorExplore": "mixed_share entropy_quantile entropy_floor",
    "LlmJudgeSettings": "model url verdict_tokens reasoning_tokens",
    "SelfJudgeSettings": "verdict_tokens",
    "TeacherJudgeSettings": "min_ratio",
    "Plugin": "path options",
    "GroupAdvantage": "normalise",
    "ControlAdvantage": "baseline softness",
    "GaeAdvantage": "gamma lam",
    "TeacherAdvantage": "limit",
    "MentorAdvantage": "decay_steps reward_range",
    "RejectionAdvantage": "min_reward keep",
    "DpoLoss": "beta",
    "ClipLoss": "clip_low clip_high dual_clip reduction",
    "GspoLoss": "clip_low clip_high",
    "DppoLoss": "divergence delta ratio_cap reduction",
    "NfpoLoss": "horizon factor_clip trace_clip divergence delta reduction",
    "TicLoss": "ratio clip clip_low clip_high reduction",
    "FipoLoss": "half_life two_sided clip_low clip_high dual_clip",
    "RegressionLoss": "beta anchor kappa",
    "NudgeLoss": "weight",
    "DistillLoss": "teacher_share show_solution",
    "CustomLoss": "path options scales_with_advantage",
    "RefKlGuidance": "coefficient hold_until off_at",
    "DataBcGuidance": "coefficient hold_until off_at batch_size",
    "KlPenaltyGuidance": "coefficient",
    "ExportSettings": "dtype ship",
    "EvaluationSettings": "max_new_tokens truncated pass_mark graders max_problems phases out_of_distribution slice_by "
    "constrain abstain_below",
    "SamplingSettings": "k temperature",
    "GateSettings": "confidence min_gain min_problems retired_labels guards require_approval",
    "TrackingSettings": "model_name",
}
# A setting takes the first of these, in a seeded order, that is valid and new.
VALUES = [True, False, 2, 3, 40, 300, 0.25, 0.5, 0.9, -0.5, "other", ["other"], [2, 3], [0.1, 0.3], {"other": 1}]
SPECIAL_VALUES = {
    "processes": [2],
    "threads": [2],
    "tools": [["python"]],
    "factory": ["mine:other"],
    "shifts": [{"other": {}}],
    "private_networks": [["10.0.0.0/8"]],
    "max_staleness": [1],
    "token_budget": [40],
    "memory_share": [1e-5],
    "timeout_seconds": [30],
    "api_key_variable": ["JUDGE_KEY"],
    "url": [f"http://{HOST}:9"],
    "storage": ["file:///store"],
    "memory": ["1g"],
    "shared_memory": ["1g"],
    "disk": ["1g"],
    "stages": [{"sft": {"gpus": 1}}],
    "events": [["kept"]],
    "commit": ["c" * 40],
    "encoding": ["cp1251"],
    "delimiter": [";"],
    "columns": [{"prompt": "task"}],
    "type": ["docker", "expect_other"],
    "path": ["mine:other"],
    "method": ["grpo"],
    "graders": [{"sample": "mine:grade"}],
    "grader": ["regex"],
    "dataset": [None],
    "prompt_template": ["Q: {prompt}"],
    "benchmarks": [["test", "hub", "repo", "other"]],
    "out_of_distribution": [["test"]],
    "guards": [{"test": 0.1}],
}
METHODS = [
    "rrl",
    "mentor",
    "gspo",
    "dppo",
    "nfpo",
    "tic-grpo",
    "fipo",
    "opsd",
    "refkl",
    "databc",
    "mintrl",
    "nudge",
    "rft",
    "dpo",
]
ENVIRONMENTS = [
    {"kind": "tools", "tools": ["calculator"]},
    {"kind": "tools", "url": f"http://{HOST}:8"},
    {"kind": "gymnasium", "id": "Mine-v0", "shifts": {"dark": {}}},
    {"kind": "gymnasium", "factory": "mine:make"},
]
RUBRIC = {"url": f"http://{HOST}:8", "model": "judge"}
JUDGES = ["self", "teacher", "mine:Judge", {"kind": "llm", "model": "judge"}]
EVERY_SECTION = {
    "model": {"lora": {}},
    "compute": {"engine": {"kind": "vllm"}},
    "sample_data": {},
    "data": {
        "train": [{"name": "sample"}],
        "benchmarks": ["test", "hub", "repo"],
        "sources": {
            "test": {"chains": {"steps": [1, 2], "rows": 9}},
            "hub": {"hub": "a/b", "revision": "v1"},
            "repo": {"repo": "../a", "path": "b", "revision": "v1", "files": {"b": {}}},
        },
        "expectations": [{"type": "expect_some"}],
    },
    "rewards": {"reward_model": {"name": "scorer", "train": {}}, "rubric": RUBRIC, "graders": {"sample": ["json"]}},
    "sft": {"validate_every": 5},
    "rl": {
        "phases": [
            {"method": "opd-sampled", "steps": 9, "validate_every": 1},
            *({"method": method, "steps": 9} for method in METHODS),
            *({"method": "mintrl", "steps": 9, "explore": {"judge": judge}} for judge in JUDGES),
            {"method": "grpo", "steps": 9, "loss": "mine:loss", "guidance": "kl-penalty"},
        ]
    },
    "evaluation": {"sampling": {}},
    "retention": {},
    "feedback": {"dataset": "traffic"},
    "distil": {"model": "teacher", "url": f"http://{HOST}:8"},
}


def names(table):
    return {f"{section}.{name}" for section, listed in table.items() for name in listed.split()}


def own_settings(model):
    """Neither blocks of further settings, nor a part's fixed `kind`. What `rl` hands down is changed in a phase."""
    for name, field in model.model_fields.items():
        is_fixed = name == "kind" and len(get_args(field.annotation)) == 1
        is_block = any(_models_in(field.annotation)) and name not in ("stages", "graders", "shifts")
        if not (is_fixed or is_block or (model is RlSettings and name in LoopSettings.model_fields)):
            yield name


def all_models(model=Settings):
    inner = {each for field in model.model_fields.values() for each in _models_in(field.annotation)}
    return {model}.union(*map(all_models, inner))


def places(value, path=()):
    """Each setting that occurs in the value: its name, its field, and its path in params.yaml."""
    if isinstance(value, Section):
        model = type(value)
        yield from ((f"{model.__name__}.{n}", model.model_fields[n], (*path, n)) for n in own_settings(model))
        value = dict(value)
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(inner, (*path, key))


def changes(params, known=()):
    """For each setting, the settings with it changed, in every place where it occurs and some value is valid."""
    settings, rng, found = parse_settings(params), random.Random(SEED), {}
    whole = settings.model_dump(mode="json")
    for name, field, path in places(settings):
        if name in known or (name in found and name.startswith("Phase.")):
            continue
        literals = [each for each in get_args(field.annotation) for each in get_args(each) or [each]]
        values = [each for each in literals if isinstance(each, str)] + rng.sample(VALUES, len(VALUES))
        for value in [*SPECIAL_VALUES.get(path[-1], ()), *values]:
            block = changed = copy.deepcopy(whole)
            for key in path[:-1]:
                block = block[key]
            block[path[-1]] = value
            try:
                if parse_settings(changed) != settings:
                    found.setdefault(name, []).append(changed)
                    break
            except InputError:
                continue
    return found


def recipes(params):
    """The graph without its limits, which a finished output need only have passed."""
    return {stage.name: replace(stage, limits={}) for stage in build_graph(parse_settings(params))}
