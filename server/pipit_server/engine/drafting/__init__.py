"""Speculative decoding: guesses by look-up and by a draft model, and the policy that picks them.

A guess is checked by drawing that position with the same seeded noise as plain decoding would.
So guessing changes how many steps a reply takes, and never the reply.
"""
