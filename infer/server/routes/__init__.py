"""One module for each API. The three that chat translate to `ChatBody`, and read `Answer`s."""
