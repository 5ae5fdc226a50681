"""Reads a model's file and runs it once on the host, which is the first step of a load on any device."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import onnx

from gpu.errors import InputError, ModelError
from gpu.graph.constants import with_usable_opset
from gpu.graph.dynamic_batch import with_dynamic_batch
from gpu.graph.host import HostModel
from gpu.graph.ir import InputShapes
from gpu.graph.network import buckets, build_network
from gpu.graph.onnx_file import DYNAMIC, Signature, signature
from gpu.graph.probe import Probe, Tensors, probe_model, probe_shapes
from gpu.graph.tensors import MAX_ELEMENTS
from gpu.plan.planner import ModelRequest
from gpu.progress import Progress, silent
from service.config.settings import Settings
from service.engine.precision import calibrated, model_precision, with_configured_layers
from service.engine.probe_cache import probe_path, read_probe, write_probe
from service.models import samples
from service.models.source import ModelSource
from service.protocol.errors import RequestError
from service.tasks import preprocess

log = logging.getLogger(__name__)

# A rewritten file's batch has no tensor larger than this, since its user did not ask for the memory.
_MAX_REWRITTEN_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class OpenedModel:
    """A parsed model, the shapes to plan, and the result of its probe run.

    If a file for one row was rewritten to take several, `rewritten_rows` is the most that it is to run with.
    """

    source: ModelSource
    model: onnx.ModelProto
    open_on_host: Callable[[], HostModel]
    shapes: Sequence[InputShapes]
    probe: Probe | None
    rewritten_rows: int = 0

    @property
    def on_host(self) -> HostModel:
        """Its ONNX Runtime session, which is made at first use."""
        return self.open_on_host()

    @property
    def max_rows(self) -> int:
        return self.rewritten_rows or self.source.settings.max_batch_size

    def request(
        self, batch_sizes: Sequence[int], server: Settings | None = None, progress: Progress = silent
    ) -> ModelRequest:
        """Builds the request to load it on a GPU, calibrating it if need be. Raises UnsupportedModelError if
        the CPU suits it better."""
        settings, server = self.source.settings, server or Settings()
        with _naming(self.source):
            network = build_network(self.model, self.probe, batch_sizes, self.shapes)
        if network.buckets and network.buckets[-1] < max(batch_sizes):
            message = "%s takes batches of up to %d, since a tensor would have over %s elements at %d."
            log.warning(
                message, self.source.title, network.buckets[-1], f"{MAX_ELEMENTS:,}", max(batch_sizes)
            )
        if others := [shapes for shapes in self.shapes if shapes != network.probe.shapes]:
            network = replace(
                network, other_probes=tuple(probe_shapes(self.on_host, network.signature, others))
            )
        request = ModelRequest(
            self.source.title,
            network,
            model_precision(settings, self.model, network),
            settings.tolerance,
            settings.max_shapes,
            settings.l2_priority,
        )
        with _naming(self.source):
            return calibrated(with_configured_layers(request, settings), self.source, server, progress)

    def request_to_serve(self, server: Settings, progress: Progress) -> ModelRequest:
        """The request for all of its buckets, with the server's streams and paging."""
        request = self.request(buckets(self.max_rows), server, progress)
        return replace(request, streams=server.streams, pages_weights=server.page_weights)


def open_model(source: ModelSource, may_rewrite: bool = True, cache_dir: Path | None = None) -> OpenedModel:
    """Reads and probes a model, at its configured shapes or sample, or else at its image size. A file for one
    row is rewritten to take several, if it `may_rewrite` and the rows are independent."""
    with _naming(source):
        model = with_usable_opset(source.read())
        declared = signature(model)
        shapes = [samples.fit_shapes(named, declared) for named in source.settings.shape]
        sample = _sample(source, declared)

        def probed(model: onnx.ModelProto, shapes: Sequence[InputShapes], rows: int = 0) -> OpenedModel:
            opened = OpenedModel(source, model, cache(partial(HostModel, model)), shapes, None, rows)
            return replace(opened, probe=_probe(opened, sample, cache_dir))

        if may_rewrite and (rewritten := _rewritten(model, source.settings.max_batch_size)):
            dynamic, rows = rewritten
            with suppress(ModelError):
                if (opened := probed(dynamic, shapes, rows)).probe and opened.probe.mergeable:
                    return opened
        if not shapes and sample is None:
            with suppress(InputError, ModelError):
                return probed(model, _image_shapes(source, declared))
        return probed(model, shapes)


def _rewritten(model: onnx.ModelProto, max_rows: int) -> tuple[onnx.ModelProto, int] | None:
    """A file for one row with a dynamic batch, and its largest batch."""
    if max_rows == 1 or not (found := with_dynamic_batch(model)):
        return None
    fitting_rows = _MAX_REWRITTEN_ELEMENTS // found.row_elements
    return (found.model, min(max_rows, 1 << (fitting_rows.bit_length() - 1))) if fitting_rows > 1 else None


def _probe(opened: OpenedModel, sample: Tensors | None, cache_dir: Path | None) -> Probe | None:
    """Runs the probe, unless the cache has it. One on the user's own sample is not kept."""
    model, files, path = opened.model, opened.source.fingerprints, None
    if cache_dir and files and sample is None:
        path = probe_path(cache_dir, files, model, opened.shapes)
    if path and (stored := read_probe(path, model)):
        return stored
    if (probe := probe_model(opened.on_host, signature(model), opened.shapes, sample)) and path:
        write_probe(path, probe)
    return probe


def check_labels(source: ModelSource, declared: Signature) -> None:
    """Raises ModelError unless there is one label for each class. A title or a missing line in a labels file
    would shift every name by one."""
    [first, *others] = declared.outputs
    classes = first.dims[1] if first.dims and len(first.dims) == 2 and not others else 0
    if source.labels and classes > 1 and classes != len(source.labels):
        raise ModelError(
            f"{source.title} has {classes} classes, but {len(source.labels)} labels; give one for each "
            "class, with no title or blank line, or set labels = [] for it in the config file"
        )


def _image_shapes(source: ModelSource, declared: Signature) -> list[InputShapes]:
    """The input shape that the image route will send, for a model whose file leaves it dynamic."""
    if not source.image.size or not any(DYNAMIC in (spec.dims or ())[1:] for spec in declared.inputs):
        raise InputError("the settings name no size")
    return [preprocess.input_shapes(declared, source.image.size)]


def _sample(source: ModelSource, declared: Signature) -> Tensors | None:
    """Reads --sample-input as the model's input tensors."""
    if not (path := source.settings.sample_input):
        return None
    if samples.is_tensor_file(path):
        return samples.read_tensors(path, declared)
    from service.tasks import images  # its decoders are slow to import, and seldom needed here

    try:
        target = preprocess.image_input(declared)
        return preprocess.to_inputs(images.decode(path.read_bytes()), target, source.image)
    except OSError as error:
        raise ModelError(f"cannot read the sample {path}: {error.strerror}") from error
    except (InputError, RequestError) as error:
        raise ModelError(f"the sample {path} is neither .npy, .npz nor an image for it: {error}") from error


@contextmanager
def _naming(source: ModelSource) -> Iterator[None]:
    """Adds the model's name to any ModelError."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"cannot load {source.title}: {error}") from error
