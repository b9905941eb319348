"""The config's JSON Schema, for editors. ``python -m tests.config.schema`` writes it to docs/.

The models describe settings once they are read. A file may also hold what the reader takes care of: a
variable in any value, a blank key, a number where text is meant, and `x-` keys for anchors.
"""

import json
from pathlib import Path

from pydantic.json_schema import GenerateJsonSchema

from gateway.config import Config

PATH = Path(__file__).parents[2] / "docs" / "config.schema.json"

_ANNOTATIONS = ("description", "default")


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema):
        return False


def config_schema():
    schema = Config.model_json_schema(schema_generator=_Generator)
    for model in (schema, *schema["$defs"].values()):
        for name, setting in model["properties"].items():
            may_be_blank = name not in model.get("required", ()) or (model is schema and name == "upstreams")
            model["properties"][name] = _as_written(setting, may_be_blank)
    schema["$defs"]["Variable"] = {"type": "string", "pattern": r"\$\{"}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **schema,
        "title": "Toolway configuration",
        "patternProperties": {"^x-": {"description": "Ignored: a place to keep YAML anchors."}},
    }


def _as_written(setting, may_be_blank=False):
    annotations = {key: setting.pop(key) for key in _ANNOTATIONS if key in setting}
    forms = [
        form for each in setting.get("anyOf") or setting.get("oneOf") or [setting] for form in _forms(each)
    ]
    forms += [{"type": "null"}] if may_be_blank else []
    forms = list({json.dumps(form): form for form in forms}.values())
    return annotations | (forms[0] if len(forms) == 1 else {"anyOf": forms})


def _forms(form):
    if nested := form.get("anyOf") or form.get("oneOf"):
        return [each for branch in nested for each in _forms(branch)]
    if form == {"type": "string"}:
        return [{"type": ["string", "number", "boolean"]}]
    if form.get("type") in ("integer", "number", "boolean") or form.keys() & {"enum", "const"}:
        return [form, {"$ref": "#/$defs/Variable"}]
    for inner in ("items", "additionalProperties"):
        if isinstance(form.get(inner), dict):
            form[inner] = _as_written(form[inner])
    return [form]


if __name__ == "__main__":
    PATH.write_text(json.dumps(config_schema(), indent=2) + "\n")
