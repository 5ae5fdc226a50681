"""The JSON documents of the API."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from service.protocol.errors import RequestError

T = TypeVar("T")
Length = Annotated[int, Field(ge=0, le=2**63 - 1)]
# Of a request's inputs, and of its outputs.
MAX_TENSORS = 1024
# Of a body that has no tensors, and of the part of a gRPC message that is no tensor's data.
MAX_DOCUMENT_BYTES = 1 << 20


class RequestInput(BaseModel):
    name: str
    shape: list[Length] = Field(max_length=32, fail_fast=True)
    datatype: str
    parameters: dict[str, Any] | None = None
    data: Any = Field(None, description="Flat or nested. Left out where parameters has binary_data_size.")


class RequestOutput(BaseModel):
    name: str
    parameters: dict[str, Any] | None = None


class InferRequest(BaseModel):
    id: str | None = None
    parameters: dict[str, Any] | None = None
    inputs: list[RequestInput] = Field(max_length=MAX_TENSORS, fail_fast=True)
    outputs: Annotated[list[RequestOutput], Field(max_length=MAX_TENSORS, fail_fast=True)] | None = None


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


class PredictRequest(BaseModel):
    images: list[str] = Field(description="Each is a file in base64, or a base64 data: URI.")


class Detection(Prediction):
    box: list[float] = Field(description="x1, y1, x2, y2 in the upright image's pixels.")
    mask: str | None = Field(None, description="A 1-bit PNG of the image's size, in base64.")
    keypoints: list[list[float]] | None = Field(None, description="x, y and any score of each.")


class PredictResult(BaseModel):
    """The upright image's size, and the keys of the model's task."""

    width: int
    height: int
    predictions: list[Prediction] | None = None
    detections: list[Detection] | None = None
    mask: str | None = Field(None, description="A PNG of class indices, in base64.")
    image: str | None = Field(None, description="A PNG in base64.")
    embedding: list[float] | None = None
    text: str | None = None
    score: float | None = None


class PredictResponse(BaseModel):
    model_name: str
    model_version: str
    task: str
    results: list[PredictResult]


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


class RegionRequest(BaseModel):
    key: str = Field(max_length=256)
    offset: Length = 0
    byte_size: int = Field(ge=1, le=2**63 - 1)


class RegionStatus(RegionRequest):
    name: str


class Error(BaseModel):
    error: str


def first_problem(error: ValidationError) -> str:
    """Words the first of a validation's errors."""
    problem = error.errors(include_input=False)[0]
    where = ".".join(map(str, problem["loc"])) or "the body"
    return f"{where}: {problem['msg']}"


def checked(validate: Callable[[], T], advice: str) -> T:
    """Runs a validation, and turns its error into a 400 that ends with `advice` on what to send."""
    try:
        return validate()
    except ValidationError as error:
        raise RequestError(400, f"{first_problem(error)}; send {advice}") from error


def json_body(model: type[BaseModel]) -> dict[str, Any]:
    """The OpenAPI description of a JSON request body."""
    return {"requestBody": {"content": {"application/json": {"schema": inline_schema(model)}}}}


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
