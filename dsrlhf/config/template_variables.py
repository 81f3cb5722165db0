"""Variables for a chat template, as settings give them."""

import json
from typing import Annotated, Any

from pydantic import AfterValidator, Field

KEY = "data.chat_template_kwargs"


def typed(value: Any) -> Any:
    """Settings and tables hold text, and to a template the text "false" is true."""
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value.lower() if value in ("True", "False", "TRUE", "FALSE") else value)
    except (ValueError, RecursionError):
        return value
    return parsed if isinstance(parsed, bool | int) else value


TemplateVariables = Annotated[
    dict[str, Annotated[Any, AfterValidator(typed)]],
    Field(description="A variable for the chat template, such as `enable_thinking`. A row's own wins"),
]
