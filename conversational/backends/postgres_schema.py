"""The tables of a PostgreSQL memory. docs/storage.md describes them."""

from typing import LiteralString

# Migration N takes a database from format N - 1 to format N. A released one never changes.
MIGRATIONS: tuple[LiteralString, ...] = (
    """
    CREATE TABLE conversational_settings (key text PRIMARY KEY, value text NOT NULL);
    INSERT INTO conversational_settings VALUES ('format', '0');
    CREATE TABLE conversational_sessions (
        session_id text COLLATE "C" PRIMARY KEY, user_id text COLLATE "C", messages bigint NOT NULL DEFAULT 0,
        updated_at float8 NOT NULL DEFAULT 0, last_seq bigint NOT NULL DEFAULT 0);
    CREATE INDEX ON conversational_sessions (user_id);
    CREATE TABLE conversational_messages (
        seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        session_id text COLLATE "C" NOT NULL REFERENCES conversational_sessions ON DELETE CASCADE,
        id text NOT NULL, turn_id text NOT NULL, at float8 NOT NULL, role text NOT NULL, name text,
        text text NOT NULL, extra text NOT NULL, branch text NOT NULL);
    CREATE UNIQUE INDEX ON conversational_messages (session_id, md5(id));
    CREATE INDEX ON conversational_messages (session_id, seq);
    CREATE TABLE conversational_pins (
        key text NOT NULL, text text NOT NULL,
        session_id text COLLATE "C" REFERENCES conversational_sessions ON DELETE CASCADE, user_id text COLLATE "C");
    CREATE UNIQUE INDEX ON conversational_pins (session_id, md5(key));
    CREATE UNIQUE INDEX ON conversational_pins (user_id, md5(key));
    CREATE TABLE conversational_vectors (
        seq bigint PRIMARY KEY REFERENCES conversational_messages ON DELETE CASCADE,
        space text NOT NULL, data bytea NOT NULL);
    """,
    """
    ALTER TABLE conversational_sessions ADD COLUMN edits bigint NOT NULL DEFAULT 0,
        ADD COLUMN note_writes bigint NOT NULL DEFAULT 0, ADD COLUMN revision bigint NOT NULL DEFAULT 0;
    CREATE INDEX ON conversational_sessions (user_id, revision);
    DROP INDEX IF EXISTS conversational_sessions_user_id_idx;
    CREATE TABLE conversational_users (
        user_id text COLLATE "C" PRIMARY KEY, epoch text NOT NULL DEFAULT md5(random()::text || clock_timestamp()),
        revision bigint NOT NULL DEFAULT 0);
    INSERT INTO conversational_users SELECT DISTINCT user_id FROM conversational_sessions WHERE user_id IS NOT NULL;
    CREATE FUNCTION conversational_count_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF TG_OP = 'DELETE' THEN
            UPDATE conversational_users SET epoch = DEFAULT WHERE user_id = OLD.user_id;
            DELETE FROM conversational_users WHERE user_id = OLD.user_id
                AND NOT EXISTS (SELECT 1 FROM conversational_sessions WHERE user_id = OLD.user_id);
        ELSIF NEW.user_id IS NOT NULL THEN
            INSERT INTO conversational_users AS u (user_id) VALUES (NEW.user_id)
                ON CONFLICT (user_id) DO UPDATE SET revision = u.revision + 1 RETURNING revision INTO NEW.revision;
        END IF;
        RETURN NEW;
    END $$;
    CREATE TRIGGER session_changed BEFORE INSERT OR UPDATE ON conversational_sessions
        FOR EACH ROW EXECUTE FUNCTION conversational_count_change();
    CREATE TRIGGER session_deleted AFTER DELETE ON conversational_sessions
        FOR EACH ROW EXECUTE FUNCTION conversational_count_change();
    CREATE TABLE conversational_notes (
        session_id text COLLATE "C" REFERENCES conversational_sessions ON DELETE CASCADE, id text, body text NOT NULL,
        PRIMARY KEY (session_id, id));
    """,
    """
    CREATE TABLE conversational_ledger (
        scope text COLLATE "C", key text COLLATE "C", value text NOT NULL, PRIMARY KEY (scope, key));
    INSERT INTO conversational_ledger SELECT 'searches', 'needless', ''
        WHERE NOT EXISTS (SELECT 1 FROM conversational_sessions);
    CREATE INDEX ON conversational_messages (session_id, at, seq);
    CREATE INDEX ON conversational_messages (at);
    CREATE INDEX ON conversational_sessions (user_id, updated_at);
    """,
)
