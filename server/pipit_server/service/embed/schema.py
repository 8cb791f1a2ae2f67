"""The requests that every transport and dialect translates into."""

from typing import Annotated, Literal

from pydantic import Field, Tag

from pipit_server.validation import MAX_TEXTS, Strict, Text, by_json_type

Texts = Annotated[list[Text], Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)]
Item = Annotated[
    Annotated[Text, Tag("<str>")]
    | Annotated[list[Text], Field(min_length=1, max_length=2), Tag("<list>")],
    by_json_type("a text, or a pair of texts"),
]
Items = Annotated[list[Item], Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)]
InputType = Literal["query", "search_query", "document", "search_document", "passage"]


class TextOptions(Strict):
    model: Text | None = Field(None, description="Default: the first that has this task.")
    truncate: bool | None = Field(
        None, description="Cut a text that is too long. Default: refuse it, unless --truncate."
    )
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = Field(
        None, description="The end that is cut. Default: the tokenizer's, which is usually right."
    )
    prompt_name: Text | None = Field(None, description="One of the model's own prefixes.")
    timeout: float | None = Field(None, gt=0, le=1e7, description="In seconds.")


class VectorOptions(TextOptions):
    normalize: bool = Field(True, description="Scale each vector to a length of one.")
    dimensions: int | None = Field(None, ge=1, description="Keep only the first so many.")
    input_type: InputType | None = Field(
        None, description="Use the model's prefix for queries, or the one for documents."
    )


class EmbedRequest(VectorOptions):
    texts: Texts


class RerankRequest(TextOptions):
    query: Text
    texts: Texts
    raw_scores: bool = Field(False, description="Give logits, and not their sigmoids.")
    top_n: int | None = Field(None, ge=1, description="Give only the best so many.")
    max_text_tokens: int | None = Field(None, ge=1, description="Cut each text to this first.")


class ScoreRequest(TextOptions):
    texts: Items
    function: Literal["softmax", "sigmoid", "none"] | None = None  # default: the model's own


class EntitiesRequest(TextOptions):
    texts: Texts
