"""Runs the checks with Great Expectations, and writes its Data Docs. Only this module pays for importing it."""

import difflib
import html
import json
import logging
import re
from pathlib import Path
from typing import Any

import great_expectations as gx
from great_expectations.data_context.types.base import (
    DataContextConfig,
    InMemoryStoreBackendDefaults,
    ProgressBarsConfig,
)
from great_expectations.expectations.registry import get_expectation_impl, list_registered_expectation_implementations

from nudgeflow.config.data import DataSettings
from nudgeflow.data.checks import Check, Table, dataset_tables, drift_table
from nudgeflow.data.ingest import read_rejects, reject_line
from nudgeflow.data.profile import Profile
from nudgeflow.errors import InputError
from nudgeflow.rewards.base import Grader

EXAMPLES = 3  # rows named in a finding


def validate(
    settings: DataSettings, ingested: Path, output: Path, grader: Grader, champion_profile: dict[str, Any] | None
) -> dict[str, Any]:
    """Write data_docs/, profile.json and rejects.jsonl, and return {"passed", "failures", "warnings", ...}."""
    output.mkdir(parents=True, exist_ok=True)
    context, profile = _context(output / "data_docs"), Profile()
    findings: list[tuple[Check, str]] = []
    solutions = {}
    with (output / "rejects.jsonl").open("wb") as rejects:
        for name in settings.names:
            tables = dataset_tables(settings, ingested, name, grader, profile)
            findings += [finding for table in tables for finding in _run(context, table)]
            frame = tables[0].frame
            solutions[name] = {key: int(count) for key, count in frame["solution_verdict"].value_counts().items()}
            if frame["detail"].count():
                rejects.writelines(reject_line(**reject) for reject in read_rejects(ingested, name))
    if champion_profile and profile.lengths:
        findings += _run(context, drift_table(settings, profile, champion_profile))
    return _write_report(context, findings, output, profile.summary()) | {"solutions": solutions}


def validate_tables(tables: list[Table], output: Path) -> dict[str, Any]:
    """For demonstrations, which have no profile to drift from."""
    context = _context(output / "data_docs")
    return _write_report(context, [finding for table in tables for finding in _run(context, table)], output, {})


def _write_report(
    context: Any, findings: list[tuple[Check, str]], output: Path, profile: dict[str, Any]
) -> dict[str, Any]:
    _build_docs(context)
    # No page uses these 4 MB of tutorials and fonts, which MLflow would keep for every night.
    for pattern in ("images/*.gif", "fonts/*/*.otf"):
        for unused in (output / "data_docs" / "static").glob(pattern):
            unused.unlink()
    (output / "profile.json").write_text(json.dumps(profile))
    failures = [sentence for check, sentence in findings if check.stops]
    warnings = [sentence for check, sentence in findings if not check.stops]
    return {"passed": not failures, "failures": failures, "warnings": warnings}


def _context(docs: Path) -> Any:
    site = {
        "class_name": "SiteBuilder",
        "show_how_to_buttons": False,
        "store_backend": {"class_name": "TupleFilesystemStoreBackend", "base_directory": str(docs.resolve())},
        "site_index_builder": {"class_name": "DefaultSiteIndexBuilder"},
    }
    config = DataContextConfig(
        store_backend_defaults=InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
        data_docs_sites={"nudgeflow": site},
        progress_bars=ProgressBarsConfig(globally=False),
    )
    return gx.get_context(project_config=config, mode="ephemeral")


def _build_docs(context: Any) -> None:
    """Great Expectations puts the values that it observed into its pages as raw HTML, so they are escaped first."""
    store = context.validation_results_store
    for key in store.list_keys():
        outcome = store.get(key)
        for result in outcome.results:
            result.result = _escaped(result.result)
        store.set(key, outcome)
    # It logs a traceback for each expectation that could not be evaluated, which the findings already report.
    logging.getLogger("great_expectations.render").setLevel(logging.CRITICAL)
    context.build_data_docs()


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return html.escape(value) if isinstance(value, str) else value


def _run(context: Any, table: Table) -> list[tuple[Check, str]]:
    name = re.sub(r"[^\w -]", "_", table.name)
    while name in context.data_sources.all():
        name += "_"
    batch = context.data_sources.add_pandas(name).add_dataframe_asset(name).add_batch_definition_whole_dataframe("all")
    expectations = [_expectation(check, index, table) for index, check in enumerate(table.checks)]
    suite = context.suites.add(gx.ExpectationSuite(name, expectations))
    definition = context.validation_definitions.add(gx.ValidationDefinition(name=name, data=batch, suite=suite))
    outcome = definition.run(
        batch_parameters={"dataframe": table.frame},
        result_format={"result_format": "SUMMARY", "partial_unexpected_count": EXAMPLES},
        run_id=gx.RunIdentifier("validate"),
    )
    failed = {result.expectation_config.meta["check"]: result for result in outcome.results if not result.success}
    return [(table.checks[index], _sentence(table, table.checks[index], failed[index])) for index in sorted(failed)]


def _expectation(check: Check, index: int, table: Table) -> Any:
    known = list_registered_expectation_implementations()
    if check.type not in known:
        nearest = difflib.get_close_matches(check.type, known, n=1, cutoff=0)[0]
        raise InputError(f"`data.expectations`: there is no {check.type}. Did you mean {nearest}?")
    column = check.kwargs.get("column")
    if isinstance(column, str) and column not in table.frame and len(table.frame):
        raise InputError(f"`data.expectations`: {table.name} has no column {column!r}. Use: {', '.join(table.frame)}.")
    options: dict[str, Any] = {"meta": {"check": index}, "severity": "critical" if check.stops else "warning"}
    try:
        return get_expectation_impl(check.type)(**check.kwargs | options)
    except (ValueError, TypeError, gx.exceptions.GreatExpectationsError) as error:
        raise InputError(f"`data.expectations`: correct the kwargs of {check.type}. {error}") from None


def _sentence(table: Table, check: Check, outcome: Any) -> str:
    result = outcome.result
    if "element_count" in result and "unexpected_count" in result:
        rows = [table.frame.loc[index] for index in result.get("partial_unexpected_index_list") or []]
        examples = "; ".join(_example(row, check) for row in rows)
        checked = result["element_count"]
        if check.kwargs.get("column") == "solution_verdict":
            checked -= result["missing_count"]
        evidence = f"{result['unexpected_count']:,} of {checked:,}: {examples}"
    elif "observed_value" in result:
        observed = result["observed_value"]
        evidence = f"found {observed.get('values', observed) if isinstance(observed, dict) else observed}"[:200]
    else:
        errors = [info for info in outcome.exception_info.values() if hasattr(info, "get")] or [outcome.exception_info]
        evidence = f"it could not be evaluated: {errors[0].get('exception_message') or 'check its arguments'}"
    return f"{table.name}: {check.finding} ({evidence}). {check.remedy}"


def _example(row: Any, check: Check) -> str:
    return f"{row['place']}: {row['fault']}, {row['detail']}" if check.kwargs.get("column") == "fault" else row["place"]
