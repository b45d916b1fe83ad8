"""The Prefect automation that starts a run when someone says that there is new data."""

from uuid import UUID

from prefect import get_client
from prefect.events.actions import RunDeployment
from prefect.events.schemas.automations import AutomationCore, EventTrigger

NEW_DATA = "nudgeflow.new-data"
EDITABLE = AutomationCore.model_fields.keys() - {"owner_resource"}  # the server refuses any other field


def provide_trigger(model: str, deployment: UUID) -> None:
    """One that is there keeps its trigger and its switch, which an operator may have edited."""
    name = f"{NEW_DATA}.{model}"
    # It waits its turn: a run that is under way has fetched its data already.
    run = RunDeployment(source="selected", deployment_id=deployment, parameters={"wait": True}, job_variables=None)
    with get_client(sync_client=True) as client:
        if not (found := client.read_automations_by_name(name)):
            trigger = EventTrigger(expect={NEW_DATA}, match={"prefect.resource.id": f"nudgeflow.{model}"})
            client.create_automation(AutomationCore(name=name, trigger=trigger, actions=[run]))
        for automation in found:
            for action in automation.actions:
                if isinstance(action, RunDeployment):
                    action.deployment_id = deployment
            editable = automation.model_dump(include=EDITABLE)
            client.update_automation(automation.id, AutomationCore(**editable))
