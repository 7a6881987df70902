"""An evaluation pass that also writes the scores that it computes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from streampca.basics import Array, BufferPool, get_length
from streampca.blocks.block import Block
from streampca.evaluation.evaluation_pass import EvaluationPass, EvaluationSums
from streampca.execution.passes import Pass
from streampca.preprocessing.panels import PanelPreparation, PreparedPanel
from streampca.projection.projection import SCORES
from streampca.projection.score_passes import ScorePass, WritePass


def find_evaluated_rows(evaluation: EvaluationPass, output: WritePass) -> Array | None:
    """Return a mask of the rows of `output` that `evaluation` covers, or None if it covers all.

    It omits samples with zero weight, and those that were dropped for missing values.
    """
    evaluated = evaluation.preprocessor.samples.selected
    written = output.preprocessor.samples.selected
    if evaluated.mask is None or evaluated.size == written.size:
        return None
    return written.take(evaluated.mask)


@dataclass(frozen=True, eq=False)
class ScoredEvaluationPass(Pass[EvaluationSums]):
    """A pass over rows, in which each panel's product with the basis serves both results."""

    evaluation: EvaluationPass
    output: WritePass
    evaluated_mask: Array | None
    """The result of `find_evaluated_rows`."""
    remaining_pass: ScorePass | None
    """The pass for the rows outside that mask. It requires raw blocks."""

    label = "evaluation and scores"

    @classmethod
    def create(cls, evaluation: EvaluationPass, output: WritePass) -> Self:
        if (mask := find_evaluated_rows(evaluation, output)) is None:
            return cls(evaluation, output, None, None)
        samples = output.preprocessor.samples.select(~mask)
        preprocessor = replace(output.preprocessor, samples=samples)
        return cls(evaluation, output, mask, replace(output.scores, preprocessor=preprocessor))

    @cached_property
    def preparation(self) -> PanelPreparation | None:
        return None if self.remaining_pass else self.evaluation.preparation

    def adapt_to_cache(self, preparation: object) -> Self | None:
        if self.remaining_pass or not (evaluation := self.evaluation.adapt_to_cache(preparation)):
            return None
        return replace(self, evaluation=evaluation)

    def should_read_range(self, axis: int, index_range: slice) -> bool:
        return self.output.should_read_range(axis, index_range)

    def prepare(self, block: Block, buffer_pool: BufferPool | None) -> Block | PreparedPanel | None:
        return block if self.remaining_pass else self.evaluation.prepare(block, buffer_pool)

    def _allocate_sums(self, rows: slice) -> Array:
        shape = get_length(rows), self.output.scores.width
        return np.zeros(shape, self.evaluation.precision.dtype)

    def _score_remaining_rows(self, block: Block, buffer_pool: BufferPool) -> tuple[slice, Array]:
        """Return the output's rows in `block` and their sums, with zeros for evaluated rows."""
        assert self.remaining_pass and self.evaluated_mask is not None
        rows = self.output.preprocessor.samples.selected.map_range(block.rows)
        sums = self._allocate_sums(rows)
        if (is_remaining := ~self.evaluated_mask[rows]).any():
            sums[is_remaining] = self.remaining_pass.compute_partial_sums(block, buffer_pool)[1]
        return rows, sums

    def fold(
        self, items: Iterable[Block | PreparedPanel], buffer_pool: BufferPool
    ) -> EvaluationSums:
        """Feed the evaluation from a generator, which writes a panel's scores when it resumes."""
        output, mask = self.output, self.evaluated_mask
        weights = self.evaluation.preprocessor.samples.weights
        pending_scores, written_ranges = list[Array](), list[slice]()

        def generate_panels() -> Iterator[PreparedPanel]:
            for item in items:
                if isinstance(item, Block):  # preparing it may overwrite it, so that comes second
                    rows, sums = self._score_remaining_rows(item, buffer_pool)
                    prepared = self.evaluation.prepare(item, buffer_pool)
                else:
                    rows, sums, prepared = item.rows, self._allocate_sums(item.rows), item
                if prepared:
                    yield prepared
                    scores = pending_scores.pop()
                    if weights is not None:
                        scores = scores / np.sqrt(weights[prepared.rows])[:, None]
                    sums[slice(None) if mask is None else mask[rows], SCORES] = scores
                if len(sums):
                    output.write_rows(rows.start, sums, output.store)
                    written_ranges.append(rows)

        state = self.evaluation.fold(generate_panels(), buffer_pool, pending_scores.append)
        output.flush_rows(written_ranges)
        return state

    def merge(self, first: EvaluationSums, second: EvaluationSums) -> EvaluationSums:
        return self.evaluation.merge(first, second)
