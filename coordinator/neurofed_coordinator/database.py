"""The coordinator's SQLite database, and the migrations that bring any earlier one up to date."""

import sqlite3
from pathlib import Path

from neurofed_common.errors import NeuroFedError, require_format

# Append only. A database's `user_version` is the number of these that it has had.
MIGRATIONS = [
    """
    CREATE TABLE members (
        name TEXT PRIMARY KEY COLLATE NOCASE,
        role TEXT NOT NULL,
        invitation_serial TEXT NOT NULL,
        certificate TEXT  -- PEM, once enrolled
    );
    CREATE TABLE runs (
        position INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        name TEXT NOT NULL,
        submitter TEXT NOT NULL,
        status INTEGER NOT NULL,
        record BLOB NOT NULL  -- neurofed.v1.Run
    );
    CREATE TABLE rounds (
        run TEXT NOT NULL REFERENCES runs (id),
        number INTEGER NOT NULL,  -- counted over all arms
        record BLOB NOT NULL,  -- neurofed.v1.Round
        PRIMARY KEY (run, number)
    );
    """,
    "ALTER TABLE members ADD COLUMN rekeying INTEGER NOT NULL DEFAULT 0;  -- an unused invitation may change its key\n",
]


def open_database(path: Path) -> sqlite3.Connection:
    try:
        database = sqlite3.connect(path)
        database.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON;")
        (version,) = database.execute("PRAGMA user_version").fetchone()
    except sqlite3.DatabaseError as error:
        raise NeuroFedError(f"Cannot open {path}: {error}. Restore it from a backup.") from None
    if version > len(MIGRATIONS):
        require_format(path, version, len(MIGRATIONS))
    for number, script in enumerate(MIGRATIONS[version:], start=version + 1):
        database.executescript(f"BEGIN; {script} PRAGMA user_version={number}; COMMIT;")
    return database
