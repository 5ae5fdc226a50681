"""The JSON documents of the API."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

Length = Annotated[int, Field(ge=0, le=2**63 - 1)]


class RequestInput(BaseModel):
    name: str
    shape: list[Length] = Field(max_length=32)
    datatype: str
    parameters: dict[str, Any] | None = None
    data: Any = Field(None, description="Flat or nested. Left out where parameters has binary_data_size.")


class RequestOutput(BaseModel):
    name: str
    parameters: dict[str, Any] | None = None


class InferRequest(BaseModel):
    id: str | None = None
    parameters: dict[str, Any] | None = None
    inputs: list[RequestInput]
    outputs: list[RequestOutput] | None = None


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class ResponseOutput(TensorMetadata):
    parameters: dict[str, Any] | None = None
    data: list[Any] | None = None


class InferResponse(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[ResponseOutput]


class Prediction(BaseModel):
    index: int
    label: str | None
    score: float


class Predictions(BaseModel):
    model_name: str
    predictions: list[Prediction]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class RepositoryRequest(BaseModel):
    ready: bool = False
    parameters: dict[str, Any] | None = None


class RepositoryEntry(BaseModel):
    name: str
    version: str
    state: str
    reason: str


class Error(BaseModel):
    error: str


def inline_schema(model: type[BaseModel]) -> dict[str, Any]:
    """The model's JSON schema with no references, for a body that FastAPI does not parse itself."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})

    def expand(node: Any) -> Any:
        if isinstance(node, list):
            return [expand(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return expand(definitions[node["$ref"].rpartition("/")[2]])
        return {key: expand(value) for key, value in node.items()}

    return dict(expand(schema))
