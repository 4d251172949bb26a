#!/usr/bin/env python3
"""Checks from a system call trace that the embedded back end shows nothing before it is synced.

A power cut keeps only what has been synced. So for every event and record, a write of it to the
write-ahead log must end before a sync of that file begins, and that sync must end before its 2xx, or an
event's frame on the feed, is sent. The same check must fail when the syncs are turned off.

The argument is the binary.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

REQUESTS = 300
# Every event and record holds one such id, and so does its answer.
MARK = re.compile(r"5ca1ab1e-[0-9a-f-]{27}")
# On the feed, an event is sent as an entry.
ENTRY = re.compile(r'raw\\":\{[^{]*?source\\":\\"(5ca1ab1e-[0-9a-f-]{27})')
CALL = re.compile(r"(\d+) +(?:<\.\.\. \w+ resumed>|(\w+)\(\d+<(.*?)>[,) ])")
SYNCS = ("fsync", "fdatasync")
OPENER = build_opener(ProxyHandler({}))


def mark() -> str:
    return "5ca1ab1e" + str(uuid.uuid4())[8:]


def send(url: str, number: int) -> int:
    """Returns the number of events or records that it has sent."""
    # The commits must stay too small to be compressed, or the trace would not show their marks.
    marks = [mark() for _ in range(1 + number % 2 * 2)]
    if number % 6 == 0:
        request = Request(f"{url}/records/order/{marks[0]}", b'{"quantity": 1}', method="PUT")
    else:
        # The end of a page can cut a mark in two, but not both of them.
        events = [{"id": one, "source": one, "type": "power.cut", "again": one} for one in marks]
        request = Request(f"{url}/events", json.dumps(events).encode())
    OPENER.open(request, timeout=60).close()
    return len(marks)


def trace(binary: str, folder: Path, environment: dict[str, str]) -> tuple[Path, int]:
    """Runs a node under load. Returns its trace, and how many events and records it was sent."""
    folder.mkdir()
    settings = {"PORT": "0", "DATA_DIR": str(folder / "data"), **environment}
    calls = "trace=pwrite64,write,writev,sendto,sendmsg,fsync,fdatasync"
    command = [
        "strace",
        "-f",
        "-y",
        "-qq",
        "-s",
        "1000000",
        "-e",
        calls,
        "-o",
        str(folder / "trace"),
    ]
    command += ["env", "-i", *(f"{name}={value}" for name, value in settings.items()), binary]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as node:
        try:
            lines = (json.loads(line) for line in node.stdout or [])
            url = "http://" + next(line["address"] for line in lines if "address" in line)
            with OPENER.open(f"{url}/sse", timeout=60) as feed, ThreadPoolExecutor(8) as senders:
                sent = sum(senders.map(lambda number: send(url, number), range(REQUESTS)))
                next(line for line in feed if b'{"seq":%d,' % sent in line)
        finally:
            os.killpg(node.pid, signal.SIGTERM)
    return folder / "trace", sent


def check(path: Path) -> Counter[str]:
    """Counts the answers and the frames, by whether they were sent after their sync."""
    written: set[tuple[str, str]] = set()
    synced: set[tuple[str, str]] = set()
    # By thread: what the call in progress will have written or synced once it has succeeded.
    in_progress: dict[str, tuple[set[tuple[str, str]], set[tuple[str, str]]]] = {}
    counts: Counter[str] = Counter()
    for line in path.read_text().splitlines():
        if not (call := CALL.match(line)):
            continue
        thread, name, file = call.groups()
        answers = {("answer", one) for one in MARK.findall(line)}
        frames = {("frame", one) for one in ENTRY.findall(line)}
        if name and file.endswith(".db-wal"):
            stored = answers | {("frame", one) for _, one in answers}
            in_progress[thread] = (synced, set(written)) if name in SYNCS else (written, stored)
        elif name and file.startswith("socket:"):
            for shown in (
                answers if "HTTP/1.1 20" in line and "event-stream" not in line else frames
            ):
                counts[f"{shown[0]}s {'synced' if shown in synced else 'too early'}"] += 1
        if not line.endswith("<unfinished ...>") and thread in in_progress:
            done, marks = in_progress.pop(thread)
            if re.search(r"= \d+$", line):
                done.update(marks)
    return counts


def main() -> None:
    binary = os.path.abspath(sys.argv[1] if len(sys.argv) > 1 else "target/debug/throughline")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        path, sent = trace(binary, folder / "on", {})
        counts = check(path)
        print(f"With syncs, of {sent}: {dict(counts)}")
        assert (
            counts.keys() == {"answers synced", "frames synced"}
            and counts["answers synced"] == sent
        )

        library = str(folder / "no-syncs.so")
        source = "".join(f"int {name}(int file) {{ return 0; }}" for name in SYNCS)
        subprocess.run(
            ["cc", "-shared", "-xc", "-o", library, "-"], input=source.encode(), check=True
        )
        path, sent = trace(binary, folder / "off", {"LD_PRELOAD": library})
        counts = check(path)
        print(f"Without, of {sent}: {dict(counts)}")
        assert counts["answers too early"] == sent


if __name__ == "__main__":
    main()
