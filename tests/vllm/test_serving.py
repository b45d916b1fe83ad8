import json

import httpx
import pytest
import served
import tickets

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("count", [pytest.param(len(served.PROMPTS), marks=pytest.mark.service), 500])
def test_vllm_serves_the_answers_that_were_scored_and_no_control_route(owned, three_versions, count):
    shell, engine = three_versions.shell, f"compute.engine={json.dumps(owned.engine.model_dump())}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shell, "environment", type(shell)(shell.root).environment)  # with the variables of `owned`
        with tickets.served(shell, "--version", str(served.LABELS), "--set", engine) as client:
            log = shell.root / ".nudgeflow" / "logs" / f"serve-{client.base_url.port}.log"
            assert "Starting vLLM" in log.read_text()
            served.check_scored_answers(client, three_versions, count)
            stopped = served.ask_streamed(client, "Trip", tools=served.TOOLS, stop='"arg')
            assert (stopped.message.content, stopped.finish_reason) == ('<c>{"name": "go", ', "stop")
            assert httpx.get(str(client.base_url.join("/is_sleeping")), trust_env=False).status_code == 404
