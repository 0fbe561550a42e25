"""Extensions that change how a run trains, or when it ends."""
