"""`trioagent chat` at a terminal."""
