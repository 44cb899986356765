import random

DIMS = 8


def embed(texts):
    """Stands in for a model: texts that share words are near each other."""
    return [
        [sum(numbers) for numbers in zip(*map(_of_word, text.split() or [""]), strict=True)]
        for text in texts
    ]


def _of_word(word):
    seeded = random.Random(word)
    return [seeded.uniform(-1, 1) for _ in range(DIMS)]


INDEX = {"embed": embed, "dims": DIMS, "fields": ["text", "notes[*]"]}


def keys(items):
    return [item.key for item in items]
