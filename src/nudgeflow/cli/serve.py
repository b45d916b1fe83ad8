"""The commands that answer with a registered version: requests as they come, and the rows of a file."""

import gc
import ipaddress
import json
import logging
import os
import signal
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from nudgeflow.cli.options import DETECT, NUMBER, Json, Overrides, Port, ReadingOptions, load_settings
from nudgeflow.cli.servers import LOOPBACK, listen
from nudgeflow.errors import InputError
from nudgeflow.workspace.repository import Workspace

KEY_VARIABLE = "NUDGEFLOW_API_KEY"


def serve(
    *,
    port: Port = None,
    host: str = LOOPBACK,
    version: str | None = None,
    record: bool = False,
    canary: Annotated[float | None, NUMBER, Parameter(metavar="SHARE")] = None,
    overrides: Overrides = (),
) -> None:
    """Answer OpenAI's chat routes with the champion.

    It follows promotions and rollbacks. If NUDGEFLOW_API_KEY is set, clients must send that key.

    For example:
      nudgeflow serve
      nudgeflow serve --record --canary 0.1
      nudgeflow serve --version 7 --port 8007

    Args:
        port: By default 8000, or any free port.
        host: The address to listen on. Any but loopback needs NUDGEFLOW_API_KEY.
        version: This version, whichever is the champion.
        record: Keep each request and answer, and take feedback on them at /v1/feedback.
        canary: Let the challenger answer this share of the conversations. Their ratings count in the gate.
    """
    key = api_key(host)
    if canary is not None:
        _check_canary(canary, record, version)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    workspace = Workspace.enter()
    settings = load_settings(workspace, overrides)
    with suppress(KeyboardInterrupt), ExitStack() as resources:
        # Before the slow loading, so that no other server takes the port. Early clients wait in its queue.
        listener = resources.enter_context(listen(port, 8000, host))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply's body waits 40 ms
        port = listener.getsockname()[1]
        _keep_log(workspace.state("logs") / f"serve-{port}.log")
        from nudgeflow.serving.app import http_server
        from nudgeflow.serving.service import open_service

        gc.freeze()  # or each full collection would stop all answers while it goes through the libraries
        service = resources.enter_context(open_service(workspace, settings, version, record, canary))
        versions, address = service.versions, f"http://{host}:{port}/v1"
        ready = f"Version {versions.number} answers at {address} as the model {versions.name!r}."
        print(ready, "Ctrl-C stops it.", flush=True)
        http_server(service, key).run([listener])


def _check_canary(share: float, record: bool, version: str | None) -> None:
    if not 0 < share < 1:
        raise InputError(f"--canary {share:g}: give a share between 0 and 1, such as 0.1.")
    if not record:
        raise InputError("A canary is judged by the ratings of its recorded answers. Add --record.")
    if version:
        raise InputError("--canary compares the challenger with the champion. Leave out --version.")


def api_key(host: str) -> str | None:
    """The key that clients must send. Only a server on loopback may do without."""
    key, is_local = os.environ.get(KEY_VARIABLE, "").strip(), host == "localhost"
    with suppress(ValueError):
        is_local = ipaddress.ip_address(host).is_loopback
    if not key and not is_local:
        raise InputError(
            f"--host {host} opens the model to other machines, so it needs a key. Set {KEY_VARIABLE} to a long random "
            "text, such as that of `openssl rand -hex 32`, and give it to the clients as their API key."
        )
    return key or None


def _keep_log(path: Path) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler(), logging.FileHandler(path, "w", "utf-8")]
    logging.basicConfig(format="%(asctime)s %(message)s", handlers=handlers, force=True)
    logging.getLogger("nudgeflow").setLevel(logging.INFO)


def predict(
    file: Path,
    /,
    *,
    version: str | None = None,
    output: Path | None = None,
    as_json: Json = False,
    overrides: Overrides = (),
    reading: ReadingOptions = DETECT,
) -> None:
    """Answer each row of a file with the champion.

    Each row comes back with its `answer`, and a classifier's `confidence`. If it is stopped, the same command resumes.

    For example:
      nudgeflow predict new-tickets.csv --output routed.xlsx
      nudgeflow predict questions.jsonl --version 7 --column prompt=body

    Args:
        file: Rows with the columns that the model's prompt is made of.
        version: This version, in place of the champion.
        output: A .jsonl, .json, .csv, .tsv, .xlsx or .parquet file. By default, JSON Lines are printed.
    """
    from nudgeflow.serving.file_formats import OutputFile, json_line
    from nudgeflow.serving.prediction import open_prediction
    from nudgeflow.tracking.registry import ALIAS, Registry

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    file, output, source = file.absolute(), output and output.absolute(), reading.source()
    workspace = Workspace.enter()
    settings = load_settings(workspace, overrides)
    target = output and OutputFile(output, file, workspace.state("predictions", "written"))
    registry = Registry(workspace, settings.tracking.model_name)
    with open_prediction(registry, registry.own_version(version or ALIAS), file, source) as prediction:
        prediction.answer(settings, lambda line: print(line, file=sys.stderr, flush=True))
        summary = prediction.summary()
        if target:
            target.write(prediction.columns(), prediction.rows())
        if as_json:
            print(json.dumps(summary | ({"output": str(output)} if output else {"answers": list(prediction.rows())})))
        elif not target:
            sys.stdout.writelines(map(json_line, prediction.rows()))
            sys.stdout.flush()
    counts = ", ".join(f"{summary[name]:,} {name}" for name in ("abstained", "truncated", "errors") if summary[name])
    told = f"Version {summary['version']}: {summary['rows']:,} rows" + (f" ({counts})" if counts else "")
    print(told + (f", in {output}." if output else "."), file=sys.stderr)
