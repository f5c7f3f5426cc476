"""Real sentence models that the hub has only as safetensors, run in NumPy as LangChain embedders."""

import json
from pathlib import Path

import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download
from langchain_core.embeddings import Embeddings
from safetensors.numpy import load_file


class Bert(Embeddings):
    def __init__(self, name, query_prefix="", document_prefix=""):
        self.prefixes = query_prefix, document_prefix
        self.weights = load_file(hf_hub_download(name, "model.safetensors"))
        self.config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
        settings = json.loads(Path(hf_hub_download(name, "tokenizer.json")).read_bytes())
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps({**settings, "padding": None, "truncation": None}))
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def embed_query(self, text):
        return self._embed([self.prefixes[0] + text])[0]

    def embed_documents(self, texts):
        return self._embed([self.prefixes[1] + text for text in texts])

    def _embed(self, texts):
        """Texts of one length go together, so that nothing is padded."""
        encoded = [self.tokenizer.encode(text).ids[:256] for text in texts]
        vectors = {}
        for length in set(map(len, encoded)):
            group = [number for number, ids in enumerate(encoded) if len(ids) == length]
            vectors.update(zip(group, self._forward(np.array([encoded[n] for n in group])).tolist(), strict=True))
        return [vectors[number] for number in range(len(texts))]

    def _dense(self, name, x):
        flat = x.reshape(-1, x.shape[-1]) @ self.weights[f"{name}.weight"].T + self.weights[f"{name}.bias"]
        return flat.reshape(*x.shape[:-1], -1)

    def _norm(self, name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * self.weights[f"{name}.LayerNorm.weight"] + self.weights[f"{name}.LayerNorm.bias"]

    def _forward(self, ids):
        batch, length = ids.shape
        parts = {"word": ids, "position": np.arange(length), "token_type": 0}
        x = sum(self.weights[f"embeddings.{kind}_embeddings.weight"][rows] for kind, rows in parts.items())
        x = self._norm("embeddings", x)
        for number in range(self.config["num_hidden_layers"]):
            layer, heads = f"encoder.layer.{number}", self.config["num_attention_heads"]
            query, key, value = (
                self._dense(f"{layer}.attention.self.{part}", x).reshape(batch, length, heads, -1).swapaxes(1, 2)
                for part in ("query", "key", "value")
            )
            scores = query @ key.swapaxes(2, 3) / query.shape[-1] ** 0.5
            attention = np.exp(scores - scores.max(-1, keepdims=True))
            mixed = (attention / attention.sum(-1, keepdims=True) @ value).swapaxes(1, 2).reshape(x.shape)
            x = self._norm(f"{layer}.attention.output", x + self._dense(f"{layer}.attention.output.dense", mixed))
            inner = self._dense(f"{layer}.intermediate.dense", x)
            inner = inner * (1 + np.tanh(0.7978846 * inner * (1 + 0.044715 * inner * inner))) / 2
            x = self._norm(f"{layer}.output", x + self._dense(f"{layer}.output.dense", inner))
        return x.mean(axis=1)


def e5():
    return Bert("intfloat/e5-small-v2", "query: ", "passage: ")


def multilingual():
    return Bert("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
