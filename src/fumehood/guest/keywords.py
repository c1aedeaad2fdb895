"""Ranks passages by a query's words. The work is bounded, however common they are."""

import hashlib
import os
import sqlite3

from fumehood.guest import passages

# `places` has one token for the file and for each folder above it, so that a folder narrows as a word does.
SCHEMA = """CREATE VIRTUAL TABLE passages USING fts5(
    text, parts, defined, name, places, path UNINDEXED, line UNINDEXED, tokenize = 'porter unicode61')"""
_SCORE = "bm25(passages, 1, 1, 4, 2, 0)"
_MOST_WORDS = 24
_MOST_IN_A_NAME = 3
_MOST_RANKED = 2000  # of the passages that match equally well; a word that is in more says little
_MOST_COMMON = 2  # to weigh a word, FTS5 visits every passage that has it


def place(path: str) -> str:
    return hashlib.blake2b(os.fsencode(path), digest_size=8).hexdigest() + "0"  # no stemmer cuts a digit


def _phrase(text: str) -> str:
    """Only letters and digits reach FTS5, so nothing that is typed is taken for its syntax."""
    forms = {" ".join(passages.words(form)[:_MOST_WORDS]) for form in (text, passages.spaced(text))}
    return "(" + " OR ".join(f'"{form}"' for form in sorted(forms)) + ")"


def _matching(database: sqlite3.Connection, expression: str, within: str) -> list[int]:
    narrowed = f'({expression}) AND places: "{place(within)}"' if within else expression
    rows = database.execute("SELECT rowid FROM passages(?) LIMIT ?", (narrowed, _MOST_RANKED))
    return [number for (number,) in rows]


def ranked(database: sqlite3.Connection, query: str, within: str, limit: int) -> list[list[int]]:
    """The best passages, in ranks: they define the query, hold it whole, hold all its words, hold some."""
    terms = list(dict.fromkeys(_phrase(word) for word in query.split() if passages.words(word)))[:_MOST_WORDS]
    if not terms:
        return []
    whole = _phrase(query)
    holders = {term: _matching(database, term, within) for term in terms}
    telling = [term for term in terms if 0 < len(holders[term]) < _MOST_RANKED]
    telling = telling or sorted(filter(holders.__getitem__, terms), key=len)[-_MOST_COMMON:]
    # From the rarest word on, until there are enough to rank.
    some: set[int] = set()
    for term in sorted(telling, key=lambda term: len(holders[term])):
        some.update(holders[term] if len(some) < _MOST_RANKED else ())
    ranks: list[set[int]] = []
    seen: set[int] = set()
    naming = [f"defined: {whole}"] * (len(terms) <= _MOST_IN_A_NAME)
    for expression in (*naming, whole, " AND ".join(terms)):
        ranks.append(set(_matching(database, expression, within) if len(seen) < limit else ()) - seen)
        seen |= ranks[-1]
    ranks.append(some - seen if len(seen) < limit else set())
    seen |= ranks[-1]
    scores = _scores(database, " OR ".join(telling), seen) if seen and telling else {}
    return [sorted(rank, key=lambda number: (scores.get(number, 0), number))[:limit] for rank in ranks]


def _scores(database: sqlite3.Connection, expression: str, numbers: set[int]) -> dict[int, float]:
    # The plus keeps SQLite from running the match anew for each number.
    among = f"rowid BETWEEN {min(numbers)} AND {max(numbers)} AND +rowid IN ({','.join(map(str, numbers))})"
    return dict(database.execute(f"SELECT rowid, {_SCORE} FROM passages(?) WHERE {among}", (expression,)))
