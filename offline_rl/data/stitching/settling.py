"""Applies the answers that the data proves, and tries out the others before offering them."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from offline_rl.core.errors import UserError
from offline_rl.data.blocks import FileSlice
from offline_rl.data.options import ReadOptions
from offline_rl.data.questions import EVERY_DOUBT, Answer, Question, as_flags
from offline_rl.data.stitching.indexing import TableIndex, index_tables
from offline_rl.data.stitching.keeping import BlockKeeper
from offline_rl.data.stitching.stitcher import Stitched, stitch
from offline_rl.data.tables import roles
from offline_rl.execution.engines import Engine

# An answer is tried on about this much of the data.
_TRIAL_BYTES = 2**26
_MOST_TRIED, _MOST_OFFERED = 8, 4
# These options act on the index, so the files need not be read again for them.
_AFTER_INDEXING = {"episode_ids", "suspect_rows", "time_limit", "ends"}


@dataclasses.dataclass(frozen=True)
class _Tables:
    """The tables, to be read under one set of options after another."""

    slices: Sequence[FileSlice]
    engine: Engine
    keeper: BlockKeeper
    most_bytes: float = math.inf

    def indexed(self, options: ReadOptions) -> TableIndex:
        return index_tables(self.slices, options, self.engine, self.keeper, self.most_bytes)

    def answered(self, earlier: Stitched, answer: Answer) -> Stitched:
        options = earlier.options.with_added(answer.options)
        if answer.options.keys() <= _AFTER_INDEXING:
            return stitch(earlier.index, options)
        index = self.indexed(options)
        return stitch(index, index.options)

    def settled(self, stitched: Stitched) -> Stitched:
        """Takes each settled answer in turn, unless its question then comes up again."""
        tried = set()
        decisions = []
        while found := [q for q in stitched.questions if q.is_settled and q.topic not in tried]:
            question, answer = found[0], found[0].answers[0]
            tried.add(question.topic)
            result = self.tried(stitched, question, answer)
            if result is not None:
                stitched = result
                decisions += [f"{answer.meaning}: {as_flags(answer.options)}"] * bool(
                    answer.meaning
                )
        decisions += stitched.reading.decisions
        stitched.reading = dataclasses.replace(stitched.reading, decisions=tuple(decisions))
        return stitched

    def tried(self, stitched: Stitched, question: Question, answer: Answer) -> Stitched | None:
        """The tables as read with the answer, or None if it does not do away with the question."""
        try:
            result = self.answered(stitched, answer)
        except UserError:
            # An answer with no meaning only asks for a finer index, which has to work.
            if not answer.meaning:
                raise
            return None
        return None if question.topic in [each.topic for each in result.questions] else result


def read_tables(
    slices: Sequence[FileSlice], options: ReadOptions, engine: Engine, keeper: BlockKeeper
) -> Stitched:
    """The tables' episodes. Their reading has the questions that are left, with tried answers."""
    # RLlib cuts its batches anywhere.
    is_rllib = slices[0].format == "rllib-json"
    are_chunks = is_rllib or options.to_steps is not None or options.episode_ids == "global"
    tables = _Tables(slices, engine, keeper)
    index = tables.indexed(options.replace(records_are_chunks=are_chunks))
    stitched = tables.settled(stitch(index, index.options))
    if index.segments:
        _check_chosen_kinds(options, stitched)
    del index

    # Keep a question only if its doubt is wider than those before it. Otherwise it may be a mere
    # consequence of one of them.
    questions: list[Question] = []
    for question in stitched.questions:
        rank = EVERY_DOUBT.index(question.doubt)
        if all(rank < EVERY_DOUBT.index(earlier.doubt) for earlier in questions):
            questions.append(_with_tried_answers(question, stitched, tables))
    stitched.reading = dataclasses.replace(stitched.reading, questions=tuple(questions))
    return stitched


def _with_tried_answers(question: Question, stitched: Stitched, tables: _Tables) -> Question:
    """The question with only the answers that resolve it, each with what reading then gives."""
    sizes = itertools.accumulate(part.nbytes for part in stitched.index.parts)
    count = 1 + sum(size < _TRIAL_BYTES for size in sizes)
    sample = _Tables(tables.slices[:count], tables.engine, BlockKeeper(), _TRIAL_BYTES)
    is_partial = stitched.index.nbytes > _TRIAL_BYTES
    answers = []
    for answer in question.answers[:_MOST_TRIED]:
        result = sample.tried(stitched, question, answer)
        if result is None:
            continue
        result = sample.settled(result)
        outcome = result.outcome
        if is_partial and result.index is not stitched.index:
            outcome += " in the first part of the data"
        is_clear = all(each.doubt == "ends" != question.doubt for each in result.questions)
        outcome += "" if is_clear else ", and leaves another question"
        answers.append((not is_clear, dataclasses.replace(answer, outcome=outcome)))
    clear_first = sorted(answers, key=lambda pair: pair[0])[:_MOST_OFFERED]
    return dataclasses.replace(question, answers=tuple(answer for _, answer in clear_first))


def _check_chosen_kinds(options: ReadOptions, stitched: Stitched) -> None:
    """Refuses a kind for a column that is not read, since the user would think that it worked."""
    reading = stitched.reading
    known = {roles.plain(name) for name in [*reading.kinds, *reading.roles]}
    for name in options.kinds:
        if roles.plain(name) not in known and name not in options.recalled_kinds:
            raise UserError(
                f"--kind (kinds=) names '{name}', which is no column of the observation, the "
                f"action or the step index. Those are: {roles.listing(list(reading.kinds))}."
            )
