"""Local models as their makers publish them. These are tiny ones, and the hub is a mock on loopback."""

import hashlib
import importlib.util
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx
import pytest
from helpers import age_out, exchange, run_python
from onnx import TensorProto, helper, numpy_helper

from conversational import VectorMemory, local_embeddings

WORDS = ["?", "bees", "honey", "wax"]
TABLE = np.eye(len(WORDS), 300, dtype=np.float32)
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {
        "type": "WordPiece",
        "vocab": {word: number for number, word in enumerate(WORDS)},
        "unk_token": "?",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    },
}


def make_model(folder, *, inputs=(), has_own_pooling=False, has_outside_weights=False, files=()):
    """Each token's vector is its row of `TABLE`. Its own pooling, if it has any, negates their sum."""
    (folder / "onnx").mkdir(parents=True)
    nodes = [helper.make_node("Gather", ["table", "input_ids"], ["tokens"])]
    outputs = [helper.make_tensor_value_info("tokens", TensorProto.FLOAT, None)]
    if has_own_pooling:
        nodes.append(helper.make_node("ReduceSum", ["tokens", "axis"], ["sum"], keepdims=0))
        nodes.append(helper.make_node("Neg", ["sum"], ["sentence_embedding"]))
        outputs.append(helper.make_tensor_value_info("sentence_embedding", TensorProto.FLOAT, None))
    given = [("input_ids", TensorProto.INT64, ["batch", "length"]), *inputs]
    weights = [numpy_helper.from_array(TABLE, "table"), numpy_helper.from_array(np.array([1]), "axis")]
    graph = helper.make_graph(nodes, "tiny", [helper.make_tensor_value_info(*item) for item in given], outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "onnx/model.onnx", save_as_external_data=has_outside_weights, location="model.onnx_data")
    for name, content in {"tokenizer.json": TOKENIZER, **dict(files)}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return str(folder)


def vector_of(model, text):
    return np.round(local_embeddings(model).embed_query(text)[: len(WORDS)], 2).tolist()


def test_a_models_own_sentence_embedding_is_used(tmp_path):
    assert vector_of(make_model(tmp_path, has_own_pooling=True), "bees") == [0, -1, 0, 0]


def test_a_decoder_gets_its_positions_and_an_empty_cache(tmp_path):
    inputs = [("position_ids", TensorProto.INT64, ["batch", "length"])]
    inputs.append(("past_key_values.0.key", TensorProto.FLOAT, ["batch", 8, "past", 16]))
    model = make_model(tmp_path, inputs=inputs, files={"1_Pooling/config.json": {"pooling_mode_lasttoken": True}})
    assert vector_of(model, "bees honey") == [0, 0, 1, 0]


def test_a_model_reads_no_more_tokens_than_it_says(tmp_path):
    model = make_model(tmp_path, files={"sentence_bert_config.json": {"max_seq_length": 2}})
    assert vector_of(model, "bees honey honey bees") == [0, 1, 0, 0]


def test_vectors_that_an_earlier_release_pooled_otherwise_stay_usable(tmp_path, db):
    with VectorMemory(db, embedder=f"local:{make_model(tmp_path / 'old')}") as memory:
        memory.add(["bees"], session_id="s")
    with VectorMemory(db, embedder=f"local:{make_model(tmp_path / 'new', has_own_pooling=True)}") as memory:
        assert memory.search("bees", session_id="s")[0].cosine == pytest.approx(1)


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        path = self.server.folder / self.path.partition("/resolve/")[2].partition("/")[2].partition("?")[0]
        data = path.read_bytes() if path.is_file() else b""
        self.send_response(200 if data else 404)
        headers = {"X-Repo-Commit": "1" * 40, "ETag": hashlib.sha1(data).hexdigest(), "Content-Length": len(data)}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def from_hub(tmp_path):
    """Runs a script in which the hub has the folder `repository`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = tmp_path / "repository"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {key: value for key, value in os.environ.items() if key != "CONVERSATIONAL_OFFLINE"}
        settings |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path / "cache")}
        yield lambda script: run_python(f"from conversational import *\n{script}", env=settings)
        server.shutdown()


def test_outside_weights_are_fetched_and_so_is_a_pooling_file_once_the_model_is_cached(tmp_path, from_hub):
    script = "print([round(value, 1) for value in local_embeddings('maker/tiny').embed_query('bees honey')[:3]])"
    make_model(tmp_path / "repository", has_outside_weights=True)
    assert from_hub(script) == "[0.0, 0.7, 0.7]\n"
    (tmp_path / "repository/1_Pooling").mkdir()
    (tmp_path / "repository/1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    assert from_hub(script) == "[0.0, 1.0, 0.0]\n"


def test_a_repository_with_no_onnx_file_names_the_extra(tmp_path, from_hub):
    (tmp_path / "repository").mkdir()
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / "repository" / name).write_text("{}")
    script = """
sys.modules["sentence_transformers"] = None
from conversational.recall import tokens
tokens._counter = lambda: type("Counter", (), {"count": staticmethod(len)})  # So that nothing is downloaded for it.
print(VectorMemory(embedder="multilingual").recall("Hallo", session_id="s").errors)"""
    said = from_hub(script)
    assert "pip install '.[sentence-transformers]'" in said and "network" not in said


@pytest.mark.skipif(
    not importlib.util.find_spec("sentence_transformers"), reason="that extra is gigabytes with PyTorch"
)
def test_the_multilingual_model_recalls_across_languages(monkeypatch, caplog):
    monkeypatch.delenv("CONVERSATIONAL_OFFLINE")
    with VectorMemory(embedder="multilingual") as memory:
        exchange(memory, "Ich wohne in Leipzig.")
        age_out(memory)
        assert memory.recall("¿Dónde vivo?", session_id="s").relevant[0].excerpt == "Ich wohne in Leipzig."
    assert not [record for record in caplog.records if record.name == "conversational"]
