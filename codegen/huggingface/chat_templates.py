"""A checkpoint's chat templates as GGUF metadata."""

from pathlib import Path
from typing import Any

from rowloom.codegen.files.metadata import Metadata
from rowloom.codegen.huggingface.json_object import JsonObject
from rowloom.runtime.errors import RowloomError


def chat_templates(folder: Path, options: JsonObject) -> Metadata:
    separate = JsonObject.read(folder / "chat_template.json", optional=True).get("chat_template", [])
    listed: Any = options.get("chat_template", separate)
    if isinstance(listed, list):
        listed = {entry["name"]: entry["template"] for entry in listed}
    named = JsonObject(
        {"default": listed} if isinstance(listed, str) else listed, f"chat_template in {options.origin}"
    )
    templates = {name: named.text(name) for name in named.values}
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    for name, path in (files | {"default": folder / "chat_template.jinja"}).items():
        if path.exists():
            try:
                templates[name] = path.read_text("utf-8-sig")
            except UnicodeDecodeError as error:
                raise RowloomError(f"{path} is not UTF-8; save it as UTF-8") from error
    keys: Metadata = {"tokenizer.chat_template": templates.pop("default")} if "default" in templates else {}
    if templates:
        keys["tokenizer.chat_templates"] = list(templates)
    return keys | {f"tokenizer.chat_template.{name}": template for name, template in templates.items()}
