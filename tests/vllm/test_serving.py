import json

import httpx
import pytest
import tickets

pytestmark = [pytest.mark.slow, pytest.mark.service]


def test_vllm_serves_the_answers_that_were_scored_and_no_control_route(owned, tmp_path):
    shell = tickets.workspace(tmp_path / "router")
    shell.run()
    rows = tickets.scored_answers(shell)
    with tickets.served(shell, "--set", f"compute.engine={json.dumps(owned.engine.model_dump())}") as client:
        assert client.models.list().data[0].owned_by == "vllm"
        tickets.check_served_answers(client, rows)
        assert httpx.get(str(client.base_url.join("/is_sleeping")), trust_env=False).status_code == 404
