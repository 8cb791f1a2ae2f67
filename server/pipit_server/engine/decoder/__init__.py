"""What each step of a decoder computes, and who owns which page. No torch."""
