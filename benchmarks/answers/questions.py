"""Easy questions, each with the words that make its answer right. They are model-labelled."""

_CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Italy": "Rome",
    "Spain": "Madrid",
    "Germany": "Berlin",
    "Egypt": "Cairo",
    "Russia": "Moscow",
    "Greece": "Athens",
}
_OPPOSITES = {"hot": "cold", "up": "down", "black": "white", "fast": "slow", "wet": "dry"}

# The answers are regular expressions, which must match whole words.
QUESTIONS = {
    **{f"What is the capital of {land}?": city for land, city in _CAPITALS.items()},
    **{f"What is the opposite of {word}?": other for word, other in _OPPOSITES.items()},
    "What is 2 + 2?": "4|four",
    "What is 10 - 3?": "7|seven",
    "What is 3 times 3?": "9|nine",
    "How many days are in a week?": "7|seven",
    "How many months are in a year?": "12|twelve",
    "How many legs does a dog have?": "4|four",
    "How many sides does a triangle have?": "3|three",
    "How many minutes are in an hour?": "60|sixty",
    "What color is grass?": "green",
    "What color is a ripe banana?": "yellow",
    "Which planet is called the Red Planet?": "Mars",
    "What is the largest planet?": "Jupiter",
    "What is the largest ocean?": "Pacific",
    "What is the highest mountain on Earth?": "Everest",
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "Who painted the Mona Lisa?": "Leonardo|Vinci",
    "Who was the first president of the United States?": "Washington",
    "What language is spoken in Brazil?": "Portuguese",
    "What is the chemical formula of water?": "H2O|H₂O",
    "What do bees make?": "honey",
    "Which day comes after Monday?": "Tuesday",
    "Which month comes after March?": "April",
    "On which continent is Kenya?": "Africa",
    "In which city is the Eiffel Tower?": "Paris",
    "Which organ pumps blood?": "heart",
    "What is frozen water called?": "ice",
    "What is a young cat called?": "kittens?",
}

# A question and its choices, with the texts that each choice is right for.
CHOICES = {
    "Is this review positive or negative?": {
        "positive": ["A wonderful film.", "Best soup I ever had.", "It works perfectly."],
        "negative": ["A dull and silly film.", "The soup was cold.", "It broke at once."],
    },
    "Is this about sports, politics, cooking or astronomy?": {
        "sports": ["The striker scored twice.", "She won the tennis final."],
        "politics": ["The senate passed the bill.", "Voters chose a new mayor."],
        "cooking": ["Fry the onions in butter.", "Bake the dough for an hour."],
        "astronomy": ["The comet passed Jupiter.", "A new galaxy was found."],
    },
    "Is this in English, French, German or Spanish?": {
        "English": ["Where is the station?", "I like green apples."],
        "French": ["Où est la gare ?", "Je suis très content."],
        "German": ["Wo ist der Bahnhof?", "Ich habe einen Hund."],
        "Spanish": ["¿Dónde está la estación?", "Tengo un perro pequeño."],
    },
    "Is this a mammal, a reptile, an insect or a bird?": {
        "mammal": ["A cow.", "A tiger."],
        "reptile": ["A lizard.", "A crocodile."],
        "insect": ["An ant.", "A beetle."],
        "bird": ["An eagle.", "A robin."],
    },
}
