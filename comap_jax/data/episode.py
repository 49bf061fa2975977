"""The record of an episode. Its fields are the stored format: see docs/formats.md before changing one."""

import dataclasses
import json
import math
from typing import Any

from comap_jax.errors import UserError
from comap_jax.models.tokenizer import Tokens


@dataclasses.dataclass(frozen=True, slots=True)
class Text:
    """One message. Its ids end with the stop token unless it was cut short. With no ids, it is absent."""

    text: str = ""
    ids: Tokens = ()
    #: One for each id, if the message was sampled.
    log_probs: tuple[float, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.ids)

    @property
    def confidence(self) -> float:
        """The geometric mean of the sampled tokens' probabilities, or 1 if it was not sampled."""
        return math.exp(sum(self.log_probs) / (len(self.log_probs) or 1))


ABSENT = Text()
#: Stands for a probability, score or label that was not computed.
UNKNOWN = -1.0


@dataclasses.dataclass(frozen=True, slots=True)
class Step:
    """One decision, what came of it, and the labels that training gave it."""

    action: Text

    draft: Text = ABSENT
    prediction: Text = ABSENT
    reflection: Text = ABSENT
    refined: Text = ABSENT
    p: float = UNKNOWN
    q: float = UNKNOWN
    #: The action gate chose the refined action.
    revised: bool = False

    observation: Text = ABSENT
    reward: float = 0.0
    #: The world model's prediction for the executed action, which need not be the draft.
    action_prediction: Text = ABSENT
    #: The same action was taken before in this episode, from the same beliefs.
    repeated: bool = False

    draft_outcome: Text = ABSENT
    #: Delta-F1 between the prediction and the draft's real outcome.
    agreement: float = UNKNOWN
    #: The world-state gate replaced the prediction with the draft's real outcome.
    state_gated: bool = False
    #: The agent itself reflected on the real outcome, and not only the supervised rows.
    saw_outcome: bool = False

    expert: Text = ABSENT
    #: The expert's action, or a random one, was executed in place of the agent's.
    overruled: bool = False
    #: The action that reflection should yield.
    target: Text = ABSENT
    #: 1 if the draft should have been revised, 0 if not.
    revise_label: float = UNKNOWN

    #: The outcome as a world model is to write it, if that is not the observation itself.
    state: Text = ABSENT
    #: What the agent told itself before drafting: a thought, a plan or a subtask.
    note: Text = ABSENT
    #: What deciding cost beyond the messages above: tokens written, and steps of the real environment.
    search_tokens: int = 0
    search_steps: int = 0
    #: The transition's weight in the world model's loss.
    priority: float = 1.0
    #: Sampled predictions for `action`, end to end, and each one's length and reward.
    guesses: Text = ABSENT
    guess_lengths: Tokens = ()
    guess_rewards: tuple[float, ...] = ()

    #: The reward, and whether the episode ended, as `Ending` writes them: of the action, and of a probed draft.
    ending: Text = ABSENT
    draft_ending: Text = ABSENT
    #: A JSON object, in which any method keeps its own data. Use `extra` and `with_extra`.
    extras: str = ""
    #: What the expert, or a demonstration's author, thought before `expert`.
    expert_thought: str = ""
    #: What the policy read after the latest observation when it wrote the draft. Training shows it the same.
    note_read: Tokens = ()
    #: The actions that the policy was held to, as a JSON list. Training holds it to the same.
    listed: str = ""

    def extra(self, name: str, default: Any = None) -> Any:
        return json.loads(self.extras).get(name, default) if self.extras else default

    def with_extra(self, name: str, value: Any) -> "Step":
        """A copy that also holds `value`, which is stored with the episode and so must be fit for JSON."""
        try:
            return dataclasses.replace(self, extras=json.dumps(json.loads(self.extras or "{}") | {name: value}))
        except TypeError as error:
            raise UserError(f"The extra {name!r} cannot be stored: {error}.") from error

    @property
    def outcome(self) -> Text:
        """What a perfect prediction would be."""
        return self.state or self.observation

    @property
    def draft_was_probed(self) -> bool:
        """Another action was executed, and the draft's real outcome is known all the same."""
        return bool(self.draft_outcome) and (self.revised or self.overruled) and self.draft.text != self.action.text

    @property
    def tokens_written(self) -> int:
        return sum(len(text.log_probs) for text in (self.draft, self.prediction, self.reflection, self.refined))


@dataclasses.dataclass(frozen=True, slots=True)
class Episode:
    task: str
    opening: Text
    steps: tuple[Step, ...]
    success: bool = False
    #: Episodes of one task that were collected to be compared share a group.
    group: int = 0
    #: The policy's sampling temperature, which its log-probabilities are scaled by.
    temperature: float = 0.0
    expert_queries: int = 0
    #: A world model wrote its observations.
    imagined: bool = False
    #: Steps of the real environment that collecting it took, with every probe and played-out branch.
    real_steps: int = 0
    #: How many steps of the run had trained the weights that sampled it, or -1 if that is not known or none did.
    weights_step: int = -1
