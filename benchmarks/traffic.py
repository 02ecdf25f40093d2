"""Made-up LLM traces of several kinds, so that a policy is not judged on one trace alone."""

import random
from itertools import count

from moorage.formats.requests_file import TracedRequest


class Maker:
    def __init__(self, seed):
        self.random, self.ids, self.requests = random.Random(seed), count(), []

    def blocks(self, mean):
        size = max(1, min(round(self.random.lognormvariate(0, 0.8) * mean / 1.38), 8 * mean))
        return [next(self.ids) for _ in range(size)]

    def popular(self, things):
        weights = [1 / rank for rank in range(1, len(things) + 1)]
        return self.random.choices(things, weights)[0]

    def arrivals(self, how_many, seconds):
        return sorted(self.random.uniform(0, seconds) for _ in range(how_many))

    def ask(self, seconds, prompt):
        answer = round(self.random.expovariate(1 / 250))
        self.requests.append(
            TracedRequest(seconds * 1_000, len(prompt) * 512, answer, tuple(prompt))
        )

    def chat(self, seconds, prompt, turns, growth, pause):
        for _ in range(1 + int(self.random.expovariate(1 / turns))):
            prompt = prompt + self.blocks(growth)
            self.ask(seconds, [*prompt, next(self.ids)])  # the last block is partial, so never hit
            seconds += self.random.expovariate(1 / pause)

    def trace(self):
        return sorted(self.requests, key=lambda request: request.timestamp)


def agents(maker):
    """Short sessions under twelve system prompts, a few of which have most of the traffic."""
    systems = [maker.blocks(12) for _ in range(12)]
    for at in maker.arrivals(6_000, 3_600):
        maker.chat(at, maker.popular(systems), turns=3, growth=4, pause=10)


def documents(maker):
    """Single questions about 1,500 long documents, of which some are popular."""
    library = [maker.blocks(50) for _ in range(1_500)]
    for at in maker.arrivals(10_000, 3_000):
        maker.ask(at, maker.popular(library) + maker.blocks(1))


def bursts(maker):
    """Each long document gets a few questions close together, among short one-off prompts."""
    for at in maker.arrivals(700, 1_000):
        document = maker.blocks(55)
        for _ in range(maker.random.randint(1, 6)):
            maker.ask(at + maker.random.uniform(0, 120), document + maker.blocks(1))
    for at in maker.arrivals(1_500, 1_000):
        maker.ask(at, maker.blocks(2))


def one_prompt(maker):
    """One long system prompt, and a short question."""
    system = [next(maker.ids) for _ in range(60)]
    for at in maker.arrivals(5_000, 3_600):
        maker.ask(at, system + maker.blocks(1))


def traces(seed=0):
    for kind in (agents, documents, bursts, one_prompt):
        maker = Maker(seed)
        kind(maker)
        yield kind.__name__, maker.trace()
