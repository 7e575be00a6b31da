"""Facts planted at even depths of a text, and asked for at its end. Needs no PyTorch."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from longfold._formats import Tiers

_PLACES = (
    *("Lisbon", "Nairobi", "Oslo", "Havana", "Kyoto", "Dublin", "Cairo", "Lima", "Vienna", "Sydney", "Toronto"),
    *("Mumbai", "Warsaw", "Athens", "Seoul", "Geneva", "Boston", "Madrid", "Jakarta", "Prague", "Denver", "Naples"),
    *("Manila", "Helsinki", "Baghdad", "Glasgow", "Shanghai", "Munich", "Istanbul", "Houston", "Bangkok", "Moscow"),
)
# The digits follow at once, as in Lisbon40260. After a word that all needles share, a small model misses the first.
_QUESTION = "\nThe flight number is {}"

MAX_NEEDLES = len(_PLACES)


@dataclass(frozen=True)
class Haystack:
    prompt: list[int]  # Every needle lies among its compressed tokens.
    questions: list[int]  # Each needle once more, in another order.
    answers: list[slice]  # Of `questions`: the tokens that the model must predict.

    @classmethod
    def plant(cls, text: Sequence[int], count: int, tiers: Tiers, encode: Callable[[str], list[int]]) -> "Haystack":
        """Write `count` needles over parts of `text`, and the questions over its end."""
        if count > MAX_NEEDLES:
            raise ValueError(f"--needles is at most {MAX_NEEDLES}, not {count}")
        seeded = random.Random(0)
        needles, questions, answers = [], list[int](), []
        for place in seeded.sample(_PLACES, count):
            question, answer = encode(_QUESTION.format(place)), encode(str(seeded.randrange(10_000, 100_000)))
            start = len(questions) + len(question)
            answers.append(slice(start, start + len(answer)))
            questions += question + answer + encode(".")
            needles.append(question + answer + encode(".\n"))

        prompt = list(text[: -len(questions)])
        cold = tiers.compressed(len(prompt))
        spacing = len(cold) // count
        if spacing < max(map(len, needles)):
            raise ValueError(
                f"{len(text):,} tokens leave no room for {count} needles among the compressed ones; "
                "give more tokens, or lower --needles"
            )
        for index, needle in enumerate(seeded.sample(needles, count)):
            start = cold.start + index * spacing + (spacing - len(needle)) // 2
            prompt[start : start + len(needle)] = needle
        return cls(prompt, questions, answers)

    def retrieval(self, predicted: Sequence[int]) -> float:
        """The share of answers given exactly, from the likeliest token after each token of the questions."""
        found = sum(list(predicted[a.start - 1 : a.stop - 1]) == self.questions[a] for a in self.answers)
        return found / len(self.answers)
