"""Encodes rows in several processes, in input order, with a bounded number of them in flight."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from chatdata.encoder import Encoder, Outcome
from chatdata.errors import RunError
from chatdata.rows import Row

CHUNK_CHARACTERS = 1 << 18
CHUNK_ROWS = 256

worker_encoder: Encoder


def start_worker(encoder: Encoder) -> None:
    global worker_encoder
    worker_encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=end_with_parent, daemon=True).start()


def end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def encode_chunk(rows: list[Row]) -> list[Outcome]:
    return [worker_encoder.encode(row) for row in rows]


def chunks_of(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        size += row.size
        if size >= CHUNK_CHARACTERS or len(chunk) == CHUNK_ROWS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def encode_rows(encoder: Encoder, rows: Iterator[Row], workers: int) -> Generator[Outcome, None, None]:
    # The first rows are done here: a small file needs no processes, and they inherit an encoder that is set up.
    yield from map(encoder.encode, rows if workers == 1 else itertools.islice(rows, 32))
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), start_worker, (encoder,))
    pending: deque[Future[list[Outcome]]] = deque()
    try:
        for chunk in chunks_of(rows):
            pending.append(pool.submit(encode_chunk, chunk))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    except BrokenProcessPool:
        raise RunError("a worker process was killed, perhaps for lack of memory. Try fewer --workers.") from None
    except BaseException:  # a signal or a bad row: nobody waits for the rows in flight, which may take minutes
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
