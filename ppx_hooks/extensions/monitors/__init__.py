"""Extensions that measure a run."""
