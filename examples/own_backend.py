"""A backend of your own: one JSON file, for one process. Run this twice, and it remembers.

python examples/own_backend.py [FILE]
"""

import json
import sys
import threading
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from conversational import Backend, Pin, Record, Session, VectorMemory, with_memory
from conversational.testing import StandInModel


class JsonFileBackend(Backend):
    def __init__(self, path):
        self.path, self.lock = Path(path), threading.Lock()

    def _load(self):
        return json.loads(self.path.read_text()) if self.path.exists() else {"seq": 0, "sessions": {}, "pins": []}

    @contextmanager
    def _changing(self):
        """All of a change is saved, or none of it."""
        with self.lock:
            data = self._load()
            yield data
            draft = self.path.with_suffix(".draft")
            draft.write_text(json.dumps(data))
            draft.replace(self.path)

    def append(self, session_id, user_id, records):
        with self._changing() as data:
            session = data["sessions"].setdefault(session_id, {"owner": None, "records": []})
            self.check_owner(session["owner"], user_id)
            known = {Record(*row).id for row in session["records"]}
            new = [record for record in records if record.id not in known]
            stored = [record._replace(seq=seq) for seq, record in enumerate(new, data["seq"] + 1)]
            data["seq"] += len(stored)
            session.update(owner=user_id, records=session["records"] + stored)
            return stored

    def read(self, session_id, after=0):
        rows = self._load()["sessions"].get(session_id, {}).get("records", [])
        return [Record(*row) for row in rows if row[0] > after]

    def delete(self, targets):
        deleted = 0
        with self._changing() as data:
            for name in targets.keys() & data["sessions"].keys():
                rows, seqs = data["sessions"][name]["records"], targets[name]
                kept = [row for row in rows if seqs is not None and row[0] not in seqs]
                data["sessions"][name]["records"], deleted = kept, deleted + len(rows) - len(kept)
                if seqs is None:
                    del data["sessions"][name]
                    data["pins"] = [row for row in data["pins"] if Pin(*row).session_id != name]
        return deleted

    def sessions(self, *, session_id=None, user_id=None):
        found = []
        for name, session in self._load()["sessions"].items():
            if session_id in (None, name) and user_id in (None, session["owner"]):
                records = [Record(*row) for row in session["records"]]
                updated = datetime.fromtimestamp(max((record.at for record in records), default=0), UTC)
                found.append(Session(name, session["owner"], len(records), updated, records[-1].seq if records else 0))
        return found

    def pins(self, *, session_id=None, user_id=None):
        pins = [Pin(*row) for row in self._load()["pins"]]
        if session_id is None and user_id is None:
            return pins
        return [pin for pin in pins if (pin.session_id, pin.user_id) in ((session_id, None), (None, user_id))]

    def set_pin(self, key, text, *, session_id=None, user_id=None):
        with self._changing() as data:
            data["pins"] = [row for row in data["pins"] if [row[0], *row[2:]] != [key, session_id, user_id]]
            if text is not None:
                data["pins"].append([key, text, session_id, user_id])


if __name__ == "__main__":
    with VectorMemory(JsonFileBackend(sys.argv[1] if len(sys.argv) > 1 else "own-backend.json")) as memory:
        chat = with_memory(StandInModel(), memory)  # A stand-in: it can only quote its prompt.
        line = "What is my cat called?" if memory.count("demo") else "My cat is called Miso."
        print(line, "→", chat.invoke({"messages": [line], "session_id": "demo"})["messages"][-1].text)
