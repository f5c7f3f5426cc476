"""What each signal adds to a message's score. benchmarks/fit_ranker.py fits these; docs/recall.md explains them."""

WEIGHTS = {
    "meaning": -0.09,
    "overall_meaning": 0.66,
    "nearby_meaning": 0.2,
    "feedback": 0.21,
    "keywords": 1.61,
    "phrase": 0.38,
    "nearby_keywords": 1.33,
    "sitting_keywords": 1.39,
    "speaker": 1.63,
    "date": 3.1,
    "answer_type": 1.09,
    "by_user": 2.16,
    "first_person": 0.99,
    "novelty": 0.27,
}

# Set by hand, for cases of live chat that the public conversations hardly have.
RULES = {
    "literal": 6.0,
    "bare_question": -1.5,
}
