"""Tables for people, and the summary that closes a run."""

from collections.abc import Iterable, Sequence
from typing import Any

from nudgeflow.report.formats import score_with_interval, verdicts


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Plain aligned text: it is never wrapped or cut, and reads the same in a log."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in (header, ["-" * width for width in widths], *lines[1:]):
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
    print()


def print_summary(summary: dict[str, Any]) -> None:
    print()
    print_table(
        ["stage", "status", "attempts", "seconds"],
        [[s["name"], s["status"], str(s["attempts"]), f"{s['seconds']:.1f}"] for s in summary["stages"]],
    )
    for name, scored in summary["evaluation"].items():
        _print_set(name, scored)
    for note in summary["notes"]:
        print(f"Note: {note}")
    _print_verdict(summary)


def _print_set(name: str, scored: dict[str, Any]) -> None:
    from nudgeflow.evaluation.intervals import format_difference  # only now, as it needs numpy

    sampled = list(scored["models"]["final"]["sampled"])
    rows = []
    for model, figures in scored["models"].items():
        difference = scored["final_minus"].get(model)
        rows.append(
            [
                model,
                score_with_interval(figures),
                format_difference(difference) if difference else "",
                str(figures["problems"]),
                f"{figures['mean_tokens']:.0f}",
                f"{figures['truncated']:.0%}",
                *(score_with_interval(figures["sampled"].get(measure)) for measure in sampled),
            ]
        )
    title = f"{name} (out of distribution)" if scored.get("distribution") == "out" else name
    header = [title, f"{scored['metric']} % [95%]", "gain of the new model", "problems", "tokens", "truncated"]
    print_table([*header, *sampled], rows)


def _print_verdict(summary: dict[str, Any]) -> None:
    name, version = summary["model"]["name"], summary["model"]["version"]
    gate, aliases = summary["gate"], summary["aliases"] or {}
    if summary["stages"][-1]["status"] == "cached":
        print(f"Nothing new to register: this model is version {version} of {name}.")
        print(gate["reason"] if summary["aliases"] is not None else f"The gate said at the time: {gate['reason']}")
    else:
        print(*verdicts(summary)[:-1], gate["reason"], sep="\n")
        if gate["decision"] == "promoted":
            print(f"Registered as version {version}, now models:/{name}@champion.")
        elif gate["awaiting_approval"]:
            print(f"Registered as version {version}. `nudgeflow approve {version}` promotes it.")
        else:
            alias = f"now models:/{name}@challenger" if gate["is_challenger"] else "with no alias"
            print(f"Registered as version {version}, {alias}.")
            print(f"To promote it all the same: nudgeflow promote {version} --reason TEXT")
    if aliases.get("champion", version) != version:
        print(f"The champion is version {aliases['champion']}.")
    if summary["report"]:
        print(f"Report: {summary['report']}")
    print("\nNext:")
    for command, purpose in [
        ("nudgeflow ui", "curves, the data report and the registry"),
        (f"nudgeflow lineage {name}@{version}", "where this model came from"),
        ("nudgeflow data add NAME FILE --append", "new rows, for the next run"),
    ]:
        print(f"  {command:<37}  {purpose}")
