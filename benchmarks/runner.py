"""Starts the workers, and prints and saves each result as it arrives."""

import asyncio
import dataclasses
import datetime
import importlib.metadata
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.case import Case, Contender
from benchmarks.ratios import rate
from benchmarks.worker import Job

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = "jax-cutlass", "jax", "torch", "triton", "sgl-deep-gemm", "deep-gemm", "humming-kernels", "tokamax"
PACKAGES += "vllm", "flashinfer-python"
ATTEMPTS = 2  # A worker that dies is started once more, without the trial that it died in.
WORKER_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The workers share the card,
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # and the cores.
    "OMP_NUM_THREADS": "1",
    "HUMMING_MAX_PARALLEL_BUILD_WORKERS": "3",
}


def _versions(folders: list[Path]) -> dict[str, str]:
    path = [*map(str, folders), *sys.path]
    found = {
        package: next(iter(importlib.metadata.distributions(name=package, path=path)), None) for package in PACKAGES
    }
    return {package: distribution.version for package, distribution in found.items() if distribution}


def describe(result: dict[str, Any]) -> str:
    figures = [f"{result[key]:9.1f} us {key[:-3]}" for key in ("kernel_us", "wall_us", "sustained_us") if key in result]
    if figures:
        us = result["wall_us"] if result["clock"] == "wall" else result.get("kernel_us", result["wall_us"])
        figures.append(rate(result, us))
    if "saved_bytes" in result:
        figures.append(f"keeps {result['saved_bytes'] / 1e6:.0f} MB")
    if "failure" in result:
        figures.append(f"FAILED {result['failure']}")
    return f"{result['model']:21} {result['variant']:21} {result['contender']:17}" + " ".join(figures)


class Run:
    def __init__(
        self, trials: dict[int, tuple[Case, Contender]], job: Job, peers: Path, output: Path, show_kernels: bool
    ):
        self._peers = peers
        self._trials, self._job, self._output, self._show_kernels = trials, job, output, show_kernels
        self._start = time.monotonic()
        self._failures_shown: set[str] = set()
        self._uncompiled = set(trials)
        self.record: dict[str, Any] = {
            "date": datetime.date.today().isoformat(),
            "device": None,
            "versions": _versions([peers / each.folder for _, each in trials.values() if each.folder]),
            "tiny": job.tiny,
            "results": [],
        }

    async def run(self, max_workers: int, time_limit: float | None) -> None:
        batches = defaultdict(list)
        for index, (case, contender) in self._trials.items():
            batch = None if self._job.tiny else case.batch or case.model
            batches[contender.framework, contender.package, contender.folder, batch].append(index)
        print(f"Compiling {len(self._trials)} measurements in {len(batches)} processes", flush=True)
        slots = asyncio.Semaphore(max_workers)
        async with asyncio.timeout(time_limit):
            await asyncio.gather(*(self._run_batch(indices, slots) for indices in batches.values()))

    def record_the_rest_as_failed(self) -> None:
        """Without this, a peer whose turn never came would be missing from a ratio unremarked."""
        finished = {result["index"] for result in self.record["results"]}
        rest = (self._blank_result(index) for index in self._trials if index not in finished)
        self.record["results"] += [result | {"failure": "not run: the run was stopped"} for result in rest]
        self._save()

    async def _run_batch(self, indices: list[int], slots: asyncio.Semaphore) -> None:
        pending = {index: self._blank_result(index) for index in indices}
        async with slots:
            for _ in range(ATTEMPTS):
                if pending and not self._job.too_late:
                    await self._run_worker(pending)
        reason = "no worker starts after --compile-limit" if self._job.too_late else "its worker kept dying"
        for result in pending.values():
            self._finish(result | {"failure": f"not run: {reason}"})

    async def _run_worker(self, pending: dict[int, dict[str, Any]]) -> None:
        """Removes from `pending` the trials that the worker finishes, or dies in."""
        job = json.dumps(dataclasses.asdict(dataclasses.replace(self._job, trials=list(pending))))
        environment = WORKER_ENVIRONMENT | dict(os.environ)
        if folder := self._trials[next(iter(pending))][1].folder:
            environment["PYTHONPATH"] = os.pathsep.join([str(self._peers / folder), os.getenv("PYTHONPATH", "")])
        with tempfile.TemporaryFile() as log:
            worker = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "benchmarks.worker", job),
                cwd=ROOT,
                env=environment,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                limit=2**24,
            )
            try:
                current = await self._listen(worker, pending)
                await worker.wait()
            finally:
                if worker.returncode is None:
                    worker.kill()
                    await worker.wait()
            if worker.returncode and (current is None or current in pending):
                log.seek(0)
                details = log.read().decode(errors="replace")
                failure = {"failure": f"its worker hung or died (status {worker.returncode})", "details": details}
                # One that dies before its first trial would only do so again.
                for index in list(pending) if current is None else [current]:
                    self._finish(pending.pop(index) | failure)

    async def _listen(self, worker: asyncio.subprocess.Process, pending: dict[int, dict[str, Any]]) -> int | None:
        """Returns the last trial that the worker began."""
        assert worker.stdout
        current = None
        async for line in worker.stdout:
            message = json.loads(line)
            current = message.pop("trial", current)
            self.record["device"] = message.pop("device", self.record["device"])
            if message.pop("compiled", False):
                self._note_compiled(pending)
            elif message.pop("done", False):
                self._finish(pending.pop(current) | message)
            elif message:
                pending[current] |= message
        return current

    def _note_compiled(self, indices: Iterable[int]) -> None:
        """Says when the compiling, during which nothing is timed, is over."""
        if self._uncompiled:
            self._uncompiled.difference_update(indices)
            if not self._uncompiled:
                print(f"Compiled in {time.monotonic() - self._start:.0f} s", flush=True)

    def _blank_result(self, index: int) -> dict[str, Any]:
        case, contender = self._trials[index]
        facts = {name: getattr(case, name) for name in ("suite", "model", "variant", "flops", "bytes", "clock")}
        return {"index": index, **facts, "contender": contender.name}

    def _finish(self, result: dict[str, Any]) -> None:
        self._note_compiled([result["index"]])
        details = result.pop("details", "").strip()
        print(f"{time.monotonic() - self._start:3.0f}s {describe(result)}")
        if details and result["failure"] not in self._failures_shown:
            self._failures_shown.add(result["failure"])
            print(details if len(details) < 1500 else f"{details[:750]}\n...\n{details[-750:]}")
        if self._show_kernels:
            for name, us in result.get("kernels", []):
                print(f"{us:14.1f} us  {name[:90]}")
        sys.stdout.flush()
        self.record["results"] = sorted([*self.record["results"], result], key=lambda result: result["index"])
        self._save()

    def _save(self) -> None:
        """Writes a result to a line, and replaces the file in one step so that an interrupted run leaves valid JSON."""
        facts = json.dumps({key: value for key, value in self.record.items() if key != "results"})
        results = ",\n".join(map(json.dumps, self.record["results"]))
        self._output.parent.mkdir(parents=True, exist_ok=True)
        draft = self._output.with_suffix(".part")
        draft.write_text(f'{facts[:-1]}, "results": [\n{results}\n]}}\n')
        draft.replace(self._output)
