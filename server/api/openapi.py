"""OpenAPI descriptions for the routes that read their own bodies."""

import base64
from collections.abc import Mapping
from typing import Any

from PIL import Image

from pipelines.media.image_files import encode_image
from pipelines.request.params import Body, Img2Img, Img2Vid, Txt2Img, Upscale
from pipelines.tasks import OutputOptions
from server.api.errors import PROBLEM_MEDIA_TYPE
from server.api.responses import EVENT_STREAM, media_types
from server.api.schemas import Parameters, Reply
from server.problems import ProblemDetails

_FILE = {"type": "string", "format": "binary"}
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
    return base64.b64encode(encode_image(picture, OutputOptions())).decode()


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
    Parameters: {"Plain": {"image": _IMAGE}},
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


def _content(body: type[Body]) -> dict[str, Any]:
    schema = _self_contained(body.model_json_schema())
    examples = {name: {"value": value} for name, value in _EXAMPLES[body].items()}
    files = {
        name: _FILE for name in ("image", "mask", "control_image") if name in body.model_fields
    }
    return {
        "application/json": {"schema": schema, "examples": examples},
        "multipart/form-data": {"schema": schema | {"properties": schema["properties"] | files}},
    }


def _described(content: dict[str, Any]) -> dict[str, Any]:
    problem = _self_contained(ProblemDetails.model_json_schema())
    responses = {
        status: {"description": description, "content": {PROBLEM_MEDIA_TYPE: {"schema": problem}}}
        for status, description in _ERRORS.items()
    }
    return {
        "responses": responses,
        "openapi_extra": {"requestBody": {"required": True, "content": content}},
    }


def describe_body(body: type[Body]) -> dict[str, Any]:
    """Arguments for a route's decorator, as the next two give."""
    return _described(_content(body))


def describe(body: type[Body]) -> dict[str, Any]:
    described = describe_body(body)
    described["responses"][200] = {
        "description": "JSON, or the bare picture (its seed in X-Seed) if Accept names its type",
        "content": {
            media_type: {"schema": _FILE} for media_type in (*media_types(body), EVENT_STREAM)
        },
    }
    return described | {"response_model": Reply}


def describe_any(kinds: Mapping[str, type[Body]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for kind, body in kinds.items():
        for media_type, each in _content(body).items():
            each["schema"]["properties"]["kind"] = {"const": kind}
            content.setdefault(media_type, {"schema": {"anyOf": []}})["schema"]["anyOf"].append(
                each["schema"]
            )
    content["application/json"]["examples"] = _content(Txt2Img)["application/json"]["examples"]
    return _described(content)
