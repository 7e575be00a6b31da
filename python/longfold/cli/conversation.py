"""Questions and answers about documents that the model reads once."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from longfold.cli.answers import Answer, generate_answer, reuse_saved
from longfold.cli.models import Checkpoint, Turn
from longfold.cli.output import CommandError, note, progress
from longfold.transformers import CompressedCache
from longfold.transformers._calls import read_prompt


@dataclass
class Conversation:
    checkpoint: Checkpoint
    model: Any
    cache: CompressedCache
    start: list[int]  # The tokens up to the end of the documents.
    longest: int  # In tokens: the model's context, or what a memory budget holds.
    max_new_tokens: int
    turns: list[Turn] = field(default_factory=list)

    def read_documents(self, names: str, path: Path | None) -> int:
        """Keeps their cache in the file at `path`, if any. Returns how many tokens came from there."""
        reused, is_current = reuse_saved(self.cache, path, self.start) if path and path.exists() else (0, False)
        with progress(f"Reading {names}", len(self.start) - reused) as advance:
            read_prompt(self.model, self.start[reused:], self.cache, advance)
        if path and not is_current:
            self.cache.save(path)
        return reused

    def answer(self, question: str, *, stream: bool) -> Answer:
        """`generate` reads only what the cache lacks of the prompt. If the answer is streamed, so are any remarks."""
        if (room := self.longest - len(self._prompt(question, []))) < 1:
            raise CommandError(f"the question is {1 - room:,} tokens too long to fit after the documents")
        earlier = len(self.turns)
        while self.turns and len(self._prompt(question, self.turns)) + self.max_new_tokens > self.longest:
            del self.turns[0]
        if len(self.turns) < earlier:
            note(f"To make room, the model now sees the documents and only {len(self.turns)} of the earlier questions.")

        prompt, most = self._prompt(question, self.turns), min(self.max_new_tokens, room)
        answer = generate_answer(
            self.model, self.checkpoint.tokenizer, prompt, self.cache, max_new_tokens=most, stream=stream
        )
        self.turns.append((question, answer.token_ids[:-1] if answer.finished else answer.token_ids))
        if stream and not answer.finished:
            limit = "--max-new-tokens" if most == self.max_new_tokens else "the end of the model's context"
            note(f"The answer was cut short after {answer.tokens:,} tokens by {limit}.")
        return answer

    def _prompt(self, question: str, turns: list[Turn]) -> list[int]:
        return self.start + self.checkpoint.frame_question(question, turns)[1]
