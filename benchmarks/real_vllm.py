"""Checks the gateway against two real vLLM engines on CPU. About fifteen minutes, and 8 GB of memory.

    unshare -n python benchmarks/real_vllm.py --python VLLM/bin/python --model SmolLM2-135M-Instruct

It fails unless each predicted hit equals the engine's `cached_tokens`, evictions included, and a split
request's cache is really transferred. `docs/engines.md` says how to install vLLM for this.
"""

import argparse
import json
import random
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import proxying
from engine_rig import http, started, wait_for, wait_for_sources
from prometheus_client.parser import text_string_to_metric_families

BLOCKS, BLOCK_SIZE = 40, 32
WORDS = [
    "the",
    "of",
    "a",
    "to",
    "in",
    "is",
    "it",
    "you",
    "that",
    "he",
    "was",
    "for",
    "on",
    "are",
    "with",
    "as",
    "his",
    "they",
    "be",
    "at",
    "one",
    "have",
    "this",
]


def vllm(python, model, log):
    port, live, replay, side = proxying.free_ports(4)
    events = {"endpoint": f"tcp://*:{live}", "replay_endpoint": f"tcp://*:{replay}"}
    transfer = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    command += [
        "--served-model-name",
        "m",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--enforce-eager",
    ]
    command += ["--max-model-len", 512, "--block-size", BLOCK_SIZE]
    command += ["--num-gpu-blocks-override", BLOCKS, "--enable-prompt-tokens-details"]
    command += ["--kv-events-config", json.dumps({"enable_kv_cache_events": True} | events)]
    command += ["--kv-transfer-config", json.dumps(transfer)]
    variables = dict.fromkeys(["VLLM_NO_USAGE_STATS", "HF_HUB_OFFLINE", "OMP_NUM_THREADS"], "1")
    variables |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    variables |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    return port, started(command, log, VLLM_NIXL_SIDE_CHANNEL_PORT=str(side), **variables)


def metric(url, name, **labels):
    samples = (s for f in text_string_to_metric_families(http.get(url).text) for s in f.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


@contextmanager
def gateway(folder, workers, *flags):
    (port,), path = proxying.free_ports(1), folder / "workers.json"
    path.write_text(json.dumps({"workers": workers}))
    command = proxying.gateway_command(port, "prefix-aware", "--workers-file", path, *flags)
    url = f"http://127.0.0.1:{port}"
    with started([*command, "--cache-events"], folder / "gateway.log"):
        wait_for_sources(url, "cache", "load")
        yield url


def chat(topic, length):
    text = " ".join(random.Random(topic).choices(WORDS.split(), k=length))
    messages = [{"role": "system", "content": text[:80]}, {"role": "user", "content": text}]
    return {"model": "m", "messages": messages, "max_tokens": 4, "temperature": 0}


def check_hits(url, draw, count, seen):
    evicted = 0
    for _ in range(count):
        topic, length = draw.randrange(16), draw.randrange(120, 260)
        before = metric(f"{url}/-/metrics", "moorage_gateway_prefix_hits_total")
        usage = http.post(url + proxying.PATH, json=chat(topic, length)).json()["usage"]
        cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        predicted = 16 * (metric(f"{url}/-/metrics", "moorage_gateway_prefix_hits_total") - before)
        assert predicted == cached, f"predicted {predicted:.0f} tokens, and {cached} were cached"
        evicted += cached < min(seen.get(topic, 0), length) - BLOCK_SIZE
        seen[topic] = max(seen.get(topic, 0), length)
        time.sleep(0.1)
    assert evicted, "no block was evicted, so that went unchecked"
    print(
        f"{count} predicted hits were exact; {evicted} of the prompts had lost blocks to eviction"
    )


def check_split(url, prefiller, decoder):
    source = {"name": "vllm:prompt_tokens_by_source_total", "source": "external_kv_transfer"}
    for topic, stream in (("whole", False), ("streamed", True)):
        body, before = chat(topic, 300) | {"stream": stream}, metric(f"{decoder}/metrics", **source)
        answer = http.post(url + proxying.PATH, json=body)
        assert answer.headers["x-moorage-worker"] == decoder
        assert "error" not in answer.text, answer.text
        wait_for(lambda least=before + 250: metric(f"{decoder}/metrics", **source) > least, 10)
        print(f"{topic}: {metric(f'{decoder}/metrics', **source) - before:.0f} tokens transferred")
        if not stream:
            alone = http.post(prefiller + proxying.PATH, json=body).json()
            assert answer.json()["choices"][0]["message"] == alone["choices"][0]["message"]
    assert metric(f"{url}/-/metrics", "moorage_gateway_splits_failed_total") == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="one that has vLLM and NIXL")
    parser.add_argument("--model", required=True, help="a folder")
    given = parser.parse_args()
    proxying.require_own_network()
    folder, urls = Path(tempfile.mkdtemp()), []
    print(f"the logs are in {folder}")
    with ExitStack() as stack:
        for number in range(2):
            port, engine = vllm(given.python, given.model, folder / f"vllm-{number}.log")
            stack.enter_context(engine)
            urls.append(f"http://127.0.0.1:{port}")
        wait_for(lambda: all(http.get(f"{url}/health").is_success for url in urls), 600)
        draw, seen = random.Random(0), {}
        for count in (40, 20):  # the second gateway knows the caches only from their replay
            with gateway(folder, urls) as url:
                check_hits(url, draw, count, seen)
        roles = [{"url": urls[0], "role": "prefill"}, {"url": urls[1], "role": "decode"}]
        with gateway(folder, roles, "--split-tokens", 64) as url:
            check_split(url, *urls)


if __name__ == "__main__":
    main()
