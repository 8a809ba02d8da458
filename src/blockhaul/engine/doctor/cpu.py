"""How fast the budget's workers hash, compress and seal a sample, with nothing to wait for."""

import os
import random
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.engine.doctor.timer import Timer
from blockhaul.repository.blobs import BLOB_OVERHEAD, hash_blob, seal_blob
from blockhaul.repository.compression import Compression, Compressor, starting_level
from blockhaul.runtime.buffers import MIB, allocate
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool

_STAGES = ("hash", "compress", "seal")


@dataclass(frozen=True)
class CpuReport:
    rate: float
    """Bytes a second, before compression, of all workers together."""
    level: int | Literal["off"]
    stored_share: float
    """The size after compression and sealing, as a share of that before."""
    cores_obtained: float
    """CPU seconds a second. Below the budget's cores, something else took them."""
    stages: Mapping[str, float]
    """Each stage's share of the CPU time."""
    own_data: bool
    """Whether the sample is the source's, and not made up."""


def measure_cpu(
    job: Job, sample: Sequence[bytes], block_size: int, compression: Compression, seconds: float
) -> CpuReport:
    blocks = sample or _made_up(block_size)
    level = starting_level(compression)
    compressor, key, workers = Compressor(level), os.urandom(32), job.budget.workers
    cipher = AESGCM(key)  # what it seals is thrown away

    def work(worker: int) -> tuple[Counter[str], list[float]]:
        out, sizes, spent = allocate(block_size + BLOB_OVERHEAD), Counter[str](), [0.0] * 3
        number = worker * len(blocks) // workers
        while not sizes or time.perf_counter() < deadline:
            block, clocks = blocks[number % len(blocks)], [time.thread_time()]
            blob_id = hash_blob(key, block)
            clocks.append(time.thread_time())
            codec, payload = compressor.compress(block, level)
            clocks.append(time.thread_time())
            sealed = out[: len(payload) + BLOB_OVERHEAD]
            seal_blob(cipher, bytes(12), blob_id, codec, payload, sealed)
            clocks.append(time.thread_time())
            spent = [total + clocks[n + 1] - clocks[n] for n, total in enumerate(spent)]
            sizes.update(plain=len(block), stored=len(sealed))
            job.advance(len(block))  # which holds the CPU limit
            number += 1
        return sizes, spent

    job.begin("CPU", 0)
    timer = Timer(job)
    deadline = timer.start + seconds
    with Pool(job, workers, "work") as pool:
        results = list(pool.map(work, range(workers)))
    elapsed, cores = timer.read()
    sizes = sum((each for each, _ in results), Counter[str]())
    spent = [sum(column) for column in zip(*(each for _, each in results), strict=True)]
    return CpuReport(
        rate=sizes["plain"] / elapsed,
        level=level,
        stored_share=sizes["stored"] / sizes["plain"],
        cores_obtained=cores,
        stages={name: each / (sum(spent) or 1) for name, each in zip(_STAGES, spent, strict=True)},
        own_data=bool(sample),
    )


def _made_up(block_size: int) -> list[bytes]:
    """Blocks that compress to about half."""
    numbers = random.Random(0)
    return [numbers.randbytes(block_size // 2).hex().encode() for _ in range(4 * MIB // block_size)]
