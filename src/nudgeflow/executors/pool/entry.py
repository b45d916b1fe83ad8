"""The command that a worker starts for each flow run: Prefect's engine, with the dependencies quietened first."""

import os
import runpy
import signal

from nudgeflow.system.commands import quieten_dependencies

if __name__ == "__main__":
    # A Docker worker hands on a variable that it lacks as an empty one, which clients would take for a value.
    for name in [name for name, value in os.environ.items() if not value]:
        if name.startswith(("AWS_", "MLFLOW_", "HF_", "VLLM_")):
            del os.environ[name]
    quieten_dependencies()
    if "JOB_COMPLETION_INDEX" in os.environ:
        from nudgeflow.executors.pool.pod import enter_pod

        enter_pod()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or Prefect dies before it records how the run ended
    runpy.run_module("prefect.engine", run_name="__main__")
