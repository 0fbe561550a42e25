"""Extensions that write or show what a run reports."""
