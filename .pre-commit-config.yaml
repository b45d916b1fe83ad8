# The tools come from .venv, so that their versions are the ones in constraints.txt.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: settings-reference
        name: docs/settings.md is current
        entry: make docs
        language: system
        files: ^src/nudgeflow/config/.*\.py$
        pass_filenames: false
      - id: lint
        name: mypy and import-linter
        entry: make lint
        language: system
        types: [python]
        pass_filenames: false
        stages: [pre-push]
default_install_hook_types: [pre-commit, pre-push]
default_stages: [pre-commit]
