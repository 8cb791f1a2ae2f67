"""Short texts, each with the values that a schema asks for. They are model-labelled."""

import enum
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field


class Score(BaseModel):
    score: str


class Person(BaseModel):
    name: str
    age: int
    city: str


class Parcel(BaseModel):
    tracking_number: str
    postcode: str | None
    carrier: str


class Book(BaseModel):
    title: str = Field(description="The title of the book")
    author: str = Field(description="Who wrote it")
    year: int = Field(description="The year of publication")


class Flight(BaseModel):
    src: str = Field(description="The city that the flight leaves from")
    dst: str = Field(description="The city that the flight goes to")
    eur: float = Field(description="The price of a ticket")


class Item(BaseModel):
    product: str = Field(description="What was ordered")
    quantity: int = Field(description="How many were ordered")


class Order(BaseModel):
    """An order in a shop."""

    customer: str = Field(description="The name of the customer")
    items: list[Item] = Field(description="One entry for each product")


class Mood(enum.StrEnum):
    POSITIVE = "positive"
    NEGATIVE = "negative"


class Review(BaseModel):
    product: str
    sentiment: Mood
    stars: int = Field(ge=1, le=5)


class Room(BaseModel):
    room: str = Field(description="The number of the room")
    day: Literal["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
    guests: list[str] = Field(description="The names of those who come")


class Contact(BaseModel):
    name: str = Field(description="The full name")
    email: str = Field(description="The e-mail address")
    phone: str = Field(description="The telephone number")


class Animal(BaseModel):
    animal: str
    legs: int
    can_fly: bool


class Extraction(NamedTuple):
    text: str
    schema: dict[str, Any]
    right: dict[str, Any]


def _each(kind: type[BaseModel], *rows: tuple[Any, ...]) -> list[Extraction]:
    """A row is a text, and then the value of each field."""
    schema = kind.model_json_schema()
    return [
        Extraction(text, schema, dict(zip(kind.model_fields, values, strict=True)))
        for text, *values in rows
    ]


def _items(**quantities: int) -> list[dict[str, Any]]:
    return [{"product": name, "quantity": count} for name, count in quantities.items()]


EXTRACTIONS = [
    *_each(
        Score,
        ("The score was 87.", "87"),
        ("She got a score of 42 in the test.", "42"),
        ("His final score: 615.", "615"),
        ("The judges gave it a score of 9.", "9"),
    ),
    *_each(
        Person,
        ("Maria is 34 years old and lives in Lisbon.", "Maria", 34, "Lisbon"),
        ("Tom, 19, has just moved to Leeds.", "Tom", 19, "Leeds"),
        ("In Osaka I met Kenji, who is 58.", "Kenji", 58, "Osaka"),
        ("My aunt Ruth turned 71 at her home in Denver.", "Ruth", 71, "Denver"),
    ),
    *_each(
        Parcel,
        ("DHL is taking parcel 48213 to the postcode 10115.", "48213", "10115", "DHL"),
        ("Tracking number 7730, postcode 90210, sent by UPS.", "7730", "90210", "UPS"),
        ("FedEx has the parcel 55019. Its postcode is 75001.", "55019", "75001", "FedEx"),
        ("The postcode is 2000, the carrier TNT, and the number 6148.", "6148", "2000", "TNT"),
    ),
    *_each(
        Book,
        ("Jane Austen published Emma in 1815.", "Emma", "Jane Austen", 1815),
        ("Dune, by Frank Herbert, came out in 1965.", "Dune", "Frank Herbert", 1965),
        ("In 1897 Bram Stoker gave us Dracula.", "Dracula", "Bram Stoker", 1897),
        ("Beloved (1987) is a novel by Toni Morrison.", "Beloved", "Toni Morrison", 1987),
    ),
    *_each(
        Flight,
        ("A flight from Rome to Oslo costs 120 euros.", "Rome", "Oslo", 120),
        ("Fly to Madrid from Vienna for 79.5 euros.", "Vienna", "Madrid", 79.5),
        ("For 45 euros you can leave Dublin and land in Paris.", "Dublin", "Paris", 45),
        ("The plane from Athens to Berlin is 210 euros a seat.", "Athens", "Berlin", 210),
    ),
    *_each(
        Order,
        ("Anna ordered 2 lamps and 6 chairs.", "Anna", _items(lamps=2, chairs=6)),
        ("Please send 12 pencils to Omar.", "Omar", _items(pencils=12)),
        ("Li wants 3 apples and 5 pears.", "Li", _items(apples=3, pears=5)),
        ("Peter bought 4 towels, and then 8 cups.", "Peter", _items(towels=4, cups=8)),
    ),
    *_each(
        Review,
        ("I love this kettle. 5 stars!", "kettle", "positive", 5),
        ("The printer broke in a day. Awful, 1 star.", "printer", "negative", 1),
        ("A very good tent, which earns 4 stars.", "tent", "positive", 4),
        ("2 stars for a noisy and useless blender.", "blender", "negative", 2),
    ),
    *_each(
        Room,
        ("Sam and Eve meet in room 204 on Friday.", "204", "Friday", ["Sam", "Eve"]),
        ("On Tuesday, room 31 is booked for Nina.", "31", "Tuesday", ["Nina"]),
        ("Room 7, Thursday: Paul and Ida are coming.", "7", "Thursday", ["Paul", "Ida"]),
        ("Raj and Mia will be in room 118 on Monday.", "118", "Monday", ["Raj", "Mia"]),
    ),
    *_each(
        Contact,
        ("Call Joe Park on 555-0142, or joe@example.com.",
         "Joe Park", "joe@example.com", "555-0142"),
        ("Amy Cole, amy@example.org, 555-0199", "Amy Cole", "amy@example.org", "555-0199"),
        ("Mail ben@example.net or ring 555-0107 for Ben Ali.",
         "Ben Ali", "ben@example.net", "555-0107"),
        ("I am Eva Lund (555-0163, eva@example.com).", "Eva Lund", "eva@example.com", "555-0163"),
    ),
    *_each(
        Animal,
        ("The sparrow has 2 legs and can fly.", "sparrow", 2, True),
        ("A horse has 4 legs. It cannot fly.", "horse", 4, False),
        ("With its 6 legs, the bee is able to fly.", "bee", 6, True),
        ("The spider does not fly, but it has 8 legs.", "spider", 8, False),
    ),
]  # fmt: skip
