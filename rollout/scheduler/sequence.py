"""The scheduler's state for one sample."""

from array import array

from rollout.protocol.masks import SamplingMask
from rollout.protocol.outputs import SampleDelta
from rollout.protocol.step import StepOutput
from rollout.protocol.worker import Request
from rollout.scheduler.kv_cache_manager import PageTable
from rollout.scheduler.policy_table import ScheduledPolicy

NO_SLOT = -1
_DETAILS_PERIOD = 64  # in tokens


class Sequence:
    """One sample's tokens, and the output that has not been sent yet. The scheduler owns it.

    Tokens and logprobs are arrays, which are quick to copy and which the garbage collector need not walk.
    """

    is_scoring = False
    policy: ScheduledPolicy  # the scheduler sets it

    def __init__(
        self, request: Request, sibling: int, prompt: "array[int]", prompt_hash: int, max_model_len: int
    ) -> None:
        """`prompt` holds the request's `prompt_ids`."""
        params = request.params
        self.id = request.first_id + sibling
        self.params = params
        self.seed = request.seeds[sibling]
        self.stop_ids = request.stop_ids
        self.constraint = request.constraint
        self.streamed = request.streamed
        self.prompt_hash = prompt_hash  # equal for equal prompts
        self.prompt_length = len(prompt)
        self.max_length = min(max_model_len, self.prompt_length + (params.max_tokens or max_model_len))
        self.tokens = prompt  # siblings share this array while they wait
        if earlier_output := request.outputs[sibling]:
            self.tokens = prompt + array("i", earlier_output)
        assert len(self.tokens) < self.max_length, "the frontend ends a sample that has no room for a token"
        self.logprobs = array("d")  # of its last tokens: those that this engine has drawn
        self.num_learned_logprobs = 0  # those that the drafter has taken
        self.num_reported_logprobs = 0  # those that have been sent, or are in `_unsent`
        # Whether its output has more than tokens and their logprobs, or versions other than the live policy's.
        self.has_details = bool(
            params.top_logprobs
            or params.return_entropy
            or params.returns_mask
            or params.return_routed_experts
            or params.may_force_tokens
        )
        self.has_details |= params.policy is not None
        self._unsent = self._empty_delta()

        # While it runs:
        self.slot = NO_SLOT
        self.page_table = PageTable()
        self.stop_length = self.max_length  # the length at which it ends, or has to be computed again

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def has_output(self) -> bool:
        return len(self.tokens) > self.prompt_length

    @property
    def first_output_position(self) -> int:
        """The first position whose logits it needs. That one has to be computed, even if its KV is cached."""
        return len(self.tokens) - 1

    @property
    def details_are_due(self) -> bool:
        """Whether a sequence with details should send what it has, now that a token has been appended.

        Routes and masks come to megabytes a sample, which would stall the step in which many finish. So a prompt's go
        at once and the rest in parts, with the id spreading the samples over the steps.
        """
        is_its_turn = (len(self.tokens) + self.id) % _DETAILS_PERIOD == 0
        return self.streamed or is_its_turn or self.num_output_tokens == 1

    def start(self, page_table: PageTable, restart_length: int) -> None:
        """Makes it ready to run on these pages, for the first time or after a preemption."""
        self.tokens = self.tokens[:]
        self.page_table = page_table
        self.stop_length = self.max_length
        if len(self.tokens) <= restart_length:
            self.stop_length = min(self.max_length, restart_length + 1)

    def add_details(self, output: StepOutput, index: int) -> None:
        """Keeps what else it has asked for of the token just appended, which was a step's output `index`."""
        unsent = self._unsent
        if unsent.top_logprobs is not None:
            unsent.top_logprobs.append(output.top_logprobs[index])
        if unsent.entropy is not None:
            unsent.entropy.append(output.entropies[index])
        if unsent.loss_mask is not None:
            unsent.loss_mask.append(index not in output.forced_outputs)
        if unsent.sampling_mask is not None:
            unsent.sampling_mask.append(output.masks[index])
        if unsent.routed_experts:
            unsent.routed_experts.data += output.routes[index].data
        elif self.params.return_routed_experts:
            unsent.routed_experts = output.routes[index]

    def note_version(self, weight_version: int) -> None:
        """Records that these weights drew all of its tokens that have no version yet. A named policy has its own."""
        if self.policy.version is not None:
            weight_version = self.policy.version
        count = len(self.logprobs) - self.num_reported_logprobs
        if count:
            self._unsent.token_ids += self.tokens[-count:].tolist()
            self._unsent.logprobs += self.logprobs[-count:].tolist()
            self._unsent.weight_versions += [weight_version] * count
            self.num_reported_logprobs += count

    def take_delta(self, weight_version: int) -> SampleDelta:
        """Returns the output that has gathered since the last call, given the version that drew the latest of it."""
        self.note_version(weight_version)
        delta = self._unsent
        self._unsent = self._empty_delta()
        return delta

    def _empty_delta(self) -> SampleDelta:
        return SampleDelta(
            index=self.id,
            top_logprobs=[] if self.params.top_logprobs else None,
            entropy=[] if self.params.return_entropy else None,
            loss_mask=[] if self.params.may_force_tokens else None,
            sampling_mask=SamplingMask() if self.params.returns_mask else None,
        )
