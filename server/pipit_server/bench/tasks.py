"""Made-up jobs that a small model might do all day: one system prompt each, and varied requests."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    system: str
    forms: tuple[str, ...]  # of the requests, with a slot in braces for each key of `words`
    words: dict[str, str]  # the choices for each slot, between commas

    def request(self, rng: random.Random) -> str:
        slots = {slot: rng.choice(choices.split(", ")) for slot, choices in self.words.items()}
        return rng.choice(self.forms).format(number=rng.randrange(10, 9000), **slots)


_SUPPORT = Task(
    "You answer the customers of Heather & Pine, an outdoor shop. Be polite, and say what happens "
    "next. Returns are free for 30 days, refunds take five days, and delivery takes three.",
    (
        "Hi, this is {name}. My {item} arrived {fault}. What can you do?",
        "Order {number} has not come yet, and I need the {item} by {day}. {name}",
        "Can I swap the {item} that I bought last {day} for another size?",
        "I was charged twice for order {number}. Please look into it. Thanks, {name}",
        "The {item} in order {number} came {fault}, so I would like my money back.",
        "I have moved house. Could you send my {item} to the new address?",
        "Please cancel order {number}. I have found the {item} cheaper elsewhere.",
    ),
    {
        "name": "Amara, Jonas, Priya, Tomasz, Lucia, Wei, Fatima, Owen, Ingrid, Kofi",
        "item": "tent, rain jacket, stove, sleeping bag, rucksack, head torch, flask, fleece",
        "fault": "torn, in the wrong colour, with a part missing, wet, already used, broken",
        "day": "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday",
    },
)
_SQL = Task(
    "Write one SQL query, and then explain it. The tables are members(id, name, town, joined), "
    "books(id, title, author, genre, year) and loans(id, member_id, book_id, lent, returned).",
    (
        "Which members from {town} have borrowed a {genre} book?",
        "How many {genre} books were lent in {year}?",
        "List the {count} authors who were borrowed most in {town}.",
        "Who joined after {year} and has never borrowed anything?",
        "Which loans of member {number} have not been returned?",
        "Find the {count} oldest {genre} books.",
        "For each genre, count the loans since {year}.",
    ),
    {
        "town": "Leeds, Porto, Graz, Turku, Ghent, Cork, Brno, Lyon",
        "genre": "crime, poetry, travel, history, fantasy, cookery, science",
        "year": "2015, 2017, 2018, 2020, 2021, 2023",
        "count": "three, five, ten, twenty",
    },
)
_TRIAGE = Task(
    "You sort reports of faults in an office. Reply in JSON with the keys summary, team, "
    "urgency, likely_cause and next_step.",
    (
        "The {thing} in room {number} {trouble} since {when}.",
        "{who} says that the {thing} {trouble}. It began {when}.",
        "Urgent: the {thing} {trouble}, and {who} has visitors today.",
        "Not pressing, but the {thing} near desk {number} {trouble}.",
    ),
    {
        "thing": "printer, heating, projector, door lock, wifi, lift, coffee machine, phone",
        "trouble": "has been dead, has been very noisy, has been cutting out, has smelt of smoke",
        "when": "this morning, last week, the power cut, the weekend, the move",
        "who": "Reception, The finance team, A cleaner, The night guard, Our new intern",
    },
)

TASKS = (_SUPPORT, _SQL, _TRIAGE)
