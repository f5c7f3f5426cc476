"""The tables of a SQLite memory. docs/storage.md describes them."""

_COUNT_A_CHANGE = """WHEN new.user_id IS NOT NULL BEGIN
    INSERT INTO users SELECT new.user_id, hex(randomblob(8)), 0
        WHERE NOT EXISTS (SELECT 1 FROM users WHERE user_id = new.user_id);
    UPDATE users SET revision = revision + 1 WHERE user_id = new.user_id;
    UPDATE sessions SET revision = (SELECT revision FROM users WHERE user_id = new.user_id)
        WHERE session_id = new.session_id;
END"""
_STRAY_PINS = "FROM pins WHERE session_id IS NOT NULL AND session_id NOT IN (SELECT session_id FROM sessions)"

# Migration N takes a file from format N - 1 to format N. A released one never changes.
MIGRATIONS = (
    (
        """CREATE TABLE sessions (
            session_id TEXT PRIMARY KEY, user_id TEXT, messages INTEGER NOT NULL DEFAULT 0,
            updated_at REAL NOT NULL DEFAULT 0, last_seq INTEGER NOT NULL DEFAULT 0) WITHOUT ROWID""",
        "CREATE INDEX sessions_by_user ON sessions (user_id) WHERE user_id IS NOT NULL",
        """CREATE TABLE messages (
            seq INTEGER PRIMARY KEY AUTOINCREMENT, session_id TEXT NOT NULL, id TEXT NOT NULL, turn_id TEXT NOT NULL,
            at REAL NOT NULL, role TEXT NOT NULL, branch TEXT NOT NULL, slot INTEGER NOT NULL,
            UNIQUE (session_id, id))""",
        "CREATE INDEX messages_by_session ON messages (session_id, seq)",
        "CREATE TABLE pins (slot INTEGER PRIMARY KEY, session_id TEXT, user_id TEXT)",
        "CREATE INDEX pins_by_session ON pins (session_id)",
        "CREATE INDEX pins_by_user ON pins (user_id)",
        "CREATE TABLE slots (slot INTEGER PRIMARY KEY, body TEXT NOT NULL)",
        "CREATE TABLE free_slots (size INTEGER, slot INTEGER, PRIMARY KEY (size, slot)) WITHOUT ROWID",
        "CREATE TABLE vectors (seq INTEGER PRIMARY KEY, space TEXT NOT NULL, data BLOB NOT NULL)",
        "CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    ),
    (
        "ALTER TABLE sessions ADD COLUMN edits INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE sessions ADD COLUMN note_writes INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE sessions ADD COLUMN revision INTEGER NOT NULL DEFAULT 0",
        "DROP INDEX sessions_by_user",
        "CREATE INDEX sessions_by_user ON sessions (user_id, revision) WHERE user_id IS NOT NULL",
        "CREATE TABLE users (user_id TEXT PRIMARY KEY, epoch TEXT NOT NULL, revision INTEGER NOT NULL) WITHOUT ROWID",
        """INSERT INTO users SELECT user_id, hex(randomblob(8)), 0 FROM sessions
           WHERE user_id IS NOT NULL GROUP BY user_id""",
        f"CREATE TRIGGER session_added AFTER INSERT ON sessions {_COUNT_A_CHANGE}",
        f"""CREATE TRIGGER session_changed AFTER UPDATE OF user_id, messages, last_seq, edits, note_writes ON sessions
            {_COUNT_A_CHANGE}""",
        """CREATE TRIGGER session_deleted AFTER DELETE ON sessions WHEN old.user_id IS NOT NULL BEGIN
               UPDATE users SET epoch = hex(randomblob(8)) WHERE user_id = old.user_id;
               DELETE FROM users WHERE user_id = old.user_id
                   AND NOT EXISTS (SELECT 1 FROM sessions WHERE user_id = old.user_id);
           END""",
        """CREATE TABLE notes (
            session_id TEXT, id TEXT, slot INTEGER NOT NULL, PRIMARY KEY (session_id, id)) WITHOUT ROWID""",
        # In format 1, a pin that raced with `forget` could outlive its session, and reach that id's next user.
        f"""UPDATE slots SET body = printf('%*s', length(CAST(body AS BLOB)), '')
            WHERE slot IN (SELECT slot {_STRAY_PINS})""",
        f"DELETE {_STRAY_PINS}",
    ),
    (
        "CREATE TABLE ledger (scope TEXT, key TEXT, value TEXT NOT NULL, PRIMARY KEY (scope, key)) WITHOUT ROWID",
        "INSERT INTO ledger SELECT 'searches', 'needless', '' WHERE NOT EXISTS (SELECT 1 FROM sessions)",
        "ALTER TABLE vectors ADD COLUMN slot INTEGER",
        "ALTER TABLE vectors ADD COLUMN size INTEGER",
        "CREATE INDEX messages_by_time ON messages (session_id, at)",
        "CREATE INDEX messages_by_age ON messages (at)",
        "CREATE INDEX sessions_by_time ON sessions (user_id, updated_at) WHERE user_id IS NOT NULL",
    ),
)
