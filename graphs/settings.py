"""The model and the memory that the served graphs share."""

import functools
import os

from conversational import VectorMemory
from conversational.testing import StandInModel


def default_model():
    """The OpenAI-compatible model that GRAPHS_MODEL names, or else a stand-in that can only quote its prompt."""
    if name := os.environ.get("GRAPHS_MODEL"):
        from langchain_openai import ChatOpenAI

        return ChatOpenAI(model=name)
    return StandInModel()


@functools.cache
def default_memory():
    return VectorMemory(os.environ.get("CONVERSATIONAL_MEMORY", "memory.db"))
