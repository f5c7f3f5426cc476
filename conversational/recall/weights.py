"""What each signal adds to a message's score. benchmarks/fit_ranker.py fits these; docs/recall.md explains them."""

WEIGHTS = {
    "meaning": 0.62,
    "nearby_meaning": 0.24,
    "feedback": 0.18,
    "keywords": 1.34,
    "phrase": 0.42,
    "nearby_keywords": 1.14,
    "sitting_keywords": 1.1,
    "speaker": 2.04,
    "date": 3.19,
    "answer_type": 1.22,
    "by_user": 2.11,
    "first_person": 0.95,
}

# Set by hand, for cases of live chat that the public conversations hardly have.
RULES = {
    "literal": 6.0,
    "bare_question": -1.5,
}
