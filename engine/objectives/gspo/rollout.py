"""One rollout: its responses, its record, and its form in a checkpoint."""

import json
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from pretrain_engine.objectives.gspo.generation import Generated
from pretrain_engine.objectives.gspo.loss import Response

FILE = "rollout.json"


@dataclass
class Rollout:
    responses: list[Response]  # each group's side by side
    group_size: int
    skipped_prompts: int
    seconds: float = 0
    trained: int = 0  # responses
    clipped_shares: list[float] = field(default_factory=list)  # of each step
    of_all_generated: dict[str, float] = field(default_factory=dict)  # measures that count the dropped groups too

    @property
    def is_used_up(self) -> bool:
        return self.trained == len(self.responses)

    def measures(self) -> dict[str, Any]:
        responses = self.responses
        size = self.group_size
        lengths = [len(response.generated.ids) for response in responses]
        groups = [responses[start : start + size] for start in range(0, len(responses), size)]
        return {
            "reward": fmean(response.reward for response in responses),
            "response_length": fmean(lengths),
            "truncated_share": fmean(response.generated.truncated for response in responses),
            "clipped_share": fmean(self.clipped_shares),
            "logprob_gap": fmean([response.gap or 0.0 for response in responses], lengths),
            "zero_advantage_share": fmean(not any(response.advantage for response in group) for group in groups),
            "skipped_prompts": self.skipped_prompts,
            "weights_version": responses[0].generated.weights_version,
            "rollout_seconds": self.seconds,
            **self.of_all_generated,
        }

    def to_bytes(self) -> bytes:
        """A group's prompt stands once."""
        responses = [
            vars(each) | {"generated": asdict(each.generated), "prompt": None if n % self.group_size else each.prompt}
            for n, each in enumerate(self.responses)
        ]
        return json.dumps(vars(self) | {"responses": responses}, separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Rollout":
        fields = json.loads(content)
        responses: list[Response] = []
        for each in fields["responses"]:
            prompt = each["prompt"] or responses[-1].prompt
            responses.append(Response(**each | {"generated": Generated(**each["generated"]), "prompt": prompt}))
        return cls(**fields | {"responses": responses})
