"""Imported once, by the server that stages are forked from. It must compute nothing: threads do not survive a fork."""

import os
import signal
from contextlib import suppress
from importlib import import_module

from nudgeflow.system.commands import long_lived_objects
from nudgeflow.system.processes import die_with_parent

LIBRARIES = (
    "mlflow.pyfunc",
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow.store.model_registry.sqlalchemy_store",
    "dvc.repo",
    "great_expectations",
    "torch._dynamo",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "peft",
    "aiohttp",
    "httpx",
    "nudgeflow.executors.process",
    "nudgeflow.pipeline.runner",
    "nudgeflow.training",
)

die_with_parent()
signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the flow to handle
# A shutdown sends this to every process. If the server left, the flow would think its stage dead before it had saved.
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # so that asking for a GPU does not initialise CUDA
with long_lived_objects():
    for library in LIBRARIES:
        with suppress(Exception):  # the stage that needs it will report it
            import_module(library)
    import_module("sqlalchemy.orm").configure_mappers()  # or each stage would work out MLflow's tables again
