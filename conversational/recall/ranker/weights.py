"""What each signal adds to a message's score. benchmarks/fit_ranker.py fits these; docs/recall.md explains them."""

WEIGHTS = {
    "meaning": 0.62,
    "nearby_meaning": 0.22,
    "feedback": 0.2,
    "keywords": 1.33,
    "phrase": 0.43,
    "nearby_keywords": 1.14,
    "sitting_keywords": 1.07,
    "speaker": 2.06,
    "date": 3.16,
    "by_user": 2.04,
    "first_person": 1.0,
}

# For cases of live chat that the public conversations hardly have. The last two were chosen on lives.
RULES = {
    "literal": 6.0,
    "bare_question": -1.5,
    "topic": 5.0,
    "inference": 20.0,
}
