"""What a policy says, and the one function that applies it. Nothing here has an effect."""
