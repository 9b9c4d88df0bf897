"""The public calls, each derived from the contract's pullback."""
