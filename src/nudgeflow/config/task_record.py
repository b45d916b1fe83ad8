"""How a model is asked: the record that is stored beside its weights, and goes wherever they go."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from nudgeflow.config.environment import ToolsEnvironment
from nudgeflow.config.forms import Calibration, Form
from nudgeflow.config.model import PromptTemplate
from nudgeflow.errors import InputError
from nudgeflow.problem import Message
from nudgeflow.redaction import without_passwords
from nudgeflow.system.files import write_json

TASK_FILE = "task.json"
FORMAT = 2
ASKING_ROLES = ("prompt", "title", "context", "system", "history", "tools", "choices", "starter_code")
IMPORTED_ROOM = 1024  # tokens, for a model that comes with no limit of its own


class TaskRecord(BaseModel, frozen=True):
    """The chat template holds the system prompt and the fixed text, and config.json the precision."""

    format: int = FORMAT
    max_new_tokens: int
    prompt_template: str | None = None
    roles: dict[str, dict[Any, Any]] = {}  # for each dataset, the columns that have a part in the prompt
    environment: ToolsEnvironment | None = None
    abstain_below: float | None = None
    imported: bool = False  # it was trained elsewhere, so it is also scored in the form of the task at hand
    # The rest comes from the training rows, so an imported model lacks it.
    columns: list[str] | None = None  # all that those rows had
    prompt_columns: list[str] = []  # whose cells make the prompt, with an empty line between
    context_columns: list[str] = []  # whose cells follow it
    adds_text: bool = False  # reading a row adds more than its cells to the prompt, such as lettered options
    tools: list[dict[str, Any]] = []  # those that every request shows
    labels: dict[str, int] = {}  # with the number of rows of each
    form: Form | None = None  # with none, as in format 1, answers are free
    calibration: Calibration = Calibration()

    @classmethod
    def of(cls, settings: Any) -> "TaskRecord":
        """What the settings alone tell."""
        data = settings.data
        return cls(
            max_new_tokens=settings.evaluation.max_new_tokens,
            prompt_template=settings.model.prompt_template,
            roles={name: asking_roles(data.source(name).columns) for name in data.train_names},
            environment=None if settings.gym else settings.environment,
            abstain_below=settings.evaluation.abstain_below,
        )

    @classmethod
    def read(cls, folder: Path) -> "TaskRecord | None":
        if not (path := folder / TASK_FILE).is_file():
            return None
        try:
            record = cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise InputError(
                f"{path} is damaged, or is not nudgeflow's. Export the model again, or remove it."
            ) from error
        if record.format > FORMAT:
            raise InputError(f"{path} was written by a newer nudgeflow. Upgrade.")
        return record

    def write(self, folder: Path) -> None:
        # A label or a field may look like a secret, and must stay as it is.
        form = self.model_dump(mode="json", include={"form"})
        write_json(folder / TASK_FILE, without_passwords(self.model_dump(mode="json", exclude={"form"})) | form)

    def grammar(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> str | None:
        """What the answer to this request is held to. A model that may call a tool is not held."""
        return self.form.grammar(messages) if self.form and not tools else None

    @property
    def template(self) -> PromptTemplate | None:
        return None if self.prompt_template is None else PromptTemplate.parse(self.prompt_template)


def asking_roles(columns: dict[Any, Any]) -> dict[str, Any]:
    return {role: column for role, column in columns.items() if role in ASKING_ROLES}
