"""A call's arguments, against the `jsonschema` library and against pydantic on the function's own types."""

import random
from typing import Any, Literal

import jsonschema
import pydantic
import pytest
from transformers.utils import get_json_schema

from dsrlhf.envs.arguments import Arguments

VALUES = [0, 3, -1, 2.0, 0.5, "12", "0.5", "false", "yes", "a", "", True, False, None, [], [1, "2"], ["a", 1], {}]
VALUES += [{"k": "1"}, {"x": "4", "kids": [{"x": 1.0}]}, {"x": "a"}]
TYPES = [int, float, bool, str, list[int], dict[str, int], tuple[str, int], int | None, int | str, Literal["a", "b"]]
TYPES += [list[int] | int, list, dict, Any]


class Node(pydantic.BaseModel):
    x: int = pydantic.Field(ge=0)
    kids: list["Node"] = []


def converted(schema, value):
    try:
        return Arguments(schema).converted({"value": value})
    except ValueError:
        return None


@pytest.mark.parametrize("kind", TYPES, ids=str)
def test_a_functions_schema_converts_as_its_types_do(kind):
    def work(value: kind):
        """Works.

        Args:
            value: Any.
        """

    schema = get_json_schema(work)["function"]["parameters"]
    adapter = pydantic.TypeAdapter(kind, config=pydantic.ConfigDict(coerce_numbers_to_str=True))
    for value in VALUES:
        try:
            wanted = {"value": adapter.dump_python(adapter.validate_python(value), mode="json")}
        except pydantic.ValidationError:
            wanted = None
        assert converted(schema, value) == wanted, value


def test_what_an_mcp_servers_schema_allows_stays_and_what_is_converted_fits_it():
    draw = random.Random(0)
    for kind in [*TYPES, Node, list[Node], Node | None]:
        schema = pydantic.create_model("work", value=(kind, ...)).model_json_schema()
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        for value in [*VALUES, *(draw.sample(VALUES, 2) for _ in range(10))]:
            found = converted(schema, value)
            assert found == {"value": value} if is_valid({"value": value}) else found is None or is_valid(found)
