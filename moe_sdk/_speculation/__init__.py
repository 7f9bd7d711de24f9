"""A session's side of drafting: when to ask for a draft, and what came of it."""
