"""The JSON Schema of a Pydantic model. pydantic is imported only once a model is given."""

from typing import Any


def is_model(given: Any) -> bool:
    return isinstance(given, type) and hasattr(given, "model_json_schema")


def model_schema(model: Any) -> dict[str, Any]:
    return dict(model.model_json_schema())
