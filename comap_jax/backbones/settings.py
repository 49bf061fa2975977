"""Which model plays each role, and how it is run."""

import dataclasses
from typing import Any, ClassVar, Literal

from comap_jax.envs.shared.chat import Endpoint
from comap_jax.errors import UserError
from comap_jax.models.config import Lora
from comap_jax.models.roles import POLICY, ROLES


@dataclasses.dataclass(frozen=True)
class Model:
    #: A hub name or a folder. With None, `preset` is trained from scratch, with a tokenizer of its own.
    pretrained: str | None = None
    preset: str = "tiny"
    #: Serves both roles, and is never trained. `pretrained` then only lends its tokenizer, to measure text.
    endpoint: Endpoint | None = None
    #: With None, every weight is trained.
    lora: Lora | None = None
    #: One set of weights plays both roles.
    share_weights: bool = False
    #: Of the backbone and activations. "auto" is float32 on CPU and bfloat16 elsewhere.
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    #: What the backward pass computes again, to save memory: "nothing", "elementwise" or whole "layers".
    rematerialise: Literal["nothing", "elementwise", "layers"] = "layers"
    #: Run the layers as one loop. With None, XLA on a CPU unrolls them to sample, and to train a shallow model.
    scan: ClassVar[bool | None] = None
    #: The training kernel. "auto" is "pallas" on a TPU, "cudnn" on a GPU that has it, "cpu" on a CPU with a
    #: C++ compiler, and otherwise "blocks". "cpu" runs whole layers, and samples too.
    attention: Literal["auto", "blocks", "pallas", "cudnn", "cpu"] = "auto"
    #: In its own tokenizer, a word with its number, such as "mug 2", is one token.
    whole_names: bool = False
    #: From scratch, some attention heads start by finding and copying tokens like their own.
    matching_heads: bool = False
    #: The world model's checkpoint or preset, if it is not the policy's. The two must have one tokenizer.
    world_pretrained: str | None = None
    world_preset: str | None = None

    @property
    def are_two(self) -> bool:
        return bool(self.world_pretrained or self.world_preset)

    @property
    def roles(self) -> tuple[str, ...]:
        """One role for each different model."""
        return ROLES if self.are_two else (POLICY,)

    def of(self, role: str) -> "Model":
        """The settings of that role's model alone."""
        alone = dataclasses.replace(self, world_pretrained=None, world_preset=None)
        own: dict[str, Any] = {
            "pretrained": self.world_pretrained or self.pretrained,
            "preset": self.world_preset or self.preset,
        }
        return alone if role == POLICY else dataclasses.replace(alone, **own)

    def __post_init__(self) -> None:
        if self.world_preset if self.pretrained else self.world_pretrained:
            raise UserError("Model.world_pretrained goes with Model.pretrained, and world_preset with Model.preset.")
        if self.are_two and (self.share_weights or self.endpoint):
            raise UserError("A world model of its own rules out Model.share_weights and Model.endpoint.")
        if self.endpoint and not self.pretrained:
            raise UserError("Model.endpoint needs a chat model in Model.pretrained, whose tokenizer measures text.")
        if self.lora and not self.pretrained:
            raise UserError("LoRA needs a pretrained backbone. Set Model.pretrained, or Model.lora = None.")
