"""A chat loop on the `openai` client, with no LangGraph. The five marked lines give it a memory.

It needs OPENAI_API_KEY, and OPENAI_BASE_URL for a server of your own. Run it twice.
"""

import sys

from openai import OpenAI

from conversational import VectorMemory  # memory

client = OpenAI()
memory, ids = VectorMemory("memory.db"), {"session_id": "terminal", "user_id": "me"}  # memory

for line in filter(str.strip, sys.stdin):
    messages = [{"role": "user", "content": line.strip()}]
    messages[:0] = memory.recall(line, profile=True, **ids).to_openai()  # memory
    reply = client.chat.completions.create(model="gpt-4.1-mini", messages=messages).choices[0].message
    memory.add([messages[-1], reply], **ids)  # memory
    print(reply.content, flush=True)

memory.close()  # memory
