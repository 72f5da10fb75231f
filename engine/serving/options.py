"""The options of OpenAI's requests. One that is not declared here is refused by name."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

type Count = Annotated[int, Field(ge=0)]
type Choices = Annotated[int, Field(ge=1, le=128)]
type Alternatives = Annotated[int, Field(ge=0, le=20)]
type Penalty = Annotated[float, Field(ge=-2, le=2)]
type Objects = list[dict[str, Any]]


class Refusal(Exception):
    """The answer to a request that cannot be served."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.error = {"message": message, "type": kind, "param": param, "code": code}


class _Checked(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(_Checked):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Options(_Checked):
    """What all routes take."""

    # Options that this server lacks, each with the values that ask for nothing more than it does anyway.
    only: ClassVar[dict[str, tuple[Any, ...]]] = {}

    model: str = ""  # there is one
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    stream: bool = False
    seed: int | None = None
    user: str | None = None  # for the log
    # These are not OpenAI's, but vLLM and SGLang have them too.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    stop_token_ids: list[int] = Field(default_factory=list)

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            fields = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            cause = f"The request's body is not valid JSON ({error})."
            raise Refusal(f"{cause} Send UTF-8, and no half of a surrogate pair.") from error
        if not isinstance(fields, dict):
            raise Refusal("The request's body is not a JSON object. Send one.")
        given = {name: value for name, value in fields.items() if value is not None}
        for name, values in cls.only.items():
            if name in given and given.pop(name) not in values:
                raise Refusal(f"This server supports `{name}` only as {values[0]!r}. Remove it.", name)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _refusal_of(error) from error


def _refusal_of(error: ValidationError) -> Refusal:
    first = error.errors()[0]
    name = str(first["loc"][0])
    if first["type"] == "extra_forbidden":
        return Refusal(f"This server does not support `{'.'.join(map(str, first['loc']))}`. Remove it.", name)
    reasons = dict.fromkeys(each["msg"] for each in error.errors() if each["loc"][0] == name)
    return Refusal(f"`{name}` is not valid: {'; or '.join(list(reasons)[:3])}.", name)


class ChoiceOptions(Options):
    """What completions and chats share."""

    max_tokens: Count | None = None
    n: Choices = 1
    stop: str | list[str] = Field(default_factory=list)
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = Field(
        default_factory=dict
    )
    stream_options: StreamOptions | None = None


class CompletionOptions(ChoiceOptions):
    only: ClassVar = {"suffix": ("",)}

    prompt: str | list[str] | list[int] | list[list[int]] = ""
    best_of: Choices | None = None
    echo: bool = False
    logprobs: Alternatives | None = None


class TemplateOptions(Options):
    """What chats and responses share."""

    tools: Objects = Field(default_factory=list)
    tool_choice: Literal["auto", "none"] = "auto"  # to force a call, decoding would need a grammar
    parallel_tool_calls: bool = True
    safety_identifier: str | None = None  # for the log
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)  # as in vLLM and SGLang


class ChatOptions(ChoiceOptions, TemplateOptions):
    only: ClassVar = {
        "modalities": (["text"],),
        "response_format": ({"type": "text"},),
        "service_tier": ("auto", "default"),
        "store": (False,),
    }

    messages: Objects
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    reasoning_effort: str | None = None


class Reasoning(_Checked):
    effort: str | None = None


class ResponseOptions(TemplateOptions):
    only: ClassVar = {
        "background": (False,),
        "include": ([],),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "stream_options": ({"include_obfuscation": False}, {}),
        "text": ({"format": {"type": "text"}}, {}),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    input: str | Objects
    instructions: str | None = None
    max_output_tokens: Count | None = None
    metadata: dict[str, str] | None = None  # which the response repeats
    reasoning: Reasoning | None = None
