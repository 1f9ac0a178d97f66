"""The store of flagged uploads: one SQLite database, and a file for each upload.

Files are written and removed only inside a write transaction, which SQLite gives to one process at a time. So any
number of workers can share a store, and a kill leaves at most a stray file or row, which `tidy` removes.
"""

import json
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from steadygaze.errors import DataError, NotKeptError, UnavailableError
from steadygaze.review.schemas import Entries, Entry, Evidence, Filters, Sighted, Verdict

FORMAT_VERSION = 1
DATABASE, UPLOADS, SUFFIX = "review.sqlite", "uploads", ".upload"
MOST_OF_A_SEARCH = 20
CONFLICT_P_VALUE = 1e-4
"""A conflict ranks at least as high as this p-value would, whatever the image looks like on its own."""
LOCK_SECONDS = 20
ROW_BYTES = 8192
"""What an upload takes beyond its content: its row, and the unused ends of a page and of a disk block."""
TABLES = (
    """CREATE TABLE uploads (
        id INTEGER PRIMARY KEY AUTOINCREMENT, bytes INTEGER NOT NULL, suspicion REAL NOT NULL,
        times INTEGER NOT NULL DEFAULT 1, verdict TEXT NOT NULL DEFAULT 'unreviewed', time REAL NOT NULL,
        sha256 TEXT NOT NULL, model TEXT NOT NULL, model_version TEXT NOT NULL, key TEXT NOT NULL,
        request_id TEXT NOT NULL, place INTEGER NOT NULL, label TEXT NOT NULL, p_value REAL NOT NULL,
        reasons TEXT NOT NULL, search TEXT NOT NULL, UNIQUE (sha256, model, key))""",
    "CREATE INDEX by_search ON uploads (search)",
    """CREATE TABLE evidence (
        id INTEGER PRIMARY KEY REFERENCES uploads ON DELETE CASCADE, thumbnail TEXT NOT NULL, json TEXT NOT NULL)""",
)
MATCHING = """FROM uploads WHERE time > :since AND model = coalesce(:model, model) AND key = coalesce(:key, key)
    AND verdict = coalesce(:verdict, verdict) AND sha256 = coalesce(:sha256, sha256)
    AND instr(reasons, coalesce(:reason, '['))"""
NEXT_TO_GO = """SELECT id FROM uploads
    ORDER BY verdict != 'unreviewed', sum(bytes) OVER (PARTITION BY key, verdict = 'unreviewed') DESC, time LIMIT 1"""


