"""The ask/tell core of a search. It imports and runs without Ray."""
