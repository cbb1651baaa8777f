"""Damage a store's file as a bad disk would."""

import contextlib
import hashlib
import sqlite3


def page_size(file):
    with file.open("rb") as opened:
        return int.from_bytes(opened.read(18)[16:])


def sql(file, statement, *values):
    with contextlib.closing(sqlite3.connect(file)) as db, db:
        return db.execute(statement, values).fetchall()


def overwrite(file, at, data):
    with file.open("r+b") as opened:
        opened.seek(at)
        opened.write(data)


def flip_bit(file, at, bit=0):
    overwrite(file, at, bytes([file.read_bytes()[at] ^ 1 << bit]))


def zero_page(file, at):
    size = page_size(file)
    overwrite(file, at - at % size, bytes(size))


def root_of(file, table):
    """The offset of the first page of a table or an index."""
    ((page,),) = sql(file, "SELECT rootpage FROM sqlite_master WHERE name = ?", table)
    return (page - 1) * page_size(file)


def change_group(file, run_id, seq):
    """Flip one bit in the last byte of a group, which is of a token or a logprob."""
    query = (
        "SELECT groups.rowid, packed FROM runs JOIN stream USING (run) JOIN groups "
        "USING (run, number) WHERE seq = ? AND instr(heading, ?)"
    )
    ((rowid, packed),) = sql(file, query, seq, run_id.encode())
    changed = packed[:-1] + bytes([packed[-1] ^ 1])
    sql(file, "UPDATE groups SET packed = ? WHERE rowid = ?", changed, rowid)


def zero_page_of_group(file, seq):
    """Zero a page that holds only this group. Another group may have a page with the same bytes."""
    query = "SELECT packed FROM groups JOIN stream USING (run, number) WHERE seq = ?"
    ((packed,),), whole = sql(file, query, seq), file.read_bytes()
    size = page_size(file)
    for at in range(0, len(whole), size):
        if whole[at + 4 : at + size // 2] in packed:  # An overflow page starts with a link.
            zero_page(file, at)
            if sql(file, query, seq) != [(packed,)]:
                return
            overwrite(file, at, whole[at : at + size])
    raise AssertionError("The group has no page of its own.")


def digests(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
