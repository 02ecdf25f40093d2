"""Chats of many turns through the gateway, to two real llama.cpp servers.

    python benchmarks/llama.py llama-server MODEL.gguf [its flags]

Each server has two slots and no other cache, so the four chats fit only if each stays on one server.
"""

import argparse
import random
import subprocess
import time
from contextlib import ExitStack, contextmanager
from statistics import mean, median

import httpx
import openai
import proxying

CHATS, TURNS = 4, 6
WORDS = [
    "ship",
    "harbour",
    "rope",
    "tide",
    "cargo",
    "crane",
    "night",
    "north",
    "wind",
    "crew",
    "chart",
    "stone",
    "river",
    "light",
]


@contextmanager
def started(command, url):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([str(each) for each in command], **quiet) as process:
        try:
            while not _answers(url):
                assert process.poll() is None, f"{command} has exited"
                time.sleep(0.2)
            yield
        finally:
            process.kill()


def _answers(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


def turn(client, messages):
    asked, first, text = time.perf_counter(), None, ""
    for chunk in client.chat.completions.create(
        model="m",
        messages=messages,
        max_tokens=12,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        if chunk.choices and chunk.choices[0].delta.content:
            first = first or time.perf_counter() - asked
            text += chunk.choices[0].delta.content
    messages.append({"role": "assistant", "content": text})
    return chunk.usage.prompt_tokens, chunk.usage.prompt_tokens_details.cached_tokens, first


def run(server, model, flags, policy):
    port, *behind = proxying.free_ports(3)
    with ExitStack() as stack:
        for each, url in zip(behind, proxying.urls(behind), strict=True):
            command = [server, "-m", model, "--host", "127.0.0.1", "--port", each, "--offline"]
            command += ["-t", 1, "-np", 2, "-c", 4_096, "--cache-ram", 0, *flags]
            stack.enter_context(started(command, f"{url}/health"))
        url = proxying.urls([port])[0]
        command = proxying.gateway_command(port, policy, "--cache-tokens", 4_096)
        command += [part for worker in proxying.urls(behind) for part in ("--worker", worker)]
        stack.enter_context(started(command, f"{url}/-/readyz"))
        client = openai.OpenAI(
            base_url=f"{url}/v1", api_key="none", http_client=httpx.Client(trust_env=False)
        )
        draw = random.Random(0)
        chats = [
            [{"role": "system", "content": " ".join(draw.choices(WORDS, k=400))}]
            for _ in range(CHATS)
        ]
        turns = []
        for _ in range(TURNS):
            for chat in draw.sample(chats, CHATS):
                chat.append({"role": "user", "content": " ".join(draw.choices(WORDS, k=40))})
                turns.append(turn(client, chat))
    prompt, cached, firsts = zip(*turns[CHATS:], strict=True)  # a first turn cannot hit
    print(
        f"| {policy} | {100 * sum(cached) / sum(prompt):.0f}% "
        f"| {mean(firsts):.2f} | {median(firsts):.2f} | {max(firsts):.2f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server")
    parser.add_argument("model")
    arguments, flags = parser.parse_known_args()
    print("| policy | cached tokens | first token, s: mean | median | worst |")
    for each in ("prefix-aware", "round-robin"):
        run(arguments.server, arguments.model, flags, each)
