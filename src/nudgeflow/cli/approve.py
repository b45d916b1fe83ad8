"""`nudgeflow approve`."""

import argparse
import getpass
from typing import Any

from nudgeflow.cli.run import add_set_option
from nudgeflow.system.errors import InputError

MAX_CHARACTERS = 500  # MLflow limits a version's description, which quotes the name and the reason
EXAMPLES = """With gate.require_approval, a model that passes the gate is registered and waits for this command.

examples:
  nudgeflow approve
  nudgeflow approve 7 --by release-team
  nudgeflow approve 7 --decline "answers in the wrong language\""""


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("approve", help="promote or decline a version that awaits approval", epilog=EXAMPLES)
    parser.add_argument("version", metavar="VERSION", nargs="?", help="needed only if several are waiting")
    parser.add_argument("--decline", metavar="REASON", help="keep the champion, and record why")
    parser.add_argument("--by", metavar="NAME", help="who decides; by default git's user.email, or your login")
    add_set_option(parser)
    parser.set_defaults(handler=_approve)


def _approve(arguments: argparse.Namespace) -> None:
    from nudgeflow.config.loading import parse_settings, read_params
    from nudgeflow.tracking.notify import notify
    from nudgeflow.workspace.repository import Workspace

    workspace = Workspace.enter()
    settings = parse_settings(read_params(workspace.params, arguments.overrides))
    person = _one_line("--by", arguments.by) or workspace.git("config", "user.email") or _login()
    objection = _one_line("--decline", arguments.decline)
    from nudgeflow.tracking.approval import approve, decline
    from nudgeflow.tracking.registry import Registry

    registry = Registry(workspace, settings.tracking.model_name)
    if objection:
        version = decline(registry, arguments.version, person, objection)
    else:
        version = approve(registry, arguments.version, person)
    text = f"{registry.name}, version {version.version}. {version.tags['reason']}"
    print(text, "The champion stays." if objection else f"It is now models:/{registry.name}@champion.", sep="\n")
    model = {"name": registry.name, "version": int(version.version), "weights_sha256": version.tags["weights_sha256"]}
    notify(settings.notify, "kept" if objection else "promoted", text, {"model": model, "reviewed_by": person})


def _one_line(option: str, text: str | None) -> str | None:
    if text is None:
        return None
    line = " ".join(text.split())
    if not 0 < len(line) <= MAX_CHARACTERS:
        raise InputError(f"{option} has {len(line)} characters. Give it 1 to {MAX_CHARACTERS}.")
    return line


def _login() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        raise InputError("There is no name to record with this decision. Give one with --by NAME.") from None
