"""The demo's run, and its model answering: through `serve` and `predict`, and through their peers."""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import psutil
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.commands import OURS, nudgeflow
from benchmarks.serving.run import serving, together
from benchmarks.speed.sides import Figures, compare
from benchmarks.workloads import CACHE, ROOT
from nudgeflow.config.model import ComputeSettings
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.sampling.vllm.server import ENTRY_POINT
from nudgeflow.system.files import read_json, read_json_lines, write_json, write_json_lines

DEMO, MODEL, RECORD = CACHE / "demo", CACHE / "demo-model", CACHE / "demo.json"
VLLM = ROOT / ".venv-vllm/bin/python"
OTHER = "the other release's time"
MAX_NEW_TOKENS, PREDICTED_ROWS, START_SECONDS = 48, 1000, 600


def _run_demo(program: Sequence[str], workspace: Path) -> Figures:
    subprocess.run([*program, "init", workspace], check=True, stdout=sys.stderr)
    started = time.monotonic()
    subprocess.run([*program, "run"], cwd=workspace, check=True, stdout=sys.stderr)
    return {"seconds": time.monotonic() - started}


def own_demo() -> Figures:
    """The latest run's figures. Its model is kept for the rows that use it."""
    if not RECORD.exists():
        for folder in (DEMO, MODEL):
            shutil.rmtree(folder, ignore_errors=True)
        figures = _run_demo(OURS, DEMO)
        files = {(each := path.stat()).st_ino: each.st_size for path in DEMO.rglob("*") if path.is_file()}
        nudgeflow(DEMO, "export", MODEL)
        weights = sum(path.stat().st_size for path in MODEL.glob("*.safetensors"))
        write_json(RECORD, figures | {"disk_over_model": round(sum(files.values()) / weights, 2)})
    return dict(read_json(RECORD))


def demo(against: Sequence[str] | None) -> Figures:
    RECORD.unlink(missing_ok=True)  # it may be of other code
    if not against:
        return {"ours": own_demo()}
    with tempfile.TemporaryDirectory() as folder:
        row = compare(own_demo, {OTHER: partial(_run_demo, against, Path(folder, "demo"))})
    return row | {"ratio": round(row["ours"]["seconds"] / row["peers"][OTHER]["seconds"], 2)}


def disk() -> Figures:
    return {"ratio": own_demo()["disk_over_model"], "against": "the model's size"}


def _prompts(count: int) -> list[str]:
    own_demo()
    return [row["question"] for row in read_json_lines(DEMO / "data/sample/problems.jsonl")][:count]


def _precision() -> str:
    """The one in which the version was scored, and is served."""
    return str(read_json(MODEL / "config.json")["dtype"])


def serve(clients: int, requests: int) -> Figures:
    prompts, sized = _prompts(2 * requests), ["--dtype", _precision(), "--max-model-len=512"]
    transformers = [str(Path(sys.executable).with_name("transformers")), "serve", str(MODEL), *sized]
    commands = {
        "transformers serve, continuous batching": [*transformers, "--continuous-batching", "--cb-num-blocks=256"]
    }
    if VLLM.exists():
        # Unless it is told the cores, vLLM keeps one of them for its front end.
        cores = f"VLLM_CPU_OMP_THREADS_BIND={','.join(map(str, psutil.Process().cpu_affinity()))}"
        vllm = ["env", cores, "VLLM_NO_USAGE_STATS=1", str(VLLM), "-m", ENTRY_POINT, f"--model={MODEL}", *sized]
        vllm += [f"--kv-cache-memory-bytes={2**30}", "--gpu-memory-utilization=0.2"]
        commands |= {"vLLM, eager": [*vllm, "--enforce-eager"], "vLLM": vllm}
        lookup = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
        commands["vLLM, with drafts"] = [*vllm, f"--speculative-config={json.dumps(lookup)}"]
    peers = {name: partial(_load_peer, command, prompts, clients) for name, command in commands.items()}
    return compare(partial(_load_ours, prompts, clients), peers)


def _load_ours(prompts: list[str], clients: int) -> Figures:
    with serving(DEMO) as (_, address):
        return _load(address, "nudgeflow", prompts, clients)


def _load_peer(command: list[str], prompts: list[str], clients: int) -> Figures:
    with _listening(command) as address:
        return _load(address, str(MODEL), prompts, clients)


@contextmanager
def _listening(command: list[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with psutil.Popen([*command, "--host=127.0.0.1", f"--port={port}"], stdout=sys.stderr) as server:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _is_healthy(f"http://127.0.0.1:{port}/health"):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("The server did not start.")
                time.sleep(1)
            yield f"http://127.0.0.1:{port}/v1/"
        finally:
            for process in [*server.children(recursive=True), server] if server.poll() is None else []:
                process.kill()


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(url).is_success
    except httpx.TransportError:
        return False


def _load(address: str, model: str, prompts: list[str], clients: int) -> Figures:
    """The first half of the prompts warms the server up."""

    async def client(session: Any) -> None:
        for prompt in waiting:
            body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": MAX_NEW_TOKENS}
            async with session.post("chat/completions", json={"model": model, **body}) as reply:
                tokens.append((await reply.json())["usage"]["completion_tokens"])

    for half in (prompts[::2], prompts[1::2]):
        waiting, tokens, started = iter(half), list[int](), time.monotonic()
        together(address, *[client] * clients)
    return {"seconds": time.monotonic() - started, "requests": len(tokens), "tokens": sum(tokens)}


def predict() -> Figures:
    prompts = _prompts(PREDICTED_ROWS)
    peers = {f"generate, batches of {size}": partial(_generate, prompts, size) for size in (32, 128)}
    return compare(partial(_predict, prompts), peers)


def _predict(prompts: list[str]) -> Figures:
    """The whole command, with its start."""
    with tempfile.TemporaryDirectory() as folder:
        write_json_lines(file := Path(folder, "rows.jsonl"), [{"question": prompt} for prompt in prompts])
        started = time.monotonic()
        nudgeflow(DEMO, "predict", file)
        return {"seconds": time.monotonic() - started}


def _generate(prompts: list[str], size: int) -> Figures:
    """From the loading of the model, with the rows sorted by length."""
    started, hardware = time.monotonic(), pick_hardware(ComputeSettings())
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=_precision()).to(hardware.device)
    chats = [[{"role": "user", "content": prompt}] for prompt in sorted(prompts, key=len)]
    for at in range(0, len(chats), size):
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        batch = tokenizer.apply_chat_template(chats[at : at + size], **options).to(hardware.device)
        tokenizer.batch_decode(model.generate(**batch, do_sample=False, max_new_tokens=MAX_NEW_TOKENS))
    return {"seconds": time.monotonic() - started}