class Store:
    """When it is full, the oldest unreviewed upload of the key that has the most goes first. Verdicts go last."""

    def __init__(self, folder: Path, most_bytes: float = float("inf"), seconds: float = float("inf")) -> None:
        self._folder, self._most_bytes, self._seconds = folder, most_bytes, seconds

    def create(self) -> None:
        """Make the store, unless it is there."""
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self._folder / UPLOADS).mkdir(mode=0o700, exist_ok=True)
            if not (self._folder / DATABASE).exists():
                (self._folder / DATABASE).touch(0o600)
        except OSError as error:
            raise DataError(f"cannot keep flagged uploads in {self._folder} ({error.strerror})") from error
        with self._transaction("IMMEDIATE", new=True) as database:
            if not database.execute("PRAGMA user_version").fetchone()[0]:
                for statement in (*TABLES, f"PRAGMA user_version = {FORMAT_VERSION}"):
                    database.execute(statement)

    @contextmanager
    def _transaction(self, kind: str = "DEFERRED", *, new: bool = False) -> Iterator[sqlite3.Connection]:
        address = f"{(self._folder / DATABASE).resolve().as_uri()}?mode=rw"
        try:
            with closing(sqlite3.connect(address, timeout=LOCK_SECONDS, isolation_level=None, uri=True)) as database:
                database.row_factory = sqlite3.Row
                if (found := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
                    raise DataError(f"{self._folder} is a store of format {found}; upgrade steadygaze to open it")
                # A deleted upload's pictures must not linger in free pages, and the file must shrink.
                database.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;")
                if new and not found:
                    database.execute("PRAGMA auto_vacuum = FULL")
                with database:
                    database.execute(f"BEGIN {kind}")
                    yield database
        except (sqlite3.Error, OSError) as error:
            cause = getattr(error, "strerror", error)
            raise UnavailableError(f"the store of flagged uploads in {self._folder} failed ({cause})") from error

    def _file(self, number: int) -> Path:
        """Its suffix keeps viewers from opening it, and `calibrate` from taking it for a trusted image."""
        return self._folder / UPLOADS / f"{number}{SUFFIX}"

    def _remove(self, database: sqlite3.Connection, query: str, *values: Any) -> int:
        numbers = [row["id"] for row in database.execute(query, values)]
        # The files go first. On a full disk, that makes room for the database's journal.
        for number in numbers:
            self._file(number).unlink(missing_ok=True)
        database.executemany("DELETE FROM uploads WHERE id = ?", [(number,) for number in numbers])
        return len(numbers)

    def count_again(self, sha256: str, model: str, key: str) -> bool:
        """Note that this very file came again, if the store has it."""
        with self._transaction("IMMEDIATE") as database:
            update = "UPDATE uploads SET times = times + 1, time = ? WHERE (sha256, model, key) = (?, ?, ?)"
            return database.execute(update, (time.time(), sha256, model, key)).rowcount > 0

    def add(self, sighted: Sighted, evidence: Evidence, content: bytes) -> bool:
        """False if there is no room for it."""
        document = evidence.model_dump_json()
        row: dict[str, Any] = sighted.model_dump(exclude={"thumbnail"}) | {
            "time": sighted.time.timestamp(),
            "reasons": json.dumps(sighted.reasons),
            "bytes": len(content) + len(document) + len(sighted.thumbnail) + ROW_BYTES,
            "suspicion": min(sighted.p_value, CONFLICT_P_VALUE if "conflict" in sighted.reasons else 1),
        }
        with self._transaction("IMMEDIATE") as database:
            (judged,) = database.execute("SELECT total(bytes) FROM uploads WHERE verdict != 'unreviewed'").fetchone()
            if judged + row["bytes"] > self._most_bytes:
                return False
            insert = f"INSERT OR IGNORE INTO uploads ({', '.join(row)}) VALUES (:{', :'.join(row)}) RETURNING id"
            if not (made := database.execute(insert, row).fetchall()):
                return True
            number = made[0]["id"]
            of_its_search = "SELECT id FROM uploads WHERE search = ? AND verdict = 'unreviewed' ORDER BY id DESC"
            self._remove(database, f"{of_its_search} LIMIT -1 OFFSET ?", sighted.search, MOST_OF_A_SEARCH)
            self._make_room(database)
            if not database.execute("SELECT 1 FROM uploads WHERE id = ?", (number,)).fetchone():
                return False
            database.execute("INSERT INTO evidence VALUES (?, ?, ?)", (number, sighted.thumbnail, document))
            with self._file(number).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        return True

    def _make_room(self, database: sqlite3.Connection) -> None:
        while database.execute("SELECT total(bytes) FROM uploads").fetchone()[0] > self._most_bytes:
            self._remove(database, NEXT_TO_GO)

    def tidy(self) -> None:
        """Remove what is too old or too much, and what a kill or a full disk has left half written."""
        with self._transaction("IMMEDIATE") as database:
            rows = {self._file(row["id"]): row["id"] for row in database.execute("SELECT id FROM uploads")}
            files = set((self._folder / UPLOADS).glob(f"*{SUFFIX}"))
            for stray in files - rows.keys():
                stray.unlink()
            for missing in rows.keys() - files:
                self._remove(database, "SELECT ? AS id", rows[missing])
            self._remove(database, "SELECT id FROM uploads WHERE time <= ?", time.time() - self._seconds)
            self._make_room(database)

    def entries(self, filters: Filters) -> Entries:
        values = filters.model_dump() | {"since": time.time() - self._seconds}
        order = "min(suspicion) OVER (PARTITION BY search), search, suspicion, id DESC"
        thumbnail = "SELECT thumbnail FROM evidence WHERE id = ?"
        with self._transaction() as database:
            entries = [
                {**row, **database.execute(thumbnail, (row["id"],)).fetchone(), "reasons": json.loads(row["reasons"])}
                for row in database.execute(f"SELECT * {MATCHING} ORDER BY {order} LIMIT :limit OFFSET :offset", values)
            ]
            total = database.execute(f"SELECT count(*) {MATCHING}", values).fetchone()[0]
            models, keys = (
                [row[0] for row in database.execute(f"SELECT DISTINCT {column} FROM uploads ORDER BY 1")]
                for column in ("model", "key")
            )
        return Entries(entries=list(map(Entry.model_validate, entries)), total=total, models=models, keys=keys)

    def evidence(self, number: int) -> Evidence:
        with self._transaction() as database:
            if not (row := database.execute("SELECT json FROM evidence WHERE id = ?", (number,)).fetchone()):
                raise NotKeptError(number)
        return Evidence.model_validate_json(row["json"])

    def judge(self, number: int, verdict: Verdict) -> None:
        with self._transaction("IMMEDIATE") as database:
            if not database.execute("UPDATE uploads SET verdict = ? WHERE id = ?", (verdict, number)).rowcount:
                raise NotKeptError(number)

    def delete(self, number: int) -> None:
        with self._transaction("IMMEDIATE") as database:
            if not self._remove(database, "SELECT id FROM uploads WHERE id = ?", number):
                raise NotKeptError(number)

    def harmless(self) -> list[Path]:
        """The files of the uploads that were judged harmless."""
        with self._transaction() as database:
            return [
                self._file(row["id"]) for row in database.execute("SELECT id FROM uploads WHERE verdict = 'harmless'")
            ]
