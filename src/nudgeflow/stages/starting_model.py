"""The model that training starts from. It is apart from the `start` stage, whose code does not shape training."""

from nudgeflow.config.model import ModelSettings
from nudgeflow.models.loading import located
from nudgeflow.pipeline.context import Context


def starting_model(context: Context) -> ModelSettings:
    model = context.settings.model
    if (folder := context.start_model) is None:
        return model
    return located(model, folder).model_copy(update={"lora": model.lora})
