"""The parts of a life that statements are about, and English words that point to each."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from conversational.recall.terms import terms_of

_WORDS = {
    "identity": """name named nickname surname pronouns aged birthday born nationality citizen native muslim jewish
        christian catholic hindu buddhist sikh atheist bio biography myself""",
    "home": """live moved address flat apartment house condo bungalow cottage suburb neighbourhood neighborhood
        hometown city town village landlord lease relocated postcode zip local nearby weather""",
    "work": """work job career boss manager employer employed company office colleague coworker salary wage promotion
        promoted hired resigned resignation fired redundant retired freelance profession role cv resume supervisor
        engineer teacher nurse developer analyst accountant lawyer designer business""",
    "study": "study student university college degree course exam thesis semester major learn lecture tutor phd",
    "family": """family wife husband spouse partner married wedding engaged fiance fiancee girlfriend boyfriend
        divorced widow widowed kid kids child children son daughter baby toddler twins pregnant mum mom mother dad
        father parents brother sister sibling grandson granddaughter grandchildren grandma grandpa grandmother
        grandfather aunt uncle cousin niece nephew anniversary""",
    "friends": "friend mate bestie buddy neighbour neighbor roommate flatmate housemate",
    "pets": """pet dog puppy cat kitten rabbit hamster parrot horse pony aquarium vet labrador retriever terrier
        spaniel poodle collie greyhound beagle""",
    "health": """health allergic allergy diagnosed diagnosis diabetic diabetes asthma arthritis migraine epilepsy
        cancer cholesterol hypertension anxiety depression adhd autistic dyslexic disabled wheelchair deaf blind
        medication medicine meds prescribed prescription dose mg tablets pills inhaler insulin epipen doctor gp
        clinic surgery injury injured knee hip shoulder pain painkiller headache ibuprofen aspirin physio pregnant
        phobia symptoms""",
    "food": """food eat diet vegan vegetarian veggie pescatarian halal kosher keto gluten coeliac celiac lactose dairy
        allergic allergy intolerant nuts peanuts shellfish meat pork beef fish spicy sugar alcohol sober drink
        coffee caffeine tea wine beer recipe cook bake dinner lunch breakfast snack meal menu dessert restaurant
        cuisine dish takeaway""",
    "fitness": """exercise workout gym running marathon jog swim yoga pilates lifting fitness sport hike tennis
        football soccer golf cardio stretches""",
    "style": """answers replies responses concise brief bullet emoji emojis jargon tone metric imperial celsius
        fahrenheit spelling""",
    "transport": "car drive bike bicycle cycle commute truck van motorbike motorcycle scooter bus licence vehicle",
    "travel": "travel trip flight fly plane holiday vacation hotel airline cruise passport visa itinerary airport",
    "money": "budget rent mortgage debt loan savings afford salary pension income invest earn bank",
    "schedule": """schedule routine deadline appointment meeting shift weekly weekdays weekends mondays tuesdays
        wednesdays thursdays fridays saturdays sundays roster""",
    "leisure": """hobby book novel read film movie series tv music band album podcast game gaming guitar piano
        knitting gardening painting horror genre concert""",
    "tech": """laptop computer phone iphone android mac macbook windows linux python javascript typescript java rust
        database framework editor stack server""",
    "project": "project app website launch prototype startup renovation manuscript",
    "shopping": "clothes wear shoes size brand buy shopping furniture decor fabric outfit skincare",
}
TOPICS = tuple(_WORDS)

_PHRASES = {
    "identity": r"\b(?:call me|i go by|years? old|how old|who am i|(?:I'm|I am|im) (?:[A-Z][a-z]+\b|\d\d\b))",
    "home": r"\b(?:\d+[a-z]? (?:[A-Z]\w+ ){1,2}(?i:road|rd|street|st|avenue|ave|lane|drive|way|close|court|place|"
    r"crescent|terrace|boulevard)|near (?:me|here|us)|around here|based in)\b",
    "schedule": r"\bevery (?:\w+day|week|morning|evening|night)\b",
    "style": r"(?i:\b(?:from now on|going forward|(?:always|never) (?:answer|reply|respond|use|give)|keep (?:it|them) "
    r"(?:short|brief|simple)))\b",
}
_PATTERNS = [(TOPICS.index(topic), re.compile(phrase)) for topic, phrase in _PHRASES.items()]


@functools.cache
def _topics_by_term() -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for number, words in enumerate(_WORDS.values()):
        for term in {term for word in words.split() for term in terms_of(word)}:
            found.setdefault(term, []).append(number)
    return found


def topics_named(text: str, terms: Sequence[str]) -> list[float]:
    """For each of `TOPICS`, 1 if the text has a word or a phrase of it, and otherwise 0."""
    named = [0.0] * len(TOPICS)
    by_term = _topics_by_term()
    for term in terms:
        for number in by_term.get(term, ()):
            named[number] = 1.0
    for number, pattern in _PATTERNS:
        if pattern.search(text):
            named[number] = 1.0
    return named
