import httpx
import psutil
import pytest
from loopback import free_ports

pytestmark = pytest.mark.slow


def test_ui_serves_mlflow_and_prefect_on_loopback_until_stopped(shell):
    # Not the usual ports, which the browser test may be taking at the same moment.
    first, second = free_ports(2)
    ui = shell.start("nudgeflow", "ui", "--no-browser", f"--mlflow-port={first}", f"--prefect-port={second}")
    try:
        addresses = dict(ui.stdout.readline().strip().split(": ") for _ in range(2))
        for name, address in addresses.items():
            assert address.startswith("http://127.0.0.1:")
            assert name.lower() in httpx.get(address, follow_redirects=True, trust_env=False).text.lower()
        servers = psutil.Process(ui.pid).children(recursive=True)
        listening = [each for server in servers for each in server.net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
    finally:
        ui.terminate()
    shell.finish(ui)
    assert list(addresses) == ["MLflow", "Prefect"]
    assert all(server.status() == psutil.STATUS_ZOMBIE for server in psutil.wait_procs(servers, timeout=5)[1])
