"""What L2 pinning gains and loses. It needs an idle Hopper GPU, PyTorch, torchvision and ncu.

Usage: python -m scripts.bench_l2 FOLDER [PART ...], where the parts are live and PARTS, by default all.

Each round times every arm once, in a random order, on a fresh copy of the graph. An effect is the median of
the rounds' paired differences, with its 95% interval.
"""

import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np

from gpu.device.cuda.driver import cu
from gpu.device.discovery import open_gpu
from gpu.load.options import Options
from gpu.load.session import open_session
from gpu.plan.l2.hysteresis import REPIN_BATCHES
from gpu.plan.l2.schemes import candidates, forced
from gpu.plan.l2.verdict import interval
from gpu.processes import spawn
from gpu.runtime.loaded_program import load_program
from gpu.tuning.l2_trials import L2Timer, repeats_for
from scripts.bench_models import path_of, precision_of, print_table, request_for
from service.config.settings import load_settings
from tests.servers import serving

ROUNDS = 100
BUCKET_ROUNDS = 25
INT8, INT8_BATCHES = "resnet50-int8", (1, 8)
# The first of a pair has priority, and is the one that is reported.
CASES = [
    ("resnet18",),
    ("mlp",),
    ("resnet18", "resnet50"),
    ("resnet18", "efficientnet_b0"),
    ("mlp", "resnet50"),
]


class Bench:
    """Models in one session, whose own pinning is paused so that any scheme can be timed."""

    def __init__(self, stack, gpu, folder, names, max_rows=1, mode="auto", batches=()):
        requests = [request_for(folder, name, max_rows, int(name == names[0]), batches) for name in names]
        started = time.monotonic()
        self.session = session = stack.enter_context(open_session(gpu, requests, Options(l2_mode=mode)))
        self.load_seconds, self.policy, self.gpu, self._stack = (
            time.monotonic() - started,
            session.l2.policy,
            gpu,
            stack,
        )
        stack.enter_context(session.l2.paused())
        demands = [instance.model.planned.l2_demand for instance in session.instances.values()]
        step_bytes = gpu.resize_set_aside(1)
        self.forced = partial(forced, gpu.l2, demands, step_bytes=step_bytes)
        # Of the size that `on` takes, with the activations before the last of the weights.
        schemes = candidates(gpu.l2, demands, self.forced(None).set_aside_bytes, step_bytes)
        self.both = next(scheme for scheme in schemes if scheme.kind == "both")
        gpu.resize_set_aside(gpu.l2.default_set_aside_bytes)
        self.timer = stack.enter_context(closing(L2Timer(session.context, gpu.l2)))

    def auto(self, name, rows):
        return self.policy.scheme if rows <= self.policy.largest_batches.get(name, 0) else None

    def under(self, scheme, programs):
        weights = {name: model.model.weights for name, model in self.session.instances.items()}
        return self.timer.under(scheme, weights, programs)

    def program(self, name, rows=1):
        """And the call that sends its inputs."""
        loaded = self.session.instances[name].program_for(rows)
        return loaded, self._stack.enter_context(loaded.random_inputs())

    def without_prefetching(self, name):
        def step_without(step):
            launch = step.choice.launch
            if not (launch and launch.prefetches):
                return step
            return replace(step, choice=replace(step.choice, launch=launch.prefetching(0)))

        model = self.session.instances[name]
        program = model.program_for(1).program
        program = replace(program, steps=tuple(map(step_without, program.steps)))
        return self._stack.enter_context(load_program(self.session.context, program, model.model.weights))

    def between(self, names):
        """The programs of a case, a call that sends the first one's inputs, and the work that disturbs it."""
        programs = {name: self.program(name) for name in names}
        other, send_other = programs[names[-1]]
        disturb = in_order(send_other, other.graph.replay) if names[1:] else self.timer.sweep
        return {name: loaded for name, (loaded, _) in programs.items()}, programs[names[0]][1], disturb

    def warm_and_disturbed_us(self, scheme, programs, send, disturb, whole_request=False):
        """Of the first program's replay, or of the whole request: the copy from the host, and the replay."""
        with self.under(scheme, programs):
            replay = next(iter(programs.values())).graph.replay
            # A small fill takes the handover from the copy engine.
            settle = partial(self.session.context.stream.fill, self.session.context.workspace_address, 0, 4)
            timed, last = (
                (in_order(send, replay), settle) if whole_request else (replay, in_order(send, settle))
            )
            disturbed = median(self.session.context.stream.time(timed, 7, in_order(disturb, last)))
            # These keep the GPU busy while the host queues what follows.
            in_order(*[self.timer.sweep] * 6)()
            return median(self.session.context.stream.time(timed, 7, last)), disturbed


