-- The index for searching older tasks, which are put on it a shelf at a time.
CREATE TABLE shelves (
    number INTEGER PRIMARY KEY,
    last_id TEXT NOT NULL UNIQUE,
    ids TEXT NOT NULL               -- in order, with spaces between them
);

CREATE TABLE shelved_words (
    word TEXT NOT NULL,             -- payload: a word of a title, or a fact such as `=kind=triage`
    shelf INTEGER NOT NULL,
    places TEXT NOT NULL,           -- in hex, a bit for each of the shelf's ids
    PRIMARY KEY (word, shelf)
);
