"""From files to what they hold: formats, and the CF conventions."""