def in_order(*calls):
    return lambda: [call() for call in calls]


def interleaved(arms, rounds):
    """For each arm, an array of rounds by what it returns."""
    results, order = {name: [] for name in arms}, random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(arms), len(arms)):
            results[name].append(arms[name]())
    return {name: np.array(values) for name, values in results.items()}


def effect(values, unit="", digits=1):
    low, high = interval(values.tolist(), 0.95)
    return f"{median(values):.{digits}f}{unit} ({low:.{digits}f} to {high:.{digits}f})"


def recovery_rows(title, times, baseline):
    """`times` has each arm's warm and disturbed microseconds. What is won back is of the baseline's cost."""
    warm, disturbed = times[baseline].T
    yield title, baseline, f"{median(warm):.1f}", f"{median(disturbed):.1f}", "", "", ""
    for arm, (own_warm, own) in ((arm, values.T) for arm, values in times.items() if arm != baseline):
        saved = disturbed - own
        shares = effect(100 * saved / disturbed, "%"), effect(100 * saved / median(disturbed - warm), "%", 0)
        yield "", arm, f"{median(own_warm):.1f}", f"{median(own):.1f}", effect(saved, digits=2), *shares


HEADINGS = ["case", "arm", "warm µs", "disturbed µs", "µs saved", "gain", "won back"]


def title_of(names):
    return f"{names[0]} after {names[1] if names[1:] else 'a sweep'}"


def part_sweep(gpu, folder):
    rows = {False: [], True: []}
    for names in CASES:
        with ExitStack() as stack:
            bench = Bench(stack, gpu, folder, names)
            case = bench.between(names)
            schemes = {
                "off": None,
                "on": bench.forced(None),
                "both": bench.both,
                "auto": bench.auto(names[0], 1),
            }
            for whole, table in rows.items():
                arms = {
                    arm: partial(bench.warm_and_disturbed_us, s, *case, whole) for arm, s in schemes.items()
                }
                table += recovery_rows(title_of(names), interleaved(arms, ROUNDS), "off")
            print(title_of(names), bench.policy.reason, bench.policy.scheme, file=sys.stderr)
    print_table("A replay at batch 1, after other work in the same process", HEADINGS, rows[False])
    print_table("The same, with the input's copy from the host", HEADINGS, rows[True])


