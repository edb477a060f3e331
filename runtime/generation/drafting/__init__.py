"""Speculative decoding: guess the next tokens cheaply, and let one step of the model check them all."""
