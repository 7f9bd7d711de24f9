"""`moe-sdk chat`: a conversation in the terminal."""
