"""What CacheBlend saves and loses on reordered documents. docs/benchmarks.md has the method.

The documents are generated from a seed. Their towns are invented, so no model knows the answers.
"""

import argparse
import random
import time
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks import models
from warmturn import LLM

DOCUMENTS = 6
TOWNS = ["Varnwick", "Oskeldale", "Thrumley", "Quillhaven", "Brackmoor", "Eldersby"]
SYSTEM = "Answer the question from the documents."
# Each fact has a sentence, a question, the start of its answer, and a value for each town.
FACTS = [
    (
        "{town} was founded by settlers from {value}, who built their first houses beside a ford.",
        "Where did the founders of {town} come from?",
        "{town} was founded by settlers from",
        "Norway Portugal Hungary Wales Greece Poland",
    ),
    (
        "The mayor of {town} is Mrs {value}, who was a teacher before she entered politics.",
        "Who is the mayor of {town}?",
        "The mayor of {town} is Mrs",
        "Harper Lindqvist Okafor Brennan Tanaka Moreau",
    ),
    (
        "The main export of {town} is {value}, most of which leaves by the railway.",
        "What is the main export of {town}?",
        "The main export of {town} is",
        "cheese timber copper wool honey glass",
    ),
    (
        "Each autumn the people of {town} hold a festival of {value} in the market square.",
        "What is the autumn festival of {town} about?",
        "{town} holds a festival of",
        "lanterns kites puppets drums masks ships",
    ),
]
FILLER = [
    "The winters are long, and the roads to the north are often closed by snow.",
    "A stone bridge joins the old quarter to the newer streets on the far bank.",
    "Visitors usually arrive by the morning bus, which stops outside the post office.",
    "The library was rebuilt after a fire, and now also houses a small museum.",
    "Most of the young people leave to study, though many of them later return.",
    "A footpath follows the ridge above the houses and gives a view of the valley.",
    "The council has lately repaired the drains, after years of complaints from shopkeepers.",
    "There are two schools, a clinic, and a cinema that opens only at weekends.",
    "In summer the meadows are used for grazing, and in spring they often flood.",
    "The church tower leans a little, but surveyors have found it to be safe.",
    "Rents have risen since the main road was widened and commuters began to move in.",
    "An amateur orchestra rehearses in the grain hall on two evenings a week.",
    "The local newspaper appears once a fortnight, and is written by volunteers.",
    "Several of the oldest houses still have the cellars in which ice was once kept.",
]


class Question(NamedTuple):
    text: str
    opening: str  # of the answer, so that the reply's first token already tells the fact
    answer: str


def generate(rng, filler):
    """The documents, and a question for each of their facts."""
    sentences = {town: rng.sample(FILLER, filler) for town in TOWNS}
    questions = []
    for sentence, text, opening, values in FACTS:
        for town, value in zip(TOWNS, rng.sample(values.split(), DOCUMENTS), strict=True):
            sentences[town].insert(rng.randint(0, filler), sentence.format(town=town, value=value))
            questions.append(Question(text.format(town=town), opening.format(town=town), value))
    return [f"About the town of {town}. {' '.join(sentences[town])}" for town in TOWNS], questions


def ask(llm, documents, question, **options):
    parts = [{"type": "text", "text": text} for text in (*documents, question.text)]
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": question.opening},
    ]
    return llm.chat(messages, continue_final_message=True, temperature=0, **options)


def first_token_times(llm, documents, questions, shares, rounds, rng):
    """A cold run and each share take turns, on a new order of the documents in each round."""
    times = {share: [] for share in (None, *shares)}
    for index in range(rounds):
        order = rng.sample(documents, DOCUMENTS)
        for share, own in times.items():
            salt = f"cold {index}" if share is None else "blend"
            start = time.perf_counter()
            result = ask(llm, order, questions[0], max_tokens=1, cache_blend=share, cache_salt=salt)
            own.append(time.perf_counter() - start)
            print(f"{share}: {own[-1]:.2f} s, {result.cache_report}", flush=True)
    return {share: np.array(own) for share, own in times.items()}


def answers(llm, documents, questions, shares, orders, rng):
    """For each share and question: whether the answer is right, whether its first token is the
    cold run's, and the KL divergence of that token from the cold run's."""
    kernels = llm._loop.loaded.parts.kernels
    run = kernels.run
    logprobs = []

    def recording(chunks):
        logits = run(chunks)
        logprobs.extend(logits.values - logits.log_totals[:, None])
        return logits

    kernels.run = recording
    results = {share: [] for share in (None, *shares)}
    for first in range(orders):
        order = rng.sample(documents, DOCUMENTS)
        for question in questions[first::orders]:
            for share, own in results.items():
                # The exact runs share their documents' prefix, which changes none of their bits.
                salt = "exact" if share is None else "blend"
                logprobs.clear()
                result = ask(llm, order, question, max_tokens=4, cache_blend=share, cache_salt=salt)
                is_right = result.text.strip().startswith(question.answer)
                if share is None:
                    cold, exact = result, logprobs[0]
                divergence = (np.exp(exact) * (exact - logprobs[0])).sum()
                own.append((is_right, result.token_ids[0] == cold.token_ids[0], divergence))
                print(f"{share}: {question.opening}{result.text!r} ({question.answer})", flush=True)
    kernels.run = run
    return {share: np.array(own) for share, own in results.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "quality"], help="speed or quality")
    parser.add_argument("--model", choices=models.TRAINED, default="smollm2-1.7b")
    parser.add_argument("--shares", type=float, nargs="+", default=[0, 0.15, 0.5])
    parser.add_argument("--rounds", type=int, default=2, help="of the speed")
    parser.add_argument("--orders", type=int, default=2, help="that the questions are spread over")
    parser.add_argument("--filler", type=int, default=4, help="sentences in each document")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    documents, questions = generate(rng, arguments.filler)
    shares = arguments.shares
    folder = models.prepare(arguments.model, None)
    options = {"device": "cpu", "device_cache": "3GiB", "threads": arguments.threads}
    with LLM(folder, idle_prefill=False, **options) as llm:
        ask(llm, [], questions[0], max_tokens=1)  # The weights are touched once.
        start = time.perf_counter()
        first = ask(
            llm, documents, questions[0], max_tokens=1, cache_blend=True, cache_salt="blend"
        )
        first_s = time.perf_counter() - start
        print(f"{len(first.prompt_token_ids)} tokens; the first request took {first_s:.2f} s")
        if "speed" in arguments.parts:
            rng = random.Random(arguments.seed + 1)
            times = first_token_times(llm, documents, questions, shares, arguments.rounds, rng)
            print("\n| Share | First token, s | Times sooner |\n" + "|---" * 3 + "|")
            for share, own in times.items():
                name = "Cold" if share is None else share
                print(f"| {name} | {median(own):.2f} | {median(times[None] / own):.2f} |")
            print(f"| First request | {first_s:.2f} | {median(times[None]) / first_s:.2f} |")
        if "quality" in arguments.parts:
            rng = random.Random(arguments.seed + 2)
            results = answers(llm, documents, questions, shares, arguments.orders, rng)
            print(
                "\n| Share | Right | Same first token | Mean KL | Median KL |\n" + "|---" * 5 + "|"
            )
            for share, own in results.items():
                right, same = (f"{int(own[:, at].sum())} of {len(own)}" for at in (0, 1))
                name = "Cold" if share is None else share
                divergences = own[:, 2]
                print(
                    f"| {name} | {right} | {same} | {divergences.mean():.3f} | "
                    f"{median(divergences):.3f} |"
                )


if __name__ == "__main__":
    main()
