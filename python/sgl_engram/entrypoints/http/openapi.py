"""The OpenAPI description, made from the table of routes and the structs that check their bodies."""

import re
from collections.abc import Iterable, Sequence

import msgspec

from sgl_engram import __version__
from sgl_engram.entrypoints.dialects.anthropic_request import MessagesRequest
from sgl_engram.entrypoints.dialects.chat_completions_request import ChatCompletionRequest
from sgl_engram.entrypoints.dialects.fields import SHARED_FIELDS, RenamedSampling
from sgl_engram.entrypoints.dialects.responses_request import ResponsesRequest
from sgl_engram.entrypoints.dialects.thinking import ThinkingFields
from sgl_engram.entrypoints.http.access import Access
from sgl_engram.entrypoints.http.openai_completions import CompletionRequest
from sgl_engram.entrypoints.http.tokenizing import DetokenizeRequest, TokenizeRequest
from sgl_engram.frontend.admin import requests as admin
from sgl_engram.frontend.replies import Json
from sgl_engram.frontend.requests import Prompt, SamplingOptions, Streaming

_Shared = msgspec.defstruct(
    "SharedFields",
    [(each.name, each.type, None) for each in msgspec.structs.fields(Prompt) if each.name in SHARED_FIELDS],
)
_SAMPLING = (SamplingOptions, RenamedSampling, _Shared)
_CHAT = (*_SAMPLING, ThinkingFields)
# A body has the fields of all its structs. Only the first can require any.
BODIES: dict[str, Sequence[type]] = {
    "/generate": (Streaming, Prompt),
    "/tokenize": (TokenizeRequest,),
    "/detokenize": (DetokenizeRequest,),
    "/v1/completions": (CompletionRequest, *_SAMPLING),
    "/v1/chat/completions": (ChatCompletionRequest, *_CHAT),
    "/v1/responses": (ResponsesRequest, *_CHAT),
    "/v1/responses/input_tokens": (ResponsesRequest, ThinkingFields),
    "/v1/messages": (MessagesRequest, *_CHAT),
    "/v1/messages/count_tokens": (MessagesRequest, ThinkingFields),
    "/abort_request": (admin.AbortRequest,),
    "/pause_generation": (admin.PauseRequest,),
    "/update_weights_from_disk": (admin.DiskUpdate,),
    "/init_weights_update_group": (admin.InitGroupRequest,),
    "/destroy_weights_update_group": (admin.DestroyGroupRequest,),
    "/update_weights_from_distributed": (admin.GroupUpdate,),
    "/begin_weight_update": (admin.BeginUpdateRequest,),
    "/update_weight_version": (admin.VersionChange,),
    "/start_profile": (admin.ProfileRequest,),
}
_KEYS = {"bearer": {"type": "http", "scheme": "bearer"}, "key": {"type": "apiKey", "in": "header", "name": "x-api-key"}}


def describe(routes: Iterable[tuple[str, str, Access, object]]) -> Json:
    structs = list(dict.fromkeys(struct for body in BODIES.values() for struct in body))
    references, schemas = msgspec.json.schema_components(structs, ref_template="#/components/schemas/{name}")
    by_struct = {struct: schemas[each["$ref"].rpartition("/")[2]] for struct, each in zip(structs, references)}
    paths: Json = {}
    for names, methods, access, _ in routes:
        body = [by_struct[struct] for struct in BODIES.get(names.split()[0], ())]
        for name in names.split():
            path = re.sub(r":\w+}", "}", name)  # Starlette's converters
            for method in methods.lower().split():
                paths.setdefault(path, {})[method] = _operation(path, access, body if method in ("post", "put") else [])
    return {
        "openapi": "3.1.0",
        "info": {"title": "sgl-engram", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _KEYS},
    }


def _operation(path: str, access: Access, body: list[Json]) -> Json:
    operation: Json = {
        "tags": [access.name.lower()],
        "security": [] if access is Access.OPEN else [{name: []} for name in _KEYS],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", path)
        ],
        "responses": {"200": {"description": "Success"}, "default": {"description": "`error.message` has the cause"}},
    }
    if body:
        properties = {name: schema for struct in reversed(body) for name, schema in struct["properties"].items()}
        schema = {"type": "object", "properties": properties, "required": body[0]["required"]}
        operation["requestBody"] = {"content": {"application/json": {"schema": schema}}}
    return operation
