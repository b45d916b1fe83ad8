"""What is checked before a run starts, so that it does not fail hours in."""

import platform
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from typing import Any

from nudgeflow.config.model import ModelSettings
from nudgeflow.config.rewards import RewardModelSettings, RewardSettings
from nudgeflow.config.safeguards import refuse_ineffective
from nudgeflow.config.settings import Settings
from nudgeflow.errors import InputError
from nudgeflow.models.source import BUILTIN
from nudgeflow.pipeline.code import check_defined
from nudgeflow.pipeline.graders import check_sandbox, ingested_kinds, needed_graders
from nudgeflow.pipeline.keys import Keys
from nudgeflow.pipeline.stage import Stage
from nudgeflow.pipeline.store import Finished
from nudgeflow.rewards.pool import Worker
from nudgeflow.system.files import digest_value
from nudgeflow.system.processes import host_bytes
from nudgeflow.workspace.datasets import local_names
from nudgeflow.workspace.repository import Workspace

PEEKED_ROWS = 20


def check_sources(keys: Keys) -> None:
    workspace, settings = keys.workspace, keys.settings
    refuse_ineffective(settings, {path.name.removesuffix(".dvc") for path in workspace.dataset("").glob("[!.]*")})
    runs_here = settings.executor.kind == "process"  # elsewhere, other libraries are installed
    for path in sorted({path for stage in keys.stages for path in stage.plugins}):
        code = keys.plugin(path)
        check_defined(path, code.main)
        if runs_here:
            _once(workspace, [path, code.own, code.libraries], partial(_import_apart, path, settings.rewards))
    if scorer := settings.evaluation.reward_model:  # it is first loaded after all training
        with suppress(OSError):
            _once(workspace, keys.fingerprint(scorer.name, scorer.revision), partial(_check_scorer, scorer))
    model = settings.model
    is_ours = model.name in BUILTIN and not (model.chat_template or model.template_options or model.system_prompt)
    if not is_ours and not settings.gym and (runs_here or not model.trust_remote_code):
        checked = [
            keys.fingerprint(model.name, model.revision),
            model.chat_template,
            model.template_options,
            model.system_prompt,
        ]
        with suppress(OSError):  # a download that failed, which `prepare` retries before it checks the same
            _once(workspace, checked, partial(_check_template, model))
    for stage in keys.stages:
        for name, revision in stage.models:
            keys.fingerprint(name, revision)


def check_fit(workspace: Workspace, settings: Settings, waiting: list[Stage]) -> None:
    """Refuse training that has yet to run, and that cannot fit in this machine's memory."""

    def check() -> None:
        from nudgeflow.pipeline.sizing import refuse_what_cannot_fit

        refuse_what_cannot_fit(settings, training)

    training = [stage for stage in waiting if stage.kind in ("sft", "rl")]
    if training and settings.executor.kind == "process" and settings.model.name not in BUILTIN:
        asked = settings.model_dump(mode="json", include={"model", "compute", "sft", "rl"})
        with suppress(OSError):  # a download that failed, which the stage retries
            _once(workspace, [asked, platform.node(), host_bytes()], check)


def check_graders(workspace: Workspace, settings: Settings, finished: Finished) -> None:
    """Check the graders in a dry run, as `validate` would. Before ingestion, it goes by the first rows."""
    graders = needed_graders(settings, ingested_kinds(finished) or _peek_at_kinds(workspace, settings))
    if settings.executor.kind == "process":
        check_sandbox(settings, graders)


def _once(workspace: Workspace, checked: Any, check: Callable[[], None]) -> None:
    """Skips a check that has passed before. The checks import torch, which a cached run must not wait for."""
    if not (passed := workspace.state("checked") / digest_value(checked)).exists():
        check()
        passed.touch()


def _import_apart(import_path: str, rewards: RewardSettings) -> None:
    """In a process of its own, as the module may load a model when it is imported."""
    worker = Worker()
    try:
        worker.load(import_path, rewards)
    except (EOFError, OSError) as error:
        raise InputError(f"Importing {import_path!r} ended its process, or never finished. Correct it.") from error
    finally:
        worker.kill()


def _check_template(model: ModelSettings) -> None:
    from nudgeflow.models.chat import check_chat_template

    check_chat_template(model)


def _check_scorer(scorer: RewardModelSettings) -> None:
    from transformers import PretrainedConfig

    config = (
        {} if scorer.name in BUILTIN else PretrainedConfig.get_config_dict(scorer.name, revision=scorer.revision)[0]
    )
    if scorer.name in BUILTIN or any(name.endswith("ForCausalLM") for name in config.get("architectures") or ()):
        raise InputError(
            f"evaluation.reward_model.name: {scorer.name} is a language model. Name a sequence classifier."
        )


def _peek_at_kinds(workspace: Workspace, settings: Settings) -> dict[str, list[str]]:
    from nudgeflow.data.inference import read_rows

    kinds = {}
    for name in [] if settings.schedule.commit or settings.gym else local_names(settings):
        rows: Any = read_rows(workspace.dataset(name), settings.data.source(name), settings.model.prompt)
        with suppress(InputError), closing(rows):  # `ingest` reports what is wrong with the files
            kinds[name] = [row.problem.task for row in islice(rows, PEEKED_ROWS) if row.problem]
    return kinds
