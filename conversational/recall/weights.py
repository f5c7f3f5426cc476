"""What each signal adds to a message's score. benchmarks/fit_ranker.py fits these; docs/recall.md explains them."""

WEIGHTS = {
    "meaning": 0.64,
    "nearby_meaning": 0.23,
    "feedback": 0.17,
    "keywords": 1.28,
    "phrase": 0.43,
    "nearby_keywords": 1.06,
    "sitting_keywords": 1.03,
    "speaker": 2.1,
    "date": 3.12,
    "answer_type": 1.2,
    "by_user": 2.15,
    "first_person": 0.96,
}

# Set by hand, for cases of live chat that the public conversations hardly have.
RULES = {
    "literal": 6.0,
    "bare_question": -1.5,
}
