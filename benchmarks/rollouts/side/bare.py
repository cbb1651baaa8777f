"""The least that FastAPI can do for a counter: a checked body, a look-up and a reply."""

from fastapi import FastAPI
from pydantic import BaseModel

app = FastAPI()
totals: list[int] = []


class Act(BaseModel):
    action: str


class Stepped(BaseModel):
    observation: str
    reward: float = 0.0
    done: bool = False


def add(episode: int, text: str) -> Stepped:
    totals[episode] += int(text) if text.isdecimal() else 0
    return Stepped(observation=str(totals[episode]))


@app.post("/async/{episode}")
async def step(episode: int, body: Act) -> Stepped:
    return add(episode, body.action)


@app.post("/blocking/{episode}")
def blocking_step(episode: int, body: Act) -> Stepped:
    return add(episode, body.action)


@app.post("/reset")
async def reset() -> int:
    totals.append(0)
    return len(totals) - 1


@app.get("/health")
async def health() -> str:
    return "ok"
