"""The optimizer protocol, and the one function that lifts a rule over a tree."""