def part_prefetch(gpu, folder):
    rows = []
    for name in ("resnet18", "resnet50", "efficientnet_b0"):
        with ExitStack() as stack:
            bench = Bench(stack, gpu, folder, [name], mode="off")
            served, *calls = bench.between([name])
            bare, on = {name: bench.without_prefetching(name)}, bench.forced(None)
            ways = {
                "neither": (None, bare),
                "on": (on, bare),
                "prefetch": (None, served),
                "together": (on, served),
            }
            arms = {arm: partial(bench.warm_and_disturbed_us, *way, *calls) for arm, way in ways.items()}
            rows += recovery_rows(title_of([name]), interleaved(arms, ROUNDS // 2), "neither")
    print_table("Pinning and prefetching, apart and together", HEADINGS, rows)


def sweep_on_request(opener, pipe):
    with opener() as gpu, gpu.memory(nbytes := 2 * gpu.l2.cache_bytes) as address, gpu.stream() as stream:
        while pipe.recv():
            stream.fill(address, 1, nbytes)
            gpu.synchronize()
            pipe.send(None)


@contextmanager
def other_process(gpu):
    """A call that has another process sweep the cache."""
    process, pipe = spawn(partial(sweep_on_request, gpu.opener()))

    def sweep():
        gpu.synchronize()
        pipe.send(True)
        pipe.recv()

    try:
        yield sweep
    finally:
        pipe.send(False)
        process.join()


def part_process(gpu, folder):
    rows = []
    with other_process(gpu) as sweep, gpu.memory(4) as flag:
        for name in ("resnet18", "mlp"):
            with ExitStack() as stack:
                bench = Bench(stack, gpu, folder, [name], mode="off")
                programs, send, _ = bench.between([name])
                # The fills keep the GPU busy until the replay is queued.
                disturb = in_order(sweep, *[partial(bench.session.context.stream.fill, flag, 0, 4)] * 30)
                timed = partial(bench.warm_and_disturbed_us, programs=programs, send=send, disturb=disturb)
                arms = {"off": partial(timed, None), "on": partial(timed, bench.forced(None))}
                rows += recovery_rows(title_of([name]), interleaved(arms, BUCKET_ROUNDS), "off")
    print_table("A replay at batch 1, after a sweep by another process", HEADINGS, rows)


def bucket_row(bench, name, rows):
    loaded, send = bench.program(name, rows)
    repeats = max(3, repeats_for(loaded, send))

    def timed(scheme):
        with bench.under(scheme, {name: loaded}):
            return bench.timer.warm_and_swept_us(loaded.graph.replay, send, repeats)

    schemes = {
        "off": None,
        "auto": bench.auto(name, rows),
        "on": bench.forced(None),
        "most": bench.forced(1 << 30),
    }
    times = interleaved({arm: partial(timed, scheme) for arm, scheme in schemes.items()}, BUCKET_ROUNDS)
    gains = {arm: 100 * (1 - values / times["off"]) for arm, values in times.items()}
    cells = [
        effect(gains[arm][:, cache]) for arm, cache in (("auto", 0), ("auto", 1), ("on", 0), ("most", 0))
    ]
    return name, rows, f"{median(times['off'][:, 0]):.1f}", "yes" if schemes["auto"] else "no", *cells


def part_buckets(gpu, folder):
    rows = []
    for name in ("resnet18", "resnet50", "efficientnet_b0"):
        with ExitStack() as stack:
            bench = Bench(stack, gpu, folder, [name], 128)
            rows += [bucket_row(bench, name, 1 << power) for power in range(8)]
            found = f"{len(bench.policy.results)} results in a load of {bench.load_seconds:.1f} s"
            print(name, bench.policy.reason, bench.policy.scheme, found, file=sys.stderr)
    headings = [
        "model",
        "batch",
        "off µs",
        "auto pins",
        "auto, warm",
        "auto, swept",
        "on",
        "largest set-aside",
    ]
    print_table("Percent of the time saved at each bucket", headings, rows)


def part_switch(gpu, folder):
    """Wall-clock time around a batch, as the engine makes it."""
    with open_session(gpu, [request_for(folder, "mlp")], Options(l2_mode="on")) as session:
        model = session.instances["mlp"]
        loaded = model.program_for(1)

        def batch_us(instance):
            started = time.perf_counter()
            session.l2.before(instance, loaded)
            loaded.graph.replay()
            gpu.synchronize()
            return 1e6 * (time.perf_counter() - started)

        # An instance that the L2 manager does not know counts as one that loses.
        instances = [replace(model)] * 2 + [model] * (REPIN_BATCHES + 1)
        times = np.array([[batch_us(each) for each in instances] for _ in range(ROUNDS)])
    rows = [
        ("unpinning", effect(times[:, 0] - times[:, 1])),
        ("pinning again", effect(times[:, -2] - times[:, -1])),
    ]
    print_table("What a switch adds to its batch", ["switch", "µs"], rows)


def part_profiled(gpu, folder):
    """What `dram` runs under ncu, which sees one replay of each arm."""
    for names in CASES:
        with ExitStack() as stack:
            bench = Bench(stack, gpu, folder, names, mode="off")
            programs, send, disturb = bench.between(names)
            for scheme in (None, bench.forced(None), bench.both):
                profile_replay(bench, scheme, programs, send, disturb)


def profile_replay(bench, scheme, programs, send, disturb):
    with bench.under(scheme, programs):
        for is_last in (False, False, False, True):
            disturb()
            send()
            bench.gpu.synchronize()
            if is_last:
                cu.cuProfilerStart()
            next(iter(programs.values())).graph.replay()
        bench.gpu.synchronize()
        cu.cuProfilerStop()


def megabytes_read(folder, part):
    """What each replay that a part profiles reads from DRAM."""
    command = [
        "ncu",
        "--graph-profiling",
        "graph",
        "--cache-control",
        "none",
        "--clock-control",
        "none",
        "--csv",
    ]
    command += ["--profile-from-start", "off", "--metrics", "dram__bytes_read.sum", "--print-units", "base"]
    command += [sys.executable, "-m", "scripts.bench_l2", folder, part]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return [
        float(row[-1].replace(",", "")) / 1e6 for row in csv.reader(lines) if "dram__bytes_read.sum" in row
    ]


def part_dram(gpu, folder):
    read = megabytes_read(folder, "profiled")
    rows = [
        (
            title_of(names),
            f"{off:.2f}",
            *(f"{megabytes:.2f} ({megabytes / off - 1:.1%})" for megabytes in pinned),
        )
        for names, (off, *pinned) in zip(CASES, np.reshape(read, (-1, 3)), strict=True)
    ]
    print_table("MB read from DRAM in one replay", ["case", "off", "on", "both"], rows)


def int8_cases(gpu, folder):
    """INT8 ResNet-50's batch, its program, the call that sends its inputs, and its bench."""
    with ExitStack() as stack:
        bench = Bench(stack, gpu, folder, [INT8], mode="off", batches=INT8_BATCHES)
        for rows in INT8_BATCHES:
            loaded, send = bench.program(INT8, rows)
            yield rows, {INT8: loaded}, send, bench


def part_int8_profiled(gpu, folder):
    for _, programs, send, bench in int8_cases(gpu, folder):
        for scheme in (None, bench.forced(None)):
            for disturb in (in_order(), bench.timer.sweep):
                profile_replay(bench, scheme, programs, send, disturb)


def part_int8(gpu, folder):
    times = {}
    for rows, programs, send, bench in int8_cases(gpu, folder):
        timed = partial(bench.warm_and_disturbed_us, programs=programs, send=send, disturb=bench.timer.sweep)
        times[rows] = interleaved(
            {"off": partial(timed, None), "on": partial(timed, bench.forced(None))}, ROUNDS // 2
        )
    table, read = [], np.reshape(megabytes_read(folder, "int8_profiled"), (-1, 2, 2))
    for (rows, arms), megabytes in zip(times.items(), read, strict=True):
        for cache, title in enumerate(("warm", "swept")):
            off, on = arms["off"][:, cache], arms["on"][:, cache]
            cells = f"{median(off):.1f}", f"{median(on):.1f}", effect(100 * (1 - on / off))
            table.append((rows, title, *cells, *(f"{each:.2f}" for each in megabytes[:, cache])))
    print_table(
        "INT8 ResNet-50", ["batch", "cache", "off µs", "on µs", "gain, %", "MB from DRAM, off", "on"], table
    )


def part_live(folder):
    """It runs before this process opens the GPU, since `auto` would unpin beside it."""
    rows = []
    for name, flags in (("mlp", []), ("resnet18", ["--max-batch-size", "1"])):
        with (
            tempfile.TemporaryDirectory() as store,
            serving(
                path_of(folder, name), "--precision", precision_of(name), "--plan-store", store, *flags
            ) as server,
        ):
            [info] = server.samples("l2_info")
            gains = [server.metric("l2_measured_gain_ratio", batch="1", cache=c) for c in ("warm", "swept")]
            scheme = server.http.get(f"/v2/models/{name}/plan").json()["l2"]["scheme"]
            rows.append((name, info.labels["reason"], *(f"{gain:.2%}" for gain in gains), scheme))
    print_table(
        "What a server's auto reports at batch 1", ["model", "reason", "warm", "swept", "scheme"], rows
    )


PARTS = {
    "sweep": part_sweep,
    "prefetch": part_prefetch,
    "process": part_process,
    "buckets": part_buckets,
    "switch": part_switch,
    "dram": part_dram,
    "int8": part_int8,
}

if __name__ == "__main__":
    if "live" in (parts := sys.argv[2:] or ["live", *PARTS]):
        parts.remove("live")
        part_live(sys.argv[1])
    with open_gpu(0, load_settings({}, os.environ, None).cache_dir) as device:
        print(device.description)
        for part in parts:
            (PARTS | {"profiled": part_profiled, "int8_profiled": part_int8_profiled})[part](
                device, sys.argv[1]
            )
