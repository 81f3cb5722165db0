"""A call's arguments, validated and converted by its tool's JSON schema."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, NotRequired, Union

from pydantic import AfterValidator, ConfigDict, Field, FiniteFloat, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

_SCALARS: dict[str, Any] = {
    "string": Annotated[str, Field(coerce_numbers_to_str=True)],
    "integer": int,
    "number": int | FiniteFloat,  # 2 stays 2
    "boolean": bool,
    "null": type(None),
}
_BOUNDS = {"minimum": "ge", "maximum": "le", "exclusiveMinimum": "gt", "exclusiveMaximum": "lt"}
_DEEPEST = 8  # a schema may refer to itself. Below that, any value passes
_MOST_PROBLEMS = 5


class Arguments:
    def __init__(self, parameters: Mapping[str, Any] | None) -> None:
        self._schema = {**(parameters or {}), "type": "object"}
        self._adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(self._type(self._schema, _DEEPEST))

    def converted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Raises a ValueError that the model can read."""
        try:
            return self._adapter.validate_python(arguments)
        except ValidationError as error:
            problems = error.errors()
        # Models write null for a parameter that they mean to leave out.
        required = self._schema.get("required") or ()
        unset = {p["loc"][0] for p in problems if p["loc"] and arguments.get(str(p["loc"][0]), 0) is None}
        if unset := unset.difference(required):
            return self.converted({name: value for name, value in arguments.items() if name not in unset})
        lines = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in problems[:_MOST_PROBLEMS])
        raise ValueError("; ".join(lines))

    def _type(self, schema: Any, depth: int) -> Any:
        if not isinstance(schema, Mapping) or not depth:
            return Any
        if reference := schema.get("$ref"):
            definitions = self._schema.get("$defs") or self._schema.get("definitions") or {}
            return self._type(definitions.get(reference.rpartition("/")[2]), depth - 1)
        if choices := schema.get("anyOf") or schema.get("oneOf"):
            kinds = [self._type(choice, depth - 1) for choice in choices]
        else:
            names = schema.get("type")
            kinds = [self._named(name, schema, depth) for name in (names if isinstance(names, list) else [names])]
        kind = Union[tuple(kinds)]  # type: ignore[valid-type] # noqa: UP007
        if allowed := [schema["const"]] if "const" in schema else schema.get("enum"):
            kind = Annotated[kind, AfterValidator(partial(_among, allowed))]
        return Union[kind, None] if schema.get("nullable") else kind  # noqa: UP007

    def _named(self, name: Any, schema: Mapping[str, Any], depth: int) -> Any:
        inner = partial(self._type, depth=depth - 1)
        if name == "array" and (items := schema.get("prefixItems")):
            return Annotated[tuple[tuple(map(inner, items))], AfterValidator(list)]  # type: ignore[misc]
        if name == "array":
            return list[inner(schema.get("items"))]  # type: ignore[misc]
        if name == "object" and (properties := schema.get("properties")):
            required = schema.get("required") or ()
            fields = {key: inner(of) if key in required else NotRequired[inner(of)] for key, of in properties.items()}
            config = ConfigDict(extra="forbid" if schema.get("additionalProperties") is False else "allow")
            return with_config(config)(TypedDict("object", fields))  # type: ignore[operator]
        if name == "object":
            return dict[str, inner(schema.get("additionalProperties"))]  # type: ignore[misc]
        bounds: dict[str, Any] = {
            ours: schema[key] for key, ours in _BOUNDS.items() if type(schema.get(key)) in (int, float)
        }
        if name in ("integer", "number") and bounds:
            return Annotated[_SCALARS[name], Field(**bounds)]
        return _SCALARS.get(name, Any)


def _among(allowed: list[Any], value: Any) -> Any:
    if value not in allowed:
        raise ValueError(f"it must be one of {allowed}")
    return value
