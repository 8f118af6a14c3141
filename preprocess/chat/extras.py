"""What a record gives the template beside its turns: tools, documents and variables."""

from typing import NamedTuple

from h5store.errors import RecordError
from h5store.preprocess.chat.sandbox import plain
from h5store.preprocess.chat.turns import Message, as_list, first_given, malformed, parse_json

# Arguments of apply_chat_template that shape the whole rendering, which is h5store's to decide.
_RESERVED = ("messages", "add_generation_prompt", "continue_final_message", "chat_template")
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema")
_COHERE_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}


class Extras(NamedTuple):
    """The arguments of `apply_chat_template` that may differ from one record to the next."""

    tools: list[Message] | None = None
    documents: list[Message] | None = None
    variables: Message | None = None


NO_EXTRAS = Extras()


def read_extras(tools: object, functions: object, documents: object, variables: object) -> Extras:
    """Read the values of a record's columns, each of which may be JSON text or None."""
    if tools is None and functions is None and documents is None and variables is None:
        return NO_EXTRAS
    named = {} if variables is None else _variables(variables)
    columns = normalize_tools(tools, functions), _documents(documents)
    if not named:
        return Extras(*columns) if any(columns) else NO_EXTRAS
    inner = normalize_tools(named.pop("tools", None)), _documents(named.pop("documents", None))
    extras = Extras(columns[0] or inner[0], columns[1] or inner[1], plain(named) or None)
    if (inner[0] or extras.tools, inner[1] or extras.documents) != extras[:2]:
        raise malformed("its tools or documents differ from those among its template variables")
    return extras if any(extras) else NO_EXTRAS


def normalize_tools(tools: object, functions: object = None) -> list[Message] | None:
    """Turn tool schemas, or their JSON text, into a list of dicts; None for no tools.

    Schemas that transformers reads stay as they are written. Those of the hosted APIs, and
    OpenAI's older `functions`, become `{"type": "function", "function": ...}`.
    """
    schemas = [schema for tool in _objects(tools, "tools") for schema in _converted(tool)]
    for function in _objects(functions, "functions") if functions else ():
        schema = wrapped(function)
        if schema not in schemas and function not in schemas:
            schemas.append(schema)
    return schemas or None


def _parsed(value: object, what: str) -> object:
    return parse_json(value.strip() or None, what) if isinstance(value, str) else plain(value)


def _objects(value: object, what: str) -> list[Message]:
    items = [parse_json(item, f"one of the {what}") for item in as_list(_parsed(value, what))]
    objects = [item for item in items if isinstance(item, dict)]
    if len(objects) < len(items):
        raise malformed(f"{what} must be a list of JSON objects, not {value!r:.60}")
    return objects


def _converted(tool: Message) -> list[Message]:
    if "function" in tool:
        return [tool]
    declarations = first_given(tool, "functionDeclarations", "function_declarations")
    if declarations is not None:  # Gemini
        return [_function(one) for one in _objects(declarations, "function declarations")]
    if "name" not in tool and isinstance(tool.get("tools"), list):  # Bedrock's toolConfig
        return normalize_tools(tool["tools"]) or []
    if isinstance(tool.get("toolSpec"), dict):  # Bedrock
        return [_function(tool["toolSpec"])]
    if tool.keys() == {"cachePoint"}:
        return []
    if "input_schema" in tool or "parameter_definitions" in tool:  # Anthropic, Cohere
        return [_function(tool)]
    return [tool]


def _function(tool: Message) -> Message:
    if not isinstance(tool.get("name"), str):
        raise malformed(f"a tool needs a name, not {tool!r:.60}")
    function = {key: tool[key] for key in ("name", "description") if tool.get(key) is not None}
    schema = first_given(tool, *_SCHEMA_KEYS, "parameters_json_schema")
    if isinstance(schema, dict) and schema.keys() == {"json"}:
        schema = schema["json"]
    if tool.get("parameter_definitions") is not None:
        schema = _cohere_schema(tool["parameter_definitions"])
    if schema is not None:
        function["parameters"] = schema
    if tool.get("response") is not None:
        function["return"] = tool["response"]
    return wrapped(function)


def _cohere_schema(definitions: object) -> Message:
    if not isinstance(definitions, dict):
        raise malformed(f"parameter_definitions must map names to objects: {definitions!r:.60}")
    properties = {k: dict(one) for k in definitions for one in _objects(definitions[k], "types")}
    required = [name for name, one in properties.items() if one.pop("required", None)]
    for one in properties.values():
        if str(one.get("type")) in _COHERE_TYPES:
            one["type"] = _COHERE_TYPES[one["type"]]
    return {"type": "object", "properties": properties, "required": required}


def wrapped(function: Message) -> Message:
    return function if "function" in function else {"type": "function", "function": function}


def _documents(value: object) -> list[Message] | None:
    if isinstance(value, str) and value.lstrip()[:1] in "[{":
        value = _parsed(value, "documents")
    documents = [{"text": one} if isinstance(one, str) else one for one in as_list(value)]
    return _objects(documents, "documents") if documents else None


def _variables(value: object) -> Message:
    variables = _parsed(value, "the template's variables")
    if not isinstance(variables, dict | None):
        raise malformed(f"the template's variables must be an object, not {value!r:.60}")
    # A table fills the keys that only other records have with nulls.
    variables = {str(name): one for name, one in (variables or {}).items() if one is not None}
    for name in _RESERVED:
        if variables.pop(name, None):
            raise RecordError(f"a record cannot set the template's {name}", "template variable")
    return variables
