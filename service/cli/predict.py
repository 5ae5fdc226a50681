"""`convserve predict`: scores image files with a server of its own, and prints a JSON line for each."""

import json
import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from gpu.errors import InputError, UserError
from service.cli.drawing import drawn
from service.cli.predict_client import PredictClient
from service.cli.private_server import private_server
from service.config.logs import printable, progress_bars, say
from service.config.settings import Settings
from service.config.units import format_size
from service.ipc.layout import ServerLayout
from service.models.source import repositories_among
from service.protocol.errors import RequestError
from service.tasks.image_files import FoundImage, find_images
from service.tasks.images import decode

# A request has up to this many files, unless they are large.
_GROUP_FILES, _GROUP_BYTES = 8, 4 << 20
# What a form adds to a file's bytes, at most.
_FORM_BYTES = 256
# A result, or the reason why there is none.
Scored = tuple[Path, Mapping[str, Any] | str]


def run_predict(
    settings: Settings, model: str, arguments: Sequence[Path], query: Mapping[str, float], draw: Path | None
) -> int:
    """Prints the results in the files' order, and returns how many files have none."""
    if repositories_among([model]):
        raise UserError(f"predict takes one model, and {model} is a repository; name one's folder")
    if not (images := find_images(arguments, draw)):
        raise UserError(f"there is no image in {', '.join(map(str, arguments))}")
    targets, failures = _drawing_paths(images, draw) if draw else {}, 0
    with private_server(settings, model) as server, progress_bars() as progress:
        if unused := sorted(query.keys() - server.parameters):
            raise UserError(f"the task {server.task} takes no --{unused[0]}; leave it out")
        if draw and server.task == "embed":
            raise UserError("an embedding cannot be drawn; leave out --draw")
        score, started = partial(_score, PredictClient(server, query), settings, targets), time.monotonic()
        groups, threads = (
            _groups([image.path for image in images], settings),
            2 + 2 * ServerLayout.of(settings).workers,
        )
        progress("Predicting", 0, len(images))
        for done, (path, result) in enumerate(_in_order(score, groups, threads), 1):
            if isinstance(result, str):
                say(f"error: {path}: {result}", logging.ERROR)
                failures += 1
            else:
                # A file's name need not be Unicode, which orjson requires.
                print(f'{{"file":{json.dumps(str(path))},{printable(orjson.dumps(result).decode()[1:])}')
            progress("Predicting", done, len(images))
        sys.stdout.flush()
        say(f"{len(images) - failures:,} of {len(images):,} images in {time.monotonic() - started:.1f} s")
    return failures


def _drawing_paths(images: Sequence[FoundImage], folder: Path) -> dict[Path, Path]:
    """A PNG for each image, under its own name. A name that is taken, by an input too, gets a number."""
    taken, targets = {image.path.resolve() for image in images}, {}
    for path, name in images:
        target, number = folder / name.with_suffix(".png"), 1
        while target.resolve() in taken:
            target = folder / name.with_name(f"{name.stem}-{(number := number + 1)}.png")
        taken.add(target.resolve())
        targets[path] = target
    try:
        for parent in {target.parent for target in targets.values()}:
            parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make {error.filename}: {error.strerror}") from error
    return targets


def _groups(paths: Sequence[Path], settings: Settings) -> Iterator[list[Path]]:
    group, nbytes = list[Path](), 0
    for path in paths:
        own_bytes = _FORM_BYTES
        with suppress(OSError):
            own_bytes += path.stat().st_size
        is_full = len(group) >= min(_GROUP_FILES, settings.max_request_images)
        if group and (is_full or nbytes + own_bytes > min(_GROUP_BYTES, settings.max_body_size)):
            yield group
            group, nbytes = [], 0
        group.append(path)
        nbytes += own_bytes
    yield group


def _in_order(
    score: Callable[[Sequence[Path]], list[Scored]], groups: Iterable[Sequence[Path]], threads: int
) -> Iterator[Scored]:
    """Scores the groups on threads, which run only a little ahead of the reader."""
    pool, pending = ThreadPoolExecutor(threads), deque[Future[list[Scored]]]()
    try:
        for group in groups:
            pending.append(pool.submit(score, group))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _score(
    client: PredictClient, settings: Settings, targets: Mapping[Path, Path], paths: Sequence[Path]
) -> list[Scored]:
    """Reads, scores and draws one group of files."""
    contents = [_read(path, settings.max_body_size) for path in paths]
    files = [data for data in contents if isinstance(data, bytes)]
    results, scored = iter(client.predict(files) if files else ()), list[Scored]()
    for path, data in zip(paths, contents, strict=True):
        result = data if isinstance(data, str) else next(results)
        if path in targets and isinstance(data, bytes) and not isinstance(result, str):
            try:
                drawn(decode(data, settings.image_limits), result).save(targets[path], compress_level=1)
            except (InputError, OSError, RequestError) as error:
                result = f"cannot draw {targets[path]}: {error}"
        scored.append((path, result))
    return scored


def _read(path: Path, max_bytes: int) -> bytes | str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes)
    except OSError as error:
        return f"cannot read it: {error.strerror}"
    is_over = len(data) + _FORM_BYTES > max_bytes
    return f"it is over the limit of {format_size(max_bytes)} (--max-body-size)" if is_over else data
