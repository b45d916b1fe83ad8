"""What can be checked with no vLLM running."""

import socket
import threading
import venv
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from pydantic import ValidationError

from nudgeflow.config.model import ComputeSettings, EngineSettings, ModelSettings
from nudgeflow.errors import InputError
from nudgeflow.sampling import open_engine
from nudgeflow.sampling.builtin.engine import BuiltinEngine
from nudgeflow.sampling.engines import check_engine
from nudgeflow.sampling.vllm.client import VllmError, check_private
from nudgeflow.sampling.vllm.server import server_environment


def start(**engine):
    compute = ComputeSettings(device="cpu", engine=EngineSettings(**engine))
    return open_engine(ModelSettings(name="builtin:tiny"), compute, frozenset({0}))


def test_auto_is_the_builtin_engine_without_a_gpu():
    assert isinstance(start(python="python3"), BuiltinEngine)


def test_a_missing_interpreter_is_named(tmp_path):
    with pytest.raises(InputError, match=r"compute\.engine\.python is .*nowhere"):
        start(kind="vllm", python=str(tmp_path / "nowhere"))


def test_an_interpreter_without_vllm_is_an_input_error_with_the_log(tmp_path):
    venv.create(tmp_path, symlinks=True)
    with pytest.raises(InputError, match=r"(?s)Install it.*No module named 'vllm'"):
        start(kind="vllm", python=str(tmp_path / "bin/python"))


@pytest.mark.parametrize(("listens", "message"), [(True, r"within 0\.2 seconds"), (False, "did not answer")])
def test_a_silent_or_absent_server_is_a_retryable_failure(listens, message):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        with pytest.raises(VllmError, match=message):
            start(url=f"http://127.0.0.1:{port.getsockname()[1]}", timeout_seconds=0.2)


def test_the_check_of_a_server_takes_a_key_that_ends_in_a_line_break(monkeypatch):
    class NeedsKey(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.headers["Authorization"] == "Bearer key" else 401)
            self.end_headers()

    monkeypatch.setenv("VLLM_API_KEY", "key\n")
    with HTTPServer(("127.0.0.1", 0), NeedsKey) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert check_engine(ComputeSettings(engine=EngineSettings(url=url))) == f"vLLM at {url}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "settings", [{"url": "http://"}, {"url": "http://gpu:port"}, {"url": "http://gpu", "kind": "builtin"}]
)
def test_an_unusable_url_is_refused(settings):
    with pytest.raises(ValidationError):
        EngineSettings(**settings)


def test_a_server_outside_the_stated_networks_is_refused():
    settings = EngineSettings(private_networks=["10.2.0.0/16"])
    for url in ("http://10.2.3.4:8000", "http://127.0.0.1"):  # only their addresses are looked at
        check_private(url, settings)
    with pytest.raises(InputError, match="private_networks"):
        check_private("http://10.3.0.1", settings)


def test_each_tensor_parallel_server_gets_its_own_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,5,4")
    for device, gpus in [(2, range(2)), (0, range(2, 4))]:
        assert server_environment("python3", torch.device("cuda", device), gpus)["CUDA_VISIBLE_DEVICES"] == "5,4"


@pytest.mark.parametrize(("visible", "expected"), [(None, "1"), ("4,6", "6")])
def test_a_server_gets_its_ranks_gpu_and_nothing_of_torchrun(monkeypatch, visible, expected):
    torchrun = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_RUN_ID"]
    for name in [*torchrun, "HF_TOKEN"]:
        monkeypatch.setenv(name, "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    environment = server_environment("python3", torch.device("cuda", 1))
    assert environment["CUDA_VISIBLE_DEVICES"] == expected
    assert environment["HF_TOKEN"] == environment["VLLM_NO_USAGE_STATS"] == "1"
    assert not environment.keys() & torchrun
