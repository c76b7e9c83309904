"""Hands a step's outputs to the sequences that they belong to."""

import itertools

from rollout.protocol.step import StepOutput
from rollout.protocol.worker import Outputs, TokenTotals
from rollout.scheduler.scoring import ScoringSequence
from rollout.scheduler.sequence import NO_SLOT, Sequence
from rollout.scheduler.step_builder import StepBuilder


class OutputProcessor:
    """Appends one step's tokens and scores to their sequences, and notes what the scheduler must do next."""

    def __init__(self, step: StepBuilder, output: StepOutput, weight_version: int) -> None:
        self._step = step
        self._output = output
        self.report = Outputs([], version=weight_version)  # what the sequences that go on have to send
        self.num_generated_tokens = 0
        self._is_generated = [True] * len(output.tokens)  # by output: whether it is a new token of the live policy
        self.draft_owners: list[Sequence] = []  # of each draft token that was accepted
        # The sequences that cannot go on, with the error of each that has failed. The others have drawn a stop token,
        # have reached their `stop_length`, or have all their scores.
        self.stopped: dict[Sequence, str | None] = {}

    def run(self) -> None:
        """Goes through the outputs. It is a step's only work for every sequence, so the usual case calls no Python."""
        output = self._output
        report = self.report
        num_decodes = self._step.num_decodes
        num_generated_tokens = 0
        outputs = zip(itertools.count(), self._step.output_owners, output.tokens, output.logprobs)
        for index, sequence, token, logprob in outputs:
            has_left = sequence.slot == NO_SLOT  # it has ended, or it was preempted and will draw the same token again
            if has_left or ((index >= num_decodes or token < 0) and not self._is_next_token(sequence, index)):
                self._is_generated[index] = False
                continue

            sequence.tokens.append(token)
            sequence.logprobs.append(logprob)
            num_generated_tokens += 1
            if sequence.has_details:
                sequence.add_details(output, index)
                self._is_generated[index] = sequence.params.policy is None

            if token in sequence.stop_ids or len(sequence.tokens) == sequence.stop_length:
                self.stopped[sequence] = None
            elif sequence.has_details:
                if sequence.details_are_due:
                    report.deltas.append(sequence.take_delta(report.version))
            elif sequence.streamed:
                report.sample_ids.append(sequence.id)
                report.token_ids.append(token)
                report.logprobs.append(logprob)
                sequence.num_reported_logprobs += 1
        self.num_generated_tokens = num_generated_tokens

    def add_to(self, totals: TokenTotals) -> None:
        """Adds the live policy's tokens that `run` has appended to some totals."""
        totals.tokens += sum(self._is_generated)
        totals.logprob += sum(itertools.compress(self._output.logprobs, self._is_generated))
        totals.entropy += sum(itertools.compress(self._output.entropies, self._is_generated))

    def _is_next_token(self, sequence: Sequence, index: int) -> bool:
        """Returns whether an output is its sequence's next token, and deals with it if not.

        It is not if it follows the last token or a wrong draft token, if its logits were not finite, or if it is a
        score.
        """
        if sequence in self.stopped:
            return False
        step = self._step
        row = step.plan.output_sources.item(index)
        position = step.plan.positions.item(row)
        if step.verifies_drafts and index >= step.num_decodes:
            if position != len(sequence.tokens) - 1 or step.plan.tokens.item(row) != sequence.tokens[-1]:
                return False
            self.draft_owners.append(sequence)
        if self._output.tokens[index] < 0:
            self.stopped[sequence] = f"The logits after position {position} are not finite"
            return False
        if isinstance(sequence, ScoringSequence):
            sequence.add_score(self._output, index)
            if sequence.is_complete:
                self.stopped[sequence] = None
            return False
        return True
