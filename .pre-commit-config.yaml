# The tools are those of `make setup`, so a commit is checked by the versions that CI uses.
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
      - id: lint-imports
        name: imports point down
        entry: .venv/bin/lint-imports
        language: system
        files: ^dsrlhf/
        pass_filenames: false
