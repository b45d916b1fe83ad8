"""The work pools and the deployments on them, as the Prefect server has them."""

from contextlib import suppress
from typing import Any
from uuid import UUID

from jsonpatch import JsonPatch, JsonPatchException, JsonPointerException
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import VariableCreate, VariableUpdate, WorkPoolCreate, WorkPoolUpdate
from prefect.client.schemas.objects import WorkerStatus
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound

from nudgeflow.config.executor import PoolType, runs_model
from nudgeflow.config.settings import Settings
from nudgeflow.errors import FatalError, InputError
from nudgeflow.executors.base import require_servers
from nudgeflow.executors.pool.job_templates import job_template

STAGE_FLOW = "nudgeflow-stage"
REGISTRY_LIMIT = "nudgeflow-registry"


def stage_pools(settings: Settings) -> list[str]:
    return list(dict.fromkeys([settings.executor.pool.cpu, settings.executor.pool.gpu]))


def pool_of(settings: Settings, stage: str) -> str:
    return settings.executor.pool.gpu if runs_model(stage) else settings.executor.pool.cpu


def worker_command(settings: Settings, pool: str) -> str:
    command = f"prefect worker start --pool {pool} --type {settings.executor.pool.type}"
    # Two stages would fight over one machine's GPUs. A cluster does its own placing.
    shares_gpus = pool == settings.executor.pool.gpu and settings.executor.pool.type != "kubernetes"
    return f"{command} --limit 1" if shares_gpus else command


def provide_pool(client: SyncPrefectClient, name: str, kind: PoolType) -> None:
    """Make the pool, or renew its job template. An operator's edits to either are kept."""
    template = job_template(kind)
    with suppress(ObjectAlreadyExists):  # not asked beforehand, as a worker that is starting makes its pool too
        client.create_work_pool(WorkPoolCreate(name=name, type=kind, base_job_template=template))
    _check_type(client, name, kind)
    pool = client.read_work_pool(name)
    # What the last `deploy` wrote tells the operator's edits from an older release's template.
    record = f"nudgeflow-template-{pool.id}"
    written = client.read_variable_by_name(record)
    edits = JsonPatch.from_diff(written.value, pool.base_job_template) if written else JsonPatch([])
    try:
        client.update_work_pool(name, WorkPoolUpdate(base_job_template=edits.apply(template)))
    except (JsonPatchException, JsonPointerException) as error:
        raise InputError(
            f"The edits to the job template of {name} do not fit this release's ({error}). They are: {edits}. "
            f"Run `prefect variable unset {record}`, deploy again, and repeat them."
        ) from error
    if written:
        client.update_variable(VariableUpdate(name=record, value=template))
    else:
        client.create_variable(VariableCreate(name=record, value=template))


def job_namespace(client: SyncPrefectClient, pool: str, variables: dict[str, Any]) -> str:
    """The Kubernetes namespace that the job variables name, or else the pool's default."""
    if namespace := variables.get("namespace"):
        return str(namespace)
    return str(client.read_work_pool(pool).base_job_template["variables"]["properties"]["namespace"]["default"])


def stage_deployment(client: SyncPrefectClient, settings: Settings, pool: str) -> UUID:
    try:
        _check_type(client, pool, settings.executor.pool.type)
        return client.read_deployment_by_name(f"{STAGE_FLOW}/{pool}").id
    except ObjectNotFound:
        raise InputError(f"The work pool {pool} is not set up. Run `nudgeflow deploy` with these settings.") from None


def has_workers(client: SyncPrefectClient, pool: str) -> bool:
    return any(worker.status == WorkerStatus.ONLINE for worker in client.read_workers_for_work_pool(pool))


def check_pools(settings: Settings) -> str:
    require_servers()
    with get_client(sync_client=True) as client:
        if client.api_healthcheck():
            raise FatalError("Prefect does not answer, so its pools cannot be checked. Check PREFECT_API_URL.")
        for pool in stage_pools(settings):
            stage_deployment(client, settings, pool)
            if client.read_work_pool(pool).is_paused:
                raise FatalError(f"The work pool {pool} is paused. Run `prefect work-pool resume {pool}`.")
            if not has_workers(client, pool):
                raise FatalError(f"The work pool {pool} has no worker. Run `{worker_command(settings, pool)}`.")
    return f"{settings.executor.pool.type} workers are online for {' and '.join(stage_pools(settings))}"


def _check_type(client: SyncPrefectClient, pool: str, kind: PoolType) -> None:
    if (found := client.read_work_pool(pool).type) != kind:
        raise InputError(
            f"The work pool {pool} is of type {found}, not {kind}. Change executor.pool.type, "
            f"or run `prefect work-pool delete {pool}` and `nudgeflow deploy`."
        )
