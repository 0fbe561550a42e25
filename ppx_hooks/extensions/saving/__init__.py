"""Extensions that save a run."""
