"""Tools that tests offer."""


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


RUN = tool(
    "run",
    ["command"],
    command={"type": "string", "description": "A line for the shell, such as é <b>"},
    seconds={"type": "integer"},
    quiet={"type": "boolean"},
    paths={"type": "array", "items": {"type": "string"}},
    label={"anyOf": [{"type": "string"}, {"type": "null"}]},
)
NOW = tool("now")
