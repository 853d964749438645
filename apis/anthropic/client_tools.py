"""Tools that a client runs but only names, since Claude knows them. Others need a schema."""

from tokenlane.pipeline.json_object import Json


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


def _function(description: str, properties: Json, required: list[str]) -> Json:
    schema = {"type": "object", "properties": properties, "required": required}
    return {"description": description, "input_schema": schema}


def _file_tool(description: str, commands: list[str], required: list[str], **more: Json) -> Json:
    properties = {
        "command": {"type": "string", "enum": ["view", "create", "str_replace", *commands]},
        "path": _text("Of the file or directory."),
        "view_range": {
            "type": "array",
            "items": {"type": "integer"},
            "description": "For view: the first and last line, from 1.",
        },
        "file_text": _text("For create: the whole content."),
        "old_str": _text("For str_replace: text that occurs exactly once."),
        "new_str": _text("The new text."),
        "insert_line": {"type": "integer", "description": "For insert: after this line."},
    }
    return _function(description, properties | more, required)


_EDITS = "Views, creates and edits text files."
_INSERTED = _text("For insert: the new text.")
_BASH = _function(
    "Runs a command in a bash session that keeps its state between calls.",
    {
        "command": _text("The command line."),
        "restart": {"type": "boolean", "description": "Start a new session instead."},
    },
    [],
)
_UNDOING_EDITOR = _file_tool(_EDITS, ["insert", "undo_edit"], ["command", "path"])

# By `type`: the fields that a custom tool would have.
CLIENT_TOOLS = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "text_editor_20241022": _UNDOING_EDITOR,
    "text_editor_20250124": _UNDOING_EDITOR,
    "text_editor_20250429": _file_tool(_EDITS, ["insert"], ["command", "path"]),
    "text_editor_20250728": _file_tool(
        _EDITS, ["insert"], ["command", "path"], insert_text=_INSERTED
    ),
    "memory_20250818": _file_tool(
        "Keeps notes between conversations, as files under /memories. View that directory first.",
        ["insert", "delete", "rename"],
        ["command"],
        insert_text=_INSERTED,
        old_path=_text("For rename: the path now."),
        new_path=_text("For rename: the path afterwards."),
    ),
}
