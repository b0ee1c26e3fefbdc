"""What a rule declares, and how one leaf is updated."""
