"""An ordinary agent on the openai package. It learns from `dopamine-lm serve`, and only `play` knows of that.

python examples/calculator_agent.py http://127.0.0.1:9900 EPISODES
"""

import json
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import openai

import dopamine_lm as dlm

FACTORS = {name: {"type": "integer", "description": "A factor."} for name in "ab"}
PARAMETERS = {"type": "object", "properties": FACTORS, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "multiply", "description": "Multiplies.", "parameters": PARAMETERS}}]


def agent(llm: openai.OpenAI, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    for _ in range(4):
        reply = llm.chat.completions.create(model="any", messages=messages, tools=TOOLS).choices[0].message
        if not reply.tool_calls:
            break
        messages.append(reply)
        for call in reply.tool_calls:
            try:
                factors = json.loads(call.function.arguments)
                result = int(factors["a"]) * int(factors["b"])
            except (KeyError, TypeError, ValueError) as error:
                result = {"error": repr(error)}
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
    return reply.content or ""


def play(address: str, a: int, b: int) -> bool:
    client = dlm.PolicyClient(address)
    episode = client.start_episode()
    token = os.environ.get("DOPAMINE_LM_TOKEN", "none")
    with openai.OpenAI(base_url=f"{address}/episodes/{episode}/v1", api_key=token) as llm:
        is_right = agent(llm, f"What is {a} * {b}?") == str(a * b)
    client.log_returns(episode, is_right)
    client.end_episode(episode)
    return is_right


if __name__ == "__main__":
    pairs = [(a, b) for a in range(10, 100) for b in range(10, 100) if (a + b) % 5]  # the others stay unseen
    with ThreadPoolExecutor(16) as pool:
        marks = list(pool.map(lambda pair: play(sys.argv[1], *pair), random.choices(pairs, k=int(sys.argv[2]))))
    print(f"{sum(marks)} of {len(marks)} answers were right.")
