"""What each row asks, whatever its system prompt. That decides its split, and whether a model has seen it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set

from nudgeflow.data.identity import problem_id, prompt_text
from nudgeflow.data.sentences import sentences
from nudgeflow.problem import Problem

# By the id of a prompt without its system messages, the ids that it was split under. The first still places it.
KeptSplits = Mapping[str, Sequence[str]]

MIN_DOCUMENTS = 4


class Questions:
    """A row's question is its prompt without the system messages, unless those hold the content.

    They do where one request, such as "Summarise this", comes with many of them: more than the square root of the
    number of rows, which no question reaches when many questions are each asked under several system prompts.
    """

    def __init__(self, read: Callable[[], Iterable[Problem]], kept: KeptSplits | None = None) -> None:
        self._kept = kept or {}
        rows, self._bare_ids = 0, dict[str, str]()
        for problem in read():
            rows += 1
            if system_text(problem):
                self._bare_ids[problem.id] = bare_id(problem)
        systems = Counter(self._bare_ids.values())
        requests = {key: count for key, count in systems.items() if count >= MIN_DOCUMENTS and count**2 > rows}
        self._boilerplate = self._shared_sentences(read(), requests) if requests else {}
        self._document_ids = {
            problem.id: problem_id(self.text(problem))
            for problem in (read() if requests else ())
            if self._bare_ids.get(problem.id) in requests
        }

    def text(self, problem: Problem) -> str:
        boilerplate = self._boilerplate.get(self._bare_ids.get(problem.id, ""))
        if boilerplate is None:
            return without_system(problem)
        document = [sentence for sentence in sentences(system_text(problem)) if sentence not in boilerplate]
        return "\n".join([*document, without_system(problem)])

    def placing_id(self, key: str) -> str:
        """The hash that decides the split of the row with this id."""
        bare = self._bare_ids.get(key, key)
        kept = self._kept.get(bare, ())
        if key in self._document_ids:
            return key if key in kept else self._document_ids[key]
        return kept[0] if kept else bare

    def aliases(self, key: str) -> list[str]:
        """The other ids that the row's question has, or has had."""
        bare = self._bare_ids.get(key, key)
        found = [self._document_ids[key]] if key in self._document_ids else [bare, *self._kept.get(bare, ())]
        return [] if found == [key] else list(dict.fromkeys(found))

    def _shared_sentences(self, problems: Iterable[Problem], requests: Mapping[str, int]) -> dict[str, set[str]]:
        """For each request, what most of its system messages say: the system prompt proper, around the content."""
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for problem in problems:
            if (bare := self._bare_ids.get(problem.id, "")) in requests:
                counts[bare].update(set(sentences(system_text(problem))))
        return {
            bare: {sentence for sentence, count in counts[bare].items() if count > 0.9 * rows}
            for bare, rows in requests.items()
        }


def system_text(problem: Problem) -> str:
    return "".join(message["content"] + "\n" for message in problem.messages if message["role"] == "system")


def without_system(problem: Problem) -> str:
    return prompt_text([message for message in problem.messages if message["role"] != "system"])


def bare_id(problem: Problem) -> str:
    """The id that the problem would have with no system prompt."""
    return problem.id if isinstance(problem.prompt, str) else problem_id(without_system(problem))


def question_id(problem: Problem) -> str:
    """Equal for prepared problems that differ only in their system prompt."""
    return problem.aliases[0] if problem.aliases else problem.id


def known_ids(problems: Iterable[Problem]) -> set[str]:
    """Every id under which these prepared problems may be met again. A model records those of its training rows."""
    return {key for problem in problems for key in (problem.id, *problem.aliases)}


def seen_in_training(problems: Iterable[Problem], trained_on: Set[str]) -> set[str]:
    """The ids of the prepared problems that were trained on, under any system prompt or none."""
    return {problem.id for problem in problems if not trained_on.isdisjoint((problem.id, *problem.aliases))}
