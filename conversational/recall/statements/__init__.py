"""What users say of themselves, by the sentence: finding it, judging it, and choosing a profile from it."""
