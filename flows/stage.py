"""One attempt at one stage, as a worker of a pool runs it."""

from prefect import State, flow
from prefect.states import Cancelled, Completed, Failed

from nudgeflow.executors.pool.job import JOB, RESULT
from nudgeflow.executors.pool.pools import STAGE_FLOW
from nudgeflow.executors.pool.probe import PROBE, answer_probe
from nudgeflow.executors.pool.storage import Storage
from nudgeflow.executors.pool.worker import do_job


@flow(name=STAGE_FLOW, persist_result=False)
def stage(storage: str, folder: str) -> State:
    """Run the stage that the retrain flow has left in a folder of the storage."""
    store = Storage(storage)
    if asked := store.read(f"{folder}/{PROBE}"):
        store.write(f"{folder}/{RESULT}", answer_probe(asked))
        return Completed(message="`doctor` has checked this worker.")
    if JOB not in store.names(folder):
        return Cancelled(message=f"{storage} has no such job: it was given up, or this worker sees another store.")
    result = do_job(store, folder)
    store.write(f"{folder}/{RESULT}", result.model_dump())
    if result.status == 0:
        return Completed()
    return Failed(message=result.reply.message if result.reply else f"The stage ended with status {result.status}.")
