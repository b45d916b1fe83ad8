"""The model that training starts from. It is apart from the `start` stage, whose code does not shape training."""

from nudgeflow.config.model import ModelSettings
from nudgeflow.models.loading import located
from nudgeflow.pipeline.context import Context


def starting_model(context: Context) -> ModelSettings:
    model = context.settings.model
    if (start := context.trained("start")) is None:
        return model
    # Relative, since a checkpoint records it and may be resumed where the workspace has another path.
    folder = (start / "model").relative_to(context.pipeline.workspace.root)
    return located(model, folder).model_copy(update={"lora": model.lora})
