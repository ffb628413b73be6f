"""Collections: samples -> lots of packs and loose rows -> segments -> one commit."""
