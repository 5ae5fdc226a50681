"""The LitServe server that convserve is compared with, on loopback.

python -m scripts.bench_litserve compile MODULE_FILE    # fills Inductor's cache for the workers
python -m scripts.bench_litserve serve PORT MODULE_FILE WORKERS API_SERVERS BATCH_TIMEOUT_MS QUEUE DECODER
"""

import io
import sys
import warnings
from typing import Annotated

import litserve
import numpy as np
import torch
from fastapi import Depends, Request, Response
from PIL import Image
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms.v2 import functional

ROWS, SIDE, RESIZED = 32, 224, 256
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Body:
    """LitServe formats each request for a debug message, which takes milliseconds for bare bytes."""

    def __init__(self, data):
        self.data = data


async def read_body(request: Request):
    return Body(await request.body())


class Classifier(litserve.LitAPI):
    """Compiled as gpu/bench/peer.py does it. Bodies are raw bytes: a JPEG, or a tensor with no header."""

    def __init__(self, module_file, decoder="nvjpeg", batch_timeout=0.0):
        super().__init__(ROWS, batch_timeout)
        self._module_file, self._decoder = module_file, decoder

    @torch.no_grad()
    def setup(self, device):
        from torch._inductor import config

        warnings.filterwarnings("ignore", "The given buffer is not writable")
        torch.set_num_threads(1)
        torch.backends.cudnn.benchmark = config.freezing = True
        module = torch.load(self._module_file, weights_only=False)
        module = module.to(device, torch.float16, memory_format=torch.channels_last)
        self._x = torch.zeros(ROWS, 3, SIDE, SIDE).to(
            device, torch.float16, memory_format=torch.channels_last
        )
        self._pinned = torch.empty(ROWS, 3, SIDE, SIDE, pin_memory=True)
        self._mean, self._std = (
            255 * torch.tensor(each, device=device).view(3, 1, 1) for each in (MEAN, STD)
        )
        self._compiled, stream = torch.compile(module, fullgraph=True, dynamic=False), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):
                self._compiled(self._x)
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=stream):
                self._y = self._compiled(self._x)

    def decode_request(self, request: Annotated[Body, Depends(read_body)]):
        return request.data

    def batch(self, inputs):
        return inputs

    @torch.no_grad()
    def predict(self, bodies):
        rows, are_tensors = len(bodies), len(bodies[0]) == self._pinned[0].nbytes
        if are_tensors:
            for row, body in zip(self._pinned.numpy(), bodies, strict=False):
                row.ravel()[:] = np.frombuffer(body, np.float32)
            self._x[:rows] = self._pinned[:rows].to(self._x.device, non_blocking=True)
        else:
            self._x[:rows] = (self._pixels(bodies) - self._mean) / self._std
        self._graph.replay()
        if are_tensors:
            return [row.tobytes() for row in self._y[:rows].float().cpu().numpy()]
        scores, indices = (part.tolist() for part in self._y[:rows].float().softmax(1).topk(5))
        return [
            {"predictions": [{"index": index, "score": score} for index, score in zip(*row, strict=True)]}
            for row in zip(indices, scores, strict=True)
        ]

    def encode_response(self, output):
        return Response(output) if isinstance(output, bytes) else output

    def _pixels(self, files):
        if self._decoder == "pillow":
            images = (Image.open(io.BytesIO(file)).convert("RGB") for file in files)
            return torch.stack([functional.pil_to_tensor(_framed(image)) for image in images]).cuda()
        files = [torch.frombuffer(file, dtype=torch.uint8) for file in files]
        return torch.stack(list(map(_framed, decode_jpeg(files, ImageReadMode.RGB, self._x.device))))


def _framed(image):
    return functional.center_crop(functional.resize(image, [RESIZED]), [SIDE])


def serve_litserve(port, module_file, workers, api_servers, batch_timeout_ms, queue, decoder):
    api = Classifier(module_file, decoder, float(batch_timeout_ms) / 1e3)
    server = litserve.LitServer(api, "cuda", 1, int(workers), fast_queue=queue == "zmq")
    server.run("127.0.0.1", port, int(api_servers), "warning", generate_client_file=False)


if __name__ == "__main__":
    commands = {"serve": serve_litserve, "compile": lambda module_file: Classifier(module_file).setup("cuda")}
    commands[sys.argv[1]](*sys.argv[2:])
