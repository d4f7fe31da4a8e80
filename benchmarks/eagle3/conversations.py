"""Training conversations: prompts that are made from a seed, and the model's own replies."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

from benchmarks.eagle3 import held_out

BATCH, REPLY_TOKENS, TEMPERATURE = 64, 144, 0.7
FOLLOWED_SHARE = 0.2  # of the conversations, which get a second turn
TOPICS = """
    photosynthesis, the Roman Empire, machine learning, climate change, healthy eating, jazz,
    the solar system, remote work, saving money, learning a language, the French Revolution,
    electric cars, sleep, gardening, democracy, the internet, genetics, yoga, football, poetry,
    public speaking, rainforests, ancient Egypt, gravity, photography, baking a cake, friendship,
    computer security, the human heart, renewable energy, job interviews, a trip to Japan, dogs,
    time management, the Cold War, painting, algebra, statistics, social media, starting a business,
    meditation, recycling, databases, camping, the water cycle, Shakespeare, taxes, parenting,
    electricity, video games, coffee, architecture, evolution, philosophy, moving house, the weather
"""
JOBS = """
    sorts a list of numbers, reverses a linked list, finds the largest item of an array,
    checks whether a number is prime, computes a factorial, merges two dictionaries,
    reads a CSV file, removes duplicates from a list, does a binary search, parses a date,
    returns the Fibonacci numbers, multiplies two matrices, validates an email address,
    computes the average of a list, fetches a web page, walks a binary tree, splits a string,
    writes JSON to a file, finds the most frequent word, sums the even numbers, shuffles a list
"""
LANGUAGES = ("Python", "Python", "Python", "JavaScript", "Java", "C++", "Go")
PEOPLE = ("a child", "a student", "a manager", "a teacher", "a neighbour", "a customer", "a doctor")
QUESTIONS = (
    "Explain {topic} to {person}.",
    "What is meant by {topic}?",
    "Why does {topic} matter?",
    "How is {topic} related to {other}?",
    "What is the difference between {topic} and {other}?",
    "List five facts about {topic}.",
    "Give me some advice on {topic}.",
    "What are the pros and cons of {topic}?",
    "Tell me about the history of {topic}.",
    "How does {topic} work?",
    "How can I get started with {topic}? Give the steps.",
)
PROSE = (
    "Write a short story about {person} and {topic}.",
    "Write a story that uses the words {topic} and {other}.",
    "Write an email to {person} about {topic}.",
    "Compose a poem about {topic}.",
    "Draft a blog post on {topic}.",
    "Write a news report about {topic}.",
    "Describe a day in the life of {person} who loves {topic}.",
    "Write a speech about {topic} and {other}.",
)
CODE = (
    "Write a {language} function that {job}.",
    "Implement a program in {language} that {job}, and explain it.",
    "How do I write {language} code that {job}?",
    "Create a {language} class that keeps records of {topic}.",
    "Write a {language} script about {topic}, with comments.",
)
SUMMARIES = (
    "Summarize the following text.\n\n{text}",
    "Text: {text}\n\nList the main points of the text.",
    "Rewrite this passage in a formal tone:\n\n{text}",
    "{text}\n\nWrite a short summary of this passage.",
)
FOLLOW_UPS = (
    "Can you give an example?",
    "Make it shorter.",
    "Explain that in more detail.",
    "Thanks! How about {topic}?",
    "Why is that?",
    "Rewrite it for {person}.",
)


def write(llm, tokenizer, count, seed):
    """Each conversation's token ids, and the position at which its first reply starts."""
    rng = random.Random(seed)
    fill = _filler(rng, tokenizer)

    def reply_to(chat, seed):
        return llm.chat(chat, max_tokens=REPLY_TOKENS, temperature=TEMPERATURE, seed=seed)

    def answer(chats):
        """Each chat has its own seed, so that two with one prompt get different replies."""
        with ThreadPoolExecutor(BATCH) as threads:
            return list(threads.map(reply_to, chats, [rng.getrandbits(32) for _ in chats]))

    summaries = count // 8
    kinds = rng.choices((QUESTIONS, PROSE, CODE), (5, 3, 2), k=count - summaries)
    chats = [[_user(fill(kind))] for kind in kinds]
    replies = answer(chats)
    if summaries:
        texts = [
            " ".join(reply.text.split()[:60])
            for reply, kind in zip(replies, kinds, strict=True)
            if kind is not CODE and _is_apart(reply.text)
        ]
        chats += [[_user(fill(SUMMARIES, rng.choice(texts)))] for _ in range(summaries)]
        replies += answer(chats[-summaries:])
    starts = [len(reply.prompt_token_ids) for reply in replies]
    followed = rng.sample(range(count), max(1, int(count * FOLLOWED_SHARE)))
    seconds = answer([[*chats[i], replies[i].message, _user(fill(FOLLOW_UPS))] for i in followed])
    for i, reply in zip(followed, seconds, strict=True):
        replies[i] = reply
    return [
        (reply.prompt_token_ids + reply.token_ids, start)
        for reply, start in zip(replies, starts, strict=True)
    ]


def _filler(rng, tokenizer):
    """A function that picks one of some templates, and fills it in."""
    topics, jobs = (re.split(r",\s+", text.strip()) for text in (TOPICS, JOBS))
    # A tokenizer's whole words give far more subjects than any list that we could write.
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer) // 2)])
    words = [p[1:] for p in pieces if re.fullmatch(" [a-z]{6,}", p) and _is_apart(p)] or topics

    def fill(templates, text=""):
        topic, other = (rng.choice(rng.choice((topics, words))) for _ in range(2))
        return rng.choice(templates).format(
            topic=topic,
            other=other,
            person=rng.choice(PEOPLE),
            language=rng.choice(LANGUAGES),
            job=rng.choice(jobs),
            text=text,
        )

    return fill


def _is_apart(text):
    return not any(word.startswith(held_out.SUBJECTS) for word in re.findall(r"\w+", text.lower()))


def _user(content):
    return {"role": "user", "content": content}
