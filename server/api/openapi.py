"""OpenAPI descriptions for the routes that read their own bodies."""

import base64
from typing import Any

from PIL import Image

from pipelines.catalog.compression import compress
from pipelines.catalog.tasks import Output
from server.api import events, problems
from server.api.replies import media_types
from server.api.schemas import Body, Img2Img, Img2Vid, Reply, Txt2Img, Upscale

_ERRORS = {
    400: "The body is not JSON or multipart",
    413: "The body is too large",
    422: "A field is not valid",
    429: "The queue is full",
    500: "The picture failed",
    503: "No worker can start",
    507: "The device ran out of memory",
}


def _square(colour: str, background: str) -> str:
    picture = Image.new("RGB", (64, 64), background)
    picture.paste(colour, (16, 16, 48, 48))
    return base64.b64encode(compress(picture, Output())).decode()


_IMAGE, _MASK = _square("blue", "white"), _square("white", "black")
_EXAMPLES: dict[type[Body], dict[str, dict[str, Any]]] = {
    Txt2Img: {
        "Plain": {"prompt": "a red circle"},
        "Chosen settings": {
            "prompt": "a (green:1.2) triangle on black",
            "negative_prompt": "blurry",
            "sampler": "dpm++2m",
            "steps": 15,
            "seed": 42,
            "count": 2,
        },
        "Hires fix": {"prompt": "a blue square", "hires": {"scale": 1.5, "steps": 10}},
    },
    Img2Img: {
        "Redraw": {"prompt": "a red square", "image": _IMAGE, "strength": 0.9},
        "Inpaint": {"prompt": "a red circle", "image": _IMAGE, "mask": _MASK, "strength": 1},
    },
    Img2Vid: {"Plain": {"image": _IMAGE}, "Short": {"image": _IMAGE, "frames": 14, "motion": 60}},
    Upscale: {"Plain": {"image": _IMAGE}, "Twice": {"image": _IMAGE, "repeats": 2}},
}


def _self_contained(schema: dict[str, Any]) -> Any:
    """A schema's `$defs` cannot be referred to from inside an OpenAPI document."""
    definitions = schema.pop("$defs", {})

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(inline, node))
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inline(definitions[node["$ref"].rpartition("/")[2]])
        return {key: inline(value) for key, value in node.items()}

    return inline(schema)


def describe(body: type[Body]) -> dict[str, Any]:
    """Arguments for a route's decorator."""
    schema = _self_contained(body.model_json_schema())
    examples = {name: {"value": value} for name, value in _EXAMPLES[body].items()}
    file = {"type": "string", "format": "binary"}
    files = {name: file for name in ("image", "mask", "control_image") if name in body.model_fields}
    content = {
        "application/json": {"schema": schema, "examples": examples},
        "multipart/form-data": {"schema": schema | {"properties": schema["properties"] | files}},
    }
    problem = _self_contained(problems.ProblemDetails.model_json_schema())
    responses: dict[int, dict[str, Any]] = {
        status: {"description": description, "content": {problems.MEDIA_TYPE: {"schema": problem}}}
        for status, description in _ERRORS.items()
    }
    responses[200] = {
        "description": "JSON, or the bare picture (its seed in X-Seed) if Accept names its type",
        "content": {
            media_type: {"schema": file} for media_type in (*media_types(body), events.MEDIA_TYPE)
        },
    }
    return {
        "response_model": Reply,
        "responses": responses,
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
    }
