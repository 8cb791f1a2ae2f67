"""Natural text for the prompts, in which guessing the next tokens has a realistic chance."""

PASSAGES = (
    "The ferry leaves the north pier at a quarter past seven, unless the wind is from the west. "
    "On those mornings the crew waits for the tide to turn, and the passengers crowd into the "
    "bakery across the road. Most of them work at the fish farm or teach at the island school. "
    "Nobody complains about the delay, because the bread comes out of the oven at half past.",
    "To replace the filter, first close the valve under the sink and open the tap until the "
    "water stops. Put a bowl beneath the housing, then turn it to the left by hand. Rinse the "
    "housing, check that the rubber ring lies flat in its groove, and push the new cartridge in. "
    "Open the valve slowly and let the water run for five minutes before you drink any of it.",
    "The council met on Tuesday to decide the future of the old railway bridge. Engineers told "
    "members that repairs would take two years and cost about as much as a new crossing. Several "
    "residents asked for the bridge to be kept as a path for walkers and cyclists. The vote was "
    "put off until March, when a survey of the stone piers is expected to be complete.",
    "A meadow pipit spends most of its day on the ground, walking through rough grass in search "
    "of flies and beetles. In spring the male climbs steeply into the air and sings as he floats "
    "back down on stiff wings. The nest is a small cup hidden beside a tuft of heather. When the "
    "first frosts arrive, many birds leave the hills and pass the winter along the coast.",
    "Thank you for your letter about the damaged table. We are sorry that it reached you with a "
    "cracked leg, and we have asked the carrier to explain what happened. A replacement will "
    "leave our workshop on Monday and should be with you by the end of the week. Please keep the "
    "original box, since the driver will collect the broken table at the same time.",
    "Mara found the key on the third day, taped to the back of a drawer in her uncle's desk. It "
    "was too small for any door in the house and too plain for a jewel case. She carried it from "
    "room to room, trying the clock, the piano and the tin trunk in the attic. Only after dark "
    "did she remember the green boat shed at the bottom of the garden.",
)


def to_continue(passage: str) -> str:
    """A prompt after which a model writes something new."""
    return f"{passage}\n\n"


def to_repeat(passage: str) -> str:
    """A prompt after which even a model that follows no instructions tends to copy."""
    opening = " ".join(passage.split()[:8])
    return f"Draft:\n{passage}\n\nThe draft again, word for word:\n{opening}"
