"""How buffers are stored. A format decodes what is stored for a step, and encodes the result."""
