"""A support bot behind FastAPI, with a "what we remember about you" API. Run it from this folder:

pip install fastapi uvicorn
uvicorn service:create_app --factory
curl -N localhost:8000/chats/today -H 'Authorization: Bearer ana-token' --json '{"text": "My order is 48213."}'
"""

import io
import json
from contextlib import aclosing, asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel, Field

from conversational import InvalidInputError, VectorMemory, with_memory
from conversational.testing import StandInModel

# A stand-in for your own authentication.
TOKENS = {"ana-token": "ana", "ben-token": "ben"}


class Text(BaseModel):
    text: str = Field(min_length=1, max_length=20_000)


def signed_in(credentials: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
    if credentials.credentials not in TOKENS:
        raise HTTPException(401, "Unknown token.")
    return TOKENS[credentials.credentials]


User = Annotated[str, Depends(signed_in)]


def session_of(user: str, chat_id: str) -> str:
    """Clients choose their chats' ids, so each user has a range of sessions and threads of their own."""
    return f"{user}/{chat_id}"


def create_app(model=None, location="service.db", checkpointer=None) -> FastAPI:
    memory = VectorMemory(location)
    # The stand-in can only quote its prompt. In production, also pass a checkpointer that lasts.
    agent = create_agent(model or StandInModel(), checkpointer=checkpointer or InMemorySaver())
    chat = with_memory(agent, memory, profile=True, trim_thread=True, store_unfinished=True)

    @asynccontextmanager
    async def lifespan(app):
        with memory:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.exception_handler(InvalidInputError)
    def bad_input(request: Request, error: InvalidInputError):
        return JSONResponse({"detail": str(error)}, 400)

    @app.post("/chats/{chat_id}")
    async def say(chat_id: str, body: Text, user: User, incognito: bool = False):
        session = session_of(user, chat_id)
        options = {"store": not incognito}
        config = {"configurable": {"thread_id": session, "user_id": user, "memory_options": options}}

        async def events():
            # Closed explicitly, so that a dropped connection ends the turn at once.
            async with aclosing(
                chat.astream({"messages": [("user", body.text)]}, config, stream_mode="messages")
            ) as tokens:
                async for token, _ in tokens:
                    yield f"data: {json.dumps(token.text)}\n\n"
            yield "event: done\ndata: {}\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    @app.get("/memories")
    def list_memories(user: User, limit: Annotated[int, Query(ge=1, le=200)] = 50, offset: int = 0):
        return [
            {
                "chat_id": item.session_id.removeprefix(session_of(user, "")),
                "id": item.message.id,
                "at": item.at,
                "role": item.message.type,
                "text": item.message.text,
            }
            for item in memory.browse(user_id=user, limit=limit, offset=offset)
        ]

    @app.put("/chats/{chat_id}/messages/{message_id}", status_code=204)
    def edit(chat_id: str, message_id: str, body: Text, user: User):
        try:
            memory.edit(message_id, body.text, session_id=session_of(user, chat_id), user_id=user)
        except InvalidInputError:
            raise HTTPException(404, "No such message.") from None

    @app.delete("/chats/{chat_id}/messages/{message_id}", status_code=204)
    async def delete(chat_id: str, message_id: str, user: User):
        if not await chat.aforget(session_id=session_of(user, chat_id), user_id=user, message_id=message_id):
            raise HTTPException(404, "No such message.")

    @app.get("/export")
    def export(user: User):
        memory.dump(file := io.BytesIO(), user_id=user)
        return Response(file.getvalue(), media_type="application/jsonl")

    @app.delete("/memories")
    async def erase(user: User):
        return {"erased": await chat.aforget(user_id=user)}

    return app
