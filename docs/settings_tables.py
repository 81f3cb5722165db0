"""Rewrites the tables at the end of docs/settings.md from the typed settings: python docs/settings_tables.py"""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from dsrlhf.config.loading import fields
from dsrlhf.config.stages import PPOSettings, SFTSettings

PAGE = Path(__file__).with_name("settings.md")
MARKER = "<!-- The rest of this page is written by settings_tables.py. -->\n"


def row(key: str, field: FieldInfo) -> str:
    if field.is_required() or field.default in (None, []):
        shown = "required" if field.is_required() else ""
    else:
        shown = f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"
    options = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    choices = f". One of {', '.join(f'`{option}`' for option in options)}" if len(options) > 1 else ""
    return f"| `{key}` | {shown} | {field.description}{choices} |\n"


def page() -> str:
    supervised, ppo = (
        {key: row(key, field) for key, field in fields(kind).items()} for kind in (SFTSettings, PPOSettings)
    )
    shared = {key: line for key, line in supervised.items() if ppo.get(key) == line}
    text = PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER
    for title, rows in (("Every stage", shared), ("`sft` and `train-rm`", supervised), ("`ppo`", ppo)):
        own = [line for key, line in rows.items() if rows is shared or key not in shared]
        text += f"\n## {title}\n\n| Key | Default | Meaning |\n| --- | --- | --- |\n{''.join(own)}"
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
